//! The short cuts for polling.

use core::cell::Cell;

use heapless::vec::VecView;

use super::QpQueues;
use crate::family::{Family, Glance, Objects};
use crate::ib::GRH_LEN;
use crate::memory::Seat;
use crate::queue::{CompletionQueue, Gate, finish_datagram};
use crate::types::{Completion, Done, QpKind};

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
