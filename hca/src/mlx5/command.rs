//! Firmware commands, through the command queue.
//!
//! Each of the driver's workers has a slot of its own, and the commands about pages have the last,
//! since the others may be waiting for pages. Until the EQ exists, and again during shutdown, a slot
//! is polled; between, commands end with events. A command that times out may still own memory, so
//! its future never ends: it reports a fault, and the card is reset.

use core::cell::Cell;
use core::ops::Deref;
use core::sync::atomic::{Ordering, fence};

use super::layout::command::{self, header, register, status};
use super::layout::context::PAGE_LIST;
use super::message::{HEAD_BYTES, Message};
use super::segment::{QueueShape, REGISTERS};
use crate::dma::{PAGE, Region, write_barrier};
use crate::family::{CommandCounts, Worker};
use crate::log::log;
use crate::types::{Fault, FirmwareCommand, Refusal};
use crate::{Duration, OutOfMemory, Platform};

/// The workers' channels, and then the one for pages.
pub const CHANNELS: usize = Worker::COUNT + 1;
/// The longest output, and the longest input that lists no ring's pages.
pub const MESSAGE_BYTES_MAX: usize = HEAD_BYTES + PAGE;
/// Linux's limit.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// iPXE's limit, for a running card: closes wait for commands.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL_MIN: Duration = Duration::from_micros(20);
const POLL_INTERVAL_MAX: Duration = Duration::from_millis(10);
const DOORBELL: usize = 0x18;

mod slot {
    pub const BYTES: usize = 64;
    pub const TYPE: usize = 0x00;
    pub const INPUT_LEN: usize = 0x04;
    pub const INPUT_CHAIN: usize = 0x08;
    pub const INPUT: usize = 0x10;
    pub const OUTPUT: usize = 0x20;
    pub const OUTPUT_CHAIN: usize = 0x30;
    pub const OUTPUT_LEN: usize = 0x38;
    /// The token, the signature, a zero, and the delivery status above the owner bit.
    pub const CONTROL: usize = 0x3c;

    pub const OVER_PCI: u32 = 7 << 24;
    pub const CARD_OWNS: u32 = 1;
}

pub struct Commands<'m> {
    platform: &'m dyn Platform,
    queue: Region<'m>,
    /// Each channel's input blocks and output blocks.
    chains: [(Region<'m>, Region<'m>); CHANNELS],
    shape: Cell<QueueShape>,
    /// A bit for each channel whose command has not been seen to end.
    in_flight: Cell<u32>,
    /// Some command has ended since the node booted.
    has_answered: Cell<bool>,
    pub by_event: Cell<bool>,
    /// From a reset until the card is up.
    pub starting: Cell<bool>,
    pub counts: Cell<CommandCounts>,
}

impl<'m> Commands<'m> {
    /// An input must be able to list the pages of a ring of `ring_bytes_max`.
    pub fn new(platform: &'m dyn Platform, ring_bytes_max: usize) -> Result<Self, OutOfMemory> {
        const NAME: &str = "command mailboxes";
        let listing = PAGE_LIST + ring_bytes_max.div_ceil(PAGE) * size_of::<u64>();
        let input = Message::chain_bytes(listing.max(MESSAGE_BYTES_MAX));
        let output = Message::chain_bytes(MESSAGE_BYTES_MAX);
        let memory = Region::allocate(platform, NAME, (input + output).saturating_mul(CHANNELS))?;
        Ok(Self {
            platform,
            queue: Region::allocate(platform, NAME, PAGE)?,
            chains: core::array::from_fn(|index| {
                let start = index * (input + output);
                (
                    memory.part(start, input),
                    memory.part(start + input, output),
                )
            }),
            shape: Cell::default(),
            in_flight: Cell::new(0),
            has_answered: Cell::new(false),
            by_event: Cell::new(false),
            starting: Cell::new(true),
            counts: Cell::default(),
        })
    }

    /// Empties the queue, and gives its address.
    pub fn prepare(&self, shape: QueueShape) -> u64 {
        self.queue.fill(0);
        self.shape.set(shape);
        self.queue.bus()
    }

    /// Before a reset.
    pub fn abandon(&self) {
        self.in_flight.set(0);
        self.by_event.set(false);
        self.starting.set(true);
    }

