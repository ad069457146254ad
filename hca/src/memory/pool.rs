//! Fixed pools, and the ids that go stale when their object does.

use core::fmt;
use core::hash::{Hash, Hasher};
use core::marker::PhantomData;
use core::mem::MaybeUninit;

use super::placed::Placed;
use super::slots::Slots;
use super::{Arena, OutOfMemory};

/// Every slot of the named pool is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the pool of {0} is full")]
pub struct PoolFull(pub &'static str);

/// One line of the census.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub name: &'static str,
    pub used: usize,
    pub capacity: usize,
}

/// An index and a generation, for an object of kind `K`. Kept by timers, events and deferred work;
/// once the object is gone it matches nothing, even after the slot is reused.
#[repr(C, packed(4))]
pub struct Id<K> {
    /// The generation above the index, so that an id moves in one piece.
    bits: u64,
    kind: PhantomData<fn() -> K>,
}

impl<K> Id<K> {
    #[inline(always)]
    pub const fn new(index: u32, generation: u32) -> Self {
        Self::from_bits((generation as u64) << 32 | index as u64)
    }

    #[inline(always)]
    pub const fn index(self) -> usize {
        self.bits as u32 as usize
    }

    #[inline(always)]
    pub const fn generation(self) -> u32 {
        (self.bits >> 32) as u32
    }

    /// As a context token, to hand to a lower layer.
    #[inline(always)]
    pub const fn to_bits(self) -> u64 {
        self.bits
    }

    #[inline(always)]
    pub const fn from_bits(bits: u64) -> Self {
        Self {
            bits,
            kind: PhantomData,
        }
    }
}

impl<K> Clone for Id<K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K> Copy for Id<K> {}

impl<K> PartialEq for Id<K> {
    fn eq(&self, other: &Self) -> bool {
        self.to_bits() == other.to_bits()
    }
}

impl<K> Eq for Id<K> {}

impl<K> Hash for Id<K> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.to_bits());
    }
}

impl<K> fmt::Debug for Id<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}.{}", self.index(), self.generation())
    }
}

/// The one owner of an object: closing consumes it. Neither `Copy`, `Clone` nor `Send`.
#[must_use = "the object stays open until its handle closes it"]
pub struct Handle<K>(Id<K>, PhantomData<*mut ()>);

impl<K> Handle<K> {
    /// For the layer that has just made the object.
    pub const fn new(id: Id<K>) -> Self {
        Self(id, PhantomData)
    }

    pub const fn id(&self) -> Id<K> {
        self.0
    }
}

impl<K> fmt::Debug for Handle<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A fixed number of `T`s, named by `Id<K>`. The slot that has been free longest is reused first.
pub struct Pool<'m, T, K = T> {
    slots: Placed<'m, Slots<'m>>,
    /// One for each slot, and initialised while that is taken.
    values: &'m mut [MaybeUninit<T>],
    kind: PhantomData<fn() -> K>,
}

impl<'m, T, K> Pool<'m, T, K> {
    #[inline(always)]
    pub fn new(
        arena: &mut Arena<'m>,
        name: &'static str,
        capacity: usize,
    ) -> Result<Self, OutOfMemory> {
        let values = arena.uninit(name, capacity)?;
        Ok(Self {
            slots: Slots::new(arena, name, capacity).ok_or_else(|| arena.refusal())?,
            values,
            kind: PhantomData,
        })
    }

    /// The id that the next `insert` gives. Ask first when the value must not be dropped.
    #[inline(always)]
    pub fn vacant(&self) -> Result<Id<K>, PoolFull> {
        let bits = self.slots.vacant().ok_or_else(|| self.slots.full())?;
        Ok(Id::from_bits(bits))
    }

    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Result<Id<K>, PoolFull> {
        let id = Id::from_bits(self.slots.take().ok_or_else(|| self.slots.full())?);
        // SAFETY: there is a value for each slot.
        unsafe { self.values.get_unchecked_mut(id.index()) }.write(value);
        Ok(id)
    }

    #[inline(never)]
    pub fn get(&self, id: Id<K>) -> Option<&T> {
        // SAFETY: the slot is taken.
        (self.slots.holds(id.to_bits())).then(|| unsafe { self.value(id.index()) })
    }

    pub fn get_mut(&mut self, id: Id<K>) -> Option<&mut T> {
        self.get_mut_inline(id)
    }

    /// For the data path.
    #[doc(hidden)]
    #[inline(always)]
    pub fn get_mut_inline(&mut self, id: Id<K>) -> Option<&mut T> {
        if !self.slots.holds(id.to_bits()) {
            return None;
        }
        // SAFETY: the slot is taken.
        Some(unsafe { self.value_mut(id.index()) })
    }

    /// Takes the object out; every copy of `id` is stale from now on.
    #[inline(always)]
    pub fn remove(&mut self, id: Id<K>) -> Option<T> {
        if !self.slots.free(id.to_bits()) {
            return None;
        }
        // SAFETY: the slot was taken, and its value is not looked at again now that it is free.
        Some(unsafe { self.values.get_unchecked(id.index()).assume_init_read() })
    }

    /// The id of the object in slot `index`, if there is one.
    #[inline(always)]
    pub fn id_at(&self, index: usize) -> Option<Id<K>> {
        self.slots.id_at(index).map(Id::from_bits)
    }

    /// The object in slot `index`, if there is one.
    #[inline(always)]
    pub fn at_mut(&mut self, index: usize) -> Option<(Id<K>, &mut T)> {
        let id = Id::from_bits(self.slots.id_at_inline(index)?);
        // SAFETY: the slot is taken.
        Some((id, unsafe { self.value_mut(index) }))
    }

    /// Removes every object.
    pub fn drain(&mut self, mut each: impl FnMut(T)) {
        for index in 0..self.capacity() {
            if let Some(value) = self.id_at(index).and_then(|id| self.remove(id)) {
                each(value);
            }
        }
    }

    /// A scan of every slot: for teardown and reports, not for the data path.
    pub fn iter(&self) -> impl Iterator<Item = (Id<K>, &T)> {
        (0..self.capacity()).filter_map(|index| {
            // SAFETY: the slot is taken, or else there is no id.
            Some((self.id_at(index)?, unsafe { self.value(index) }))
        })
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Id<K>, &mut T)> {
        let slots = &*self.slots;
        self.values
            .iter_mut()
            .enumerate()
            .filter_map(|(index, value)| {
                let id = Id::from_bits(slots.id_at(index)?);
                // SAFETY: the slot is taken.
                Some((id, unsafe { value.assume_init_mut() }))
            })
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.slots.used()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.values.len()
    }

    #[inline(always)]
    pub fn usage(&self) -> Usage {
        self.slots.usage()
    }

    /// # Safety
    /// The slot must be taken.
    #[inline(always)]
    unsafe fn value(&self, index: usize) -> &T {
        // SAFETY: passed on to the caller.
        unsafe { self.values.get_unchecked(index).assume_init_ref() }
    }

    /// # Safety
    /// The slot must be taken.
    #[inline(always)]
    unsafe fn value_mut(&mut self, index: usize) -> &mut T {
        // SAFETY: passed on to the caller.
        unsafe { self.values.get_unchecked_mut(index).assume_init_mut() }
    }
}
