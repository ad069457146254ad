//! What happens between two rounds of the node: console output moves, and the processor halts.

use ironband_hca::{Duration, Instant};

use crate::{
    clock::Clock,
    console::{self, Backlog},
    cpu::interrupts::{self, ALARM, ROUND},
};

/// How often input is looked at when it raises no interrupt. A serial port's FIFO fills in 1.4 ms.
const INPUT_POLL: Duration = Duration::from_millis(1);
/// And when it should: ACPI is sometimes wrong about that.
const INPUT_CHECK: Duration = Duration::from_millis(250);
/// About how long a serial port's FIFO takes to empty.
const LINE_POLL: Duration = Duration::from_millis(1);
const NEVER: Instant = Instant::from_micros(u64::MAX);

pub struct Idle {
    clock: &'static Clock,
    sleep_max: Duration,
    /// When the alarm goes off. It is only ever brought forward, so a busy node seldom sets it.
    alarm: Instant,
}

impl Idle {
    pub fn new(clock: &'static Clock, input_interrupts: bool) -> Self {
        let sleep_max = if input_interrupts {
            INPUT_CHECK
        } else {
            INPUT_POLL
        };
        Self {
            clock,
            sleep_max,
            alarm: NEVER,
        }
    }

    /// Returns at `deadline`, after an interrupt, or sooner. The caller then runs a round.
    #[inline]
    pub fn until(&mut self, deadline: Option<Instant>) {
        let backlog = console::service();
        let now = self.clock.now();
        let deadline = deadline.unwrap_or(NEVER);
        let halts = deadline > now && backlog != Backlog::Drawing;
        let mut wanted = now
            + if backlog == Backlog::Line {
                LINE_POLL
            } else {
                self.sleep_max
            };
        if halts {
            wanted = wanted.min(deadline);
        }
        if ALARM.take() || wanted < self.alarm {
            self.alarm = wanted;
            self.clock.set_alarm(wanted - now);
        }
        if halts {
            interrupts::wait();
        }
        ROUND.take();
    }
}
