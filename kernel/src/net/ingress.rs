//! Takes packets from the link and gives each to its socket or service. Runs in the DPC.

use core::net::IpAddr;

use ironband_hca::{Id, Instant};
use smoltcp::phy::{Device, RxToken, TxToken};
use smoltcp::wire::{Icmpv6Message, IpProtocol, IpVersion, Ipv4Packet, Ipv6Packet};

use super::datagram::{HEADER_BYTES, QUEUE_DEPTH, Words, words};
use super::icmp::{echo, echo_types};
use super::services::Service;
use super::table::{Key, Open};
use super::{IP_PACKET_BYTES_MAX, Net, guard, notices, smoltcp_time};

/// Packets handled in one step.
const BUDGET: usize = 64;

/// What is needed of an IP header to find the packet's socket.
pub(super) struct Header<'p> {
    pub(super) source: IpAddr,
    pub(super) destination: IpAddr,
    pub(super) protocol: u8,
    pub(super) payload: &'p [u8],
}

impl<'p> Header<'p> {
    #[inline]
    pub(super) fn read(packet: &'p [u8]) -> Option<Self> {
        match IpVersion::of_packet(packet.get(..1)?).ok()? {
            IpVersion::Ipv4 => Ipv4Packet::new_checked(packet).ok().map(|ip| Self {
                source: ip.src_addr().into(),
                destination: ip.dst_addr().into(),
                protocol: ip.next_header().into(),
                payload: ip.payload(),
            }),
            IpVersion::Ipv6 => Ipv6Packet::new_checked(packet).ok().map(|ip| Self {
                source: ip.src_addr().into(),
                destination: ip.dst_addr().into(),
                protocol: ip.next_header().into(),
                payload: ip.payload(),
            }),
        }
    }

    /// The header and the payload of UDP or ICMP.
    #[inline]
    pub(super) fn datagram(&self) -> Option<(Words, &'p [u8])> {
        let header = words(self.payload.first_chunk()?);
        let len = match self.protocol.into() {
            IpProtocol::Udp => header[2].into(),
            _ => self.payload.len(),
        };
        Some((header, self.payload.get(HEADER_BYTES..len)?))
    }
}

/// One received packet, and the means to answer it.
pub(super) struct Arrival<'p, T> {
    pub(super) packet: &'p [u8],
    pub(super) reply: Option<T>,
    pub(super) now: Instant,
}

/// Whether the batch may go on after a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    Continue,
    /// A socket's queue is filling: its task should read before more arrives.
    Yield,
}

