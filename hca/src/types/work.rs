//! Work requests and their completions.

use super::{Ah, Qp};
use crate::ib::{Lid, Qkey, Qpn, Rkey};
use crate::{Buffer, Id};

/// A place in a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub rkey: Rkey,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    Send,
    SendImmediate(u32),
    /// `pkey_index` counts only on QP1, where some cards take only the QP's own.
    Datagram {
        ah: Id<Ah>,
        qpn: Qpn,
        qkey: Qkey,
        pkey_index: u16,
    },
    Write(Remote),
    WriteImmediate(Remote, u32),
    /// Fills the buffer's window.
    Read(Remote),
    /// The old value goes to an 8-byte buffer, as the card writes it: see [`Done::Atomic`].
    FetchAdd(Remote, u64),
    CompareSwap {
        remote: Remote,
        compare: u64,
        swap: u64,
    },
}

#[derive(Debug, Default)]
pub enum Payload<'a, 'm> {
    #[default]
    Empty,
    /// Copied into the request.
    Inline(&'a [u8]),
    /// Each segment's window, in order.
    Buffer(Buffer<'m>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendFlags(u8);

impl SendFlags {
    pub const NONE: Self = Self(0);
    /// Report success too. Without it, the buffer goes to its pool when a later completion retires
    /// the request; the driver has the card signal often enough that a queue never jams.
    pub const SIGNAL: Self = Self(1);
    pub const SOLICIT: Self = Self(2);
    /// Wait for earlier reads and atomics.
    pub const FENCE: Self = Self(4);
    /// On an IPoIB QP: the card fills in the IPv4, TCP and UDP checksums.
    pub const CHECKSUM: Self = Self(8);
    /// Copy a buffer into the request, if it is sent or written and is short enough. It still comes
    /// back as any other does.
    pub const INLINE: Self = Self(16);

    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl core::ops::BitOr for SendFlags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Debug)]
pub struct Send<'a, 'm> {
    /// Comes back in the completion.
    pub id: u64,
    pub operation: Operation,
    pub payload: Payload<'a, 'm>,
    pub flags: SendFlags,
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Status {
    #[error("flushed")]
    Flushed,
    #[error("the message is too long for its buffer")]
    LocalLength,
    #[error("local protection error")]
    LocalProtection,
    #[error("the peer found the request invalid")]
    RemoteInvalidRequest,
    #[error("the peer refused access to its memory")]
    RemoteAccess,
    #[error("the peer could not carry out the request")]
    RemoteOperation,
    #[error("the peer did not acknowledge")]
    RetriesExceeded,
    #[error("the peer had no receive posted")]
    RnrRetriesExceeded,
    /// Its length or its kind cannot be true of the request, so the message is lost.
    #[error("the card's completion makes no sense")]
    Garbled,
    #[error("error completion with syndrome {0:#x}")]
    Other(u8),
}

/// Who sent a datagram.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Source {
    pub qpn: Qpn,
    pub lid: Lid,
    pub sl: u8,
    pub path_bits: u8,
    pub pkey_index: u16,
    /// If true, `Buffer::retreat(GRH_LEN)` uncovers the global route header; if false, zeros.
    pub has_grh: bool,
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Done {
    /// A send or an RDMA write.
    Sent,
    Read,
    /// The buffer holds the old value, little-endian.
    Atomic,
    /// The buffer's window is the message.
    Received {
        immediate: Option<u32>,
    },
    /// The buffer's window is the payload. `checksum_ok`: the card checked IP's and TCP's or UDP's.
    Datagram {
        source: Source,
        checksum_ok: bool,
    },
    /// A peer wrote `len` bytes to a region; the buffer is empty.
    Written {
        immediate: u32,
        len: u32,
    },
    /// Reported whether or not the request was signalled.
    SendFailed(Status),
    /// The buffer is empty.
    ReceiveFailed(Status),
}

#[derive(Debug)]
pub struct Completion<'m> {
    pub qp: Id<Qp>,
    /// The token in the QP's tag.
    pub token: u64,
    /// A send's id. A receive is known by its buffer's cookie.
    pub id: u64,
    pub done: Done,
    pub buffer: Option<Buffer<'m>>,
}

/// What a poll has appended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    Nothing,
    Successes,
    /// Among them is a request that failed.
    Failure,
}
