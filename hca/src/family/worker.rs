//! What a family's commands run on, and how they wait.
//!
//! The driver's task is polled only when it is woken, and a family never wakes it. The core does:
//! for each verb that leaves work and for each event but a CQ's. Whenever a [`Worker`]'s wait ends,
//! it tries all the others again. So a wait may depend on anything that `take_event` or an `async`
//! method changes. What the card changes with no event, in a register or in memory, is read between
//! [`Worker::sleep`]s.

use core::cell::Cell;
use core::pin::Pin;
use core::task::{Context, Poll};

use crate::types::{Fault, Refusal};
use crate::{Duration, Instant, Schedule, Task, TimedOut, WaitQueue};

/// The most polls of the driver's task in one round.
const PASSES_MAX: usize = 4;

/// Where every wait of one card's driver is queued.
pub struct DriverWaker<'m> {
    schedule: &'m Schedule,
    waits: WaitQueue,
    /// A worker's wait has ended in this pass.
    has_advanced: Cell<bool>,
}

impl<'m> DriverWaker<'m> {
    pub fn new(schedule: &'m Schedule) -> Self {
        Self {
            schedule,
            waits: WaitQueue::default(),
            has_advanced: Cell::new(false),
        }
    }

    /// Polls the driver's task until no worker advances, since each may change what one that was
    /// polled before it waits for.
    pub fn poll(
        &self,
        mut task: Pin<&mut impl Future<Output = ()>>,
        context: &mut Context<'_>,
    ) -> Poll<()> {
        for _ in 0..PASSES_MAX {
            let progress = task.as_mut().poll(context);
            if !self.has_advanced.take() || progress.is_ready() {
                return progress;
            }
        }
        self.wake();
        Poll::Pending
    }

    /// Has each wait tried again. It asks for a round too, since the DPC may have news to collect.
    #[inline(never)]
    pub fn wake(&self) {
        self.schedule.poll_again();
        self.waits.wake_all();
    }

    /// When this round began.
    pub fn now(&self) -> Instant {
        self.schedule.now()
    }
}

/// The fault for which the driver's task is to reset the card.
#[derive(Default)]
pub struct ResetRequest(Cell<Option<Fault>>);

impl ResetRequest {
    /// The first fault is the one reported.
    pub fn raise(&self, fault: Fault) {
        self.0.update(|first| first.or(Some(fault)));
    }

    pub fn take(&self) -> Option<Fault> {
        self.0.take()
    }
}

/// One of the loops in the driver's task. Each has at most one command in flight.
#[derive(Clone, Copy)]
pub struct Worker<'a> {
    task: Task<'a>,
    /// Below [`Self::COUNT`].
    pub index: usize,
    reset: &'a ResetRequest,
    waker: &'a DriverWaker<'a>,
}

impl<'a> Worker<'a> {
    pub const COUNT: usize = 8;
    /// Serves the card's own MAD agent, and starts and stops the card.
    pub const MADS: usize = 0;
    pub const PORTS: usize = 1;
    pub const GROUPS: usize = 2;
    /// This one and the rest create, change and destroy objects.
    pub const FIRST_FOR_OBJECTS: usize = 3;

    pub fn new(
        task: Task<'a>,
        index: usize,
        reset: &'a ResetRequest,
        waker: &'a DriverWaker<'a>,
    ) -> Self {
        Self {
            task,
            index,
            reset,
            waker,
        }
    }

    /// When this round began.
    pub fn now(self) -> Instant {
        self.task.now()
    }

    /// Tries `ready` now, and whenever the driver is woken.
    pub async fn until<T>(self, ready: impl FnMut() -> Option<T>) -> T {
        let output = self.task.wait(&self.waker.waits, ready).await;
        self.waker.has_advanced.set(true);
        output
    }

    /// The same, and a last time at `deadline`.
    pub async fn until_by<T>(
        self,
        deadline: Instant,
        ready: impl FnMut() -> Option<T>,
    ) -> Result<T, TimedOut> {
        let outcome = self.task.by(deadline, self.until(ready)).await;
        outcome.inspect_err(|_| self.waker.has_advanced.set(true))
    }

    pub async fn sleep(self, span: Duration) {
        self.task.sleep(span).await;
        self.waker.has_advanced.set(true);
    }

    /// Lets the DPC and the other workers run once.
    pub async fn yield_now(self) {
        self.task.next_round().await;
        self.waker.has_advanced.set(true);
    }

    /// Has the card reset, which drops this future.
    pub async fn give_up<T>(self, fault: Fault) -> T {
        self.reset.raise(fault);
        self.waker.wake();
        core::future::pending().await
    }

    /// For a command that takes memory back from the card. If it is refused, only a reset can.
    pub async fn run_or_reset(self, command: impl Future<Output = Result<(), Refusal>>) {
        if let Err(refusal) = command.await {
            self.give_up(refusal.into()).await
        }
    }
}
