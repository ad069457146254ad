//! What the ACPI tables say about the machine, read once at boot.

mod register;

use acpi::{
    AcpiHandler, AcpiTables, AmlTable, HpetInfo, PhysicalMapping,
    address::AddressSpace,
    fadt::Fadt,
    madt::{Madt, MadtEntry},
    mcfg::{Mcfg, McfgEntry},
    spcr::{Spcr, SpcrInterfaceType},
};
use bitfield::bitfield;
use heapless::Vec;

use crate::{
    logic::aml,
    memory::{self, Access},
};
pub use register::Register;

const IO_APIC_COUNT_MAX: usize = 32;
const ISA_IRQ_COUNT: usize = 16;
pub const SEGMENT_COUNT_MAX: usize = 16;
/// Before this revision the FADT ends short of its boot flags and reset register.
const FADT_REVISION_WITH_FLAGS: u8 = 2;
const HPET_PERIOD_OFFSET: u64 = 0x04;
const HPET_CONFIG_OFFSET: u64 = 0x10;
const HPET_COUNTER_OFFSET: u64 = 0xf0;

bitfield! {
    /// The flags of an interrupt source override. In both fields 3 departs from ISA's default.
    struct Signalling(u16);
    polarity, _: 1, 0;
    trigger, _: 3, 2;
}

pub struct IoApic {
    pub address: u64,
    pub first_line: u32,
}

#[derive(Clone, Copy)]
pub struct IsaRoute {
    pub line: u32,
    pub active_low: bool,
    pub level_triggered: bool,
}

pub struct Hpet {
    pub period_fs: Register<u32>,
    pub config: Register<u32>,
    pub counter: Register<u32>,
}

/// The serial port that the firmware uses as its console.
pub struct SerialConsole {
    pub port: u16,
    pub irq: Option<u8>,
    pub baud: Option<u32>,
}

#[derive(Default)]
pub struct Power {
    /// The SLP_TYP values for power-off, one for each of `control`.
    pub off_types: Option<[u8; 2]>,
    pub control: [Option<Register<u16>>; 2],
    /// Takes the place of `control` on a hardware-reduced machine.
    pub sleep_control: Option<Register<u8>>,
    /// The write that asks the firmware to hand the power registers over.
    pub take_over: Option<(Register<u8>, u8)>,
    pub reset: Option<(Register<u8>, u8)>,
}

#[derive(Default)]
pub struct Acpi {
    pub found: bool,
    pub has_legacy_pic: bool,
    pub has_keyboard_controller: bool,
    pub forbids_msi: bool,
    pub io_apics: Vec<IoApic, IO_APIC_COUNT_MAX>,
    isa_overrides: [Option<IsaRoute>; ISA_IRQ_COUNT],
    pub pci_segments: Vec<McfgEntry, SEGMENT_COUNT_MAX>,
    pub pm_timer: Option<Register<u32>>,
    pub hpet: Option<Hpet>,
    pub serial_console: Option<SerialConsole>,
    pub power: Power,
}

#[derive(Clone)]
struct Window;

impl AcpiHandler for Window {
    unsafe fn map_physical_region<T>(
        &self,
        start: usize,
        bytes: usize,
    ) -> PhysicalMapping<Self, T> {
        // An old table is shorter than the newest layout, to which the crate makes a reference.
        let mapped_bytes = bytes.max(size_of::<T>());
        match memory::map(start as u64, mapped_bytes as u64, Access::ReadOnly) {
            // SAFETY: the pointer maps that physical range, for good.
            Ok(pointer) => unsafe {
                PhysicalMapping::new(start, pointer.cast(), bytes, mapped_bytes, Self)
            },
            Err(error) => crate::fatal::stop(format_args!("cannot map an ACPI table: {error}")),
        }
    }

    fn unmap_physical_region<T>(_: &PhysicalMapping<Self, T>) {}
}

impl Acpi {
    /// Reads the tables. Whatever they lack, or all of it if there are none, is left absent.
    ///
    /// # Safety
    /// `rsdp` must be the boot loader's.
    pub unsafe fn read(rsdp: Option<u64>) -> Self {
        let mut acpi = Self {
            has_legacy_pic: true,
            ..Self::default()
        };
        // SAFETY: the crate checks the signature and checksum of what it finds there.
        let tables = unsafe {
            match rsdp {
                Some(address) => AcpiTables::from_rsdp(Window, address as usize),
                None => AcpiTables::search_for_rsdp_bios(Window),
            }
        };
        let Ok(tables) = tables else { return acpi };
        acpi.found = true;
        if let Ok(fadt) = tables.find_table::<Fadt>() {
            acpi.read_fadt(&fadt);
        }
        if let Ok(madt) = tables.find_table::<Madt>() {
            acpi.read_madt(&madt);
        }
        if let Ok(mcfg) = tables.find_table::<Mcfg>() {
            acpi.pci_segments
                .extend(mcfg.entries().iter().copied().take(SEGMENT_COUNT_MAX));
        }
        acpi.hpet = HpetInfo::new(&tables).ok().and_then(|info| hpet(&info));
        acpi.serial_console = tables
            .find_table::<Spcr>()
            .ok()
            .and_then(|spcr| serial(&spcr));
        let mut code = tables.dsdt().into_iter().chain(tables.ssdts());
        acpi.power.off_types = code.find_map(|table| power_off_types(&table));
        acpi
    }

