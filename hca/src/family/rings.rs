//! A card's rings and doorbells. `queue` keeps the accounts, and checks each request first.

use super::ports::PortTables;
use crate::dma::Region;
use crate::ib::{AddressVector, Qkey, Qpn};
use crate::types::{Done, Error, Operation, SendFlags, Source, Status};
use crate::{Buffer, RawBuffer};

/// A send or a shared receive takes at least this much of its ring.
pub const WQE_BYTES_MIN: usize = 64;
/// A plain send of no more than this, inline, fits that much on every card.
pub const SHORT_INLINE_MAX: usize = 44;

/// A send request that its QP allows. `A` is the family's form of an address.
pub struct Work<'a, 'm, A> {
    pub operation: &'a Operation,
    /// For a datagram, and for nothing else.
    pub destination: Option<Destination<'a, A>>,
    pub data: Data<'a, 'm>,
    /// Only `SOLICIT`, `FENCE` and `CHECKSUM` concern the ring.
    pub flags: SendFlags,
    /// The card is to write a completion.
    pub signalled: bool,
    /// It is the whole batch, so it may be written to the card itself in place of a doorbell.
    pub alone: bool,
}

pub struct Destination<'a, A> {
    pub address: &'a A,
    pub qpn: Qpn,
    pub qkey: Qkey,
    /// On QP0 and QP1, and on no other.
    pub route: Option<SpecialRoute<'a>>,
}

/// What software needs to build a packet's headers.
#[derive(Clone, Copy)]
pub struct SpecialRoute<'a> {
    pub pkey_index: u16,
    pub vector: &'a AddressVector,
    pub port: &'a PortTables,
}

#[derive(Clone, Copy)]
pub enum Data<'a, 'm> {
    /// To be copied into the WQE. It may be empty.
    Inline(&'a [u8]),
    /// A bus address, and a length that is not 0, for the card to fetch or fill.
    Pointer(u64, u32),
    /// Any number of those.
    Gather(&'a Buffer<'m>),
}

impl Data<'_, '_> {
    /// The address and length of each segment to gather that is not empty.
    #[inline]
    pub fn pointers(self) -> impl Iterator<Item = (u64, u32)> {
        let (one, buffer) = match self {
            Self::Inline(_) => (None, None),
            Self::Pointer(address, len) => (Some((address, len)), None),
            Self::Gather(buffer) => (None, Some(buffer)),
        };
        let segments = buffer.into_iter().flat_map(|buffer| buffer.segments());
        let many = segments.filter_map(|(address, len, _)| (len != 0).then_some((address, len)));
        one.into_iter().chain(many)
    }
}

/// A WQE that has been written.
#[derive(Clone, Copy)]
pub struct Written<'m> {
    /// What its completion will call it. No two outstanding WQEs may have the same name.
    pub name: u16,
    /// Its bytes, if they are to go by BlueFlame in place of the doorbell.
    pub to_push: Option<Region<'m>>,
}

pub trait SendRing {
    type Address;

    /// Empties the ring, before the QP that the card calls `number` leaves the reset state.
    fn prepare(&self, number: u32);
    /// Writes the next WQE, for which there is room. After an error the card has been given nothing.
    fn write(&self, work: &Work<'_, '_, Self::Address>) -> Result<Written<'_>, Error>;
    /// Ends a batch that is not empty, with the [`Written::to_push`] of its last WQE.
    fn ring_doorbell(&self, to_push: Option<Region<'_>>);
}

pub trait ReceiveRing {
    /// Lists `pointers`, each an address and a length that is not 0, in the WQE at `index`. False if
    /// they are too many.
    fn write(&self, index: u32, pointers: impl Iterator<Item = (u64, u32)>) -> bool;
    /// Tells the card how many receives have been posted in all.
    fn publish(&self, posted: u32);
}

/// The ring of a shared receive queue, whose WQEs form a linked list.
pub trait SharedRing: ReceiveRing {
    /// More than the queue's depth.
    fn entries(&self) -> u32;
    fn link(&self, from: u32, to: u32);
    /// The index of the WQE that a completion calls `wqe`. It need not be one of the ring's.
    #[inline]
    fn index(&self, wqe: u16) -> u32 {
        wqe.into()
    }
}

/// What the card wrote in a completion. None of it is trusted.
#[derive(Clone, Copy)]
pub struct CompletionEntry {
    pub qp: u32,
    /// A name from [`SendRing::write`], or one for [`SharedRing::index`].
    pub wqe: u16,
    pub outcome: Outcome,
}

#[derive(Clone, Copy)]
pub enum Outcome {
    /// [`Done::Sent`], [`Done::Read`], [`Done::Atomic`] or [`Done::SendFailed`].
    Send(Done),
    Receive(Received),
}

#[derive(Clone, Copy)]
pub enum Received {
    /// The last two fields mean something only for a datagram, whose `len` counts the GRH's room.
    Message {
        len: u32,
        immediate: Option<u32>,
        source: Source,
        checksum_ok: bool,
    },
    Written {
        immediate: u32,
        len: u32,
    },
    Failed(Status),
    Unknown,
}

/// An entry, as far as the usual ones need. None of it is trusted.
#[derive(Clone, Copy)]
pub enum Glance<'m> {
    /// The card has not written it.
    Empty,
    /// A plain send has succeeded.
    Sent {
        qp: u32,
        wqe: u16,
    },
    /// A message has come with no immediate data.
    Received {
        qp: u32,
        len: u32,
    },
    /// The same, inside the entry.
    Carried {
        qp: u32,
        message: Region<'m>,
    },
    Other,
}

pub trait CompletionRing {
    fn entries(&self) -> u32;
    /// At the first entry that has not been passed.
    fn glance(&self) -> Glance<'_>;
    /// Who sent the datagram that this has shown, and whether the card found its checksums right.
    fn sender(&self) -> (Source, bool);
    /// Passes that entry.
    fn advance(&self);
    /// The entry at the running `index`, if the card has written it.
    fn get(&self, index: u32) -> Option<CompletionEntry>;
    /// The message that came inside that entry, and not in its buffer, as far as the entry holds it.
    #[inline]
    fn carried(&self, _index: u32) -> Option<Region<'_>> {
        None
    }
    /// Copies an entry that software holds over a later one.
    fn move_entry(&self, from: u32, to: u32);
    /// Gives the card back the entries before `index`.
    fn release(&self, index: u32);
    /// Asks for one event when CQ `number` has an entry from `index` on. It has had `events` so far.
    fn arm(&self, number: u32, events: u32, index: u32);
}
