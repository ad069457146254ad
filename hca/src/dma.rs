//! Access to memory that the card shares. The drivers' pointer arithmetic on rings, mailboxes and
//! tables is all here, behind checked offsets.

use core::cell::UnsafeCell;
use core::hint::assert_unchecked;
use core::marker::PhantomData;
use core::ptr::NonNull;
use core::sync::atomic::{Ordering, fence};

use zerocopy::FromBytes;

use crate::memory::Cursor;
use crate::{Bar, OutOfMemory, Platform};

pub const PAGE: usize = 4096;
pub const LOG_PAGE: u32 = 12;

/// Earlier writes to DMA memory reach the card before later ones.
#[inline]
pub fn write_barrier() {
    fence(Ordering::Release);
}

/// A piece of DMA memory, aligned to 8 bytes or more. Copies name the same bytes.
///
/// The `put` methods store words big-endian, each in one piece and in program order.
#[derive(Clone, Copy)]
pub struct Region<'m> {
    cpu: NonNull<u8>,
    bus: u64,
    len: usize,
    memory: PhantomData<&'m ()>,
}

impl<'m> Region<'m> {
    /// Whole pages that hold `len` bytes.
    pub fn allocate(
        platform: &'m dyn Platform,
        what: &'static str,
        len: usize,
    ) -> Result<Self, OutOfMemory> {
        let error = OutOfMemory { what, bytes: len };
        let len = len.max(1).checked_next_multiple_of(PAGE).ok_or(error)?;
        let block = platform.allocate_dma(len, PAGE).ok_or(error)?;
        Ok(Self {
            cpu: block.cpu,
            bus: block.bus,
            len,
            memory: PhantomData,
        })
    }

    pub fn bus(self) -> u64 {
        self.bus
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self {
            cpu: self.at(offset, len, 8),
            bus: self.bus + offset as u64,
            len,
            ..self
        }
    }

    /// For memory that the card is not using.
    pub fn fill(self, byte: u8) {
        // SAFETY: the region is valid for `len` bytes, and no reference to it outlives a call.
        unsafe { self.cpu.write_bytes(byte, self.len) }
    }

    /// Copies `bytes` in, in no particular order.
    #[inline]
    pub fn write(self, offset: usize, bytes: &[u8]) {
        let target = self.at(offset, bytes.len(), 1);
        // SAFETY: `at` checked the bounds. `copy_from` allows an overlap.
        unsafe { target.copy_from(NonNull::from(bytes).cast(), bytes.len()) }
    }

    /// The same for a send's inline bytes, most of which are too few to be worth a call.
    #[inline(always)]
    pub fn write_inline(self, offset: usize, bytes: &[u8]) {
        let target = self.at(offset, bytes.len(), 1);
        // SAFETY: `at` checked the bounds, and nobody has a slice of a ring.
        unsafe { copy_short(NonNull::from(bytes).cast(), target, bytes.len()) }
    }

    /// Copies out the bytes of a short region that the card has finished writing, as far as they fit.
    #[inline(always)]
    pub fn read_short(self, into: &mut [u8]) {
        let len = self.len.min(into.len());
        // SAFETY: both have `len` bytes, and nobody has a slice of a ring.
        unsafe { copy_short(self.cpu, NonNull::from(into).cast(), len) }
    }

    /// For memory that the card has finished writing.
    #[inline]
    pub fn read<T: FromBytes>(self) -> T {
        fence(Ordering::Acquire);
        // SAFETY: `at` checks the bounds, DMA memory is initialised, and any bytes are a `T`.
        unsafe { self.at(0, size_of::<T>(), 1).cast().read_unaligned() }
    }

    #[inline]
    pub fn put32(self, offset: usize, value: u32) {
        // SAFETY: `at` checks bounds and alignment.
        unsafe { self.at(offset, 4, 4).cast().write_volatile(value.to_be()) }
    }

    #[inline]
    pub fn put64(self, offset: usize, value: u64) {
        // SAFETY: as for `put32`.
        unsafe { self.at(offset, 8, 8).cast().write_volatile(value.to_be()) }
    }

    #[inline]
    pub fn get8(self, offset: usize) -> u8 {
        // SAFETY: as for `put32`.
        unsafe { self.at(offset, 1, 1).read_volatile() }
    }

    #[inline]
    pub fn get32(self, offset: usize) -> u32 {
        // SAFETY: as for `put32`.
        u32::from_be(unsafe { self.at(offset, 4, 4).cast().read_volatile() })
    }

    /// Writes its 64-byte lines to a write-combining range. For memory that the card only reads.
    #[inline]
    pub fn write_combined(self, platform: &dyn Platform, bar: Bar, offset: usize) {
        let (start, count) = (self.cpu, self.len / size_of::<[u64; 8]>());
        // SAFETY: the lines are within the region, and nothing writes it during the call.
        let lines = unsafe { core::slice::from_raw_parts(start.cast().as_ptr(), count) };
        platform.write_combined(bar, offset, lines);
    }

    #[inline]
    fn at(self, offset: usize, len: usize, align: usize) -> NonNull<u8> {
        let fits = offset.checked_add(len).is_some_and(|end| end <= self.len);
        assert!(fits && offset.is_multiple_of(align));
        // SAFETY: the assertion keeps the offset within the region.
        unsafe { self.cpu.add(offset) }
    }
}

