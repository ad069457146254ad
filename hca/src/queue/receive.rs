//! A QP's own receive queue, and what a buffer shows once its receive has completed.

use core::cell::Cell;
use core::iter::once;

use super::request::TOO_MANY_SEGMENTS;
use crate::dma::Region;
use crate::family::{ReceiveRing, Received};
use crate::ib::GRH_LEN;
use crate::types::{Done, Error, QpKind, Source, Status};
use crate::{Buffer, BufferQueue, RawBuffer};

pub struct ReceiveQueue<'m, R> {
    /// `None` if the QP draws on a shared queue, and this one has no depth.
    ring: Option<R>,
    /// The buffers posted, which the card fills in order.
    held: Cell<BufferQueue<'m>>,
    posted: Cell<u32>,
    depth: u32,
    /// Buffers are refused while this is false.
    pub is_open: Cell<bool>,
    /// The card must find the queue empty when it is given it, and is told of its buffers after.
    is_in_card: Cell<bool>,
}

impl<'m, R: ReceiveRing> ReceiveQueue<'m, R> {
    pub fn new(ring: Option<R>, depth: u32) -> Self {
        Self {
            ring,
            held: Cell::default(),
            posted: Cell::new(0),
            depth,
            is_open: Cell::new(true),
            is_in_card: Cell::new(false),
        }
    }

    /// Before the QP leaves the reset state.
    pub fn prepare(&self) {
        self.ring.iter().for_each(|ring| ring.publish(0));
    }

    /// After it has.
    pub fn start(&self) {
        self.is_in_card.set(true);
        (self.ring.iter()).for_each(|ring| ring.publish(self.posted.get()));
    }

