//! Whether each of the interface's addresses is ours to use: probing, announcing and defending
//! (RFC 5227; RFC 4862, section 5.4).
//!
//! An address reaches [`Addresses`](crate::Addresses) once nobody has answered its probes, and stays
//! there while the link is away. The probes take 0.3 s and not the RFCs' several seconds, so more
//! follow the first announcement, and an answer still counts until the second.
//!
//! A self-assigned IPv4 address (RFC 3927) is never waited for: another takes its place.

use core::net::IpAddr;

use ironband_hca::ib::{Gid, Lid};
use ironband_hca::{Duration, Instant};
use smoltcp::wire::IpCidr;

use crate::self_assigned::Candidates;
use crate::wire::address::{ALL_NODES, solicited_node};
use crate::{Config, Conflict, Ipoib, Ipv4Source, LinkAddress, Status};

const PROBES: u8 = 3;
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// A rival counts as gone after these, which outlast a flap of its link or a reset of its card.
const WATCH_PROBES: u8 = 5;
const WATCH_INTERVAL: Duration = Duration::from_secs(3);
/// Between the two announcements. The first probes may have left before the switches knew of our
/// join, and Linux answers only probes.
const LATE_PROBE_INTERVAL: Duration = Duration::from_millis(500);
const DEFEND_INTERVAL: Duration = Duration::from_secs(10);
/// How long IPv6's probes wait for the groups on which they are sent and answered.
const GROUPS_WAIT: Duration = Duration::from_secs(1);
const GROUPS_POLL: Duration = Duration::from_millis(1);
/// How many of the interface's ports are remembered.
const PORTS_KEPT: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Slot {
    Ipv4,
    LinkLocal,
    Ipv6,
}

impl Slot {
    const ALL: [Self; 3] = [Self::Ipv4, Self::LinkLocal, Self::Ipv6];
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// Not in use.
    Wanted,
    /// In use, and probed again because another node may have taken it while the link was away.
    Returning,
    /// In use and announced once.
    Announced,
    /// In use, and no longer given up to a rival.
    Established,
}

#[derive(Clone, Copy)]
struct Claim {
    cidr: IpCidr,
    standing: Standing,
    rival: Option<Conflict>,
    probes_left: u8,
    /// Of the next probe or announcement.
    due: Instant,
    began_at: Instant,
    defend_from: Instant,
}

impl Claim {
    fn new(cidr: IpCidr, now: Instant) -> Self {
        Self {
            cidr,
            standing: Standing::Wanted,
            rival: None,
            probes_left: PROBES,
            due: now,
            began_at: now,
            defend_from: now,
        }
    }

    fn address(&self) -> IpAddr {
        self.cidr.address().into()
    }

    fn is_in_use(&self) -> bool {
        self.standing != Standing::Wanted
    }

    /// Stays in use, but gives way to a rival until `probes` more have gone unanswered.
    fn reopen(&mut self, probes: u8, now: Instant) {
        (self.standing, self.probes_left) = (Standing::Announced, probes);
        self.due = now + LATE_PROBE_INTERVAL;
    }
}

pub(crate) struct Claims {
    slots: [Option<Claim>; Slot::ALL.len()],
    /// Why the last leased or self-assigned address was given up, until there is another.
    declined: Option<Conflict>,
    /// If the IPv4 address is self-assigned.
    candidates: Option<Candidates>,
    /// The GUIDs of the ports that the interface has been on.
    ports: heapless::HistoryBuf<u64, PORTS_KEPT>,
    /// Neighbours know the addresses by another port.
    has_moved: bool,
}

fn guid(gid: Gid) -> u64 {
    u128::from_be_bytes(gid.0) as u64
}

impl Claims {
    pub(crate) fn new(config: &Config) -> Self {
        let wanted = [
            config.ipv4.fixed().map(IpCidr::Ipv4),
            None,
            config.ipv6.map(IpCidr::Ipv6),
        ];
        Self {
            slots: wanted.map(|cidr| Some(Claim::new(cidr?, Instant::ZERO))),
            declined: None,
            candidates: None,
            ports: heapless::HistoryBuf::new(),
            has_moved: false,
        }
    }

    /// The interface is on the port that has `gid`. True if it was on another before.
    pub(crate) fn note_port(&mut self, gid: Gid) -> bool {
        let last = self.ports.recent().copied();
        if last != Some(guid(gid)) {
            self.ports.write(guid(gid));
        }
        let is_move = last.is_some_and(|last| last != guid(gid));
        self.has_moved |= is_move;
        is_move
    }

    fn get_mut(&mut self, slot: Slot) -> Option<&mut Claim> {
        self.slots[slot as usize].as_mut()
    }

    /// The slot's address, whether or not it is in use.
    pub(crate) fn address(&self, slot: Slot) -> Option<IpAddr> {
        self.slots[slot as usize].as_ref().map(Claim::address)
    }

