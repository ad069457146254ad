//! When the node must run next, and the token that lets a task wait.
//!
//! A node is one future. Each poll is a round: the DPCs run, then every task. A waiting task
//! therefore needs no waker, only to restate its deadline in each round.

use core::cell::Cell;
use core::future::poll_fn;
use core::pin::pin;
use core::task::Poll;

use crate::{Duration, Instant};

/// The deadline passed first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("timed out")]
pub struct TimedOut;

/// The time of this round, and the earliest moment at which someone wants another.
#[derive(Debug, Default)]
pub struct Schedule {
    now: Cell<Instant>,
    next: Cell<Option<Instant>>,
}

impl Schedule {
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts a round, forgetting the deadlines of the last.
    pub fn begin(&self, now: Instant) {
        self.now.set(now);
        self.next.set(None);
    }

    /// When this round began.
    pub fn now(&self) -> Instant {
        self.now.get()
    }

    /// Asks for a round at `deadline` or before.
    pub fn wake_at(&self, deadline: Instant) {
        self.next
            .set(Instant::earliest(self.next.get(), Some(deadline)));
    }

    /// Asks for another round at once: there is work for a DPC or a task that has had its turn.
    pub fn poll_again(&self) {
        self.next.set(Some(Instant::ZERO));
    }

    /// After a round: when to run the next, unless an interrupt comes first.
    pub fn next_round(&self) -> Option<Instant> {
        self.next.get()
    }

    /// The token for a task. Whoever runs the rounds calls this; a DPC is never given one.
    pub fn task(&self) -> Task<'_> {
        Task(self)
    }
}

/// The right to wait.
#[derive(Clone, Copy, Debug)]
pub struct Task<'m>(&'m Schedule);

impl Task<'_> {
    /// When this round began.
    pub fn now(self) -> Instant {
        self.0.now()
    }

    /// See [`Schedule::poll_again`].
    pub fn poll_again(self) {
        self.0.poll_again();
    }

    pub async fn sleep(self, span: Duration) {
        self.sleep_until(self.now() + span).await;
    }

    pub async fn sleep_until(self, deadline: Instant) {
        let _: Result<(), TimedOut> = self.until_by(deadline, || None).await;
    }

    /// Lets the DPCs and the other tasks run once.
    pub async fn yield_now(self) {
        let mut yielded = false;
        self.poll_again();
        self.until(|| core::mem::replace(&mut yielded, true).then_some(()))
            .await;
    }

    /// Tries `ready` once a round. For waits that a DPC's own deadline ends, or that are for
    /// outside input.
    pub async fn until<T>(self, mut ready: impl FnMut() -> Option<T>) -> T {
        poll_fn(|_| ready().map_or(Poll::Pending, Poll::Ready)).await
    }

    /// Tries `ready` once a round, and a last time at `deadline`.
    pub async fn until_by<T>(
        self,
        deadline: Instant,
        ready: impl FnMut() -> Option<T>,
    ) -> Result<T, TimedOut> {
        self.by(deadline, self.until(ready)).await
    }

    /// Runs `work`, and drops it if it takes longer than `limit`.
    pub async fn timeout<F: Future>(self, limit: Duration, work: F) -> Result<F::Output, TimedOut> {
        self.by(self.now() + limit, work).await
    }

    /// Runs `work`, and drops it if it has not ended by `deadline`.
    pub async fn by<F: Future>(self, deadline: Instant, work: F) -> Result<F::Output, TimedOut> {
        let mut work = pin!(work);
        poll_fn(|context| match work.as_mut().poll(context) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending if self.now() >= deadline => Poll::Ready(Err(TimedOut)),
            Poll::Pending => {
                self.0.wake_at(deadline);
                Poll::Pending
            }
        })
        .await
    }
}
