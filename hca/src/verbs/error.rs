//! Why a verb or a whole card failed.

use crate::{OutOfMemory, PoolFull};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("the object is closed")]
    Stale,
    #[error("the card is not running")]
    DeviceDown,
    #[error(transparent)]
    Full(#[from] PoolFull),
    #[error("the work queue is full")]
    QueueFull,
    #[error("the queue pair is in the wrong state")]
    WrongState,
    #[error("{what} is {asked}, and the limit is {limit}")]
    TooLarge {
        what: &'static str,
        asked: u32,
        limit: u32,
    },
    #[error("invalid {0}")]
    Invalid(&'static str),
    #[error("the card does not support {0}")]
    Unsupported(&'static str),
    #[error("the card refused command {opcode:#x} with status {status:#x}")]
    Command { opcode: u16, status: u8 },
}

/// A batch of sends stopped early. The requests from `posted` on still hold their buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{error} after {posted} requests")]
pub struct PostError {
    pub posted: usize,
    pub error: Error,
}

/// Why the card is out of service, as one line for an operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    #[error("the card does not answer: {0}")]
    NoAnswer(&'static str),
    #[error("the card does not answer: command {opcode:#x} timed out")]
    CommandTimeout { opcode: u16 },
    #[error("the card refused command {opcode:#x} with status {status:#x}")]
    Command { opcode: u16, status: u8 },
    #[error("the card reported fatal error {syndrome:#x}")]
    Fatal { syndrome: u32 },
    #[error("unsupported card: {0}")]
    Unsupported(&'static str),
    #[error(transparent)]
    Memory(#[from] OutOfMemory),
}
