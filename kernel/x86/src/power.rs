//! Power-off, reboot and QEMU's exit port. The caller stops the card first.

use bitfield::bitfield;
use qemu_exit::QEMUExit;
use x86_64::{
    VirtAddr,
    instructions::{interrupts, port::Port, tables::lidt},
    structures::DescriptorTablePointer,
};

use crate::{acpi::Acpi, clock, console, cpu};

/// How long each way of powering off or rebooting gets to take effect.
const EFFECT_MS: u64 = 1000;
const TAKE_OVER_MS: u64 = 3000;
/// Where `-device isa-debug-exit,iobase=0xf4` listens.
const QEMU_EXIT_PORT: u16 = 0xf4;
const KEYBOARD_COMMAND_PORT: u16 = 0x64;
const KEYBOARD_PULSE_RESET: u8 = 0xfe;

/// QEMU's exit status. The device can give only odd ones, and QEMU itself fails with 1.
#[derive(Clone, Copy)]
pub enum ExitStatus {
    Passed = 33,
    Failed = 35,
    Panicked = 37,
}

bitfield! {
    /// A PM1 control register.
    struct Control(u16);
    is_ours, _: 0;
    u8, _, set_sleep_type: 12, 10;
    _, set_sleep: 13;
}

bitfield! {
    /// The sleep control register of a hardware-reduced machine.
    struct SleepControl(u8);
    _, set_sleep_type: 4, 2;
    _, set_sleep: 5;
}

fn await_effect() {
    clock::spin_until(EFFECT_MS, || false);
}

fn prepare() {
    interrupts::disable();
    console::flush();
}

pub fn power_off(acpi: &Acpi) -> ! {
    prepare();
    if let Some(types) = acpi.power.off_types {
        enter_sleep_state(&acpi.power, types);
        await_effect();
    }
    console::println!("ACPI did not power the machine off; it is safe to switch off");
    halt()
}

fn enter_sleep_state(power: &crate::acpi::Power, types: [u8; 2]) {
    if let Some(register) = power.sleep_control {
        let mut control = SleepControl(0);
        control.set_sleep_type(types[0]);
        control.set_sleep(true);
        register.write(control.0);
    }
    if let (Some(register), Some((port, request))) = (power.control[0], power.take_over) {
        let is_ours = || Control(register.read()).is_ours();
        if !is_ours() {
            port.write(request);
            clock::spin_until(TAKE_OVER_MS, is_ours);
        }
    }
    // Some chipsets need the type in place before the write that starts the transition.
    for sleep in [false, true] {
        for (register, sleep_type) in power.control.iter().zip(types) {
            let Some(register) = register else { continue };
            let mut control = Control(register.read());
            control.set_sleep_type(sleep_type);
            control.set_sleep(sleep);
            register.write(control.0);
        }
    }
}

pub fn reboot(acpi: &Acpi) -> ! {
    prepare();
    if let Some((register, value)) = acpi.power.reset {
        register.write(value);
        await_effect();
    }
    if acpi.has_keyboard_controller {
        // SAFETY: ACPI says that the controller is there.
        unsafe { Port::new(KEYBOARD_COMMAND_PORT).write(KEYBOARD_PULSE_RESET) };
        await_effect();
    }
    // SAFETY: with no handlers the breakpoint becomes a triple fault, which resets the processor.
    unsafe {
        lidt(&DescriptorTablePointer {
            limit: 0,
            base: VirtAddr::zero(),
        })
    };
    interrupts::int3();
    cpu::halt_for_good()
}

/// Ends QEMU. On a physical machine the port may be anything, so there this only halts.
pub fn exit(status: ExitStatus) -> ! {
    if !cpu::is_virtual() {
        console::println!("then=exit works only in QEMU; halted");
        halt()
    }
    prepare();
    // SAFETY: the settings asked for this port, and this is a virtual machine.
    unsafe { qemu_exit::X86::new(QEMU_EXIT_PORT, status as u32) }.exit_success()
}

pub fn halt() -> ! {
    prepare();
    cpu::halt_for_good()
}
