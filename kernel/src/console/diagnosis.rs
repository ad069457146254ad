//! The node's state as one line: the first thing that is missing, and what to check.

use core::fmt::{self, Display, Formatter};

use ironband_hca::verbs::{DeviceState, Fault};
use ironband_ipoib::Status;
use ironband_settings::Escaped;

use crate::Node;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Diagnosis<'m> {
    /// The machine found no card to drive, for this reason.
    NoCard(&'m str),
    /// The card is not running.
    Card(DeviceState),
    /// The card runs, and IPoIB has come this far.
    Link(Status),
}

impl<'m> Diagnosis<'m> {
    pub(super) fn of(node: Node<'m>) -> Self {
        match node.stack() {
            Err(why) => Self::NoCard(why),
            Ok(stack) => match stack.verbs.state() {
                DeviceState::Up => Self::Link(stack.ipoib.borrow().status()),
                state => Self::Card(state),
            },
        }
    }

    pub(super) fn is_up(self) -> bool {
        matches!(self, Self::Link(status) if status.is_up())
    }

    /// Whether waiting cannot help.
    pub(super) fn is_final(self) -> bool {
        matches!(self, Self::NoCard(_))
    }

    /// The first thing missing, in a word or two.
    pub(super) fn missing(self) -> Option<&'static str> {
        match self {
            Self::NoCard(_) | Self::Card(_) => Some("card"),
            Self::Link(status) => status.missing(),
        }
    }

    fn advice(self) -> &'static str {
        match self {
            Self::Card(DeviceState::Failed(Fault::Memory(_))) => {
                "give the machine more memory, or lower the limits"
            }
            Self::Card(DeviceState::Failed(Fault::Unsupported(_))) => {
                "check the card's model, and update its firmware"
            }
            Self::Card(DeviceState::Failed(_)) => {
                "power the machine off and on, and check the card's seating and cooling"
            }
            Self::NoCard(_) | Self::Card(_) => "",
            Self::Link(status) => status.advice(),
        }
    }
}

impl Display for Diagnosis<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoCard(why) => Escaped(why).fmt(f),
            Self::Card(DeviceState::Recovering(fault)) => write!(f, "{fault}; resetting the card"),
            Self::Card(DeviceState::Failed(fault)) => fault.fmt(f),
            Self::Card(DeviceState::Stopped) => f.write_str("the card is stopped"),
            Self::Card(_) => f.write_str("the card has not finished starting"),
            Self::Link(status) => status.fmt(f),
        }?;
        match self.advice() {
            "" => Ok(()),
            advice => write!(f, "; {advice}"),
        }
    }
}
