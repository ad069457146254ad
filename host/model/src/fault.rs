//! Faults on demand and by chance.

use std::collections::VecDeque;

use crate::{MILLISECOND, Nanos};

/// How often the card misbehaves. Each chance runs from 0 (never, the default) to 1 (always).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Faults {
    /// A command takes up to `command_delay_max` longer, and later ones overtake it.
    pub slow_command: f64,
    /// A command does nothing and reports an internal error.
    pub failed_command: f64,
    /// A command never completes. Half of these take effect all the same.
    pub lost_command: f64,
    /// A completion, and those behind it, reach memory up to `lateness_max` late.
    pub late_completion: f64,
    /// An interrupt is sent up to `lateness_max` late.
    pub late_interrupt: f64,
    /// The longest delay of a slow command.
    pub command_delay_max: Nanos,
    /// The longest delay of a late completion or interrupt.
    pub lateness_max: Nanos,
}

impl Default for Faults {
    fn default() -> Self {
        Self {
            slow_command: 0.0,
            failed_command: 0.0,
            lost_command: 0.0,
            late_completion: 0.0,
            late_interrupt: 0.0,
            command_delay_max: 500 * MILLISECOND,
            lateness_max: 5 * MILLISECOND,
        }
    }
}

/// Something to do to a card, with [`World::inject`](crate::World::inject).
///
/// A fault in a command waits for the next command with that `opcode`, or for any if it is `None`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Fault {
    /// The firmware dies. The error buffer fills, the links drop, and only a reset helps.
    Fatal,
    /// A command does nothing and returns `status`.
    FailCommand { opcode: Option<u16>, status: u8 },
    /// A command takes effect but never completes.
    LoseCommand { opcode: Option<u16> },
    /// A command takes `delay` longer.
    SlowCommand { opcode: Option<u16>, delay: Nanos },
    /// An asynchronous event of any type, with no data.
    Event { kind: u8 },
    /// Replaces the rates of random faults.
    Rates(Faults),
    /// No more faults: the rates are zero, and faults that wait for a command are forgotten.
    Calm,
}

/// How many faults a card has suffered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FaultCounts {
    pub slow_commands: u64,
    pub failed_commands: u64,
    pub lost_commands: u64,
    pub late_completions: u64,
    pub late_interrupts: u64,
    pub fatal_errors: u64,
}

/// What will become of one command.
#[derive(Clone, Copy)]
pub(crate) enum Fate {
    Normal,
    Slow(Nanos),
    Failed(u8),
    Lost { takes_effect: bool },
}

/// The card's dice.
pub(crate) struct Chance {
    pub rng: fastrand::Rng,
    pub rates: Faults,
    pub counts: FaultCounts,
    planned: VecDeque<(Option<u16>, Fate)>,
}

const INTERNAL_ERROR: u8 = 1;

impl Chance {
    pub fn new(seed: u64, rates: Faults) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            rates,
            counts: FaultCounts::default(),
            planned: VecDeque::new(),
        }
    }

    pub fn plan(&mut self, opcode: Option<u16>, fate: Fate) {
        self.planned.push_back((opcode, fate));
    }

    pub fn calm_down(&mut self) {
        self.rates = Faults::default();
        self.planned.clear();
    }

    pub fn happens(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.rng.f64() < chance
    }

    pub fn command_fate(&mut self, opcode: u16) -> Fate {
        let applies = |(wanted, _): &(Option<u16>, Fate)| wanted.is_none_or(|w| w == opcode);
        let position = self.planned.iter().position(applies);
        let fate = match position.and_then(|at| self.planned.remove(at)) {
            Some((_, fate)) => fate,
            None => self.random_fate(),
        };
        match fate {
            Fate::Normal => {}
            Fate::Slow(_) => self.counts.slow_commands += 1,
            Fate::Failed(_) => self.counts.failed_commands += 1,
            Fate::Lost { .. } => self.counts.lost_commands += 1,
        }
        fate
    }

    fn random_fate(&mut self) -> Fate {
        if self.happens(self.rates.lost_command) {
            Fate::Lost {
                takes_effect: self.rng.bool(),
            }
        } else if self.happens(self.rates.failed_command) {
            Fate::Failed(INTERNAL_ERROR)
        } else if self.happens(self.rates.slow_command) {
            Fate::Slow(self.rng.u64(..=self.rates.command_delay_max))
        } else {
            Fate::Normal
        }
    }

    pub fn completion_delay(&mut self) -> Option<Nanos> {
        let delay = self.lateness(self.rates.late_completion)?;
        self.counts.late_completions += 1;
        Some(delay)
    }

    pub fn interrupt_delay(&mut self) -> Option<Nanos> {
        let delay = self.lateness(self.rates.late_interrupt)?;
        self.counts.late_interrupts += 1;
        Some(delay)
    }

    fn lateness(&mut self, chance: f64) -> Option<Nanos> {
        self.happens(chance)
            .then(|| self.rng.u64(..=self.rates.lateness_max))
    }
}
