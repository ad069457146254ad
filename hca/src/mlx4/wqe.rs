//! The body of a send WQE, for each operation and payload. `send_ring` gives it to the card.

use heapless::Vec;

use super::layout::entry::wqe::{CHUNK, SEGMENT, control, data, datagram};
use crate::common::wqe::{Lkey, flag, opcode, put_operation};
use crate::dma::{Region, write_barrier};
use crate::family::{Data, Destination, Work};
use crate::hcr::headers::{HEADERS_MAX, ICRC_LEN};
use crate::hcr::path::Address;
use crate::hcr::wqe::{Body, put_destination, special_body};
use crate::ib::AddressVector;
use crate::types::{QpKind, SendFlags};

pub const SEGMENTS_MAX: usize = 32;
/// The headers of QP0 and QP1 end here without a GRH, and with one they take two inline segments.
const HEADERS_END_MIN: usize = 3 * SEGMENT;
pub const HEADERS_END_MAX: usize =
    (SEGMENT + 2 * data::INLINE_HEADER + HEADERS_MAX).next_multiple_of(SEGMENT);

#[inline(always)]
pub fn reliable(wqe: Region<'_>, work: &Work<'_, '_, Address>, lkey: Lkey) -> Body {
    let (opcode, offset, immediate) = put_operation(wqe, work.operation);
    Body {
        opcode,
        len: put_data(wqe, offset, work.data, lkey),
        flags: flag(work.flags.contains(SendFlags::SOLICIT), control::SOLICIT),
        immediate,
    }
}

#[inline(always)]
pub fn datagram(
    wqe: Region<'_>,
    work: &Work<'_, '_, Address>,
    to: &Destination<'_, Address>,
    lkey: Lkey,
) -> Body {
    put_destination(wqe, to);
    Body {
        opcode: opcode::SEND,
        len: put_data(wqe, datagram::END, work.data, lkey),
        flags: flag(work.flags.contains(SendFlags::SOLICIT), control::SOLICIT)
            | flag(work.flags.contains(SendFlags::CHECKSUM), control::CHECKSUMS),
        immediate: 0,
    }
}

/// For QP0 and QP1, whose packets start with `headers` that software has built. The card fills in
/// the ICRC, but the packet must have room for it.
pub fn special(
    wqe: Region<'_>,
    work: &Work<'_, '_, Address>,
    vector: &AddressVector,
    headers: &[u8],
    kind: QpKind,
    lkey: Lkey,
) -> Body {
    let offset = match vector.global {
        Some(_) => HEADERS_END_MAX,
        None => HEADERS_END_MIN,
    };
    let icrc = offset + work.data.pointers().count() * SEGMENT;
    let len = put_inline(wqe, icrc, &[0; ICRC_LEN]);
    put_pointers(wqe, offset, work.data, lkey);
    put_inline(wqe, SEGMENT, headers);
    special_body(len, vector, kind)
}

/// Writes `data` from `offset` on, and gives its end. Empty data has no
/// segment, since the card takes a count of 0 to mean 2 GiB.
#[inline(always)]
fn put_data(wqe: Region<'_>, offset: usize, data: Data<'_, '_>, lkey: Lkey) -> usize {
    match data {
        Data::Inline(bytes) => put_inline(wqe, offset, bytes),
        Data::Pointer(address, len) => put_pointer(wqe, offset, len, lkey, address),
        Data::Gather(_) => put_pointers(wqe, offset, data, lkey),
    }
}

/// Last to first, so that each chunk's stamp goes only when the rest of it is written.
fn put_pointers(wqe: Region<'_>, first: usize, data: Data<'_, '_>, lkey: Lkey) -> usize {
    let pointers: Vec<_, SEGMENTS_MAX> = data.pointers().collect();
    for (index, &(address, len)) in pointers.iter().enumerate().rev() {
        put_pointer(wqe, first + index * SEGMENT, len, lkey, address);
    }
    first + pointers.len() * SEGMENT
}

/// Gives its end. A segment's count may be what replaces a stamp, so it comes after the rest.
#[inline(always)]
fn put_pointer(wqe: Region<'_>, offset: usize, len: u32, lkey: Lkey, address: u64) -> usize {
    let count_key = lkey.with_count(len);
    wqe.put64(offset + data::ADDRESS, address);
    write_barrier();
    wqe.put64(offset + data::COUNT, count_key);
    offset + SEGMENT
}

/// An inline segment may not cross into another chunk, so longer bytes are split.
#[inline(always)]
pub fn put_inline(wqe: Region<'_>, mut offset: usize, mut bytes: &[u8]) -> usize {
    let mut room = CHUNK - offset % CHUNK - data::INLINE_HEADER;
    while bytes.len() > room {
        let (part, rest) = bytes.split_at(room);
        (offset, bytes) = (put_part(wqe, offset, part), rest);
        room = CHUNK - data::INLINE_HEADER;
    }
    match bytes {
        [] => offset,
        last => put_part(wqe, offset, last),
    }
}

/// Gives its end. Its count comes last, as a pointer's does.
#[inline(always)]
fn put_part(wqe: Region<'_>, offset: usize, bytes: &[u8]) -> usize {
    let (chunk, at) = (wqe.part(offset - offset % CHUNK, CHUNK), offset % CHUNK);
    chunk.write_inline(at + data::INLINE_HEADER, bytes);
    write_barrier();
    chunk.put32(at + data::COUNT, data::INLINE | bytes.len() as u32);
    offset + data::INLINE_HEADER + bytes.len()
}
