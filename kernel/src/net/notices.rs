//! Bad news for a socket: ICMP errors about what it sent, and replies that arrived damaged.
//! Runs in the DPC.

use core::net::{IpAddr, SocketAddr};

use ironband_ipoib::Corrupt;
use smoltcp::socket::tcp::State;
use smoltcp::wire::{
    IPV4_HEADER_LEN, IPV6_HEADER_LEN, Icmpv4DstUnreachable, Icmpv4Message, Icmpv6DstUnreachable,
    Icmpv6Message, IpProtocol, Ipv4Packet, Ipv6FragmentHeader, Ipv6Packet, TcpSeqNumber,
};

use super::datagram::{HEADER_BYTES, words};
use super::icmp::echo_types;
use super::ingress::Header;
use super::table::{Holder, Key};
use super::{Error, Net, Sockets};

/// An ICMP error about a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Undelivered {
    /// Where the datagram was going.
    pub peer: SocketAddr,
    /// The host or router that could not deliver it.
    pub reporter: IpAddr,
    /// [`Error::Refused`] or [`Error::Unreachable`].
    pub error: Error,
}

/// What a UDP or ICMP socket is told, apart from its datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Notice {
    pub(crate) news: News,
    /// ICMP: the sequence number. UDP: the first two bytes of the payload, if they are known.
    pub(crate) mark: Option<[u8; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum News {
    Undelivered(Undelivered),
    /// A packet from this address had a bad checksum. Only the console's sockets are told.
    Corrupt(IpAddr),
}

/// What an ICMP message means for the packet that it quotes. "Too big" means nothing here: the
/// link takes note, and fragments from then on.
pub(super) fn meaning(is_ipv4: bool, kind: u8, code: u8) -> Option<Error> {
    use {Icmpv4DstUnreachable as Why4, Icmpv4Message as V4, Icmpv6Message as V6};
    if is_ipv4 {
        match (kind.into(), code.into()) {
            (V4::DstUnreachable, Why4::FragRequired) => None,
            (V4::DstUnreachable, Why4::ProtoUnreachable | Why4::PortUnreachable) => {
                Some(Error::Refused)
            }
            (V4::DstUnreachable | V4::TimeExceeded | V4::ParamProblem, _) => {
                Some(Error::Unreachable)
            }
            _ => None,
        }
    } else {
        match (kind.into(), code.into()) {
            (V6::DstUnreachable, Icmpv6DstUnreachable::PortUnreachable) => Some(Error::Refused),
            (V6::DstUnreachable | V6::TimeExceeded | V6::ParamProblem, _) => {
                Some(Error::Unreachable)
            }
            _ => None,
        }
    }
}

/// The start of a packet, as an error quotes it. `None` also for a later fragment, which has no
/// ports.
fn read_quoted(is_ipv4: bool, quoted: &[u8]) -> Option<Header<'_>> {
    if is_ipv4 {
        let ip = Ipv4Packet::new_unchecked(quoted.get(..IPV4_HEADER_LEN)?);
        let start = usize::from(ip.header_len());
        (start >= IPV4_HEADER_LEN && ip.frag_offset() == 0).then_some(Header {
            source: ip.src_addr().into(),
            destination: ip.dst_addr().into(),
            protocol: ip.next_header().into(),
            payload: quoted.get(start..)?,
        })
    } else {
        let (ip, mut payload) = quoted.split_at_checked(IPV6_HEADER_LEN)?;
        let ip = Ipv6Packet::new_unchecked(ip);
        let mut protocol = ip.next_header().into();
        if ip.next_header() == IpProtocol::Ipv6Frag {
            let ([next, _, fields @ ..], rest) = payload.split_first_chunk::<8>()?;
            if Ipv6FragmentHeader::new_unchecked(fields).frag_offset() != 0 {
                return None;
            }
            (protocol, payload) = (*next, rest);
        }
        Some(Header {
            source: ip.src_addr().into(),
            destination: ip.dst_addr().into(),
            protocol,
            payload,
        })
    }
}

