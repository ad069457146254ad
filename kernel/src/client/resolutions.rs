//! The IP addresses whose paths tasks are waiting for.
//!
//! IPoIB gives no notice of an answer. So the DPC asks it, once for each address, however many
//! tasks are waiting.

use core::cell::RefCell;
use core::net::IpAddr;

use ironband_hca::{Arena, Fifo, Instant, OutOfMemory, WaitQueue};
use ironband_ipoib::{Ipoib, Resolution};

pub(crate) struct Resolutions<'m> {
    pending: RefCell<Fifo<'m, IpAddr>>,
    pub(super) waiters: WaitQueue,
}

impl<'m> Resolutions<'m> {
    pub(crate) fn new(arena: &mut Arena<'m>, neighbours: usize) -> Result<Self, OutOfMemory> {
        Ok(Self {
            pending: Fifo::new(arena, "address resolutions", neighbours)?.into(),
            waiters: WaitQueue::default(),
        })
    }

    /// Has the waiters woken once `address` has an answer. Any answer wakes them all, so one that
    /// finds no room here gets it then.
    pub(super) fn watch(&self, address: IpAddr) {
        let mut pending = self.pending.borrow_mut();
        if !pending.iter().any(|&watched| watched == address) {
            let _ = pending.push(address);
        }
    }

    #[inline]
    pub(crate) fn step(&self, now: Instant, ipoib: &mut Ipoib<'_>) {
        if !self.pending.borrow().is_empty() {
            self.ask(now, ipoib);
        }
    }

    fn ask(&self, now: Instant, ipoib: &mut Ipoib<'_>) {
        let mut pending = self.pending.borrow_mut();
        let has_answer = |&address| !matches!(ipoib.resolve(address, now), Resolution::Pending);
        if self.waiters.is_empty() || pending.iter().any(has_answer) {
            pending.clear();
            self.waiters.wake_all();
        }
    }
}
