//! What the three kinds of socket share: a task's way to the IP layer, and the owning handle.

use core::cell::{RefCell, RefMut};
use core::net::IpAddr;
use core::ops::RangeInclusive;

use ironband_hca::{Id, PoolFull, Task, WaitQueue};
use smoltcp::wire::IpAddress;

use super::datagram::{Outgoing, Words};
use super::ingress::Header;
use super::notices::Notice;
use super::spares::Socket;
use super::table::{Entry, Holder, Key, Open, Table};
use super::{Error, Net, guard};

/// RFC 6335's dynamic ports.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 49152..=65535;

/// Opens sockets on behalf of one owner.
#[derive(Clone, Copy)]
pub(crate) struct Sockets<'m> {
    pub(super) net: &'m RefCell<Net<'m>>,
    pub(super) task: Task<'m>,
    pub(super) owner: u64,
}

impl<'m> Sockets<'m> {
    pub(crate) fn new(net: &'m RefCell<Net<'m>>, task: Task<'m>, owner: u64) -> Self {
        Self { net, task, owner }
    }

    /// Takes a socket from its pool, and lets `prepare` bind or connect it.
    pub(super) fn open(
        self,
        key: Key,
        prepare: &dyn Fn(&mut Socket<'m>) -> Result<(), Error>,
    ) -> Result<Handle<'m>, Error> {
        let net = &mut *self.net.borrow_mut();
        if net.stopped {
            return Err(Error::Closed);
        }
        let holder = Holder::Client(self.owner);
        if let Some(id) = net.table.find(&key) {
            return match key {
                Key::Udp { .. } | Key::Icmp { .. } if net.table.adopt(id, holder) => {
                    Ok(Handle { sockets: self, id })
                }
                Key::Tcp { local, .. } => Err(Error::PortInUse(local.port())),
                Key::Udp { port } => Err(Error::PortInUse(port)),
                Key::Icmp { .. } => Err(PoolFull("ICMP sockets").into()),
            };
        }
        let (id, socket) = net
            .table
            .open(key, holder, &net.timeouts, self.task.now())?;
        if let Err(error) = prepare(socket) {
            net.table.release(id);
            return Err(error);
        }
        net.table.schedule(id);
        self.task.poll_again();
        Ok(Handle { sockets: self, id })
    }
}

/// What one attempt at an operation came to.
pub(super) enum Attempt<T> {
    /// Try again once the socket has changed.
    Wait,
    /// Finished, and nothing for the DPC to do.
    Done(T),
    /// Finished, and the socket may have something to send.
    Send(T),
}

/// Owns an open socket, and closes it when dropped.
pub(super) struct Handle<'m> {
    pub(super) sockets: Sockets<'m>,
    pub(super) id: Id<Open>,
}

