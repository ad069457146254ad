//! What one run, or many, did and reached.

use std::collections::BTreeMap;

use ironband_cm::TransitionCount;
use ironband_fabric::Nanos;

use crate::bounds::Bound;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    pub faults: BTreeMap<&'static str, u64>,
    pub work: BTreeMap<&'static str, u64>,
    pub longest: BTreeMap<Bound, Nanos>,
    /// How often each cell of the connection manager's table acted, by state and input.
    pub transitions: BTreeMap<(&'static str, &'static str), u64>,
    pub virtual_time: Nanos,
}

impl Tally {
    pub fn add_transition(&mut self, count: TransitionCount) {
        *self
            .transitions
            .entry((count.state, count.input))
            .or_default() += count.hits;
    }

    pub fn add_time(&mut self, bound: Bound, time: Nanos) {
        let longest = self.longest.entry(bound).or_default();
        *longest = time.max(*longest);
    }

    pub fn merge(&mut self, other: Self) {
        for (ours, theirs) in [
            (&mut self.faults, other.faults),
            (&mut self.work, other.work),
        ] {
            for (name, count) in theirs {
                *ours.entry(name).or_default() += count;
            }
        }
        for (bound, time) in other.longest {
            self.add_time(bound, time);
        }
        for (key, hits) in other.transitions {
            *self.transitions.entry(key).or_default() += hits;
        }
        self.virtual_time = self.virtual_time.saturating_add(other.virtual_time);
    }
}
