//! The ring of a completion queue.

use super::doorbell::{Doorbells, INDEX_MASK};
use super::layout::entry::{Cqe, InboundRing, Reader};
use crate::common::completion::{sent, status};
use crate::common::owner;
use crate::common::wqe::{QPN_MASK, opcode};
use crate::dma::{Record, Region};
use crate::family::{CompletionEntry, CompletionRing, Glance, Outcome, Received};
use crate::types::{Done, Source};

pub struct CqRing<'m> {
    ring: InboundRing<'m>,
    reader: Reader<'m>,
    record: Record<'m>,
    doorbells: &'m Doorbells<'m>,
}

impl<'m> CqRing<'m> {
    pub fn new(
        memory: Region<'m>,
        entries: u32,
        record: Region<'m>,
        doorbells: &'m Doorbells<'m>,
    ) -> Self {
        record.fill(0);
        let ring = InboundRing::marked(memory, entries, Cqe::INVALID << 4);
        Self {
            ring,
            reader: ring.reader(),
            record: Record::new(record),
            doorbells,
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
        const SENT: u8 = Cqe::SENT << 4;
        const RECEIVED: u8 = Cqe::RECEIVED << 4;
        const CARRIED: u8 = RECEIVED | Cqe::CARRIES_MESSAGE;
        let Some((entry, last)) = self.reader.peek() else {
            return Glance::Empty;
        };
        let cqe: Cqe = entry.read();
        let (qp, len) = (entry.get32(Cqe::QPN_AT) & QPN_MASK, cqe.byte_count.get());
        match last {
            SENT if cqe.send_opcode() == opcode::SEND => Glance::Sent {
                qp,
                wqe: cqe.wqe_counter.get(),
            },
            CARRIED if len as usize <= Cqe::MESSAGE_MAX => Glance::Carried {
                qp,
                message: entry.part(0, len as usize),
            },
            RECEIVED => Glance::Received { qp, len },
            _ => Glance::Other,
        }
    }

    #[inline(always)]
    fn sender(&self) -> (Source, bool) {
        let cqe: Cqe = self.reader.entry().read();
        (cqe.source(), cqe.checksum_ok())
    }

    #[inline]
    fn advance(&self) {
        self.reader.advance();
    }

    #[inline]
    fn carried(&self, index: u32) -> Option<Region<'_>> {
        let entry = self.ring.entry(index);
        let cqe: Cqe = entry.read();
        let len = Cqe::MESSAGE_MAX.min(cqe.byte_count.get() as usize);
        cqe.carries_message().then(|| entry.part(0, len))
    }

    #[inline]
    fn get(&self, index: u32) -> Option<CompletionEntry> {
        let cqe: Cqe = self.ring.get(index)?;
        Some(CompletionEntry {
            qp: cqe.qpn(),
            wqe: cqe.wqe_counter.get(),
            outcome: match cqe.opcode() {
                Cqe::SENT => Outcome::Send(sent(cqe.send_opcode())),
                Cqe::SEND_ERROR => Outcome::Send(Done::SendFailed(status(cqe.syndrome))),
                _ => Outcome::Receive(received(&cqe)),
            },
        })
    }

    fn move_entry(&self, from: u32, to: u32) {
        self.ring.move_entry(from, to);
    }

    #[inline]
    fn release(&self, index: u32) {
        owner::release(|| self.record.region().put32(0, index & INDEX_MASK));
    }

    #[inline]
    fn arm(&self, number: u32, events: u32, index: u32) {
        self.doorbells
            .arm_cq(self.record.region(), number, events, index);
    }
}

#[inline]
fn received(cqe: &Cqe) -> Received {
    let (len, immediate) = (cqe.byte_count.get(), cqe.immediate.get());
    match cqe.opcode() {
        Cqe::RECEIVE_ERROR => Received::Failed(status(cqe.syndrome)),
        Cqe::WRITTEN => Received::Written { immediate, len },
        opcode @ Cqe::RECEIVED..=Cqe::RECEIVED_INVALIDATE => Received::Message {
            len,
            immediate: (opcode == Cqe::RECEIVED_IMMEDIATE).then_some(immediate),
            source: cqe.source(),
            checksum_ok: cqe.checksum_ok(),
        },
        _ => Received::Unknown,
    }
}
