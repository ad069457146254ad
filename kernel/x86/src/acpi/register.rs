//! A register that ACPI describes, in I/O space or in memory.

use core::ptr::NonNull;

use x86_64::instructions::port::{Port, PortRead, PortWrite};

use crate::{
    logic::acpi::Address,
    memory::{self, Access},
};

/// A register as wide as `T`.
#[derive(Clone, Copy)]
pub struct Register<T>(Place<T>);

#[derive(Clone, Copy)]
enum Place<T> {
    Port(u16),
    Memory(NonNull<T>),
}

impl<T: PortRead + PortWrite> Register<T> {
    /// # Safety
    /// ACPI must have given this address for a register of this width.
    pub(super) unsafe fn new(address: Address) -> Option<Self> {
        let bytes = size_of::<T>() as u64;
        Some(Self(match address {
            Address::Port(port) => Place::Port(port.try_into().ok()?),
            Address::Memory(at) if at.is_multiple_of(bytes) => {
                Place::Memory(memory::map(at, bytes, Access::Uncached).ok()?.cast())
            }
            Address::Memory(_) => return None,
        }))
    }

    pub fn read(&self) -> T {
        // SAFETY: the constructor's caller vouched for the register; it is mapped and aligned.
        unsafe {
            match self.0 {
                Place::Port(port) => Port::new(port).read(),
                Place::Memory(pointer) => pointer.read_volatile(),
            }
        }
    }

    pub fn write(&self, value: T) {
        // SAFETY: as in `read`.
        unsafe {
            match self.0 {
                Place::Port(port) => Port::new(port).write(value),
                Place::Memory(pointer) => pointer.write_volatile(value),
            }
        }
    }
}
