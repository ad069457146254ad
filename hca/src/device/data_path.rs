//! Posting and polling: from an id to its queue, and from a completion back to its request. This
//! takes any request and any completion; the usual ones get no further than `shortcuts`.

use heapless::vec::VecView;

use super::shortcuts::OWN_QKEY;
use super::tables::ports::PortTable;
use super::tables::qp::QueuePair;
use super::tables::queues::SrqTable;
use super::tables::{CompletionCounts, Tables};
use crate::dma::Region;
use crate::family::{CompletionEntry, Destination, Family, Outcome, Received, SpecialRoute};
use crate::ib::{Pkey, Qkey};
use crate::queue::finish_receive;
use crate::types::{
    Completion, Cq, Done, Error, Operation, Polled, PostError, Qp, QpKind, Send, Srq, Status,
};
use crate::{BufferQueue, Id};

#[derive(Clone, Copy, Debug)]
pub enum ReceiveQueueId {
    Own(Id<Qp>),
    Shared(Id<Srq>),
}

/// The requests before `first` are in the ring already.
#[inline]
pub fn post_send<'m, F: Family<'m>>(
    tables: &mut Tables<'m, F>,
    id: Id<Qp>,
    requests: &mut [Send<'_, 'm>],
    first: usize,
) -> Result<(), PostError> {
    let qp = (tables.qps.open(id)).map_err(|error| PostError { posted: 0, error })?;
    let (addresses, ports, spec) = (&*tables.addresses.borrow(), &tables.ports, &qp.setup.spec);
    let (own_qkey, own_pkey_index) = (qp.qkey, qp.queues.pkey_index.get());
    qp.queues.sends.post(requests, first, |operation| {
        let &Operation::Datagram {
            ah,
            qpn,
            qkey,
            pkey_index,
        } = operation
        else {
            return Ok(None);
        };
        let handle = addresses.get(ah).ok_or(Error::Stale)?;
        let is_special = spec.kind.is_special();
        if handle.vector.port != spec.port || (handle.pd != spec.pd && !is_special) {
            return Err(Error::Invalid(
                "address handle: it is for another port or domain",
            ));
        }
        if F::PKEY_PER_QP && spec.kind == QpKind::Gsi && pkey_index != own_pkey_index {
            return Err(Error::Invalid(
                "P_Key index: this card's QP1 sends only with its own",
            ));
        }
        let route = SpecialRoute {
            pkey_index: match spec.kind {
                QpKind::Gsi => pkey_index,
                _ => own_pkey_index,
            },
            vector: &handle.vector,
            port: ports.get(spec.port).ok_or(Error::Stale)?,
        };
        Ok(Some(Destination {
            address: &handle.address,
            qpn,
            // A card would do it for an ordinary QP, but an InfiniHost then wants another opcode.
            qkey: match qkey {
                Qkey(bits) if bits & OWN_QKEY != 0 => own_qkey,
                _ => qkey,
            },
            route: is_special.then_some(route),
        }))
    })
}

#[inline]
pub fn post_receive<'m, F: Family<'m>>(
    tables: &mut Tables<'m, F>,
    queue: ReceiveQueueId,
    buffers: &mut BufferQueue<'m>,
) -> Result<(), Error> {
    match queue {
        ReceiveQueueId::Own(id) => tables.qps.open(id)?.queues.receives.post(buffers),
        ReceiveQueueId::Shared(id) => tables.srqs.open(id)?.queue.post(buffers),
    }
}

#[inline]
pub fn receive_room<'m, F: Family<'m>>(
    tables: &mut Tables<'m, F>,
    queue: ReceiveQueueId,
) -> Result<u32, Error> {
    Ok(match queue {
        ReceiveQueueId::Own(id) => tables.qps.open(id)?.queues.receives.room(),
        ReceiveQueueId::Shared(id) => tables.srqs.open(id)?.queue.room(),
    })
}

