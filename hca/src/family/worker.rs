//! What a family's commands run on, and how they wait.
//!
//! The driver's task is polled only when it is woken, and a family never wakes it. The core does:
//! for each verb that leaves work and for each event but a CQ's. Whenever a [`Worker`]'s wait ends,
//! it tries all the others again. So a wait may depend on anything that `take_event` or an `async`
//! method changes. What the card changes with no event, in a register or in memory, is read between
//! [`Worker::sleep`]s.

use core::any::type_name_of_val;
use core::cell::Cell;
use core::future::poll_fn;
use core::pin::{Pin, pin};
use core::task::{Context, Poll, Waker};

use crate::types::{Fault, Refusal};
use crate::{Duration, Instant, Schedule, Task, TimedOut};

/// The most polls of the driver's task in one round.
const PASSES_MAX: usize = 4;

/// Wakes one card's driver. All its waits are in one task, so none of them needs a waker.
pub struct DriverWaker<'m> {
    schedule: &'m Schedule,
    /// From the end of a poll until it is woken.
    task: Cell<Option<Waker>>,
    /// Something other than [`Self::wake`] has caused this poll.
    is_unwoken: Cell<bool>,
    /// What a wait depends on may have changed in this pass.
    has_advanced: Cell<bool>,
    /// A bit for each worker whose command has been found in flight in this poll.
    busy: Cell<u32>,
}

impl<'m> DriverWaker<'m> {
    pub fn new(schedule: &'m Schedule) -> Self {
        Self {
            schedule,
            task: Cell::new(None),
            is_unwoken: Cell::new(false),
            has_advanced: Cell::new(false),
            busy: Cell::new(0),
        }
    }

    /// Polls the driver's task until no worker advances, since each may change what one that was
    /// polled before it waits for.
    pub fn poll(
        &self,
        mut task: Pin<&mut impl Future<Output = ()>>,
        context: &mut Context<'_>,
    ) -> Poll<()> {
        self.is_unwoken.set(self.task.take().is_some());
        self.busy.set(0);
        for _ in 0..PASSES_MAX {
            self.has_advanced.set(false);
            if task.as_mut().poll(context).is_ready() {
                return Poll::Ready(());
            }
            if !self.has_advanced.get() {
                break;
            }
        }
        self.task.set(Some(context.waker().clone()));
        if self.has_advanced.get() {
            self.wake();
        }
        Poll::Pending
    }

    /// Has each wait tried again. It asks for a round too, since the DPC may have news to collect.
    #[inline(never)]
    pub fn wake(&self) {
        self.schedule.poll_again();
        self.has_advanced.set(true);
        if let Some(task) = self.task.take() {
            task.wake();
        }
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
    pub fn until<T>(self, mut ready: impl FnMut() -> Option<T>) -> impl Future<Output = T> {
        let (waker, mut has_waited) = (self.waker, false);
        poll_fn(move |_| {
            let Some(output) = ready() else {
                has_waited = true;
                return Poll::Pending;
            };
            if has_waited && waker.is_unwoken.get() {
                waker.schedule.note_unwoken(type_name_of_val(&ready));
            }
            waker.has_advanced.set(true);
            Poll::Ready(output)
        })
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

    /// The same, for the end of the worker's command, which only the DPC can bring.
    pub fn until_ended<T>(
        self,
        deadline: Instant,
        mut ended: impl FnMut() -> Option<T>,
    ) -> impl Future<Output = Result<T, TimedOut>> {
        self.until_by(deadline, move || {
            let outcome = ended();
            let bit = u32::from(outcome.is_none()) << self.index;
            self.waker.busy.update(|all| all | bit);
            outcome
        })
    }

    /// Runs all that this worker does, and leaves it out of a poll's later passes while it waits
    /// for a command.
    pub async fn run<T>(self, work: impl AsyncFnOnce() -> T) -> T {
        let mut work = pin!(work());
        poll_fn(|context| match self.waker.busy.get() >> self.index & 1 {
            0 => work.as_mut().poll(context),
            _ => Poll::Pending,
        })
        .await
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
