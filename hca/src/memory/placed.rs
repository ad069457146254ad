//! The one owner of a value in an arena.

use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::Arena;

/// Like `&'m mut T`, but covariant in `T` as a `Box` is, so that a public type that holds a
/// `Placed<'m, Inner<'m>>` stays covariant in `'m`. That is sound because nothing else ever sees the
/// value, not even to drop it.
pub(super) struct Placed<'m, T>(NonNull<T>, PhantomData<&'m mut ()>);

// SAFETY: it is the only way to the value.
unsafe impl<T: Send> Send for Placed<'_, T> {}
// SAFETY: sharing it gives only `&T`.
unsafe impl<T: Sync> Sync for Placed<'_, T> {}

impl<'m, T: 'm> Placed<'m, T> {
    /// After `None` the arena has the error.
    #[inline(always)]
    pub fn new(arena: &mut Arena<'m>, what: &'static str, value: T) -> Option<Self> {
        Some(Self(arena.place(what, value).ok()?.into(), PhantomData))
    }
}

impl<T> Deref for Placed<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the arena gave the value to `self` alone, for as long as `self` can live.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Placed<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the arena gave the value to `self` alone, and `self` is borrowed exclusively.
        unsafe { self.0.as_mut() }
    }
}
