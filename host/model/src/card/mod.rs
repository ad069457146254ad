//! One card: its state, and the loop that does its work.
//!
//! [`Card`] is the state between calls. For the length of a call it is joined to its bus, its place
//! in the fabric and the time as a [`Device`], on which the modules below put their methods.

/// Records a violation.
macro_rules! violation {
    ($device:expr, $rule:ident, $($detail:tt)+) => {{
        let detail = format!($($detail)+);
        $device.record(crate::violation::Rule::$rule, detail)
    }};
}

/// Unless the condition holds, records a violation and fails the command with a status.
macro_rules! require {
    ($device:expr, $condition:expr, $rule:ident, $status:ident, $($detail:tt)+) => {
        if !$condition {
            refuse!($device, $rule, $status, $($detail)+);
        }
    };
}

/// Records a violation and fails the command with a status.
macro_rules! refuse {
    ($device:expr, $rule:ident, $status:ident, $($detail:tt)+) => {{
        violation!($device, $rule, $($detail)+);
        return Err(crate::card::control::Status::$status);
    }};
}

mod blueflame;
mod control;
mod dma;
mod doorbell;
mod interrupt;
mod limits;
mod pci;
mod queue;
mod registers;
mod transport;

use std::collections::BTreeSet;

use ironband_fabric::Adapter;

use crate::fault::{Chance, Fate};
use crate::trace::Usage;
use crate::violation::Rule;
use crate::{Bus, CardConfig, CardId, Counts, Fault, FaultCounts, Nanos, Trace, Violation};

const VIOLATIONS_KEPT: usize = 64;

/// A ConnectX-3. Drive it through its [`World`](crate::World).
pub struct Card {
    config: CardConfig,
    chance: Chance,
    log: Log,
    chip: Chip,
    hca: Hca,
}

/// What the model has observed. No reset clears it.
struct Log {
    card: CardId,
    violations: Vec<Violation>,
    trace: Trace,
    counts: Counts,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Health {
    #[default]
    Running,
    /// A reset has been asked for, but the card still answers.
    ResetPending,
    Resetting,
    Dead,
}

/// What a reset clears.
#[derive(Default)]
struct Chip {
    health: Health,
    pci: pci::ConfigSpace,
    interrupts: interrupt::Interrupts,
    semaphores: registers::Semaphores,
    commands: control::Commands,
    firmware: control::Firmware,
    doorbells: doorbell::Doorbells,
    timers: BTreeSet<(Nanos, Timer)>,
}

/// What exists from INIT_HCA to CLOSE_HCA.
#[derive(Default)]
struct Hca {
    open: bool,
    tables: control::Tables,
    objects: queue::Objects,
    transport: transport::Transport,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    ResetStarts,
    ResetEnds,
    AcceptCommand,
    RunCommand { serial: u64 },
    Interrupt { vector: u16 },
    InjectedEvent { kind: u8 },
    LateCompletions,
    Moderation { cq: u32 },
    Qp { slot: u32 },
}

pub(crate) struct Device<'a> {
    config: &'a CardConfig,
    chance: &'a mut Chance,
    log: &'a mut Log,
    chip: &'a mut Chip,
    hca: &'a mut Hca,
    bus: &'a mut dyn Bus,
    adapter: Adapter<'a>,
    now: Nanos,
}

impl Card {
    pub(crate) fn new(card: CardId, config: CardConfig) -> Self {
        Self {
            chance: Chance::new(config.seed, config.faults),
            log: Log {
                card,
                violations: Vec::new(),
                trace: Trace::default(),
                counts: Counts::default(),
            },
            chip: Chip::default(),
            hca: Hca::default(),
            config,
        }
    }

    /// The card's settings.
    pub fn config(&self) -> &CardConfig {
        &self.config
    }

    /// The features that drivers have used.
    pub fn trace(&self) -> &Trace {
        &self.log.trace
    }

