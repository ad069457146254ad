//! The ring of a completion queue. Its owner bits do not alternate, so every entry that has been
//! read must be handed back, or it would be read again a lap later.

use core::cell::Cell;

use super::layout::Cqe;
use super::records::Record;
use super::sizes::wqe_name;
use crate::Platform;
use crate::common::completion::{sent, status};
use crate::common::wqe::{QPN_MASK, opcode};
use crate::dma::write_barrier;
use crate::family::{CompletionEntry, CompletionRing, Glance, Outcome, Received};
use crate::hcr::layout::context::Path;
use crate::hcr::layout::event::{InboundRing, Reader};
use crate::hcr::reset::DOORBELLS;
use crate::hcr::wqe::{arm_request, arm_sequence};
use crate::ib::{Lid, Qpn};
use crate::types::{Done, Source};

/// In the doorbell page.
const ARM: usize = 0x20;
/// In the record that arms a CQ.
const ON_ANY: u32 = 2;

/// The opcodes of packets, without their transport.
const OPERATION_MASK: u8 = 0x1f;
const SEND_LAST: u8 = 0x02;
const SEND_LAST_IMMEDIATE: u8 = 0x03;
const SEND_ONLY: u8 = 0x04;
const SEND_ONLY_IMMEDIATE: u8 = 0x05;
const WRITE_LAST_IMMEDIATE: u8 = 0x09;
const WRITE_ONLY_IMMEDIATE: u8 = 0x0b;

pub struct CqRing<'m> {
    ring: InboundRing<'m>,
    reader: Reader<'m>,
    consumer: Record<'m>,
    arming: Record<'m>,
    platform: &'m dyn Platform,
    /// The doorbell page's offset.
    doorbells: usize,
    /// The running index of the first entry that has not been handed back.
    released: Cell<u32>,
}

impl<'m> CqRing<'m> {
    pub fn new(
        ring: InboundRing<'m>,
        [consumer, arming]: [Record<'m>; 2],
        platform: &'m dyn Platform,
        doorbells: usize,
    ) -> Self {
        Self {
            ring,
            reader: ring.reader(),
            consumer,
            arming,
            platform,
            doorbells,
            released: Cell::new(0),
        }
    }
}

impl CompletionRing for CqRing<'_> {
    #[inline]
    fn entries(&self) -> u32 {
        self.ring.entries()
    }

    #[inline(always)]
    fn glance(&self) -> Glance<'_> {
        let Some((entry, _)) = self.reader.peek() else {
            return Glance::Empty;
        };
        let cqe: Cqe = entry.read();
        match (cqe.direction & Cqe::IS_SEND != 0, cqe.opcode) {
            (true, opcode::SEND) => Glance::Sent {
                qp: cqe.qpn.get(),
                wqe: wqe_name(cqe.wqe.get()),
            },
            (false, opcode) if matches!(opcode & OPERATION_MASK, SEND_LAST | SEND_ONLY) => {
                Glance::Received {
                    qp: cqe.qpn.get(),
                    len: cqe.byte_count.get(),
                }
            }
            _ => Glance::Other,
        }
    }

    #[inline(always)]
    fn sender(&self) -> (Source, bool) {
        (source(&self.reader.entry().read()), false)
    }

    #[inline]
    fn advance(&self) {
        self.reader.advance_on_same_lap();
    }

    #[inline]
    fn get(&self, index: u32) -> Option<CompletionEntry> {
        let cqe: Cqe = self.ring.get(index & (self.ring.entries() - 1))?;
        let failure = || status((cqe.immediate.get() >> 24) as u8);
        Some(CompletionEntry {
            qp: cqe.qpn.get(),
            // Old firmware misreports the last WQE of a QP's own receive queue, whose name the core
            // does not use.
            wqe: wqe_name(cqe.wqe.get()),
            outcome: match cqe.opcode {
                Cqe::SEND_FAILED => Outcome::Send(Done::SendFailed(failure())),
                Cqe::RECEIVE_FAILED => Outcome::Receive(Received::Failed(failure())),
                opcode if cqe.direction & Cqe::IS_SEND != 0 => Outcome::Send(sent(opcode)),
                _ => Outcome::Receive(received(&cqe)),
            },
        })
    }

    fn move_entry(&self, from: u32, to: u32) {
        self.ring.move_entry(from, to);
    }

    #[inline]
    fn release(&self, index: u32) {
        let mut next = self.released.replace(index);
        while next != index {
            self.ring.give_back(next);
            next = next.wrapping_add(1);
        }
        write_barrier();
        self.consumer.memory.put32(0, index);
    }

    fn arm(&self, number: u32, events: u32, index: u32) {
        let request = self.arming.tag(number) | arm_sequence(events) << 3 | ON_ANY;
        (self.arming.memory).put64(0, u64::from(index) << 32 | u64::from(request));
        write_barrier();
        let value = u64::from(arm_request(events) | number) << 32 | u64::from(index);
        (self.platform).write64(DOORBELLS, self.doorbells + ARM, value.to_be());
    }
}

#[inline]
fn received(cqe: &Cqe) -> Received {
    let (len, immediate) = (cqe.byte_count.get(), cqe.immediate.get());
    match cqe.opcode & OPERATION_MASK {
        WRITE_LAST_IMMEDIATE | WRITE_ONLY_IMMEDIATE => Received::Written { immediate, len },
        opcode => Received::Message {
            len,
            immediate: matches!(opcode, SEND_LAST_IMMEDIATE | SEND_ONLY_IMMEDIATE)
                .then_some(immediate),
            source: source(cqe),
            checksum_ok: false,
        },
    }
}

#[inline]
fn source(cqe: &Cqe) -> Source {
    Source {
        qpn: Qpn(cqe.source_qpn.get() & QPN_MASK),
        lid: Lid(cqe.slid.get()),
        sl: cqe.sl >> 4,
        path_bits: cqe.grh_path_bits & !Path::HAS_GRH,
        pkey_index: (cqe.immediate.get() >> 16) as u16,
        has_grh: cqe.grh_path_bits & Path::HAS_GRH != 0,
    }
}
