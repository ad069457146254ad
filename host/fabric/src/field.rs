//! Big-endian bit fields, declared by offset and width as the specification's tables give them.

use std::marker::PhantomData;

/// A value that fits a field.
pub(crate) trait Value: Copy {
    fn from_bits(bits: u128) -> Self;
    fn into_bits(self) -> u128;
}

macro_rules! integer_values {
    ($($integer:ty),*) => {$(
        impl Value for $integer {
            fn from_bits(bits: u128) -> Self {
                bits as Self
            }
            fn into_bits(self) -> u128 {
                self.into()
            }
        }
    )*};
}
integer_values!(u8, u16, u32, u64, u128);

impl Value for bool {
    fn from_bits(bits: u128) -> Self {
        bits != 0
    }
    fn into_bits(self) -> u128 {
        self.into()
    }
}

/// A field of a fixed-size record. The caller gives a slice that holds the whole record.
#[derive(Clone, Copy)]
pub(crate) struct Field<T> {
    first_bit: usize,
    bits: usize,
    value: PhantomData<T>,
}

impl<T: Value> Field<T> {
    /// A field as wide as `T`.
    pub const fn at(byte: usize) -> Self {
        Self::bits(byte, 0, size_of::<T>() * 8)
    }

    /// `bits` bits that start `skip` bits below the top of `byte`.
    pub const fn bits(byte: usize, skip: usize, bits: usize) -> Self {
        Self {
            first_bit: byte * 8 + skip,
            bits,
            value: PhantomData,
        }
    }

    /// Entry `index` of an array whose first entry is this field.
    pub const fn nth(self, index: usize) -> Self {
        Self {
            first_bit: self.first_bit + index * self.bits,
            ..self
        }
    }

    /// The same field, for code that treats all of a record's fields alike.
    pub const fn untyped(self) -> Field<u128> {
        Field {
            first_bit: self.first_bit,
            bits: self.bits,
            value: PhantomData,
        }
    }

    pub fn get(self, record: &[u8]) -> T {
        let (bytes, shift, mask) = self.place();
        T::from_bits(load(&record[bytes]) >> shift & mask)
    }

    /// Stores the low bits of `value`.
    pub fn set(self, record: &mut [u8], value: T) {
        let (bytes, shift, mask) = self.place();
        let bytes = &mut record[bytes];
        let merged = load(bytes) & !(mask << shift) | (value.into_bits() & mask) << shift;
        bytes.copy_from_slice(&merged.to_be_bytes()[16 - bytes.len()..]);
    }

    pub fn copy(self, from: &[u8], to: &mut [u8]) {
        self.set(to, self.get(from));
    }

    fn place(self) -> (std::ops::Range<usize>, usize, u128) {
        let end = self.first_bit + self.bits;
        let bytes = self.first_bit / 8..end.div_ceil(8);
        (
            bytes,
            end.wrapping_neg() % 8,
            u128::MAX >> (128 - self.bits),
        )
    }
}

fn load(bytes: &[u8]) -> u128 {
    bytes
        .iter()
        .fold(0, |bits, &byte| bits << 8 | u128::from(byte))
}

#[cfg(test)]
mod tests {
    use super::Field;

    #[test]
    fn field_across_bytes_leaves_its_neighbours() {
        let mut record = [0xff; 4];
        let field = Field::<u32>::bits(0, 4, 20);
        field.set(&mut record, 0xf01_2345);
        assert_eq!(record, [0xf1, 0x23, 0x45, 0xff]);
        assert_eq!(field.get(&record), 0x1_2345);
        assert_eq!(Field::<u8>::bits(0, 0, 4).nth(3).get(&record), 3);
    }
}
