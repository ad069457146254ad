//! Polls the tasks that have been woken: the console, the application, those that it spawned, the
//! shutdown and the drivers.

use core::cell::Cell;
use core::task::Context;

use ironband_hca::{Arena, OutOfMemory, RunQueue, Schedule, SpawnError, TaskPool};

use crate::timers::Timers;
use crate::{Error, Limits, Machine};

/// The node's own tasks, which come before the pool's in the run queue.
const OWN: [Woken; 4] = [
    Woken::Console,
    Woken::Application,
    Woken::Shutdown,
    Woken::Drivers,
];
const OWN_TASKS: usize = OWN.len();

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Woken {
    Console,
    Application,
    Shutdown,
    Drivers,
    /// By its slot in the pool.
    Spawned(usize),
}

pub(crate) struct Tasks<'m> {
    pub queue: RunQueue,
    pub pool: TaskPool<'m>,
    pub timers: Timers<'m>,
    schedule: &'m Schedule,
    is_audit_wanted: Cell<bool>,
    lost_wake: Cell<Option<&'static str>>,
}

impl<'m> Tasks<'m> {
    /// The pool has `count` slots.
    pub fn new(
        arena: &mut Arena<'m>,
        machine: &dyn Machine,
        schedule: &'m Schedule,
        count: usize,
        limits: &Limits,
    ) -> Result<Self, OutOfMemory> {
        let pool = TaskPool::new(arena, count, limits.task_bytes)?;
        let wakers = limits.timer_wakers.saturating_add(OWN_TASKS + count);
        let queue = RunQueue::new(machine.ready_set(OWN_TASKS + count), OWN_TASKS + count)?;
        let tasks = Self {
            queue,
            pool,
            timers: Timers::new(arena, schedule, wakers)?,
            schedule,
            is_audit_wanted: Cell::new(false),
            lost_wake: Cell::new(None),
        };
        tasks.wake_own();
        Ok(tasks)
    }

    /// Calls `poll` once for each task that has been woken. `is_settled` says that the DPC has
    /// nothing left to do, so that no wake-up is on its way. `flush` follows all but the drivers.
    #[inline]
    pub fn run(
        &self,
        is_settled: bool,
        flush: impl FnOnce(),
        mut poll: impl FnMut(Woken, &mut Context<'_>),
    ) {
        self.timers.step();
        let is_audit = is_settled && self.queue.is_empty() && self.is_audit_wanted.take();
        if is_audit {
            self.schedule.take_unwoken();
            let all = 0..OWN_TASKS + self.pool.usage().capacity;
            all.for_each(|task| self.queue.waker(task).wake());
        }
        let name = |task: usize| match OWN.get(task) {
            Some(&own) => own,
            None => Woken::Spawned(task - OWN_TASKS),
        };
        let mut poll = |task| {
            poll(
                name(task),
                &mut Context::from_waker(&self.queue.waker(task)),
            )
        };
        // The drivers go last. A card's fault makes every id stale, and the DPC has to tell the
        // layers why before another task runs.
        let mut drivers = None;
        self.queue.run(|task| match name(task) {
            Woken::Drivers => drivers = Some(task),
            _ => poll(task),
        });
        flush();
        drivers.into_iter().for_each(poll);
        if is_audit {
            let found = self.schedule.take_unwoken();
            self.lost_wake.update(|earlier| earlier.or(found));
        }
    }

    /// Has each of the node's own tasks polled, as one that is new must be.
    pub fn wake_own(&self) {
        (0..OWN_TASKS).for_each(|task| self.queue.waker(task).wake());
    }

    /// See [`crate::Node::audit_wakes`].
    #[cfg(feature = "testing")]
    pub fn audit(&self) -> Option<&'static str> {
        self.is_audit_wanted.set(true);
        self.lost_wake.get()
    }
}

impl Tasks<'static> {
    #[inline]
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) -> Result<(), Error> {
        let slot = self.pool.spawn(task).map_err(|error| match error {
            SpawnError::Full(pool) => Error::Full(pool),
            SpawnError::TooLarge(bytes) => Error::TaskTooLarge(bytes),
            SpawnError::Closed => Error::Closed,
        })?;
        self.queue.waker(OWN_TASKS + slot).wake();
        Ok(())
    }
}
