//! Short cuts from a handle to its queue, for the usual request and the usual completion.
//!
//! One finds no queue by its id, and cannot fail. It does what it can, and leaves the rest to
//! `data_path`. The queues are in seats, and their gates keep out a handle that is stale.

mod poll;
mod post;

use core::cell::{Cell, RefCell};

use super::tables::domains::AddressTable;
use crate::family::Objects;
use crate::ib::Port;
use crate::queue::{Gate, ReceiveQueue, SendQueue};
use crate::types::{Completion, Done, Pd, Qp, QpKind, QpSpec};
use crate::{Buffer, Id};
pub use poll::{CompletionShortcut, CqQueue, Progress};
pub use post::{NoShortcut, OWN_QKEY, ReceiveShortcut, SendShortcut};

/// What completions call a QP, from the first on and until it is closing. It is kept in the card's
/// byte order, which spares a swap for each.
struct Number(Cell<u64>);

impl Number {
    /// No card can write this.
    const NONE: u64 = u64::MAX;

    fn new() -> Self {
        Self(Cell::new(Self::NONE))
    }

    fn set(&self, number: Option<u32>) {
        (self.0).set(number.map_or(Self::NONE, |number| number.to_be().into()));
    }

    #[inline]
    fn is(&self, number: u32) -> bool {
        self.0.get() == number.to_be().into()
    }
}

/// The part of a QP that the data path needs.
pub struct QpQueues<'m, F: Objects<'m>> {
    /// As bits, which one move copies.
    id: u64,
    pub token: u64,
    pub sends: SendQueue<'m, F::SendRing>,
    pub receives: ReceiveQueue<'m, F::ReceiveRing>,
    /// As the card last confirmed it.
    pub pkey_index: Cell<u16>,
    kind: QpKind,
    pd: Id<Pd>,
    port: Port,
    addresses: &'m RefCell<AddressTable<'m, F::Address>>,
    /// Open while the QP takes sends, if it is reliable.
    send_gate: Gate,
    /// The same, if it is for datagrams other than MADs.
    datagram_gate: Gate,
    /// Open while it takes receives.
    pub receive_gate: Gate,
    /// One for each kind of QP, since a CQ may still point here from when the seat held another kind.
    number: Number,
    datagram_number: Number,
}

impl<'m, F: Objects<'m>> QpQueues<'m, F> {
    pub fn new(
        id: Id<Qp>,
        spec: &QpSpec,
        addresses: &'m RefCell<AddressTable<'m, F::Address>>,
        sends: SendQueue<'m, F::SendRing>,
        receives: ReceiveQueue<'m, F::ReceiveRing>,
    ) -> Self {
        Self {
            id: id.to_bits(),
            token: spec.tag.token,
            sends,
            receives,
            pkey_index: Cell::new(0),
            kind: spec.kind,
            pd: spec.pd,
            port: spec.port,
            addresses,
            send_gate: Gate::default(),
            datagram_gate: Gate::default(),
            receive_gate: Gate::default(),
            number: Number::new(),
            datagram_number: Number::new(),
        }
    }

    #[inline]
    pub fn id(&self) -> Id<Qp> {
        Id::from_bits(self.id)
    }

    pub fn let_send(&self, may: bool) {
        match self.kind {
            QpKind::Reliable => self.send_gate.set(self.id(), may),
            QpKind::Datagram | QpKind::Ipoib => self.datagram_gate.set(self.id(), may),
            QpKind::Smi | QpKind::Gsi | QpKind::GsiSender => {}
        }
    }

    /// For good.
    pub fn shut(&self) {
        self.let_send(false);
        self.receive_gate.shut();
        self.number.set(None);
        self.datagram_number.set(None);
    }

    #[inline(always)]
    fn completion(&self, id: u64, done: Done, buffer: Option<Buffer<'m>>) -> Completion<'m> {
        Completion {
            qp: self.id(),
            token: self.token,
            id,
            done,
            buffer,
        }
    }
}
