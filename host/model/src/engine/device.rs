//! The boundary between the engine and a card.

use std::collections::VecDeque;

use ironband_fabric::{Gid, Packet};
use rustc_hash::FxHashMap;

use super::keys::{Denied, Pages, Region, ReservedKey};
use super::qp::Qp;
use super::work::{Completion, Counter, Event, Pointer, ReceiveWqe, SendWqe, Syndrome};
use crate::Nanos;
use crate::chip::{Chip, Timer};
use crate::violation::Numbered;

/// A card for the length of one call: its chip, the engine's state and its family's own.
///
/// The engine's methods exist for every `F`. A family adds its own to `Device<'_, Self>`.
pub(crate) struct Device<'a, F: Hca> {
    pub chip: Chip<'a>,
    pub transport: &'a mut Transport<F::QpPrivate>,
    pub hca: &'a mut F,
}

pub(crate) type QpOf<F> = Qp<<F as Hca>::QpPrivate>;

/// What the engine needs from a card. A method may do DMA and record violations.
pub(crate) trait Hca: Sized {
    /// What the card keeps with each QP, such as its context and rings.
    type QpPrivate;

    /// The local key under which addresses are bus addresses, if there is one.
    const RESERVED_LKEY: Option<ReservedKey> = None;

    /// A QP in error flushes its sends even if it never reached RTS.
    const FLUSHES_BEFORE_RTS: bool = false;

    /// Whether the card has been brought up far enough to take packets.
    fn is_open(&self) -> bool;

    /// The slot in which the QP with this number would be. Numbers may share a slot.
    fn qp_slot(&self, number: u32) -> u32;

