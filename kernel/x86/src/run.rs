//! Builds the node, runs it, and ends as it asks.

use core::{
    fmt::{Display, Write},
    mem::MaybeUninit,
    pin::Pin,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    task::{Context, Poll, Waker},
};

use ironband_hca::{Arena, Driver, Instant, OutOfMemory, Pinned, Platform, ReadySet};
use ironband_kernel::{Boot, Ending, Limits, Machine, Node, PciAddress, Runner};

use crate::{
    acpi::Acpi,
    boot::Computer,
    clock::{self, Clock},
    console,
    cpu::interrupts::{INPUT, ROUND},
    embassy, fatal,
    idle::Idle,
    memory,
    notices::Notices,
    pci::{self, Card, Cards, NoCard},
    power::{self, ExitStatus},
    stack,
};

/// The node's pools may take half of the largest piece of RAM, up to this. The rest is for DMA.
const ARENA_BYTES_MAX: u64 = 8 << 30;
const REASON_BYTES_MAX: usize = 160;

static NODE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The RAM that the firmware uses, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// Code, data, boot stack and page tables.
    pub kernel: usize,
    /// The node's pools, tables, futures and stack.
    pub pools: usize,
    /// Rings and buffers, and all that the cards' firmware asks for.
    pub dma: usize,
}

/// The RAM in use. It stops growing once each card has come up for the first time, unless a
/// card's firmware outgrows its reserve of pages.
pub fn memory_use() -> MemoryUse {
    let kernel = memory::kernel();
    MemoryUse {
        kernel: (kernel.end - kernel.start) as usize,
        pools: NODE_BYTES.load(Relaxed),
        dma: pci::dma_bytes(),
    }
}

struct Pc {
    clock: Clock,
    default_functions: Option<[PciAddress; 2]>,
}

impl Machine for Pc {
    fn now(&self) -> Instant {
        self.clock.now()
    }

    fn nanos(&self) -> u64 {
        self.clock.nanos()
    }

    fn read_byte(&self) -> Option<u8> {
        INPUT.is_raised().then(read_input)?
    }

    fn write_str(&self, text: &str) {
        console::write(text.as_bytes());
    }

    fn default_functions(&self) -> Option<[PciAddress; 2]> {
        self.default_functions
    }

    fn ready_set(&self, tasks: usize) -> Option<ReadySet> {
        let arena = &mut Arena::new(allocate(ReadySet::bytes(tasks), 1));
        Some(ReadySet::new(arena, tasks).unwrap_or_else(|error| cannot_start(error)))
    }
}

/// Memory of the node's that is not in its arena.
fn allocate(bytes: usize, align: usize) -> &'static mut [MaybeUninit<u8>] {
    let memory = memory::allocate(bytes, align).unwrap_or_else(|error| cannot_start(error));
    NODE_BYTES.fetch_add(bytes, Relaxed);
    memory
}

/// Builds a future in memory of its own, so that its size does not count against the stack.
fn pin<F>(make: impl FnOnce() -> F) -> Pinned<F> {
    let arena = &mut Arena::new(allocate(size_of::<F>(), align_of::<F>()));
    Pinned::new(arena, "futures", make).unwrap_or_else(|error| cannot_start(error))
}

#[cold]
#[inline(never)]
fn read_input() -> Option<u8> {
    INPUT.take();
    let byte = console::read()?;
    // There may be more, and it will raise no interrupt of its own.
    INPUT.raise();
    ROUND.raise();
    Some(byte)
}

fn cannot_start(error: impl Display) -> ! {
    if let Some(shortage) = crate::notices::take_shortage() {
        console::println!("{shortage}");
    }
    // A card may have begun its reset, and the stop reaches its configuration space.
    clock::spin_until(Driver::QUIET_TIME.as_millis(), || false);
    fatal::stop(format_args!(
        "cannot start: {error}; check the RAM and the limits"
    ))
}

