//! Fixed pools, and the ids that go stale when their object does.

use core::fmt;
use core::hash::{Hash, Hasher};
use core::marker::PhantomData;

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

struct Slot<T> {
    generation: u32,
    next_free: u32,
    value: Option<T>,
}

/// A fixed number of `T`s, named by `Id<K>`. The slot that has been free longest is reused first.
pub struct Pool<'m, T, K = T> {
    name: &'static str,
    slots: &'m mut [Slot<T>],
    first_free: u32,
    last_free: u32,
    used: usize,
    kind: PhantomData<fn() -> K>,
}

impl<'m, T, K> Pool<'m, T, K> {
    pub fn new(
        arena: &mut Arena<'m>,
        name: &'static str,
        capacity: usize,
    ) -> Result<Self, OutOfMemory> {
        let slots = arena.slice(name, capacity, |index| Slot {
            generation: 1,
            next_free: index as u32 + 1,
            value: None,
        })?;
        let last_free = capacity.saturating_sub(1) as u32;
        Ok(Self {
            name,
            slots,
            first_free: 0,
            last_free,
            used: 0,
            kind: PhantomData,
        })
    }

    /// The id that the next `insert` gives. Ask first when the value must not be dropped.
    pub fn vacant(&self) -> Result<Id<K>, PoolFull> {
        if self.used == self.slots.len() {
            return Err(PoolFull(self.name));
        }
        Ok(Id::new(
            self.first_free,
            self.slots[self.first_free as usize].generation,
        ))
    }

    pub fn insert(&mut self, value: T) -> Result<Id<K>, PoolFull> {
        let id = self.vacant()?;
        let slot = &mut self.slots[id.index()];
        slot.value = Some(value);
        self.first_free = slot.next_free;
        self.used += 1;
        Ok(id)
    }

    pub fn get(&self, id: Id<K>) -> Option<&T> {
        let slot = self.slots.get(id.index())?;
        slot.value
            .as_ref()
            .filter(|_| slot.generation == id.generation())
    }

    pub fn get_mut(&mut self, id: Id<K>) -> Option<&mut T> {
        let slot = self.slots.get_mut(id.index())?;
        slot.value
            .as_mut()
            .filter(|_| slot.generation == id.generation())
    }

    /// Takes the object out; every copy of `id` is stale from now on.
    pub fn remove(&mut self, id: Id<K>) -> Option<T> {
        let slot = self
            .slots
            .get_mut(id.index())
            .filter(|s| s.generation == id.generation())?;
        let value = slot.value.take()?;
        slot.generation = slot.generation.wrapping_add(1);
        if self.used == self.slots.len() {
            self.first_free = id.index() as u32;
        } else {
            self.slots[self.last_free as usize].next_free = id.index() as u32;
        }
        self.last_free = id.index() as u32;
        self.used -= 1;
        Some(value)
    }

    /// The id of the object in slot `index`, if there is one.
    pub fn id_at(&self, index: usize) -> Option<Id<K>> {
        let slot = self.slots.get(index).filter(|slot| slot.value.is_some())?;
        Some(Id::new(index as u32, slot.generation))
    }

    /// The object in slot `index`, if there is one.
    #[inline]
    pub fn at_mut(&mut self, index: usize) -> Option<(Id<K>, &mut T)> {
        let slot = self.slots.get_mut(index)?;
        Some((Id::new(index as u32, slot.generation), slot.value.as_mut()?))
    }

    /// Removes every object.
    pub fn drain(&mut self, mut each: impl FnMut(T)) {
        for index in 0..self.slots.len() {
            if let Some(value) = self.id_at(index).and_then(|id| self.remove(id)) {
                each(value);
            }
        }
    }

    /// A scan of every slot: for teardown and reports, not for the data path.
    pub fn iter(&self) -> impl Iterator<Item = (Id<K>, &T)> {
        self.slots.iter().zip(0..).filter_map(|(slot, index)| {
            Some((Id::new(index, slot.generation), slot.value.as_ref()?))
        })
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Id<K>, &mut T)> {
        self.slots.iter_mut().zip(0..).filter_map(|(slot, index)| {
            Some((Id::new(index, slot.generation), slot.value.as_mut()?))
        })
    }

    pub fn len(&self) -> usize {
        self.used
    }

    pub fn is_empty(&self) -> bool {
        self.used == 0
    }

    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    pub fn usage(&self) -> Usage {
        Usage {
            name: self.name,
            used: self.used,
            capacity: self.slots.len(),
        }
    }
}
