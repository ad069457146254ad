//! A card's configuration space: bus mastering, MSI-X, and what a reset loses.

use super::models::{ID, VENDOR};
use crate::types::Fault;
use crate::{Bar, Duration, Instant, InterruptMessage, Platform, Task};

const RESET_TIMEOUT: Duration = Duration::from_secs(2);
/// What PCI Express allows a function for its reset, during which it must be left alone.
const FUNCTION_RESET_TIME: Duration = Duration::from_millis(100);
const PENDING_TIMEOUT: Duration = Duration::from_millis(700);
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

const COMMAND: u16 = 0x04;
const CAPABILITIES: u16 = 0x34;
const HEADER_DWORDS: usize = 16;
/// Reading or writing these two dwords reaches the internal registers of some chips.
const GATEWAY: core::ops::Range<u16> = 0x58..0x60;
/// The upper half of a control dword is status, which a write would clear.
const CONTROL_HALF: u32 = 0xffff;

const MEMORY: u32 = 1 << 1;
const BUS_MASTER: u32 = 1 << 2;
const NO_INTX: u32 = 1 << 10;

pub(super) const PCIE: u8 = 0x10;
const DEVICE_CAPABILITIES: u16 = 0x04;
const HAS_FUNCTION_RESET: u32 = 1 << 28;
const DEVICE_CONTROL: u16 = 0x08;
const START_FUNCTION_RESET: u32 = 1 << 15;
const TRANSACTIONS_PENDING: u32 = 1 << 21;
pub(super) const LINK_CONTROL: u16 = 0x10;
/// Only from version 2 of the capability on.
const DEVICE_CONTROL_2: u16 = 0x28;
const MSIX: u8 = 0x11;
const MSIX_ENABLE: u32 = 1 << 31;
const MSIX_MASK_ALL: u32 = 1 << 30;

/// What a reset loses.
struct Saved {
    header: [u32; HEADER_DWORDS],
    /// The offset and value of each control in the PCI Express capability.
    pcie: heapless::Vec<(u16, u32), 3>,
}

pub struct Function<'m> {
    platform: &'m dyn Platform,
    saved: Saved,
    /// Of a function-level reset from which the function has not been seen to come back.
    quiet_until: Option<Instant>,
}

impl<'m> Function<'m> {
    /// Saves the configuration, and turns the BARs on.
    pub fn open(platform: &'m dyn Platform) -> Self {
        let saved = Saved {
            header: core::array::from_fn(|index| platform.config_read(index as u16 * 4)),
            pcie: (capability(platform, PCIE).into_iter())
                .flat_map(|base| {
                    let version = platform.config_read(base) >> 16 & 0xf;
                    let controls = [DEVICE_CONTROL, LINK_CONTROL, DEVICE_CONTROL_2].into_iter();
                    (controls.take(if version < 2 { 2 } else { 3 })).map(move |at| base + at)
                })
                .map(|at| (at, platform.config_read(at) & CONTROL_HALF))
                .collect(),
        };
        let function = Self {
            platform,
            saved,
            quiet_until: None,
        };
        function.set_command(platform.config_read(COMMAND) & BUS_MASTER);
        function
    }

    pub fn allow_dma(&self) {
        self.set_command(BUS_MASTER);
    }

    pub fn forbid_dma(&self) {
        self.set_command(0);
    }

    /// Points vector 0 at `message`. False if the card has no usable MSI-X table.
    pub fn enable_msix(&self, message: InterruptMessage) -> bool {
        let platform = self.platform;
        let Some(base) = capability(platform, MSIX) else {
            return false;
        };
        let table = platform.config_read(base + 4);
        let (bar, offset) = (Bar(table as u8 & 7), (table & !7) as usize);
        let entry = [
            message.address as u32,
            (message.address >> 32) as u32,
            message.data,
            0,
        ];
        if platform.bar_len(bar).saturating_sub(offset) < size_of_val(&entry) {
            return false;
        }
        let control = platform.config_read(base) & !MSIX_MASK_ALL | MSIX_ENABLE;
        platform.config_write(base, control | MSIX_MASK_ALL);
        for (index, word) in entry.into_iter().enumerate() {
            platform.write32(bar, offset + index * 4, word);
        }
        platform.config_write(base, control);
        true
    }

