//! The rate of the host's time-stamp counter, which an emulated guest reads as its own.

use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(20);
const TRIES: usize = 16;

#[cfg(target_arch = "x86_64")]
fn ticks() -> Option<u64> {
    // SAFETY: every x86-64 processor has this instruction, and it touches no memory.
    Some(unsafe { std::arch::x86_64::_rdtsc() })
}

#[cfg(not(target_arch = "x86_64"))]
fn ticks() -> Option<u64> {
    None
}

/// The time and the counter at one moment: the try that was least disturbed.
fn reading() -> Option<(Instant, u64)> {
    let once = |_| Some((ticks()?, Instant::now(), ticks()?));
    let tries = (0..TRIES).filter_map(once);
    let (count, time, _) = tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before))?;
    Some((time, count))
}

/// `None` if the host has no such counter.
pub(super) fn tsc_khz() -> Option<u64> {
    static KHZ: OnceLock<Option<u64>> = OnceLock::new();
    *KHZ.get_or_init(|| {
        let (start, first) = reading()?;
        thread::sleep(INTERVAL);
        let (end, last) = reading()?;
        let count = u128::from(last.checked_sub(first)?);
        u64::try_from(count * 1_000_000 / (end - start).as_nanos()).ok()
    })
}
