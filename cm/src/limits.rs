//! How many of each object there can be.

use ironband_hca::verbs::QpKind;

use crate::mad::sma::{GSI_REQUESTS_MAX, SMI_REQUESTS_MAX};
use crate::mad::transport::{
    GSI_SEND_DEPTH, LANE_COUNT, PORT_COUNT, SMI_RECEIVE_DEPTH, SMI_SEND_DEPTH,
};

/// The sizes that every pool of [`Management`](crate::Management) derives from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub clients: usize,
    pub agents: usize,
    /// Messages that agents have sent and not yet closed.
    pub exchanges: usize,
    /// Room for the messages of all agents, each rounded up to 256 bytes.
    pub message_bytes: usize,
    /// Open path lookups.
    pub paths: usize,
    /// Multicast memberships.
    pub groups: usize,
    pub listeners: usize,
    /// Connections, service lookups and requests in backlogs. As many again may be in timewait.
    pub connections: usize,
}

impl Limits {
    pub const DEFAULT: Self = Self {
        clients: 8,
        agents: 8,
        exchanges: 256,
        message_bytes: 128 * 1024,
        paths: 32,
        groups: 32,
        listeners: 16,
        connections: 64,
    };

    /// Queue pairs asked of the driver: QP0 and QP1 of both ports.
    pub const QPS: usize = LANE_COUNT;
    /// Completion queues asked of the driver.
    pub const CQS: usize = LANE_COUNT;
    /// Address handles asked of the driver: one for each MAD that the card holds.
    pub const ADDRESS_HANDLES: usize = PORT_COUNT * (SMI_SEND_DEPTH + GSI_SEND_DEPTH);
    /// MADs that the card's own agent may be given at once.
    pub const PROCESSED_MADS: usize = SMI_REQUESTS_MAX + GSI_REQUESTS_MAX;

    /// The receive depth of each QP1: enough for every peer to connect at once.
    pub fn mad_receives(&self) -> usize {
        self.connections.saturating_add(self.paths).clamp(256, 2048)
    }

    /// The driver's ring memory that this layer needs, given the back end's own measures of a
    /// completion queue and of a QP (its kind, send depth and receive depth).
    pub fn queue_bytes(
        &self,
        cq: impl Fn(u32) -> usize,
        qp: impl Fn(QpKind, u32, u32) -> usize,
    ) -> usize {
        let lane = |kind, sends: usize, receives: usize| {
            cq((sends + receives) as u32) + qp(kind, sends as u32, receives as u32)
        };
        PORT_COUNT
            * (lane(QpKind::Smi, SMI_SEND_DEPTH, SMI_RECEIVE_DEPTH)
                + lane(QpKind::Gsi, GSI_SEND_DEPTH, self.mad_receives()))
    }

    /// Connections that have an owner, and those that linger without one.
    pub(crate) fn endpoints(&self) -> usize {
        self.connections.saturating_mul(2)
    }

    /// Everything that clients can own. A sum past `usize` fails later, as a lack of memory.
    pub(crate) fn objects(&self) -> usize {
        [
            self.agents,
            self.exchanges,
            self.paths,
            self.groups,
            self.listeners,
            self.connections,
        ]
        .into_iter()
        .fold(0, usize::saturating_add)
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::DEFAULT
    }
}
