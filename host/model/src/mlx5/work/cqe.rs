//! Encoding completions. The codes are those of Linux's `include/linux/mlx5/cq.h`.

use super::Tag;
use crate::common::MASK_24;
use crate::common::codes::syndrome_code;
use crate::engine::{Completion, Queue, Reception, Service};
use crate::mlx5::layout::context::qp;
use crate::mlx5::layout::ring::cqe;
use crate::mlx5::object::{Qp, Receiver};
use crate::mlx5::{Device, PORT};

const RECEIVED_WRITE_IMMEDIATE: u32 = 1;
const RECEIVED_SEND: u32 = 2;
const RECEIVED_SEND_IMMEDIATE: u32 = 3;
const RECEIVED_SEND_INVALIDATE: u32 = 4;
const SEND_ERROR: u32 = 13;
const RECEIVE_ERROR: u32 = 14;
/// An error has this in every field that is not valid in one.
const JUNK: u8 = 0xa5;

impl Device<'_> {
    pub(in crate::mlx5) fn complete_wqe(&mut self, qp: &mut Qp, index: u32, how: Completion) {
        let entry = &mut [0; cqe::BYTES];
        cqe::TIME.set(entry, self.ticks());
        let (queue, is_solicited) = match how {
            Completion::Sent { length, .. } => {
                cqe::LENGTH.set(entry, length);
                (Queue::Send, false)
            }
            Completion::Received(message) => {
                self.encode_reception(qp, entry, &message);
                (Queue::Receive, message.is_solicited)
            }
            Completion::Failed { queue, syndrome } => {
                entry[..cqe::QP.offset].fill(JUNK);
                cqe::SYNDROMES.set(entry, syndrome_code(syndrome));
                let is_send = queue == Queue::Send;
                cqe::OPCODE.set(entry, if is_send { SEND_ERROR } else { RECEIVE_ERROR });
                (queue, true)
            }
        };
        let target = qp.xrc_srq().filter(|_| queue == Queue::Receive);
        let target = target.map(|srq| self.hca.objects.xrc_target(qp, srq));
        let private = &mut qp.private;
        let mut user_index = qp::USER_INDEX.get(&private.context);
        let (mut counter, mut srq, mut cq) = (index, 0, private.receive_cq);
        match (queue, &mut private.send, &private.receiver, target) {
            (Queue::Send, Some(send), ..) => {
                let tag = Tag::from(index);
                send.retired = tag.index.wrapping_add(tag.blocks.into());
                cqe::SEND_OPCODE.set(entry, tag.opcode);
                cq = private.send_cq;
            }
            (.., Some(Some(to))) => (srq, cq, user_index) = (to.srq, to.cq, to.user_index),
            // The SRQ was destroyed in the middle of a message.
            (.., Some(None)) => return,
            (_, _, Receiver::Shared(number), _) => srq = *number,
            (_, _, Receiver::Own(own), _) if !self.traits().reports_raw_values => {
                counter %= own.ring.entries;
            }
            _ => {}
        }
        let has_user_index = self.reports_user_index() && user_index != MASK_24;
        cqe::SRQ_OR_USER_INDEX.set(entry, if has_user_index { user_index } else { srq });
        cqe::QP.set(entry, qp.number);
        cqe::WQE.set(entry, counter);
        self.post_cqe(cq, *entry, is_solicited);
    }

    fn encode_reception(&self, qp: &Qp, entry: &mut [u8], message: &Reception) {
        let (opcode, word) = match (message.immediate, message.invalidated) {
            (Some(immediate), _) if message.is_write => (RECEIVED_WRITE_IMMEDIATE, immediate),
            (Some(immediate), _) => (RECEIVED_SEND_IMMEDIATE, immediate),
            (_, Some(key)) => (RECEIVED_SEND_INVALIDATE, key),
            _ => (RECEIVED_SEND, self.reported_pkey(qp, message).into()),
        };
        cqe::OPCODE.set(entry, opcode);
        cqe::IMMEDIATE.set(entry, word);
        cqe::GLOBAL.set(entry, message.has_grh);
        cqe::PATH_BITS.set(entry, message.path_bits);
        cqe::REMOTE_QP.set(entry, message.remote_qp);
        cqe::SL.set(entry, message.sl);
        cqe::REMOTE_LID.set(entry, message.remote_lid);
        cqe::LENGTH.set(entry, message.length);
        // It takes the place of the sender's address (rdma-core's `handle_responder`).
        if let Some(bytes) = &message.carried {
            entry[..bytes.len()].copy_from_slice(bytes);
            cqe::CARRIES_MESSAGE.set(entry, true);
        }
    }

    fn reported_pkey(&self, qp: &Qp, message: &Reception) -> u16 {
        let port = self.chip.adapter.port(PORT);
        match qp.service {
            Service::Gsi if self.traits().reports_raw_values => message.pkey,
            Service::Gsi => port
                .and_then(|port| port.pkey(message.pkey_index))
                .unwrap_or(0),
            _ => 0,
        }
    }
}
