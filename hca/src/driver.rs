//! The device core joined to a card family. Outside a family, only this file and `families` name one.

use crate::device::{Device, supervisor};
use crate::families::{AnyDevice, with_device};
use crate::family::{Objects, QpSize};
use crate::limits::Limits;
use crate::memory::{Arena, OutOfMemory};
use crate::mlx4::Mlx4;
use crate::mlx5::Mlx5;
use crate::mthca::Mthca;
use crate::pci::{self, FamilyName};
use crate::platform::Platform;
use crate::types::QpKind;
use crate::verbs::Verbs;
use crate::{Duration, Schedule, Task};

/// The driver of one PCI function. Copies name the same driver.
#[derive(Clone, Copy)]
pub struct Driver<'m>(AnyDevice<'m>);

impl<'m> Driver<'m> {
    /// The longest that a card of any family must be left alone once its reset has begun.
    pub const QUIET_TIME: Duration = crate::hcr::reset::RESET_QUIET;

    /// Reads the card's ids, begins its reset, and sets pools and rings aside for its family. Nothing
    /// else touches the card until [`Self::run`]. If that is never to be called, as after an error,
    /// leave the card alone for [`Self::QUIET_TIME`]: it then does no DMA, and has lost its BARs.
    pub fn new(
        arena: &mut Arena<'m>,
        platform: &'m dyn Platform,
        schedule: &'m Schedule,
        limits: &Limits,
    ) -> Result<Self, OutOfMemory> {
        // Every family refuses a function that `model` does not name, and says why.
        let name = pci::model(platform).map_or(FamilyName::Mlx4, |model| model.family);
        Ok(Self(match name {
            FamilyName::Mlx4 => {
                let family = Mlx4::new(arena, platform, limits)?;
                Device::new(arena, platform, schedule, limits, family)?.into()
            }
            FamilyName::Mlx5 => {
                let family = Mlx5::new(arena, platform, limits)?;
                Device::new(arena, platform, schedule, limits, family)?.into()
            }
            FamilyName::Mthca => {
                let family = Mthca::new(arena, platform, limits)?;
                Device::new(arena, platform, schedule, limits, family)?.into()
            }
        }))
    }

    pub fn verbs(self) -> &'m dyn Verbs<'m> {
        with_device!(self.0, |device| device)
    }

    /// The driver's task. Poll it when it is woken, last in a round: a fault makes every id stale,
    /// and the DPC must tell of that before another task runs. It ends after
    /// [`Verbs::shutdown`], when the card does no more DMA.
    ///
    /// # Panics
    /// If it has run before: the card may still hold what that run left.
    pub async fn run(self, task: Task<'_>) {
        with_device!(self.0, |device| supervisor::run(device, task).await);
    }
}

/// The most that any family gives for one of the sizes in [`Objects`].
macro_rules! largest {
    ($size:ident $arguments:tt) => {
        [Mlx4::$size $arguments, Mlx5::$size $arguments, Mthca::$size $arguments]
            .into_iter()
            .fold(0, usize::max)
    };
}

/// What a queue adds to [`Limits::queue_bytes`], on any card that the driver runs.
impl Limits {
    pub fn cq_bytes(entries: u32) -> usize {
        largest!(cq_bytes(entries))
    }

    pub fn srq_bytes(depth: u32, segments: u8) -> usize {
        largest!(srq_bytes(depth, segments))
    }

    /// `receive` is the depth and segments of the QP's own receive queue, if it has one.
    pub fn qp_bytes(
        kind: QpKind,
        send_depth: u32,
        send_segments: u8,
        inline_len: u16,
        receive: Option<(u32, u8)>,
    ) -> usize {
        let size = QpSize {
            kind,
            send_depth,
            send_segments,
            inline_len,
            receive,
        };
        largest!(qp_bytes(&size))
    }
}
