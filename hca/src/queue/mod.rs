//! The accounts of work queues, on any family's rings: which requests are outstanding, which ask
//! for a completion, and whose buffers come back. No call waits or reads a register.

mod completion;
mod gate;
mod pages;
mod receive;
mod request;
mod send;
mod shared;

pub use completion::CompletionQueue;
pub use gate::Gate;
pub use pages::{Pages, Run};
pub use receive::{ReceiveQueue, finish_datagram, finish_receive};
pub use request::RequestRules;
pub use send::SendQueue;
pub use shared::SharedQueue;
