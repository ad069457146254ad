//! Short cuts from a handle to its queue, for the usual request and the usual completion.
//!
//! One looks nothing up, calls nothing and cannot fail. It does what it can, and leaves the rest to
//! `data_path`. The queues are in seats, and their gates keep out a handle that is stale.

use core::cell::Cell;
use core::mem::MaybeUninit;

use heapless::vec::VecView;

use crate::family::{Glance, Objects};
use crate::memory::Seat;
use crate::queue::{CompletionQueue, Gate, ReceiveQueue, SendQueue};
use crate::types::{Completion, Done, Qp, Send};
use crate::{BufferQueue, Id};

/// No number that a card can write.
const NO_NUMBER: u64 = u64::MAX;

/// The part of a QP that the data path needs.
pub struct QpQueues<'m, F: Objects<'m>> {
    /// As bits, which one move copies.
    id: u64,
    pub token: u64,
    pub sends: SendQueue<'m, F::SendRing>,
    pub receives: ReceiveQueue<'m, F::ReceiveRing>,
    /// Open while the QP is reliable and takes sends.
    pub send_gate: Gate,
    /// Open while it takes receives.
    pub receive_gate: Gate,
    /// What completions call it, from the first on, if it is reliable and is not closing.
    number: Cell<u64>,
}

impl<'m, F: Objects<'m>> QpQueues<'m, F> {
    pub fn new(
        id: Id<Qp>,
        token: u64,
        sends: SendQueue<'m, F::SendRing>,
        receives: ReceiveQueue<'m, F::ReceiveRing>,
    ) -> Self {
        Self {
            id: id.to_bits(),
            token,
            sends,
            receives,
            send_gate: Gate::default(),
            receive_gate: Gate::default(),
            number: Cell::new(NO_NUMBER),
        }
    }

    #[inline]
    pub fn id(&self) -> Id<Qp> {
        Id::from_bits(self.id)
    }

    /// For good.
    pub fn shut(&self) {
        self.send_gate.shut();
        self.receive_gate.shut();
        self.number.set(NO_NUMBER);
    }

    /// The number is kept in the card's byte order, which spares a swap for each completion.
    #[inline]
    fn is_called(&self, number: u32) -> bool {
        self.number.get() == number.to_be().into()
    }

    /// The usual completion is the success of a plain send or receive, in one buffer. False, with
    /// `place` untouched, for any other.
    #[inline(always)]
    fn complete(&self, glance: Glance<'_>, place: &mut MaybeUninit<Completion<'m>>) -> bool {
        let mut put = |id, done, buffer| {
            place.write(Completion {
                qp: self.id(),
                token: self.token,
                id,
                done,
                buffer,
            });
        };
        match glance {
            Glance::Sent { qp, wqe } if self.is_called(qp) => {
                let sent = self.sends.retire_usual(wqe);
                sent.map(|sent| put(sent.id, Done::Sent, sent.buffer))
                    .is_some()
            }
            Glance::Received { qp, len, carried } if self.is_called(qp) => {
                let Some(mut buffer) = self.receives.retire_usual(len) else {
                    return false;
                };
                if let Some(message) = carried {
                    message.read_short(&mut buffer);
                }
                put(0, Done::Received { immediate: None }, Some(buffer));
                true
            }
            _ => false,
        }
    }
}

/// The part of a CQ that the data path needs.
pub struct CqQueue<'m, F: Objects<'m>> {
    pub queue: CompletionQueue<F::CompletionRing>,
    /// Open until the CQ is closed.
    pub gate: Gate,
    /// The reliable QP that last had a completion here. The next is likely to be for it too.
    last: Cell<Option<&'m Seat<QpQueues<'m, F>>>>,
}

impl<'m, F: Objects<'m>> CqQueue<'m, F> {
    pub fn new(ring: F::CompletionRing) -> Self {
        Self {
            queue: CompletionQueue::new(ring),
            gate: Gate::default(),
            last: Cell::new(None),
        }
    }

    /// A completion has called a reliable QP, which is not closing, by `number`.
    #[inline]
    pub fn expect(&self, qp: &'m Seat<QpQueues<'m, F>>, number: u32) {
        qp.number.set(number.to_be().into());
        self.last.set(Some(qp));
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
        self.send_gate.admits(generation) && self.sends.post_usual(request)
    }

    fn post_batch(&self, generation: u32, requests: &mut [Send<'_, 'm>]) -> usize {
        if !self.send_gate.admits(generation) {
            return requests.len();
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

impl<'m, F: Objects<'m>> CompletionShortcut<'m> for Seat<CqQueue<'m, F>> {
    fn poll(&self, generation: u32, into: &mut VecView<Completion<'m>>) -> Progress {
        if !self.gate.admits(generation) {
            return Progress::None;
        }
        let Some(qp) = self.last.get() else {
            return match self.queue.glance() {
                Glance::Empty => Progress::Nothing,
                _ => Progress::None,
            };
        };
        let mut len = into.len();
        let is_done = loop {
            if len >= into.capacity() {
                break true;
            }
            // SAFETY: it is within the vector's capacity, and past what that holds.
            let place = unsafe { &mut *into.as_mut_ptr().add(len).cast() };
            match self.queue.glance() {
                Glance::Empty => break true,
                glance if qp.complete(glance, place) => self.queue.advance(),
                _ => break false,
            }
            len += 1;
        };
        if len == into.len() {
            return if is_done {
                Progress::Nothing
            } else {
                Progress::None
            };
        }
        // SAFETY: `complete` has written each place that the loop counted.
        unsafe { into.set_len(len) };
        self.queue.release();
        if is_done {
            Progress::All
        } else {
            Progress::Some
        }
    }

    fn arm(&self, generation: u32) -> bool {
        self.gate
            .admits(generation)
            .then(|| self.queue.arm())
            .is_some()
    }
}
