//! From a completion to an IP packet that smoltcp may read: checksums, fragments, and the
//! protocols that end in this crate.

use core::net::Ipv6Addr;

use ironband_hca::ib::{GRH_LEN, Lid, Qpn};
use ironband_hca::verbs::{Completion, Done, Error, Source, Status};
use ironband_hca::{Buffer, Instant};

use crate::Ipoib;
use crate::link::Carrier;
use crate::queues::{DATAGRAM_QP, Side};
use crate::wire::extension::{self, Refusal};
use crate::wire::icmp::{self, Redirect, TooBig};
use crate::wire::ip::{Ipv6Header, Layout};
use crate::wire::{EtherType, FRAME_HEADER_LEN, mss, nd};

/// The most completions taken from one CQ in one step.
const POLL_BUDGET: usize = 128;
const POLL_BATCH: usize = 16;
/// A round that finds this many packets is followed by another poll instead of an interrupt.
pub(crate) const BUSY_PACKETS: usize = 8;
/// The cookie of a buffer in the inbox that holds a fragment.
const FRAGMENT: u64 = 1;
const WHOLE: u64 = 0;

type Batch<'m> = heapless::Vec<Completion<'m>, POLL_BATCH>;

/// How a packet arrived.
#[derive(Clone, Copy, Default)]
struct Arrival {
    /// A datagram's source.
    source: Option<(Lid, Qpn)>,
    /// The card has checked the IPv4 and the TCP or UDP checksum.
    is_checked: bool,
}

impl Arrival {
    fn lid(self) -> Option<Lid> {
        Some(self.source?.0)
    }
}

impl<'m> Ipoib<'m> {
    /// Takes completions from the receive CQ within the budget, and says how many.
    pub(crate) fn poll_receives(&mut self) -> usize {
        self.poll_cq(Side::Receive)
    }

    pub(crate) fn poll_sends(&mut self) -> usize {
        self.poll_cq(Side::Send)
    }

    fn poll_cq(&mut self, side: Side) -> usize {
        let (mut batch, mut count) = (Batch::new(), 0);
        while count < POLL_BUDGET {
            batch.clear();
            self.queues.poll(side, &mut batch);
            count += batch.len();
            for completion in &mut batch {
                self.on_completion(completion);
            }
            if !batch.is_full() {
                return count;
            }
        }
        self.has_work = true;
        count
    }

    fn on_completion(&mut self, completion: &mut Completion<'m>) {
        let is_datagram = completion.token == DATAGRAM_QP;
        match (completion.done, completion.buffer.take()) {
            (
                Done::Datagram {
                    source,
                    checksum_ok,
                },
                Some(mut frame),
            ) => {
                self.counters.rx_datagrams += 1;
                self.counters.rx_bytes += frame.len() as u64;
                match &self.carrier {
                    Some(ours) if is_from(ours, &source, &mut frame) => {
                        self.counters.rx_drop_own_multicast += 1;
                    }
                    _ => self.on_frame(
                        frame,
                        Arrival {
                            source: Some((source.lid, source.qpn)),
                            is_checked: checksum_ok,
                        },
                    ),
                }
            }
            (Done::Received { .. }, Some(frame)) => {
                self.counters.rx_connected += 1;
                self.counters.rx_bytes += frame.len() as u64;
                self.on_connected_receive(completion.token);
                self.on_frame(frame, Arrival::default());
            }
            (Done::Sent, _) if is_datagram => self.queues.sender.complete(completion.id),
            (Done::Sent, _) => self.on_connected_sent(completion.token, completion.id),
            (Done::SendFailed(_), _) if is_datagram => {
                self.counters.tx_drop_error += 1;
                self.fail_queues(Error::WrongState);
            }
            (Done::SendFailed(_), _) => self.on_connected_failure(completion.token),
            (Done::ReceiveFailed(Status::Flushed), _) if is_datagram => {
                self.fail_queues(Error::WrongState);
            }
            _ => {
                self.counters.rx_drop_error += 1;
                if !is_datagram {
                    self.on_connected_failure(completion.token);
                }
            }
        }
    }

    fn on_frame(&mut self, mut frame: Buffer<'m>, arrival: Arrival) {
        if self.carrier.is_none() {
            return self.counters.rx_drop_link_down += 1;
        }
        let (kind, packet) = match EtherType::split(&mut frame) {
            Some((kind @ (EtherType::IPV4 | EtherType::IPV6), packet)) => (kind, packet),
            Some((EtherType::ARP, packet)) => {
                self.link_timer = Instant::ZERO;
                return self.on_arp(packet, arrival.lid());
            }
            Some(_) => return self.counters.rx_drop_unknown_type += 1,
            None => return self.counters.rx_drop_malformed += 1,
        };
        let Some(ip) = Layout::parse(packet).filter(|ip| ip.ether_type() == kind) else {
            return self.counters.rx_drop_malformed += 1;
        };
        frame.advance(FRAME_HEADER_LEN);
        frame.set_len(ip.len());
        let Some(ip) = self.strip_extensions(ip, &mut frame) else {
            return;
        };
        let packet = &mut frame[..];
        let is_checked = arrival.is_checked && ip.suits_offload();
        if is_checked {
            self.counters.rx_checksums_offloaded += 1;
        } else if !ip.header_is_intact(packet) {
            return self.drop_corrupt(ip, packet);
        }
        if let Some(source) = arrival.source.filter(|_| self.neighbours.awaits_reply) {
            self.on_possible_reply(ip.source(packet), source);
        }
        if ip.is_fragment
            || self.admit(
                ip,
                packet,
                Arrival {
                    is_checked,
                    ..arrival
                },
            )
        {
            frame.set_cookie(if ip.is_fragment { FRAGMENT } else { WHOLE });
            self.inbox.push(frame);
        }
    }

