//! The headers of TCP data in IPv4, for cutting a long segment and for joining short ones.

use zerocopy::network_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::ip::{IPV4_HEADER_LEN, Ipv4Header, TCP};

pub(crate) const HEADERS_LEN: usize = size_of::<Headers>();
const NO_OPTIONS: u8 = 5 << 4;
const FIN: u8 = 0x01;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;

/// Both headers, with no options. Whatever changes them leaves their checksums stale.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Headers {
    pub(crate) ip: Ipv4Header,
    ports: [u8; 4],
    sequence: U32,
    acknowledged: [u8; 4],
    words: u8,
    flags: u8,
    window: [u8; 2],
    _checksum_and_urgent: [u8; 4],
}

impl Headers {
    /// The headers and the data of a packet that has such headers, and some data.
    pub(crate) fn split(packet: &[u8]) -> Option<(&Self, &[u8])> {
        let (headers, data) = Self::ref_from_prefix(packet).ok()?;
        let Self { ip, words, .. } = headers;
        let is_plain = ip.is_plain() && ip.protocol == TCP && *words == NO_OPTIONS;
        (is_plain && !data.is_empty()).then_some((headers, data))
    }

    /// These headers, for `len` bytes of data.
    pub(crate) fn holding(mut self, len: usize) -> Self {
        self.ip.total_len = ((HEADERS_LEN + len) as u16).into();
        self
    }

    /// The headers of the first `len` bytes of `total`, and those of the rest.
    pub(crate) fn cut(self, len: usize, total: usize) -> [Self; 2] {
        let (mut front, mut rest) = (self.holding(len), self.holding(total - len));
        front.flags &= !(FIN | PSH);
        rest.sequence = self.sequence_after(len).into();
        [front, rest]
    }

    /// Whether `next` follows `len` bytes under these headers, and the two say nothing but that.
    pub(crate) fn is_continued_by(&self, len: usize, next: &Self) -> bool {
        let shared = |headers: &Self| {
            let Self { ip, ports, .. } = *headers;
            let ends = (ip.source, ip.destination, ports);
            (ends, headers.acknowledged, headers.window)
        };
        next.sequence == self.sequence_after(len)
            && [self, next].iter().all(|each| each.flags & !PSH == ACK)
            && shared(self) == shared(next)
    }

    fn sequence_after(&self, len: usize) -> u32 {
        self.sequence.get().wrapping_add(len as u32)
    }
}

const _: () = assert!(HEADERS_LEN == IPV4_HEADER_LEN + 20);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{OURS, PEER};

    fn headers(sequence: u32, flags: u8) -> Headers {
        Headers {
            ip: Ipv4Header::new(PEER, OURS, TCP, 0),
            ports: [0, 1, 0, 2],
            sequence: sequence.into(),
            acknowledged: [1, 2, 3, 4],
            words: NO_OPTIONS,
            flags,
            window: [5, 6],
            _checksum_and_urgent: [0; 4],
        }
    }

    #[test]
    fn only_the_last_piece_ends_the_stream() {
        let pieces = headers(u32::MAX - 9, ACK | PSH | FIN).cut(100, 130);
        let facts = |piece: Headers| (piece.sequence.get(), piece.flags, piece.ip.total_len.get());
        assert_eq!(
            pieces.map(facts),
            [(u32::MAX - 9, ACK, 140), (90, ACK | PSH | FIN, 70)]
        );
    }

    #[test]
    fn a_segment_that_says_anything_else_is_not_joined() {
        let (first, next) = (headers(u32::MAX, ACK), headers(99, ACK | PSH));
        let joins = |first: Headers, next: Headers| {
            let packets = [first, next].map(|headers| [headers.as_bytes(), &[0; 100]].concat());
            let both = Headers::split(&packets[0]).zip(Headers::split(&packets[1]));
            both.is_some_and(|((first, _), (next, _))| first.is_continued_by(100, next))
        };
        assert!(joins(first, next));
        // The version, the fragment's place, the protocol, and from the addresses to the window.
        for byte in [0, 7, 9].into_iter().chain(12..36) {
            for (side, bit) in [0, 1]
                .into_iter()
                .flat_map(|side| (0..8).map(move |bit| (side, bit)))
            {
                let mut both = [first, next];
                both[side].as_mut_bytes()[byte] ^= 1 << bit;
                let is_push = (byte, 1 << bit) == (33, PSH);
                assert_eq!(joins(both[0], both[1]), is_push, "byte {byte}, bit {bit}");
            }
        }
    }
}
