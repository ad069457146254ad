//! Giving queues and regions to the card, and taking them back.
//!
//! An object gets its rings at once, so that requests can be posted, and its number when a worker
//! has created it in the card. `slot` and `pd` are places in the core's pools, below their
//! [`Limits`](crate::Limits). A slot is reused only after its object has been destroyed.

use super::rings::{CompletionRing, ReceiveRing, SendRing, SharedRing};
use super::worker::Worker;
use crate::dma::Region;
use crate::ib::{AddressVector, Rkey};
use crate::types::{Access, Error, QpKind, QpSpec, ReceiveSide, Refusal, RegionKey, Transition};

/// Adjacent pages of the pool that [`Card::start`](super::Card::start) was shown.
#[derive(Clone, Copy)]
pub struct RingMemory<'m> {
    pub region: Region<'m>,
    pub first_page: usize,
}

#[derive(Clone, Copy)]
pub struct CqSetup<'m> {
    pub slot: usize,
    pub entries: u32,
    pub memory: RingMemory<'m>,
}

#[derive(Clone, Copy)]
pub struct SrqSetup<'m> {
    pub slot: usize,
    pub pd: usize,
    pub depth: u32,
    pub segments: u8,
    pub memory: RingMemory<'m>,
}

#[derive(Clone, Copy)]
pub struct MrSetup {
    pub slot: usize,
    pub pd: usize,
    pub bus_address: u64,
    pub len: u32,
    pub access: Access,
}

#[derive(Clone, Copy)]
pub struct QpSetup<'m> {
    pub slot: usize,
    pub pd: usize,
    pub spec: QpSpec,
    pub memory: RingMemory<'m>,
}

/// What the size of a QP's rings depends on.
#[derive(Clone, Copy)]
pub struct QpSize {
    pub kind: QpKind,
    pub send_depth: u32,
    pub send_segments: u8,
    pub inline_len: u16,
    /// The depth and segments of its own receive queue.
    pub receive: Option<(u32, u8)>,
}

impl From<&QpSpec> for QpSize {
    fn from(spec: &QpSpec) -> Self {
        Self {
            kind: spec.kind,
            send_depth: spec.send_depth,
            send_segments: spec.send_segments,
            inline_len: spec.inline_len,
            receive: match spec.receive {
                ReceiveSide::Own { depth, segments } => Some((depth, segments)),
                ReceiveSide::Shared(_) => None,
            },
        }
    }
}

/// The card's numbers for the queues that a QP needs.
#[derive(Clone, Copy)]
pub struct QueueNumbers {
    pub send_cq: u32,
    pub receive_cq: u32,
    pub srq: Option<u32>,
}

#[derive(Clone, Copy)]
pub struct QpNumbers {
    pub qp: u32,
    pub queues: QueueNumbers,
}

pub struct QpChange<'m> {
    pub setup: QpSetup<'m>,
    pub numbers: QpNumbers,
    /// As given at `Init`.
    pub access: Access,
    /// One that the QP's state allows. `Error` and `Reset` come only in other states than reset.
    pub transition: Transition,
}

pub trait Objects<'m>: 'm {
    /// An address vector, as a send ring wants it.
    type Address;
    type SendRing: SendRing<Address = Self::Address>;
    type ReceiveRing: ReceiveRing;
    type SharedRing: SharedRing;
    type CompletionRing: CompletionRing;

    /// These three give whole pages, and do not overflow for any arguments.
    fn cq_bytes(entries: u32) -> usize;
    fn srq_bytes(depth: u32, segments: u8) -> usize;
    fn qp_bytes(size: &QpSize) -> usize;
    /// Refuses a send queue whose WQEs are too long or too many for the card.
    fn check_send_queue(&self, size: &QpSize) -> Result<(), Error>;

    fn address(&self, pd: usize, vector: &AddressVector) -> Self::Address;
    fn cq_ring(&self, cq: &CqSetup<'m>) -> Self::CompletionRing;
    fn srq_ring(&self, srq: &SrqSetup<'m>) -> Self::SharedRing;
    fn send_ring(&self, qp: &QpSetup<'m>) -> Self::SendRing;
    /// Only for a QP that has a receive queue of its own.
    fn receive_ring(&self, qp: &QpSetup<'m>) -> Self::ReceiveRing;

    /// Each `create` gives the number or key by which the card knows the object.
    async fn create_cq(&self, worker: Worker<'_>, cq: &CqSetup<'m>) -> Result<u32, Refusal>;
    async fn create_srq(&self, worker: Worker<'_>, srq: &SrqSetup<'m>) -> Result<u32, Refusal>;
    async fn create_mr(&self, worker: Worker<'_>, mr: &MrSetup) -> Result<RegionKey, Refusal>;
    /// The QP starts in the reset state.
    async fn create_qp(
        &self,
        worker: Worker<'_>,
        qp: &QpSetup<'m>,
        queues: QueueNumbers,
    ) -> Result<u32, Refusal>;
    async fn modify_qp(&self, worker: Worker<'_>, change: &QpChange<'m>) -> Result<(), Refusal>;

    async fn destroy_cq(&self, worker: Worker<'_>, number: u32) -> Result<(), Refusal>;
    async fn destroy_srq(&self, worker: Worker<'_>, number: u32) -> Result<(), Refusal>;
    async fn destroy_mr(&self, worker: Worker<'_>, key: Rkey) -> Result<(), Refusal>;
    /// The QP is in the reset state.
    async fn destroy_qp(&self, worker: Worker<'_>, number: u32) -> Result<(), Refusal>;
}
