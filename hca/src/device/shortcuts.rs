//! Short cuts from a handle to its queue, for the usual request and the usual completion.
//!
//! One finds no queue by its id, and cannot fail. It does what it can, and leaves the rest to
//! `data_path`. The queues are in seats, and their gates keep out a handle that is stale.

use core::cell::{Cell, RefCell};

use heapless::vec::VecView;

use super::tables::domains::AddressTable;
use crate::family::{Destination, Family, Glance, Objects};
use crate::ib::{GRH_LEN, Port};
use crate::memory::Seat;
use crate::queue::{CompletionQueue, Gate, ReceiveQueue, SendQueue, finish_datagram};
use crate::types::{Completion, Done, Operation, Pd, Qp, QpKind, QpSpec, Send};
use crate::{Buffer, BufferQueue, Id};

/// In a request's Q_Key: use the QP's own.
pub const OWN_QKEY: u32 = 1 << 31;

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

    #[inline(never)]
    fn post_datagram(&self, generation: u32, request: &mut Send<'_, 'm>) -> bool {
        self.datagram_gate.admits(generation) && self.write_datagram(request, true)
    }

    #[inline(never)]
    fn post_datagrams(&self, generation: u32, requests: &mut [Send<'_, 'm>]) -> usize {
        if !self.datagram_gate.admits(generation) {
            return requests.len();
        }
        (self.sends).post_while(requests, |request| self.write_datagram(request, false))
    }

    #[inline(always)]
    fn write_datagram(&self, request: &mut Send<'_, 'm>, alone: bool) -> bool {
        let Operation::Datagram { ah, qpn, qkey, .. } = request.operation else {
            return false;
        };
        match self.addresses.borrow().get(ah) {
            Some(handle)
                if handle.pd == self.pd
                    && handle.vector.port == self.port
                    && qkey.0 & OWN_QKEY == 0 =>
            {
                let (address, route) = (&handle.address, None);
                let to = Destination {
                    address,
                    qpn,
                    qkey,
                    route,
                };
                self.sends.write_datagram(request, to, alone)
            }
            _ => false,
        }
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

/// The part of a CQ that the data path needs.
pub struct CqQueue<'m, F: Objects<'m>> {
    pub queue: CompletionQueue<F::CompletionRing>,
    /// Open until the CQ is closed.
    pub gate: Gate,
    /// The QP that last had a completion here, if it is reliable. The next is likely to be its too.
    reliable: Cell<Option<&'m Seat<QpQueues<'m, F>>>>,
    /// The same, if it is for datagrams other than MADs.
    datagram: Cell<Option<&'m Seat<QpQueues<'m, F>>>>,
}

impl<'m, F: Objects<'m>> CqQueue<'m, F> {
    pub fn new(ring: F::CompletionRing) -> Self {
        Self {
            queue: CompletionQueue::new(ring),
            gate: Gate::default(),
            reliable: Cell::new(None),
            datagram: Cell::new(None),
        }
    }

    /// A completion has called a QP, which is not closing, by `number`.
    #[inline]
    pub fn expect(&self, qp: &'m Seat<QpQueues<'m, F>>, number: u32) {
        let is_reliable = qp.kind == QpKind::Reliable;
        let is_datagram = matches!(qp.kind, QpKind::Datagram | QpKind::Ipoib);
        self.reliable.set(is_reliable.then_some(qp));
        self.datagram.set(is_datagram.then_some(qp));
        qp.number.set(is_reliable.then_some(number));
        qp.datagram_number.set(is_datagram.then_some(number));
    }
}

