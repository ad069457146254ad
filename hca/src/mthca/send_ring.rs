//! The ring of a send queue: writing WQEs, linking them, and ringing for them.
//!
//! A WQE's opcode and size are in the one before it, and for the first of a batch in the doorbell
//! too. Links from the last lap stay; only the count of posts tells the card where to stop.

use core::cell::Cell;

use super::keys;
use super::layout::link;
use super::records::Record;
use super::sizes::{QpRings, wqe_name};
use crate::Platform;
use crate::common::wqe::{Lkey, SEGMENT, data, flag, opcode, put_operation, put_pointer, segments};
use crate::dma::{Region, Ring, write_barrier};
use crate::family::{
    self, Data, Destination, RingMemory, SpecialRoute, WQE_BYTES_MIN, Work, Written,
};
use crate::hcr::headers::{HEADERS_MAX, HeaderBuilder, ICRC_LEN};
use crate::hcr::path::Address;
use crate::hcr::reset::DOORBELLS;
use crate::hcr::wqe::{Body, datagram, put_destination, special_body};
use crate::types::{Error, QpKind, SendFlags};

/// In the doorbell page.
const SEND: usize = 0x10;
const BATCH_MAX: u32 = 255;
const DOORBELL_FENCE: u32 = 1 << 5;
const COUNT_MASK: u32 = 0xffff;

/// How a ring's sends reach the card.
pub struct Route<'m> {
    pub platform: &'m dyn Platform,
    /// The doorbell page's offset.
    pub doorbells: usize,
    pub record: Record<'m>,
    /// Reaches all memory by bus address.
    pub lkey: Lkey,
}

pub struct SendRing<'m> {
    ring: Ring<'m, WQE_BYTES_MIN>,
    /// Where the card finds the first WQE.
    start: u32,
    route: Route<'m>,
    kind: QpKind,
    /// The QP's number in the card.
    number: Cell<u32>,
    /// The running index of the next WQE.
    head: Cell<u32>,
    /// That of the first which has not been rung for, and its part of the doorbell.
    rung: Cell<u32>,
    first: Cell<u64>,
    /// On QP0 and QP1.
    headers: Option<Ring<'m, HEADERS_MAX>>,
    builder: HeaderBuilder,
}

impl<'m> SendRing<'m> {
    pub fn new(memory: &RingMemory<'m>, rings: &QpRings, kind: QpKind, route: Route<'m>) -> Self {
        let sends = memory.region.part(rings.send_offset(), rings.sends.bytes());
        let headers = (memory.region).part(rings.header_offset(), rings.headers.bytes());
        Self {
            ring: Ring::new(sends, rings.sends),
            start: keys::address(memory) + rings.send_offset() as u32,
            route,
            kind,
            number: Cell::new(0),
            head: Cell::new(0),
            rung: Cell::new(0),
            first: Cell::new(0),
            headers: kind.is_special().then(|| Ring::new(headers, rings.headers)),
            builder: HeaderBuilder::new(kind),
        }
    }

    #[inline]
    fn address(&self, index: u32) -> u32 {
        self.start + self.ring.offset(index) as u32
    }

    #[inline(always)]
    fn ordinary(&self, wqe: Region<'_>, work: &Work<'_, '_, Address>) -> Body {
        let (opcode, offset, immediate) = match &work.destination {
            Some(to) => {
                put_destination(wqe, to);
                (opcode::SEND, datagram::END, 0)
            }
            None => put_operation(wqe, work.operation),
        };
        Body {
            opcode,
            len: put_data(wqe, offset, work.data, self.route.lkey),
            flags: link::ORDINARY | flag(work.flags.contains(SendFlags::SOLICIT), link::SOLICIT),
            immediate,
        }
    }