    pub fn isa_route(&self, irq: u8) -> IsaRoute {
        let default = IsaRoute {
            line: irq.into(),
            active_low: false,
            level_triggered: false,
        };
        self.isa_overrides
            .get(usize::from(irq))
            .copied()
            .flatten()
            .unwrap_or(default)
    }

    fn read_fadt(&mut self, fadt: &Fadt) {
        let (flags, boot_flags) = (fadt.flags, fadt.iapc_boot_arch);
        let has_flags = acpi::AcpiTable::header(fadt).revision >= FADT_REVISION_WITH_FLAGS;
        self.has_keyboard_controller = !has_flags || boot_flags.motherboard_implements_8042();
        self.forbids_msi = has_flags && boot_flags.dont_enable_msi();
        let power = &mut self.power;
        // SAFETY: each address is the table's, for a register of the width that ACPI specifies.
        unsafe {
            if has_flags && flags.supports_system_reset_via_fadt() {
                let register = fadt.reset_register().ok().and_then(|at| Register::new(at));
                power.reset = register.map(|register| (register, fadt.reset_value));
            }
            if flags.system_is_hw_reduced_acpi() {
                let sleep_control = fadt.sleep_control_register().ok().flatten();
                power.sleep_control = sleep_control.and_then(|at| Register::new(at));
                return;
            }
            power.control = [
                fadt.pm1a_control_block().ok(),
                fadt.pm1b_control_block().ok().flatten(),
            ]
            .map(|address| Register::new(address?));
            power.take_over =
                Register::port(fadt.smi_cmd_port.into()).map(|port| (port, fadt.acpi_enable));
            self.pm_timer = fadt
                .pm_timer_block()
                .ok()
                .flatten()
                .and_then(|at| Register::new(at));
        }
    }

    fn read_madt(&mut self, madt: &PhysicalMapping<Window, Madt>) {
        self.has_legacy_pic = madt.get().supports_8259();
        for entry in madt.get().entries() {
            match entry {
                MadtEntry::IoApic(entry) => {
                    let address = entry.io_apic_address.into();
                    let first_line = entry.global_system_interrupt_base;
                    let _ = self.io_apics.push(IoApic {
                        address,
                        first_line,
                    });
                }
                MadtEntry::InterruptSourceOverride(entry) => {
                    let signalling = Signalling(entry.flags);
                    if let Some(slot) = self.isa_overrides.get_mut(usize::from(entry.irq)) {
                        *slot = Some(IsaRoute {
                            line: entry.global_system_interrupt,
                            active_low: signalling.polarity() == 3,
                            level_triggered: signalling.trigger() == 3,
                        });
                    }
                }
                _ => {}
            }
        }
    }
}

fn hpet(info: &HpetInfo) -> Option<Hpet> {
    // SAFETY: the table gives the block's address, and its registers allow 32-bit access.
    let at = |offset| unsafe { Register::memory((info.base_address as u64).checked_add(offset)?) };
    Some(Hpet {
        period_fs: at(HPET_PERIOD_OFFSET)?,
        config: at(HPET_CONFIG_OFFSET)?,
        counter: at(HPET_COUNTER_OFFSET)?,
    })
}

fn serial(spcr: &Spcr) -> Option<SerialConsole> {
    use SpcrInterfaceType::{Full16450, Full16550, Generic16550};
    let address = spcr.base_address()?.ok()?;
    let is_uart = matches!(spcr.interface_type(), Full16550 | Full16450 | Generic16550);
    (is_uart && address.address_space == AddressSpace::SystemIo).then_some(SerialConsole {
        port: address.address.try_into().ok()?,
        irq: spcr.irq(),
        baud: spcr.baud_rate().map(u32::from),
    })
}

fn power_off_types(table: &AmlTable) -> Option<[u8; 2]> {
    let start = table.address as u64;
    // SAFETY: the table lies in memory that the map reserves for ACPI.
    aml::power_off_types(unsafe { memory::map_bytes(start..start + u64::from(table.length)) }.ok()?)
}
