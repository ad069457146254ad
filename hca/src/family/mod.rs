//! What the device core asks of a card family.
//!
//! The core decides what is to happen and when. A family knows how its cards are told: registers,
//! commands, layouts and doorbells. It keeps no pool of objects and owns no buffer.
//!
//! The `async` methods run in the driver's task, each on a [`Worker`] that has no other command in
//! flight. They are dropped midway only before a reset or a stop. The others never wait.

mod card;
mod events;
mod objects;
mod ports;
mod rings;
mod worker;

pub use card::{Capabilities, Card, CommandCounts, FoundPort, Started};
pub use events::{CardEvent, Events};
pub use objects::{
    CqSetup, MrSetup, Objects, QpChange, QpNumbers, QpSetup, QpSize, QueueNumbers, RingMemory,
    SrqSetup,
};
pub use ports::{PKEYS_MAX, PortTables, PortUpdate, Ports};
pub use rings::{
    CompletionEntry, CompletionRing, Data, Destination, Glance, Outcome, ReceiveRing, Received,
    SHORT_INLINE_MAX, SendRing, SharedRing, SpecialRoute, WQE_BYTES_MIN, Work, Written,
};
pub use worker::{DriverWaker, ResetRequest, Worker};

pub trait Family<'m>: Card<'m> + Events + Objects<'m> + Ports + 'm {}

impl<'m, F: Card<'m> + Events + Objects<'m> + Ports + 'm> Family<'m> for F {}
