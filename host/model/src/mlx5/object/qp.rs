//! Creating, querying and destroying QPs.

use super::Kind;
use super::table::BufferLayout;
use crate::common::ReceiveQueue;
use crate::common::codes::state_code;
use crate::common::wqe::segment;
use crate::engine::{self, Ring, Service};
use crate::mlx5::command::{Command, Outcome, Status, limit};
use crate::mlx5::layout::command::header;
use crate::mlx5::layout::context::qp;
use crate::mlx5::{Device, Rule};
use crate::trace::Usage;

/// A send WQE is a whole number of these.
pub(in crate::mlx5) const BLOCK_BYTES: usize = 64;
/// The kinds of receive queue.
const OWN_QUEUE: u32 = 0;
const SHARED_QUEUE: u32 = 1;
const NO_QUEUE: u32 = 3;
/// The service of a QP that only changes keys.
const UMR_SERVICE: u32 = 0xc;
/// DC, which exists on silicon.
const UNMODELLED_SERVICES: [u32; 2] = [5, 6];

pub(super) type Context = [u8; qp::BYTES];
pub(in crate::mlx5) type Qp = engine::Qp<QpPrivate>;

/// What CREATE_QP fixes, and what lasts through a reset.
pub(super) struct Shell {
    pub context: Context,
    pub service: Service,
    /// How many multicast groups it is in.
    pub groups: u32,
    layout: BufferLayout,
}

/// The part of a QP that the engine does not see.
pub(in crate::mlx5) struct QpPrivate {
    /// The fields that commands have set so far.
    pub context: Context,
    pub send: Option<SendQueue>,
    pub receiver: Receiver,
    pub send_cq: u32,
    pub receive_cq: u32,
}

pub(in crate::mlx5) enum Receiver {
    Own(ReceiveQueue),
    Shared(u32),
    /// Any SRQ of this XRC domain.
    Domain(u32),
    None,
}

/// Its counters are in blocks.
pub(in crate::mlx5) struct SendQueue {
    pub number: u32,
    pub ring: Ring,
    /// The bus address of its count.
    pub record: u64,
    pub posted: u16,
    pub next: u16,
    /// The end of the last WQE that a completion has reported.
    pub retired: u16,
    /// The next WQE has come by BlueFlame.
    pub is_pushed: bool,
}

impl SendQueue {
    pub(super) fn new(number: u32, ring: Ring, records: u64) -> Self {
        Self {
            number,
            ring,
            record: records + 4,
            posted: 0,
            next: 0,
            retired: 0,
            is_pushed: false,
        }
    }
}

impl QpPrivate {
    pub fn only_changes_keys(&self) -> bool {
        qp::SERVICE.get(&self.context) == UMR_SERVICE
    }

    /// Whether its UMR WQEs may name bus addresses. Linux gives no program's QP that right.
    pub fn is_privileged(&self) -> bool {
        qp::FAST_REGISTRATION.is_set(&self.context)
    }

    /// Linux's `MLX5_RES_SCAT_DATA32_CQE`. The form for CQEs of 128 bytes is not modelled.
    pub(in crate::mlx5) fn receives_in_cqes(&self) -> bool {
        qp::RECEIVE_IN_CQE.get(&self.context) == 1
    }
}

fn receive_stride(context: &Context) -> usize {
    segment::BYTES << qp::LOG_RQ_STRIDE.get(context)
}

/// Where the send ring starts.
fn receive_bytes(context: &Context) -> u64 {
    match qp::RQ_KIND.get(context) {
        OWN_QUEUE => (receive_stride(context) as u64) << qp::LOG_RQ_SIZE.get(context),
        _ => 0,
    }
}

