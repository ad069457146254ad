//! How long the model's thread has worked, which is its processor time less its spins.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Any thread may read it. It moves when the model's thread begins to spin or to sleep.
#[derive(Clone, Default)]
pub(crate) struct WorkClock(Arc<AtomicU64>);

impl WorkClock {
    pub(crate) fn read(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed))
    }
}

/// The end that the model's thread keeps.
#[derive(Default)]
pub(super) struct Timekeeper {
    pub(super) clock: WorkClock,
    spun: Duration,
}

impl Timekeeper {
    /// Brings the clock up to date, and returns the thread's whole processor time.
    pub(super) fn publish(&self) -> Duration {
        let used = processor_time();
        let worked = used.saturating_sub(self.spun);
        self.clock.0.store(worked.as_nanos() as u64, Relaxed);
        used
    }

    pub(super) fn leave_out<T>(&mut self, spin: impl FnOnce() -> T) -> T {
        let start = self.publish();
        let result = spin();
        self.spun += processor_time().saturating_sub(start);
        result
    }
}

fn processor_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn burn(span: Duration) {
        let end = processor_time() + span;
        while processor_time() < end {}
    }

    #[test]
    fn work_counts_and_spins_do_not() {
        let (mut keeper, span) = (Timekeeper::default(), Duration::from_millis(2));
        keeper.leave_out(|| burn(span));
        let before = keeper.clock.read();
        burn(span);
        keeper.publish();
        assert!(keeper.clock.read() >= before + span);
        assert!(keeper.clock.read() + span <= processor_time());
    }
}
