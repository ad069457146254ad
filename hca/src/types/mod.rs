//! The values that verbs take and give. The core and the families build on these, and
//! [`verbs`](crate::verbs) exports them.

mod device;
mod error;
mod event;
mod objects;
mod qp;
mod work;

pub use device::{
    DeviceInfo, DeviceState, LinkSpeed, MadOrigin, PORTS_MAX, PortInfo, PortKind, PortState,
    ProcessedMad, RegionKey,
};
pub(crate) use error::check_limit;
pub use error::{Error, Fault, FaultReport, FirmwareCommand, PostError, Refusal, StatusText};
pub use event::{Event, Owner, PortChanges, QpEvent, Tag};
pub use objects::{Ah, Cq, Mr, Pd, Qp, Srq};
pub use qp::{Access, QpKind, QpSpec, QpState, ReceiveSide, RemoteQp, SendRules, Transition};
pub use work::{
    Completion, Done, Operation, Payload, Polled, Remote, Send, SendFlags, Source, Status,
};