impl Shell {
    /// Empty queues, for a QP that leaves the reset state.
    pub fn start(&self, number: u32) -> QpPrivate {
        let (context, id) = (&self.context, (Kind::Qp, number));
        let records = qp::RECORD.in_place(context);
        let receiver = match qp::RQ_KIND.get(context) {
            // Linux gives the sending end an SRQ too, as a placeholder.
            _ if self.service == Service::Xrc && !qp::NO_SQ.is_set(context) => Receiver::None,
            _ if self.service == Service::Xrc => Receiver::Domain(qp::XRC_DOMAIN.get(context)),
            OWN_QUEUE => {
                let log_size = qp::LOG_RQ_SIZE.get(context);
                let ring = self.layout.ring(id, 0, log_size, receive_stride(context));
                let rule = Rule::DoorbellRecord as u8;
                Receiver::Own(ReceiveQueue::new(ring, records, ring.entries, rule))
            }
            SHARED_QUEUE => Receiver::Shared(qp::SRQ.get(context)),
            _ => Receiver::None,
        };
        let (offset, log_size) = (receive_bytes(context), qp::LOG_SQ_SIZE.get(context));
        let ring = self.layout.ring(id, offset, log_size, BLOCK_BYTES);
        QpPrivate {
            context: *context,
            send: (!qp::NO_SQ.is_set(context)).then(|| SendQueue::new(number, ring, records)),
            receiver,
            send_cq: qp::SEND_CQ.get(context),
            receive_cq: qp::RECEIVE_CQ.get(context),
        }
    }
}

fn special_index(service: Service) -> Option<usize> {
    [Service::Smi, Service::Gsi]
        .iter()
        .position(|&special| special == service)
}

