//! The card families, for calls that reach a device without a vtable.

use crate::device::Device;
#[cfg(test)]
use crate::device::tests::fake::Firmware;
use crate::mlx4::Mlx4;
use crate::mlx5::Mlx5;
use crate::mthca::Mthca;

/// A device of any family.
#[derive(Clone, Copy)]
pub enum AnyDevice<'m> {
    Mlx4(&'m Device<'m, Mlx4<'m>>),
    Mlx5(&'m Device<'m, Mlx5<'m>>),
    Mthca(&'m Device<'m, Mthca<'m>>),
    #[cfg(test)]
    Fake(&'m Device<'m, &'m Firmware>),
}

/// Evaluates `$body` with `$device` as the [`Device`] of its own family.
macro_rules! with_device {
    ($any:expr, |$device:ident| $body:expr) => {
        match $any {
            AnyDevice::Mlx4($device) => $body,
            AnyDevice::Mlx5($device) => $body,
            AnyDevice::Mthca($device) => $body,
            #[cfg(test)]
            AnyDevice::Fake($device) => $body,
        }
    };
}
pub(crate) use with_device;

impl<'m> From<&'m Device<'m, Mlx4<'m>>> for AnyDevice<'m> {
    fn from(device: &'m Device<'m, Mlx4<'m>>) -> Self {
        Self::Mlx4(device)
    }
}

impl<'m> From<&'m Device<'m, Mlx5<'m>>> for AnyDevice<'m> {
    fn from(device: &'m Device<'m, Mlx5<'m>>) -> Self {
        Self::Mlx5(device)
    }
}

impl<'m> From<&'m Device<'m, Mthca<'m>>> for AnyDevice<'m> {
    fn from(device: &'m Device<'m, Mthca<'m>>) -> Self {
        Self::Mthca(device)
    }
}

#[cfg(test)]
impl<'m> From<&'m Device<'m, &'m Firmware>> for AnyDevice<'m> {
    fn from(device: &'m Device<'m, &'m Firmware>) -> Self {
        Self::Fake(device)
    }
}
