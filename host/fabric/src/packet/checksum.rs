//! The two CRCs that end a packet. Both are stored least significant byte first.

use super::headers::{BTH_BYTES, GRH_BYTES, LRH_BYTES};

const VCRC_ALGORITHM: crc::Algorithm<u16> = crc::Algorithm {
    width: 16,
    poly: 0x100b,
    init: 0xffff,
    refin: true,
    refout: true,
    xorout: 0xffff,
    check: 0x0a3d,
    residue: 0xaeb4,
};

static VCRC: crc::Crc<u16, crc::Table<16>> = crc::Crc::<u16, crc::Table<16>>::new(&VCRC_ALGORITHM);

/// The variant CRC of everything before it.
pub(super) fn variant(bytes: &[u8]) -> [u8; 2] {
    VCRC.checksum(bytes).to_le_bytes()
}

/// The invariant CRC of a parsed packet: the fields that a switch or router may change count as
/// ones.
pub(super) fn invariant(body: &[u8], global: bool) -> [u8; 4] {
    let bth = if global {
        LRH_BYTES + GRH_BYTES
    } else {
        LRH_BYTES
    };
    let (head, rest) = body.split_at(bth + BTH_BYTES);
    let mut masked = [0; LRH_BYTES + GRH_BYTES + BTH_BYTES];
    let masked = &mut masked[..head.len()];
    masked.copy_from_slice(head);
    if global {
        masked[..LRH_BYTES].fill(0xff);
        let grh = &mut masked[LRH_BYTES..];
        grh[0] |= 0x0f; // The traffic class and flow label,
        grh[1..4].fill(0xff);
        grh[7] = 0xff; // and the hop limit.
    } else {
        masked[0] |= 0xf0; // The virtual lane.
    }
    masked[bth + 4] = 0xff; // The congestion bits.
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(masked);
    hasher.update(rest);
    hasher.finalize().to_le_bytes()
}
