//! The entries of an event queue.

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::common::wqe::QPN_MASK;
use crate::layout::pin_layout;

/// The size of an event and of a completion. The last byte of each holds the owner bit.
pub const ENTRY_BYTES: usize = 32;

pub type InboundRing<'m> = crate::common::inbound::InboundRing<'m, ENTRY_BYTES, 0x80>;
pub type Reader<'m> = crate::common::inbound::Reader<'m, ENTRY_BYTES, 0x80>;

/// An event. What `words` holds depends on `kind`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Eqe {
    _unused_00: u8,
    pub kind: u8,
    _unused_02: u8,
    pub subtype: u8,
    words: [U32; 6],
    _unused_1c: [u8; 4],
}
pin_layout!(Eqe: ENTRY_BYTES, subtype @ 3, words @ 4);

impl Eqe {
    /// The CQ, QP or SRQ that the event is about.
    pub fn number(&self) -> u32 {
        self.words[0].get() & QPN_MASK
    }

    pub fn command_token(&self) -> u16 {
        self.words[0].get() as u16
    }

    pub fn command_status(&self) -> u8 {
        self.words[2].get() as u8
    }

    pub fn command_output(&self) -> u64 {
        u64::from(self.words[3].get()) << 32 | u64::from(self.words[4].get())
    }

    pub fn link_port(&self) -> u8 {
        (self.words[2].get() >> 28) as u8
    }

    pub fn managed_port(&self) -> u8 {
        self.words[0].get() as u8
    }

    pub fn asks_to_reregister(&self) -> bool {
        self.words[2].get() & 1 << 3 != 0
    }
}

/// Values of [`Eqe::kind`] and [`Eqe::subtype`].
pub mod kind {
    pub use crate::common::events::kind::*;

    pub const CARD_FATAL: u8 = 0x08;
    pub const EQ_OVERFLOW: u8 = 0x0f;
    /// Only a ConnectX has these two.
    pub const OPERATION_REQUIRED: u8 = 0x1a;
    pub const PORT_MANAGEMENT: u8 = 0x1d;

    pub const LINK_DOWN: u8 = 0x01;
    pub const GUIDS_CHANGED: u8 = 0x14;
    pub const PORT_INFO_CHANGED: u8 = 0x15;
    pub const PKEYS_CHANGED: u8 = 0x16;
    pub const SL2VL_CHANGED: u8 = 0x17;

    /// What to ask MAP_EQ for. Completions go to their CQ's own EQ without being asked for.
    pub const WANTED: u64 = COMMON | 1 << CARD_FATAL | 1 << EQ_OVERFLOW;
}