impl Net<'_> {
    /// True if packets may be left.
    pub(super) fn ingress(&mut self, now: Instant, device: &mut impl Device) -> bool {
        for _ in 0..BUDGET {
            let Some((received, reply)) = device.receive(smoltcp_time(now)) else {
                return false;
            };
            let flow = received.consume(|packet| {
                let flow = self.route(&mut Arrival {
                    packet,
                    reply: Some(reply),
                    now,
                });
                self.counters.drop_malformed += u64::from(flow.is_none());
                flow
            });
            if flow == Some(Flow::Yield) {
                break;
            }
        }
        true
    }

    /// `None` for a malformed packet.
    fn route(&mut self, arrival: &mut Arrival<'_, impl TxToken>) -> Option<Flow> {
        let header = Header::read(arrival.packet)?;
        // A node that is stopping still finishes its connections.
        let is_wanted = !self.stopped || IpProtocol::from(header.protocol) == IpProtocol::Tcp;
        if !is_wanted || !self.is_for_us(&header) {
            self.counters.drop_not_our_address += 1;
            return Some(Flow::Continue);
        }
        if !guard::can_be_answered(header.source) || arrival.packet.len() > IP_PACKET_BYTES_MAX {
            return None;
        }
        match (header.protocol.into(), header.source) {
            (IpProtocol::Udp, _) => return self.on_udp(&header, arrival),
            (IpProtocol::Icmp, IpAddr::V4(_)) | (IpProtocol::Icmpv6, IpAddr::V6(_)) => {
                return self.on_icmp(&header, arrival);
            }
            (IpProtocol::Tcp, _) => self.on_tcp(&header, arrival)?,
            (IpProtocol::Igmp, IpAddr::V4(_)) => self.on_query(arrival),
            _ => {
                self.counters.drop_unknown_protocol += 1;
                self.refuse(&header, arrival);
            }
        }
        Some(Flow::Continue)
    }

    fn is_for_us(&self, header: &Header<'_>) -> bool {
        self.owns(header.destination) || self.is_for_our_group(header)
    }

    /// TCP has no groups, and a node with no address yet is asking a DHCP server.
    fn is_for_our_group(&self, header: &Header<'_>) -> bool {
        let destination = header.destination;
        (guard::is_our_group(&self.interface, destination) || self.is_broadcast(destination))
            && IpProtocol::from(header.protocol) != IpProtocol::Tcp
            && !header.source.is_unspecified()
    }

    pub(super) fn owns(&self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(address) => self.ipv4 == Some(address),
            IpAddr::V6(address) => self.interface.has_ip_addr(address),
        }
    }

    /// The address that the answer to a packet comes from.
    pub(super) fn answerer(&self, header: &Header<'_>) -> Option<IpAddr> {
        match self.owns(header.destination) {
            true => Some(header.destination),
            false => Some(self.source_for(header.source).ok()?.into()),
        }
    }

    pub(super) fn is_broadcast(&self, address: IpAddr) -> bool {
        matches!(address, IpAddr::V4(address) if address.is_broadcast() || self.broadcast == Some(address))
    }

    /// smoltcp answers a query, and refuses the rest with a reset or an ICMP error.
    pub(super) fn leave_to_interface(&mut self, arrival: &mut Arrival<'_, impl TxToken>) {
        let (interface, sockets) = (&mut self.interface, &mut self.no_sockets);
        let Arrival { packet, reply, now } = arrival;
        guard::deliver(interface, sockets, *now, packet, reply, &mut |_| {});
    }

    fn on_query(&mut self, arrival: &mut Arrival<'_, impl TxToken>) {
        self.reports.on_query(arrival.now);
        self.leave_to_interface(arrival);
    }

    /// A packet to a group draws no error, which would come from every member.
    fn refuse(&mut self, header: &Header<'_>, arrival: &mut Arrival<'_, impl TxToken>) {
        if !self.owns(header.destination) || !guard::can_refuse(header.protocol.into()) {
            return;
        }
        match self.error_rate.allows(arrival.now) {
            true => self.leave_to_interface(arrival),
            false => self.counters.icmp_errors_withheld += 1,
        }
    }

    fn on_icmp(
        &mut self,
        header: &Header<'_>,
        arrival: &mut Arrival<'_, impl TxToken>,
    ) -> Option<Flow> {
        let ([first, _, identifier, sequence], payload) = header.datagram()?;
        let ([kind, code], is_ipv4) = (first.to_be_bytes(), header.source.is_ipv4());
        let types = echo_types(header.source);
        if [types.request, types.reply].contains(&kind)
            && (code != 0 || self.is_broadcast(header.source))
        {
            return None;
        }
        if kind == types.reply {
            match self.table.find(&Key::Icmp { identifier }) {
                Some(id) => return self.enqueue(id, arrival.packet),
                None => self.counters.drop_icmp_no_socket += 1,
            }
        } else if kind == types.request {
            // As in Linux, IPv6 answers for a group: that is how its hosts are found.
            if is_ipv4 && !self.owns(header.destination) {
                self.counters.drop_echo_broadcast += 1;
            } else {
                self.counters.icmp_echo_requests += 1;
                let ends = (self.answerer(header)?, header.source);
                let reply = echo(types.reply, ends, [identifier, sequence], payload.len());
                reply.send_now(arrival.reply.take()?, payload);
            }
        } else if !is_ipv4 && Icmpv6Message::from(kind) == Icmpv6Message::MldQuery {
            guard::is_sound_mld_query(header.payload).then_some(())?;
            self.on_query(arrival);
        } else if let Some(error) = notices::meaning(is_ipv4, kind, code) {
            match self.on_icmp_error(header, error) {
                Some(()) => self.counters.icmp_errors += 1,
                None => self.counters.drop_icmp_no_socket += 1,
            }
        } else {
            self.counters.drop_icmp_other += 1;
        }
        Some(Flow::Continue)
    }

    fn on_udp(
        &mut self,
        header: &Header<'_>,
        arrival: &mut Arrival<'_, impl TxToken>,
    ) -> Option<Flow> {
        let ([peer_port, port, ..], payload) = header.datagram()?;
        if let Some(service) = Service::on_port(port, self.services) {
            self.serve_udp(service, header, [peer_port, port], payload, arrival)?;
        } else if let Some(id) = self.table.find(&Key::Udp { port }) {
            return (!self.is_broadcast(header.source))
                .then(|| self.enqueue(id, arrival.packet))?;
        } else {
            self.counters.drop_udp_no_socket += 1;
            self.refuse(header, arrival);
        }
        Some(Flow::Continue)
    }

    /// Gives a datagram to its socket.
    #[inline]
    fn enqueue(&mut self, id: Id<Open>, packet: &[u8]) -> Option<Flow> {
        self.table.waiters(id).wake_all();
        let queue = &mut self.table.entries.get_mut(id)?.socket.datagrams.received;
        let Some(place) = queue.push(packet.len()) else {
            self.counters.drop_socket_queue_full += 1;
            return Some(Flow::Continue);
        };
        place.copy_from_slice(packet);
        Some(match queue.is_filling(QUEUE_DEPTH / 4) {
            true => Flow::Yield,
            false => Flow::Continue,
        })
    }
}
