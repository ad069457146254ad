//! Owned pieces of DMA memory.
//!
//! The card reaches a buffer only while a driver owns it, so whoever holds a [`Buffer`] may read
//! and write it like any slice. Dropping one returns it to its pool.

use core::cell::Cell;
use core::fmt;
use core::iter::repeat_n;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::arena::{Arena, OutOfMemory};
use super::pool::{PoolFull, Usage};
use crate::platform::Platform;

/// Buffers start on a cache line, so that the card never shares one between two of them.
const BUFFER_ALIGN: usize = 64;
/// A buffer of this size has a block of its own, since a machine's RAM comes in several pieces.
const OWN_BLOCK_BYTES_MIN: usize = 16 << 20;

type Link<'m> = Cell<Option<&'m Descriptor<'m>>>;

/// Invariant: `start + len <= capacity`.
struct Descriptor<'m> {
    cpu: NonNull<u8>,
    bus: u64,
    capacity: u32,
    start: Cell<u32>,
    len: Cell<u32>,
    cookie: Cell<u64>,
    /// The next segment of the same message, which this one owns.
    segment: Link<'m>,
    /// The next in a queue or in the free list.
    link: Link<'m>,
    pool: &'m BufferPool<'m>,
}

impl Descriptor<'_> {
    #[inline]
    fn note_use(&self, in_use: bool) {
        if cfg!(debug_assertions) {
            self.pool
                .platform
                .note_dma_use(self.bus, self.capacity as usize, in_use);
        }
    }
}

fn stride(buffer_len: usize) -> usize {
    let stride = buffer_len.max(1).checked_next_multiple_of(BUFFER_ALIGN);
    stride.unwrap_or(usize::MAX)
}

/// A fixed number of equal buffers.
pub struct BufferPool<'m> {
    platform: &'m dyn Platform,
    name: &'static str,
    count: usize,
    buffer_len: usize,
    free: Link<'m>,
    available: Cell<usize>,
}

impl<'m> BufferPool<'m> {
    pub fn new(
        arena: &mut Arena<'m>,
        platform: &'m dyn Platform,
        name: &'static str,
        count: usize,
        buffer_len: usize,
    ) -> Result<&'m Self, OutOfMemory> {
        let error = OutOfMemory {
            what: name,
            bytes: count.saturating_mul(buffer_len),
        };
        let capacity = u32::try_from(buffer_len).map_err(|_| error)?;
        let (free, available) = (Cell::new(None), Cell::new(count));
        let pool = &*arena.place(
            name,
            Self {
                platform,
                name,
                count,
                buffer_len,
                free,
                available,
            },
        )?;
        let descriptors = arena.slice(name, count, |_| Descriptor {
            cpu: NonNull::dangling(),
            bus: 0,
            capacity,
            start: Cell::new(0),
            len: Cell::new(0),
            cookie: Cell::new(0),
            segment: Cell::new(None),
            link: Cell::new(None),
            pool,
        })?;
        let (stride, mut unplaced) = (stride(buffer_len), descriptors.iter_mut());
        for bytes in Self::blocks(count, buffer_len) {
            let block = platform.allocate_dma(bytes, BUFFER_ALIGN).ok_or(error)?;
            for (offset, descriptor) in (0..bytes).step_by(stride).zip(&mut unplaced) {
                // SAFETY: the offset is within the block, which is whole strides.
                descriptor.cpu = unsafe { block.cpu.add(offset) };
                descriptor.bus = block.bus + offset as u64;
            }
        }
        for descriptor in descriptors.iter().rev() {
            descriptor.note_use(false);
            descriptor.link.set(pool.free.replace(Some(descriptor)));
        }
        Ok(pool)
    }

    /// The sizes of the blocks of DMA memory that [`Self::new`] asks for.
    pub fn blocks(count: usize, buffer_len: usize) -> impl Iterator<Item = usize> {
        match stride(buffer_len) {
            stride @ OWN_BLOCK_BYTES_MIN.. => repeat_n(stride, count),
            stride => repeat_n(stride.saturating_mul(count), count.min(1)),
        }
    }

    /// An empty buffer.
    #[inline]
    pub fn take(&self) -> Result<Buffer<'m>, PoolFull> {
        let descriptor = self.free.get().ok_or(PoolFull(self.name))?;
        self.free.set(descriptor.link.get());
        self.available.set(self.available.get() - 1);
        descriptor.note_use(true);
        descriptor.start.set(0);
        descriptor.len.set(0);
        descriptor.cookie.set(0);
        Ok(Buffer(descriptor))
    }

    pub fn available(&self) -> usize {
        self.available.get()
    }

    pub fn buffer_len(&self) -> usize {
        self.buffer_len
    }

    pub fn usage(&self) -> Usage {
        Usage {
            name: self.name,
            used: self.count - self.available(),
            capacity: self.count,
        }
    }
}

