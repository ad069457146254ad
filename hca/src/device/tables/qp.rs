//! One queue pair: its queues, its state, and the transitions that are asked of it.

use heapless::Deque;

use super::objects::Object;
use crate::Id;
use crate::device::shortcuts::QpQueues;
use crate::family::{Objects, QpNumbers, QpSetup};
use crate::ib::Qkey;
use crate::memory::Seat;
use crate::queue::Run;
use crate::types::{Access, Error, QpEvent, QpKind, QpState, ReceiveSide, Srq, Status, Transition};

/// Reset, the three steps up, and a new Q_Key.
const QUEUED_TRANSITIONS_MAX: usize = 5;

pub struct QueuePair<'m, F: Objects<'m>> {
    pub queues: &'m Seat<QpQueues<'m, F>>,
    pub setup: QpSetup<'m>,
    pub run: Run<'m>,
    /// `None` until its worker has created it in the card, or has found that it cannot.
    pub creation: Option<Result<QpNumbers, Error>>,

    /// As the card last confirmed or reported it, like the next two.
    pub state: QpState,
    pub qkey: Qkey,
    pub access: Access,

    /// The state after `transitions`, while the QP is `scheduled`.
    planned: QpState,
    transitions: Deque<Transition, QUEUED_TRANSITIONS_MAX>,
    /// Its job is queued or under way.
    pub scheduled: bool,
    /// The card flushes sends only if the QP has been ready to send since its last reset.
    was_ready_to_send: bool,
    /// It may hold a WQE of its shared queue, until the card says that it does not.
    pub draws_on_srq: bool,
    resetting: bool,
    pub closing: bool,
}

impl<'m, F: Objects<'m>> QueuePair<'m, F> {
    pub fn new(queues: &'m Seat<QpQueues<'m, F>>, setup: QpSetup<'m>, run: Run<'m>) -> Self {
        Self {
            queues,
            setup,
            run,
            creation: None,
            state: QpState::Reset,
            qkey: Qkey(0),
            access: Access::NONE,
            planned: QpState::Reset,
            transitions: Deque::new(),
            scheduled: false,
            was_ready_to_send: false,
            draws_on_srq: false,
            resetting: false,
            closing: false,
        }
    }

    pub fn number(&self) -> Option<u32> {
        Some(self.creation?.ok()?.qp)
    }

    pub fn srq(&self) -> Option<Id<Srq>> {
        match self.setup.spec.receive {
            ReceiveSide::Shared(srq) => Some(srq),
            ReceiveSide::Own { .. } => None,
        }
    }

    /// The CQs and the SRQ that must outlive it.
    pub fn needs(&self) -> [Option<Object>; 3] {
        let spec = &self.setup.spec;
        [
            Some(Object::Cq(spec.send_cq)),
            Some(Object::Cq(spec.receive_cq)),
            self.srq().map(Object::Srq),
        ]
    }

    /// The state that it will have once the queued transitions are over.
    pub fn planned_state(&self) -> QpState {
        if self.scheduled {
            self.planned
        } else {
            self.state
        }
    }

    pub fn queue_transition(&mut self, transition: &Transition, to: QpState) -> Result<(), Error> {
        if matches!(transition, Transition::Error | Transition::Reset) {
            self.transitions.clear();
        }
        let queued = self.transitions.push_back(*transition);
        queued.map_err(|_| Error::QueueFull)?;
        self.planned = to;
        self.open_or_close_queues();
        Ok(())
    }

    pub fn close(&mut self) {
        self.closing = true;
        self.queues.shut();
        self.transitions.clear();
    }

    /// Its job ends when this gives `None`, unless it is closing.
    pub fn begin_transition(&mut self) -> Option<Transition> {
        let next = self.transitions.pop_front();
        self.scheduled = next.is_some() || self.closing;
        self.resetting = next == Some(Transition::Reset);
        next
    }

    /// True if its owner is to hear that none is left.
    pub fn end_transition(&mut self, failed: bool) -> bool {
        // A flush or a reset that was asked for meanwhile does not depend on what failed.
        let superseded = matches!(
            self.transitions.front(),
            Some(Transition::Error | Transition::Reset)
        );
        if failed && !superseded {
            self.transitions.clear();
        }
        self.resetting = false;
        self.open_or_close_queues();
        if self.transitions.is_empty() {
            self.planned = self.state;
        }
        self.transitions.is_empty() && !self.closing
    }

    /// Before it leaves the reset state.
    pub fn prepare_queues(&mut self, number: u32) {
        self.queues.sends.prepare(number);
        self.queues.receives.prepare();
    }

    /// Records that the card has made `transition`, and gives the state that it leads to.
    pub fn confirm(&mut self, transition: &Transition) -> QpState {
        let state = match *transition {
            Transition::Init {
                pkey_index,
                qkey,
                access,
            } => {
                (self.qkey, self.access) = (qkey, access);
                self.queues.pkey_index.set(pkey_index);
                self.queues.receives.start();
                QpState::Init
            }
            Transition::ReadyToReceive(_) => {
                self.draws_on_srq = self.srq().is_some() && self.state != QpState::Error;
                QpState::ReadyToReceive
            }
            Transition::SetQkey(qkey) => {
                self.qkey = qkey;
                self.state
            }
            Transition::ReadyToSend(_) | Transition::Resume => {
                self.was_ready_to_send = true;
                QpState::ReadyToSend
            }
            Transition::Error => QpState::Error,
            Transition::Reset => {
                self.queues.sends.clear();
                drop(self.queues.receives.clear());
                (self.was_ready_to_send, self.draws_on_srq) = (false, false);
                QpState::Reset
            }
        };
        // The card may have reported an error while the command was in flight.
        if self.state != QpState::Error || state == QpState::Reset {
            self.state = state;
        }
        self.open_or_close_queues();
        state
    }

    pub fn on_event(&mut self, event: QpEvent) {
        if matches!(event, QpEvent::Failed | QpEvent::LastReceive) {
            self.state = QpState::Error;
        }
        if event == QpEvent::LastReceive {
            self.draws_on_srq = false;
        }
    }

    /// An error completion also shows which state the card has moved the QP to.
    pub fn on_failed_request(&mut self, is_send: bool, status: Status) {
        match (self.setup.spec.kind, is_send, status == Status::Flushed) {
            (QpKind::Reliable, _, _) | (_, false, true) => self.state = QpState::Error,
            (_, true, false) if self.state != QpState::Error => self.state = QpState::SendError,
            _ => {}
        }
    }

    /// Whatever is posted before a reset would be dropped by it.
    fn open_or_close_queues(&mut self) {
        let is_reset = |next: &Transition| *next == Transition::Reset;
        let reset_ahead = self.resetting || self.transitions.iter().any(is_reset);
        let (queues, takes_sends) = (self.queues, self.was_ready_to_send && !reset_ahead);
        queues.sends.is_open.set(takes_sends);
        queues.receives.is_open.set(!reset_ahead);
        if !self.closing {
            queues.let_send(takes_sends);
            (queues.receive_gate).set(queues.id(), queues.receives.is_running());
        }
    }
}
