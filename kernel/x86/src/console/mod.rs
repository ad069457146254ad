//! The operator's console: every serial port, the screen and the keyboard at once. Output is
//! queued, and leaves through [`service`]. Never called from an interrupt.

pub mod frames;
mod keyboard;
mod screen;
mod serial;

use core::{
    fmt,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use heapless::Vec;
use spin::mutex::SpinMutex;

use crate::{acpi::Acpi, logic::handover::Framebuffer};
use keyboard::Keyboard;
use screen::Screen;
use serial::{DEFAULT_BAUD, Serial};

/// COM1 and COM2, with their interrupts. Servers put serial-over-LAN on either.
const LEGACY_PORTS: [(u16, u8); 2] = [(0x3f8, 4), (0x2f8, 3)];
/// Those two, and the one that ACPI names.
const SERIAL_COUNT_MAX: usize = LEGACY_PORTS.len() + 1;
/// The serial ports and the keyboard.
pub const INPUT_COUNT_MAX: usize = SERIAL_COUNT_MAX + 1;

static SERIALS: SpinMutex<Vec<Serial, SERIAL_COUNT_MAX>> = SpinMutex::new(Vec::new());
static SCREEN: SpinMutex<Screen> = SpinMutex::new(Screen::new());
static KEYBOARD: SpinMutex<Option<Keyboard>> = SpinMutex::new(None);
static OUTPUT_WAITING: AtomicBool = AtomicBool::new(false);

macro_rules! println {
    ($($argument:tt)*) => {
        $crate::console::print_line(format_args!($($argument)*))
    };
}
pub(crate) use println;

/// What output is still waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backlog {
    None,
    /// A serial line, which will take more in a millisecond or so.
    Line,
    /// More drawing, which can go on at once.
    Drawing,
}

/// Opens the legacy serial ports, so that even the earliest failure is reported.
pub fn open_early() {
    for (port, irq) in LEGACY_PORTS {
        // SAFETY: on a PC these ports are a UART's or nothing's, and each is opened once.
        SERIALS
            .lock()
            .extend(unsafe { Serial::open(port, Some(irq), DEFAULT_BAUD) });
    }
}

/// # Safety
/// `framebuffer` must be the boot loader's.
pub unsafe fn open_screen(framebuffer: Framebuffer) {
    // SAFETY: passed on to the caller.
    unsafe { SCREEN.lock().open(framebuffer) };
}

/// Opens the keyboard and the serial console that ACPI describes.
pub fn open_described(acpi: &Acpi) {
    if let Some(described) = &acpi.serial_console {
        let mut serials = SERIALS.lock();
        let open = serials
            .iter()
            .position(|serial| serial.port == described.port);
        let irq = open
            .and_then(|index| serials.remove(index).irq)
            .or(described.irq);
        // A rate that the UART cannot make must not cost us the console.
        let baud = described
            .baud
            .filter(|&baud| DEFAULT_BAUD.is_multiple_of(baud));
        let baud = baud.unwrap_or(DEFAULT_BAUD);
        // SAFETY: ACPI says that it is a UART, and its previous owner was just removed.
        serials.extend(unsafe { Serial::open(described.port, irq, baud) });
    }
    if acpi.has_keyboard_controller {
        // SAFETY: ACPI says that it is there.
        *KEYBOARD.lock() = unsafe { Keyboard::open() };
    }
}

/// The ISA interrupt of each input device; `None` for one that has to be polled.
pub fn input_irqs() -> Vec<Option<u8>, INPUT_COUNT_MAX> {
    let keyboard = KEYBOARD.lock().as_ref().map(|_| Some(keyboard::IRQ));
    SERIALS
        .lock()
        .iter()
        .map(|serial| serial.irq)
        .chain(keyboard)
        .collect()
}

pub fn read() -> Option<u8> {
    let from_serial = SERIALS.lock().iter_mut().find_map(Serial::receive);
    from_serial.or_else(|| KEYBOARD.lock().as_mut()?.receive())
}

pub fn write(text: &[u8]) {
    for line in text.split_inclusive(|&byte| byte == b'\n') {
        match line {
            [line @ .., b'\r', b'\n'] | [line @ .., b'\n'] => {
                write_serial(line);
                write_serial(b"\r\n");
            }
            _ => write_serial(line),
        }
    }
    let mut screen = SCREEN.lock();
    text.iter().for_each(|&byte| screen.put(byte));
}

fn write_serial(bytes: &[u8]) {
    for serial in SERIALS.lock().iter_mut() {
        bytes.iter().for_each(|&byte| serial.put(byte));
    }
    OUTPUT_WAITING.store(true, Relaxed);
}

/// For boot and for the end. It waits for the line to leave, which then shows how far a machine came.
pub fn print_line(line: fmt::Arguments<'_>) {
    struct Writer;
    impl fmt::Write for Writer {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            write(text.as_bytes());
            Ok(())
        }
    }
    let _ = fmt::write(&mut Writer, line);
    write(b"\n");
    flush();
}

/// Moves a little of the queued output along, without waiting.
#[inline]
pub fn service() -> Backlog {
    if OUTPUT_WAITING.load(Relaxed) {
        service_waiting()
    } else {
        Backlog::None
    }
}

fn service_waiting() -> Backlog {
    let on_line = SERIALS
        .lock()
        .iter_mut()
        .fold(false, |waiting, serial| serial.send() | waiting);
    let drawing = SCREEN.lock().draw();
    OUTPUT_WAITING.store(on_line || drawing, Relaxed);
    match (drawing, on_line) {
        (true, _) => Backlog::Drawing,
        (false, true) => Backlog::Line,
        (false, false) => Backlog::None,
    }
}

/// Waits until all output has left.
pub fn flush() {
    SERIALS.lock().iter_mut().for_each(Serial::flush);
    while SCREEN.lock().draw() {}
}

/// Takes the console from whatever was using it.
///
/// # Safety
/// That code must never run again.
pub unsafe fn seize() {
    // SAFETY: passed on to the caller.
    unsafe {
        SERIALS.force_unlock();
        SCREEN.force_unlock();
    }
}
