//! The device core: all of a driver that is the same for every card family.
//!
//! A [`Device`] is used from three places. Its verbs change the tables and touch rings, from any
//! context, and never wait. Its DPC reads the card's events. Its task, in `supervisor`, resets and
//! starts the card, runs the commands that the verbs leave for it, recovers from faults, and stops
//! the card. Whoever leaves the task work wakes it, through the [`DriverWaker`].

pub mod checks;
pub mod create;
pub mod data_path;
pub mod dpc;
pub mod shortcuts;
pub mod supervisor;
pub mod tables;
#[cfg(test)]
pub mod tests;
mod workers;

use core::cell::{Cell, OnceCell, RefCell, RefMut};

use crate::family::{Capabilities, DriverWaker, Family, ResetRequest, Worker};
use crate::types::{DeviceInfo, DeviceState, Error, Fault, FaultReport};
use crate::{Arena, Instant, Limits, OutOfMemory, Platform, Schedule, Task};
use tables::Tables;

/// One PCI function.
pub struct Device<'m, F: Family<'m>> {
    pub family: F,
    pub schedule: &'m Schedule,
    pub waker: &'m DriverWaker<'m>,
    pub limits: Limits,
    /// For queue objects, which outlive the call that makes them.
    this: OnceCell<&'m Self>,
    pub state: Cell<DeviceState>,
    /// Until the driver's task takes it.
    function: Cell<Option<Result<F::Function, Fault>>>,
    pub stopping: Cell<bool>,
    reset: ResetRequest,
    pub info: Cell<Option<DeviceInfo>>,
    pub capabilities: Cell<Capabilities>,
    pub faults: Cell<u64>,
    pub fault_report: RefCell<Option<FaultReport>>,
    last_event: Cell<Instant>,
    /// Borrowed only within a call, never across a wait.
    tables: RefCell<Tables<'m, F>>,
}

impl<'m, F: Family<'m>> Device<'m, F> {
    pub fn new(
        arena: &mut Arena<'m>,
        platform: &'m dyn Platform,
        schedule: &'m Schedule,
        limits: &Limits,
        family: F,
    ) -> Result<&'m Self, OutOfMemory> {
        let waker = &*arena.place("driver state", DriverWaker::new(schedule))?;
        let device = Self {
            function: Cell::new(Some(family.open())),
            family,
            schedule,
            waker,
            limits: *limits,
            this: OnceCell::new(),
            state: Cell::new(DeviceState::Starting),
            stopping: Cell::new(false),
            reset: ResetRequest::default(),
            info: Cell::new(None),
            capabilities: Cell::default(),
            faults: Cell::new(0),
            fault_report: RefCell::new(None),
            last_event: Cell::new(Instant::ZERO),
            tables: RefCell::new(Tables::new(arena, platform, waker, limits)?),
        };
        let device = &*arena.place("driver state", device)?;
        Ok(device.this.get_or_init(|| device))
    }

    pub fn this(&self) -> &'m Self {
        self.this.get().expect("`new` sets it")
    }

    #[inline]
    pub fn tables(&self) -> RefMut<'_, Tables<'m, F>> {
        self.tables.borrow_mut()
    }

    fn worker<'a>(&'a self, task: Task<'a>, index: usize) -> Worker<'a> {
        Worker::new(task, index, &self.reset, self.waker)
    }

    pub fn is_up(&self) -> bool {
        self.state.get() == DeviceState::Up
    }

    /// New objects and commands are taken only while this holds.
    pub fn check_up(&self) -> Result<(), Error> {
        (self.is_up() && !self.stopping.get())
            .then_some(())
            .ok_or(Error::DeviceDown)
    }

    fn set_state(&self, state: DeviceState) {
        self.state.set(state);
        self.waker.wake();
    }

    /// Before any step that ends with an event.
    async fn room_for_events(&self, worker: Worker<'_>) {
        let has_room = || self.tables().events.has_room().then_some(());
        worker.until(has_room).await;
    }
}
