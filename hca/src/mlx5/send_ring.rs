//! The ring of a send queue.
//!
//! A WQE takes as many 64-byte blocks as it needs, and may wrap round the ring's end. The card reads
//! none before the doorbell record counts it, so there is no owner bit and no stamp.

use core::cell::Cell;

use zerocopy::IntoBytes;

use super::doorbell::{Doorbells, SendRegister};
use super::layout::entry::Address;
use crate::common::wqe::{
    Lkey, QPN_MASK, SEGMENT, data, flag, opcode, put_operation, put_pointer, segments,
};
use crate::dma::{Record, Region, Ring, RingSize, write_barrier};
use crate::family::{self, Data, Destination, Work, Written};
use crate::types::{Error, QpKind, SendFlags};

pub const BLOCK: usize = 64;
/// A WQE's size field has six bits.
pub const WQE_BYTES_MAX: usize = 63 * SEGMENT;
/// Where a datagram's data starts: after the control segment and the address.
pub const ADDRESS_END: usize = SEGMENT + size_of::<Address>();
/// On a QP that computes checksums, a segment of padding and an Ethernet segment come between.
pub const HEADERS_END_MAX: usize = ADDRESS_END + 2 * SEGMENT;

/// In the control segment's third word.
const SOLICIT: u32 = 1 << 1;
const SIGNAL: u32 = 1 << 3;
const FENCE: u32 = 2 << 5;
/// In the Ethernet segment's second word.
const CHECKSUMS: u64 = 0b11 << 30;
/// The doorbell record's word for sends.
const RECORD_SENDS: usize = 4;

#[derive(Clone, Copy)]
pub struct SendShape {
    pub kind: QpKind,
    pub lkey: Lkey,
    pub has_checksums: bool,
}

pub struct SendRing<'m> {
    blocks: Ring<'m, BLOCK>,
    record: Record<'m>,
    register: &'m SendRegister<'m>,
    shape: SendShape,
    /// The QP's number in the card, where a control segment has it.
    number: Cell<u64>,
    /// The running index of the next block.
    head: Cell<u16>,
    /// The first 8 bytes of the last WQE, in the card's byte order.
    control: Cell<u64>,
}

impl<'m> SendRing<'m> {
    /// `memory` is a power of two of blocks.
    pub fn new(
        memory: Region<'m>,
        record: Region<'m>,
        doorbells: &'m Doorbells<'m>,
        shape: SendShape,
    ) -> Self {
        record.fill(0);
        let size = RingSize::new((memory.len() / BLOCK) as u32, 0, BLOCK);
        Self {
            blocks: Ring::new(memory, size),
            record: Record::new(record),
            register: doorbells.send_register(shape.kind),
            shape,
            number: Cell::new(0),
            head: Cell::new(0),
            control: Cell::new(0),
        }
    }

    /// Where in the ring the next WQE's byte at `offset` is. No segment is split by the ring's end.
    #[inline]
    fn place(&self, offset: usize) -> usize {
        (usize::from(self.head.get()) * BLOCK + offset) & (self.blocks.memory().len() - 1)
    }

    /// Gives where the data starts.
    #[inline(always)]
    fn put_destination(
        &self,
        first: Region<'_>,
        to: &Destination<'_, Address>,
        flags: SendFlags,
    ) -> usize {
        let mut address = *to.address;
        address.qkey = to.qkey.0.into();
        address.qpn = (Address::EXTENDED | to.qpn.0 & QPN_MASK).into();
        first.write(SEGMENT, address.as_bytes());
        if !self.shape.has_checksums {
            return ADDRESS_END;
        }
        let checksums = if flags.contains(SendFlags::CHECKSUM) {
            CHECKSUMS
        } else {
            0
        };
        let offload = (self.blocks.memory()).part(self.place(ADDRESS_END), 2 * SEGMENT);
        offload.fill(0);
        offload.put64(SEGMENT, checksums);
        HEADERS_END_MAX
    }

