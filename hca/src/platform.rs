//! All that a driver asks of the machine, for one PCI function.

use core::ptr::NonNull;

use crate::Instant;

/// A base address register, by its index in the configuration header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bar(pub u8);

/// Memory that both the CPU and the card can reach, contiguous for each.
#[derive(Debug)]
pub struct DmaBlock {
    pub cpu: NonNull<u8>,
    /// The address that the card uses.
    pub bus: u64,
    pub len: usize,
}

/// What to put in an MSI-X table entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InterruptMessage {
    pub address: u64,
    pub data: u32,
}

/// One PCI function and the machine around it. No method waits.
///
/// Register values are as a little-endian CPU loads and stores them; the driver swaps bytes.
/// Outside a BAR, reads give all ones and writes do nothing.
///
/// The platforms of one node's cards must share a DMA domain: a block has one bus address, at which
/// every card reaches it. Any buffer then serves any card.
///
/// # Safety
/// A block from [`Self::allocate_dma`] is initialised (to anything), cache-coherent with the card,
/// given out once, and valid for as long as the platform is borrowed and the card can reach it.
/// A register write comes after all earlier writes to DMA memory. An address from
/// [`Self::register_address`] may be written for as long as the platform is borrowed. No method
/// calls back into the driver.
pub unsafe trait Platform {
    /// Reads an aligned dword of configuration space.
    fn config_read(&self, offset: u16) -> u32;
    fn config_write(&self, offset: u16, value: u32);

    /// The mapped size of `bar`, or 0 if it is absent or could not be mapped.
    fn bar_len(&self, bar: Bar) -> usize;
    fn read32(&self, bar: Bar, offset: usize) -> u32;
    fn write32(&self, bar: Bar, offset: usize, value: u32);
    fn write64(&self, bar: Bar, offset: usize, value: u64);
    /// Where a plain store, after a release fence, does all that [`Self::write32`] does. It saves a
    /// call for each send.
    fn register_address(&self, _bar: Bar, _offset: usize) -> Option<NonNull<u32>> {
        None
    }

    /// Maps `bar` from `offset` to its end for write combining. False if the machine cannot.
    fn enable_write_combining(&self, bar: Bar, offset: usize) -> bool;
    /// Writes `lines` in order to a write-combining range, fenced before and after.
    fn write_combined(&self, bar: Bar, offset: usize, lines: &[[u64; 8]]);
    /// The same for one word. Override it if [`Self::write64`] reaches the range with another memory
    /// type.
    fn write64_combined(&self, bar: Bar, offset: usize, value: u64) {
        self.write64(bar, offset, value);
    }

    /// Sets memory aside for good, with both addresses aligned to the power of two `align`.
    /// Called while the node starts and during the card's first bring-up; later only if its firmware
    /// asks for more pages than were set aside.
    fn allocate_dma(&self, len: usize, align: usize) -> Option<DmaBlock>;
    /// For a test platform that checks the card's DMA: a buffer or a page of a ring has become free,
    /// or has been taken. Called only in builds with debug assertions.
    fn note_dma_use(&self, _bus: u64, _len: usize, _in_use: bool) {}

    /// The message that makes the machine run the node, or `None` if it has to poll. The driver
    /// writes the card's MSI-X table itself, after every reset.
    fn interrupt_message(&self) -> Option<InterruptMessage>;
    /// How many times that message has arrived, if the machine counts. With a count, the driver
    /// tests the interrupt and falls back to polling if it never comes.
    fn interrupts_taken(&self) -> Option<u64> {
        None
    }

    fn now(&self) -> Instant;
    /// A number that differs from boot to boot.
    fn seed(&self) -> u64;
}
