//! The one pool of pages that every ring comes from.
//!
//! The pool is contiguous on the bus, and a ring is any run of its pages. A family can therefore
//! tell the card of all the pages once, and creating a queue changes no translation.

use core::cell::Cell;

use crate::dma::{PAGE, Region};
use crate::family::{RingMemory, WQE_BYTES_MIN};
use crate::{Arena, Buffer, OutOfMemory, Platform, PoolFull, Usage};

const NAME: &str = "queue pages";
const SLOTS_PER_PAGE: usize = PAGE / WQE_BYTES_MIN;

/// What the driver remembers of a send or a shared receive, out of the card's reach. It belongs to
/// the ring's pages, so its buffer stays taken for as long as they do.
#[derive(Default)]
pub struct Slot<'m> {
    /// A send's id. In a shared receive queue, the next free WQE.
    pub id: Cell<u64>,
    pub buffer: Cell<Option<Buffer<'m>>>,
    /// Whether it holds a send, and what that send's completion calls it.
    pub state: Cell<u32>,
}

/// The pages of one ring.
pub struct Run<'m> {
    pub memory: RingMemory<'m>,
    pub slots: &'m [Slot<'m>],
}

pub struct Pages<'m> {
    platform: &'m dyn Platform,
    memory: Region<'m>,
    slots: &'m [Slot<'m>],
    /// A bit for each page.
    taken: &'m mut [u64],
    /// No page below this is free.
    lowest_free: usize,
    used: usize,
}

impl<'m> Pages<'m> {
    pub fn new(
        arena: &mut Arena<'m>,
        platform: &'m dyn Platform,
        bytes: usize,
    ) -> Result<Self, OutOfMemory> {
        let memory = Region::allocate(platform, NAME, bytes)?;
        let count = memory.len() / PAGE;
        let pages = Self {
            platform,
            memory,
            slots: arena.slice(NAME, count * SLOTS_PER_PAGE, |_| Slot::default())?,
            taken: arena.slice(NAME, count.div_ceil(64), |_| 0)?,
            lowest_free: 0,
            used: 0,
        };
        (0..count).for_each(|page| pages.note_use(page));
        Ok(pages)
    }

    fn count(&self) -> usize {
        self.memory.len() / PAGE
    }

    /// All the pages.
    pub fn memory(&self) -> Region<'m> {
        self.memory
    }

    /// The lowest run that holds `bytes`.
    pub fn take(&mut self, bytes: usize) -> Result<Run<'m>, PoolFull> {
        let count = bytes.div_ceil(PAGE);
        self.lowest_free = self.next(self.lowest_free, self.count(), false);
        let mut first = self.lowest_free;
        loop {
            if count > self.count() - first {
                return Err(PoolFull(NAME));
            }
            let blocked = self.next(first, first + count, true);
            if blocked == first + count {
                break;
            }
            first = self.next(blocked, self.count(), false);
        }
        self.flip(first, count);
        self.used += count;
        Ok(self.run(first, count))
    }

    /// For a ring that the card has let go of. Buffers still in its slots go to their pools.
    pub fn give_back(&mut self, run: Run<'m>) {
        run.slots.iter().for_each(|slot| slot.buffer.set(None));
        let (first, count) = (run.memory.first_page, run.memory.region.len() / PAGE);
        self.flip(first, count);
        self.used -= count;
        self.lowest_free = self.lowest_free.min(first);
    }

    /// After a reset: frees every page, and the buffers in their slots.
    pub fn clear(&mut self) {
        for page in 0..self.count() {
            if self.is_taken(page) {
                self.give_back(self.run(page, 1));
            }
        }
    }

    pub fn usage(&self) -> Usage {
        Usage {
            name: NAME,
            used: self.used,
            capacity: self.count(),
        }
    }

    /// The first page in `page..end` that is taken, or that is free; `end` if there is none.
    fn next(&self, mut page: usize, end: usize, taken: bool) -> usize {
        while page < end {
            let word = self.taken[page / 64];
            let matching = (if taken { word } else { !word }) >> (page % 64);
            if matching != 0 {
                return end.min(page + matching.trailing_zeros() as usize);
            }
            page = (page + 1).next_multiple_of(64);
        }
        end
    }

    fn run(&self, first: usize, count: usize) -> Run<'m> {
        Run {
            memory: RingMemory {
                region: self.memory.part(first * PAGE, count * PAGE),
                first_page: first,
            },
            slots: &self.slots[first * SLOTS_PER_PAGE..][..count * SLOTS_PER_PAGE],
        }
    }

    fn is_taken(&self, page: usize) -> bool {
        self.taken[page / 64] >> (page % 64) & 1 != 0
    }

    fn note_use(&self, page: usize) {
        if cfg!(debug_assertions) {
            self.platform.note_dma_use(
                self.memory.bus() + (page * PAGE) as u64,
                PAGE,
                self.is_taken(page),
            );
        }
    }

    fn flip(&mut self, first: usize, count: usize) {
        for page in first..first + count {
            self.taken[page / 64] ^= 1 << (page % 64);
            self.note_use(page);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;
    use crate::Random;
    use crate::testing::{NoCard, STEPS};

    #[test]
    fn runs_of_pages_never_overlap_and_are_refused_only_if_no_gap_fits() {
        const COUNT: usize = if cfg!(miri) { 10 } else { 150 };
        let (platform, mut random) = (NoCard::default(), Random::new(1, 0));
        let mut memory = std::boxed::Box::new_uninit_slice(COUNT * PAGE);
        let mut pages = Pages::new(&mut Arena::new(&mut memory), &platform, COUNT * PAGE).unwrap();
        let base = pages.take(COUNT * PAGE).unwrap().memory.region.bus();
        pages.clear();
        let (mut runs, mut taken) = (Vec::new(), [false; COUNT]);
        for _ in 0..STEPS {
            let count = 1 + random.below(COUNT as u64 / 2).min(random.below(9)) as usize;
            let gap = taken
                .windows(count)
                .position(|window| !window.contains(&true));
            let run = pages.take(count * PAGE - 1).ok();
            assert_eq!(
                run.as_ref()
                    .map(|run| (run.memory.region.bus() - base) as usize / PAGE),
                gap
            );
            if let Some((run, first)) = run.zip(gap) {
                taken[first..first + count].fill(true);
                runs.push((run, first..first + count));
            } else {
                let (run, span) = runs.swap_remove(random.below(runs.len() as u64) as usize);
                taken[span].fill(false);
                pages.give_back(run);
            }
        }
    }
}