/// A window on one piece of DMA memory, and any further segments of the same message.
/// It dereferences to the bytes in its own window.
pub struct Buffer<'m>(&'m Descriptor<'m>);

impl<'m> Buffer<'m> {
    /// The most that the window can hold from its present start.
    #[inline]
    pub fn room(&self) -> usize {
        (self.0.capacity - self.0.start.get()) as usize
    }

    /// Moves the window's end, as far as there is room. The bytes that it gains are zero.
    #[inline]
    pub fn set_len(&mut self, len: usize) {
        let old = self.len();
        self.uncover(len);
        if let Some(gained) = self.get_mut(old..) {
            gained.fill(0);
        }
    }

    /// Appends `bytes`. False, with nothing changed, if they do not fit.
    #[must_use]
    pub fn extend(&mut self, bytes: &[u8]) -> bool {
        let old = self.len();
        let fits = bytes.len() <= self.room() - old;
        if fits {
            self.uncover(old + bytes.len());
            self[old..].copy_from_slice(bytes);
        }
        fits
    }

    /// Hides up to `count` bytes at the front.
    #[inline]
    pub fn advance(&mut self, count: usize) {
        let count = count.min(self.len()) as u32;
        self.0.start.set(self.0.start.get() + count);
        self.0.len.set(self.0.len.get() - count);
    }

    /// Uncovers up to `count` bytes that `advance` hid.
    #[inline]
    pub fn retreat(&mut self, count: usize) {
        let count = count.min(self.0.start.get() as usize) as u32;
        self.0.start.set(self.0.start.get() - count);
        self.0.len.set(self.0.len.get() + count);
    }

    /// Empties the window and moves it back to the start.
    #[inline]
    pub fn clear(&mut self) {
        self.0.start.set(0);
        self.0.len.set(0);
    }

    /// A number of the holder's choice that stays with the buffer.
    #[inline]
    pub fn cookie(&self) -> u64 {
        self.0.cookie.get()
    }

    #[inline]
    pub fn set_cookie(&mut self, cookie: u64) {
        self.0.cookie.set(cookie);
    }

    /// Makes `tail` the last segments of this message, for scatter and gather.
    pub fn chain(&mut self, tail: Buffer<'m>) {
        let last = self.descriptors().last().unwrap_or(self.0);
        last.segment.set(Some(tail.into_descriptor()));
    }

    /// Splits off the segments after this one.
    #[inline]
    pub fn unchain(&mut self) -> Option<Buffer<'m>> {
        self.0.segment.take().map(Buffer)
    }

    #[inline]
    pub fn is_chained(&self) -> bool {
        self.0.segment.get().is_some()
    }

    /// The bytes in all segments.
    pub fn total_len(&self) -> usize {
        self.descriptors()
            .map(|segment| segment.len.get() as usize)
            .sum()
    }

    #[inline]
    fn descriptors(&self) -> impl Iterator<Item = &'m Descriptor<'m>> {
        core::iter::successors(Some(self.0), |segment| segment.segment.get())
    }

    #[inline]
    fn into_descriptor(self) -> &'m Descriptor<'m> {
        ManuallyDrop::new(self).0
    }
}

/// What drivers and the stack may do with a [`Buffer`], and applications may not.
pub trait RawBuffer {
    /// The bus address of the window.
    fn bus_address(&self) -> u64;
    /// The window, for access while the card may write it.
    fn as_raw(&self) -> NonNull<u8>;
    /// Each segment's bus address, length and room.
    fn segments(&self) -> impl Iterator<Item = (u64, u32, u32)>;
    /// [`Buffer::set_len`] without the zeros. The window may then show what the buffer's last
    /// holder left, so the caller must write every byte before it passes it on.
    fn uncover(&mut self, len: usize);
    /// The card has scattered `len` bytes over the segments' room.
    fn set_total_len(&mut self, len: u32);
}

