//! Queue pairs: what one is, and how it comes and goes.

use ironband_fabric::SpecialQps;

use super::eq::event;
use super::region::Domain;
use super::ring::{Pages, WorkRing};
use crate::Nanos;
use crate::card::control::{Command, Kind, Outcome};
use crate::card::limits::{self, flag};
use crate::card::transport::{ReceiveQueue, Requester, Responder, SendQueue};
use crate::card::{Device, Timer};
use crate::layout::Field;
use crate::layout::context::qp;
use crate::layout::ring::receive_record;

const MIGRATED: u32 = 3;
const SQ_STRIDES: std::ops::RangeInclusive<usize> = 64..=1024;
/// CONF_SPECIAL_QP sets this many numbers aside; the first four are each port's QP0, then QP1.
const SPECIAL_BLOCK: u32 = 8;
const SPECIAL_QPS: u32 = 4;

/// The fields that RST2INIT takes.
const INITIAL: &[Field] = &[
    qp::SERVICE,
    qp::MIGRATION,
    qp::PD,
    qp::LOG_RQ_SIZE,
    qp::LOG_RQ_STRIDE,
    qp::NO_PREFETCH,
    qp::LOG_SQ_SIZE,
    qp::LOG_SQ_STRIDE,
    qp::RESERVED_LKEY,
    qp::UAR,
    qp::PKEY_INDEX,
    qp::SEND_CQ,
    qp::RECEIVE_CQ,
    qp::REMOTE_READ,
    qp::REMOTE_WRITE,
    qp::REMOTE_ATOMIC,
    qp::PAGE_OFFSET,
    qp::IGNORE_CREDITS,
    qp::RECORD,
    qp::QKEY,
    qp::USES_SRQ,
    qp::SRQ,
    qp::RING,
];

pub(super) type Context = [u8; qp::BYTES];

/// A QP in the reset state does not exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::card) enum State {
    Init = 1,
    Rtr = 2,
    Rts = 3,
    SqError = 4,
    Sqd = 5,
    Error = 6,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::card) enum Service {
    Rc,
    Uc,
    Ud,
    /// QP0, whose headers software builds.
    Smi,
    /// QP1, likewise.
    Gsi,
}

impl Service {
    pub fn name(self) -> &'static str {
        ["RC", "UC", "UD", "QP0", "QP1"][self as usize]
    }

    pub fn is_connected(self) -> bool {
        matches!(self, Self::Rc | Self::Uc)
    }
}

pub(in crate::card) struct Qp {
    pub number: u32,
    pub slot: u32,
    pub service: Service,
    pub state: State,
    /// The fields that transitions have set so far.
    pub context: Context,
    pub has_reached_rts: bool,
    pub reports_drain: bool,
    /// It is waiting for its turn to send.
    pub is_scheduled: bool,
    pub timer: Option<Nanos>,
    pub send: SendQueue,
    /// `None` with an SRQ.
    pub receive: Option<ReceiveQueue>,
    pub requester: Requester,
    pub responder: Responder,
}

impl Qp {
    #[inline(always)]
    pub fn get(&self, field: Field) -> u32 {
        field.get(&self.context)
    }

    pub fn port(&self) -> u8 {
        (self.get(qp::SCHEDULE) >> 6 & 1) as u8 + 1
    }

    pub fn sl(&self) -> u8 {
        (self.get(qp::SCHEDULE) >> 2 & 0xf) as u8
    }

    pub fn mtu(&self) -> usize {
        128 << self.get(qp::MTU)
    }

    pub fn message_bytes_max(&self) -> u64 {
        1 << self.get(qp::LOG_MESSAGE_MAX).min(limits::LOG_MESSAGE_BYTES)
    }

    pub fn domain(&self) -> Domain {
        Domain {
            pd: self.get(qp::PD),
            allows_reserved_lkey: self.get(qp::RESERVED_LKEY) != 0,
        }
    }

    pub fn can_receive(&self) -> bool {
        !matches!(self.state, State::Init | State::Error)
    }

    fn cqs(&self) -> [u32; 2] {
        [self.get(qp::SEND_CQ), self.get(qp::RECEIVE_CQ)]
    }
}

/// The send queue, and the receive queue unless there is an SRQ. The wider stride comes first.
fn rings(context: &Context) -> (WorkRing, Option<WorkRing>) {
    let ring = |size: Field, stride: Field| WorkRing {
        pages: Pages::of_queue(context, qp::RING),
        start: qp::PAGE_OFFSET.in_place(context),
        entries: 1 << size.get(context),
        stride: 16 << stride.get(context),
    };
    let mut send = ring(qp::LOG_SQ_SIZE, qp::LOG_SQ_STRIDE);
    let mut receive = ring(qp::LOG_RQ_SIZE, qp::LOG_RQ_STRIDE);
    if qp::USES_SRQ.is_set(context) {
        return (send, None);
    }
    if receive.stride > send.stride {
        send.start += receive.bytes();
    } else {
        receive.start += send.bytes();
    }
    (send, Some(receive))
}

