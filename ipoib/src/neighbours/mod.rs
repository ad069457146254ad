//! The neighbour cache: from an IP address to a link address, a path and an address handle.
//!
//! An entry keeps sending by what it knows while it asks again, so a change of subnet manager
//! loses no packet to a known peer.

mod report;
mod upkeep;

use core::net::IpAddr;

use ironband_cm::{Path, PathLookup};
use ironband_hca::ib::{Lid, Qpn};
use ironband_hca::{Arena, BufferQueue, Duration, Handle, Id, Instant, Map, OutOfMemory};

use crate::addresses::NextHop;
use crate::connected::Dial;
use crate::egress::{Hop, TxPath, discard};
use crate::manager::Spent;
use crate::queues::Route;
use crate::rate::RateLimit;
use crate::table::Table;
use crate::wire::address::LinkAddress;
use crate::{Ipoib, Mode};
pub use report::{NeighbourInfo, NeighbourState, Resolution};

/// How long an answer is trusted. It bounds the recovery from a peer's unannounced reboot or move.
const REACHABLE_FOR: Duration = Duration::from_secs(10);
/// How long a stale neighbour has to answer an ordinary packet before it is probed.
const PROBE_DELAY: Duration = Duration::from_secs(1);
/// An entry used this recently is not evicted for a node that only solicits us.
const ACTIVE_FOR: Duration = Duration::from_secs(30);
/// One neighbour's solicitations are answered no more often than this.
const ANSWER_INTERVAL: Duration = Duration::from_millis(10);
/// One neighbour's connections are doubted no more often than this.
const DOUBT_INTERVAL: Duration = Duration::from_millis(50);
const NEW_SENDER_INTERVAL: Duration = Duration::from_millis(1);
/// How many entries are looked at to find one to evict.
const EVICTION_SAMPLE: usize = 8;

pub(crate) enum NeighbourKind {}
type NeighbourId = Id<NeighbourKind>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reach {
    /// Once `until` has passed, the next packet starts a probe.
    Confirmed {
        until: Instant,
    },
    /// Stale and just sent to. A reply before `due` saves the probe.
    Awaiting {
        due: Instant,
    },
    Probing {
        sent: u8,
        due: Instant,
    },
    /// Kept for a moment, so that `resolve` can report the failure.
    Failed {
        until: Instant,
    },
}

impl Reach {
    const UNKNOWN: Self = Self::Probing {
        sent: 0,
        due: Instant::ZERO,
    };
}

enum Lookup {
    /// The path is current, or there is no link address to ask about.
    Idle,
    Due(Instant),
    Asked(Handle<PathLookup>),
    /// The path is missing or in doubt. The next use asks again, but not before `until`.
    Needed {
        until: Instant,
    },
}

pub(crate) struct Neighbour<'m> {
    ip: IpAddr,
    pub(crate) address: Option<LinkAddress>,
    reach: Reach,
    lookup: Lookup,
    pub(crate) path: Option<Path>,
    /// The path may have changed, and the lookup that will tell has not ended.
    is_path_doubted: bool,
    route: Option<Route>,
    pub(crate) waiting: BufferQueue<'m>,
    pub(crate) dial: Dial,
    /// Until when it counts as active. Only our own packets extend this.
    active_until: Instant,
    answer_from: Instant,
    doubt_from: Instant,
}

pub(crate) struct Neighbours<'m> {
    pub(crate) table: Table<'m, Neighbour<'m>, NeighbourKind>,
    by_ip: Map<'m, IpAddr, NeighbourId>,
    /// The last one sent to. May be stale.
    latest: Option<NeighbourId>,
    /// Whether that one may be [`Reach::Awaiting`].
    pub(crate) awaits_reply: bool,
    new_senders: RateLimit,
}

impl<'m> Neighbours<'m> {
    pub(crate) fn new(arena: &mut Arena<'m>, capacity: usize) -> Result<Self, OutOfMemory> {
        const NAME: &str = "IPoIB neighbours";
        Ok(Self {
            table: Table::new(arena, NAME, capacity)?,
            by_ip: Map::new(arena, NAME, capacity)?,
            latest: None,
            awaits_reply: false,
            new_senders: RateLimit::new(NEW_SENDER_INTERVAL, capacity as u64),
        })
    }