    /// The memory that holds `len` bytes of the next WQE from `offset` on, and where they start in
    /// it. What lies in its `first` block cannot wrap.
    #[inline(always)]
    fn locate<'a>(&'a self, first: Region<'a>, offset: usize, len: usize) -> (Region<'a>, usize) {
        match offset + len {
            ..=BLOCK => (first, offset),
            _ => (self.blocks.memory(), self.place(offset)),
        }
    }

    /// Gives its end.
    #[inline(always)]
    fn put_pointer(&self, first: Region<'_>, offset: usize, (address, len): (u64, u32)) -> usize {
        let (memory, at) = self.locate(first, offset, SEGMENT);
        put_pointer(memory, at, len, self.shape.lkey, address);
        offset + SEGMENT
    }

    /// Writes `data` from `offset` on, and gives its end. Empty data has no
    /// segment, since the card takes a count of 0 to mean 2 GiB.
    #[inline(always)]
    fn put_data(&self, first: Region<'_>, offset: usize, data: Data<'_, '_>) -> usize {
        match data {
            Data::Inline([]) => offset,
            Data::Inline(bytes) => {
                let len = data::INLINE_HEADER + bytes.len();
                let (memory, at) = self.locate(first, offset, len);
                memory.put32(at, data::INLINE | bytes.len() as u32);
                let at = at + data::INLINE_HEADER;
                match bytes.split_at_checked(memory.len() - at) {
                    Some((near, wrapped @ [_, ..])) => {
                        memory.write(at, near);
                        memory.write(0, wrapped);
                    }
                    _ => memory.write_inline(at, bytes),
                }
                offset + len
            }
            Data::Pointer(address, len) => self.put_pointer(first, offset, (address, len)),
            Data::Gather(_) => data.pointers().fold(offset, |offset, pointer| {
                self.put_pointer(first, offset, pointer)
            }),
        }
    }
}

impl family::SendRing for SendRing<'_> {
    type Address = Address;

    fn prepare(&self, number: u32) {
        self.number.set((number << 8).into());
        self.head.set(0);
        self.record.region().put32(RECORD_SENDS, 0);
    }

    #[inline(always)]
    fn write(&self, work: &Work<'_, '_, Address>) -> Result<Written<'_>, Error> {
        let index = self.head.get();
        let first = self.blocks.entry(index.into()).part(0, BLOCK);
        let (opcode, offset, immediate) = match &work.destination {
            Some(to) => (opcode::SEND, self.put_destination(first, to, work.flags), 0),
            None => put_operation(first, work.operation),
        };
        let len = self.put_data(first, offset, work.data);
        let flags = flag(work.signalled, SIGNAL)
            | flag(work.flags.contains(SendFlags::SOLICIT), SOLICIT)
            | flag(work.flags.contains(SendFlags::FENCE), FENCE);
        let place_opcode = u32::from(index) << 8 | u32::from(opcode);
        let control = u64::from(place_opcode) << 32 | self.number.get() | u64::from(segments(len));
        first.put64(0, control);
        first.put64(8, u64::from(flags) << 32 | u64::from(immediate));
        self.control.set(control.to_be());

        let count = if len <= BLOCK { 1 } else { len.div_ceil(BLOCK) };
        self.head.set(index.wrapping_add(count as u16));
        // As rdma-core does: any with more than a control segment, whether or not the card then has a buffer to fetch.
        let to_push = match count {
            _ if !work.alone || len <= SEGMENT => None,
            _ if !self.register.fits_blueflame(count * BLOCK) => None,
            1 => Some(first),
            _ => {
                let (memory, start) = (self.blocks.memory(), self.blocks.offset(index.into()));
                (start + count * BLOCK <= memory.len()).then(|| memory.part(start, count * BLOCK))
            }
        };
        Ok(Written {
            name: index,
            to_push,
        })
    }

    #[inline(always)]
    fn ring_doorbell(&self, to_push: Option<Region<'_>>) {
        write_barrier();
        (self.record.region()).put32(RECORD_SENDS, self.head.get().into());
        write_barrier();
        match to_push {
            Some(wqe) => self.register.push_blueflame(wqe),
            None => self.register.ring(self.control.get()),
        }
    }
}