impl Net<'_> {
    /// Takes an ICMP error to the socket whose packet it quotes. `None` if there is none.
    pub(super) fn on_icmp_error(&mut self, header: &Header<'_>, error: Error) -> Option<()> {
        let reporter = header.source;
        let sent = read_quoted(reporter.is_ipv4(), header.payload.get(HEADER_BYTES..)?)?;
        if sent.source != header.destination || !self.owns(sent.source) {
            return None;
        }
        let (start, rest) = sent.payload.split_first_chunk()?;
        let news = |port| {
            News::Undelivered(Undelivered {
                peer: SocketAddr::new(sent.destination, port),
                reporter,
                error,
            })
        };
        match (sent.protocol.into(), words(start)) {
            (IpProtocol::Tcp, [port, peer_port, high, low]) => {
                let local = SocketAddr::new(sent.source, port);
                let peer = SocketAddr::new(sent.destination, peer_port);
                let number = TcpSeqNumber((u32::from(high) << 16 | u32::from(low)).cast_signed());
                self.on_tcp_error(Key::Tcp { local, peer }, number, error)
            }
            (IpProtocol::Udp, [port, peer_port, ..]) => {
                let mark = rest.first_chunk().copied();
                self.notify(Key::Udp { port }, news(peer_port), mark)
            }
            (IpProtocol::Icmp | IpProtocol::Icmpv6, [_, _, identifier, sequence])
                if start[0] == echo_types(reporter).request =>
            {
                let mark = Some(sequence.to_be_bytes());
                self.notify(Key::Icmp { identifier }, news(0), mark)
            }
            _ => None,
        }
    }

    /// As in Linux, an error ends a handshake (RFC 5461), but only explains the timeout of a
    /// connection, whose path may yet come back (RFC 5927, section 5.2).
    fn on_tcp_error(&mut self, key: Key, number: TcpSeqNumber, error: Error) -> Option<()> {
        let id = self.table.find(&key)?;
        let entry = self.table.entries.get_mut(id)?;
        if !entry.sequences.is_in_flight(number) {
            return None;
        }
        match entry.socket.tcp_state() {
            State::SynSent | State::SynReceived => self.end(id, Some(error)),
            _ => entry.liveness.soft_error = Some(Error::Unreachable),
        }
        Some(())
    }

    /// Tells `ping` or `echo` of a packet that the link dropped for its checksum.
    pub(super) fn on_corrupt(&mut self, packet: &Corrupt) {
        let ours = self.table.icmp_identifier;
        let (key, mark) = match (packet.protocol.into(), words(&packet.header)) {
            (IpProtocol::Udp, [_, port, ..]) => (Key::Udp { port }, None),
            // Either field may be the damaged one.
            (IpProtocol::Icmp | IpProtocol::Icmpv6, [_, _, identifier, sequence])
                if identifier == ours || packet.header[0] == echo_types(packet.source).reply =>
            {
                (Key::Icmp { identifier: ours }, Some(sequence.to_be_bytes()))
            }
            _ => return,
        };
        let entry = self
            .table
            .find(&key)
            .and_then(|id| self.table.entries.get(id));
        if entry.is_some_and(|entry| entry.holder == Holder::Client(Sockets::CONSOLE)) {
            self.notify(key, News::Corrupt(packet.source), mark);
        }
    }

    /// A socket that does not read its notices keeps the latest.
    fn notify(&mut self, key: Key, news: News, mark: Option<[u8; 2]>) -> Option<()> {
        let id = self.table.find(&key)?;
        self.table.wake(id);
        let notices = &mut self.table.entries.get_mut(id)?.socket.datagrams.notices;
        if notices.is_full() {
            notices.pop();
        }
        notices.push(Notice { news, mark }).ok()
    }
}