impl<'m> Handle<'m> {
    /// `None` once the client or the node has closed it.
    fn entry<'t>(&self, table: &'t mut Table<'m>) -> Option<&'t mut Entry<'m>> {
        let holder = Holder::Client(self.sockets.owner);
        table
            .entries
            .get_mut(self.id)
            .filter(|entry| entry.holder == holder)
    }

    /// `None` if the operation must wait.
    #[inline]
    pub(super) fn attempt<T>(
        &self,
        operation: impl FnOnce(&mut Entry<'m>) -> Result<Attempt<T>, Error>,
    ) -> Result<Option<T>, Error> {
        let table = &mut self.sockets.net.borrow_mut().table;
        let entry = self.entry(table).ok_or(Error::Closed)?;
        Ok(match operation(entry)? {
            Attempt::Wait => None,
            Attempt::Done(value) => Some(value),
            Attempt::Send(value) => {
                // The end of this round sends it.
                entry.unsent = true;
                table.schedule(self.id);
                Some(value)
            }
        })
    }

    /// Queues a datagram, whose payload `fill` writes in place. It must not use a socket.
    #[inline]
    pub(super) fn try_send(
        &self,
        datagram: &Outgoing,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Option<()>, Error> {
        self.attempt(|entry| {
            let payload = entry.socket.datagrams.send(datagram)?;
            Ok(payload.map(fill).map_or(Attempt::Wait, Attempt::Send))
        })
    }

    /// Shows `take` the next datagram in place, and consumes it unless that fails. `take` must not
    /// use a socket.
    #[inline]
    pub(super) fn try_receive<T>(
        &self,
        take: impl FnOnce(&Header<'_>, Words, &[u8]) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.attempt(|entry| {
            let queue = &mut entry.socket.datagrams.received;
            let Some(packet) = queue.front() else {
                return Ok(Attempt::Wait);
            };
            let ip = Header::read(packet).expect("it was read before it was queued");
            let (header, payload) = ip.datagram().expect("it was read before it was queued");
            let taken = take(&ip, header, payload)?;
            queue.pop();
            Ok(Attempt::Done(taken))
        })
    }

    /// The next bad news.
    pub(super) fn try_notice(&self) -> Result<Option<Notice>, Error> {
        self.attempt(|entry| {
            let notice = entry.socket.datagrams.notices.pop();
            Ok(notice.map_or(Attempt::Wait, Attempt::Done))
        })
    }

    /// Changes the socket, and has the DPC and other tasks act on that.
    pub(super) fn change(&self, change: impl FnOnce(&mut Entry<'m>)) -> Result<(), Error> {
        self.attempt(|entry| {
            change(entry);
            Ok(Attempt::Send(()))
        })?;
        self.sockets.task.poll_again();
        self.waiters().wake_all();
        Ok(())
    }

    pub(super) fn borrow_entry(&self) -> Option<RefMut<'m, Entry<'m>>> {
        RefMut::filter_map(self.sockets.net.borrow_mut(), |net| {
            self.entry(&mut net.table)
        })
        .ok()
    }

    fn waiters(&self) -> &'m WaitQueue {
        self.sockets.net.borrow().table.waiters(self.id)
    }

    /// Repeats a non-blocking call whenever the socket changes, until it has a result.
    #[inline]
    pub(super) fn until<T, E>(
        &self,
        mut call: impl FnMut() -> Result<Option<T>, E>,
    ) -> impl Future<Output = Result<T, E>> {
        (self.sockets.task).wait(self.waiters(), move || call().transpose())
    }

    /// Waits until a non-blocking call may have another result.
    pub(super) async fn changed(&self) {
        self.sockets.task.woken(self.waiters()).await;
    }
}

impl Drop for Handle<'_> {
    fn drop(&mut self) {
        let Sockets { net, task, .. } = self.sockets;
        let table = &mut net.borrow_mut().table;
        if self.entry(table).is_some() {
            table.close(self.id, task.now());
            task.poll_again();
        }
    }
}

impl Net<'_> {
    /// The address that packets to `peer` come from.
    #[inline]
    pub(super) fn source_for(&self, peer: IpAddr) -> Result<IpAddress, Error> {
        let source = match peer {
            _ if peer.is_unspecified() => return Err(Error::InvalidAddress),
            IpAddr::V4(_) => self.ipv4.map(IpAddress::Ipv4),
            IpAddr::V6(_) => guard::source_for(&self.interface, peer),
        };
        let source = source.ok_or(Error::NoAddress)?;
        match self.addresses.has_route(peer) {
            true => Ok(source),
            false => Err(Error::NoRoute),
        }
    }

    /// The source to give a packet that is to come from `local`. `None` leaves it to the route, as
    /// for the answer to what a group or the whole subnet was sent.
    pub(super) fn as_source(&self, local: IpAddr) -> Result<Option<IpAddress>, Error> {
        if local.is_unspecified() || local.is_multicast() || self.is_broadcast(local) {
            Ok(None)
        } else if self.interface.has_ip_addr(local) {
            Ok(Some(local.into()))
        } else {
            Err(Error::InvalidAddress)
        }
    }

    /// A random port whose key is free.
    pub(super) fn ephemeral_port(&mut self, key: &dyn Fn(u16) -> Key) -> Result<u16, Error> {
        let (first, count) = (*EPHEMERAL_PORTS.start(), EPHEMERAL_PORTS.len() as u16);
        let skipped = self.random.below(count.into()) as u16;
        (skipped..skipped + count)
            .map(|place| first + place % count)
            .find(|&port| self.table.find(&key(port)).is_none())
            .ok_or(PoolFull("ephemeral ports").into())
    }
}
