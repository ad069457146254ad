//! Takes packets from the link and gives each to its socket or service. Runs in the DPC.

use core::net::{IpAddr, SocketAddr};

use ironband_hca::{Id, Instant};
use smoltcp::iface::{Interface, SocketSet};
use smoltcp::phy::{Device, DeviceCapabilities, RxToken, TxToken};
use smoltcp::socket::tcp::State;
use smoltcp::wire::{
    Icmpv4Message, Icmpv4Packet, Icmpv6Message, IpProtocol, IpVersion, Ipv4Packet, Ipv6Packet,
    TcpPacket,
};
use zerocopy::FromBytes;

use super::headers::{PlainIpv4, UDP, Udp};
use super::services::Service;
use super::spares::{DATAGRAM_QUEUE_DEPTH, Socket};
use super::table::{Holder, Key, Open, Room};
use super::{Error, Net, smoltcp_time};

/// Packets handled in one step.
const BUDGET: usize = 64;

/// What is needed of an IP header to find the packet's socket.
pub(super) struct Header<'p> {
    pub(super) source: IpAddr,
    pub(super) destination: IpAddr,
    protocol: u8,
    payload: &'p [u8],
}

impl<'p> Header<'p> {
    #[inline(always)]
    fn read(packet: &'p [u8]) -> Option<Self> {
        let Ok((
            ip @ PlainIpv4 {
                version_and_words: PlainIpv4::START,
                ..
            },
            _,
        )) = PlainIpv4::ref_from_prefix(packet)
        else {
            return Self::read_any(packet);
        };
        Some(Self {
            source: ip.source.into(),
            destination: ip.destination.into(),
            protocol: ip.protocol,
            payload: packet.get(size_of::<PlainIpv4>()..ip.total_len.get().into())?,
        })
    }

    #[inline(never)]
    fn read_any(packet: &'p [u8]) -> Option<Self> {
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
}

/// One received packet, and the means to answer it. To smoltcp it is a device that holds only that.
pub(super) struct Arrival<'p, T> {
    packet: &'p [u8],
    pub(super) reply: Option<T>,
    now: Instant,
}

pub(super) struct Packet<'p>(&'p [u8]);

impl RxToken for Packet<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl<'p, T: TxToken> Device for Arrival<'p, T> {
    type RxToken<'a>
        = Packet<'p>
    where
        Self: 'a;
    type TxToken<'a>
        = T
    where
        Self: 'a;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(Packet<'p>, T)> {
        Some((Packet(self.packet), self.reply.take()?))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<T> {
        self.reply.take()
    }

    /// The interface keeps those of the real device.
    fn capabilities(&self) -> DeviceCapabilities {
        DeviceCapabilities::default()
    }
}

