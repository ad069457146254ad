//! Objects that stay in one place, so that a handle can point straight at one.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::ops::Deref;

use super::arena::{Arena, OutOfMemory};

/// Holds a `T` for good, but not always the same one. A `T` that is finished with stays until the
/// next takes its place, and is never dropped. It has to tell those who still point at it.
pub struct Seat<T>(UnsafeCell<MaybeUninit<T>>);

impl<T> Deref for Seat<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: only `fill` gives a seat out, and it is not called again while this borrow lasts.
        unsafe { (*self.0.get()).assume_init_ref() }
    }
}

/// One for each slot of a pool.
pub struct Seats<'m, T>(&'m [Seat<T>]);

impl<'m, T> Seats<'m, T> {
    pub fn new(
        arena: &mut Arena<'m>,
        name: &'static str,
        count: usize,
    ) -> Result<Self, OutOfMemory> {
        let empty = |_| Seat(UnsafeCell::new(MaybeUninit::uninit()));
        Ok(Self(arena.slice(name, count, empty)?))
    }

    /// # Safety
    /// No reference to the `T` that the seat held may be used afterwards. One to the seat may.
    pub unsafe fn fill(&self, index: usize, value: T) -> &'m Seat<T> {
        let seat = &self.0[index];
        // SAFETY: the caller vouches that nothing borrows the old value.
        unsafe { seat.0.get().write(MaybeUninit::new(value)) };
        seat
    }
}
