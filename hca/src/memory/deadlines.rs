//! One timer for each slot of a pool, without scanning it: a binary heap that knows where each
//! slot's entry is.

use super::arena::{Arena, OutOfMemory};
use super::pool::Id;
use crate::time::Instant;

pub struct Deadlines<'m, K> {
    /// The heap is the first `len` of them.
    entries: &'m mut [(Instant, Id<K>)],
    len: usize,
    /// The earliest, which is all that most rounds look at.
    first: Instant,
    /// For each slot whose timer is running, where its entry is.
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
            entries: arena.slice(name, capacity, |_| (Instant::ZERO, Id::new(0, 0)))?,
            len: 0,
            first: Instant::NEVER,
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
        let Some(position) = self.position(id).filter(|&at| self.entries[at].1 == id) else {
            return;
        };
        self.positions[id.index()] = None;
        self.len -= 1;
        if position < self.len {
            self.settle(position, self.entries[self.len]);
        } else if self.len == 0 {
            self.first = Instant::NEVER;
        }
    }

    #[inline]
    pub fn earliest(&self) -> Option<Instant> {
        self.entries[..self.len].first().map(|&(due, _)| due)
    }

    /// The same, with [`Instant::NEVER`] for none.
    #[inline]
    pub fn first(&self) -> Instant {
        self.first
    }

    /// When the timer of `id`'s slot is due, if it is running.
    pub fn due(&self, id: Id<K>) -> Option<Instant> {
        Some(self.entries[self.position(id)?].0)
    }

    /// Stops and returns the timer that is most overdue.
    pub fn pop_due(&mut self, now: Instant) -> Option<Id<K>> {
        let &(_, id) = self.entries[..self.len]
            .first()
            .filter(|&&(due, _)| due <= now)?;
        self.cancel(id);
        Some(id)
    }

    fn position(&self, id: Id<K>) -> Option<usize> {
        Some((*self.positions.get(id.index())?)? as usize)
    }

    /// Fills the hole at `position` with `entry`, moving the hole up or down until it fits.
    fn settle(&mut self, mut position: usize, entry: (Instant, Id<K>)) {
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
        self.first = self.entries[0].0;
    }

    fn put(&mut self, position: usize, entry: (Instant, Id<K>)) {
        self.entries[position] = entry;
        self.positions[entry.1.index()] = Some(position as u32);
    }
}