    pub fn channel<'a>(&'a self, worker: Worker<'a>) -> Channel<'a, 'm> {
        Channel {
            commands: self,
            worker,
            index: worker.index,
        }
    }

    pub fn has_commands_in_flight(&self) -> bool {
        self.in_flight.get() != 0
    }

    /// From the DPC, with a bit for each slot. The event of a polled command may come when its slot
    /// holds the next, so the owner bit decides.
    pub fn end(&self, slots: u32) {
        for index in 0..CHANNELS {
            if slots >> self.slot_number(index) & 1 != 0 && !self.card_owns(index) {
                self.in_flight.update(|all| all & !(1 << index));
            }
        }
    }

    fn slot_number(&self, index: usize) -> usize {
        match index {
            Worker::COUNT => self.shape.get().slots - 1,
            _ => index,
        }
    }

    fn slot(&self, index: usize) -> Region<'m> {
        let offset = self.slot_number(index) * self.shape.get().stride;
        self.queue.part(offset, slot::BYTES)
    }

    fn card_owns(&self, index: usize) -> bool {
        self.slot(index).get32(slot::CONTROL) & slot::CARD_OWNS != 0
    }

    fn is_first_command(&self) -> bool {
        self.counts.get().posted <= 1
    }

    /// The very first command has the short limit, so that a dead card is named soon. If it was
    /// only slow, the next start waits for it.
    fn timeout(&self) -> Duration {
        if self.starting.get() && !self.is_first_command() {
            START_TIMEOUT
        } else {
            COMMAND_TIMEOUT
        }
    }
}

/// One worker's way to the firmware.
#[derive(Clone, Copy)]
pub struct Channel<'a, 'm> {
    commands: &'a Commands<'m>,
    pub worker: Worker<'a>,
    index: usize,
}

impl<'a, 'm> Channel<'a, 'm> {
    /// Its users take turns.
    pub fn for_pages(self) -> Self {
        let index = Worker::COUNT;
        Self { index, ..self }
    }

    /// Starts an input of `len` bytes. The last output stays as it is until the command is run.
    pub fn begin(self, name: &'static FirmwareCommand, len: usize) -> Command<'a, 'm> {
        let slot = self.commands.slot(self.index);
        let blocks = self.commands.chains[self.index].0;
        let input = Message::new(slot.part(slot::INPUT, HEAD_BYTES), blocks);
        slot.put32(slot::TYPE, slot::OVER_PCI);
        slot.put32(slot::INPUT_LEN, len as u32);
        slot.put64(slot::INPUT_CHAIN, input.clear(len, self.token()));
        input.set(header::OPCODE, name.opcode);
        Command {
            channel: self,
            name,
            input,
            expected: &[],
        }
    }

    /// Starts a command whose input all fits in the slot.
    pub fn short(self, name: &'static FirmwareCommand) -> Command<'a, 'm> {
        self.begin(name, HEAD_BYTES)
    }

    /// Runs a command whose only input is an object's number.
    pub async fn on(self, name: &'static FirmwareCommand, number: u32) -> Result<(), Refusal> {
        let command = self.short(name);
        command.set(header::NUMBER, number);
        command.run().await
    }

    /// Starts a read of a register, or a write. Its data is at [`register::DATA`] both ways.
    pub fn register(self, (id, bytes): (u16, usize), is_read: bool) -> Command<'a, 'm> {
        let command = self.begin(command::ACCESS_REG, register::DATA + bytes);
        command.set(header::MODIFIER, is_read);
        command.set(register::ID, id);
        command
    }

    fn token(self) -> u8 {
        self.index as u8 + 1
    }

    /// Gives the card the slot, whose other words are written.
    fn post(self) {
        let (commands, slot) = (self.commands, self.commands.slot(self.index));
        let control = u32::from(self.token()) << 24 | slot::CARD_OWNS;
        let words = (0..slot::CONTROL).step_by(4).map(|at| slot.get32(at));
        let sum = words.fold(control, |sum, word| sum ^ word).to_be_bytes();
        let signature = sum.into_iter().fold(u8::MAX, |sum, byte| sum ^ byte);
        write_barrier();
        slot.put32(slot::CONTROL, control | u32::from(signature) << 16);
        commands.in_flight.update(|all| all | 1 << self.index);
        commands.counts.update(|counts| CommandCounts {
            posted: counts.posted + 1,
            ..counts
        });
        let bit = 1u32 << commands.slot_number(self.index);
        commands.platform.write32(REGISTERS, DOORBELL, bit.to_be());
    }