impl Device<'_> {
    pub(in crate::card) fn configure_special_qps(&mut self, command: &mut Command) -> Outcome {
        let (base, qps) = (command.modifier, self.hca.tables.of(Kind::Qp).entries);
        let is_usable = (limits::RESERVED_QPS..qps).contains(&base)
            && base.is_multiple_of(SPECIAL_BLOCK)
            && !(base..base + SPECIAL_BLOCK).any(|slot| self.hca.objects.exists(Kind::Qp, slot));
        require!(
            self,
            base == 0 || is_usable,
            SpecialQps,
            BadParameter,
            "the special QPs' base {base} is not a free, unreserved multiple of {SPECIAL_BLOCK}"
        );
        self.hca.transport.special_base = (base != 0).then_some(base);
        self.adapter.set_special_qps(if base == 0 {
            SpecialQps::None
        } else {
            SpecialQps::Both
        });
        Ok(())
    }

    pub(in crate::card) fn create_qp(&mut self, command: &mut Command) -> Outcome {
        let number = command.modifier & limits::MASK_24;
        let slot = self.hca.tables.qp_slot(number);
        let input = self.read_transition(command, State::Init)?;
        if let Some(other) = self.hca.objects.qps.get(&slot).map(|qp| qp.number) {
            require!(
                self,
                other == number,
                QpNumber,
                BadQpState,
                "QP {number:#x} would share its table entry with QP {other:#x}"
            );
            refuse!(
                self,
                Transition,
                BadQpState,
                "RST2INIT came for QP {number:#x}, not in reset"
            );
        }
        let mut context = [0; qp::BYTES];
        INITIAL
            .iter()
            .for_each(|field| field.copy(&input, &mut context));
        qp::NUMBER.set(&mut context, number);
        let service = self.service_of(number, &context)?;
        self.check_references(number, &context)?;
        let (send, receive) = self.work_queues(number, &context)?;
        self.claim_entries(Kind::Qp, slot)?;
        let qp = Box::new(Qp {
            number,
            slot,
            service,
            state: State::Init,
            context,
            has_reached_rts: false,
            reports_drain: false,
            is_scheduled: false,
            timer: None,
            send,
            receive,
            requester: Requester::default(),
            responder: Responder::default(),
        });
        self.check_send_queue_is_stamped(&qp);
        self.count_users(&qp, 1);
        self.hca.objects.qps.insert(slot, qp);
        Ok(())
    }

    fn service_of(&mut self, number: u32, context: &Context) -> Outcome<Service> {
        const MLX: u32 = 7;
        let (code, slot) = (qp::SERVICE.get(context), self.hca.tables.qp_slot(number));
        let special = self
            .hca
            .transport
            .special_base
            .map(|base| slot.wrapping_sub(base));
        match (special.filter(|&index| index < SPECIAL_BLOCK), code) {
            (Some(index @ 0..SPECIAL_QPS), MLX) if number == slot => {
                Ok(if index < limits::PORTS.into() {
                    Service::Smi
                } else {
                    Service::Gsi
                })
            }
            (Some(_), _) | (None, MLX) => refuse!(
                self,
                SpecialQps,
                BadParameter,
                "QP {number:#x} has service type {code}; type {MLX} is for the special QPs alone"
            ),
            (None, 0) if self.offers(flag::RC) => Ok(Service::Rc),
            (None, 1) if self.offers(flag::UC) => Ok(Service::Uc),
            (None, 3) if self.offers(flag::UD) => Ok(Service::Ud),
            _ => refuse!(
                self,
                QpContext,
                BadParameter,
                "service type {code} is not offered"
            ),
        }
    }

    fn check_references(&mut self, number: u32, context: &Context) -> Outcome {
        if qp::MIGRATION.get(context) != MIGRATED {
            violation!(
                self,
                QpContext,
                "QP {number:#x} is not in the migrated state"
            );
        }
        self.check_pd(Kind::Qp, qp::PD.get(context));
        self.check_uar(Kind::Qp, qp::UAR.get(context));
        self.check_exists(Kind::Qp, Kind::Cq, qp::SEND_CQ.get(context))?;
        self.check_exists(Kind::Qp, Kind::Cq, qp::RECEIVE_CQ.get(context))?;
        if qp::USES_SRQ.is_set(context) {
            self.check_exists(Kind::Qp, Kind::Srq, qp::SRQ.get(context))?;
            if !qp::IGNORE_CREDITS.is_set(context) {
                violation!(
                    self,
                    ReceiveWqe,
                    "QP {number:#x} has an SRQ but not the RIC bit"
                );
            }
        }
        Ok(())
    }

    fn work_queues(
        &mut self,
        number: u32,
        context: &Context,
    ) -> Outcome<(SendQueue, Option<ReceiveQueue>)> {
        let (send, receive) = rings(context);
        let receive_stride = receive.map_or(0, |ring| ring.stride);
        require!(
            self,
            SQ_STRIDES.contains(&send.stride)
                && receive_stride <= limits::RECEIVE_WQE_BYTES as usize,
            QueueGeometry,
            BadParameter,
            "QP {number:#x} has strides of {} to send and {receive_stride} to receive",
            send.stride
        );
        let entries = send.entries.max(receive.map_or(0, |ring| ring.entries));
        require!(
            self,
            entries <= 1 << limits::LOG_WQES,
            QueueGeometry,
            OverLimit,
            "QP {number:#x} has a queue of {entries} WQEs"
        );
        let receive = receive.map(|ring| {
            let record = qp::RECORD.in_place(context);
            let record = self.check_record::<{ receive_record::BYTES }>(Kind::Qp, record);
            ReceiveQueue::new(ring, record, ring.entries)
        });
        Ok((SendQueue::new(send), receive))
    }

    fn count_users(&mut self, qp: &Qp, change: i32) {
        let objects = &mut self.hca.objects;
        let count = |users: &mut u32| *users = users.saturating_add_signed(change);
        for cq in qp.cqs() {
            objects.cqs.entry(cq).and_modify(|cq| count(&mut cq.users));
        }
        if qp.receive.is_none() {
            objects
                .srqs
                .entry(qp.get(qp::SRQ))
                .and_modify(|srq| count(&mut srq.users));
        }
    }

    /// The slot of the QP that a command names, or `None` if that QP is in reset.
    pub(super) fn find_qp(&mut self, command: &Command) -> Outcome<Option<u32>> {
        let number = command.modifier & limits::MASK_24;
        let slot = self.hca.tables.qp_slot(number);
        if slot < limits::RESERVED_QPS {
            violation!(
                self,
                ReservedObject,
                "{} names the firmware's QP {slot}",
                command.name
            );
        }
        let Some(holder) = self.hca.objects.qps.get(&slot).map(|qp| qp.number) else {
            return Ok(None);
        };
        require!(
            self,
            holder == number,
            QpNumber,
            BadResource,
            "{} names QP {number:#x}, but its table entry holds QP {holder:#x}",
            command.name
        );
        Ok(Some(slot))
    }

    /// 2RST flushes nothing, and leaves old completions where they are.
    pub(in crate::card) fn destroy_qp(&mut self, command: &mut Command) -> Outcome {
        let slot = self.find_qp(command)?;
        if let Some(mut qp) = slot.and_then(|slot| self.hca.objects.qps.remove(&slot)) {
            self.set_qp_timer(&mut qp, None);
            self.count_users(&qp, -1);
            self.release_entries(Kind::Qp, qp.slot);
            self.chip.doorbells.blueflame.forget_turn(qp.get(qp::UAR));
        }
        Ok(())
    }

    pub(in crate::card) fn fail_qp(&mut self, command: &mut Command) -> Outcome {
        if let Some(slot) = self.find_qp(command)? {
            self.with_qp(slot, Self::enter_error);
        }
        Ok(())
    }

    pub(in crate::card) fn query_qp(&mut self, command: &mut Command) -> Outcome {
        let mut context = [0; qp::BYTES];
        if let Some(qp) = self
            .find_qp(command)?
            .and_then(|slot| self.hca.objects.qps.get(&slot))
        {
            context = qp.context;
            qp::STATE.set(&mut context, qp.state as u8);
            qp::SEND_PSN.set(&mut context, qp.requester.next_psn());
            qp::RECEIVE_PSN.set(&mut context, qp.responder.expected_psn);
        }
        self.write_mailbox(command, &context)
    }

    pub(in crate::card) fn qp_state(&self, slot: u32) -> Option<State> {
        self.hca.objects.qps.get(&slot).map(|qp| qp.state)
    }

    /// Works on the QP in a slot, if there is one.
    pub(in crate::card) fn with_qp<T>(
        &mut self,
        slot: u32,
        work: impl FnOnce(&mut Self, &mut Qp) -> T,
    ) -> Option<T> {
        let mut qp = self.hca.objects.qps.remove(&slot)?;
        let result = work(self, &mut qp);
        let objects = &self.hca.objects;
        let is_dead = |cq| objects.cqs.get(cq).is_some_and(|cq| cq.is_dead);
        if objects.any_cq_is_dead && qp.state != State::Error && qp.cqs().iter().any(is_dead) {
            self.raise_event(event::QP_FATAL, qp.number);
            self.enter_error(&mut qp);
        }
        self.hca.objects.qps.insert(slot, qp);
        Some(result)
    }

    /// Starts a QP's one timer afresh, or stops it.
    pub(in crate::card) fn set_qp_timer(&mut self, qp: &mut Qp, delay: Option<Nanos>) {
        let timer = Timer::Qp { slot: qp.slot };
        if let Some(due) = qp.timer {
            self.chip.timers.remove(&(due, timer));
        }
        qp.timer = delay.map(|delay| self.start_timer(delay, timer));
    }
}
