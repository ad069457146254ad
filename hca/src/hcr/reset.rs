//! Taking the card, and resetting it.

use crate::pci::{self, retry};
use crate::types::Fault;
use crate::{Bar, Duration, Instant, Platform, Task};

pub const REGISTERS: Bar = Bar(0);
pub const DOORBELLS: Bar = Bar(2);
pub const REGISTERS_BYTES: usize = 1 << 20;

/// Reads 0 once, to whoever takes the card; writing 0 gives it up.
const OWNERSHIP: usize = 0x8_069c;
/// Reads 0 once, and then keeps flash updates out until the reset.
const FLASH_SEMAPHORE: usize = 0xf_03fc;
const RESET: usize = 0xf_0010;

const SEMAPHORE_TIMEOUT: Duration = Duration::from_secs(10);
/// The card may go on answering for a moment after the reset is written, and under vfio-pci its id
/// never goes away, so only time shows that the reset is over.
pub const RESET_QUIET: Duration = Duration::from_secs(1);

/// A card that this driver has taken. Only the driver's task uses it.
pub struct Chip<'m> {
    platform: &'m dyn Platform,
    pub pci: pci::Function<'m>,
    pub model: &'static str,
    has_semaphores: bool,
    /// A reset was written and the card was not seen to come back.
    reset_unfinished: bool,
    /// Of a reset that has been written and not yet waited for.
    quiet_until: Option<Instant>,
}

impl<'m> Chip<'m> {
    /// It starts the first reset, if the card allows that at once.
    pub fn open(platform: &'m dyn Platform, has_semaphores: bool) -> Result<Self, Fault> {
        let model = pci::model(platform)?.name;
        if platform.bar_len(REGISTERS) < REGISTERS_BYTES {
            return Err(Fault::Unsupported(
                "BAR 0 (registers) is unassigned or could not be mapped; turn on \"Above 4G decoding\"",
            ));
        }
        if platform.bar_len(DOORBELLS) == 0 {
            return Err(Fault::Unsupported(
                "BAR 2 (doorbells) is unassigned or could not be mapped; turn on \"Above 4G decoding\", \
                 or turn off SR-IOV in the card",
            ));
        }
        let mut chip = Self {
            platform,
            pci: pci::Function::open(platform),
            model,
            has_semaphores,
            reset_unfinished: false,
            quiet_until: None,
        };
        chip.take_ownership();
        chip.begin_reset();
        Ok(chip)
    }

    /// If it is taken already, a predecessor crashed: nobody else drives this function, and the
    /// reset undoes whatever was left running.
    pub fn take_ownership(&self) {
        if self.has_semaphores {
            self.platform.read32(REGISTERS, OWNERSHIP);
        }
    }

    pub fn release_ownership(&self) {
        if self.has_semaphores && !self.reset_unfinished {
            self.platform.write32(REGISTERS, OWNERSHIP, 0);
        }
    }

    /// After `Ok` the card has forgotten all memory and is not a bus master. Must not be dropped
    /// midway, because the card takes no register access for a while.
    pub async fn reset(&mut self, task: Task<'_>) -> Result<(), Fault> {
        if self.quiet_until.is_none() {
            if self.reset_unfinished {
                self.restore(task).await?;
            }
            retry(task, SEMAPHORE_TIMEOUT, || self.begin_reset()).await;
        }
        let Some(quiet_until) = self.quiet_until.take() else {
            self.pci.forbid_dma();
            return Err(Fault::FlashLocked);
        };
        task.sleep_until(quiet_until).await;
        self.restore(task).await
    }

    /// False while the flash is locked.
    fn begin_reset(&mut self) -> bool {
        let platform = self.platform;
        if self.has_semaphores && platform.read32(REGISTERS, FLASH_SEMAPHORE) != 0 {
            return false;
        }
        self.pci.disable_msix();
        platform.write32(REGISTERS, RESET, 1u32.to_be());
        (self.reset_unfinished, self.quiet_until) = (true, Some(platform.now() + RESET_QUIET));
        true
    }

    async fn restore(&mut self, task: Task<'_>) -> Result<(), Fault> {
        self.pci.restore(task).await?;
        self.reset_unfinished = false;
        Ok(())
    }
}
