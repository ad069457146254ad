//! The rules of the card, and breaches of them. `docs/model.md` explains each number.

use std::fmt;

use crate::{CardId, Nanos};

/// A driver did something that a real card may punish.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// The card that saw it.
    pub card: CardId,
    /// When.
    pub time: Nanos,
    /// The rule's number in `docs/model.md`.
    pub rule: u8,
    /// What happened, with the values involved.
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} saw a violation of rule {}: {}",
            self.card, self.rule, self.detail
        )
    }
}

#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(crate) enum Rule {
    Reset = 2,
    PciConfiguration = 3,
    DirtyStart = 4,
    CommandRegister = 5,
    Toggle = 6,
    Mailbox = 7,
    OutstandingCommands = 8,
    CommandOrder = 9,
    RefusedCommand = 10,
    MapEntry = 11,
    TableLayout = 12,
    ControlMptSpan = 13,
    ReservedObject = 14,
    ContextMemory = 15,
    MemoryKey = 16,
    MttEntry = 17,
    ReservedKey = 19,
    QpNumber = 20,
    DoorbellPage = 21,
    EqDoorbell = 22,
    SystemEqs = 23,
    EntrySize = 24,
    RingOwnership = 26,
    EqOverflow = 27,
    DoorbellRecord = 29,
    CqOverrun = 30,
    CqArming = 31,
    QueueGeometry = 34,
    Prefetch = 35,
    SendWqe = 36,
    InlineSegment = 37,
    ReceiveWqe = 38,
    Transition = 40,
    QpContext = 41,
    Port = 42,
    Mtu = 43,
    BlueFlame = 47,
    SpecialQps = 48,
    UnservedQp0 = 49,
    MlxHeader = 50,
    MlxLane = 51,
    MadCommand = 52,
    SetPort = 54,
    Multicast = 58,
    Dma = 60,
}
