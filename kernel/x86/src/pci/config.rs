//! PCI configuration space, by I/O port or memory-mapped.

use core::ops::RangeInclusive;

use heapless::Vec;
use pci_types::{CommandRegister, ConfigRegionAccess, PciAddress, PciHeader};
use x86_64::instructions::port::Port;

use crate::acpi::McfgEntry;
use crate::memory::{self, Access};

const BUSES_MAX: usize = 256;
const DEVICES_PER_BUS: u8 = 32;
const FUNCTIONS_PER_DEVICE: u8 = 8;
const MAPPED_FUNCTION_BYTES: u16 = 4096;
const MAPPED_BUS_BYTES: u64 = 1 << 20;
const PORT_FUNCTION_BYTES: u16 = 256;
const ADDRESS_PORT: u16 = 0xcf8;
const DATA_PORT: u16 = 0xcfc;
const PORT_ENABLE: u32 = 1 << 31;
const COMMAND_OFFSET: u16 = 0x04;

/// The buses of a range that have a device, and the way to their configuration space.
#[derive(Clone)]
pub struct Segment {
    number: u16,
    buses: Vec<u8, BUSES_MAX>,
    /// Where bus 0 would be mapped.
    mapped: Option<u64>,
}

/// One function's configuration space.
#[derive(Clone, Copy)]
pub struct Function {
    pub address: PciAddress,
    mapped: Option<u64>,
}

fn routing_id(address: PciAddress) -> u16 {
    u16::from_be_bytes([
        address.bus(),
        address.device() * FUNCTIONS_PER_DEVICE + address.function(),
    ])
}

impl Segment {
    /// Segment 0, if the machine has the ports.
    pub fn by_port() -> Option<Self> {
        let mut address = Port::<u32>::new(ADDRESS_PORT);
        // SAFETY: on a PC this port is the configuration address or nothing's.
        let echoed = unsafe {
            address.write(PORT_ENABLE);
            address.read()
        };
        (echoed == PORT_ENABLE).then(|| Self::scan(0, 0..=u8::MAX, None))
    }

    pub fn map(entry: &McfgEntry) -> Option<Self> {
        let buses = entry.first_bus..=entry.last_bus;
        let skipped = u64::from(entry.first_bus) * MAPPED_BUS_BYTES;
        let start = entry.base.checked_add(skipped)?;
        let bytes = buses.len() as u64 * MAPPED_BUS_BYTES;
        let mapped = memory::map(start, bytes, Access::Uncached).ok()?.as_ptr() as u64;
        Some(Self::scan(
            entry.segment,
            buses,
            Some(mapped.wrapping_sub(skipped)),
        ))
    }

    /// All buses are tried, because a server has several root buses and only AML lists them.
    fn scan(number: u16, range: RangeInclusive<u8>, mapped: Option<u64>) -> Self {
        let buses = Vec::new();
        let empty = Self {
            number,
            buses,
            mapped,
        };
        let has_device = |&bus: &u8| {
            (0..DEVICES_PER_BUS).any(|device| empty.function(bus, device, 0).is_present())
        };
        let buses = range.filter(has_device).collect();
        Self { buses, ..empty }
    }

    /// Every function that is present.
    pub fn functions(&self) -> impl Iterator<Item = Function> {
        let slots = self
            .buses
            .iter()
            .flat_map(|&bus| (0..DEVICES_PER_BUS).map(move |at| (bus, at)));
        slots.flat_map(move |(bus, device)| {
            let first = self.function(bus, device, 0);
            let count = match first.is_present() {
                true if first.header().has_multiple_functions(first) => FUNCTIONS_PER_DEVICE,
                present => present.into(),
            };
            (0..count)
                .map(move |at| self.function(bus, device, at))
                .filter(Function::is_present)
        })
    }

    fn function(&self, bus: u8, device: u8, function: u8) -> Function {
        let address = PciAddress::new(self.number, bus, device, function);
        let offset = u64::from(routing_id(address)) * u64::from(MAPPED_FUNCTION_BYTES);
        Function {
            address,
            mapped: self.mapped.map(|base| base.wrapping_add(offset)),
        }
    }
}

impl Function {
    pub fn header(&self) -> PciHeader {
        PciHeader::new(self.address)
    }

    pub fn is_present(&self) -> bool {
        !matches!(self.header().id(self).0, 0 | u16::MAX)
    }

    /// Leaves the status register beside it alone, where writing a one clears an error.
    pub fn change_command(&self, set: CommandRegister, clear: CommandRegister) {
        let command = self.header().command(self).difference(clear).union(set);
        self.write_dword(COMMAND_OFFSET, command.bits().into());
    }

    fn reaches(&self, offset: u16) -> bool {
        let bytes = if self.mapped.is_some() {
            MAPPED_FUNCTION_BYTES
        } else {
            PORT_FUNCTION_BYTES
        };
        offset < bytes && offset.is_multiple_of(4)
    }

    fn data_port(&self, offset: u16) -> Port<u32> {
        let selector = PORT_ENABLE | u32::from(routing_id(self.address)) << 8 | u32::from(offset);
        // SAFETY: this is the configuration port of every PC, and no interrupt handler uses it.
        unsafe { Port::new(ADDRESS_PORT).write(selector) };
        Port::new(DATA_PORT)
    }

    /// All ones if `offset` is out of reach.
    pub fn read_dword(&self, offset: u16) -> u32 {
        if !self.reaches(offset) {
            return u32::MAX;
        }
        // SAFETY: the offset is aligned, and inside this function's space.
        unsafe {
            match self.mapped {
                Some(base) => ((base + u64::from(offset)) as *const u32).read_volatile(),
                None => self.data_port(offset).read(),
            }
        }
    }

    pub fn write_dword(&self, offset: u16, value: u32) {
        if !self.reaches(offset) {
            return;
        }
        // SAFETY: as in `read_dword`.
        unsafe {
            match self.mapped {
                Some(base) => ((base + u64::from(offset)) as *mut u32).write_volatile(value),
                None => self.data_port(offset).write(value),
            }
        }
    }
}

/// Serves `pci_types`, whose headers are only ever made from this function's own address.
impl ConfigRegionAccess for Function {
    unsafe fn read(&self, _: PciAddress, offset: u16) -> u32 {
        self.read_dword(offset)
    }

    unsafe fn write(&self, _: PciAddress, offset: u16, value: u32) {
        self.write_dword(offset, value);
    }
}
