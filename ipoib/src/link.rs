//! Bring-up and tear-down. Each stage rests on the one before:
//!
//! 1. an [`Attachment`]: an active port that is in the partition;
//! 2. membership of the broadcast group, which gives the Q_Key and the MTU;
//! 3. the card's queues;
//! 4. a [`Carrier`], once the QP is attached to the broadcast group.
//!
//! Every change, whatever its cause, ends in [`Ipoib::review_link`], which compares what there is
//! with what there should be.

use core::net::Ipv4Addr;

use ironband_cm::wire::sa::status::INVALID;
use ironband_cm::{Management, SaError};
use ironband_hca::ib::{Gid, Lid, Pkey, Port, Qpn};
use ironband_hca::verbs::{PortInfo, PortState};
use ironband_hca::{Duration, Instant};
use smoltcp::wire::Ipv6Cidr;

use crate::claims::Slot;
use crate::egress::discard;
use crate::queues::Binding;
use crate::wire::FRAME_HEADER_LEN;
use crate::wire::address::{LinkAddress, link_local, mgid};
use crate::{ClientId, Ipoib, Mode, Status};

const REBUILD_DELAY: Duration = Duration::from_secs(1);
const LINK_LOCAL_PREFIX_LEN: u8 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Attachment {
    pub(crate) port: Port,
    gid: Gid,
    lid: Lid,
    /// As the port holds it.
    pub(crate) pkey: Pkey,
    pkey_index: u16,
}

/// A link that carries packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Carrier {
    pub(crate) address: LinkAddress,
    pub(crate) qpn: Qpn,
    pub(crate) lid: Lid,
    /// The most that the broadcast group allows.
    pub(crate) group_mtu: usize,
    pub(crate) datagram_mtu: usize,
}

/// The link's addresses and sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    pub port: Port,
    /// As the port holds it, so without the top bit on a limited member.
    pub pkey: Pkey,
    pub address: LinkAddress,
    pub lid: Lid,
    pub mode: Mode,
    pub mtu: usize,
    /// The MTU of multicast, and towards neighbours that take no connections.
    pub datagram_mtu: usize,
    /// What DHCP knows us by, if it is in use.
    pub client_id: Option<ClientId>,
}

impl<'m> Ipoib<'m> {
    /// `None` until the link carries packets.
    pub fn link(&self) -> Option<Link> {
        let (
            Attachment {
                port, pkey, lid, ..
            },
            carrier,
        ) = self.attachment.ok().zip(self.carrier)?;
        Some(Link {
            port,
            pkey,
            address: carrier.address,
            lid,
            mode: self.config.mode,
            mtu: self.mtu(),
            datagram_mtu: carrier.datagram_mtu,
            client_id: self.dhcp.as_ref().map(|client| *client.id()),
        })
    }

    /// The largest packet that a peer may send us in one piece.
    pub(crate) fn mtu(&self) -> usize {
        match (self.config.mode, &self.carrier) {
            (Mode::Datagram, Some(carrier)) => carrier.datagram_mtu,
            _ => self.mtu_ceiling(),
        }
    }

    /// The `mtu` setting, or else the lease's.
    pub(crate) fn mtu_ceiling(&self) -> usize {
        let leased = || self.dhcp.as_ref()?.lease()?.mtu;
        let mtu = self
            .config
            .mtu
            .or_else(leased)
            .map_or(usize::MAX, usize::from);
        mtu.min(self.config.mtu_max())
    }

    /// The interface's state, which names the first thing missing.
    pub fn status(&self) -> Status {
        let attachment = match self.attachment {
            Ok(attachment) => attachment,
            Err(status) => return status,
        };
        if self.carrier.is_some() {
            return self.address_status();
        }
        let group = mgid(Ipv4Addr::BROADCAST.into(), attachment.pkey);
        let problem = self.groups.broadcast_status().problem;
        let (problem, needs) = match problem {
            Some(SaError::BeyondPort(needs)) => (Some(SaError::Refused(INVALID)), Some(needs)),
            other => (other, None),
        };
        match (problem, self.verbs.port(attachment.port), self.queue_error) {
            (Some(SaError::NoSuchGroup), ..) => Status::NoGroup(group),
            (Some(SaError::NoAnswer | SaError::Malformed), ..) => Status::JoinUnanswered(group),
            (
                Some(SaError::Refused(status)),
                Some(PortInfo {
                    lanes, speed, mtu, ..
                }),
                _,
            ) => Status::JoinRefused {
                group,
                status,
                lanes,
                speed,
                mtu,
                needs,
            },
            (.., Some(error)) => Status::NoQueues(error),
            _ => Status::Joining(group),
        }
    }

