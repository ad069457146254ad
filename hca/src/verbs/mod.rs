//! What the layers above see of a card, whichever it is.
//!
//! No method waits, so DPCs and tasks may call them all. Work that needs the card's firmware is
//! queued, belongs to the driver, and ends with an [`Event`]. Events are never lost.
//!
//! The card sees only buffers that the driver owns. Each comes back exactly once: in a
//! [`Completion`], or to its pool when its request is retired unsignalled or its queue closes. Closing
//! cannot fail. If the card does not confirm a close, it is reset before any memory is reused.

mod api;
mod device;
mod queues;

pub use api::Verbs;
pub use queues::{CompletionQueue, ReceiveQueue, SendQueue};

pub use crate::types::{
    Access, Ah, Completion, Cq, DeviceInfo, DeviceState, Done, Error, Event, Fault, FaultReport,
    LinkSpeed, MadOrigin, Mr, Operation, Owner, PORTS_MAX, Payload, Pd, Polled, PortChanges,
    PortInfo, PortKind, PortState, PostError, ProcessedMad, Qp, QpEvent, QpKind, QpSpec, QpState,
    ReceiveSide, Refusal, RegionKey, Remote, RemoteQp, Send, SendFlags, SendRules, Source, Srq,
    Status, Tag, Transition,
};
