//! The driver's task: reset the card, start it, run the workers until a fault or a shutdown, and
//! round again.
//!
//! Every way out of a run goes through a reset, and the card's memory is reused only after one.

use core::future::poll_fn;
use core::pin::pin;

use embassy_futures::join::join_array;
use embassy_futures::select::{Either, Either5, select, select5};

use super::Device;
use super::workers::{groups, jobs, mads, ports};
use crate::family::{Family, Worker};
use crate::types::{DeviceInfo, DeviceState, Event, Fault};
use crate::{Duration, Instant, OutOfMemory, Task};

const HEALTH_INTERVAL: Duration = Duration::from_secs(1);
/// Linux looks for fatal errors only once the card runs, and starting firmware might use their
/// registers for something else. So after this many starts in a row that one ended, a start runs
/// without the check.
const FATAL_STARTS_MAX: u8 = 2;
/// After a start that failed, doubling each time.
const RETRY_MIN: Duration = Duration::from_secs(1);
const RETRY_MAX: Duration = Duration::from_secs(16);
/// If closing everything in order takes longer, the reset does it.
const ORDERLY_STOP_TIMEOUT: Duration = Duration::from_secs(15);

/// Ends after a shutdown, when the card does no more DMA.
pub async fn run<'m, F: Family<'m>>(device: &Device<'m, F>, task: Task<'_>) {
    let supervisor = Supervisor { device, task };
    let mut life = pin!(supervisor.live());
    poll_fn(|context| {
        let was_polled = device.family.is_polled();
        let progress = device.waker.poll(life.as_mut(), context);
        // The DPC then sets a timer of its own.
        if device.family.is_polled() && !was_polled {
            task.poll_again();
        }
        progress
    })
    .await;
}

struct Supervisor<'a, 'm, F: Family<'m>> {
    device: &'a Device<'m, F>,
    task: Task<'a>,
}

impl<'m, F: Family<'m>> Supervisor<'_, 'm, F> {
    async fn live(&self) {
        let device = self.device;
        match device.function.take().expect("the driver runs only once") {
            Ok(mut function) => {
                self.drive(&mut function).await;
                device.family.release(function);
            }
            Err(fault) => {
                device.set_state(DeviceState::Failed(fault));
                self.stop_requested().await;
            }
        }
        device.tables().mads.replies.clear();
        device.set_state(DeviceState::Stopped);
    }

    async fn drive(&self, function: &mut F::Function) {
        let Self { device, task } = *self;
        let (mut retry, mut fatal_starts) = (RETRY_MIN, 0);
        loop {
            let mut outcome = device.family.reset(function, task).await;
            if outcome.is_ok() {
                device.tables().reclaim();
            }
            if device.stopping.get() {
                return;
            }
            if outcome.is_ok() {
                outcome = self
                    .supervise(function, fatal_starts < FATAL_STARTS_MAX)
                    .await;
                if outcome.is_err() {
                    device
                        .fault_report
                        .replace(Some(device.family.fault_report()));
                }
            }
            let was_up = self.abandon(outcome);
            fatal_starts = match outcome {
                Err(Fault::Fatal { .. }) if !was_up => u8::saturating_add(fatal_starts, 1),
                _ => 0,
            };
            match outcome {
                Err(fault) if fault.is_final() && !was_up => self.stop_requested().await,
                Err(_) if !was_up => {
                    let _ = task.timeout(retry, self.stop_requested()).await;
                    retry = retry.times(2).min(RETRY_MAX);
                }
                _ => retry = RETRY_MIN,
            }
        }
    }

    /// Runs the card from a reset to the end of an orderly stop, or to the first fault.
    async fn supervise(&self, function: &mut F::Function, watch_start: bool) -> Result<(), Fault> {
        let Self { device, task } = *self;
        let first = select5(
            self.until(|| device.reset.take()),
            self.start_run_and_stop(function),
            self.watch_health(watch_start),
            self.stop_overdue(),
            (device.family).serve_firmware(device.worker(task, Worker::GROUPS)),
        )
        .await;
        match first {
            Either5::Second(outcome) => outcome,
            Either5::First(fault) | Either5::Third(fault) | Either5::Fourth(fault) => Err(fault),
        }
    }

