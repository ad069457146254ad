//! The local APIC, in xAPIC or x2APIC mode. Interrupt handlers may call it.
//!
//! The `x2apic` crate's driver turns x2APIC mode on wherever the processor has it. On a physical
//! machine that is safe only with interrupt remapping, so this one keeps the firmware's choice.

use core::{
    ptr::NonNull,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use bitfield::bitfield;
use volatile::VolatilePtr;
use x86_64::registers::model_specific::Msr;

use super::interrupts::Vector;
use crate::memory::{self, Access};

const MSR_BASE: u32 = 0x1b;
const MSR_X2APIC_FIRST: u32 = 0x800;
const BASE_ADDRESS_MASK: u64 = 0x000f_ffff_ffff_f000;
const XAPIC_BYTES: u64 = 4096;
/// Each xAPIC register takes 16 bytes.
const XAPIC_STRIDE_WORDS: usize = 4;
const XAPIC_ID_SHIFT: u32 = 24;
const SOFTWARE_ENABLE: u32 = 1 << 8;
const MASKED: u32 = 1 << 16;
const DELIVER_AS_NMI: u32 = 4 << 8;
const DIVIDE_BY_ONE: u32 = 0b1011;
/// One for each priority class, which is the most that can be in service at once.
const STALE_INTERRUPTS_MAX: usize = 16;

bitfield! {
    struct Base(u64);
    x2apic, set_x2apic: 10;
    _, set_enabled: 11;
}

#[derive(Clone, Copy)]
enum Register {
    Id = 0x02,
    TaskPriority = 0x08,
    EndOfInterrupt = 0x0b,
    Spurious = 0x0f,
    Timer = 0x32,
    Lint0 = 0x35,
    Lint1 = 0x36,
    Error = 0x37,
    TimerInitial = 0x38,
    TimerCurrent = 0x39,
    TimerDivide = 0x3e,
}

/// The mapped registers in xAPIC mode; null in x2APIC mode.
static XAPIC: AtomicPtr<u32> = AtomicPtr::new(core::ptr::null_mut());

impl Register {
    #[inline]
    fn mapped(self) -> Option<VolatilePtr<'static, u32>> {
        let base = NonNull::new(XAPIC.load(Relaxed))?;
        // SAFETY: `init` mapped the whole register page, uncached and for good.
        Some(unsafe { VolatilePtr::new(base.add(self as usize * XAPIC_STRIDE_WORDS)) })
    }

    fn read(self) -> u32 {
        match self.mapped() {
            Some(register) => register.read(),
            // SAFETY: in x2APIC mode the register exists, and reading it has no effect.
            None => unsafe { Msr::new(MSR_X2APIC_FIRST + self as u32).read() as u32 },
        }
    }

    #[inline]
    fn write(self, value: u32) {
        match self.mapped() {
            Some(register) => register.write(value),
            // SAFETY: in x2APIC mode the register exists, and it governs only interrupts.
            None => unsafe { Msr::new(MSR_X2APIC_FIRST + self as u32).write(value.into()) },
        }
    }
}

pub fn init() -> Result<(), memory::Error> {
    let mut msr = Msr::new(MSR_BASE);
    // SAFETY: every x86-64 processor has this register. x2APIC mode is entered only where it
    // exists, and from the enabled state as the architecture requires.
    let base = unsafe {
        let mut base = Base(msr.read());
        base.set_enabled(true);
        msr.write(base.0);
        if super::is_virtual() && super::features().x2apic() {
            base.set_x2apic(true); // Cheaper for a hypervisor than MMIO.
            msr.write(base.0);
        }
        base
    };
    if !base.x2apic() {
        let page = memory::map(base.0 & BASE_ADDRESS_MASK, XAPIC_BYTES, Access::Uncached)?;
        XAPIC.store(page.as_ptr().cast(), Relaxed);
    }
    Register::Spurious.write(SOFTWARE_ENABLE | Vector::Spurious as u32);
    Register::TaskPriority.write(0);
    Register::Lint0.write(MASKED);
    Register::Lint1.write(DELIVER_AS_NMI);
    Register::Error.write(MASKED | Vector::Spurious as u32);
    Register::TimerInitial.write(0);
    Register::TimerDivide.write(DIVIDE_BY_ONE);
    Register::Timer.write(Vector::Timer as u32);
    // An interrupt that the boot loader left in service would block ours.
    (0..STALE_INTERRUPTS_MAX).for_each(|_| end_of_interrupt());
    Ok(())
}

fn is_x2apic() -> bool {
    XAPIC.load(Relaxed).is_null()
}

pub fn mode_name() -> &'static str {
    if is_x2apic() { "x2APIC" } else { "xAPIC" }
}

/// This processor as the target of an MSI or an I/O APIC, if their eight bits can name it.
pub fn destination() -> Option<u8> {
    let id = Register::Id.read();
    let id = if is_x2apic() {
        id
    } else {
        id >> XAPIC_ID_SHIFT
    };
    u8::try_from(id).ok().filter(|&id| id != u8::MAX)
}

#[inline]
pub fn end_of_interrupt() {
    Register::EndOfInterrupt.write(0);
}

/// Starts the one-shot timer; 0 stops it.
pub fn start_timer(ticks: u32) {
    Register::TimerInitial.write(ticks);
}

pub fn timer_ticks_left() -> u32 {
    Register::TimerCurrent.read()
}
