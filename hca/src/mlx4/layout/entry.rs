//! Ring entries: completions and work requests (WQEs).

use bitfield::bitfield;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::common::wqe::opcode;
use crate::hcr::layout::event::ENTRY_BYTES;
use crate::layout::pin_layout;

bitfield! {
    #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
    #[repr(transparent)]
    pub struct Control(u8);
    pub is_send, _: 6;
    pub opcode, _: 4, 0;
}

/// A completion. In an error only `qpn`, `wqe_index`, `syndrome` and `control` mean anything.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Cqe {
    pub qpn: U32,
    /// For a datagram without immediate data, the low 7 bits are its P_Key index.
    pub immediate: U32,
    pub origin: U32,
    sl: u8,
    _unused_0d: u8,
    pub slid: U16,
    ip_status: U16,
    _unused_12: u8,
    l4_status: u8,
    pub byte_count: U32,
    pub wqe_index: U16,
    checksum: U16,
    _unused_1c: [u8; 3],
    pub control: Control,
}
pin_layout!(Cqe: ENTRY_BYTES, slid @ 0x0e, byte_count @ 0x14, wqe_index @ 0x18, control @ 0x1f);

bitfield! {
    /// [`Cqe::origin`].
    pub struct Origin(pub u32);
    pub has_grh, _: 31;
    pub u8, path_bits, _: 30, 24;
    pub qpn, _: 23, 0;
}

impl Cqe {
    pub const WRITTEN: u8 = 0x00;
    pub const RECEIVED: u8 = 0x01;
    pub const RECEIVED_IMMEDIATE: u8 = 0x02;
    pub const RECEIVED_INVALIDATE: u8 = 0x03;
    pub const ERROR: u8 = 0x1e;
    /// With the bit that says that it is from the send queue.
    pub const SENT: u8 = 1 << 6 | opcode::SEND;

    pub fn sl(&self) -> u8 {
        self.sl >> 4
    }

    pub fn pkey_index(&self) -> u16 {
        self.immediate.get() as u16 & 0x7f
    }

    /// An error's syndrome takes the place of the checksum's low byte.
    pub fn syndrome(&self) -> u8 {
        self.checksum.get() as u8
    }

    /// True if the card found both the IP header's checksum and TCP's or UDP's right.
    #[inline]
    pub fn checksum_ok(&self) -> bool {
        const IP_OK: u16 = 1 << 12;
        const TCP_OR_UDP: u16 = 0b11 << 10;
        const FRAGMENT: u16 = 1 << 7;
        const L4_OK: u8 = 1 << 2;
        let status = self.ip_status.get();
        status & (IP_OK | FRAGMENT) == IP_OK
            && status & TCP_OR_UDP != 0
            && (self.checksum.get() == 0xffff || self.l4_status & L4_OK != 0)
    }
}

/// A WQE is a run of 16-byte segments, which the card fetches in 64-byte chunks. The order of the
/// stores matters, so these are the offsets of fields within their segments, not structures.
pub mod wqe {
    pub use crate::common::wqe::{SEGMENT, data, remote};
    pub use crate::hcr::wqe::datagram;

    pub const CHUNK: usize = 64;
    /// How far the card reads ahead in a send queue.
    pub const PREFETCH: usize = 2048;
    /// In a chunk's first word: the chunk is not written yet, so a prefetched copy is no good.
    pub const STAMP: u32 = u32::MAX;

    /// The first segment of a send.
    pub mod control {
        pub const OWNER_OPCODE: usize = 0;
        /// The size in segments and the fence bit; for BlueFlame, the QPN above them.
        pub const SIZE: usize = 4;
        /// The immediate data follows; on QP0 and QP1, that has the DLID in its top half.
        pub const FLAGS: usize = 8;

        pub const OWNER: u32 = 1 << 31;
        pub const FENCE: u32 = 1 << 6;

        pub const SOLICIT: u32 = 1 << 1;
        pub const SIGNAL: u32 = 0b11 << 2;
        pub const CHECKSUMS: u32 = 0b11 << 4;
    }
}
