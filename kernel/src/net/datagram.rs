//! What UDP and ICMP echoes share: each is an IP header, eight bytes of its own, and a payload.
//! Their sockets queue whole packets, which smoltcp's interface never sees.

use core::net::IpAddr;

use ironband_hca::{Arena, Fifo, OutOfMemory};
use smoltcp::phy::{ChecksumCapabilities, TxToken};
use smoltcp::wire::{
    IPV4_HEADER_LEN, IPV6_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv4Repr, Ipv6Packet, Ipv6Repr,
};

use super::notices::Notice;
use super::packets::Packets;
use super::spares::buffer;
use super::{Error, HOP_LIMIT, IP_PACKET_BYTES_MAX};

pub(super) const HEADER_BYTES: usize = 8;
/// Datagrams that a socket queues in each direction.
pub(super) const QUEUE_DEPTH: usize = 127;
const NOTICES_MAX: usize = 64;
/// So that headers take none of the room that is meant for payloads.
const HEADROOM_BYTES: usize = QUEUE_DEPTH * (IPV6_HEADER_LEN + HEADER_BYTES);
/// Keeps multicast on the link (RFC 1112, section 6.1).
const MULTICAST_HOPS: u8 = 1;

/// The eight bytes of UDP or of an echo, as four big-endian words.
pub(super) type Words = [u16; 4];

#[inline]
pub(super) fn words(header: &[u8; HEADER_BYTES]) -> Words {
    core::array::from_fn(|word| u16::from_be_bytes([header[2 * word], header[2 * word + 1]]))
}

/// A datagram that is to be written. The link fills in its checksums.
pub(super) struct Outgoing {
    pub(super) source: IpAddr,
    /// Of the same family.
    pub(super) destination: IpAddr,
    pub(super) protocol: IpProtocol,
    pub(super) header: Words,
    pub(super) payload_bytes: usize,
}

impl Outgoing {
    #[inline]
    pub(super) fn udp(from: (IpAddr, u16), to: (IpAddr, u16), payload_bytes: usize) -> Self {
        let length = payload_bytes.wrapping_add(HEADER_BYTES) as u16;
        Self {
            source: from.0,
            destination: to.0,
            protocol: IpProtocol::Udp,
            header: [from.1, to.1, length, 0],
            payload_bytes,
        }
    }

    #[inline]
    fn headers_bytes(&self) -> usize {
        match self.destination {
            IpAddr::V4(_) => IPV4_HEADER_LEN + HEADER_BYTES,
            IpAddr::V6(_) => IPV6_HEADER_LEN + HEADER_BYTES,
        }
    }

    /// Writes the headers of `packet`, and returns the place of its payload.
    #[inline]
    fn write<'p>(&self, hop_limit: u8, packet: &'p mut [u8]) -> &'p mut [u8] {
        let (next_header, payload_len) = (self.protocol, HEADER_BYTES + self.payload_bytes);
        let rest = match (self.source, self.destination) {
            (IpAddr::V4(src_addr), IpAddr::V4(dst_addr)) => {
                let mut ip = Ipv4Packet::new_unchecked([0; IPV4_HEADER_LEN]);
                let repr = Ipv4Repr {
                    src_addr,
                    dst_addr,
                    next_header,
                    payload_len,
                    hop_limit,
                };
                repr.emit(&mut ip, &ChecksumCapabilities::ignored());
                put(packet, ip.into_inner())
            }
            (IpAddr::V6(src_addr), IpAddr::V6(dst_addr)) => {
                let mut ip = Ipv6Packet::new_unchecked([0; IPV6_HEADER_LEN]);
                let repr = Ipv6Repr {
                    src_addr,
                    dst_addr,
                    next_header,
                    payload_len,
                    hop_limit,
                };
                repr.emit(&mut ip);
                put(packet, ip.into_inner())
            }
            _ => unreachable!("a source is chosen by its destination's family"),
        };
        let header = (self.header.iter()).fold(0, |all, &word| all << 16 | u64::from(word));
        put(rest, header.to_be_bytes())
    }

    /// Answers a packet straight from its receive buffer: with no socket between the two there is
    /// one copy, and no queue to overflow.
    pub(super) fn send_now(&self, token: impl TxToken, payload: &[u8]) {
        token.consume(self.headers_bytes() + self.payload_bytes, |packet| {
            self.write(HOP_LIMIT, packet).copy_from_slice(payload);
        });
    }
}

/// Returns what follows the header.
#[inline]
fn put<const N: usize>(packet: &mut [u8], header: [u8; N]) -> &mut [u8] {
    let (place, rest) = packet.split_at_mut(N);
    place.copy_from_slice(&header);
    rest
}

/// The queues of a UDP or ICMP socket. A TCP socket's hold nothing.
pub(super) struct Datagrams<'m> {
    pub(super) received: Packets<'m>,
    pub(super) unsent: Packets<'m>,
    /// Bad news that has not been read.
    pub(super) notices: Fifo<'m, Notice>,
    payload_bytes_max: usize,
    /// A send has found no room since the DPC last made some.
    pub(super) wants_room: bool,
    /// The hop limit of what goes to a group.
    pub(super) multicast_hops: u8,
    /// ICMP: the sequence number that this use of the socket calls 0. Its identifier is fixed, so
    /// this is what tells late replies to the last user from replies to this one.
    pub(super) sequence_base: u16,
    /// ICMP: the last sequence number sent, and so the base of the next use.
    pub(super) sequence_end: u16,
}

impl<'m> Datagrams<'m> {
    /// Each direction has room for `bytes` of payload, if any are given.
    pub(super) fn new(arena: &mut Arena<'m>, bytes: Option<usize>) -> Result<Self, OutOfMemory> {
        let mut queue = || match bytes {
            Some(bytes) => {
                let ring = buffer(arena, bytes + HEADROOM_BYTES)?;
                Packets::new(arena, ring, QUEUE_DEPTH)
            }
            None => Packets::new(arena, &mut [], 0),
        };
        Ok(Self {
            received: queue()?,
            unsent: queue()?,
            notices: Fifo::new(arena, "sockets", bytes.map_or(0, |_| NOTICES_MAX))?,
            payload_bytes_max: bytes.unwrap_or(0),
            wants_room: false,
            multicast_hops: MULTICAST_HOPS,
            sequence_base: 0,
            sequence_end: 0,
        })
    }

    /// Queues a datagram, and returns the place of its payload. `None` if there is no room yet.
    #[inline]
    pub(super) fn send(&mut self, datagram: &Outgoing) -> Result<Option<&mut [u8]>, Error> {
        let (bytes, headers) = (datagram.payload_bytes, datagram.headers_bytes());
        let max = self.payload_bytes_max.min(IP_PACKET_BYTES_MAX - headers);
        if bytes > max {
            return Err(Error::TooLarge { bytes, max });
        }
        let Some(packet) = self.unsent.push(headers + bytes) else {
            self.wants_room = true;
            return Ok(None);
        };
        let hops = match datagram.destination.is_multicast() {
            true => self.multicast_hops,
            false => HOP_LIMIT,
        };
        Ok(Some(datagram.write(hops, packet)))
    }

    /// For a new holder. What is unsent stays.
    pub(super) fn renew(&mut self) {
        self.received.retain(|_| false);
        self.notices.clear();
        (self.sequence_base, self.multicast_hops) = (self.sequence_end, MULTICAST_HOPS);
    }
}
