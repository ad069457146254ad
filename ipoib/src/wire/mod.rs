//! Wire formats: the IPoIB frame (RFC 4391) and what this crate reads or writes inside it.
//!
//! Nothing here keeps state, and no input makes it panic.

pub(crate) mod address;
pub(crate) mod arp;
#[cfg(test)]
mod captures;
mod checksum;
pub(crate) mod connected;
pub(crate) mod dhcp;
pub(crate) mod extension;
pub(crate) mod fragment;
pub(crate) mod icmp;
pub(crate) mod ip;
pub(crate) mod mld;
pub(crate) mod mss;
pub(crate) mod nd;
pub(crate) mod segment;

/// A frame starts with its EtherType and two reserved bytes.
pub(crate) const FRAME_HEADER_LEN: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EtherType([u8; 2]);

impl EtherType {
    pub(crate) const IPV4: Self = Self([0x08, 0x00]);
    pub(crate) const ARP: Self = Self([0x08, 0x06]);
    pub(crate) const IPV6: Self = Self([0x86, 0xdd]);

    /// Splits a frame into its type and its packet.
    #[inline]
    pub(crate) fn split(frame: &mut [u8]) -> Option<(Self, &mut [u8])> {
        let ([high, low, _, _], packet) = frame.split_first_chunk_mut::<FRAME_HEADER_LEN>()?;
        Some((Self([*high, *low]), packet))
    }

    #[inline]
    pub(crate) fn header(self) -> [u8; FRAME_HEADER_LEN] {
        [self.0[0], self.0[1], 0, 0]
    }
}
