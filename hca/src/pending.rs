//! How an interrupt reaches the DPCs.

use super::sync::{AtomicBool, Ordering};

/// The whole hand-off from an interrupt to the DPCs.
#[derive(Debug, Default)]
pub struct PendingDpc(AtomicBool);

impl PendingDpc {
    pub const fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    /// All that an interrupt handler does.
    pub fn raise(&self) {
        // A store would do, but loom cannot order one against the swap in `take`.
        self.0.swap(true, Ordering::Release);
    }

    /// Clears the mark. Call it before the round, so that an interrupt during the round is kept.
    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Acquire)
    }

    /// Checked with interrupts off, just before halting.
    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}