impl Device<'_> {
    fn read_service(&mut self, command: &Command, context: &Context) -> Outcome<Service> {
        let code = qp::SERVICE.get(context);
        let service = match code {
            0 | UMR_SERVICE => Service::Rc,
            1 => Service::Uc,
            2 => Service::Ud,
            3 => Service::Xrc,
            7 => Service::Smi,
            8 => Service::Gsi,
            _ if UNMODELLED_SERVICES.contains(&code) => return Err(Status::BadParameter),
            _ => refuse!(
                self,
                QpContext,
                BadParameter,
                "a QP cannot have service {code:#x}"
            ),
        };
        let field = if code == UMR_SERVICE {
            "UMR"
        } else {
            service.name()
        };
        let command = command.name;
        self.chip.note(Usage::Field { command, field });
        let taken = special_index(service).and_then(|index| self.hca.objects.special[index]);
        require!(
            self,
            taken.is_none(),
            SpecialQps,
            BadResourceState,
            "there is a {field} already"
        );
        Ok(service)
    }

    /// The size of the buffer.
    fn check_geometry(&mut self, context: &Context) -> Outcome<u64> {
        let (kind, stride) = (qp::RQ_KIND.get(context), receive_stride(context));
        let (offset, has_sends) = (receive_bytes(context), !qp::NO_SQ.is_set(context));
        require_use!(
            self,
            [OWN_QUEUE, SHARED_QUEUE, NO_QUEUE].contains(&kind)
                && (kind != OWN_QUEUE || stride <= limit::RECEIVE_WQE_BYTES as usize)
                && offset.is_multiple_of(BLOCK_BYTES as u64),
            QueueGeometry,
            BadParameter,
            "a receive queue of kind {kind} has {offset} bytes in WQEs of {stride}"
        );
        let blocks = u64::from(has_sends) << qp::LOG_SQ_SIZE.get(context);
        Ok(offset + blocks * BLOCK_BYTES as u64)
    }

    pub(in crate::mlx5) fn create_qp(&mut self, command: &mut Command) -> Outcome {
        let context: Context = self.read_structure(command, 0, qp::FIELDS)?;
        let service = self.read_service(command, &context)?;
        let bytes = self.check_geometry(&context)?;
        let (log_page_size, offset) = (
            qp::LOG_PAGE_SIZE.get(&context),
            qp::PAGE_OFFSET.get(&context),
        );
        let buffer = self.read_buffer(command, log_page_size, offset, bytes)?;
        let (kind, has_sends) = (qp::RQ_KIND.get(&context), !qp::NO_SQ.is_set(&context));
        if has_sends || kind == OWN_QUEUE {
            self.check_record(command, qp::RECORD.in_place(&context))?;
        }
        if has_sends {
            self.check_uar(command, qp::UAR.get(&context))?;
        }
        let uses = [
            (qp::SERVICE.get(&context) != UMR_SERVICE, Kind::Pd, qp::PD),
            (has_sends, Kind::Cq, qp::SEND_CQ),
            (kind != NO_QUEUE, Kind::Cq, qp::RECEIVE_CQ),
            (kind == SHARED_QUEUE, Kind::Srq, qp::SRQ),
            (service == Service::Xrc, Kind::Xrcd, qp::XRC_DOMAIN),
        ];
        let uses = uses.into_iter().filter(|&(applies, ..)| applies);
        let uses = uses.map(|(_, kind, field)| (kind, field.get(&context)));
        let number = self.add_object(command, Kind::Qp, uses.collect(), buffer.pages)?;
        let shell = Shell {
            context,
            service,
            groups: 0,
            layout: buffer.layout,
        };
        self.hca.objects.qps.insert(number, shell);
        self.set_special_qp(service, Some(number));
        Ok(())
    }

    /// A program may name any page for its queue.
    pub(super) fn check_uar(&mut self, command: &Command, page: u32) -> Outcome {
        require_use!(
            self,
            self.hca.objects.exists(Kind::Uar, page),
            ObjectUse,
            BadResource,
            "{} names UAR {page:#x}, which does not exist",
            command.name
        );
        Ok(())
    }

    /// rdma-core's `clean_dyn_uars` frees a program's UARs whatever QPs it has left.
    pub(in crate::mlx5) fn free_uar(&mut self, command: &Command) -> Outcome {
        let page = command.object();
        self.destroy(command, Kind::Uar)?;
        let rings_there = |Shell { context, .. }: &Shell| {
            !qp::NO_SQ.is_set(context) && qp::UAR.get(context) == page
        };
        if self.hca.objects.qps.values().any(rings_there) {
            misuse!(
                self,
                ObjectUse,
                "UAR {page:#x} was freed while a QP uses it"
            );
        }
        Ok(())
    }

    fn set_special_qp(&mut self, service: Service, number: Option<u32>) {
        if let Some(index) = special_index(service) {
            self.hca.objects.special[index] = number;
            self.route_management();
        }
    }

    pub(super) fn named_qp(&mut self, command: &Command) -> Outcome<&Shell> {
        self.check_exists(command, Kind::Qp, command.object())?;
        let shell = self.hca.objects.qps.get(&command.object());
        shell.ok_or(Status::BadResource)
    }

    pub(in crate::mlx5) fn destroy_qp(&mut self, command: &Command) -> Outcome {
        let number = command.object();
        let &Shell {
            service, groups, ..
        } = self.named_qp(command)?;
        require!(
            self,
            groups == 0,
            Multicast,
            ResourceBusy,
            "QP {number:#x} was destroyed while in {groups} groups"
        );
        if self.remove_qp(number).is_some() {
            violation!(self, ObjectUse, "QP {number:#x} was destroyed before 2RST");
        }
        self.hca.objects.qps.remove(&number);
        self.set_special_qp(service, None);
        self.destroy(command, Kind::Qp)
    }

    pub(in crate::mlx5) fn query_qp(&mut self, command: &mut Command) -> Outcome {
        let mut context = self.named_qp(command)?.context;
        qp::STATE.set(&mut context, 0u8);
        if let Some(qp) = self.transport.qp(command.object()) {
            context = qp.private.context;
            qp::STATE.set(&mut context, state_code(qp.state()));
            qp::SEND_PSN.set(&mut context, qp.next_send_psn());
            qp::RECEIVE_PSN.set(&mut context, qp.next_receive_psn());
        }
        command.reply(qp::BYTES)[header::BYTES..].copy_from_slice(&context[header::BYTES..]);
        Ok(())
    }
}
