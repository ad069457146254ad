//! When the node must run next, and the token that lets a task wait.

use core::any::type_name;
use core::cell::Cell;
use core::future::poll_fn;
use core::pin::{Pin, pin};
use core::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::wait::{TimerQueue, WaitQueue, Waiter};
use crate::{Duration, Instant};

/// The deadline passed first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("timed out")]
pub struct TimedOut;

/// The time of this round, and the earliest moment at which someone wants another.
#[derive(Debug)]
pub struct Schedule {
    now: Cell<Instant>,
    /// What has been asked for in this round, apart from timers.
    next: Cell<Instant>,
    timers: TimerQueue,
    /// The futures of [`Task::until`].
    every_round: WaitQueue,
    unwoken: Cell<Option<&'static str>>,
}

impl Default for Schedule {
    fn default() -> Self {
        Self::new()
    }
}

impl Schedule {
    pub fn new() -> Self {
        Self {
            now: Cell::new(Instant::ZERO),
            next: Cell::new(Instant::NEVER),
            timers: TimerQueue::new(),
            every_round: WaitQueue::default(),
            unwoken: Cell::new(None),
        }
    }

    /// Starts a round: forgets what the last one asked for, and wakes the timers that are due.
    #[inline]
    pub fn begin(&self, now: Instant) {
        self.now.set(now);
        self.next.set(Instant::NEVER);
        self.timers.wake_due(now);
        self.every_round.wake_all();
    }

    /// When this round began.
    #[inline]
    pub fn now(&self) -> Instant {
        self.now.get()
    }

    /// Asks for a round at `deadline` or before. It wakes no task.
    #[inline]
    pub fn wake_at(&self, deadline: Instant) {
        self.next.set(self.next.get().min(deadline));
    }

    /// Asks for another round at once, because there is work for the DPC.
    #[inline]
    pub fn poll_again(&self) {
        self.next.set(Instant::ZERO);
    }

    /// After a round: when to run the next, unless an interrupt comes first.
    #[inline]
    pub fn next_round(&self) -> Option<Instant> {
        self.due().if_ever()
    }

    /// The same, with [`Instant::NEVER`] for none.
    #[inline]
    pub(crate) fn due(&self) -> Instant {
        self.next.get().min(self.timers.first_due())
    }

    /// The token for a task. Whoever runs the rounds calls this; a DPC is never given one.
    pub fn task(&self) -> Task<'_> {
        Task(self)
    }

    /// Names the condition of the first [`Task::wait`] to end without having been woken, since the
    /// last call. If no wake-up was on its way, one was lost.
    pub fn take_unwoken(&self) -> Option<&'static str> {
        self.unwoken.take()
    }

    pub(crate) fn note_unwoken(&self, name: &'static str) {
        self.unwoken.update(|first| first.or(Some(name)));
    }

    fn poll_timer(&self, timer: Pin<&Waiter<'_, TimerQueue>>, context: &Context<'_>) -> Poll<()> {
        if self.now() >= timer.key() {
            return Poll::Ready(());
        }
        timer.enqueue(context.waker());
        Poll::Pending
    }
}

/// Timers and yielding. Only tasks get one.
#[derive(Clone, Copy, Debug)]
pub struct Task<'m>(&'m Schedule);

