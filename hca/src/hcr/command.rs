//! Firmware commands, through the command register (HCR).
//!
//! Each of the driver's workers has a [`Channel`] of its own: two mailboxes and one command in
//! flight. Until the EQ exists, and again during shutdown, one channel polls the register; between,
//! commands end with events. A command that times out may still own memory, so its future never
//! ends: it reports a fault, and the card is reset.

use core::cell::Cell;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::layout::command::status::explain;
use super::reset::REGISTERS;
use crate::dma::{PAGE, Region};
use crate::family::{CommandCounts, Worker};
use crate::log::log;
use crate::types::{Fault, FirmwareCommand, Refusal};
use crate::{Duration, Instant, OutOfMemory, Platform};

const CHANNELS: usize = Worker::COUNT;
/// Linux's limit, since a start that is cut short would only be as slow the next time. The slowest
/// command seen on a real card, RUN_FW, takes under 3 s.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// iPXE's limit, for a running card: closes wait for commands.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL_MIN: Duration = Duration::from_micros(20);
const POLL_INTERVAL_MAX: Duration = Duration::from_millis(10);

const REGISTER: usize = 0x8_0680;
const OUTPUT: usize = 0x0c;
const CONTROL: usize = 0x18;
const GO: u32 = 1 << 23;
const EVENT: u32 = 1 << 22;
const TOGGLE: u32 = 1 << 21;
const POLLED_TOKEN: u16 = 0xffff;
const OK: u8 = 0;

#[derive(Clone, Copy)]
pub struct Command {
    name: &'static FirmwareCommand,
    variant: u8,
    modifier: u32,
    input: u64,
    output: u64,
    expected: &'static [u8],
}

impl Command {
    pub fn new(name: &'static FirmwareCommand, modifier: u32) -> Self {
        Self {
            name,
            variant: 0,
            modifier,
            input: 0,
            output: 0,
            expected: &[],
        }
    }

    /// The opcode modifier.
    pub fn variant(self, variant: u8) -> Self {
        Self { variant, ..self }
    }

    /// A plain number, or a mailbox from [`Channel::mailbox`].
    pub fn input(self, input: u64) -> Self {
        Self { input, ..self }
    }

    /// Statuses by which a healthy card says no. They are errors still, but are not counted.
    pub fn expecting(self, expected: &'static [u8]) -> Self {
        Self { expected, ..self }
    }
}

#[derive(Clone, Copy)]
enum Progress {
    Idle,
    Posted { token: u16 },
    Ended { status: u8, output: u64 },
}

struct Mailboxes<'m> {
    input: Region<'m>,
    output: Region<'m>,
    /// The input is zero from here on.
    written: Cell<usize>,
    progress: Cell<Progress>,
}

impl Mailboxes<'_> {
    fn put(&self, bytes: &[u8]) -> u64 {
        let (Self { input, written, .. }, len) = (self, bytes.len());
        let (kept, stale) = (len & !7, written.replace(len.next_multiple_of(8)));
        input.part(kept, stale.saturating_sub(kept)).fill(0);
        input.write(0, bytes);
        input.bus()
    }
}

pub struct Hcr<'m> {
    platform: &'m dyn Platform,
    has_toggle: bool,
    mailboxes: [Mailboxes<'m>; CHANNELS],
    /// The toggle bit that the register shows once it has taken the last command.
    toggle: Cell<u32>,
    pub by_event: Cell<bool>,
    /// From a reset until the card is up.
    pub starting: Cell<bool>,
    pub counts: Cell<CommandCounts>,
}

impl<'m> Hcr<'m> {
    pub fn new(platform: &'m dyn Platform, has_toggle: bool) -> Result<Self, OutOfMemory> {
        let memory = Region::allocate(platform, "command mailboxes", CHANNELS * 2 * PAGE)?;
        Ok(Self {
            platform,
            has_toggle,
            mailboxes: core::array::from_fn(|index| Mailboxes {
                input: memory.part(index * 2 * PAGE, PAGE),
                output: memory.part((index * 2 + 1) * PAGE, PAGE),
                written: Cell::new(PAGE),
                progress: Cell::new(Progress::Idle),
            }),
            toggle: Cell::new(0),
            by_event: Cell::new(false),
            starting: Cell::new(true),
            counts: Cell::default(),
        })
    }

    pub fn channel<'a>(&'a self, worker: Worker<'a>) -> Channel<'a, 'm> {
        Channel { hcr: self, worker }
    }

    pub fn after_reset(&self) {
        self.toggle.set(0);
        self.by_event.set(false);
        self.starting.set(true);
        self.mailboxes
            .iter()
            .for_each(|mailboxes| mailboxes.progress.set(Progress::Idle));
    }

    fn toggle_bit(&self) -> u32 {
        if self.has_toggle { TOGGLE } else { 0 }
    }

    /// The very first command has the short limit, so that a dead card is named soon. If it was
    /// only slow, the next start waits for it.
    fn timeout(&self) -> Duration {
        if self.starting.get() && self.counts.get().posted > 1 {
            START_TIMEOUT
        } else {
            COMMAND_TIMEOUT
        }
    }

    pub fn has_commands_in_flight(&self) -> bool {
        self.mailboxes
            .iter()
            .any(|mailboxes| matches!(mailboxes.progress.get(), Progress::Posted { .. }))
    }

    /// From the DPC. False if no command in flight has this token.
    pub fn end(&self, token: u16, status: u8, output: u64) -> bool {
        let progress = &self.mailboxes[usize::from(token) % CHANNELS].progress;
        let expected = matches!(progress.get(), Progress::Posted { token: ours } if ours == token);
        if expected {
            progress.set(Progress::Ended { status, output });
        }
        expected
    }
}