/// Adds to what has been `polled` already.
#[inline]
pub fn poll_cq<'m, F: Family<'m>>(
    tables: &mut Tables<'m, F>,
    id: Id<Cq>,
    into: &mut VecView<Completion<'m>>,
    mut polled: Polled,
) -> Result<Polled, Error> {
    let cq = tables.cqs.open(id)?.seat;
    if into.is_full() {
        return Ok(polled);
    }
    cq.queue.poll(|entry, carried| {
        let counts = &mut tables.completions;
        let Some((_, qp)) = tables.qps.find(entry.qp) else {
            counts.unexpected += 1;
            return true;
        };
        let completion = complete(qp, &mut tables.srqs, &tables.ports, counts, entry, carried);
        // What is dropped here returns its buffer to its pool.
        if qp.closing {
            return true;
        }
        cq.expect(qp.queues, entry.qp);
        if let Some(completion) = completion {
            polled = match (polled, completion.done) {
                (Polled::Failure, _) | (_, Done::SendFailed(_) | Done::ReceiveFailed(_)) => {
                    Polled::Failure
                }
                _ => Polled::Successes,
            };
            assert!(into.push(completion).is_ok(), "there was room");
        }
        !into.is_full()
    });
    Ok(polled)
}

/// Retires the request that `entry` is about. `None` if its owner is not to hear of it.
#[inline]
fn complete<'m, F: Family<'m>>(
    qp: &mut QueuePair<'m, F>,
    srqs: &mut SrqTable<'m, F::SharedRing>,
    ports: &PortTable<'m>,
    counts: &mut CompletionCounts,
    entry: CompletionEntry,
    carried: Option<Region<'_>>,
) -> Option<Completion<'m>> {
    let (request, done, buffer) = match entry.outcome {
        Outcome::Send(done) => {
            let Some(sent) = qp.queues.sends.retire(entry.wqe) else {
                counts.unexpected += 1;
                return None;
            };
            match done {
                Done::SendFailed(status) => note_failure(qp, counts, true, status),
                _ if sent.is_reported => {}
                _ => return None,
            }
            (sent.id, done, sent.buffer)
        }
        Outcome::Receive(received) => {
            let buffer = match qp.srq() {
                None => qp.queues.receives.retire(),
                Some(srq) => srqs.get(srq).and_then(|srq| srq.queue.retire(entry.wqe)),
            };
            let Some(mut buffer) = buffer else {
                counts.unexpected += 1;
                return None;
            };
            if let Received::Failed(status) = received {
                note_failure(qp, counts, false, status);
            }
            let mut done = finish_receive(qp.setup.spec.kind, received, carried, &mut buffer);
            if F::PKEY_PER_QP
                && let Done::Datagram { source, .. } = &mut done
            {
                source.pkey_index = received_pkey_index(qp, ports, Pkey(source.pkey_index));
            }
            (0, done, Some(buffer))
        }
    };
    Some(Completion {
        qp: qp.queues.id(),
        token: qp.queues.token,
        id: request,
        done,
        buffer,
    })
}

/// Only QP1 receives under any key but its own. One that has left the table gives an index past it.
#[inline]
fn received_pkey_index<'m, F: Family<'m>>(
    qp: &QueuePair<'m, F>,
    ports: &PortTable<'m>,
    pkey: Pkey,
) -> u16 {
    if qp.setup.spec.kind != QpKind::Gsi {
        return qp.queues.pkey_index.get();
    }
    let port = ports.get(qp.setup.spec.port);
    port.and_then(|port| port.pkey_index(pkey))
        .unwrap_or(u16::MAX)
}

fn note_failure<'m, F: Family<'m>>(
    qp: &mut QueuePair<'m, F>,
    counts: &mut CompletionCounts,
    is_send: bool,
    status: Status,
) {
    counts.failed += u64::from(status != Status::Flushed);
    qp.on_failed_request(is_send, status);
}
