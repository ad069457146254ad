//! A QP's own receive queue, and the scatter lists that it shares with `srq`.

use core::cell::Cell;

use super::dma::{Entry, Record, Ring, write_barrier};
use super::layout::entry::wqe::{SEGMENT, data};
use crate::verbs::Error;
use crate::{Buffer, BufferQueue};

/// The card takes the low 16 bits of a count of posts.
pub const COUNT_MASK: u32 = 0xffff;
pub const TOO_MANY_SEGMENTS: Error =
    Error::Invalid("buffer: it has more segments than its queue takes");

/// How far a QP's own receive queue has got.
pub struct ReceiveCursor<'m> {
    /// The same as the send queue's.
    pub generation: Cell<u64>,
    /// The buffers posted, which the card fills in order.
    held: Cell<BufferQueue<'m>>,
    posted: Cell<u32>,
    /// The most that may be held; 0 while none may be posted.
    pub limit: Cell<u32>,
    pub record: Cell<Record<'m>>,
}

impl<'m> ReceiveCursor<'m> {
    pub fn new(record: Record<'m>) -> Self {
        Self {
            generation: Cell::new(0),
            held: Cell::default(),
            posted: Cell::new(0),
            limit: Cell::new(0),
            record: Cell::new(record),
        }
    }

    /// Starts again with `record`, and gives up the buffers.
    pub fn rewind(&self, record: Record<'m>) -> BufferQueue<'m> {
        self.posted.set(0);
        self.record.set(record);
        self.held.take()
    }

    #[inline(always)]
    pub fn with_held<T>(&self, change: impl FnOnce(&mut BufferQueue<'m>) -> T) -> T {
        let mut held = self.held.take();
        let outcome = change(&mut held);
        // Forgetting the empty queue saves looking at it.
        core::mem::forget(self.held.replace(held));
        outcome
    }

    /// The buffer that the next completion is about.
    #[inline(always)]
    pub fn retire(&self) -> Option<Buffer<'m>> {
        // SAFETY: a cell lends no other reference, and the call reaches no other code.
        unsafe { &mut *self.held.as_ptr() }.pop()
    }

    #[inline(always)]
    fn hold(&self, buffers: &mut BufferQueue<'m>) {
        // SAFETY: as for `retire`.
        unsafe { &mut *self.held.as_ptr() }.append(buffers);
    }

    #[inline(always)]
    pub fn room(&self) -> u32 {
        // SAFETY: as for `retire`.
        let held = unsafe { &*self.held.as_ptr() }.len();
        self.limit.get().saturating_sub(held as u32)
    }

    /// There is no doorbell: the card reads the record when a message arrives.
    #[inline(always)]
    pub fn publish(&self) {
        let (record, posted) = (self.record.get(), self.posted.get());
        write_barrier();
        record.put32(0, posted & COUNT_MASK);
    }
}

/// Copies name the same queue.
#[derive(Clone, Copy)]
pub struct OwnQueue<'m> {
    pub ring: Ring<'m, SEGMENT>,
    pub at: &'m ReceiveCursor<'m>,
    pub lkey: u32,
}

impl<'m> OwnQueue<'m> {
    /// Buffers of one segment take a short cut, if they all fit.
    #[inline(always)]
    pub fn post(&self, buffers: &mut BufferQueue<'m>) -> Result<(), Error> {
        if buffers.len() != 1 {
            return self.post_batch(buffers);
        }
        let (at, index) = (self.at, self.at.posted.get());
        let written = buffers.first_is(
            #[inline(always)]
            |buffer| at.room() != 0 && scatter_one(self.ring.entry(index), 0, self.lkey, buffer),
        );
        self.finish(buffers, written, index.wrapping_add(1))
    }

    #[inline(never)]
    fn post_batch(&self, buffers: &mut BufferQueue<'m>) -> Result<(), Error> {
        let (ring, lkey, mut index) = (self.ring, self.lkey, self.at.posted.get());
        // The card reads no WQE before the record counts it, so these may be written again.
        let written = ring.stride() == SEGMENT
            && buffers.len() <= self.at.room() as usize
            && buffers.all(
                #[inline(always)]
                |buffer| {
                    let simple = scatter_one(ring.entry(index), 0, lkey, buffer);
                    index = index.wrapping_add(1);
                    simple
                },
            );
        self.finish(buffers, written, index)
    }

    #[inline(always)]
    fn finish(
        &self,
        buffers: &mut BufferQueue<'m>,
        written: bool,
        posted: u32,
    ) -> Result<(), Error> {
        if !written {
            return self.post_any(buffers);
        }
        self.at.hold(buffers);
        self.at.posted.set(posted);
        self.at.publish();
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn post_any(&self, buffers: &mut BufferQueue<'m>) -> Result<(), Error> {
        let at = self.at;
        while at.room() != 0
            && let Some(buffer) = buffers.pop()
        {
            if !scatter(self.ring.entry(at.posted.get()), 0, self.lkey, &buffer) {
                buffers.push_front(buffer);
                break;
            }
            at.hold(&mut buffer.into());
            at.posted.set(at.posted.get().wrapping_add(1));
        }
        at.publish();
        batch_outcome(buffers, at.room() == 0)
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
    scatter_one(wqe, offset, lkey, buffer) || scatter_chain(wqe, offset, lkey, buffer)
}

/// False, with nothing written, unless `buffer` is one segment with some room.
#[inline(always)]
fn scatter_one<const MIN: usize>(
    wqe: Entry<'_, MIN>,
    offset: usize,
    lkey: u32,
    buffer: &Buffer<'_>,
) -> bool {
    if buffer.is_chained() || buffer.room() == 0 {
        return false;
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
