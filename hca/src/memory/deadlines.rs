//! One timer for each slot of a pool, without scanning it: a binary heap that knows where each
//! slot's entry is.

use super::{Arena, Id, OutOfMemory};
use crate::Instant;

pub struct Deadlines<'m, K> {
    heap: &'m mut [(Instant, Id<K>)],
    len: usize,
    positions: &'m mut [Option<u32>],
}

impl<'m, K> Deadlines<'m, K> {
    /// `capacity` is that of the pool whose ids it will hold.
    pub fn new(
        arena: &mut Arena<'m>,
        name: &'static str,
        capacity: usize,
    ) -> Result<Self, OutOfMemory> {
        Ok(Self {
            heap: arena.slice(name, capacity, |_| (Instant::ZERO, Id::new(0, 0)))?,
            len: 0,
            positions: arena.slice(name, capacity, |_| None)?,
        })
    }

    /// Starts the timer of `id`'s slot, or moves it.
    pub fn set(&mut self, id: Id<K>, due: Instant) {
        let Some(&position) = self.positions.get(id.index()) else {
            return;
        };
        let position = position.map_or(self.len, |position| position as usize);
        self.len = self.len.max(position + 1);
        self.settle(position, (due, id));
    }

    /// Stops `id`'s timer. A stale id leaves its successor's alone.
    pub fn cancel(&mut self, id: Id<K>) {
        let Some(&Some(position)) = self.positions.get(id.index()) else {
            return;
        };
        let position = position as usize;
        if self.heap[position].1 != id {
            return;
        }
        self.positions[id.index()] = None;
        self.len -= 1;
        if position < self.len {
            self.settle(position, self.heap[self.len]);
        }
    }

    #[inline(always)]
    pub fn earliest(&self) -> Option<Instant> {
        (self.len > 0).then(|| self.heap[0].0)
    }

    /// When the timer of `id`'s slot is due, if it is running.
    pub fn due(&self, id: Id<K>) -> Option<Instant> {
        Some(self.heap[(*self.positions.get(id.index())?)? as usize].0)
    }

    /// Stops and returns the timer that is most overdue.
    pub fn pop_due(&mut self, now: Instant) -> Option<Id<K>> {
        let &(_, id) = self.heap[..self.len]
            .first()
            .filter(|&&(due, _)| due <= now)?;
        self.cancel(id);
        Some(id)
    }

    /// Fills the hole at `position` with `entry`, moving the hole up or down until it fits.
    fn settle(&mut self, mut position: usize, entry: (Instant, Id<K>)) {
        while position > 0 && self.heap[(position - 1) / 2].0 > entry.0 {
            self.put(position, self.heap[(position - 1) / 2]);
            position = (position - 1) / 2;
        }
        while let Some(child) = (2 * position + 1..self.len.min(2 * position + 3))
            .min_by_key(|&child| self.heap[child].0)
            .filter(|&child| self.heap[child].0 < entry.0)
        {
            self.put(position, self.heap[child]);
            position = child;
        }
        self.put(position, entry);
    }

    fn put(&mut self, position: usize, entry: (Instant, Id<K>)) {
        self.heap[position] = entry;
        self.positions[entry.1.index()] = Some(position as u32);
    }
}