    /// For QP0 and QP1, with room for a `copy` of the headers. The card fills in the ICRC, but the packet must have room for it.
    fn special(
        &self,
        wqe: Region<'_>,
        work: &Work<'_, '_, Address>,
        (to, route): (&Destination<'_, Address>, &SpecialRoute<'_>),
        copy: Region<'_>,
    ) -> Result<Body, Error> {
        let (headers, lkey) = (self.builder.build(to, route, work)?, self.route.lkey);
        copy.write(0, &headers);
        put_pointer(wqe, SEGMENT, headers.len() as u32, lkey, copy.bus());
        let icrc = put_data(wqe, 2 * SEGMENT, work.data, lkey);
        let len = put_data(wqe, icrc, Data::Inline(&[0; ICRC_LEN]), lkey);
        Ok(special_body(len, route.vector, self.kind))
    }
}

impl family::SendRing for SendRing<'_> {
    type Address = Address;

    fn prepare(&self, number: u32) {
        self.number.set(number);
        self.head.set(0);
        self.rung.set(0);
        self.builder.restart();
        self.route.record.memory.put32(0, 0);
        for index in 0..self.ring.entries() {
            let next = u64::from(self.address(index + 1)) << 32;
            self.ring.entry(index).put64(link::NEXT, next);
        }
    }

    #[inline(always)]
    fn write(&self, work: &Work<'_, '_, Address>) -> Result<Written<'_>, Error> {
        let head = self.head.get();
        let (wqe, address) = (self.ring.entry(head), self.address(head));
        let body = match (&work.destination, &self.headers) {
            (
                Some(
                    to @ Destination {
                        route: Some(route), ..
                    },
                ),
                Some(headers),
            ) => self.special(wqe, work, (to, route), headers.entry(head))?,
            _ => self.ordinary(wqe, work),
        };
        let flags = body.flags | flag(work.signalled, link::SIGNAL);
        wqe.put64(
            link::FLAGS,
            u64::from(flags) << 32 | u64::from(body.immediate),
        );

        if head.wrapping_sub(self.rung.get()) == BATCH_MAX {
            self.ring_doorbell(None);
        }
        let (opcode, size) = (u32::from(body.opcode), segments(body.len));
        let is_fenced = work.flags.contains(SendFlags::FENCE);
        let previous = self.ring.entry(head.wrapping_sub(1));
        previous.put32(link::NEXT, address | opcode);
        write_barrier();
        previous.put32(
            link::SIZE,
            link::IS_POSTED | flag(is_fenced, link::FENCE) | size,
        );
        if head == self.rung.get() {
            let opcode = flag(is_fenced, DOORBELL_FENCE) | opcode;
            self.first.set(u64::from(opcode) << 32 | u64::from(size));
        }
        self.head.set(head.wrapping_add(1));
        Ok(Written {
            name: wqe_name(address),
            to_push: None,
        })
    }

    #[inline]
    fn ring_doorbell(&self, _: Option<Region<'_>>) {
        let head = self.head.get();
        let rung = self.rung.replace(head);
        let batch = head.wrapping_sub(rung) << 24 | (rung & COUNT_MASK) << 8;
        let value = u64::from(batch) << 32 | u64::from(self.number.get() << 8) | self.first.get();
        let route = &self.route;
        write_barrier();
        route.record.memory.put32(0, head & COUNT_MASK);
        write_barrier();
        (route.platform).write64(DOORBELLS, route.doorbells + SEND, value.to_be());
    }
}

/// Writes `data` from `offset` on, and gives its end. Empty data has no
/// segment, and inline bytes are one run however long they are.
#[inline(always)]
fn put_data(wqe: Region<'_>, offset: usize, data: Data<'_, '_>, lkey: Lkey) -> usize {
    let put_one = |offset, (address, len)| {
        put_pointer(wqe, offset, len, lkey, address);
        offset + SEGMENT
    };
    match data {
        Data::Inline([]) => offset,
        Data::Inline(bytes) => {
            wqe.put32(offset + data::COUNT, data::INLINE | bytes.len() as u32);
            wqe.write_inline(offset + data::INLINE_HEADER, bytes);
            offset + data::INLINE_HEADER + bytes.len()
        }
        Data::Pointer(address, len) => put_one(offset, (address, len)),
        Data::Gather(_) => data.pointers().fold(offset, put_one),
    }
}
