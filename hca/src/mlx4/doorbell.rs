//! The doorbells in BAR 2, and BlueFlame. All are posted writes.

use core::cell::Cell;
use core::ptr::NonNull;

use super::layout::entry::wqe::CHUNK;
use crate::Platform;
use crate::dma::{PAGE, Region, write_barrier};
use crate::hcr::reset::DOORBELLS;
use crate::hcr::wqe::arm_request;

/// The page that all QPs and CQs ring. Those below it are for EQs only.
pub const UAR: u16 = 128;
pub const EQS_PER_UAR: u32 = 4;
const SEND: usize = UAR as usize * PAGE + 0x14;
const ARM_CQ: usize = UAR as usize * PAGE + 0x20;
/// The card takes the low 24 bits of a consumer index.
pub const INDEX_MASK: u32 = 0x00ff_ffff;

pub struct Doorbells<'m> {
    platform: &'m dyn Platform,
    /// The doorbell for sends, if the machine lets it be written directly.
    send_register: Cell<Option<NonNull<u32>>>,
    /// The half of the BlueFlame register to use next.
    blueflame: Cell<usize>,
    /// The size of a half, which is also the longest WQE that fits; 0 without BlueFlame.
    blueflame_bytes: Cell<usize>,
}

impl<'m> Doorbells<'m> {
    pub fn new(platform: &'m dyn Platform) -> Self {
        Self {
            platform,
            send_register: Cell::new(None),
            blueflame: Cell::new(0),
            blueflame_bytes: Cell::new(0),
        }
    }

    /// Uses BlueFlame if the card and the machine allow. Its pages follow the `uar_bytes` of
    /// doorbell pages, one for each.
    pub fn map(&self, uar_bytes: usize, register_bytes: Option<u32>) {
        let register = self.platform.register_address(DOORBELLS, SEND);
        self.send_register.set(register);
        self.blueflame.set(uar_bytes + usize::from(UAR) * PAGE);
        let mapped = self.platform.bar_len(DOORBELLS) >= self.blueflame.get() + PAGE;
        let half = register_bytes
            .map(|bytes| bytes as usize)
            .filter(|bytes| mapped && (2 * CHUNK..=PAGE).contains(bytes))
            .filter(|_| self.platform.enable_write_combining(DOORBELLS, uar_bytes))
            .map_or(0, |bytes| bytes / 2);
        self.blueflame_bytes.set(half);
    }

    /// `number` is the QP's, above the low byte.
    #[inline]
    pub fn ring_send(&self, number: u32) {
        let value = number.to_be();
        write_barrier();
        match self.send_register.get() {
            // SAFETY: the platform gave this address for the register.
            Some(register) => unsafe { register.write_volatile(value) },
            None => self.platform.write32(DOORBELLS, SEND, value),
        }
    }

    #[inline]
    pub fn fits_blueflame(&self, wqe_bytes: usize) -> bool {
        wqe_bytes <= self.blueflame_bytes.get()
    }

    /// Hands the card a whole WQE, which saves it from fetching it.
    #[inline]
    pub fn push_blueflame(&self, wqe: Region<'_>) {
        let half = self.blueflame.get();
        self.blueflame.set(half ^ self.blueflame_bytes.get());
        wqe.write_combined(self.platform, DOORBELLS, half);
    }

    /// Asks for an event when the CQ has any entry from `index` on. It has had `events` so far.
    #[inline]
    pub fn arm_cq(&self, record: Region<'_>, number: u32, events: u32, index: u32) {
        const ARM_WORD: usize = 4;
        let (command, index) = (arm_request(events), index & INDEX_MASK);
        record.put32(ARM_WORD, command | index);
        write_barrier();
        let value = u64::from(command | number) << 32 | u64::from(index);
        self.platform.write64(DOORBELLS, ARM_CQ, value.to_be());
    }

    /// Tells the card how far the EQ has been read, and may ask for one interrupt.
    pub fn ring_eq(&self, number: u32, index: u32, arm: bool) {
        let (page, place) = (number / EQS_PER_UAR, number % EQS_PER_UAR);
        let offset = page as usize * PAGE + 0x800 + place as usize * 8;
        let value = u32::from(arm) << 31 | index & INDEX_MASK;
        self.platform.write32(DOORBELLS, offset, value.to_be());
    }
}
