//! The driver's two doorbell pages (UARs) in BAR 0, and BlueFlame. All are posted writes.
//!
//! A processor may not reach one page with two memory types. So, as in Linux's `mlx5_alloc_bfreg`, one
//! page is written uncached, and the other, for the QPs that use BlueFlame, only with write combining.

use core::cell::Cell;

use super::capabilities::Config;
use super::segment::REGISTERS;
use super::send_ring::BLOCK;
use crate::Platform;
use crate::dma::{PAGE, Region, write_barrier};
use crate::types::{Fault, QpKind};

const ARM_CQ: usize = 0x20;
const ARM_EQ: usize = 0x40;
const UPDATE_EQ: usize = 0x48;
const SEND: usize = 0x800;
/// The card takes the low 24 bits of a consumer index.
pub const INDEX_MASK: u32 = 0x00ff_ffff;

/// Where a QP's send doorbell is.
pub struct SendRegister<'m> {
    platform: &'m dyn Platform,
    /// The half to use next, and the size of a half.
    next: Cell<usize>,
    half_bytes: Cell<usize>,
    /// The longest WQE that can go by BlueFlame; 0 if the page is uncached.
    blueflame_bytes: Cell<usize>,
}

impl<'m> SendRegister<'m> {
    fn new(platform: &'m dyn Platform) -> Self {
        Self {
            platform,
            next: Cell::new(0),
            half_bytes: Cell::new(0),
            blueflame_bytes: Cell::new(0),
        }
    }

    fn place(&self, page: usize, half_bytes: usize, is_combined: bool) {
        self.next.set(page + SEND);
        self.half_bytes.set(half_bytes);
        (self.blueflame_bytes).set(if is_combined { half_bytes } else { 0 });
    }

    /// The number of its page.
    pub fn uar(&self) -> u32 {
        (self.next.get() / PAGE) as u32
    }

    /// `control` is the first 8 bytes of the last WQE, as they are in memory.
    #[inline]
    pub fn ring(&self, control: u64) {
        let offset = self.next_half();
        match self.blueflame_bytes.get() {
            0 => self.platform.write64(REGISTERS, offset, control),
            _ => self.platform.write64_combined(REGISTERS, offset, control),
        }
    }

    #[inline]
    pub fn fits_blueflame(&self, wqe_bytes: usize) -> bool {
        wqe_bytes <= self.blueflame_bytes.get()
    }

    /// Hands the card a whole WQE, which saves it from fetching it.
    #[inline]
    pub fn push_blueflame(&self, wqe: Region<'_>) {
        wqe.write_combined(self.platform, REGISTERS, self.next_half());
    }

    #[inline]
    fn next_half(&self) -> usize {
        self.next.replace(self.next.get() ^ self.half_bytes.get())
    }
}

pub struct Doorbells<'m> {
    platform: &'m dyn Platform,
    /// The offset of the uncached page.
    page: Cell<usize>,
    plain: SendRegister<'m>,
    blueflame: SendRegister<'m>,
    /// Where write combining starts. It only moves down, since a mapping is never taken back.
    combined_from: Cell<usize>,
}

impl<'m> Doorbells<'m> {
    pub fn new(platform: &'m dyn Platform) -> Self {
        Self {
            platform,
            page: Cell::new(0),
            plain: SendRegister::new(platform),
            blueflame: SendRegister::new(platform),
            combined_from: Cell::new(usize::MAX),
        }
    }

    /// Uses BlueFlame if the card and the machine allow. It takes the higher page, because write
    /// combining reaches to the BAR's end.
    pub fn map(&self, config: &Config) -> Result<(), Fault> {
        let [first, second] = config.uars.map(|uar| uar as usize);
        let (low, high) = (first.min(second), first.max(second));
        // The first page holds the initialization segment.
        if low == 0 || high >= self.platform.bar_len(REGISTERS) / PAGE {
            return Err(Fault::NoAnswer("it gave a doorbell page outside BAR 0"));
        }
        let half = Some(config.register_bytes / 2).filter(|&half| half >= BLOCK);
        self.combined_from.update(|from| from.min(high * PAGE));
        let is_combined = config.has_blueflame
            && half.is_some()
            && (self.platform).enable_write_combining(REGISTERS, self.combined_from.get());
        self.page.set(low * PAGE);
        self.plain.place(low * PAGE, half.unwrap_or(0), false);
        (self.blueflame).place(high * PAGE, half.unwrap_or(0), is_combined);
        Ok(())
    }

    /// The page of the EQ and of every CQ.
    pub fn uar(&self) -> u32 {
        self.plain.uar()
    }

    pub fn send_register(&self, kind: QpKind) -> &SendRegister<'m> {
        match kind {
            QpKind::Reliable | QpKind::Datagram => &self.blueflame,
            QpKind::Smi | QpKind::Gsi | QpKind::GsiSender | QpKind::Ipoib => &self.plain,
        }
    }

    /// Asks for an event when the CQ has any entry from `index` on. `sequence` counts its events.
    #[inline]
    pub fn arm_cq(&self, record: Region<'_>, number: u32, sequence: u32, index: u32) {
        const ARM_WORD: usize = 4;
        let word = (sequence & 3) << 28 | index & INDEX_MASK;
        record.put32(ARM_WORD, word);
        write_barrier();
        let value = u64::from(word) << 32 | u64::from(number);
        (self.platform).write64(REGISTERS, self.page.get() + ARM_CQ, value.to_be());
    }

    /// Tells the card how far the EQ has been read, and may ask for one interrupt.
    pub fn ring_eq(&self, number: u8, index: u32, arm: bool) {
        let offset = self.page.get() + if arm { ARM_EQ } else { UPDATE_EQ };
        let value = u32::from(number) << 24 | index & INDEX_MASK;
        self.platform.write32(REGISTERS, offset, value.to_be());
    }
}
