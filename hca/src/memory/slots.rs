//! Which of a pool's slots are taken. It knows nothing of their values, so that one copy of its
//! code serves every pool.

use super::placed::Placed;
use super::{Arena, PoolFull, Usage};

/// No slot has this index.
const END: u32 = u32::MAX;
const GENERATION: u64 = 1 << u32::BITS;

pub(super) struct Slots<'m> {
    /// A taken slot has its id. A free one has its next generation above the index of the next free
    /// slot, which is never its own. So one comparison checks an id.
    words: &'m mut [u64],
    name: &'static str,
    first_free: u32,
    last_free: u32,
    used: usize,
}

impl<'m> Slots<'m> {
    /// After `None` the arena has the error.
    #[inline(never)]
    pub fn new(
        arena: &mut Arena<'m>,
        name: &'static str,
        capacity: usize,
    ) -> Option<Placed<'m, Self>> {
        // No arena has room for that many, so it is refused like any other excess.
        let capacity = u32::try_from(capacity).map_or(usize::MAX, |_| capacity);
        let words = arena.slice(name, capacity, |index| GENERATION | (index as u64 + 1));
        let slots = Self {
            words: words.ok()?,
            name,
            first_free: 0,
            last_free: capacity.saturating_sub(1) as u32,
            used: 0,
        };
        Placed::new(arena, name, slots)
    }

    #[inline(always)]
    pub fn holds(&self, id: u64) -> bool {
        matches!(self.words.get(id as u32 as usize), Some(&word) if word == id)
    }

    #[inline(never)]
    pub fn id_at(&self, index: usize) -> Option<u64> {
        self.id_at_inline(index)
    }

    #[inline(always)]
    pub fn id_at_inline(&self, index: usize) -> Option<u64> {
        let word = *self.words.get(index)?;
        (word as u32 as usize == index).then_some(word)
    }

    /// The id that [`Self::take`] gives next.
    #[inline(never)]
    pub fn vacant(&self) -> Option<u64> {
        let word = *self.words.get(self.first_free as usize)?;
        Some(with_index(word, self.first_free))
    }

    #[inline(never)]
    pub fn take(&mut self) -> Option<u64> {
        let word = self.words.get_mut(self.first_free as usize)?;
        (*word, self.first_free) = (with_index(*word, self.first_free), *word as u32);
        self.used += 1;
        Some(*word)
    }

    /// False if `id` is stale.
    #[inline(never)]
    pub fn free(&mut self, id: u64) -> bool {
        if !self.holds(id) {
            return false;
        }
        let (index, was_full) = (id as u32, self.used == self.words.len());
        self.words[index as usize] = with_index(id.wrapping_add(GENERATION), END);
        match self.words.get_mut(self.last_free as usize) {
            Some(last) if !was_full => *last = with_index(*last, index),
            _ => self.first_free = index,
        }
        self.last_free = index;
        self.used -= 1;
        true
    }

    #[inline(always)]
    pub fn used(&self) -> usize {
        self.used
    }

    #[inline(always)]
    pub fn full(&self) -> PoolFull {
        PoolFull(self.name)
    }

    #[inline(never)]
    pub fn usage(&self) -> Usage {
        Usage {
            name: self.name,
            used: self.used,
            capacity: self.words.len(),
        }
    }
}

#[inline(always)]
fn with_index(word: u64, index: u32) -> u64 {
    word & !u64::from(u32::MAX) | u64::from(index)
}