    pub(crate) fn get_mut(&mut self, id: NeighbourId) -> Option<&mut Neighbour<'m>> {
        self.table.pool.get_mut(id)
    }

    fn find(&self, ip: IpAddr) -> Option<&Neighbour<'m>> {
        self.table.pool.get(*self.by_ip.get(&ip)?)
    }

    pub(crate) fn address_of(&self, ip: IpAddr) -> Option<LinkAddress> {
        self.find(ip)?.address
    }

    pub(crate) fn waiting(&mut self, id: NeighbourId) -> Option<&mut BufferQueue<'m>> {
        Some(&mut self.get_mut(id)?.waiting)
    }

    pub(crate) fn route(&mut self, id: NeighbourId) -> Option<&mut Route> {
        self.get_mut(id)?.route.as_mut()
    }
}

impl Ipoib<'_> {
    /// The entry for a neighbour that we are about to send to. It is made or checked as needed.
    /// `may_reply`: what is sent may draw a reply, which would confirm the entry.
    pub(crate) fn use_neighbour(&mut self, ip: IpAddr, may_reply: bool) -> Option<NeighbourId> {
        let (now, neighbours) = (self.now, &self.neighbours);
        // Packets come in runs for one neighbour, which then need no hash.
        let is_same = |&id: &_| (neighbours.table.pool.get(id)).is_some_and(|last| last.ip == ip);
        let known =
            (neighbours.latest.filter(is_same)).or_else(|| neighbours.by_ip.get(&ip).copied());
        self.neighbours.latest = known.or_else(|| self.add_neighbour(ip, false));
        let id = self.neighbours.latest?;
        let neighbour = self.neighbours.get_mut(id)?;
        neighbour.active_until = now + ACTIVE_FOR;
        if !matches!(neighbour.reach, Reach::Confirmed { until } if now < until) {
            self.check_neighbour(id, may_reply);
        }
        Some(id)
    }

    fn check_neighbour(&mut self, id: NeighbourId, may_reply: bool) -> Option<()> {
        let table = &mut self.neighbours.table;
        let neighbour = table.pool.get_mut(id)?;
        match neighbour.reach {
            Reach::Probing { .. } => {}
            Reach::Awaiting { .. } if may_reply => self.neighbours.awaits_reply = true,
            Reach::Confirmed { .. } if may_reply && table.timers.due(id).is_none() => {
                let due = self.now + PROBE_DELAY;
                (neighbour.reach, self.neighbours.awaits_reply) = (Reach::Awaiting { due }, true);
                table.timers.set(id, due);
            }
            _ => {
                neighbour.reach = Reach::UNKNOWN;
                table.wake(id);
            }
        }
        Some(())
    }

    /// A datagram from the latest neighbour's address, LID and QP confirms it, as ARP would.
    pub(crate) fn on_possible_reply(
        &mut self,
        ip: Option<IpAddr>,
        source: (Lid, Qpn),
    ) -> Option<()> {
        let (id, table) = (self.neighbours.latest?, &mut self.neighbours.table);
        let Some(
            neighbour @ &mut Neighbour {
                reach: Reach::Awaiting { due },
                ..
            },
        ) = table.pool.get_mut(id)
        else {
            self.neighbours.awaits_reply = false;
            return None;
        };
        if (ip?, source)
            == (
                neighbour.ip,
                (neighbour.path?.dlid, neighbour.address?.qpn()),
            )
        {
            let until = self.now + self.random.jitter(REACHABLE_FOR);
            (neighbour.reach, self.neighbours.awaits_reply) = (Reach::Confirmed { until }, false);
            // Any other work for the entry would have moved its timer.
            if table.timers.due(id) == Some(due) {
                table.timers.cancel(id);
            }
        }
        Some(())
    }

    /// `is_unsolicited`: the neighbour has asked for us, and we have sent it nothing.
    fn add_neighbour(&mut self, ip: IpAddr, is_unsolicited: bool) -> Option<NeighbourId> {
        let (now, table) = (self.now, &mut self.neighbours.table);
        if table.pool.vacant().is_err() {
            let victim = table.victim(EVICTION_SAMPLE, |entry| {
                Some(entry.active_until).filter(|&until| !is_unsolicited || until <= now)
            })?;
            self.remove_neighbour(victim);
            self.counters.neighbours_evicted += 1;
        }
        let neighbour = Neighbour {
            ip,
            address: None,
            reach: Reach::UNKNOWN,
            lookup: Lookup::Idle,
            path: None,
            is_path_doubted: false,
            route: None,
            waiting: BufferQueue::new(),
            dial: Dial::default(),
            active_until: Instant::ZERO,
            answer_from: Instant::ZERO,
            doubt_from: Instant::ZERO,
        };
        let id = self.neighbours.table.pool.insert(neighbour).ok()?;
        self.neighbours.by_ip.insert(ip, id).ok()?;
        self.neighbours.table.wake(id);
        Some(id)
    }

    fn remove_neighbour(&mut self, id: NeighbourId) {
        self.forget_path(id);
        if let Some(mut neighbour) = self.neighbours.table.remove(id) {
            self.neighbours.by_ip.remove(&neighbour.ip);
            self.counters.tx_drop_unresolved += discard(&mut neighbour.waiting);
        }
    }

    pub(crate) fn clear_neighbours(&mut self) {
        for index in 0..self.neighbours.table.pool.capacity() {
            if let Some(id) = self.neighbours.table.pool.id_at(index) {
                self.remove_neighbour(id);
            }
        }
    }

    /// Paths may have changed: each is asked for again when it is next used.
    pub(crate) fn doubt_paths(&mut self) {
        for (_, neighbour) in self.neighbours.table.pool.iter_mut() {
            neighbour.is_path_doubted = true;
            if matches!(neighbour.lookup, Lookup::Idle) && neighbour.path.is_some() {
                neighbour.lookup = Lookup::Needed {
                    until: Instant::ZERO,
                };
            }
        }
    }

    fn set_lookup(&mut self, id: NeighbourId, lookup: Lookup) {
        let Some(neighbour) = self.neighbours.get_mut(id) else {
            return;
        };
        if let Lookup::Asked(old) = core::mem::replace(&mut neighbour.lookup, lookup) {
            self.manager.spend(Some(Spent::Lookup(old)));
        }
        self.neighbours.table.wake(id);
    }

    /// Asks for the path again if it is missing or in doubt, since it is about to be used.
    fn refresh_path(&mut self, id: NeighbourId) {
        if let Some(&mut Neighbour {
            lookup: Lookup::Needed { until },
            ..
        }) = self.neighbours.get_mut(id)
        {
            self.set_lookup(id, Lookup::Due(until));
        }
    }

    /// Drops the address handle and the connection, which depend on the link address and path.
    fn forget_route(&mut self, id: NeighbourId) {
        let Some(neighbour) = self.neighbours.get_mut(id) else {
            return;
        };
        let dial = core::mem::take(&mut neighbour.dial);
        self.queues.sender.retire(neighbour.route.take());
        self.hang_up(dial);
    }

    fn forget_path(&mut self, id: NeighbourId) {
        self.forget_route(id);
        self.set_lookup(id, Lookup::Idle);
        if let Some(neighbour) = self.neighbours.get_mut(id) {
            neighbour.path = None;
        }
    }

    pub(crate) fn neighbour_tx_path(&mut self, id: NeighbourId, is_data: bool) -> TxPath {
        let Some((neighbour, carrier)) = self.neighbours.get_mut(id).zip(self.carrier.as_ref())
        else {
            return TxPath::Gone;
        };
        let (has_route, mtu) = (neighbour.route.is_some(), carrier.datagram_mtu);
        let connects = self.config.mode == Mode::Connected
            && is_data
            && neighbour
                .address
                .is_some_and(LinkAddress::accepts_connections);
        if matches!(neighbour.lookup, Lookup::Needed { .. }) {
            self.refresh_path(id);
        }
        if !has_route {
            return TxPath::Wait;
        }
        connects
            .then(|| self.connected_tx_path(id))
            .flatten()
            .unwrap_or(TxPath::Datagram { mtu })
    }

    /// The largest packet that reaches `destination` in one piece, as far as is known now.
    pub fn mtu_towards(&self, destination: IpAddr) -> usize {
        let datagram_mtu = self
            .carrier
            .as_ref()
            .map_or(0, |carrier| carrier.datagram_mtu);
        let connected_mtu = match self.next_hop(destination) {
            Some(NextHop::Ourselves) => Some(self.config.mtu_max()),
            Some(NextHop::Neighbour(ip) | NextHop::Gateway(ip)) => self
                .neighbours
                .find(ip)
                .and_then(|neighbour| self.connected_mtu(neighbour)),
            _ => None,
        };
        self.within_path(destination, connected_mtu.unwrap_or(datagram_mtu))
    }

    /// Whether the rate limit admits a solicitation from a node that has no entry.
    pub(crate) fn admit_new_sender(&mut self) -> bool {
        let allowed = self.neighbours.new_senders.allows(self.now);
        self.counters.rx_drop_solicitation_rate += u64::from(!allowed);
        allowed
    }

    /// Learns from a solicitation for our address. Returns whom to answer, unless the sender asks
    /// too often or there is no room for it.
    pub(crate) fn admit_solicitation(
        &mut self,
        ip: IpAddr,
        address: Option<LinkAddress>,
        lid: Option<Lid>,
    ) -> Option<Hop> {
        let now = self.now;
        let known = self.neighbours.by_ip.get(&ip).copied();
        if known.is_none() && !self.admit_new_sender() {
            return None;
        }
        let Some(id) = known.or_else(|| self.add_neighbour(ip, true)) else {
            self.counters.tx_drop_table_full += 1;
            return None;
        };
        let neighbour = self.neighbours.get_mut(id)?;
        if now < neighbour.answer_from {
            self.counters.rx_drop_solicitation_rate += 1;
            return None;
        }
        neighbour.answer_from = now + ANSWER_INTERVAL;
        if let Some(address) = address {
            self.confirm(id, address, lid);
        }
        Some(Hop::Neighbour(id))
    }

    /// Learns from an answer or an announcement, if it is about a neighbour that has an entry.
    pub(crate) fn overhear(&mut self, ip: IpAddr, address: LinkAddress, lid: Option<Lid>) {
        if let Some(&id) = self.neighbours.by_ip.get(&ip) {
            self.confirm(id, address, lid);
        }
    }

    /// A node at `address` probes for `ip` or announces it, as it does when it starts. A card that
    /// numbers its QPs itself has the same address after a reboot, so only the peer can tell.
    pub(crate) fn on_claim(&mut self, ip: IpAddr, address: LinkAddress) {
        if let Some(&id) = self.neighbours.by_ip.get(&ip)
            && let Some(neighbour) = self.neighbours.get_mut(id)
            && neighbour.address == Some(address)
            && neighbour.doubt_from <= self.now
        {
            neighbour.doubt_from = self.now + DOUBT_INTERVAL;
            self.doubt_connections(id, address);
        }
    }

    /// An ARP or discovery packet has come from the neighbour, at `address` and `lid`.
    fn confirm(&mut self, id: NeighbourId, address: LinkAddress, lid: Option<Lid>) {
        let until = self.now + self.random.jitter(REACHABLE_FOR);
        let Some(neighbour) = self.neighbours.get_mut(id) else {
            return;
        };
        neighbour.reach = Reach::Confirmed { until };
        let old = neighbour.address.replace(address);
        let is_idle = matches!(neighbour.lookup, Lookup::Idle);
        let has_moved = (is_idle || matches!(neighbour.lookup, Lookup::Needed { .. }))
            && neighbour
                .path
                .zip(lid)
                .is_some_and(|(path, lid)| path.dlid != lid);
        neighbour.is_path_doubted |= has_moved;
        if old.map(LinkAddress::gid) != Some(address.gid()) || (has_moved && old != Some(address)) {
            self.forget_path(id);
            self.set_lookup(id, Lookup::Due(self.now));
        } else if has_moved && is_idle {
            self.set_lookup(id, Lookup::Due(self.now));
        } else if has_moved {
            self.refresh_path(id);
        } else if old != Some(address) {
            self.forget_route(id);
        }
        if let Some(old) =
            old.filter(|old| old.gid() == address.gid() && old.qpn() != address.qpn())
        {
            self.close_connections_from(old);
        }
        self.neighbours.table.wake(id);
    }
}
