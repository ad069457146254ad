//! The ring of a completion queue.

use super::doorbell::{Doorbells, INDEX_MASK};
use super::layout::entry::{Cqe, Origin};
use crate::common::completion::{self, status};
use crate::common::owner;
use crate::dma::{Record, Region};
use crate::family::{CompletionEntry, CompletionRing, Glance, Outcome, Received};
use crate::hcr::layout::event::{InboundRing, Reader};
use crate::ib::{Lid, Qpn};
use crate::types::{Done, Source};

pub struct CqRing<'m> {
    ring: InboundRing<'m>,
    reader: Reader<'m>,
    record: Record<'m>,
    doorbells: &'m Doorbells<'m>,
}

impl<'m> CqRing<'m> {
    pub fn new(ring: InboundRing<'m>, record: Region<'m>, doorbells: &'m Doorbells<'m>) -> Self {
        record.fill(0);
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
        let Some((entry, control)) = self.reader.peek() else {
            return Glance::Empty;
        };
        let cqe: Cqe = entry.read();
        match control {
            Cqe::SENT => Glance::Sent {
                qp: cqe.qpn.get(),
                wqe: cqe.wqe_index.get(),
            },
            Cqe::RECEIVED => Glance::Received {
                qp: cqe.qpn.get(),
                len: cqe.byte_count.get(),
            },
            _ => Glance::Other,
        }
    }

    #[inline(always)]
    fn sender(&self) -> (Source, bool) {
        let cqe: Cqe = self.reader.entry().read();
        (source(&cqe), cqe.checksum_ok())
    }

    #[inline]
    fn advance(&self) {
        self.reader.advance();
    }

    #[inline]
    fn get(&self, index: u32) -> Option<CompletionEntry> {
        let cqe: Cqe = self.ring.get(index)?;
        Some(CompletionEntry {
            qp: cqe.qpn.get(),
            wqe: cqe.wqe_index.get(),
            outcome: if cqe.control.is_send() {
                Outcome::Send(sent(&cqe))
            } else {
                Outcome::Receive(received(&cqe))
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
fn sent(cqe: &Cqe) -> Done {
    match cqe.control.opcode() {
        Cqe::ERROR => Done::SendFailed(status(cqe.syndrome())),
        opcode => completion::sent(opcode),
    }
}

#[inline]
fn received(cqe: &Cqe) -> Received {
    let (len, immediate) = (cqe.byte_count.get(), cqe.immediate.get());
    match cqe.control.opcode() {
        Cqe::ERROR => Received::Failed(status(cqe.syndrome())),
        Cqe::WRITTEN => Received::Written { immediate, len },
        opcode @ Cqe::RECEIVED..=Cqe::RECEIVED_INVALIDATE => Received::Message {
            len,
            immediate: (opcode == Cqe::RECEIVED_IMMEDIATE).then_some(immediate),
            source: source(cqe),
            checksum_ok: cqe.checksum_ok(),
        },
        _ => Received::Unknown,
    }
}

#[inline]
fn source(cqe: &Cqe) -> Source {
    let origin = Origin(cqe.origin.get());
    Source {
        qpn: Qpn(origin.qpn()),
        lid: Lid(cqe.slid.get()),
        sl: cqe.sl(),
        path_bits: origin.path_bits(),
        pkey_index: cqe.pkey_index(),
        has_grh: origin.has_grh(),
    }
}
