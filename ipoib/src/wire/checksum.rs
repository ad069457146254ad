//! The Internet checksum (RFC 1071).

/// A running one's complement sum.
///
/// Words are added in the machine's byte order, which the checksum does not depend on, so the
/// result is two bytes in wire order and never a number.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sum(u64);

impl Sum {
    /// Adds `bytes`. Only the last slice of a sum may have an odd length.
    #[inline]
    pub(crate) fn add(self, bytes: &[u8]) -> Self {
        let (blocks, rest) = bytes.as_chunks::<64>();
        let mut wide = u128::from(self.0);
        for block in blocks {
            for word in block.as_chunks::<8>().0 {
                wide += u128::from(u64::from_ne_bytes(*word));
            }
        }
        let (words, rest) = rest.as_chunks::<4>();
        let mut tail: u64 = words
            .iter()
            .map(|word| u64::from(u32::from_ne_bytes(*word)))
            .sum();
        tail += u64::from(match *rest {
            [a] => u32::from_ne_bytes([a, 0, 0, 0]),
            [a, b] => u32::from_ne_bytes([a, b, 0, 0]),
            [a, b, c] => u32::from_ne_bytes([a, b, c, 0]),
            _ => 0,
        });
        wide += u128::from(tail);
        let (low, carry) = (wide as u64).overflowing_add((wide >> 64) as u64);
        Self(low + u64::from(carry))
    }

    /// The sum of a transport pseudo-header. `addresses` is the source, then the destination.
    #[inline]
    pub(crate) fn pseudo_header(addresses: &[u8], protocol: u8, len: u16) -> Self {
        let [high, low] = len.to_be_bytes();
        Self(u32::from_ne_bytes([0, protocol, high, low]).into()).add(addresses)
    }

    /// The sum in 16 bits.
    #[inline]
    pub(crate) fn folded(self) -> [u8; 2] {
        let (sum, carry) = (self.0 as u32).overflowing_add((self.0 >> 32) as u32);
        let sum = sum + u32::from(carry);
        let (sum, carry) = (sum as u16).overflowing_add((sum >> 16) as u16);
        (sum + u16::from(carry)).to_ne_bytes()
    }

    /// What belongs in a checksum field that was zero while it was summed.
    #[inline]
    pub(crate) fn checksum(self) -> [u8; 2] {
        self.folded().map(|byte| !byte)
    }

    /// Whether the summed bytes held their own correct checksum.
    #[inline]
    pub(crate) fn is_valid(self) -> bool {
        self.folded() == [0xff, 0xff]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn by_definition(bytes: &[u8]) -> [u8; 2] {
        let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
        let add = |sum: u32, word: u32| (sum + word) % 0x1_0000 + (sum + word) / 0x1_0000;
        (bytes.chunks(2).map(word).fold(0, add) as u16).to_be_bytes()
    }

    #[test]
    fn carries_out_of_the_largest_packet_are_kept() {
        let ones = [0xff; 65535];
        assert_eq!(Sum::default().add(&ones).folded(), by_definition(&ones));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn any_split_sums_as_the_definition(bytes: Vec<u8>, split in 0usize..50) {
            let (head, tail) = bytes.split_at((split * 2).min(bytes.len() & !1));
            prop_assert_eq!(Sum::default().add(head).add(tail).folded(), by_definition(&bytes));
        }
    }
}
