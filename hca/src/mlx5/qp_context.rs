//! The context that creates a QP, and the command for each of its transitions. Both follow Linux's
//! `create_kernel_qp` and `__mlx5_ib_modify_qp`.

use super::Mlx5;
use super::capabilities::Config;
use super::command::{Channel, Command};
use super::layout::command::{self, header};
use super::layout::context::{PAGE_LIST, optional, path, qp};
use super::message::Message;
use super::sizes::QpRings;
use crate::common::wqe::{QPN_MASK, SEGMENT};
use crate::family::{QpChange, QpSetup, QueueNumbers};
use crate::ib::{Mtu, Qpn};
use crate::types::{Access, QpKind, RemoteQp, SendRules, Transition};

const LOG_ACK_FREQUENCY: u8 = 8;
/// A function's only port.
const PORT: u8 = 1;

pub fn creation(card: &Mlx5<'_>, input: Message<'_>, setup: &QpSetup<'_>, queues: QueueNumbers) {
    let (config, rings) = (card.config.get(), QpRings::of(&(&setup.spec).into()));
    describe(card, input, setup, queues);
    input.set(
        qp::UAR_PAGE,
        card.doorbells.send_register(setup.spec.kind).uar(),
    );
    input.put64(qp::DBR_ADDR, card.records.qp(setup.slot).bus());
    input.set(qp::LOG_SQ_SIZE, rings.sends.entries.ilog2());
    if let Some(srq) = queues.srq {
        input.set(qp::RQ_TYPE, qp::SHARED_RECEIVES);
        input.set(qp::SRQN, srq);
    } else {
        input.set(qp::LOG_RQ_SIZE, rings.receives.entries.ilog2());
        input.set(
            qp::LOG_RQ_STRIDE,
            (rings.receives.stride / SEGMENT as u32).ilog2(),
        );
    }
    if setup.spec.kind == QpKind::Reliable && config.has_data_in_cqes {
        input.set(qp::CS_RES, qp::UP_TO_32_BYTES_IN_CQE);
    }
    if setup.spec.kind == QpKind::Ipoib {
        input.set(qp::BLOCK_LB_MC, config.can_block_loopback);
        input.set(qp::ULP_STATELESS_OFFLOAD_MODE, config.has_checksums);
    }
    // Completions are to name the QP by its number.
    if config.has_user_index {
        input.set(qp::USER_INDEX, QPN_MASK);
    }
    // A card that has only real-time stamps refuses format 0, and every such card takes the default.
    input.set(qp::TS_FORMAT, config.has_timestamp_formats);
}

pub fn transition<'a, 'm>(
    card: &Mlx5<'_>,
    channel: Channel<'a, 'm>,
    change: &QpChange<'_>,
) -> Command<'a, 'm> {
    let (setup, numbers) = (&change.setup, change.numbers);
    let with_context = |name| {
        let command = channel.begin(name, PAGE_LIST);
        describe(card, *command, setup, numbers.queues);
        describe_sending(*command, setup.spec.kind);
        command
    };
    let command = match change.transition {
        Transition::Init {
            pkey_index, qkey, ..
        } => {
            let command = with_context(command::RST2INIT_QP);
            command.set(path::PKEY_INDEX, pkey_index);
            command.set(path::VHCA_PORT_NUM, PORT);
            if numbers.queues.srq.is_none() {
                command.put64(qp::DBR_ADDR, card.records.qp(setup.slot).bus());
            }
            // A reliable QP's rights come with its responder depth, at the next step.
            if setup.spec.kind != QpKind::Reliable {
                command.set(qp::Q_KEY, qkey.0);
            }
            command
        }
        Transition::ReadyToReceive(remote) => {
            let command = with_context(command::INIT2RTR_QP);
            if let Some(remote) = remote {
                connect(&card.config.get(), *command, change.access, &remote);
            }
            command
        }
        Transition::ReadyToSend(rules) => {
            let command = with_context(command::RTR2RTS_QP);
            if let Some(rules) = rules {
                set_send_rules(*command, &rules);
            }
            command
        }
        Transition::SetQkey(qkey) => {
            let command = with_context(command::RTS2RTS_QP);
            command.set(qp::Q_KEY, qkey.0);
            command.set(qp::OPT_PARAM_MASK, optional::QKEY);
            command
        }
        Transition::Resume => with_context(command::SQERR2RTS_QP),
        Transition::Error => channel.short(command::TO_ERR_QP),
        Transition::Reset => channel.short(command::TO_RST_QP),
    };
    command.set(header::NUMBER, numbers.qp);
    command
}