    pub(crate) fn find(&self, address: IpAddr) -> Option<Slot> {
        Slot::ALL
            .into_iter()
            .find(|&slot| self.address(slot) == Some(address))
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let dues = self.slots.iter().flatten().map(|claim| claim.due);
        let next = self.candidates.as_ref().map(Candidates::deadline);
        dues.chain(next).min()?.if_ever()
    }

    fn candidates_for(&mut self, slot: Slot) -> Option<&mut Candidates> {
        self.candidates.as_mut().filter(|_| slot == Slot::Ipv4)
    }

    /// The subnet manager has changed, as it does when two subnets are joined. The probes go on
    /// for long enough to follow our new join of the broadcast group.
    pub(crate) fn doubt_self_assigned(&mut self, now: Instant) {
        if self.candidates.is_some()
            && let Some(claim) = self.get_mut(Slot::Ipv4)
            && matches!(claim.standing, Standing::Announced | Standing::Established)
        {
            claim.reopen(WATCH_PROBES, now);
        }
    }
}

impl Ipoib<'_> {
    /// The link has come up on the port that has `gid`.
    pub(crate) fn start_self_assigning(&mut self, gid: Gid) {
        if self.config.ipv4 == Ipv4Source::LinkLocal && self.claims.candidates.is_none() {
            self.claims.candidates = Some(Candidates::new(guid(gid), self.now));
            self.try_next_candidate();
        }
    }

    fn try_next_candidate(&mut self) -> Option<()> {
        let candidate = self.claims.candidates.as_mut()?.poll(self.now)?;
        self.claim(Slot::Ipv4, Some(candidate.into()));
        Some(())
    }

    /// Sets the address that a slot should have. True if that is a new one.
    pub(crate) fn claim(&mut self, slot: Slot, cidr: Option<IpCidr>) -> bool {
        let claim = &mut self.claims.slots[slot as usize];
        let is_new = match (claim.as_mut(), cidr) {
            (Some(claim), Some(cidr)) if claim.cidr.address() == cidr.address() => {
                claim.cidr = cidr;
                false
            }
            _ => {
                *claim = cidr.map(|cidr| Claim::new(cidr, self.now));
                claim.is_some()
            }
        };
        self.claims
            .declined
            .take_if(|_| is_new && slot == Slot::Ipv4);
        self.publish_addresses();
        is_new
    }

    fn publish_addresses(&mut self) {
        let [ipv4, link_local, ipv6] =
            (self.claims.slots).map(|claim| Some(claim.filter(Claim::is_in_use)?.cidr));
        let v6 = |cidr| match cidr? {
            IpCidr::Ipv6(cidr) => Some(cidr),
            IpCidr::Ipv4(_) => None,
        };
        let ipv4 = ipv4.and_then(|cidr| match cidr {
            IpCidr::Ipv4(cidr) => Some(cidr),
            IpCidr::Ipv6(_) => None,
        });
        if core::mem::replace(&mut self.addresses.ipv4, ipv4) != ipv4 {
            self.destinations.forget_routers(|router| router.is_ipv4());
        }
        (self.addresses.link_local, self.addresses.ipv6) = (v6(link_local), v6(ipv6));
        self.generation = self.generation.wrapping_add(1);
    }

    /// The link has come up: probes again. An address in use with a known rival is only announced.
    /// After a move the announcement comes first, since neighbours send to the old port until then.
    /// Not so for an IPv4 address that is not static, which may be another node's on the new port's network.
    pub(crate) fn renew_claims(&mut self) {
        let (now, has_moved) = (self.now, core::mem::take(&mut self.claims.has_moved));
        for slot in Slot::ALL {
            let is_static = slot != Slot::Ipv4 || self.config.ipv4.fixed().is_some();
            let Some(claim) = self.claims.get_mut(slot) else {
                continue;
            };
            (claim.due, claim.began_at) = (now, now);
            claim.probes_left = claim.rival.map_or(PROBES, |_| WATCH_PROBES);
            let address = claim.address();
            match (claim.is_in_use(), claim.rival) {
                (true, None) if has_moved && is_static => {
                    (claim.standing, claim.probes_left) = (Standing::Returning, 0);
                }
                (true, None) => claim.standing = Standing::Returning,
                (true, Some(_)) => self.announce(address),
                (false, _) => {}
            }
        }
    }

    /// Sends the probes and announcements that are due.
    pub(crate) fn reconcile_claims(&mut self) {
        if self.carrier.is_some() {
            self.try_next_candidate();
        }
        for slot in Slot::ALL {
            let claim = self.claims.slots[slot as usize].filter(|_| self.carrier.is_some());
            if let Some(claim) = claim.filter(|claim| claim.due <= self.now) {
                self.reconcile_claim(slot, claim);
            }
        }
    }

    fn reconcile_claim(&mut self, slot: Slot, mut claim: Claim) {
        let (now, address) = (self.now, claim.address());
        if claim.probes_left == 0 {
            (claim.standing, claim.due) = match claim.standing {
                Standing::Wanted | Standing::Returning => {
                    claim.probes_left = PROBES;
                    (Standing::Announced, now + LATE_PROBE_INTERVAL)
                }
                _ => (Standing::Established, Instant::NEVER),
            };
            if claim.standing == Standing::Established
                && let Some(candidates) = self.claims.candidates_for(slot)
            {
                candidates.settle();
            }
            claim.rival = None;
            self.claims.slots[slot as usize] = Some(claim);
            self.publish_addresses();
            return self.announce(address);
        }
        if now < claim.began_at + GROUPS_WAIT && !self.can_probe(address) {
            claim.due = now + GROUPS_POLL;
        } else {
            claim.probes_left -= 1;
            claim.due = now
                + match (claim.rival, claim.standing) {
                    (Some(_), _) => WATCH_INTERVAL,
                    (None, Standing::Announced) => LATE_PROBE_INTERVAL,
                    (None, _) => PROBE_INTERVAL,
                };
            self.probe(address);
        }
        self.claims.slots[slot as usize] = Some(claim);
    }

    fn can_probe(&self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(_) => true,
            IpAddr::V6(address) => {
                self.hears(ALL_NODES.into()) && self.hears(solicited_node(address).into())
            }
        }
    }

    /// Another node has said that it has the slot's address.
    pub(crate) fn on_rival(&mut self, slot: Slot, owner: Option<LinkAddress>) -> Option<()> {
        // What we sent from an earlier QP or port may still be on its way.
        let is_ours = |owner: LinkAddress| self.claims.ports.contains(&guid(owner.gid()));
        if self.carrier.is_none() || owner.is_some_and(is_ours) {
            return None;
        }
        self.counters.address_conflicts += 1;
        if self.claims.candidates_for(slot).is_some() {
            return self.on_self_assigned_rival(owner);
        }
        let (now, claim) = (self.now, self.claims.get_mut(slot)?);
        let address = claim.address();
        let (conflict, is_kept) = (
            Conflict { address, owner },
            claim.standing == Standing::Established,
        );
        if !is_kept && slot == Slot::Ipv4 && self.dhcp.is_some() {
            self.claims.declined = Some(conflict);
            self.decline_lease();
            return Some(());
        }
        (claim.probes_left, claim.due) = (WATCH_PROBES, now + WATCH_INTERVAL);
        if !is_kept {
            claim.standing = Standing::Wanted;
        }
        // A stream of claims draws neither a stream of answers nor one of status lines.
        let may_defend = claim.defend_from <= now;
        if may_defend {
            claim.defend_from = now + DEFEND_INTERVAL;
        }
        if may_defend || claim.rival.is_none() {
            claim.rival = Some(conflict);
            self.publish_addresses();
        }
        if may_defend && is_kept {
            self.announce(address);
        }
        Some(())
    }

    /// Defends the address once, and gives it up if the rival stays (RFC 3927, section 2.5).
    fn on_self_assigned_rival(&mut self, owner: Option<LinkAddress>) -> Option<()> {
        let (now, claim) = (self.now, self.claims.get_mut(Slot::Ipv4)?);
        let address = claim.address();
        if claim.standing == Standing::Established && claim.defend_from <= now {
            claim.defend_from = now + DEFEND_INTERVAL;
            // A rival with a static address may neither defend it nor leave it.
            claim.reopen(PROBES, now);
            self.announce(address);
        } else {
            self.claims.candidates.as_mut()?.reject(now);
            self.claims.declined = Some(Conflict { address, owner });
            self.claim(Slot::Ipv4, None);
            self.try_next_candidate();
        }
        Some(())
    }

    /// The node at `lid` is probing for `address`. If we are too, the lower LID wins: were both to
    /// hold back, each would watch the other for ever.
    pub(crate) fn on_rival_probe(
        &mut self,
        address: IpAddr,
        prober: Option<LinkAddress>,
        lid: Option<Lid>,
    ) -> Option<()> {
        let slot = self.claims.find(address)?;
        if lid?.0 < self.carrier?.lid.0 {
            self.on_rival(slot, prober);
        }
        Some(())
    }

    /// The status of a link that carries packets.
    pub(crate) fn address_status(&self) -> Status {
        let claims = || self.claims.slots.iter().flatten();
        let is_probed = |claim: &&Claim| {
            claim.rival.is_none()
                && matches!(claim.standing, Standing::Wanted | Standing::Returning)
        };
        let conflict = claims().find_map(|claim| claim.rival);
        let Some(ipv4) = self.claims.slots[Slot::Ipv4 as usize] else {
            let conflict = self.claims.declined.or(conflict);
            return conflict.map_or(Status::NoLease, Status::AddressInUse);
        };
        match (self.addresses.ipv4, claims().find(is_probed), conflict) {
            (None, ..) => ipv4
                .rival
                .map_or(Status::Probing(ipv4.address()), Status::AddressInUse),
            (_, Some(claim), _) => Status::Probing(claim.address()),
            (Some(address), None, Some(conflict)) => Status::Contested { address, conflict },
            (Some(address), None, None) => Status::Up(address),
        }
    }
}
