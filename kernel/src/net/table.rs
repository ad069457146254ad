//! The open sockets: who has each one, which packets are its own, and when it must run.

use core::hash::{Hash, Hasher};
use core::net::{IpAddr, SocketAddr};

use ironband_hca::{
    Arena, Deadlines, Id, Instant, Map, OutOfMemory, Pool, PoolFull, Usage, WaitQueue,
};
use smoltcp::socket::tcp::State;

use super::guard::sequences::Sequences;
use super::guard::tcp::renew;
use super::ingress::Header;
use super::lifetime::Liveness;
use super::services::Service;
use super::spares::{Socket, Spares};
use super::{Error, Limits, Timeouts};

/// The console's `ping` is the only user.
const ICMP_SOCKETS: usize = 1;

/// What marks a socket's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Key {
    Tcp { local: SocketAddr, peer: SocketAddr },
    Udp { port: u16 },
    Icmp { identifier: u16 },
}

impl Hash for Key {
    /// One word, since this runs for every packet.
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(match *self {
            Self::Tcp { local, peer } => {
                let host = match peer.ip() {
                    IpAddr::V4(address) => address.to_bits(),
                    IpAddr::V6(address) => address.to_bits() as u32,
                };
                u64::from(host) << 32 | u64::from(peer.port()) << 16 | u64::from(local.port())
            }
            Self::Udp { port } | Self::Icmp { identifier: port } => port.into(),
        });
    }
}

/// Who answers for a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    /// The client with this token.
    Client(u64),
    /// A listener, until the connection is accepted.
    Listener(Id<Listener>),
    Service(Service),
    /// Nobody: it was dropped, and is sending what it still holds.
    Closing,
}

pub(super) struct Entry<'m> {
    pub(super) socket: Socket<'m>,
    pub(super) key: Key,
    pub(super) holder: Holder,
    pub(super) opened: Instant,
    /// When it was opened or dropped, or last moved data.
    pub(super) progress: Instant,
    pub(super) sequences: Sequences,
    pub(super) liveness: Liveness,
    /// TCP: why the connection broke, or that its holder has given it up.
    pub(super) failure: Option<Error>,
    /// A task has queued something that the DPC may not have sent yet.
    pub(super) unsent: bool,
}

impl Entry<'_> {
    pub(super) fn is_tcp(&self) -> bool {
        matches!(self.key, Key::Tcp { .. })
    }
}

pub(super) struct Listener {
    pub(super) port: u16,
    pub(super) owner: u64,
    /// Its connections that have not been accepted.
    pub(super) backlog: usize,
}

/// The kind of [`Id`] that names an [`Entry`].
pub(super) enum Open {}

pub(super) struct Table<'m> {
    pub(super) entries: Pool<'m, Entry<'m>, Open>,
    pub(super) listeners: Pool<'m, Listener>,
    pub(super) timers: Deadlines<'m, Open>,
    pub(super) icmp_identifier: u16,
    index: Map<'m, Key, Id<Open>>,
    /// One for each slot of `entries`, and of `listeners`.
    waiters: &'m [WaitQueue],
    acceptors: &'m [WaitQueue],
    tcp: Spares<'m>,
    udp: Spares<'m>,
    icmp: Spares<'m>,
}

impl<'m> Table<'m> {
    pub(super) fn new(
        arena: &mut Arena<'m>,
        limits: &Limits,
        icmp_identifier: u16,
    ) -> Result<Self, OutOfMemory> {
        let total = limits.tcp_sockets + limits.udp_sockets + ICMP_SOCKETS;
        let bytes = limits.datagram_buffer_bytes;
        Ok(Self {
            entries: Pool::new(arena, "sockets", total)?,
            listeners: Pool::new(arena, "TCP listeners", limits.tcp_listeners)?,
            timers: Deadlines::new(arena, "socket timers", total)?,
            icmp_identifier,
            index: Map::new(arena, "sockets", total)?,
            waiters: arena.slice("sockets", total, |_| WaitQueue::default())?,
            acceptors: arena.slice("TCP listeners", limits.tcp_listeners, |_| {
                WaitQueue::default()
            })?,
            tcp: Spares::tcp(arena, limits.tcp_sockets, limits.tcp_buffer_bytes)?,
            udp: Spares::datagrams(arena, "UDP sockets", limits.udp_sockets, bytes)?,
            icmp: Spares::datagrams(arena, "ICMP sockets", ICMP_SOCKETS, bytes)?,
        })
    }

    #[inline]
    pub(super) fn find(&self, key: &Key) -> Option<Id<Open>> {
        self.index.get(key).copied()
    }