    /// Starts again, and gives up the buffers.
    pub fn clear(&self) -> BufferQueue<'m> {
        self.posted.set(0);
        self.is_in_card.set(false);
        self.held.take()
    }

    /// Whether it takes buffers, and tells the card of them at once.
    pub fn is_running(&self) -> bool {
        self.is_open.get() && self.is_in_card.get()
    }

    #[inline]
    pub fn room(&self) -> u32 {
        if self.is_open.get() { self.unused() } else { 0 }
    }

    pub fn post(&self, buffers: &mut BufferQueue<'m>) -> Result<(), Error> {
        if let Some(ring) = &self.ring {
            while self.room() != 0
                && let Some(buffer) = buffers.pop()
            {
                if !ring.write(self.posted.get(), rooms(&buffer)) {
                    buffers.push_front(buffer);
                    break;
                }
                self.with_held(|held| held.push(buffer));
                self.posted.update(|count| count.wrapping_add(1));
            }
            if self.is_in_card.get() {
                ring.publish(self.posted.get());
            }
        }
        batch_outcome(buffers, self.room())
    }

    /// The short cut for buffers of one piece that all fit, in a queue that is running. False if
    /// they are left to [`Self::post`].
    #[inline(always)]
    pub fn post_usual(&self, buffers: &mut BufferQueue<'m>) -> bool {
        let Some(ring) = (self.ring.as_ref()).filter(|_| buffers.len() <= self.unused() as usize)
        else {
            return false;
        };
        let mut posted = self.posted.get();
        for buffer in buffers.iter() {
            let (address, room) = (buffer.bus_address(), buffer.room() as u32);
            if buffer.is_chained() || room == 0 || !ring.write(posted, once((address, room))) {
                return false;
            }
            posted = posted.wrapping_add(1);
        }
        self.with_held(|held| held.append(buffers));
        self.posted.set(posted);
        ring.publish(posted);
        true
    }

    /// The buffer that the next completion is about.
    #[inline]
    pub fn retire(&self) -> Option<Buffer<'m>> {
        self.with_held(BufferQueue::pop)
    }

    /// The same, if it is of one piece with room for `len` bytes, which are then its window. A message
    /// that was `carried` in the completion is copied there.
    #[inline(always)]
    pub fn retire_usual(&self, len: u32, carried: Option<Region<'_>>) -> Option<Buffer<'m>> {
        self.with_held(
            #[inline(always)]
            |held| {
                held.pop_if(
                    #[inline(always)]
                    |buffer| {
                        let fits = !buffer.is_chained() && len as usize <= buffer.room();
                        if fits {
                            buffer.uncover(len as usize);
                            if let Some(message) = carried {
                                message.read_short(buffer);
                            }
                        }
                        fits
                    },
                )
            },
        )
    }

    #[inline]
    fn unused(&self) -> u32 {
        self.depth - self.with_held(|held| held.len()) as u32
    }

    #[inline(always)]
    fn with_held<T>(&self, change: impl FnOnce(&mut BufferQueue<'m>) -> T) -> T {
        // SAFETY: the cell is private, and no `change` in this file reaches the queue again.
        change(unsafe { &mut *self.held.as_ptr() })
    }
}

/// The address and room of each segment that has any. The card takes a count of 0 to mean 2 GiB.
#[inline]
pub fn rooms(buffer: &Buffer<'_>) -> impl Iterator<Item = (u64, u32)> {
    (buffer.segments()).filter_map(|(address, _, room)| (room != 0).then_some((address, room)))
}

/// Why a batch stopped with `rest` unposted, if it did, in a queue that is left with `room`.
#[inline]
pub fn batch_outcome(rest: &BufferQueue<'_>, room: u32) -> Result<(), Error> {
    match (rest.is_empty(), room) {
        (true, _) => Ok(()),
        (false, 0) => Err(Error::QueueFull),
        (false, _) => Err(TOO_MANY_SEGMENTS),
    }
}

/// Sets `buffer`'s window to what the card says that it wrote, if that can be true. A message that
/// was `carried` in the completion is copied there.
#[inline]
pub fn finish_receive(
    kind: QpKind,
    received: Received,
    carried: Option<Region<'_>>,
    buffer: &mut Buffer<'_>,
) -> Done {
    let is_reliable = kind == QpKind::Reliable;
    let without_bytes = match received {
        Received::Message { len, .. }
            if carried.is_some_and(|message| !is_reliable || message.len() != len as usize) =>
        {
            Done::ReceiveFailed(Status::Garbled)
        }
        Received::Message { len, immediate, .. } if is_reliable && uncover(buffer, len) => {
            if let Some(message) = carried {
                scatter(message, 0, buffer);
            }
            return Done::Received { immediate };
        }
        // The room for a GRH is skipped and counted, whether or not one came.
        Received::Message {
            len,
            source,
            checksum_ok,
            ..
        } if !is_reliable && len as usize >= GRH_LEN && uncover(buffer, len) => {
            return finish_datagram(kind, source, checksum_ok, buffer);
        }
        Received::Written { immediate, len } if is_reliable => Done::Written { immediate, len },
        Received::Failed(status) => Done::ReceiveFailed(status),
        _ => Done::ReceiveFailed(Status::Garbled),
    };
    buffer.set_total_len(0);
    without_bytes
}

/// Takes the room for a GRH out of `buffer`, which shows all that the card has counted.
#[inline(always)]
pub fn finish_datagram(
    kind: QpKind,
    source: Source,
    checksum_ok: bool,
    buffer: &mut Buffer<'_>,
) -> Done {
    if let Some(room) = buffer.first_chunk_mut::<GRH_LEN>() {
        if !source.has_grh {
            room.fill(0);
        }
        buffer.advance(GRH_LEN);
    } else {
        hide(buffer, GRH_LEN, source.has_grh);
    }
    Done::Datagram {
        source,
        checksum_ok: kind == QpKind::Ipoib && checksum_ok,
    }
}

/// False if `buffer` has no room for `len` bytes.
#[inline]
fn uncover(buffer: &mut Buffer<'_>, len: u32) -> bool {
    buffer.set_total_len(len);
    buffer.total_len() == len as usize
}

/// Fills the segments' windows with `message`, from its byte at `offset` on.
fn scatter(message: Region<'_>, offset: usize, buffer: &mut Buffer<'_>) {
    let end = offset + buffer.len();
    for (byte, at) in buffer.iter_mut().zip(offset..) {
        *byte = message.get8(at);
    }
    if end < message.len()
        && let Some(mut rest) = buffer.unchain()
    {
        scatter(message, end, &mut rest);
        buffer.chain(rest);
    }
}

/// Takes the first `len` bytes out of the segments' windows. Its holder can uncover them again, so
/// they are wiped unless the card has `written` them.
fn hide(buffer: &mut Buffer<'_>, len: usize, written: bool) {
    let share = len.min(buffer.len());
    if !written {
        buffer[..share].fill(0);
    }
    buffer.advance(share);
    if share < len
        && let Some(mut rest) = buffer.unchain()
    {
        hide(&mut rest, len - share, written);
        buffer.chain(rest);
    }
}
