//! A card's management layer, which the DPC leaves alone until something concerns it.

use core::cell::{Cell, Ref, RefCell, RefMut};

use ironband_cm::Management;
use ironband_hca::{Instant, Schedule};

pub(crate) struct Managed<'m> {
    management: RefCell<Management<'m>>,
    schedule: &'m Schedule,
    /// Something has happened since its last step that it may have to act on.
    is_disturbed: Cell<bool>,
    /// Unless it has been used since that was worked out.
    deadline: Cell<Option<Instant>>,
}

impl<'m> Managed<'m> {
    pub(super) fn new(management: Management<'m>, schedule: &'m Schedule) -> Self {
        Self {
            management: management.into(),
            schedule,
            is_disturbed: Cell::new(true),
            deadline: Cell::new(None),
        }
    }

    pub fn borrow(&self) -> Ref<'_, Management<'m>> {
        self.management.borrow()
    }

    /// Tells it the time. The next round steps it.
    pub fn borrow_mut(&self) -> RefMut<'_, Management<'m>> {
        self.disturb();
        let mut management = self.management.borrow_mut();
        management.set_time(self.schedule.now());
        management
    }

    /// Has the next round step it.
    pub(super) fn disturb(&self) {
        self.is_disturbed.set(true);
        self.deadline.set(None);
    }

    #[inline]
    pub(super) fn is_disturbed(&self) -> bool {
        self.is_disturbed.get()
    }

    /// `step` says whether there may be more to do, and so does this.
    pub(super) fn step(&self, step: impl FnOnce(&mut Management<'m>) -> bool) -> bool {
        let has_worked = step(&mut self.borrow_mut());
        self.is_disturbed.set(has_worked);
        has_worked
    }

    /// The earlier of its own deadline and `others`, which may change only with it.
    #[inline]
    pub(super) fn deadline(&self, others: impl Fn() -> Option<Instant>) -> Instant {
        let work_out =
            || (Instant::NEVER.or_earlier(self.borrow().deadline())).or_earlier(others());
        let deadline = self.deadline.get().unwrap_or_else(work_out);
        debug_assert!(deadline <= work_out(), "it has changed unseen");
        self.deadline.set(Some(deadline));
        deadline
    }
}
