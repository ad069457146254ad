//! Receive queues: taking their WQEs, scattering into them, and completing them.

use ironband_fabric::packet::Headers;

use super::send::Pointer;
use crate::card::Device;
use crate::card::limits::RECEIVE_WQE_BYTES;
use crate::card::queue::{Completion, Denied, Domain, Qp, Right, Syndrome, WorkRing};
use crate::layout::context::qp;
use crate::layout::ring::{cqe, receive_record, segment};

/// The key that ends a list shorter than its WQE.
const TERMINATOR: u32 = 0x100;

/// What a receive completion reports.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Received {
    WriteImmediate = 0,
    Send = 1,
    SendImmediate = 2,
}

impl Received {
    pub fn send(headers: &Headers) -> Self {
        if headers.immediate.is_some() {
            Self::SendImmediate
        } else {
            Self::Send
        }
    }
}

pub(in crate::card) struct ReceiveQueue {
    pub ring: WorkRing,
    record: u64,
    capacity: u32,
    /// What the doorbell record said when last read.
    posted: u16,
    taken: u16,
}

impl ReceiveQueue {
    pub fn new(ring: WorkRing, record: u64, capacity: u32) -> Self {
        Self {
            ring,
            record,
            capacity,
            posted: 0,
            taken: 0,
        }
    }

    /// How many WQEs there are, without a new look at the record.
    pub fn known_wqes(&self) -> u32 {
        self.posted.wrapping_sub(self.taken).into()
    }
}

pub(in crate::card) struct ReceiveWqe {
    index: u32,
    pd: u32,
    pointers: Vec<Pointer>,
}