    /// Bus transactions, commands and packets so far.
    pub fn counts(&self) -> Counts {
        self.log.counts
    }

    /// The faults injected so far.
    pub fn fault_counts(&self) -> FaultCounts {
        self.chance.counts
    }

    /// Whether the card holds none of the host's memory and has no command left to run, so that it
    /// will do no more DMA.
    pub fn is_quiet(&self) -> bool {
        self.chip.firmware.holds_nothing() && self.chip.commands.is_idle()
    }

    /// How many QPs, CQs, SRQs, EQs and memory regions exist.
    pub fn object_count(&self) -> usize {
        self.hca.objects.count()
    }

    pub(crate) fn config_mut(&mut self) -> &mut CardConfig {
        &mut self.config
    }

    pub(crate) fn take_violations(&mut self) -> Vec<Violation> {
        std::mem::take(&mut self.log.violations)
    }

    pub(crate) fn deadline(&self) -> Option<Nanos> {
        if self.chip.doorbells.is_ringing() {
            return Some(0);
        }
        let timer = self.chip.timers.first().map(|&(due, _)| due);
        timer.into_iter().chain(self.hca.transport.deadline()).min()
    }

    pub(crate) fn device<'a>(
        &'a mut self,
        bus: &'a mut dyn Bus,
        adapter: Adapter<'a>,
        now: Nanos,
    ) -> Device<'a> {
        let Self {
            config,
            chance,
            log,
            chip,
            hca,
        } = self;
        Device {
            config,
            chance,
            log,
            chip,
            hca,
            bus,
            adapter,
            now,
        }
    }
}

impl Device<'_> {
    /// Does what is due. Returns whether that may have given another card something to do.
    pub fn step(&mut self) -> bool {
        let mut worked = self.answer_doorbells();
        while let Some(&(due, timer)) = self.chip.timers.first()
            && due <= self.now
        {
            self.chip.timers.pop_first();
            self.expire(timer);
            worked = true;
        }
        worked |= self.report_port_events();
        worked |= self.receive_packets();
        worked | self.transmit()
    }

    pub fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::Fatal => self.die(),
            Fault::FailCommand { opcode, status } => self.chance.plan(opcode, Fate::Failed(status)),
            Fault::LoseCommand { opcode } => {
                self.chance.plan(opcode, Fate::Lost { takes_effect: true });
            }
            Fault::SlowCommand { opcode, delay } => self.chance.plan(opcode, Fate::Slow(delay)),
            Fault::Event { kind } => _ = self.start_timer(0, Timer::InjectedEvent { kind }),
            Fault::Calm => self.chance.calm_down(),
            Fault::Rates(rates) => self.chance.rates = rates,
        }
    }

    fn expire(&mut self, timer: Timer) {
        match timer {
            Timer::ResetStarts => self.start_reset(),
            Timer::ResetEnds => self.chip.health = Health::Running,
            Timer::AcceptCommand => self.accept_command(),
            Timer::RunCommand { serial } => self.run_command(serial),
            Timer::Interrupt { vector } => self.interrupt_now(vector),
            Timer::InjectedEvent { kind } => self.raise_event(kind, 0),
            Timer::LateCompletions => self.release_completions(),
            Timer::Moderation { cq } => self.end_moderation(cq),
            Timer::Qp { slot } => self.expire_qp_timer(slot),
        }
    }

    /// Returns when the timer is due.
    fn start_timer(&mut self, delay: Nanos, timer: Timer) -> Nanos {
        let due = self.now.saturating_add(delay);
        self.chip.timers.insert((due, timer));
        due
    }

    fn note(&mut self, usage: Usage) {
        self.log.trace.note(usage);
    }

    #[cold]
    fn record(&mut self, rule: Rule, detail: String) {
        let Log {
            card, violations, ..
        } = self.log;
        if violations.len() < VIOLATIONS_KEPT {
            violations.push(Violation {
                card: *card,
                time: self.now,
                rule: rule as u8,
                detail,
            });
        }
    }
}