    /// The number of the QP that takes a port's packets for QP0 or QP1.
    fn special_qp(device: &mut Device<'_, Self>, port: u8, wire_number: u32) -> Option<u32>;

    fn group_members(device: &mut Device<'_, Self>, gid: &Gid) -> Vec<Member>;

    /// The valid region that a key selects. The engine checks the whole key, and all else.
    fn region(&self, key: u32) -> Option<Region>;

    /// The QP through which alone a peer may use a key, if it is a window that is bound to one.
    fn bound_qp(&self, _key: u32) -> Option<u32> {
        None
    }

    /// The bus address of a byte in a list of pages, or `None` if the list is broken.
    fn translate(device: &mut Device<'_, Self>, pages: Pages, offset: u64) -> Option<u64>;

    /// What a region has in place of pages, if it is indirect. Its `log_bytes` must be 0.
    fn pointers(&self, _: Pages) -> Option<impl Iterator<Item = Pointer>> {
        None::<std::iter::Empty<Pointer>>
    }

    /// Fetches and decodes the next send WQE, if the driver has posted one.
    fn next_send(device: &mut Device<'_, Self>, qp: &mut QpOf<Self>) -> Option<SendWqe>;

    /// Passes over the next send WQE, if the driver has posted one, and returns its index.
    fn skip_send(device: &mut Device<'_, Self>, qp: &mut QpOf<Self>) -> Option<u32>;

    /// Fetches and decodes the next WQE of the QP's receive queue or SRQ.
    fn next_receive(device: &mut Device<'_, Self>, qp: &mut QpOf<Self>) -> Option<ReceiveWqe>;

    /// Passes over all the WQEs on the QP's own receive queue, and returns their indices.
    fn skip_receives(device: &mut Device<'_, Self>, qp: &mut QpOf<Self>) -> Vec<u32>;

    /// Asked for each read or atomic request: whether the card has the memory to answer it.
    fn can_answer_reads(device: &mut Device<'_, Self>, qp: &QpOf<Self>) -> bool;

    /// Reports the end of the WQE with this index.
    fn complete(device: &mut Device<'_, Self>, qp: &mut QpOf<Self>, index: u32, how: Completion);

    /// Whether a short send to this connected QP goes in its completion.
    fn carries_messages(_: &QpOf<Self>) -> bool {
        false
    }

    /// Whether a CQ of this QP has overrun.
    fn has_failed_cq(&self, qp: &QpOf<Self>) -> bool;

    fn raise(device: &mut Device<'_, Self>, qp: &QpOf<Self>, event: Event);

    fn count(&mut self, qp: &QpOf<Self>, counter: Counter);

    /// The source that a QP's datagrams name.
    fn source_qp(qp: &QpOf<Self>) -> u32 {
        qp.number
    }

    /// Carries out a connected QP's [`SendWqe::local`], once every earlier request is complete.
    fn run_local(_: &mut Device<'_, Self>, _: &QpOf<Self>, _work: &[u8]) -> Result<(), Syndrome> {
        Err(Syndrome::LocalOperation)
    }

    /// Invalidates a key, as the QP's peer asks.
    fn invalidate(&mut self, _: &QpOf<Self>, _key: u32) -> Result<(), Denied> {
        Err(Denied)
    }

    /// The PD of an SRQ, if it exists and is in the XRC domain of this QP.
    fn xrc_pd(&self, _: &QpOf<Self>, _srq: u32) -> Option<u32> {
        None
    }

    /// How an atomic's result is laid out in the requester's memory.
    fn atomic_result(&self, original: u64) -> [u8; 8] {
        original.to_le_bytes()
    }
}

/// A QP in a multicast group.
pub(crate) struct Member {
    pub qp: u32,
    /// It does not get what it sent itself.
    pub blocks_loopback: bool,
}

/// The engine's state between calls. `P` is the family's [`Hca::QpPrivate`].
pub(crate) struct Transport<P> {
    /// By slot. A QP is missing from here while the card works on it.
    pub(super) qps: FxHashMap<u32, Box<Qp<P>>>,
    /// The slots of the QPs that wait for a turn.
    pub(super) ready: VecDeque<u32>,
    pub(super) link_free_at: Nanos,
    /// Packets from this card to itself.
    pub(super) looped: VecDeque<Arrival>,
}

pub(super) struct Arrival {
    pub port: u8,
    pub packet: Packet,
    /// The sender's number, if it is one of this card's QPs and the packet never left.
    pub looped_from: Option<u32>,
}

impl<P> Default for Transport<P> {
    fn default() -> Self {
        Self {
            qps: FxHashMap::default(),
            ready: VecDeque::new(),
            link_free_at: 0,
            looped: VecDeque::new(),
        }
    }
}

impl<F: Hca> Device<'_, F> {
    /// Records a violation.
    pub fn record(&mut self, rule: impl Numbered<F>, detail: String) {
        self.chip.record(rule.number(), detail);
    }

    /// Records a breach that a program can cause.
    pub fn record_misuse(&mut self, rule: impl Numbered<F>, detail: String) {
        self.chip.record_misuse(rule.number(), detail);
    }

    /// Gives a QP a turn soon.
    pub(super) fn schedule(&mut self, qp: &mut QpOf<F>) {
        if !std::mem::replace(&mut qp.is_scheduled, true) {
            self.transport.ready.push_back(qp.slot);
        }
    }

    /// Starts a QP's one timer afresh, or stops it.
    pub(super) fn set_qp_timer(&mut self, qp: &mut QpOf<F>, delay: Option<Nanos>) {
        let timer = Timer::Qp { slot: qp.slot };
        if let Some(due) = qp.timer {
            self.chip.cancel_timer(due, timer);
        }
        qp.timer = delay.map(|delay| self.chip.start_timer(delay, timer));
    }

    /// Tells the engine that a QP's send queue may hold new WQEs.
    pub fn ring_send_queue(&mut self, qp: &mut QpOf<F>) {
        qp.may_have_sends = true;
        self.schedule(qp);
    }

    /// Takes the next send WQE, whether or not its own doorbell has rung yet.
    pub(super) fn take_send_wqe(&mut self, qp: &mut QpOf<F>) -> Option<SendWqe> {
        if !qp.may_have_sends {
            return None;
        }
        let wqe = F::next_send(self, qp);
        qp.may_have_sends = wqe.is_some();
        wqe
    }

    pub(super) fn take_receive_wqe(&mut self, qp: &mut QpOf<F>) -> Option<ReceiveWqe> {
        let unused = qp.responder.unused_wqe.take();
        unused.or_else(|| F::next_receive(self, qp))
    }
}
