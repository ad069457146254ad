//! The ring of a QP's own receive queue, or of a shared one.

use super::wqe::{Lkey, SEGMENT, data, put_pointer};
use crate::dma::{Record, Region, Ring, RingSize, write_barrier};
use crate::family::{self, SharedRing, WQE_BYTES_MIN};

/// The card takes the low 16 bits of a count of posts.
const COUNT_MASK: u32 = 0xffff;
/// The first word of a shared receive queue's WQE holds the index of the next.
const SRQ_NEXT: usize = 0;

/// The list always keeps one WQE back, and each starts with a link segment.
pub fn shared_size(depth: u32, segments: u8) -> RingSize {
    let wqe_bytes = WQE_BYTES_MIN.max((usize::from(segments) + 1) * SEGMENT);
    RingSize::new(depth.max(1), 1, wqe_bytes)
}

#[derive(Clone, Copy)]
pub struct ListKeys {
    /// Reaches all memory by bus address.
    pub local: Lkey,
    /// Ends a list early.
    pub end: Lkey,
}

impl ListKeys {
    /// With the end mark that a card has unless it names another.
    pub fn new(local: u32) -> Self {
        let (local, end) = (Lkey::new(local), Lkey::new(data::END_LKEY));
        Self { local, end }
    }
}

/// Each WQE is only a scatter list.
pub type OwnRing<'m> = ListRing<'m, SEGMENT>;
/// Each starts with a link segment.
pub type LinkedRing<'m> = ListRing<'m, { 2 * SEGMENT }>;

/// The first pointer of each WQE's scatter list ends at `FIRST_END`.
pub struct ListRing<'m, const FIRST_END: usize> {
    ring: Ring<'m, FIRST_END>,
    record: Record<'m>,
    keys: ListKeys,
}

impl<'m, const FIRST_END: usize> ListRing<'m, FIRST_END> {
    pub fn new(memory: Region<'m>, size: RingSize, record: Region<'m>, keys: ListKeys) -> Self {
        record.fill(0);
        Self {
            ring: Ring::new(memory, size),
            record: Record::new(record),
            keys,
        }
    }
}

impl<'m> LinkedRing<'m> {
    /// Each WQE's list is empty until it is posted.
    pub fn shared(memory: Region<'m>, size: RingSize, record: Region<'m>, keys: ListKeys) -> Self {
        let shared = Self::new(memory, size, record, keys);
        memory.fill(0);
        for wqe in (0..size.entries).map(|index| shared.ring.entry(index)) {
            for offset in (SEGMENT..wqe.len()).step_by(SEGMENT) {
                put_pointer(wqe, offset, 0, keys.end, 0);
            }
        }
        shared
    }
}

impl<const FIRST_END: usize> family::ReceiveRing for ListRing<'_, FIRST_END> {
    #[inline(always)]
    fn write(&self, index: u32, pointers: impl Iterator<Item = (u64, u32)>) -> bool {
        let (wqe, mut offset) = (self.ring.entry(index), FIRST_END - SEGMENT);
        for (address, len) in pointers {
            if offset + SEGMENT > wqe.len() {
                return false;
            }
            put_pointer(wqe, offset, len, self.keys.local, address);
            offset += SEGMENT;
        }
        // A full list has no end mark, which would fall in the next WQE.
        if offset + SEGMENT <= wqe.len() {
            put_pointer(wqe, offset, 0, self.keys.end, 0);
        }
        true
    }

    /// There is no doorbell: the card reads the record when a message arrives.
    #[inline]
    fn publish(&self, posted: u32) {
        write_barrier();
        self.record.region().put32(0, posted & COUNT_MASK);
    }
}

impl SharedRing for LinkedRing<'_> {
    fn entries(&self) -> u32 {
        self.ring.entries()
    }

    #[inline]
    fn link(&self, from: u32, to: u32) {
        self.ring.entry(from).put32(SRQ_NEXT, to);
    }
}