impl RawBuffer for Buffer<'_> {
    #[inline]
    fn bus_address(&self) -> u64 {
        self.0.bus + u64::from(self.0.start.get())
    }

    #[inline]
    fn as_raw(&self) -> NonNull<u8> {
        // SAFETY: `start <= capacity`, so this is within the buffer or at its end.
        unsafe { self.0.cpu.add(self.0.start.get() as usize) }
    }

    #[inline]
    fn segments(&self) -> impl Iterator<Item = (u64, u32, u32)> {
        self.descriptors().map(|segment| {
            let start = segment.start.get();
            (
                segment.bus + u64::from(start),
                segment.len.get(),
                segment.capacity - start,
            )
        })
    }

    #[inline]
    fn uncover(&mut self, len: usize) {
        self.0.len.set(len.min(self.room()) as u32);
    }

    #[inline]
    fn set_total_len(&mut self, mut len: u32) {
        for segment in self.descriptors() {
            let share = len.min(segment.capacity - segment.start.get());
            segment.len.set(share);
            len -= share;
        }
    }
}

impl Deref for Buffer<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the window lies in initialised memory that only this buffer names, and a driver
        // does not dereference a buffer that the card may write.
        unsafe { core::slice::from_raw_parts(self.as_raw().as_ptr(), self.0.len.get() as usize) }
    }
}

impl DerefMut for Buffer<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let len = self.0.len.get() as usize;
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { core::slice::from_raw_parts_mut(self.as_raw().as_ptr(), len) }
    }
}

impl Drop for Buffer<'_> {
    #[inline]
    fn drop(&mut self) {
        let mut next = Some(self.0);
        while let Some(descriptor) = next {
            next = descriptor.segment.take();
            descriptor.note_use(false);
            let pool = descriptor.pool;
            descriptor.link.set(pool.free.replace(Some(descriptor)));
            pool.available.set(pool.available.get() + 1);
        }
    }
}

impl fmt::Debug for Buffer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Buffer({} bytes, {})",
            self.total_len(),
            self.0.pool.name
        )
    }
}

/// A first-in, first-out queue of buffers that needs no storage of its own.
#[derive(Default)]
pub struct BufferQueue<'m> {
    /// The first and the last.
    ends: Option<(&'m Descriptor<'m>, &'m Descriptor<'m>)>,
    len: usize,
}

impl<'m> BufferQueue<'m> {
    pub const fn new() -> Self {
        Self { ends: None, len: 0 }
    }

    #[inline]
    pub fn push(&mut self, buffer: Buffer<'m>) {
        let new = buffer.into_descriptor();
        new.link.set(None);
        let first = self.ends.map_or(new, |(first, last)| {
            last.link.set(Some(new));
            first
        });
        self.ends = Some((first, new));
        self.len += 1;
    }

    /// Puts back a buffer that `pop` gave.
    #[inline]
    pub fn push_front(&mut self, buffer: Buffer<'m>) {
        let new = buffer.into_descriptor();
        new.link.set(self.ends.map(|(first, _)| first));
        self.ends = Some((new, self.ends.map_or(new, |(_, last)| last)));
        self.len += 1;
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Buffer<'m>> {
        self.pop_if(|_| true)
    }

    /// The first, if it is `wanted`.
    #[inline(always)]
    pub(crate) fn pop_if(
        &mut self,
        wanted: impl FnOnce(&mut Buffer<'m>) -> bool,
    ) -> Option<Buffer<'m>> {
        let (front, _) = self.ends.as_mut()?;
        let first = *front;
        if !wanted(&mut ManuallyDrop::new(Buffer(first))) {
            return None;
        }
        match first.link.get() {
            Some(next) => *front = next,
            None => self.ends = None,
        }
        self.len -= 1;
        Some(Buffer(first))
    }

    /// From the front.
    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = impl Deref<Target = Buffer<'m>>> {
        let mut next = self.ends.map(|(first, _)| first);
        core::iter::from_fn(move || {
            let descriptor = next?;
            next = descriptor.link.get();
            Some(ManuallyDrop::new(Buffer(descriptor)))
        })
    }

    /// Moves all of `other` to the back.
    #[inline]
    pub fn append(&mut self, other: &mut Self) {
        let Some((first, last)) = other.ends.take() else {
            return;
        };
        let head = self.ends.map_or(first, |(head, tail)| {
            tail.link.set(Some(first));
            head
        });
        self.ends = Some((head, last));
        self.len += core::mem::take(&mut other.len);
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ends.is_none()
    }
}

impl<'m> From<Buffer<'m>> for BufferQueue<'m> {
    #[inline]
    fn from(buffer: Buffer<'m>) -> Self {
        let mut queue = Self::new();
        queue.push(buffer);
        queue
    }
}

impl Drop for BufferQueue<'_> {
    #[inline]
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}
