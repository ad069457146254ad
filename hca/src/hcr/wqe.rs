//! What the two families' queues and work requests share.

use super::layout::event::ENTRY_BYTES;
use super::path::Address;
use crate::common::wqe::{QPN_MASK, flag};
use crate::dma::{PAGE, Region, RingSize};
use crate::family::Destination;
use crate::ib::{AddressVector, Lid};
use crate::types::QpKind;

/// Follows the first segment of a datagram; from the start of the WQE.
pub mod datagram {
    pub const VECTOR: usize = 16;
    pub const QPN_QKEY: usize = 48;
    pub const UNUSED: usize = 56;
    pub const END: usize = 64;
}

/// What the first segment is to say of a WQE that is otherwise written.
pub struct Body {
    pub opcode: u8,
    /// In bytes, with the first segment. The last need not be full.
    pub len: usize,
    pub flags: u32,
    pub immediate: u32,
}

#[inline(always)]
pub fn put_destination(wqe: Region<'_>, to: &Destination<'_, Address>) {
    wqe.write(datagram::VECTOR, to.address);
    let qpn_qkey = u64::from(to.qpn.0 & QPN_MASK) << 32 | u64::from(to.qkey.0);
    wqe.put64(datagram::QPN_QKEY, qpn_qkey);
    wqe.put64(datagram::UNUSED, 0);
}

/// For a WQE of `len` bytes on QP0 or QP1. The DLID takes the immediate data's place.
pub fn special_body(len: usize, vector: &AddressVector, kind: QpKind) -> Body {
    const SL_SHIFT: u32 = 8;
    /// Keep the source LID of the header that software built.
    const KEEP_SLID: u32 = 1 << 16;
    const VL15: u32 = 1 << 17;
    Body {
        opcode: crate::common::wqe::opcode::SEND,
        len,
        flags: flag(kind == QpKind::Smi, VL15)
            | flag(vector.dlid == Lid::PERMISSIVE, KEEP_SLID)
            | u32::from(vector.sl) << SL_SHIFT,
        immediate: u32::from(vector.dlid.0) << 16,
    }
}

/// The first word of the doorbell that asks for an event at any entry of a CQ, but for the CQ's
/// number. It has had `events` so far; the card counts from 1.
pub fn arm_request(events: u32) -> u32 {
    const ON_ANY: u32 = 2 << 24;
    arm_sequence(events) << 28 | ON_ANY
}

pub fn arm_sequence(events: u32) -> u32 {
    events.wrapping_add(1) & 3
}

/// A CQ holds one entry fewer than its size. The card reads its record once a lap, so a small one
/// takes more of the page that it has anyway.
pub fn completions(entries: u32) -> RingSize {
    let roomy = entries
        .saturating_mul(2)
        .min((PAGE / ENTRY_BYTES) as u32 - 1);
    RingSize::new(entries.max(roomy).max(1), 1, ENTRY_BYTES)
}