    /// The packet's layout without IPv6's extension headers. `None` if it has been dropped.
    fn strip_extensions(&mut self, ip: Layout, packet: &mut Buffer<'m>) -> Option<Layout> {
        if ip.is_ipv4 {
            return Some(ip);
        }
        let ip = match extension::strip(packet) {
            Ok(start) => {
                packet.advance(start);
                Layout::parse(packet)
            }
            Err(refusal) => {
                self.report_refusal(packet, refusal);
                None
            }
        };
        self.counters.rx_drop_extension += u64::from(ip.is_none());
        ip
    }

    /// A packet to a group draws no error, which would come from every member.
    fn report_refusal(&mut self, packet: &[u8], refusal: Refusal) -> Option<()> {
        let (Refusal::Report(problem, at), header) = (refusal, Ipv6Header::of(packet)?) else {
            return None;
        };
        let source = Ipv6Addr::from(header.source);
        if self.addresses.owns(header.destination.into())
            && !(source.is_unspecified() || source.is_multicast())
            && self.errors.allows(self.now)
        {
            let error = icmp::parameter_problem(packet, problem, at)?;
            let frame = self.frame_of(EtherType::IPV6, &error)?;
            self.send_ip(frame);
        }
        Some(())
    }

    /// Whether a whole packet is for smoltcp. If not, it has been used or counted.
    fn admit(&mut self, ip: Layout, packet: &mut [u8], arrival: Arrival) -> bool {
        if !arrival.is_checked && !ip.payload_is_intact(packet) {
            self.drop_corrupt(ip, packet);
            return false;
        }
        if let Some((udp, message)) = ip.udp(packet) {
            if self.is_dhcp_port(ip, udp.destination_port.get()) {
                self.link_timer = Instant::ZERO;
                self.on_dhcp(message);
                return false;
            }
        } else if nd::is_message(ip, packet) {
            self.link_timer = Instant::ZERO;
            self.on_discovery(ip, packet, arrival.lid());
            return false;
        } else if icmp::is_redirect(ip, packet) {
            let taken = Redirect::parse(ip, packet).and_then(|redirect| self.on_redirect(redirect));
            self.counters.rx_drop_redirect += u64::from(taken.is_none());
            return false;
        } else if let Some(report) = TooBig::parse(ip, packet) {
            self.on_too_big(report);
        } else if mss::is_syn(ip, packet)
            && let Some(source) = ip.source(packet)
        {
            mss::clamp(ip, packet, self.mtu_towards(source));
        }
        true
    }

    /// A packet to one of our own addresses never reaches the card.
    pub(crate) fn loop_back(&mut self, mut frame: Buffer<'m>) {
        self.counters.tx_loopback += 1;
        frame.advance(FRAME_HEADER_LEN);
        frame.set_cookie(WHOLE);
        self.inbox.push(frame);
    }

    /// The next packet for smoltcp. Fragments are joined only here, so that finished packets
    /// never queue up in the few reassembly buffers.
    pub(crate) fn next_packet(&mut self) -> Option<Buffer<'m>> {
        loop {
            let packet = self.inbox.pop()?;
            if packet.cookie() == WHOLE {
                let joined = (!self.inbox.is_empty()).then(|| self.join_segments(&packet));
                return joined.flatten().or(Some(packet));
            }
            if let Some(packet) = self.reassemble(&packet) {
                return Some(packet);
            }
        }
    }

    fn reassemble(&mut self, fragment: &[u8]) -> Option<Buffer<'m>> {
        let ip = Layout::parse(fragment)?;
        let mut packet = self
            .reassembly
            .add(ip, fragment, self.now, &mut self.counters)?;
        let Some(ip) = Layout::parse(&packet) else {
            self.counters.rx_drop_malformed += 1;
            return None;
        };
        let ip = self.strip_extensions(ip, &mut packet)?;
        // Fragments could carry neighbour discovery past a switch's filters (RFC 6980).
        let is_discovery =
            nd::is_message(ip, &packet) || !ip.is_ipv4 && icmp::is_redirect(ip, &packet);
        if ip.is_fragment || is_discovery {
            self.counters.rx_drop_bad_fragment += 1;
            return None;
        }
        self.admit(ip, &mut packet, Arrival::default())
            .then_some(packet)
    }
}

/// Virtual functions may share a LID, and have QPs of the same number. The GRH, which lies just
/// before the frame, tells them apart.
fn is_from(ours: &Carrier, source: &Source, frame: &mut Buffer<'_>) -> bool {
    const SOURCE_GUID: core::ops::Range<usize> = 16..24;
    let is_our_qp = (ours.qpn, ours.lid) == (source.qpn, source.lid);
    if !(is_our_qp && source.has_grh) {
        return is_our_qp;
    }
    frame.retreat(GRH_LEN);
    let is_our_port = frame.get(SOURCE_GUID) == Some(&ours.address.gid().guid().0.to_be_bytes());
    frame.advance(GRH_LEN);
    is_our_port
}