    /// Takes the interface and its port down, or lets them come up. With no port set, that is
    /// every port. It holds across resets of the card, even if it is asked for during one.
    pub fn set_enabled(&mut self, enabled: bool) {
        (self.is_enabled, self.link_changed) = (Some(enabled), true);
        for (port, _) in self.candidate_ports() {
            self.verbs.set_port_enabled(port, enabled);
        }
    }

    fn candidate_ports(&self) -> impl Iterator<Item = (Port, PortInfo)> {
        let count = self.verbs.info().map_or(0, |info| info.port_count);
        let ports = (1..=count).filter(|&port| self.config.port.is_none_or(|set| set == port));
        ports.filter_map(|port| Some((Port(port), self.verbs.port(Port(port))?)))
    }

    /// The slot and the P_Key with which `port` is in the interface's partition.
    fn find_pkey(&self, port: Port, cm: &Management<'m>) -> Option<(u16, Pkey)> {
        let wanted = (self.config.pkey.map(Pkey)).or_else(|| self.verbs.pkey(port, 0));
        cm.find_pkey(port, wanted.filter(|pkey| pkey.partition() != 0)?)
    }

    /// The port that has come furthest. One that is in use keeps its place while it is active and
    /// in the partition.
    fn choose_port(&self, cm: &Management<'m>) -> Result<(Port, PortInfo), Status> {
        let (set, current) = (
            self.config.port.map(Port),
            self.attachment.ok().map(|now| now.port),
        );
        let mut best = None;
        for (port, PortInfo { state, .. }) in self.candidate_ports() {
            let is_member = self.find_pkey(port, cm).is_some();
            let rank = (state, is_member, Some(port) == current);
            if best.is_none_or(|(_, best)| rank > best) {
                best = Some((port, rank));
            }
        }
        match best.ok_or(Status::NoPort(set))? {
            (port, (PortState::Active, ..)) => {
                Ok((port, self.verbs.port(port).ok_or(Status::NoPort(set))?))
            }
            (_, (PortState::Down, ..)) => Err(Status::NoLink(set)),
            (port, _) => Err(Status::NoSubnetManager(port)),
        }
    }

    /// A port whose link the node has just restarted, and until when it may take to train.
    fn training_port(&self, cm: &Management<'m>) -> Option<(Port, Instant)> {
        self.candidate_ports()
            .filter_map(|(port, _)| Some((port, cm.training_deadline(port)?)))
            .find(|&(_, deadline)| self.now < deadline)
    }

    fn find_attachment(&self, cm: &Management<'m>) -> Result<Attachment, Status> {
        match (self.is_stopping, self.has_card, self.is_enabled) {
            (true, ..) => return Err(Status::Stopped),
            (_, false, _) => return Err(Status::NoCard),
            (.., Some(false)) => return Err(Status::Disabled),
            _ => {}
        }
        let (port, PortInfo { gid, lid, .. }) = self.choose_port(cm)?;
        let set = self.config.pkey.map(Pkey);
        let (pkey_index, pkey) = self
            .find_pkey(port, cm)
            .ok_or(Status::NoPkey { port, pkey: set })?;
        if self.is_standby {
            return Err(Status::Standby(port));
        }
        Ok(Attachment {
            port,
            gid,
            lid,
            pkey,
            pkey_index,
        })
    }

