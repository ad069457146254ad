//! A place in a slice that is used round and round.

use core::cell::Cell;
use core::marker::PhantomData;
use core::ops::Range;

/// Invariant: `at` is one of the elements in `all`.
pub struct Cursor<'m, T> {
    at: Cell<*const T>,
    all: Range<*const T>,
    memory: PhantomData<&'m [T]>,
}

impl<'m, T> Cursor<'m, T> {
    /// At the first of `all`.
    pub fn new(all: &'m [T]) -> Self {
        assert!(size_of_val(all) != 0);
        Self {
            at: Cell::new(all.as_ptr()),
            all: all.as_ptr_range(),
            memory: PhantomData,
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
        let is_new_lap = next == self.all.end;
        self.at.set(if is_new_lap { self.all.start } else { next });
        is_new_lap
    }

    /// How many steps it would take to get to where `other` is, in the same slice.
    pub fn steps_to(&self, other: &Self) -> usize {
        let (from, to) = (self.at.get().addr(), other.at.get().addr());
        let lap = if to < from {
            self.all.end.addr() - self.all.start.addr()
        } else {
            0
        };
        (to + lap - from) / size_of::<T>()
    }

    /// One lap, from here on.
    pub fn lap(&self) -> impl Iterator<Item = &'m T> {
        let walker = Self {
            at: self.at.clone(),
            all: self.all.clone(),
            memory: PhantomData,
        };
        let (first, mut is_over) = (self.at.get(), false);
        core::iter::from_fn(move || {
            let element = (!is_over).then(|| walker.get());
            walker.advance();
            is_over |= walker.at.get() == first;
            element
        })
    }
}
