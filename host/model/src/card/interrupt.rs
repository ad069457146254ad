//! MSI-X and the legacy interrupt line.

use std::ops::Range;

use super::{Device, Timer};
use crate::{Intx, MSIX_VECTORS};

const ENTRY_BYTES: usize = 16;
const TABLE_BYTES: usize = MSIX_VECTORS as usize * ENTRY_BYTES;
/// The byte of a table entry whose lowest bit masks the vector.
const MASK_BYTE: usize = 12;
pub(super) const MSIX_TABLE: Range<u64> = 0x7c000..0x7c000 + TABLE_BYTES as u64;
pub(super) const MSIX_PENDING: Range<u64> = 0x7d000..0x7d000 + MSIX_VECTORS as u64 / 8;
/// The bit of the 64-bit clear register that lowers the legacy line.
pub(super) const INTERRUPT_PIN: u8 = 16;

pub(super) struct Interrupts {
    table: [u8; TABLE_BYTES],
    pending: u128,
    intx_wanted: bool,
    /// The level that the bus last heard.
    pub intx_level: bool,
}

impl Default for Interrupts {
    fn default() -> Self {
        let table = std::array::from_fn(|at| u8::from(at % ENTRY_BYTES == MASK_BYTE));
        Self {
            table,
            pending: 0,
            intx_wanted: false,
            intx_level: false,
        }
    }
}

impl Interrupts {
    pub fn read_table(&self, offset: u64, data: &mut [u8]) {
        let stored = self.table.iter().skip((offset - MSIX_TABLE.start) as usize);
        data.iter_mut()
            .zip(stored)
            .for_each(|(to, from)| *to = *from);
    }

    pub fn write_table(&mut self, offset: u64, data: &[u8]) {
        let stored = self
            .table
            .iter_mut()
            .skip((offset - MSIX_TABLE.start) as usize);
        stored.zip(data).for_each(|(to, from)| *to = *from);
    }

    pub fn read_pending(&self, offset: u64, data: &mut [u8]) {
        let bits = self.pending.to_le_bytes().into_iter();
        let bits = bits.skip((offset - MSIX_PENDING.start) as usize);
        data.iter_mut().zip(bits).for_each(|(to, from)| *to = from);
    }
}

impl Device<'_> {
    /// Raises an interrupt, perhaps late. `vector` is below [`MSIX_VECTORS`].
    pub(super) fn interrupt(&mut self, vector: u16) {
        match self.chance.interrupt_delay() {
            Some(delay) => _ = self.start_timer(delay, Timer::Interrupt { vector }),
            None => self.interrupt_now(vector),
        }
    }

    pub(super) fn interrupt_now(&mut self, vector: u16) {
        self.log.counts.interrupts += 1;
        if self.chip.pci.msix_is_enabled() {
            self.chip.interrupts.pending |= 1 << vector;
        } else {
            self.chip.interrupts.intx_wanted = true;
        }
        self.update_interrupts();
    }

    pub(super) fn clear_intx(&mut self) {
        self.chip.interrupts.intx_wanted = false;
        self.update_interrupts();
    }

    /// Sends the messages that are no longer masked, and brings the line to its right level.
    pub(super) fn update_interrupts(&mut self) {
        let mut waiting = self.chip.interrupts.pending;
        while waiting != 0 {
            let vector = waiting.trailing_zeros() as u16;
            waiting &= waiting - 1;
            if self.can_send_message(vector) {
                self.chip.interrupts.pending &= !(1 << vector);
                self.bus.interrupt(vector);
            }
        }
        let (pci, interrupts) = (&self.chip.pci, &mut self.chip.interrupts);
        let level = match self.config.intx {
            Intx::Working => {
                interrupts.intx_wanted && !pci.intx_is_disabled() && !pci.msix_is_enabled()
            }
            Intx::Dead => false,
            Intx::Stuck => true,
        };
        if std::mem::replace(&mut interrupts.intx_level, level) != level {
            self.bus.set_intx(level);
        }
    }

    fn can_send_message(&self, vector: u16) -> bool {
        let pci = &self.chip.pci;
        let entry = &self.chip.interrupts.table[usize::from(vector) * ENTRY_BYTES..];
        let masked = pci.msix_is_masked() || entry[MASK_BYTE] & 1 != 0;
        pci.msix_is_enabled()
            && pci.is_bus_master()
            && (self.config.host_emulates_config || !masked)
    }
}
