//! What passes between a card and the engine: work requests, completions and events.

use ironband_fabric::Packet;

use super::attributes::AddressVector;
use super::checksum::{Checksums, IpStatus};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Operation {
    #[default]
    Nop,
    Write,
    WriteImmediate,
    Send,
    SendImmediate,
    Read,
    CompareSwap,
    FetchAdd,
}

impl Operation {
    /// Whether the responder sends data back.
    pub fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    pub fn has_immediate(self) -> bool {
        matches!(self, Self::SendImmediate | Self::WriteImmediate)
    }
}

/// Host memory that a WQE points to.
#[derive(Clone, Copy)]
pub(crate) struct Pointer {
    pub key: u32,
    pub address: u64,
    pub length: u32,
}

pub(crate) enum Segment {
    Inline(Vec<u8>),
    Pointer(Pointer),
}

impl Segment {
    pub fn length(&self) -> u64 {
        match self {
            Self::Inline(data) => data.len() as u64,
            Self::Pointer(pointer) => pointer.length.into(),
        }
    }
}

/// The peer's memory in an RDMA or atomic operation, and an atomic's operands.
#[derive(Clone, Copy, Default)]
pub(crate) struct Remote {
    pub address: u64,
    pub rkey: u32,
    pub swap_add: u64,
    pub compare: u64,
}

pub(crate) struct Destination {
    pub address: AddressVector,
    pub qp: u32,
    pub qkey: u32,
}

pub(crate) enum Datagram {
    /// The engine gathers the payload and builds the headers.
    Addressed(Destination),
    /// Software built the headers, and the card has gathered and checked the whole packet.
    Built(Packet),
}

#[derive(Default)]
pub(crate) struct SendWqe {
    /// The card's name for it, which comes back in its completion.
    pub index: u32,
    pub operation: Operation,
    pub is_signalled: bool,
    pub is_solicited: bool,
    pub is_fenced: bool,
    /// A datagram goes to this card's own QPs, and not to the wire.
    pub forces_loopback: bool,
    pub checksums: Checksums,
    pub immediate: Option<u32>,
    /// The peer's key that a send on RC invalidates.
    pub invalidate: Option<u32>,
    /// A NOP's work on the card itself, for [`Hca::run_local`](super::Hca::run_local).
    pub local: Option<Vec<u8>>,
    pub remote: Remote,
    /// The peer's SRQ, on XRC.
    pub xrc_srq: Option<u32>,
    /// For a send on a QP that is not connected.
    pub datagram: Option<Datagram>,
    pub segments: Vec<Segment>,
    /// The sum of the segments' lengths.
    pub length: u64,
    /// It cannot be carried out, and will complete with this.
    pub error: Option<Syndrome>,
}

impl SendWqe {
    pub fn pointers(&self) -> impl Iterator<Item = Pointer> {
        self.segments.iter().filter_map(|segment| match segment {
            Segment::Pointer(pointer) => Some(*pointer),
            Segment::Inline(_) => None,
        })
    }
}

pub(crate) struct ReceiveWqe {
    /// The card's name for it, which comes back in its completion.
    pub index: u32,
    /// The PD of its queue, which for an SRQ need not be the QP's.
    pub pd: u32,
    pub pointers: Vec<Pointer>,
}

impl ReceiveWqe {
    pub(super) fn check_room(&self, length: u64) -> Result<(), Syndrome> {
        let lengths = self
            .pointers
            .iter()
            .map(|pointer| u64::from(pointer.length));
        (length <= lengths.sum())
            .then_some(())
            .ok_or(Syndrome::LocalLength)
    }
}

/// Why a work request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Syndrome {
    LocalLength,
    LocalOperation,
    LocalProtection,
    Flushed,
    /// A request to change a key is not allowed.
    Bind,
    BadResponse,
    RemoteInvalidRequest,
    RemoteAccess,
    RemoteOperation,
    RetriesExceeded,
    RnrRetriesExceeded,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Queue {
    Send,
    Receive,
}

/// How a work request ended.
pub(crate) enum Completion {
    Sent { operation: Operation, length: u64 },
    Received(Reception),
    Failed { queue: Queue, syndrome: Syndrome },
}

/// The longest message that a completion can carry.
pub(super) const CARRIED_BYTES_MAX: usize = 32;

/// A message that has used a receive WQE.
pub(crate) struct Reception {
    /// It was an RDMA write with immediate data, and not a send.
    pub is_write: bool,
    /// The opcode in the BTH of its last packet.
    pub opcode: u8,
    pub is_solicited: bool,
    pub length: u64,
    pub immediate: Option<u32>,
    /// Its bytes, if they go in the completion and not in the buffers.
    pub carried: Option<[u8; CARRIED_BYTES_MAX]>,
    /// The key that it has invalidated.
    pub invalidated: Option<u32>,
    /// As the packet has it.
    pub pkey: u16,
    pub remote_qp: u32,
    pub remote_lid: u16,
    pub sl: u8,
    /// The low bits of the LID that it was sent to.
    pub path_bits: u16,
    /// The buffer starts with a GRH. This and the fields below are for datagrams alone.
    pub has_grh: bool,
    pub pkey_index: u16,
    pub ip: Option<IpStatus>,
}

/// An asynchronous event about a QP.
#[derive(Clone, Copy)]
pub(crate) enum Event {
    Established,
    SendQueueDrained,
    Fatal,
    InvalidRequest,
    AccessError,
    LastWqe,
}

/// Something that a card may count. It can count failed work requests from their completions.
#[derive(Clone, Copy)]
pub(crate) enum Counter {
    PacketSent {
        bytes: usize,
    },
    PacketReceived {
        bytes: usize,
    },
    /// A datagram found no receive WQE.
    DatagramDiscarded,
    DuplicateRequest,
    InvalidRequest,
    AccessError,
    RnrNakSent,
    RnrNakReceived,
    SequenceNakSent,
    SequenceNakReceived,
    AckTimeout,
}
