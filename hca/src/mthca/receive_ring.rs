//! The ring of a QP's own receive queue, or of a shared one. Each WQE starts with the address of
//! the next.

use super::layout::link;
use super::records::Record;
use crate::common::receive_ring::{LinkedRing, ListKeys};
use crate::dma::{Region, Ring, RingSize};
use crate::family::{self, SharedRing, WQE_BYTES_MIN};

/// In the link of a shared queue's WQE.
const HAS_NEXT: u32 = 1;

pub struct ReceiveRing<'m> {
    lists: LinkedRing<'m>,
    ring: Ring<'m, WQE_BYTES_MIN>,
    stride: u32,
    /// A WQE may have room for more than the card would read.
    segments: u8,
}

impl<'m> ReceiveRing<'m> {
    /// The core links it.
    pub fn shared(
        memory: Region<'m>,
        size: RingSize,
        segments: u8,
        record: Record<'m>,
        lkey: u32,
    ) -> Self {
        let keys = ListKeys::new(lkey);
        Self {
            lists: LinkedRing::shared(memory, size, record.memory, keys),
            ring: Ring::new(memory, size),
            stride: size.stride,
            segments: segments.max(1),
        }
    }

    /// For a QP's own queue: links the WQEs in a circle, where the card finds them from `start` on.
    pub fn in_circle(self, start: u32) -> Self {
        let entries = self.ring.entries();
        for index in 0..entries {
            let wqe = self.ring.entry(index);
            wqe.put32(link::NEXT, start + (index + 1) % entries * self.stride);
            wqe.put32(link::SIZE, 1 + u32::from(self.segments));
        }
        self
    }
}

impl family::ReceiveRing for ReceiveRing<'_> {
    #[inline(always)]
    fn write(&self, index: u32, pointers: impl Iterator<Item = (u64, u32)>) -> bool {
        let mut count = 0;
        self.lists.write(index, pointers.inspect(|_| count += 1))
            && count <= u32::from(self.segments)
    }

    #[inline]
    fn publish(&self, posted: u32) {
        self.lists.publish(posted);
    }
}

impl SharedRing for ReceiveRing<'_> {
    fn entries(&self) -> u32 {
        self.ring.entries()
    }

    #[inline]
    fn link(&self, from: u32, to: u32) {
        (self.ring.entry(from)).put32(link::NEXT, (to * self.stride) | HAS_NEXT);
    }

    /// The ring starts at address 0.
    #[inline]
    fn index(&self, wqe: u16) -> u32 {
        (u32::from(wqe) * WQE_BYTES_MIN as u32) >> self.stride.trailing_zeros()
    }
}
