//! Declares a message as the specification's tables do: each field with its byte, bit and width.
//!
//! CM and SA fields straddle bytes at odd widths, so a `repr(C)` struct would need a bit field type
//! for nearly every word.

use ironband_hca::ib::{Gid, Guid, Lid, Pkey, Psn, Qkey, Qpn, Rate};

/// A value that is `width` bits wide, `at` bits from the start, most significant bit first.
pub(crate) trait Field: Sized {
    const ZERO: Self;

    fn read(bytes: &[u8], at: usize, width: usize) -> Self;
    fn write(&self, bytes: &mut [u8], at: usize, width: usize);
}

/// The bytes that hold a number, and how many bits follow it in the last of them.
#[inline]
fn span(at: usize, width: usize) -> (core::ops::Range<usize>, usize) {
    let end = (at + width).div_ceil(8);
    (at / 8..end, end * 8 - at - width)
}

#[inline]
fn big_endian(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[8 - bytes.len()..].copy_from_slice(bytes);
    u64::from_be_bytes(word)
}

impl Field for u64 {
    const ZERO: Self = 0;

    #[inline]
    fn read(bytes: &[u8], at: usize, width: usize) -> Self {
        let (range, shift) = span(at, width);
        big_endian(&bytes[range]) >> shift & u64::MAX >> (64 - width)
    }

    #[inline]
    fn write(&self, bytes: &mut [u8], at: usize, width: usize) {
        let (range, shift) = span(at, width);
        let bytes = &mut bytes[range];
        let mask = u64::MAX >> (64 - width) << shift;
        let word = big_endian(bytes) & !mask | self << shift & mask;
        bytes.copy_from_slice(&word.to_be_bytes()[8 - bytes.len()..]);
    }
}

impl<const N: usize> Field for [u8; N] {
    const ZERO: Self = [0; N];

    #[inline]
    fn read(bytes: &[u8], at: usize, _: usize) -> Self {
        let mut value = [0; N];
        value.copy_from_slice(&bytes[at / 8..][..N]);
        value
    }

    #[inline]
    fn write(&self, bytes: &mut [u8], at: usize, _: usize) {
        bytes[at / 8..][..N].copy_from_slice(self);
    }
}

/// Makes `$type` a field that is stored as `$inner` is.
macro_rules! field {
    ($type:ty: $inner:ty, $zero:expr, |$raw:ident| $wrap:expr, |$value:ident| $unwrap:expr) => {
        impl $crate::wire::layout::Field for $type {
            const ZERO: Self = $zero;

            #[inline]
            fn read(bytes: &[u8], at: usize, width: usize) -> Self {
                let $raw = <$inner as $crate::wire::layout::Field>::read(bytes, at, width);
                $wrap
            }

            #[inline]
            fn write(&self, bytes: &mut [u8], at: usize, width: usize) {
                let $value = *self;
                <$inner as $crate::wire::layout::Field>::write(&$unwrap, bytes, at, width);
            }
        }
    };
    ($($newtype:ident($inner:ty)),+) => {$(
        $crate::wire::layout::field!(
            $newtype: $inner,
            $newtype(<$inner as $crate::wire::layout::Field>::ZERO),
            |raw| $newtype(raw),
            |value| value.0
        );
    )+};
}
pub(crate) use field;

field!(bool: u64, false, |raw| raw != 0, |value| u64::from(value));
field!(u8: u64, 0, |raw| raw as u8, |value| u64::from(value));
field!(u16: u64, 0, |raw| raw as u16, |value| u64::from(value));
field!(u32: u64, 0, |raw| raw as u32, |value| u64::from(value));
field!(Gid([u8; 16]), Guid(u64), Lid(u16), Pkey(u16));
field!(Psn(u32), Qkey(u32), Qpn(u32), Rate(u8));

/// `struct Name at BASE { field: Type = (byte, bit, width), … }`, with `ZERO`, `read` and `write`.
/// Bytes count from `BASE` within a MAD, and a field that leaves the MAD does not compile.
macro_rules! layout {
    ($(
        $(#[$doc:meta])*
        $visibility:vis struct $name:ident at $base:tt {$(
            $(#[$field_doc:meta])*
            $field:ident: $type:ty = ($byte:expr, $bit:expr, $width:expr),
        )+}
    )+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        $visibility struct $name {
            $($(#[$field_doc])* pub $field: $type,)+
        }

        const _: () = {
            $(assert!($base + $byte + usize::div_ceil($bit + $width, 8) <= ironband_hca::ib::MAD_LEN);)+
        };

        #[allow(dead_code, reason = "some layouts are only read, and some only written")]
        impl $name {
            pub(crate) const ZERO: Self = Self {
                $($field: $crate::wire::layout::Field::ZERO,)+
            };

            pub(crate) fn read(mad: &$crate::wire::mad::Mad) -> Self {
                use $crate::wire::layout::Field;
                Self { $($field: Field::read(mad, ($base + $byte) * 8 + $bit, $width),)+ }
            }

            pub(crate) fn write(&self, mad: &mut $crate::wire::mad::Mad) {
                use $crate::wire::layout::Field;
                $(Field::write(&self.$field, mad, ($base + $byte) * 8 + $bit, $width);)+
            }
        }
    )+};
}
pub(crate) use layout;

#[cfg(test)]
mod tests {
    use super::Field;

    #[test]
    fn a_field_across_bytes_leaves_its_neighbours_alone() {
        let mut bytes = [0xff; 5];
        0x12345u32.write(&mut bytes, 12, 20);
        assert_eq!(bytes, [0xff, 0xf1, 0x23, 0x45, 0xff]);
        assert_eq!(u32::read(&bytes, 12, 20), 0x12345);
    }

    #[test]
    fn a_value_too_wide_is_cut_to_its_field() {
        let mut bytes = [0; 1];
        0xffu8.write(&mut bytes, 5, 2);
        assert_eq!(bytes, [0b0000_0110]);
    }
}
