//! One timer for each slot of a pool, without scanning it: a binary heap that knows where each
//! slot's entry is.

use core::marker::PhantomData;

use super::placed::Placed;
use super::{Arena, Id, OutOfMemory};
use crate::Instant;

pub struct Deadlines<'m, K>(Placed<'m, Heap<'m>>, PhantomData<fn() -> K>);

impl<'m, K> Deadlines<'m, K> {
    /// `capacity` is that of the pool whose ids it will hold.
    #[inline(always)]
    pub fn new(
        arena: &mut Arena<'m>,
        name: &'static str,
        capacity: usize,
    ) -> Result<Self, OutOfMemory> {
        let heap = Heap::new(arena, name, capacity).ok_or_else(|| arena.refusal())?;
        Ok(Self(heap, PhantomData))
    }

    /// Starts the timer of `id`'s slot, or moves it.
    #[inline(always)]
    pub fn set(&mut self, id: Id<K>, due: Instant) {
        self.0.set(Id::from_bits(id.to_bits()), due);
    }

    /// Stops `id`'s timer. A stale id leaves its successor's alone.
    #[inline(always)]
    pub fn cancel(&mut self, id: Id<K>) {
        self.0.cancel(Id::from_bits(id.to_bits()));
    }

    #[inline(always)]
    pub fn earliest(&self) -> Option<Instant> {
        (self.0.len > 0).then_some(self.0.first)
    }

    /// The same, with [`Instant::NEVER`] for none.
    #[doc(hidden)]
    #[inline(always)]
    pub fn first(&self) -> Instant {
        self.0.first
    }

    /// When the timer of `id`'s slot is due, if it is running.
    #[inline(always)]
    pub fn due(&self, id: Id<K>) -> Option<Instant> {
        self.0.due(id.index())
    }

    /// Stops and returns the timer that is most overdue.
    #[inline(always)]
    pub fn pop_due(&mut self, now: Instant) -> Option<Id<K>> {
        Some(Id::from_bits(self.0.pop_due(now)?.to_bits()))
    }
}

/// It knows nothing of the ids' kind, so that one copy of its code serves every pool.
struct Heap<'m> {
    first: Instant,
    entries: &'m mut [(Instant, Id<()>)],
    len: usize,
    positions: &'m mut [Option<u32>],
}

impl<'m> Heap<'m> {
    /// After `None` the arena has the error.
    fn new(arena: &mut Arena<'m>, name: &'static str, capacity: usize) -> Option<Placed<'m, Self>> {
        let entries = arena.slice(name, capacity, |_| (Instant::ZERO, Id::new(0, 0)));
        let heap = Self {
            first: Instant::NEVER,
            entries: entries.ok()?,
            len: 0,
            positions: arena.slice(name, capacity, |_| None).ok()?,
        };
        Placed::new(arena, name, heap)
    }

    fn set(&mut self, id: Id<()>, due: Instant) {
        let Some(&position) = self.positions.get(id.index()) else {
            return;
        };
        let position = position.map_or(self.len, |position| position as usize);
        self.len = self.len.max(position + 1);
        self.settle(position, (due, id));
    }

    fn cancel(&mut self, id: Id<()>) {
        let Some(&Some(position)) = self.positions.get(id.index()) else {
            return;
        };
        let position = position as usize;
        if self.entries[position].1 != id {
            return;
        }
        self.positions[id.index()] = None;
        self.len -= 1;
        if position < self.len {
            self.settle(position, self.entries[self.len]);
        } else if self.len == 0 {
            self.first = Instant::NEVER;
        }
    }

    fn due(&self, index: usize) -> Option<Instant> {
        Some(self.entries.get((*self.positions.get(index)?)? as usize)?.0)
    }

    fn pop_due(&mut self, now: Instant) -> Option<Id<()>> {
        let is_due = self.len > 0 && self.first <= now;
        let &(_, id) = self.entries.first().filter(|_| is_due)?;
        self.cancel(id);
        Some(id)
    }

    /// Fills the hole at `position` with `entry`, moving the hole up or down until it fits.
    fn settle(&mut self, mut position: usize, entry: (Instant, Id<()>)) {
        while position > 0 && self.entries[(position - 1) / 2].0 > entry.0 {
            self.put(position, self.entries[(position - 1) / 2]);
            position = (position - 1) / 2;
        }
        loop {
            let left = 2 * position + 1;
            let (child, earlier) = match self.entries.get(left..self.len) {
                Some(&[first, second, ..]) if second.0 < first.0 => (left + 1, second),
                Some(&[first, ..]) => (left, first),
                _ => break,
            };
            if earlier.0 >= entry.0 {
                break;
            }
            self.put(position, earlier);
            position = child;
        }
        self.put(position, entry);
    }

    fn put(&mut self, position: usize, entry: (Instant, Id<()>)) {
        self.entries[position] = entry;
        self.positions[entry.1.index()] = Some(position as u32);
        if position == 0 {
            self.first = entry.0;
        }
    }
}