impl<'m, F: Family<'m>> CqQueue<'m, F> {
    /// The usual completion of a reliable QP is the success of a plain send or receive, in one buffer.
    #[inline(always)]
    fn take_reliable(qp: &QpQueues<'m, F>, glance: Glance<'_>) -> Option<Completion<'m>> {
        match glance {
            Glance::Sent { qp: number, wqe } if qp.number.is(number) => {
                let sent = qp.sends.retire_usual(wqe)?;
                Some(qp.completion(sent.id, Done::Sent, sent.buffer))
            }
            Glance::Received { qp: number, len } if qp.number.is(number) => {
                let buffer = qp.receives.retire_usual(len, None)?;
                Some(qp.completion(0, Done::Received { immediate: None }, Some(buffer)))
            }
            Glance::Carried {
                qp: number,
                message,
            } if qp.number.is(number) => {
                let buffer = (qp.receives).retire_usual(message.len() as u32, Some(message))?;
                Some(qp.completion(0, Done::Received { immediate: None }, Some(buffer)))
            }
            _ => None,
        }
    }

    /// That of a datagram QP is a receive, in one buffer.
    #[inline(always)]
    fn take_datagram(&self, qp: &QpQueues<'m, F>, glance: Glance<'_>) -> Option<Completion<'m>> {
        match glance {
            Glance::Received { qp: number, len }
                if qp.datagram_number.is(number) && len as usize >= GRH_LEN =>
            {
                let mut buffer = qp.receives.retire_usual(len, None)?;
                let (mut source, checksum_ok) = self.queue.sender();
                if F::PKEY_PER_QP {
                    source.pkey_index = qp.pkey_index.get();
                }
                let done = finish_datagram(qp.kind, source, checksum_ok, &mut buffer);
                Some(qp.completion(0, done, Some(buffer)))
            }
            _ => None,
        }
    }

    /// For a CQ whose last completion was not a reliable QP's.
    #[inline]
    fn poll_other(&self, into: &mut VecView<Completion<'m>>) -> Progress {
        match (self.queue.glance(), self.datagram.get()) {
            (Glance::Empty, _) => Progress::Nothing,
            (_, Some(qp)) => self.poll_datagrams(qp, into),
            (_, None) => Progress::None,
        }
    }

    #[inline(never)]
    fn poll_datagrams(&self, qp: &QpQueues<'m, F>, into: &mut VecView<Completion<'m>>) -> Progress {
        self.poll_while(
            into,
            #[inline(always)]
            |glance| self.take_datagram(qp, glance),
        )
    }

    /// Appends completions for as long as `take` makes them.
    #[inline(always)]
    fn poll_while(
        &self,
        into: &mut VecView<Completion<'m>>,
        take: impl Fn(Glance<'_>) -> Option<Completion<'m>>,
    ) -> Progress {
        let mut len = into.len();
        let is_done = loop {
            if len >= into.capacity() {
                break true;
            }
            let completion = match self.queue.glance() {
                Glance::Empty => break true,
                glance => take(glance),
            };
            let Some(completion) = completion else {
                break false;
            };
            // SAFETY: the place is within the vector's capacity, and past what that holds.
            unsafe { into.as_mut_ptr().add(len).write(completion) };
            self.queue.advance();
            len += 1;
        };
        if len == into.len() {
            return if is_done {
                Progress::Nothing
            } else {
                Progress::None
            };
        }
        // SAFETY: the loop has written each place that it counted.
        unsafe { into.set_len(len) };
        self.queue.release();
        if is_done {
            Progress::All
        } else {
            Progress::Some
        }
    }
}

pub trait SendShortcut<'m> {
    /// False if it has left `request` alone.
    fn post_one(&self, generation: u32, request: &mut Send<'_, 'm>) -> bool;
    /// Gives how many of `requests` it leaves. Unless that is none, the doorbell is still to ring.
    fn post_batch(&self, generation: u32, requests: &mut [Send<'_, 'm>]) -> usize;
    /// `None` unless the gate is open.
    fn owes_reports(&self, generation: u32) -> Option<bool>;
}

impl<'m, F: Objects<'m>> SendShortcut<'m> for Seat<QpQueues<'m, F>> {
    fn post_one(&self, generation: u32, request: &mut Send<'_, 'm>) -> bool {
        if !self.send_gate.admits(generation) {
            return self.post_datagram(generation, request);
        }
        self.sends.post_usual(request)
    }

    fn post_batch(&self, generation: u32, requests: &mut [Send<'_, 'm>]) -> usize {
        if !self.send_gate.admits(generation) {
            return self.post_datagrams(generation, requests);
        }
        self.sends.post_usual_batch(requests)
    }

    fn owes_reports(&self, generation: u32) -> Option<bool> {
        (self.send_gate.admits(generation)).then(|| self.sends.owes_reports())
    }
}

pub trait ReceiveShortcut<'m> {
    /// Posts all of `buffers`, or else none and says false.
    fn post(&self, generation: u32, buffers: &mut BufferQueue<'m>) -> bool;
    /// `None` unless the gate is open.
    fn room(&self, generation: u32) -> Option<u32>;
}

impl<'m, F: Objects<'m>> ReceiveShortcut<'m> for Seat<QpQueues<'m, F>> {
    fn post(&self, generation: u32, buffers: &mut BufferQueue<'m>) -> bool {
        self.receive_gate.admits(generation) && self.receives.post_usual(buffers)
    }

    fn room(&self, generation: u32) -> Option<u32> {
        (self.receive_gate.admits(generation)).then(|| self.receives.room())
    }
}

/// For a shared receive queue.
pub struct NoShortcut;

impl<'m> ReceiveShortcut<'m> for NoShortcut {
    fn post(&self, _: u32, _: &mut BufferQueue<'m>) -> bool {
        false
    }

    fn room(&self, _: u32) -> Option<u32> {
        None
    }
}

/// How far a short cut has got with a poll.
#[derive(Clone, Copy)]
pub enum Progress {
    /// It has appended some, and no more are there or fit.
    All,
    /// None is there, or none fits.
    Nothing,
    /// It has appended some, and the next is not for it.
    Some,
    /// The first is not for it.
    None,
}

pub trait CompletionShortcut<'m> {
    fn poll(&self, generation: u32, into: &mut VecView<Completion<'m>>) -> Progress;
    /// False if the CQ is closed.
    fn arm(&self, generation: u32) -> bool;
}

impl<'m, F: Family<'m>> CompletionShortcut<'m> for Seat<CqQueue<'m, F>> {
    fn poll(&self, generation: u32, into: &mut VecView<Completion<'m>>) -> Progress {
        if !self.gate.admits(generation) {
            return Progress::None;
        }
        match self.reliable.get() {
            Some(qp) => self.poll_while(
                into,
                #[inline(always)]
                |glance| CqQueue::take_reliable(qp, glance),
            ),
            None => self.poll_other(into),
        }
    }

    fn arm(&self, generation: u32) -> bool {
        self.gate
            .admits(generation)
            .then(|| self.queue.arm())
            .is_some()
    }
}