impl Device<'_> {
    /// Reads the doorbell record, and returns how many WQEs there are.
    pub(in crate::card) fn recount_wqes(&mut self, queue: &mut ReceiveQueue) -> u32 {
        let mut record = [0; receive_record::BYTES];
        self.dma_read(queue.record, &mut record);
        let posted = receive_record::POSTED.get(&record) as u16;
        let ReceiveQueue {
            taken, capacity, ..
        } = *queue;
        if u32::from(posted.wrapping_sub(taken)) > capacity {
            violation!(
                self,
                DoorbellRecord,
                "a receive record says {posted} with {taken} taken, but the queue holds {capacity}"
            );
        } else {
            queue.posted = posted;
        }
        queue.known_wqes()
    }

    /// Counts one WQE as taken, if there is one, and returns how many were taken before it.
    pub(in crate::card) fn count_off_wqe(&mut self, queue: &mut ReceiveQueue) -> Option<u32> {
        if queue.known_wqes() == 0 && self.recount_wqes(queue) == 0 {
            return None;
        }
        let index = queue.taken;
        queue.taken = index.wrapping_add(1);
        Some(index.into())
    }

    pub(super) fn take_receive_wqe(&mut self, qp: &mut Qp) -> Option<ReceiveWqe> {
        if let Some(wqe) = qp.responder.unused_wqe.take() {
            return Some(wqe);
        }
        let Some(queue) = &mut qp.receive else {
            return self.take_shared_wqe(qp.get(qp::SRQ));
        };
        let index = self.count_off_wqe(queue)?;
        let bytes = &mut [0; RECEIVE_WQE_BYTES as usize][..queue.ring.stride];
        self.log.counts.dma_reads += 1;
        self.peek_wqe(&queue.ring, index, bytes);
        Some(self.parse_receive_wqe(index, qp.get(qp::PD), bytes))
    }

    pub(in crate::card) fn parse_receive_wqe(
        &mut self,
        index: u32,
        pd: u32,
        segments: &[u8],
    ) -> ReceiveWqe {
        let pointers = segments.chunks_exact(segment::BYTES).map(Pointer::parse);
        let pointers: Vec<_> = pointers
            .take_while(|pointer| pointer.key != TERMINATOR)
            .collect();
        if pointers
            .iter()
            .any(|pointer| pointer.key == 0 && pointer.length == 0)
        {
            violation!(
                self,
                ReceiveWqe,
                "receive WQE {index} is short but has no terminator"
            );
        }
        ReceiveWqe {
            index,
            pd,
            pointers,
        }
    }

    /// Stores part of a message in a receive WQE's buffers.
    pub(super) fn fill(
        &mut self,
        qp: &Qp,
        wqe: &ReceiveWqe,
        offset: u64,
        data: &[u8],
    ) -> Result<(), Syndrome> {
        let capacity: u64 = wqe
            .pointers
            .iter()
            .map(|pointer| u64::from(pointer.length))
            .sum();
        if offset + data.len() as u64 > capacity {
            return Err(Syndrome::LocalLength);
        }
        let domain = Domain {
            pd: wqe.pd,
            ..qp.domain()
        };
        self.scatter(domain, wqe.pointers.iter().copied(), offset, data)
            .map_err(|Denied| Syndrome::LocalProtection)
    }

    pub(super) fn scatter(
        &mut self,
        domain: Domain,
        pointers: impl Iterator<Item = Pointer>,
        mut offset: u64,
        mut data: &[u8],
    ) -> Result<(), Denied> {
        for Pointer {
            key,
            address,
            length,
        } in pointers
        {
            let skip = offset.min(length.into());
            let (part, rest) = data.split_at(data.len().min(length as usize - skip as usize));
            if !part.is_empty() {
                let address = address.checked_add(skip).ok_or(Denied)?;
                let grant =
                    self.grant(domain, Right::LocalWrite, key, address, part.len() as u64)?;
                self.write_granted(grant, part)?;
            }
            (offset, data) = (offset - skip, rest);
        }
        Ok(())
    }

    /// The completion of a message whose last packet has these headers.
    pub(super) fn reception(
        &self,
        qp: &Qp,
        wqe: &ReceiveWqe,
        kind: Received,
        headers: &Headers,
        length: u64,
    ) -> Completion {
        let mut completion = Completion::new(qp.number, wqe.index, false, kind as u8);
        let lmc = self.adapter.port(qp.port()).map_or(0, |port| port.lmc());
        let entry = &mut completion.entry;
        cqe::IMMEDIATE.set(entry, headers.immediate.unwrap_or(0));
        cqe::PATH_BITS.set(entry, headers.lrh.dlid & ((1 << lmc) - 1));
        cqe::REMOTE_QP.set(
            entry,
            headers
                .deth
                .map_or(qp.get(qp::REMOTE_QP), |deth| deth.src_qp),
        );
        cqe::SL.set(entry, headers.lrh.sl);
        cqe::REMOTE_LID.set(entry, headers.lrh.slid);
        cqe::LENGTH.set(entry, length);
        completion.solicited = headers.bth.solicited;
        completion
    }

    pub(super) fn fail_receive(&mut self, qp: &Qp, wqe: &ReceiveWqe, syndrome: Syndrome) {
        self.fail_receive_at(qp, wqe.index, syndrome);
    }

    fn fail_receive_at(&mut self, qp: &Qp, index: u32, syndrome: Syndrome) {
        self.count_failure(syndrome, false);
        self.complete(
            qp.get(qp::RECEIVE_CQ),
            Completion::failed(qp.number, index, false, syndrome),
        );
    }

    /// Flushes the WQEs now posted on a QP's own receive queue. Returns whether there were any.
    pub(super) fn flush_receives(&mut self, qp: &mut Qp) -> bool {
        let count = qp
            .receive
            .as_mut()
            .map_or(0, |queue| self.recount_wqes(queue));
        for _ in 0..count {
            if let Some(index) = qp
                .receive
                .as_mut()
                .and_then(|queue| self.count_off_wqe(queue))
            {
                self.fail_receive_at(qp, index, Syndrome::Flushed);
            }
        }
        count > 0
    }
}