/// One worker's way to the firmware.
#[derive(Clone, Copy)]
pub struct Channel<'a, 'm> {
    hcr: &'a Hcr<'m>,
    pub worker: Worker<'a>,
}

impl<'a, 'm> Channel<'a, 'm> {
    /// Puts `value` in the input mailbox, with zeros after it, and gives the mailbox's address.
    pub fn mailbox<T: IntoBytes + Immutable + ?Sized>(self, value: &T) -> u64 {
        self.mailboxes().put(value.as_bytes())
    }

    /// Runs a command and gives its immediate output.
    pub async fn run(self, command: Command) -> Result<u64, Refusal> {
        let hcr = self.hcr;
        let started = self.worker.now();
        self.register_free(command, started).await;
        let (status, output) = if hcr.by_event.get() {
            self.run_by_event(command).await
        } else {
            self.run_polled(command).await
        };
        let is_refusal = status != OK && !command.expected.contains(&status);
        hcr.counts.update(|counts| CommandCounts {
            refused: counts.refused + u64::from(is_refusal),
            ..counts
        });
        if is_refusal || hcr.starting.get() {
            log!(
                "{=str}/{=u8} {=u32:#x}: status {=u8:#x} after {=u64} us",
                command.name.name,
                command.variant,
                command.modifier,
                status,
                (self.worker.now() - started).as_micros(),
            );
        }
        if status == OK {
            return Ok(output);
        }
        Err(self.refusal(command, status))
    }

    /// Hands the card the object `number`, and gives that number.
    pub async fn give(
        self,
        name: &'static FirmwareCommand,
        number: u32,
        context: &(impl IntoBytes + Immutable),
    ) -> Result<u32, Refusal> {
        let command = Command::new(name, number).input(self.mailbox(context));
        self.run(command).await.map(|_| number)
    }

    /// Runs a command that fills the output mailbox. What it does not write reads as zero.
    pub async fn query<T: FromBytes>(self, command: Command) -> Result<T, Refusal> {
        self.run(self.with_output(command, size_of::<T>())).await?;
        Ok(self.mailboxes().output.read())
    }

    fn with_output(self, command: Command, len: usize) -> Command {
        let output = self.mailboxes().output;
        output.part(0, len).fill(0);
        Command {
            output: output.bus(),
            ..command
        }
    }

    pub fn refusal(self, command: Command, status: u8) -> Refusal {
        Refusal {
            command: command.name,
            status,
            syndrome: 0,
            text: explain(status),
        }
    }

    fn mailboxes(self) -> &'a Mailboxes<'m> {
        &self.hcr.mailboxes[self.worker.index]
    }

    async fn run_by_event(self, command: Command) -> (u8, u64) {
        let progress = &self.mailboxes().progress;
        let token = (self.hcr.counts.get().posted as usize * CHANNELS + self.worker.index) as u16;
        progress.set(Progress::Posted { token });
        self.post(command, token, EVENT);
        let ended = || match progress.get() {
            Progress::Ended { status, output } => Some((status, output)),
            Progress::Idle | Progress::Posted { .. } => None,
        };
        match self
            .worker
            .until_ended(self.worker.now() + self.hcr.timeout(), ended)
            .await
        {
            Ok(outcome) => outcome,
            Err(_) => self.time_out(command).await,
        }
    }

    async fn run_polled(self, command: Command) -> (u8, u64) {
        self.post(command, POLLED_TOKEN, 0);
        let control = self.register_free(command, self.worker.now()).await;
        // The output is not aligned to 8 bytes, so it is read in halves.
        let output = u64::from(self.read(OUTPUT)) << 32 | u64::from(self.read(OUTPUT + 4));
        ((control >> 24) as u8, output)
    }

    /// Waits until the register has taken the last command, and gives its control word. The go bit
    /// alone is not enough: it can read clear before the card has seen the write.
    async fn register_free(self, command: Command, started: Instant) -> u32 {
        loop {
            let control = self.read(CONTROL);
            if control & (GO | self.hcr.toggle_bit()) == self.hcr.toggle.get() {
                return control;
            }
            if control == u32::MAX {
                return self
                    .worker
                    .give_up(Fault::NoAnswer("its registers read as all ones"))
                    .await;
            }
            let waited = self.worker.now() - started;
            if waited >= self.hcr.timeout() {
                return self.time_out(command).await;
            }
            let interval = Duration::from_micros(waited.as_micros() / 4);
            self.worker
                .sleep(interval.clamp(POLL_INTERVAL_MIN, POLL_INTERVAL_MAX))
                .await;
        }
    }

    async fn time_out<T>(self, command: Command) -> T {
        (self.worker.give_up(Fault::CommandTimeout(command.name))).await
    }

    /// Seven 32-bit writes, the control word last.
    fn post(self, command: Command, token: u16, event: u32) {
        let hcr = self.hcr;
        hcr.toggle.update(|toggle| toggle ^ hcr.toggle_bit());
        hcr.counts.update(|counts| CommandCounts {
            posted: counts.posted + 1,
            ..counts
        });
        let operation = u32::from(command.variant) << 12 | u32::from(command.name.opcode);
        let words = [
            (command.input >> 32) as u32,
            command.input as u32,
            command.modifier,
            (command.output >> 32) as u32,
            command.output as u32,
            u32::from(token) << 16,
            GO | event | hcr.toggle.get() | operation,
        ];
        for (offset, word) in (REGISTER..).step_by(4).zip(words) {
            hcr.platform.write32(REGISTERS, offset, word.to_be());
        }
    }

    fn read(self, offset: usize) -> u32 {
        u32::from_be(self.hcr.platform.read32(REGISTERS, REGISTER + offset))
    }
}
