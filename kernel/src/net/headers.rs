//! The headers of the usual packet, read and written in place. smoltcp's accessors cost several
//! times as much in a build for size.

use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(super) const UDP: u8 = 17;

/// An IPv4 header with no options.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct PlainIpv4 {
    pub(super) version_and_words: u8,
    pub(super) service: u8,
    pub(super) total_len: U16,
    pub(super) ident: U16,
    pub(super) fragment: U16,
    pub(super) time_to_live: u8,
    pub(super) protocol: u8,
    pub(super) checksum: U16,
    pub(super) source: [u8; 4],
    pub(super) destination: [u8; 4],
}

impl PlainIpv4 {
    pub(super) const START: u8 = 0x45;
    pub(super) const DONT_FRAGMENT: U16 = U16::new(0x4000);
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Udp {
    pub(super) source_port: U16,
    pub(super) destination_port: U16,
    pub(super) len: U16,
    pub(super) checksum: U16,
}

impl Udp {
    /// The header and the payload, if the length in it fits.
    #[inline(always)]
    pub(super) fn split(datagram: &[u8]) -> Option<(&Self, &[u8])> {
        let (udp, _) = Self::ref_from_prefix(datagram).ok()?;
        Some((udp, datagram.get(size_of::<Self>()..udp.len.get().into())?))
    }
}
