//! The end after a panic, an exception or a machine that cannot be set up. Any context may call it.

use core::{
    fmt,
    panic::PanicInfo,
    sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
};

use crate::{
    console, cpu, pci,
    power::{self, ExitStatus},
};

static EXITS_QEMU: AtomicBool = AtomicBool::new(false);

/// Makes a fatal error end QEMU, where otherwise the machine halts with the report on show.
pub fn exit_qemu_when_stopped() {
    EXITS_QEMU.store(true, Relaxed);
}

pub fn stop(report: fmt::Arguments<'_>) -> ! {
    static DEPTH: AtomicU8 = AtomicU8::new(0);
    x86_64::instructions::interrupts::disable();
    // SAFETY: there is one processor, and whatever held the console will never run again.
    unsafe { console::seize() };
    match DEPTH.fetch_add(1, Relaxed) {
        0 => {
            console::println!("\npanic: {report}");
            pci::stop_dma();
        }
        1 => console::println!("\npanic: another while reporting the first"),
        _ => cpu::halt_for_good(),
    }
    if EXITS_QEMU.load(Relaxed) {
        power::exit(ExitStatus::Panicked)
    } else {
        power::halt()
    }
}

#[panic_handler]
fn panic(info: &PanicInfo<'_>) -> ! {
    match info.location() {
        Some(location) => stop(format_args!("{}, at {location}", info.message())),
        None => stop(format_args!("{}", info.message())),
    }
}

#[defmt::panic_handler]
fn defmt_panic() -> ! {
    stop(format_args!(
        "a defmt assertion failed; boot with defmt=on to see which"
    ))
}
