//! A register that ACPI describes, in I/O space or in memory.

use core::ptr::NonNull;

use acpi::address::{AddressSpace, GenericAddress};
use x86_64::instructions::port::{Port, PortRead, PortWrite};

use crate::memory::{self, Access};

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
    pub(super) unsafe fn new(address: GenericAddress) -> Option<Self> {
        // SAFETY: passed on to the caller.
        unsafe {
            match address.address_space {
                AddressSpace::SystemIo => Self::port(address.address),
                AddressSpace::SystemMemory => Self::memory(address.address),
                _ => None,
            }
        }
    }

    /// # Safety
    /// As for [`Self::new`].
    pub(super) unsafe fn port(port: u64) -> Option<Self> {
        u16::try_from(port)
            .ok()
            .filter(|&port| port != 0)
            .map(|port| Self(Place::Port(port)))
    }

    /// # Safety
    /// As for [`Self::new`].
    pub(super) unsafe fn memory(address: u64) -> Option<Self> {
        let bytes = size_of::<T>() as u64;
        if address == 0 || !address.is_multiple_of(bytes) {
            return None;
        }
        Some(Self(Place::Memory(
            memory::map(address, bytes, Access::Uncached).ok()?.cast(),
        )))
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