    /// Makes every id stale, and reports the fault if there was one. True if the card was running.
    fn abandon(&self, outcome: Result<(), Fault>) -> bool {
        let (device, was_up) = (self.device, self.device.is_up());
        let tables = &mut *device.tables();
        tables.abandon();
        device.family.abandon();
        device.reset.take();
        device.last_event.set(Instant::ZERO);
        if let Err(fault) = outcome {
            device.faults.update(|count| count + 1);
            if was_up {
                tables.events.clear();
                tables.events.emit(Event::DeviceLost(fault));
                device.set_state(DeviceState::Recovering(fault));
            } else {
                device.set_state(DeviceState::Failed(fault));
            }
        }
        was_up
    }

    async fn start_run_and_stop(&self, function: &mut F::Function) -> Result<(), Fault> {
        let Self { device, task } = *self;
        let worker = |index| device.worker(task, index);
        let info = match select(self.stop_requested(), self.start(function)).await {
            Either::First(()) => return Ok(()),
            Either::Second(info) => info?,
        };
        device.room_for_events(worker(Worker::MADS)).await;
        device.family.started();
        device.info.set(Some(info));
        device.set_state(DeviceState::Up);
        device.tables().events.emit(Event::DeviceUp);

        let for_objects: [_; Worker::COUNT - Worker::FIRST_FOR_OBJECTS] =
            core::array::from_fn(|at| jobs::work(device, worker(Worker::FIRST_FOR_OBJECTS + at)));
        select5(
            mads::work(device, worker(Worker::MADS)),
            ports::work(device, worker(Worker::PORTS), info.ports),
            groups::work(device, worker(Worker::GROUPS)),
            join_array(for_objects),
            self.close_on_request(),
        )
        .await;
        Ok(device.family.stop(function, worker(Worker::MADS)).await?)
    }

    async fn start(&self, function: &mut F::Function) -> Result<DeviceInfo, Fault> {
        let (device, worker) = (self.device, self.device.worker(self.task, Worker::MADS));
        let (pool, own) = {
            let (pages, bytes) = (
                &mut device.tables().pages,
                F::own_ring_bytes(&device.limits),
            );
            let own = pages.take(bytes).map_err(|full| OutOfMemory {
                what: full.0,
                bytes,
            })?;
            (pages.memory(), own.memory)
        };
        let started = device.family.start(function, worker, pool, own).await?;
        let capabilities = started.capabilities;
        device.capabilities.set(capabilities);
        device.tables().qps.number_mask = capabilities.qp_number_mask;
        let (node_guid, ports) = ports::start(device, worker, started.ports).await?;
        Ok(DeviceInfo {
            model: started.model,
            firmware: started.firmware,
            board_id: started.board_id,
            node_guid,
            port_count: started.port_count,
            ports,
            interrupts: started.interrupts,
            has_qp0: capabilities.qp0,
            checksum_offload: capabilities.checksums,
            atomics: capabilities.atomics,
            ack_delay: capabilities.ack_delay,
            initiator_depth_max: capabilities.initiator_depth_max,
            responder_depth_max: capabilities.responder_depth_max,
            firmware_memory_bytes: started.firmware_memory_bytes,
            self_managed: capabilities.self_managed,
        })
    }

    /// A fatal error raises no event.
    async fn watch_health(&self, during_start: bool) -> Fault {
        loop {
            self.task.sleep(HEALTH_INTERVAL).await;
            if (during_start || self.device.is_up())
                && let Err(fault) = self.device.family.check_health()
            {
                return fault;
            }
        }
    }

    /// A stop that is cut short counts as a fault, so that owners hear that their objects are gone.
    async fn stop_overdue(&self) -> Fault {
        self.stop_requested().await;
        self.task.sleep(ORDERLY_STOP_TIMEOUT).await;
        Fault::NoAnswer("it is taking too long to stop")
    }

    async fn close_on_request(&self) {
        let device = self.device;
        self.stop_requested().await;
        device.tables().close_everything(&device.limits);
        self.until(|| self.is_quiet().then_some(())).await;
    }

    fn is_quiet(&self) -> bool {
        let tables = self.device.tables();
        tables.card_holds_nothing()
            && tables.ports.all_closed()
            && !self.device.family.has_commands_in_flight()
    }

    async fn stop_requested(&self) {
        let is_stopping = || self.device.stopping.get().then_some(());
        self.until(is_stopping).await;
    }

    /// It gives no command, so any worker's index will do.
    fn until<T>(&self, ready: impl FnMut() -> Option<T>) -> impl Future<Output = T> {
        self.device.worker(self.task, Worker::MADS).until(ready)
    }
}