    /// False if the command has timed out.
    async fn wait(self) -> bool {
        let (commands, worker, index) = (self.commands, self.worker, self.index);
        let (started, limit) = (worker.now(), commands.timeout());
        if commands.by_event.get() {
            let has_ended = || (commands.in_flight.get() >> index & 1 == 0).then_some(());
            return worker.until_ended(started + limit, has_ended).await.is_ok();
        }
        while commands.card_owns(index) {
            let waited = worker.now() - started;
            if waited >= limit {
                return false;
            }
            let interval = Duration::from_micros(waited.as_micros() / 4);
            (worker.sleep(interval.clamp(POLL_INTERVAL_MIN, POLL_INTERVAL_MAX))).await;
        }
        commands.in_flight.update(|all| all & !(1 << index));
        true
    }
}

/// A command that is being written. It dereferences to its input.
pub struct Command<'a, 'm> {
    channel: Channel<'a, 'm>,
    name: &'static FirmwareCommand,
    input: Message<'m>,
    expected: &'static [u8],
}

impl<'m> Deref for Command<'_, 'm> {
    type Target = Message<'m>;

    fn deref(&self) -> &Message<'m> {
        &self.input
    }
}

impl<'m> Command<'_, 'm> {
    /// Statuses by which a healthy card says no. They are errors still, but are not counted.
    pub fn expecting(self, expected: &'static [u8]) -> Self {
        Self { expected, ..self }
    }

    pub async fn run(&self) -> Result<(), Refusal> {
        self.query(HEAD_BYTES).await.map(drop)
    }

    /// Runs a command that makes an object, and gives its number.
    pub async fn create(&self) -> Result<u32, Refusal> {
        Ok(self.query(HEAD_BYTES).await?.get(header::NUMBER))
    }

    /// Runs a command from [`Channel::register`], whose output is as long as its input.
    pub async fn access(&self) -> Result<Message<'m>, Refusal> {
        let slot = self.channel.commands.slot(self.channel.index);
        let len = slot.get32(slot::INPUT_LEN) as usize;
        self.query(len.min(MESSAGE_BYTES_MAX)).await
    }

    /// Runs it, and gives its `len` bytes of output, which last until the channel runs another.
    pub async fn query(&self, len: usize) -> Result<Message<'m>, Refusal> {
        let Channel {
            commands,
            worker,
            index,
        } = self.channel;
        let (slot, started) = (commands.slot(index), worker.now());
        let output = Message::new(
            slot.part(slot::OUTPUT, HEAD_BYTES),
            commands.chains[index].1,
        );
        slot.put64(slot::OUTPUT_CHAIN, output.clear(len, self.channel.token()));
        slot.put32(slot::OUTPUT_LEN, len as u32);
        self.channel.post();
        if !self.channel.wait().await {
            let fault = match commands.has_answered.get() {
                // Commands travel by DMA, so that is the first thing that blocked DMA stops.
                false => Fault::NoAnswer("its first command timed out; an IOMMU may block its DMA"),
                true => Fault::CommandTimeout(self.name),
            };
            return worker.give_up(fault).await;
        }
        commands.has_answered.set(true);
        fence(Ordering::Acquire);

        let (status, text) = match slot.get32(slot::CONTROL) as u8 >> 1 {
            0 => (
                output.get(header::STATUS) as u8,
                status::explain as fn(_) -> _,
            ),
            delivery => (delivery, status::explain_delivery as fn(_) -> _),
        };
        let syndrome = output.get(header::SYNDROME);
        let is_refusal = status != 0 && !self.expected.contains(&status);
        commands.counts.update(|counts| CommandCounts {
            refused: counts.refused + u64::from(is_refusal),
            ..counts
        });
        if is_refusal || commands.starting.get() {
            log!(
                "{=str}/{=u32}: status {=u8:#x}, syndrome {=u32:#x} after {=u64} us",
                self.name.name,
                self.input.get(header::MODIFIER),
                status,
                syndrome,
                (worker.now() - started).as_micros(),
            );
        }
        match status {
            0 => Ok(output),
            _ => Err(Refusal {
                command: self.name,
                status,
                syndrome,
                text: text(status),
            }),
        }
    }
}
