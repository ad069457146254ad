//! Work requests (WQEs), which are runs of 16-byte segments. The order of the stores matters, so
//! these are the offsets of fields, not structures.

use crate::dma::Region;
use crate::family::{Data, Work};
use crate::types::{Operation, QpKind, Remote};

pub const SEGMENT: usize = 16;
/// QP numbers, and other objects' too, have 24 bits.
pub const QPN_MASK: u32 = 0x00ff_ffff;

pub mod opcode {
    pub const WRITE: u8 = 0x08;
    pub const WRITE_IMMEDIATE: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_IMMEDIATE: u8 = 0x0b;
    pub const READ: u8 = 0x10;
    pub const COMPARE_SWAP: u8 = 0x11;
    pub const FETCH_ADD: u8 = 0x12;
}

/// A pointer to a buffer, or the count in front of inline bytes.
pub mod data {
    /// In a pointer, the local key follows it.
    pub const COUNT: usize = 0;
    pub const ADDRESS: usize = 8;

    pub const INLINE: u32 = 1 << 31;
    pub const INLINE_HEADER: usize = 4;
    /// Ends a receive's list early.
    pub const END_LKEY: u32 = 0x100;
}

/// A local key, ready to be stored with a count.
#[derive(Clone, Copy)]
pub struct Lkey(u64);

impl Lkey {
    pub fn new(key: u32) -> Self {
        Self(u64::from(key).to_be())
    }

    /// The first 8 bytes of a pointer. The swaps of the key cancel out when this is stored.
    #[inline]
    pub fn with_count(self, len: u32) -> u64 {
        u64::from(len) << 32 | u64::from_be(self.0)
    }
}

#[inline(always)]
pub fn put_pointer(wqe: Region<'_>, offset: usize, len: u32, lkey: Lkey, address: u64) {
    wqe.put64(offset + data::COUNT, lkey.with_count(len));
    wqe.put64(offset + data::ADDRESS, address);
}

/// Follows the control segment of an RDMA or atomic request; from the start of the WQE.
pub mod remote {
    pub const ADDRESS: usize = 16;
    pub const RKEY: usize = 24;
    pub const END: usize = 32;
    pub const SWAP_OR_ADD: usize = 32;
    pub const COMPARE: usize = 40;
    pub const ATOMIC_END: usize = 48;
}

/// Writes what comes between the control segment and the data of a reliable request. Gives its
/// opcode, where its data starts, and its immediate.
#[inline(always)]
pub fn put_operation(wqe: Region<'_>, operation: &Operation) -> (u8, usize, u32) {
    let put_remote = |Remote { address, rkey }| {
        wqe.put64(remote::ADDRESS, address);
        wqe.put64(remote::RKEY, u64::from(rkey.0) << 32);
        remote::END
    };
    let put_atomic = |target, swap_or_add, compare| {
        put_remote(target);
        wqe.put64(remote::SWAP_OR_ADD, swap_or_add);
        wqe.put64(remote::COMPARE, compare);
        remote::ATOMIC_END
    };
    match *operation {
        Operation::Send | Operation::Datagram { .. } => (opcode::SEND, SEGMENT, 0),
        Operation::SendImmediate(immediate) => (opcode::SEND_IMMEDIATE, SEGMENT, immediate),
        Operation::Write(target) => (opcode::WRITE, put_remote(target), 0),
        Operation::WriteImmediate(target, immediate) => {
            (opcode::WRITE_IMMEDIATE, put_remote(target), immediate)
        }
        Operation::Read(source) => (opcode::READ, put_remote(source), 0),
        Operation::FetchAdd(target, add) => (opcode::FETCH_ADD, put_atomic(target, add, 0), 0),
        Operation::CompareSwap {
            remote,
            compare,
            swap,
        } => (opcode::COMPARE_SWAP, put_atomic(remote, swap, compare), 0),
    }
}

/// BlueFlame pays only when the card then has nothing at all to fetch. See docs/driver.md for why
/// IPoIB's datagrams ring the doorbell.
#[inline]
pub fn suits_blueflame<A>(work: &Work<'_, '_, A>, kind: QpKind) -> bool {
    work.alone
        && (work.destination.is_none() || kind != QpKind::Ipoib)
        && (matches!(work.data, Data::Inline([_, ..]))
            || matches!(work.operation, Operation::Read(_)))
}

/// How many segments hold a WQE of `len` bytes.
#[inline]
pub fn segments(len: usize) -> u32 {
    // It cannot overflow, which `div_ceil` would spend instructions on.
    ((len + SEGMENT - 1) >> SEGMENT.ilog2()) as u32
}

#[inline]
pub fn flag(condition: bool, bits: u32) -> u32 {
    if condition { bits } else { 0 }
}
