//! A place in a slice that is used round and round.

use core::cell::Cell;

/// Invariant: `at` is one of the elements of `all`.
pub struct Cursor<'m, T> {
    at: Cell<*const T>,
    all: &'m [T],
    /// Just past the last of them.
    end: *const T,
}

impl<'m, T> Cursor<'m, T> {
    /// At the first of `all`.
    pub fn new(all: &'m [T]) -> Self {
        assert!(size_of_val(all) != 0);
        Self {
            at: Cell::new(all.as_ptr()),
            all,
            end: all.as_ptr_range().end,
        }
    }

    #[inline]
    pub fn get(&self) -> &'m T {
        // SAFETY: it is an element of a slice that is borrowed for `'m`.
        unsafe { &*self.at.get() }
    }

    /// Moves on by one. True if that starts a new lap.
    #[inline]
    pub fn advance(&self) -> bool {
        let next = self.at.get().wrapping_add(1);
        let is_new_lap = next == self.end;
        self.at
            .set(if is_new_lap { self.all.as_ptr() } else { next });
        is_new_lap
    }

    /// How many steps it would take to get to where `other` is, in the same slice.
    pub fn steps_to(&self, other: &Self) -> usize {
        let (from, to) = (self.index(), other.index());
        to + if to < from { self.all.len() } else { 0 } - from
    }

    /// One lap, from here on.
    #[inline]
    pub fn lap(&self) -> impl Iterator<Item = &'m T> {
        let (behind, ahead) = self.all.split_at(self.index());
        ahead.iter().chain(behind)
    }

    #[inline]
    fn index(&self) -> usize {
        (self.at.get().addr() - self.all.as_ptr().addr()) / size_of::<T>()
    }
}