impl<T: TxToken> Arrival<'_, T> {
    fn deliver(&mut self, interface: &mut Interface, sockets: &mut SocketSet<'_>) {
        interface.poll_ingress_single(smoltcp_time(self.now), self, sockets);
    }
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
        if self.stopped || !self.is_for_us(&header) {
            self.counters.drop_not_our_address += 1;
            return Some(Flow::Continue);
        }
        // smoltcp asserts that it is never made to answer such a source.
        if header.source.is_unspecified() || header.source.is_multicast() {
            return None;
        }
        if header.protocol == UDP {
            return self.on_udp(&header, arrival);
        }
        match (header.protocol.into(), header.source) {
            (IpProtocol::Icmp, IpAddr::V4(_)) | (IpProtocol::Icmpv6, IpAddr::V6(_)) => {
                return self.on_icmp(&header, arrival);
            }
            (IpProtocol::Tcp, _) => self.on_tcp(&header, arrival)?,
            (IpProtocol::Igmp | IpProtocol::HopByHop, _) => {
                self.reports.on_query(arrival.now);
                self.leave_to_interface(arrival);
            }
            _ => {
                self.counters.drop_unknown_protocol += 1;
                self.refuse(&header, arrival);
            }
        }
        Some(Flow::Continue)
    }

    #[inline(always)]
    fn is_for_us(&self, header: &Header<'_>) -> bool {
        self.owns(header.destination) || self.is_for_our_group(header)
    }

    /// TCP has no groups, and a node with no address yet is asking a DHCP server.
    #[inline(never)]
    fn is_for_our_group(&self, header: &Header<'_>) -> bool {
        let destination = header.destination;
        (self.interface.has_multicast_group(destination) || self.is_broadcast(destination))
            && IpProtocol::from(header.protocol) != IpProtocol::Tcp
            && !header.source.is_unspecified()
    }

    #[inline(always)]
    pub(super) fn owns(&self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(address) => self.ipv4 == Some(address),
            IpAddr::V6(address) => self.interface.has_ip_addr(address),
        }
    }

    #[inline(always)]
    pub(super) fn is_broadcast(&self, address: IpAddr) -> bool {
        matches!(address, IpAddr::V4(address) if address.is_broadcast() || self.broadcast == Some(address))
    }

    /// smoltcp answers a ping, and refuses the rest with a reset or an ICMP error.
    fn leave_to_interface(&mut self, arrival: &mut Arrival<'_, impl TxToken>) {
        arrival.deliver(&mut self.interface, &mut self.no_sockets);
    }

    /// A packet to a group draws no error, which would come from every member.
    fn refuse(&mut self, header: &Header<'_>, arrival: &mut Arrival<'_, impl TxToken>) {
        if self.owns(header.destination) {
            self.leave_to_interface(arrival);
        }
    }

    #[inline(never)]
    fn on_icmp(
        &mut self,
        header: &Header<'_>,
        arrival: &mut Arrival<'_, impl TxToken>,
    ) -> Option<Flow> {
        // An echo message has the same layout in both versions.
        let icmp = Icmpv4Packet::new_checked(header.payload).ok()?;
        let (request, reply): (u8, u8) = match header.source {
            IpAddr::V4(_) => (
                Icmpv4Message::EchoRequest.into(),
                Icmpv4Message::EchoReply.into(),
            ),
            IpAddr::V6(_) => (
                Icmpv6Message::EchoRequest.into(),
                Icmpv6Message::EchoReply.into(),
            ),
        };
        let kind = u8::from(icmp.msg_type());
        if kind == reply {
            match self.table.find(&Key::Icmp {
                identifier: icmp.echo_ident(),
            }) {
                Some(id) => return self.enqueue(id, header.payload.len(), arrival),
                None => self.counters.drop_icmp_no_socket += 1,
            }
        } else if kind == request {
            self.counters.icmp_echo_requests += 1;
            self.leave_to_interface(arrival);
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
        let (udp, payload) = Udp::split(header.payload)?;
        let port = udp.destination_port.get();
        if let Some(service) = Service::on_port(port) {
            self.serve_udp(service, header, udp, payload, arrival)?;
        } else if let Some(id) = self.table.find(&Key::Udp { port }) {
            return self.enqueue(id, payload.len(), arrival);
        } else {
            self.counters.drop_udp_no_socket += 1;
            self.refuse(header, arrival);
        }
        Some(Flow::Continue)
    }

    /// Gives a datagram of `bytes` to its socket. smoltcp does not say when it drops one, but the
    /// length of the queue does.
    fn enqueue(
        &mut self,
        id: Id<Open>,
        bytes: usize,
        arrival: &mut Arrival<'_, impl TxToken>,
    ) -> Option<Flow> {
        let entry = self.table.entries.get_mut(id)?;
        let key = entry.key;
        let fill = |socket: &mut Socket<'_>| match key {
            Key::Icmp { .. } => (
                socket.icmp().recv_queue(),
                socket.icmp().payload_recv_capacity(),
            ),
            _ => (
                socket.udp().recv_queue(),
                socket.udp().payload_recv_capacity(),
            ),
        };
        let (before, capacity) = fill(&mut entry.socket);
        let has_room = entry.unread + 1 < DATAGRAM_QUEUE_DEPTH; // The ring pads with one entry.
        if has_room {
            arrival.deliver(&mut self.interface, &mut entry.socket.set);
        }
        let (after, _) = fill(&mut entry.socket);
        if !has_room || after < before + bytes {
            // Even in the worst place in the ring, a datagram fits twice its size.
            if has_room && before + 2 * bytes <= capacity {
                return None;
            }
            self.counters.drop_socket_queue_full += 1;
            return Some(Flow::Continue);
        }
        entry.unread += 1;
        let filling = after > capacity / 4 || entry.unread > DATAGRAM_QUEUE_DEPTH / 2;
        Some(if filling { Flow::Yield } else { Flow::Continue })
    }

    #[inline(never)]
    fn on_tcp(
        &mut self,
        header: &Header<'_>,
        arrival: &mut Arrival<'_, impl TxToken>,
    ) -> Option<()> {
        let tcp = TcpPacket::new_checked(header.payload).ok()?;
        let (port, peer) = (
            tcp.dst_port(),
            SocketAddr::new(header.source, tcp.src_port()),
        );
        let mut id = self.table.find(&Key::Tcp { port, peer });
        if tcp.syn() && !tcp.ack() && !tcp.rst() {
            if self.is_broadcast(peer.ip()) {
                return None;
            }
            id = id.filter(|&id| !self.end_time_wait(id));
            id = id.or_else(|| self.admit(port, peer, arrival.now));
        } else if id.is_none() {
            self.counters.drop_tcp_no_socket += 1;
        }
        let Some((id, entry)) = id.and_then(|id| Some((id, self.table.entries.get_mut(id)?)))
        else {
            self.leave_to_interface(arrival);
            return Some(());
        };
        let before = entry.socket.tcp_state();
        arrival.deliver(&mut self.interface, &mut entry.socket.set);
        match entry.socket.tcp_state() {
            State::CloseWait | State::Closing | State::TimeWait => entry.peer_finished = true,
            State::Closed if tcp.rst() && !matches!(before, State::Closed | State::TimeWait) => {
                self.counters.tcp_reset_by_peer += 1;
                let refused = before == State::SynSent;
                entry.failure = Some(if refused {
                    Error::Refused
                } else {
                    Error::Reset
                });
            }
            _ => {}
        }
        self.table.wake(id);
        Some(())
    }

    /// Lets a peer use its port again as soon as the last connection on it is over.
    fn end_time_wait(&mut self, id: Id<Open>) -> bool {
        let over = self.table.entries.get(id).is_some_and(|entry| {
            matches!(entry.holder, Holder::Closing(_))
                && entry.socket.tcp_state() == State::TimeWait
        });
        if over {
            self.table.release(id);
        }
        over
    }

    /// Finds a listening socket for a SYN.
    fn admit(&mut self, port: u16, peer: SocketAddr, now: Instant) -> Option<Id<Open>> {
        let holder = Service::on_port(port).map(Holder::Service).or_else(|| {
            let mut listeners = self.table.listeners.iter();
            listeners
                .find(|(_, listener)| listener.port == port)
                .map(|(id, _)| Holder::Listener(id))
        });
        let Some(holder) = holder else {
            self.counters.drop_tcp_no_socket += 1;
            return None;
        };
        match self.table.make_room_for_tcp(true) {
            Room::Free => {}
            Room::Reclaimed => self.counters.tcp_reclaimed += 1,
            Room::None => {
                self.counters.drop_tcp_pool_full += 1;
                return None;
            }
        }
        let (id, socket) = self.table.open(Key::Tcp { port, peer }, holder, now).ok()?;
        let listening = socket.tcp().listen(port);
        assert!(
            listening.is_ok(),
            "a spare socket is closed, and a listener has a port"
        );
        self.counters.tcp_incoming += 1;
        Some(id)
    }
}
