//! Ending work requests.

use ironband_fabric::packet::Headers;

use super::device::{Device, Hca, QpOf};
use super::work::{Completion, Queue, Reception, SendWqe, Syndrome};

impl<F: Hca> Device<'_, F> {
    pub(super) fn complete_send(&mut self, qp: &mut QpOf<F>, wqe: &SendWqe) {
        if wqe.is_signalled {
            let (operation, length) = (wqe.operation, wqe.length);
            F::complete(self, qp, wqe.index, Completion::Sent { operation, length });
        }
    }

    /// A failure is reported even if the request was unsignalled (rxe's `do_complete`).
    pub(super) fn fail_send(&mut self, qp: &mut QpOf<F>, index: u32, syndrome: Syndrome) {
        let queue = Queue::Send;
        F::complete(self, qp, index, Completion::Failed { queue, syndrome });
    }

    pub(super) fn fail_receive(&mut self, qp: &mut QpOf<F>, index: u32, syndrome: Syndrome) {
        let queue = Queue::Receive;
        F::complete(self, qp, index, Completion::Failed { queue, syndrome });
    }

    /// Describes a send of `length` bytes whose last packet has these headers.
    pub(super) fn reception(&self, qp: &QpOf<F>, headers: &Headers, length: u64) -> Reception {
        let port = self.chip.adapter.port(qp.attributes.port);
        let lmc = port.map_or(0, |port| port.lmc());
        Reception {
            is_write: false,
            opcode: headers.bth.opcode,
            is_solicited: headers.bth.solicited,
            length,
            immediate: headers.immediate,
            carried: None,
            invalidated: headers.invalidate,
            pkey: headers.bth.pkey,
            remote_qp: headers
                .deth
                .map_or(qp.attributes.remote_qp, |deth| deth.src_qp),
            remote_lid: headers.lrh.slid,
            sl: headers.lrh.sl,
            path_bits: headers.lrh.dlid & ((1 << lmc) - 1),
            has_grh: false,
            pkey_index: 0,
            ip: None,
        }
    }
}