/// The fields that every context has.
fn describe(card: &Mlx5<'_>, input: Message<'_>, setup: &QpSetup<'_>, queues: QueueNumbers) {
    let service = match setup.spec.kind {
        QpKind::Smi => qp::SERVICE_QP0,
        QpKind::Gsi => qp::SERVICE_QP1,
        QpKind::GsiSender | QpKind::Datagram | QpKind::Ipoib => qp::SERVICE_UD,
        QpKind::Reliable => qp::SERVICE_RC,
    };
    input.set(qp::ST, service);
    input.set(qp::PM_STATE, qp::MIGRATED);
    input.set(qp::PD, card.domains[setup.pd].get().number);
    input.set(qp::CQN_SND, queues.send_cq);
    input.set(qp::CQN_RCV, queues.receive_cq);
    if setup.spec.kind == QpKind::GsiSender && card.config.get().can_pose_as_qp1 {
        input.set(qp::DETH_SQPN, Qpn::GSI.0);
    }
}

/// The fields that every transition's context has too.
fn describe_sending(input: Message<'_>, kind: QpKind) {
    input.set(qp::LOG_ACK_REQ_FREQ, LOG_ACK_FREQUENCY);
    let mtu = match kind {
        QpKind::Reliable => return,
        QpKind::Smi | QpKind::Gsi => {
            input.set(path::VHCA_PORT_NUM, PORT);
            Mtu::B256
        }
        QpKind::GsiSender | QpKind::Datagram | QpKind::Ipoib => Mtu::B4096,
    };
    input.set(qp::MTU, mtu.code());
    input.set(qp::LOG_MSG_MAX, mtu.bytes().ilog2());
}

/// The rate is left at the port's own, since the fabric's flow control loses nothing.
fn connect(config: &Config, input: Message<'_>, access: Access, remote: &RemoteQp) {
    let vector = &remote.vector;
    input.set(path::PKEY_INDEX, remote.pkey_index);
    input.set(path::VHCA_PORT_NUM, PORT);
    input.set(path::RLID, vector.dlid.0);
    input.set(path::MLID, vector.source_path_bits);
    input.set(path::SL, vector.sl);
    if let Some(global) = vector.global {
        input.set(path::GRH, true);
        input.set(path::HOP_LIMIT, global.hop_limit);
        input.set(path::TCLASS, global.traffic_class);
        input.set(path::FLOW_LABEL, global.flow_label);
        input.write(path::RGID, &global.dgid.0);
    }
    input.set(qp::MTU, remote.mtu.code());
    input.set(qp::LOG_MSG_MAX, config.log_message_bytes);
    input.set(qp::REMOTE_QPN, remote.qpn.0);
    input.set(qp::NEXT_RCV_PSN, remote.receive_psn.0);
    input.set(qp::MIN_RNR_NAK, remote.rnr_timer);

    let answers = remote.responder_depth != 0;
    input.set(qp::LOG_RRA_MAX, log_depth(remote.responder_depth));
    input.set(qp::RWE, access.write);
    input.set(qp::RRE, access.read && answers);
    if let Some(mode) = config.atomic_mode.filter(|_| access.atomic && answers) {
        input.set(qp::RAE, true);
        input.set(qp::ATOMIC_MODE, mode);
    }
    input.set(qp::OPT_PARAM_MASK, optional::ACCESS | optional::PKEY_INDEX);
}

fn set_send_rules(input: Message<'_>, rules: &SendRules) {
    input.set(qp::LOG_SRA_MAX, log_depth(rules.initiator_depth));
    input.set(qp::RETRY_COUNT, rules.retries);
    input.set(qp::RNR_RETRY, rules.rnr_retries);
    input.set(qp::NEXT_SEND_PSN, rules.psn.0);
    input.set(path::ACK_TIMEOUT, rules.ack_timeout);
}

/// Rounded up.
fn log_depth(depth: u8) -> u32 {
    u32::from(depth).next_power_of_two().ilog2()
}