/// Copies up to 64 bytes as two pieces of a fixed size, which may overlap, and more by a call.
///
/// # Safety
/// As for [`NonNull::copy_from_nonoverlapping`].
#[inline(always)]
unsafe fn copy_short(from: NonNull<u8>, to: NonNull<u8>, len: usize) {
    // SAFETY: each `piece` is at most `len`, so both copies stay within what the caller vouches for.
    let ends = |piece: usize| unsafe {
        to.copy_from_nonoverlapping(from, piece);
        (to.add(len - piece)).copy_from_nonoverlapping(from.add(len - piece), piece);
    };
    if len > 32 {
        if len > 64 {
            // SAFETY: the caller vouches for it.
            unsafe { to.copy_from_nonoverlapping(from, len) }
        } else {
            ends(32)
        }
    } else if len >= 16 {
        ends(16);
    } else if len >= 8 {
        ends(8);
    } else if len >= 4 {
        ends(4);
    } else if len >= 2 {
        ends(2);
    } else if len == 1 {
        ends(1);
    }
}

/// The two words of a doorbell record, whose bounds are checked once.
#[derive(Clone, Copy)]
pub struct Record<'m>(Region<'m>);

impl<'m> Record<'m> {
    const BYTES: usize = 8;

    pub fn new(memory: Region<'m>) -> Self {
        Self(memory.part(0, Self::BYTES))
    }

    #[inline]
    pub fn region(&self) -> Region<'m> {
        Region {
            len: Self::BYTES,
            ..self.0
        }
    }
}

/// The dimensions of a ring, both powers of two.
#[derive(Clone, Copy)]
pub struct RingSize {
    pub entries: u32,
    pub stride: u32,
}

impl RingSize {
    /// More than any card takes, so that a depth which is refused later cannot overflow here.
    const DEPTH_MAX: u32 = 1 << 24;

    /// The smallest that holds `depth` entries and `spare` more.
    pub fn new(depth: u32, spare: u32, entry_bytes: usize) -> Self {
        Self {
            entries: (depth.min(Self::DEPTH_MAX) + spare).next_power_of_two(),
            stride: entry_bytes.next_power_of_two() as u32,
        }
    }

    pub fn bytes(self) -> usize {
        (self.entries as usize).saturating_mul(self.stride as usize)
    }
}

/// Entries of at least `MIN` bytes, which are named by a running index that wraps. The bounds are
/// checked once, so that an access within an entry's first `MIN` bytes needs no check.
#[derive(Clone, Copy)]
pub struct Ring<'m, const MIN: usize> {
    memory: Region<'m>,
    entries: u32,
    /// One less than that.
    mask: u32,
    stride: usize,
}

impl<'m, const MIN: usize> Ring<'m, MIN> {
    pub fn new(memory: Region<'m>, size: RingSize) -> Self {
        let (entries, stride) = (size.entries, size.stride as usize);
        assert!(entries.is_power_of_two() && stride >= MIN && stride.is_multiple_of(8));
        Self {
            memory: memory.part(0, size.bytes()),
            entries,
            mask: entries - 1,
            stride,
        }
    }

    #[inline]
    pub fn entries(&self) -> u32 {
        self.entries
    }

    /// All the entries.
    #[inline]
    pub fn memory(&self) -> Region<'m> {
        self.memory
    }

    /// Where in the ring's memory an entry starts.
    #[inline]
    pub fn offset(&self, index: u32) -> usize {
        (index & self.mask) as usize * self.stride
    }

    #[inline]
    pub fn is_odd_lap(&self, index: u32) -> bool {
        index & self.entries != 0
    }

    #[inline]
    pub fn entry(&self, index: u32) -> Region<'m> {
        let offset = self.offset(index);
        // SAFETY: `new` checked the stride, and that the memory holds every entry up to the mask.
        let cpu = unsafe {
            assert_unchecked(self.stride >= MIN);
            self.memory.cpu.add(offset)
        };
        Region {
            cpu,
            bus: self.memory.bus + offset as u64,
            len: self.stride,
            memory: PhantomData,
        }
    }

    /// At the first entry, of a ring whose stride is `MIN`.
    pub fn cursor(&self) -> Cursor<'m, Entry<MIN>> {
        assert!(self.stride == MIN && size_of::<Entry<MIN>>() == MIN);
        let (first, count) = (self.memory.cpu.cast().as_ptr(), self.entries as usize);
        // SAFETY: the memory holds that many, is aligned for them, and may change behind an `Entry`.
        Cursor::new(unsafe { core::slice::from_raw_parts(first, count) })
    }
}

/// An entry of a ring that the card writes.
#[repr(C, align(8))]
pub struct Entry<const BYTES: usize>(UnsafeCell<[u8; BYTES]>);

impl<const BYTES: usize> Entry<BYTES> {
    /// Its bytes, but not their bus address.
    #[inline]
    pub fn region(&self) -> Region<'_> {
        Region {
            cpu: NonNull::from(&self.0).cast(),
            bus: 0,
            len: BYTES,
            memory: PhantomData,
        }
    }
}
