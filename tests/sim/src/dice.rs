//! Seeded choices.

use std::cell::RefCell;
use std::ops::RangeInclusive;

use ironband_fabric::Nanos;

/// A random stream that can be drawn from through a shared reference.
#[derive(Clone)]
pub(crate) struct Dice(RefCell<fastrand::Rng>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(RefCell::new(fastrand::Rng::with_seed(seed)))
    }

    /// A stream of its own, so that what one user draws does not shift another's choices.
    pub fn fork(&self) -> Self {
        Self::new(self.word())
    }

    pub fn word(&self) -> u64 {
        self.0.borrow_mut().u64(..)
    }

    pub fn one_in(&self, odds: u32) -> bool {
        self.0.borrow_mut().u32(..odds) == 0
    }

    pub fn below(&self, end: usize) -> usize {
        self.0.borrow_mut().usize(..end)
    }

    pub fn within(&self, range: RangeInclusive<usize>) -> usize {
        self.0.borrow_mut().usize(range)
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A time at which every order of magnitude in the range is as likely as any other, since
    /// races are microseconds wide and timeouts take seconds.
    pub fn span(&self, range: RangeInclusive<Nanos>) -> Nanos {
        let (low, high) = range.into_inner();
        let mut random = self.0.borrow_mut();
        let floor = 1 << random.u32(low.ilog2()..=high.ilog2());
        random.u64(low.max(floor)..=high.min(2 * floor - 1))
    }

    pub fn time_before(&self, end: Nanos) -> Nanos {
        self.0.borrow_mut().u64(..end.max(1))
    }
}
