//! A QP's own receive queue, and the scatter lists that it shares with `srq`.

use super::dma::{Entry, Record, Ring, write_barrier};
use super::layout::entry::wqe::{SEGMENT, data};
use crate::verbs::Error;
use crate::{Buffer, BufferQueue};

/// The card takes the low 16 bits of a count of posts.
pub const COUNT_MASK: u32 = 0xffff;
pub const TOO_MANY_SEGMENTS: Error =
    Error::Invalid("buffer: it has more segments than its queue takes");

pub struct OwnQueue<'m> {
    pub ring: Ring<'m, SEGMENT>,
    /// The buffers posted, which the card fills in order.
    pub held: BufferQueue<'m>,
    pub posted: u32,
    /// The most that may be held; 0 while none may be posted.
    pub limit: u32,
    pub record: Record<'m>,
}

impl<'m> OwnQueue<'m> {
    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.limit.saturating_sub(self.held.len() as u32)
    }

    #[inline(always)]
    pub fn post(&mut self, lkey: u32, buffers: &mut BufferQueue<'m>) -> Result<(), Error> {
        let (ring, mut index) = (self.ring, self.posted);
        let end = index.wrapping_add(self.room());
        self.held.append_while(buffers, |buffer| {
            let taken = index != end && scatter(ring.entry(index), 0, lkey, buffer);
            index = index.wrapping_add(taken.into());
            taken
        });
        self.posted = index;
        self.publish();
        batch_outcome(buffers, index == end)
    }

    /// There is no doorbell: the card reads the record when a message arrives.
    #[inline(always)]
    pub fn publish(&self) {
        write_barrier();
        self.record.put32(0, self.posted & COUNT_MASK);
    }
}

/// Why a batch stopped with `rest` unposted, if it did.
#[inline(always)]
pub fn batch_outcome(rest: &BufferQueue<'_>, full: bool) -> Result<(), Error> {
    match (rest.is_empty(), full) {
        (true, _) => Ok(()),
        (false, true) => Err(Error::QueueFull),
        (false, false) => Err(TOO_MANY_SEGMENTS),
    }
}

/// Lists all of `buffer`'s room in `wqe` from `offset` on. False if it has too many segments.
#[inline(always)]
pub fn scatter<const MIN: usize>(
    wqe: Entry<'_, MIN>,
    offset: usize,
    lkey: u32,
    buffer: &Buffer<'_>,
) -> bool {
    if buffer.is_chained() || buffer.room() == 0 {
        return scatter_chain(wqe, offset, lkey, buffer);
    }
    put_pointer(
        wqe,
        offset,
        buffer.room() as u32,
        lkey,
        buffer.bus_address(),
    );
    end_list(wqe, offset + SEGMENT);
    true
}

#[inline(never)]
fn scatter_chain<const MIN: usize>(
    wqe: Entry<'_, MIN>,
    mut offset: usize,
    lkey: u32,
    buffer: &Buffer<'_>,
) -> bool {
    // The card takes a count of 0 to mean 2 GiB.
    for (address, _, room) in buffer.segments().filter(|&(_, _, room)| room != 0) {
        if offset == wqe.len() {
            return false;
        }
        put_pointer(wqe, offset, room, lkey, address);
        offset += SEGMENT;
    }
    end_list(wqe, offset);
    true
}

/// A full list has no end mark, which would fall in the next WQE.
#[inline(always)]
pub fn end_list<const MIN: usize>(wqe: Entry<'_, MIN>, offset: usize) {
    if offset + SEGMENT <= wqe.len() {
        put_pointer(wqe, offset, 0, data::END_LKEY, 0);
    }
}

#[inline(always)]
fn put_pointer<const MIN: usize>(
    wqe: Entry<'_, MIN>,
    offset: usize,
    len: u32,
    lkey: u32,
    address: u64,
) {
    wqe.put32(offset + data::COUNT, len);
    wqe.put32(offset + data::LKEY, lkey);
    wqe.put64(offset + data::ADDRESS, address);
}