    fn spares(&mut self, key: &Key) -> &mut Spares<'m> {
        match key {
            Key::Tcp { .. } => &mut self.tcp,
            Key::Udp { .. } => &mut self.udp,
            Key::Icmp { .. } => &mut self.icmp,
        }
    }

    /// Takes a socket for a key that no other has.
    pub(super) fn open(
        &mut self,
        key: Key,
        holder: Holder,
        timeouts: &Timeouts,
        now: Instant,
    ) -> Result<(Id<Open>, &mut Socket<'m>), PoolFull> {
        let mut socket = self.spares(&key).take()?;
        if let Key::Tcp { .. } = key {
            renew(socket.tcp());
        }
        let entry = Entry {
            socket,
            key,
            holder,
            opened: now,
            progress: now,
            sequences: Sequences::default(),
            liveness: Liveness::new(timeouts, now),
            failure: None,
            unsent: false,
        };
        let id = self.entries.insert(entry)?;
        self.index.insert(key, id)?;
        self.count_backlog(holder, 1);
        Ok((
            id,
            &mut self.entries.get_mut(id).expect("just inserted").socket,
        ))
    }

    /// Gives a socket a turn at the next chance: at the end of this round, or in the next DPC.
    pub(super) fn schedule(&mut self, id: Id<Open>) {
        self.timers.set(id, Instant::ZERO);
    }

    pub(super) fn schedule_all(&mut self) {
        self.entries
            .iter()
            .for_each(|(id, _)| self.timers.set(id, Instant::ZERO));
    }

    /// Drops the datagrams that wait to leave from an address that is no longer ours.
    pub(super) fn drop_unsent(&mut self, is_ours: impl Fn(IpAddr) -> bool) {
        let keep = |packet: &[u8]| Header::read(packet).is_some_and(|ip| is_ours(ip.source));
        for (_, entry) in self.entries.iter_mut() {
            entry.socket.datagrams.unsent.retain(keep);
        }
    }

    pub(super) fn waiters(&self, id: Id<Open>) -> &'m WaitQueue {
        &self.waiters[id.index()]
    }

    pub(super) fn acceptors(&self, id: Id<Listener>) -> &'m WaitQueue {
        &self.acceptors[id.index()]
    }

    /// Wakes the tasks that wait for a socket, or for the listener that holds it.
    pub(super) fn wake(&self, id: Id<Open>) {
        match self.entries.get(id).map(|entry| entry.holder) {
            Some(Holder::Client(_)) => self.waiters(id).wake_all(),
            Some(Holder::Listener(listener)) => self.acceptors(listener).wake_all(),
            _ => {}
        }
    }

    pub(super) fn wake_all(&self) {
        self.entries.iter().for_each(|(id, _)| self.wake(id));
    }

    pub(super) fn hand_over(&mut self, id: Id<Open>, holder: Holder) {
        if let Some(entry) = self.entries.get_mut(id) {
            let previous = core::mem::replace(&mut entry.holder, holder);
            self.count_backlog(previous, -1);
        }
    }

    fn count_backlog(&mut self, holder: Holder, change: isize) {
        if let Holder::Listener(id) = holder
            && let Some(listener) = self.listeners.get_mut(id)
        {
            listener.backlog = listener.backlog.saturating_add_signed(change);
        }
    }

    /// Gives up a socket. The DPC sends what it still holds, and then frees it.
    pub(super) fn close(&mut self, id: Id<Open>, now: Instant) {
        self.wake(id);
        let Some(entry) = self.entries.get_mut(id) else {
            return;
        };
        match entry.holder {
            Holder::Closing => return,
            _ if !entry.is_tcp() && entry.unsent => {}
            _ if !entry.is_tcp() || entry.socket.tcp_state() == State::Closed => {
                return self.release(id);
            }
            _ => entry.sequences.close(entry.socket.tcp()),
        }
        entry.progress = now;
        self.hand_over(id, Holder::Closing);
        self.schedule(id);
    }

    pub(super) fn close_listener(&mut self, listener: Id<Listener>, now: Instant) {
        self.listeners.remove(listener);
        self.acceptors(listener).wake_all();
        self.close_held(now, |holder| holder == Holder::Listener(listener));
    }

    pub(super) fn close_where(&mut self, now: Instant, owned: impl Fn(u64) -> bool) {
        for index in 0..self.listeners.capacity() {
            if let Some(id) = self.listeners.id_at(index)
                && self
                    .listeners
                    .get(id)
                    .is_some_and(|listener| owned(listener.owner))
            {
                self.close_listener(id, now);
            }
        }
        self.close_held(
            now,
            |holder| matches!(holder, Holder::Client(client) if owned(client)),
        );
    }

    fn close_held(&mut self, now: Instant, chosen: impl Fn(Holder) -> bool) {
        for index in 0..self.entries.capacity() {
            if let Some(id) = self.entries.id_at(index)
                && self
                    .entries
                    .get(id)
                    .is_some_and(|entry| chosen(entry.holder))
            {
                self.close(id, now);
            }
        }
    }

    /// Gives a new holder a datagram socket that was dropped and is still sending.
    pub(super) fn adopt(&mut self, id: Id<Open>, holder: Holder) -> bool {
        let dropped = self
            .entries
            .get_mut(id)
            .filter(|e| e.holder == Holder::Closing);
        let Some(entry) = dropped else { return false };
        entry.socket.datagrams.renew();
        entry.holder = holder;
        true
    }

    /// Leaves a socket out of the search for a packet's, so that a new one can have its key.
    pub(super) fn forget_key(&mut self, id: Id<Open>) {
        if let Some(entry) = self.entries.get(id)
            && self.find(&entry.key) == Some(id)
        {
            self.index.remove(&entry.key);
        }
    }

    /// Frees a socket at once, and sends nothing.
    pub(super) fn release(&mut self, id: Id<Open>) {
        self.wake(id);
        self.forget_key(id);
        let Some(Entry {
            mut socket,
            key,
            holder,
            ..
        }) = self.entries.remove(id)
        else {
            return;
        };
        if let Key::Tcp { .. } = key {
            socket.tcp().abort();
        }
        socket.datagrams.unsent.retain(|_| false);
        socket.datagrams.renew();
        self.timers.cancel(id);
        self.count_backlog(holder, -1);
        self.spares(&key).put(socket);
    }

    pub(super) fn tcp_usage(&self) -> Usage {
        self.tcp.usage()
    }

    pub(super) fn census(&self, each: &mut dyn FnMut(Usage)) {
        each(self.tcp.usage());
        each(self.listeners.usage());
        each(self.udp.usage());
        each(self.icmp.usage());
    }
}