fn place_card(
    arena: &mut Arena<'static>,
    card: Result<Card, NoCard>,
) -> Result<Result<&'static dyn Platform, &'static str>, OutOfMemory> {
    Ok(match card {
        Ok(card) => Ok(arena.place("the card", card)?),
        Err(reason) => {
            let text = arena.place("a message", heapless::String::<REASON_BYTES_MAX>::new())?;
            let _ = write!(text, "{reason}"); // At worst it is cut short.
            Err(text.as_str())
        }
    })
}

impl Computer {
    /// The settings that came on the command line, for a firmware whose limits depend on them.
    pub fn command_line(&self) -> &'static str {
        self.command_line
    }

    /// Runs a node, with `main` as its application, until it ends.
    pub fn run<E: Display>(
        self,
        limits: &Limits,
        main: impl AsyncFnOnce(Node<'static>) -> Result<(), E>,
    ) -> ! {
        self.drive(limits, |node| node.run_app(pin(|| main(node))))
    }

    /// Runs a node with no application of its own.
    pub fn run_appliance(self) -> ! {
        self.drive(&Limits::DEFAULT, |_| async {})
    }

    fn drive<F: Future<Output = ()>>(
        self,
        limits: &Limits,
        app: impl FnOnce(Node<'static>) -> F,
    ) -> ! {
        let Self {
            acpi,
            clock,
            cards,
            default_functions,
            config,
            command_line,
            input_interrupts,
        } = self;
        let memory = memory::allocate_spare_half(|| limits.buffer_blocks(), ARENA_BYTES_MAX);
        let memory = memory.unwrap_or_else(|error| cannot_start(error));
        let mut pools = Arena::new(memory);
        let arena = &mut pools;
        let build = || {
            let machine = arena.place(
                "the machine",
                Pc {
                    clock: *clock,
                    default_functions,
                },
            )?;
            let mut placed = Cards::new();
            for (address, card) in cards {
                placed.extend([(address, place_card(arena, card)?)]);
            }
            let card_at = |address| {
                let found = placed.iter().find(|(at, _)| *at == address);
                found.map_or(Err("the settings name other cards"), |&(_, card)| card)
            };
            let boot = Boot {
                arena,
                machine,
                card: card_at(None),
                config,
                command_line,
                limits,
            };
            Runner::with_cards(boot, |address| card_at(Some(address)))
        };
        let runner = build().unwrap_or_else(|error| cannot_start(error));
        NODE_BYTES.fetch_add(pools.used(), Relaxed);
        // SAFETY: the arena's memory came from `allocate_spare_half`.
        unsafe { memory::release(pools.into_unused()) };

        let page = memory::PAGE_BYTES as usize;
        let pages = limits.stack_bytes.div_ceil(page).max(1);
        let Err(error) = stack::run_on(allocate(pages.saturating_mul(page), page), || {
            let node = runner.node();
            embassy::attach(node);
            let rounds = pin(|| runner.run(app(node)));
            end(
                run_rounds(node, rounds, Idle::new(clock, input_interrupts)),
                &acpi,
            )
        });
        cannot_start(error)
    }
}

fn run_rounds(
    node: Node<'_>,
    mut rounds: impl Future<Output = Ending> + Unpin,
    mut idle: Idle,
) -> Ending {
    // There is one core, so a wake between rounds comes from an interrupt, which starts a round.
    let mut context = Context::from_waker(Waker::noop());
    let mut notices = Notices::default();
    loop {
        notices.print(node);
        match Pin::new(&mut rounds).poll(&mut context) {
            Poll::Ready(ending) => return ending,
            Poll::Pending => idle.until(node.next_round()),
        }
    }
}

fn end(ending: Ending, acpi: &Acpi) -> ! {
    // The node has stopped the cards, unless one would not answer.
    pci::stop_dma();
    let MemoryUse { kernel, pools, dma } = memory_use();
    defmt::info!(
        "memory: kernel {=usize}, pools {=usize}, DMA {=usize} bytes",
        kernel,
        pools,
        dma
    );
    match ending {
        Ending::Reboot => power::reboot(acpi),
        Ending::Exit { passed: true } => power::exit(ExitStatus::Passed),
        Ending::Exit { passed: false } => power::exit(ExitStatus::Failed),
        _ => power::power_off(acpi),
    }
}