    pub(crate) fn review_link(&mut self, cm: &mut Management<'m>) {
        let mut attachment = self.find_attachment(cm);
        if let (Err(Status::NoLink(_)), Some((port, deadline))) =
            (attachment, self.training_port(cm))
        {
            (attachment, self.review_at) = (Err(Status::NoSubnetManager(port)), Some(deadline));
        }
        if attachment != self.attachment {
            self.set_attachment(attachment);
        }
        if self.is_stopping {
            self.close_queues();
        }
        if self.is_stopping || self.is_standby {
            self.manager.close(cm);
        }
        if let Ok(attachment) = attachment {
            self.review_queues(attachment, cm);
            self.review_carrier(attachment);
        }
        self.link_changed = false;
        self.generation = self.generation.wrapping_add(1);
    }

    /// The queues stay, so a link that only flaps keeps the address that its peers know. So do
    /// the connections that peers opened, since nothing tells a peer of the flap.
    pub(crate) fn set_attachment(&mut self, attachment: Result<Attachment, Status>) {
        self.lose_carrier();
        self.leave_broadcast();
        self.attachment = attachment;
        if let Ok(new @ Attachment { gid, .. }) = attachment {
            let old = self.last_attachment.replace(new);
            if old != Some(new) {
                self.clear_connections();
            }
            self.counters.port_moves += u64::from(self.claims.note_port(gid));
            if self.claims.address(Slot::LinkLocal).is_none() {
                let link_local = Ipv6Cidr::new(link_local(gid), LINK_LOCAL_PREFIX_LEN);
                self.claim(Slot::LinkLocal, Some(link_local.into()));
            }
            self.join_broadcast();
        }
    }

    fn review_queues(&mut self, attachment: Attachment, cm: &mut Management<'m>) {
        let Some(group) = self.groups.broadcast_status().group else {
            return;
        };
        let binding = Binding {
            port: attachment.port,
            pkey_index: attachment.pkey_index,
            qkey: group.qkey,
        };
        if self.queues.open.is_some_and(|open| open.binding != binding) {
            self.close_queues();
        }
        if self.queues.is_closed()
            && self.rebuild_at.is_none()
            && let Err(error) = self.queues.start(binding)
        {
            self.fail_queues(error);
        }
        if let Err(error) = self.listen(cm) {
            self.fail_queues(error);
        }
    }

    fn review_carrier(&mut self, attachment: Attachment) {
        let (Some(group), Some(open)) = (self.groups.broadcast_status().group, self.queues.open)
        else {
            if self.carrier.is_some() {
                self.lose_carrier();
            }
            return;
        };
        // A new multicast LID is no reason to stop unicast.
        if self.carrier.is_none() && !self.groups.broadcast_works() {
            return;
        }
        let group_mtu = group.mtu.bytes() - FRAME_HEADER_LEN;
        let carrier = Carrier {
            address: LinkAddress::new(
                open.qpn,
                attachment.gid,
                self.config.mode == Mode::Connected,
            ),
            qpn: open.qpn,
            lid: attachment.lid,
            group_mtu,
            datagram_mtu: group_mtu.min(self.mtu_ceiling()),
        };
        if self.carrier.replace(carrier).is_none() {
            self.queue_error = None;
            self.review_groups();
            self.start_dhcp(attachment.gid);
            self.start_self_assigning(attachment.gid);
            self.renew_claims();
        }
    }

    fn lose_carrier(&mut self) {
        self.carrier = None;
        self.clear_neighbours();
        self.clear_groups();
        self.reassembly.clear(&mut self.counters);
        self.counters.tx_drop_link_down += self.outbox.discard_backlog();
        self.counters.rx_drop_link_down += discard(&mut self.inbox);
    }

    pub(crate) fn close_queues(&mut self) {
        self.lose_carrier();
        self.clear_connections();
        self.stop_listening();
        self.queues.close();
        (self.link_changed, self.is_send_armed, self.must_poll) = (true, false, false);
    }

    /// Something went wrong with the queues: start them afresh in a moment.
    pub(crate) fn fail_queues(&mut self, error: impl Into<ironband_cm::Error>) {
        if self.rebuild_at.is_none() {
            self.counters.queue_failures += 1;
            self.link_timer = Instant::ZERO;
            (self.queue_error, self.rebuild_at) =
                (Some(error.into()), Some(self.now + REBUILD_DELAY));
        }
        self.close_queues();
    }
}