impl Task<'_> {
    /// When this round began.
    pub fn now(self) -> Instant {
        self.0.now()
    }

    /// Asks for another round at once, in which each [`Self::until`] is tried again.
    pub fn poll_again(self) {
        self.0.poll_again();
    }

    /// The span counts from this call.
    pub fn sleep(self, span: Duration) -> impl Future<Output = ()> {
        self.sleep_until(self.now() + span)
    }

    /// It stays ready from `deadline` on, however often it is polled.
    pub fn sleep_until(self, deadline: Instant) -> impl Future<Output = ()> {
        Sleep {
            schedule: self.0,
            timer: Waiter::new(&self.0.timers, deadline),
        }
    }

    /// Lets the DPC and the other tasks run once.
    pub async fn yield_now(self) {
        self.poll_again();
        embassy_futures::yield_now().await;
    }

    /// Like [`Self::yield_now`], for a future that may be polled twice in a round.
    pub(crate) async fn next_round(self) {
        self.poll_again();
        self.woken(&self.0.every_round).await;
    }

    /// Tries `ready` now, and again whenever `queue` is woken.
    #[inline]
    pub fn wait<T>(
        self,
        queue: &WaitQueue,
        ready: impl FnMut() -> Option<T>,
    ) -> impl Future<Output = T> {
        Wait {
            schedule: self.0,
            waiter: Waiter::new(queue, ()),
            ready,
        }
    }

    /// Waits until `queue` is next woken.
    pub async fn woken(self, queue: &WaitQueue) {
        let (waiter, mut has_joined) = (pin!(Waiter::new(queue, ())), false);
        poll_fn(|context| {
            if core::mem::replace(&mut has_joined, true) && !waiter.is_queued() {
                return Poll::Ready(());
            }
            waiter.as_ref().enqueue(context.waker());
            Poll::Pending
        })
        .await;
    }

    /// Tries `ready` once a round, for a condition that wakes nobody. Each round then costs a poll
    /// of this task. It asks for no round itself.
    pub fn until<T>(self, ready: impl FnMut() -> Option<T>) -> impl Future<Output = T> {
        self.wait(&self.0.every_round, ready)
    }

    /// Runs `work`, and drops it if it has not ended `limit` after this call.
    pub fn timeout<F: Future>(
        self,
        limit: Duration,
        work: F,
    ) -> impl Future<Output = Result<F::Output, TimedOut>> {
        self.by(self.now() + limit, work)
    }

    /// Runs `work`, and drops it if it has not ended by `deadline`.
    pub fn by<F: Future>(
        self,
        deadline: Instant,
        work: F,
    ) -> impl Future<Output = Result<F::Output, TimedOut>> {
        By {
            schedule: self.0,
            timer: Waiter::new(&self.0.timers, deadline),
            work: Some(work),
        }
    }
}

pin_project! {
    struct Wait<'m, 'q, F> {
        schedule: &'m Schedule,
        #[pin]
        waiter: Waiter<'q>,
        ready: F,
    }
}

impl<T, F: FnMut() -> Option<T>> Future for Wait<'_, '_, F> {
    type Output = T;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        let this = self.project();
        let is_unwoken = this.waiter.is_queued();
        let Some(output) = (this.ready)() else {
            this.waiter.as_ref().enqueue(context.waker());
            return Poll::Pending;
        };
        if is_unwoken && !this.waiter.is_for(&this.schedule.every_round) {
            this.schedule.note_unwoken(type_name::<F>());
        }
        this.waiter.leave();
        Poll::Ready(output)
    }
}

pin_project! {
    struct Sleep<'m> {
        schedule: &'m Schedule,
        #[pin]
        timer: Waiter<'m, TimerQueue>,
    }
}

impl Future for Sleep<'_> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let this = self.project();
        this.schedule.poll_timer(this.timer.as_ref(), context)
    }
}

pin_project! {
    /// An `async fn` would hold `work` twice, and futures are large.
    struct By<'m, F> {
        schedule: &'m Schedule,
        #[pin]
        timer: Waiter<'m, TimerQueue>,
        #[pin]
        work: Option<F>,
    }
}

impl<F: Future> Future for By<'_, F> {
    type Output = Result<F::Output, TimedOut>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let work = this.work.as_mut().as_pin_mut();
        let outcome = match work.map(|work| work.poll(context)) {
            Some(Poll::Ready(output)) => Ok(output),
            _ => {
                ready!(this.schedule.poll_timer(this.timer.as_ref(), context));
                Err(TimedOut)
            }
        };
        this.work.set(None);
        this.timer.leave();
        Poll::Ready(outcome)
    }
}
