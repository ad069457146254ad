//! Ring entries: events, completions, and the address in a datagram's WQE.
//!
//! Fields named `_unused_XX` start at offset 0xXX.

use zerocopy::big_endian::{I32, U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::common::wqe::{QPN_MASK, flag};
use crate::ib::{AddressVector, Lid, Qpn};
use crate::layout::pin_layout;
use crate::types::Source;

/// The size of an event and of a completion. The last bit of each is the owner bit.
pub const ENTRY_BYTES: usize = 64;

pub type InboundRing<'m> = crate::common::inbound::InboundRing<'m, ENTRY_BYTES, 1>;
pub type Reader<'m> = crate::common::inbound::Reader<'m, ENTRY_BYTES, 1>;

/// An event. What its words hold depends on `kind`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Eqe {
    _unused_00: u8,
    pub kind: u8,
    _unused_02: u8,
    pub subtype: u8,
    _unused_04: [u8; 0x1c],
    first: U32,
    second: I32,
    _unused_28: [u8; 0x10],
    last: U32,
    _unused_3c: [u8; 4],
}
pin_layout!(Eqe: ENTRY_BYTES, subtype @ 3, first @ 0x20, second @ 0x24, last @ 0x38);

impl Eqe {
    /// The CQ, QP or SRQ that the event is about.
    #[inline]
    pub fn number(&self) -> u32 {
        let word = match self.kind {
            event::CQ_ERROR => self.first,
            _ => self.last,
        };
        word.get() & QPN_MASK
    }

    /// A bit for each slot whose command has ended.
    pub fn command_slots(&self) -> u32 {
        self.first.get()
    }

    pub fn function(&self) -> u16 {
        self.first.get() as u16
    }

    pub fn page_count(&self) -> i32 {
        self.second.get()
    }
}

/// Values of [`Eqe::kind`] and [`Eqe::subtype`].
pub mod event {
    pub use crate::common::events::kind::*;

    pub const PAGE_REQUEST: u8 = 0x0b;

    pub const LINK_DOWN: u8 = 1;
    pub const REREGISTER: u8 = 9;

    pub const WANTED: u64 = COMMON | 1 << PAGE_REQUEST;
}

/// A completion. In an error only `syndrome` and what follows it mean anything.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Cqe {
    _unused_00: [u8; 0x11],
    path_bits: u8,
    _unused_12: [u8; 4],
    slid: U16,
    /// Two bits that are not 0 if a GRH came, the SL, and the QP's number.
    origin: U32,
    checks: u8,
    _unused_1d: [u8; 7],
    /// On QP1, its low half is the packet's P_Key.
    pub immediate: U32,
    _unused_28: [u8; 4],
    pub byte_count: U32,
    _unused_30: [u8; 7],
    pub syndrome: u8,
    opcode_qpn: U32,
    /// A send's first block, or the index of a shared receive.
    pub wqe_counter: U16,
    _unused_3e: u8,
    opcode_owner: u8,
}
pin_layout!(Cqe: ENTRY_BYTES, path_bits @ 0x11, slid @ 0x16, origin @ 0x18, checks @ 0x1c,
    immediate @ 0x24, byte_count @ 0x2c, syndrome @ 0x37, opcode_qpn @ 0x38, wqe_counter @ 0x3c);

impl Cqe {
    pub const SENT: u8 = 0;
    pub const WRITTEN: u8 = 1;
    pub const RECEIVED: u8 = 2;
    pub const RECEIVED_IMMEDIATE: u8 = 3;
    pub const RECEIVED_INVALIDATE: u8 = 4;
    pub const SEND_ERROR: u8 = 13;
    pub const RECEIVE_ERROR: u8 = 14;
    pub const INVALID: u8 = 15;
    /// Below the opcode: the message is at the entry's start, in place of its sender's address.
    pub const CARRIES_MESSAGE: u8 = 1 << 2;
    pub const MESSAGE_MAX: usize = 32;
    /// Where the word with the QP's number is.
    pub const QPN_AT: usize = core::mem::offset_of!(Self, opcode_qpn);

    #[inline]
    pub fn carries_message(&self) -> bool {
        self.opcode_owner & Self::CARRIES_MESSAGE != 0
    }

    #[inline]
    pub fn opcode(&self) -> u8 {
        self.opcode_owner >> 4
    }

    #[inline]
    pub fn send_opcode(&self) -> u8 {
        self.opcode_qpn.to_bytes()[0]
    }

    #[inline]
    pub fn qpn(&self) -> u32 {
        self.opcode_qpn.get() & QPN_MASK
    }

    /// With the P_Key itself, which the core turns into an index.
    #[inline]
    pub fn source(&self) -> Source {
        let origin = self.origin.get();
        Source {
            qpn: Qpn(origin & QPN_MASK),
            lid: Lid(self.slid.get()),
            sl: (origin >> 24 & 0xf) as u8,
            path_bits: self.path_bits & 0x7f,
            pkey_index: self.immediate.get() as u16,
            has_grh: origin >> 28 & 3 != 0,
        }
    }

    /// True if the card found both the IP header's checksum and TCP's or UDP's right.
    #[inline]
    pub fn checksum_ok(&self) -> bool {
        const L3_AND_L4_OK: u8 = 0b110;
        self.checks & L3_AND_L4_OK == L3_AND_L4_OK
    }
}

/// Where a datagram goes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Address {
    pub qkey: U32,
    _unused_04: [u8; 4],
    pub qpn: U32,
    /// The rate is above it, where 0 is the port's own.
    sl: u8,
    path_bits: u8,
    dlid: U16,
    _unused_10: [u8; 10],
    traffic_class: u8,
    hop_limit: u8,
    /// The source GID's index is between the two.
    grh_flow: U32,
    dgid: [u8; 16],
}
pin_layout!(Address: 48, qpn @ 8, sl @ 0x0c, dlid @ 0x0e, traffic_class @ 0x1a, grh_flow @ 0x1c, dgid @ 0x20);

impl Address {
    /// With `qpn`: the address has all its 48 bytes.
    pub const EXTENDED: u32 = 1 << 31;

    /// All but the Q_Key and the QP.
    pub fn new(vector: &AddressVector) -> Self {
        let global = vector.global.unwrap_or_default();
        let grh = flag(vector.global.is_some(), 1 << 30);
        Self {
            sl: vector.sl,
            path_bits: vector.source_path_bits & 0x7f,
            dlid: vector.dlid.0.into(),
            traffic_class: global.traffic_class,
            hop_limit: global.hop_limit,
            grh_flow: (grh | global.flow_label & 0xf_ffff).into(),
            dgid: global.dgid.0,
            ..Self::new_zeroed()
        }
    }
}