    /// A reset clears the card's enable bit, but not a hypervisor's copy of it. The next enabling
    /// would then seem to change nothing, and would never reach the card.
    pub fn disable_msix(&self) {
        if let Some(base) = capability(self.platform, MSIX) {
            let control = self.platform.config_read(base);
            self.platform.config_write(base, control & !MSIX_ENABLE);
        }
    }

    pub fn has_function_reset(&self) -> bool {
        let offers =
            |base| self.platform.config_read(base + DEVICE_CAPABILITIES) & HAS_FUNCTION_RESET != 0;
        capability(self.platform, PCIE).is_some_and(offers)
    }

    /// Starts what [`Self::reset_function`] ends, unless that would take a wait.
    pub fn begin_function_reset(&mut self) {
        if let Ok(control) = self.silence()
            && self.is_quiet(control)
        {
            self.write_function_reset(control);
        }
    }

    /// Resets this function alone (FLR). After `Ok` it has forgotten all memory and is not a bus
    /// master. Must not be dropped midway.
    pub async fn reset_function(&mut self, task: Task<'_>) -> Result<(), Fault> {
        let quiet_until = match self.quiet_until {
            Some(time) => time,
            None => {
                let control = self.silence()?;
                // A read that is still unanswered after this never will be.
                retry(task, PENDING_TIMEOUT, || self.is_quiet(control)).await;
                self.write_function_reset(control)
            }
        };
        task.sleep_until(quiet_until).await;
        self.restore(task).await?;
        self.quiet_until = None;
        Ok(())
    }

    /// Stops new transactions, and gives the offset of the device control.
    fn silence(&self) -> Result<u16, Fault> {
        let base = capability(self.platform, PCIE);
        let base = base.ok_or(Fault::NoAnswer("its configuration space cannot be read"))?;
        self.forbid_dma();
        self.disable_msix();
        Ok(base + DEVICE_CONTROL)
    }

    fn is_quiet(&self, control: u16) -> bool {
        self.platform.config_read(control) & TRANSACTIONS_PENDING == 0
    }

    /// Gives the time until which the function must be left alone.
    fn write_function_reset(&mut self, control: u16) -> Instant {
        let platform = self.platform;
        let value = platform.config_read(control) & CONTROL_HALF;
        platform.config_write(control, value | START_FUNCTION_RESET);
        *(self.quiet_until).insert(platform.now() + FUNCTION_RESET_TIME)
    }

    /// Waits for the card to come back from a reset, and restores its configuration without DMA.
    pub async fn restore(&self, task: Task<'_>) -> Result<(), Fault> {
        let platform = self.platform;
        if !retry(task, RESET_TIMEOUT, || {
            platform.config_read(ID) as u16 == VENDOR
        })
        .await
        {
            return Err(Fault::NoAnswer("it did not come back after a reset"));
        }
        let header = (0..)
            .step_by(4)
            .zip(self.saved.header)
            .filter(|&(at, _)| at > COMMAND);
        for (offset, value) in self.saved.pcie.iter().copied().chain(header) {
            platform.config_write(offset, value);
        }
        // Last, and always: under vfio-pci this write makes the host restore the real BARs.
        self.forbid_dma();
        Ok(())
    }

    /// INTx stays off: these cards do not mask it properly, so the choice is MSI-X or polling.
    fn set_command(&self, bus_master: u32) {
        let others = self.saved.header[1] & CONTROL_HALF & !BUS_MASTER;
        self.platform
            .config_write(COMMAND, others | MEMORY | NO_INTX | bus_master);
    }
}

pub(super) fn capability(platform: &dyn Platform, id: u8) -> Option<u16> {
    const CAPABILITIES_MAX: usize = 48;
    let mut offset = platform.config_read(CAPABILITIES) as u16 & 0xfc;
    for _ in 0..CAPABILITIES_MAX {
        if usize::from(offset) < HEADER_DWORDS * 4 || GATEWAY.contains(&offset) {
            break;
        }
        let header = platform.config_read(offset);
        if header as u8 == id {
            return Some(offset);
        }
        offset = (header >> 8) as u16 & 0xfc;
    }
    None
}

/// Tries `done` until it says true or `limit` has passed.
pub async fn retry(task: Task<'_>, limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let deadline = task.now() + limit;
    while !done() {
        if task.now() >= deadline {
            return false;
        }
        task.sleep(RETRY_INTERVAL).await;
    }
    true
}
