//! The receiving half of RC and UC: carrying out requests, and answering them in order.

use ironband_fabric::Packet;
use ironband_fabric::packet::{Aeth, AtomicEth, PAYLOAD_BYTES_MAX, Reth, opcode};

use super::attributes::{Service, State};
use super::device::{Device, Hca, QpOf};
use super::keys::{Denied, Grant, Right};
use super::qp::{Incoming, Pending, Responder, Response};
use super::wire::{ATOMIC_BYTES, MASK_24, aeth};
use super::work::{CARRIED_BYTES_MAX, Completion, Counter, Event, Reception, Syndrome};

/// A PSN less than this far ahead of the expected one is early; any other is a repeat.
const PSN_HALF_RANGE: u32 = 1 << 23;
/// The results kept for answering repeated atomics: as many as can be outstanding.
const ATOMICS_KEPT: usize = 128;
/// Repeated requests are not answered while this many responses wait.
const RESPONSES_MAX: usize = 512;

/// Why a request is not carried out.
#[derive(Clone, Copy)]
enum Refusal {
    NotReady,
    Invalid,
    Access,
    /// The receive WQE has completed with this.
    Local(Syndrome),
}

impl From<Denied> for Refusal {
    fn from(_: Denied) -> Self {
        Self::Access
    }
}

/// Whether a packet of a send or a write starts its message, and whether it ends it.
fn position(operation: u8) -> (bool, bool) {
    match operation % opcode::WRITE_FIRST {
        opcode::SEND_FIRST => (true, false),
        opcode::SEND_MIDDLE => (false, false),
        opcode::SEND_LAST | opcode::SEND_LAST_IMMEDIATE => (false, true),
        _ => (true, true),
    }
}

impl<F: Hca> Device<'_, F> {
    /// A gap in the PSNs gets one NAK, and a duplicate is answered again (`check_psn` in rxe's
    /// responder).
    pub(super) fn receive_request(&mut self, qp: &mut QpOf<F>, packet: &Packet) {
        let bth = packet.headers().bth;
        let ahead = bth.psn.wrapping_sub(qp.responder.expected_psn) & MASK_24;
        if qp.service == Service::Uc {
            return self.receive_unreliable(qp, packet, ahead == 0);
        }
        if ahead >= PSN_HALF_RANGE {
            self.hca.count(qp, Counter::DuplicateRequest);
            answer_again(&mut qp.responder, packet);
        } else if ahead > 0 {
            if !std::mem::replace(&mut qp.responder.is_out_of_sequence, true) {
                self.hca.count(qp, Counter::SequenceNakSent);
                qp.responder
                    .acknowledge(qp.responder.expected_psn, aeth::SEQUENCE_ERROR);
            }
        } else {
            qp.responder.is_out_of_sequence = false;
            match self.carry_out(qp, packet) {
                Ok(psns) => qp.responder.expected_psn = (bth.psn + psns) & MASK_24,
                Err(refusal) => self.refuse_request(qp, bth.psn, refusal),
            }
        }
        if !qp.responder.pending.is_empty() {
            self.schedule(qp);
        }
    }

    /// UC drops a message that it cannot take, and starts afresh with the next.
    fn receive_unreliable(&mut self, qp: &mut QpOf<F>, packet: &Packet, is_in_sequence: bool) {
        let bth = packet.headers().bth;
        if !is_in_sequence || position(bth.opcode & opcode::OPERATION_MASK).0 {
            qp.responder.drop_incoming();
        }
        qp.responder.expected_psn = (bth.psn + 1) & MASK_24;
        match self.carry_out(qp, packet) {
            Ok(_) => {}
            Err(Refusal::Local(_)) => self.enter_error(qp),
            Err(_) => qp.responder.drop_incoming(),
        }
    }

    /// Returns how many PSNs the request takes.
    fn carry_out(&mut self, qp: &mut QpOf<F>, packet: &Packet) -> Result<u32, Refusal> {
        if qp.state == State::Rtr && !std::mem::replace(&mut qp.responder.has_heard_peer, true) {
            F::raise(self, qp, Event::Established);
        }
        let (headers, length) = (packet.headers(), packet.payload().len());
        self.select_srq(qp, headers.xrc_srq)
            .map_err(|Denied| Refusal::Invalid)?;
        let operation = match headers.bth.opcode & opcode::OPERATION_MASK {
            opcode::SEND_LAST_INVALIDATE if headers.invalidate.is_some() => opcode::SEND_LAST,
            opcode::SEND_ONLY_INVALIDATE if headers.invalidate.is_some() => opcode::SEND_ONLY,
            other => other,
        };
        if operation >= opcode::READ_REQUEST {
            return self.carry_out_fetch(qp, packet);
        }
        let (is_first, is_last) = position(operation);
        let fits = if is_last {
            length <= qp.attributes.mtu
        } else {
            length == qp.attributes.mtu
        };
        if !fits || is_first != qp.responder.incoming.is_none() {
            return Err(Refusal::Invalid);
        }
        if operation < opcode::WRITE_FIRST {
            self.store_send(qp, packet, is_last)?;
        } else {
            self.store_write(qp, packet, is_last)?;
        }
        qp.responder.msn = (qp.responder.msn + u32::from(is_last)) & MASK_24;
        if headers.bth.ack_request && qp.service.is_reliable() {
            qp.responder.acknowledge(headers.bth.psn, aeth::ACK);
        }
        Ok(1)
    }

    fn store_send(
        &mut self,
        qp: &mut QpOf<F>,
        packet: &Packet,
        is_last: bool,
    ) -> Result<(), Refusal> {
        let (wqe, offset) = match qp.responder.incoming.take() {
            Some(Incoming::Send { wqe, received }) => (wqe, received),
            Some(Incoming::Write { .. }) => return Err(Refusal::Invalid),
            None => (self.take_receive_wqe(qp).ok_or(Refusal::NotReady)?, 0),
        };
        let data = packet.payload();
        let is_short = offset == 0 && is_last && (1..=CARRIED_BYTES_MAX).contains(&data.len());
        let carried = (is_short && F::carries_messages(qp))
            .then(|| std::array::from_fn(|at| data.get(at).copied().unwrap_or(0)));
        let stored = match carried {
            Some(_) => wqe.check_room(data.len() as u64),
            None => self.fill(qp, &wqe, offset, data),
        };
        if let Err(syndrome) = stored {
            self.fail_receive(qp, wqe.index, syndrome);
            return Err(Refusal::Local(syndrome));
        }
        let (headers, received) = (packet.headers(), offset + data.len() as u64);
        if let Some(key) = headers.invalidate
            && self.hca.invalidate(qp, key).is_err()
        {
            qp.responder.unused_wqe = Some(wqe);
            return Err(Refusal::Invalid);
        }
        if is_last {
            let reception = Reception {
                carried,
                ..self.reception(qp, headers, received)
            };
            F::complete(self, qp, wqe.index, Completion::Received(reception));
        } else {
            qp.responder.incoming = Some(Incoming::Send { wqe, received });
        }
        Ok(())
    }

    fn store_write(
        &mut self,
        qp: &mut QpOf<F>,
        packet: &Packet,
        is_last: bool,
    ) -> Result<(), Refusal> {
        let (headers, data) = (packet.headers(), packet.payload());
        let (target, offset) = match (&qp.responder.incoming, headers.reth) {
            (Some(Incoming::Write { target, received }), _) => (*target, *received),
            (None, Some(target)) => (target, 0),
            _ => return Err(Refusal::Invalid),
        };
        let (received, length) = (offset + data.len() as u64, u64::from(target.length));
        let fits = if is_last {
            received == length
        } else {
            received < length
        };
        if !fits {
            return Err(Refusal::Invalid);
        }
        // All that is left is checked each time, so a write that ends outside changes no byte.
        let rest = Reth {
            address: target.address.wrapping_add(offset),
            length: (length - offset) as u32,
            ..target
        };
        let grant = self.grant_remote(qp, headers.xrc_srq, Right::RemoteWrite, rest)?;
        if headers.immediate.is_some() {
            qp.responder.unused_wqe = Some(self.take_receive_wqe(qp).ok_or(Refusal::NotReady)?);
        }
        if let Some(grant) = grant {
            self.write_granted(grant, data)?;
        }
        qp.responder.incoming = (!is_last).then_some(Incoming::Write { target, received });
        if let Some(wqe) = qp
            .responder
            .unused_wqe
            .take_if(|_| headers.immediate.is_some())
        {
            let reception = Reception {
                is_write: true,
                ..self.reception(qp, headers, length)
            };
            F::complete(self, qp, wqe.index, Completion::Received(reception));
        }
        Ok(())
    }

    /// An access of no bytes needs no key (rxe's `check_rkey`), and gets no grant.
    fn grant_remote(
        &mut self,
        qp: &QpOf<F>,
        xrc_srq: Option<u32>,
        right: Right,
        target: Reth,
    ) -> Result<Option<Grant>, Denied> {
        let Reth {
            address,
            rkey,
            length,
        } = target;
        let is_anothers = length > 0 && self.hca.bound_qp(rkey).is_some_and(|own| own != qp.number);
        if !qp.attributes.access.allows(right) || is_anothers {
            return Err(Denied);
        }
        let domain = self.responder_domain(qp, xrc_srq)?;
        (length > 0)
            .then(|| self.grant(domain, right, rkey, address, length.into()))
            .transpose()
    }

    /// Carries out an atomic, or queues the responses to a read.
    fn carry_out_fetch(&mut self, qp: &mut QpOf<F>, packet: &Packet) -> Result<u32, Refusal> {
        if !F::can_answer_reads(self, qp) {
            return Err(Refusal::Invalid);
        }
        let is_fetch = |pending: &&Pending| {
            !pending.is_repeat && !matches!(pending.response, Response::Acknowledge { .. })
        };
        let outstanding = qp.responder.pending.iter().filter(is_fetch).count();
        if qp.responder.incoming.is_some() || outstanding >= qp.attributes.responder_depth {
            return Err(Refusal::Invalid);
        }
        let (headers, psn) = (packet.headers(), packet.headers().bth.psn);
        let (response, psns) = match (headers.reth, headers.atomic) {
            (Some(rest), _) if u64::from(rest.length) <= qp.attributes.message_bytes_max => {
                self.grant_remote(qp, headers.xrc_srq, Right::RemoteRead, rest)?;
                (
                    Response::Read {
                        rest,
                        xrc_srq: headers.xrc_srq,
                        is_first: true,
                    },
                    rest.length.div_ceil(qp.attributes.mtu as u32).max(1),
                )
            }
            (_, Some(atomic)) if atomic.address.is_multiple_of(ATOMIC_BYTES) => {
                let is_add = headers.bth.opcode & opcode::OPERATION_MASK == opcode::FETCH_ADD;
                let original = self.exchange(qp, atomic, is_add)?;
                qp.responder.atomics.truncate(ATOMICS_KEPT - 1);
                qp.responder.atomics.push_front((psn, original));
                (Response::Atomic { original }, 1)
            }
            _ => return Err(Refusal::Invalid),
        };
        qp.responder.msn = (qp.responder.msn + 1) & MASK_24;
        qp.responder.pending.push_back(Pending {
            psn,
            response,
            is_repeat: false,
        });
        Ok(psns)
    }

    /// The card treats the word as the little-endian host does.
    fn exchange(&mut self, qp: &QpOf<F>, atomic: AtomicEth, is_add: bool) -> Result<u64, Denied> {
        let target = Reth {
            address: atomic.address,
            rkey: atomic.rkey,
            length: ATOMIC_BYTES as u32,
        };
        let grant = self
            .grant_remote(qp, qp.xrc_srq(), Right::Atomic, target)?
            .ok_or(Denied)?;
        let mut word = [0; ATOMIC_BYTES as usize];
        self.read_granted(grant, &mut word)?;
        let original = u64::from_le_bytes(word);
        if is_add {
            self.write_granted(grant, &original.wrapping_add(atomic.swap_add).to_le_bytes())?;
        } else if original == atomic.compare {
            self.write_granted(grant, &atomic.swap_add.to_le_bytes())?;
        }
        Ok(original)
    }

    fn refuse_request(&mut self, qp: &mut QpOf<F>, psn: u32, refusal: Refusal) {
        let (syndrome, event) = match refusal {
            Refusal::NotReady => {
                self.hca.count(qp, Counter::RnrNakSent);
                qp.responder.is_out_of_sequence = true;
                return qp
                    .responder
                    .acknowledge(psn, aeth::NOT_READY | qp.attributes.rnr_timer);
            }
            Refusal::Invalid => (
                aeth::INVALID_REQUEST,
                Some((Event::InvalidRequest, Counter::InvalidRequest)),
            ),
            Refusal::Access => (
                aeth::ACCESS_ERROR,
                Some((Event::AccessError, Counter::AccessError)),
            ),
            Refusal::Local(Syndrome::LocalLength) => (aeth::INVALID_REQUEST, None),
            Refusal::Local(_) => (aeth::OPERATION_ERROR, None),
        };
        // The earlier responses go first, so that the requester blames the right request.
        qp.responder.acknowledge(psn, syndrome);
        for _ in 0..2 * RESPONSES_MAX {
            if !self.send_response(qp) {
                break;
            }
        }
        if let Some((event, counter)) = event {
            self.hca.count(qp, counter);
            F::raise(self, qp, event);
        }
        self.enter_error(qp);
    }

    /// Sends the next packet that is owed to the peer. Returns whether there was one.
    pub(super) fn send_response(&mut self, qp: &mut QpOf<F>) -> bool {
        let Some(pending) = qp.responder.pending.pop_front() else {
            return false;
        };
        let (operation, syndrome, original) = match pending.response {
            Response::Acknowledge { syndrome } => (opcode::ACKNOWLEDGE, syndrome, None),
            Response::Atomic { original } => {
                (opcode::ATOMIC_ACKNOWLEDGE, aeth::ACK, Some(original))
            }
            Response::Read {
                rest,
                xrc_srq,
                is_first,
            } => {
                if let Err(Denied) = self.send_read_response(qp, &pending, rest, xrc_srq, is_first)
                {
                    qp.responder.pending.clear();
                    self.refuse_request(qp, pending.psn, Refusal::Access);
                }
                return true;
            }
        };
        self.send_to_peer(qp, operation, pending.psn, &[], |headers| {
            headers.aeth = Some(Aeth {
                syndrome,
                msn: qp.responder.msn,
            });
            headers.atomic_ack = original;
        });
        true
    }

    fn send_read_response(
        &mut self,
        qp: &mut QpOf<F>,
        pending: &Pending,
        rest: Reth,
        xrc_srq: Option<u32>,
        is_first: bool,
    ) -> Result<(), Denied> {
        let length = rest.length.min(qp.attributes.mtu as u32);
        let payload = &mut [0; PAYLOAD_BYTES_MAX][..length as usize];
        let part = Reth { length, ..rest };
        if let Some(grant) = self.grant_remote(qp, xrc_srq, Right::RemoteRead, part)? {
            self.read_granted(grant, payload)?;
        }
        let operation = match (is_first, length == rest.length) {
            (true, true) => opcode::READ_RESPONSE_ONLY,
            (true, false) => opcode::READ_RESPONSE_FIRST,
            (false, false) => opcode::READ_RESPONSE_MIDDLE,
            (false, true) => opcode::READ_RESPONSE_LAST,
        };
        self.send_to_peer(qp, operation, pending.psn, payload, |headers| {
            headers.aeth = Some(Aeth {
                syndrome: aeth::ACK,
                msn: qp.responder.msn,
            });
        });
        if length < rest.length {
            let rest = Reth {
                address: rest.address + u64::from(length),
                length: rest.length - length,
                ..rest
            };
            let (psn, response) = (
                (pending.psn + 1) & MASK_24,
                Response::Read {
                    rest,
                    xrc_srq,
                    is_first: false,
                },
            );
            qp.responder.pending.push_front(Pending {
                psn,
                response,
                ..*pending
            });
        }
        Ok(())
    }
}

/// Answers a request that has been carried out already. Only a read is done again.
fn answer_again(responder: &mut Responder, packet: &Packet) {
    let (headers, mut psn) = (packet.headers(), packet.headers().bth.psn);
    if responder.pending.len() >= RESPONSES_MAX {
        return;
    }
    let response = match headers.bth.opcode & opcode::OPERATION_MASK {
        opcode::READ_REQUEST => headers.reth.map(|rest| Response::Read {
            rest,
            xrc_srq: headers.xrc_srq,
            is_first: true,
        }),
        opcode::COMPARE_SWAP | opcode::FETCH_ADD => {
            let kept = responder.atomics.iter().find(|&&(at, _)| at == psn);
            kept.map(|&(_, original)| Response::Atomic { original })
        }
        _ => {
            // It acknowledges the last request carried out, and never a PSN that only seems old
            // (`duplicate_request` in rxe).
            psn = responder.expected_psn.wrapping_sub(1) & MASK_24;
            headers.bth.ack_request.then_some(Response::Acknowledge {
                syndrome: aeth::ACK,
            })
        }
    };
    responder.pending.extend(response.map(|response| Pending {
        psn,
        response,
        is_repeat: true,
    }));
}

#[cfg(test)]
mod tests {
    use ironband_fabric::packet::{Bth, Headers};

    use super::*;

    #[test]
    fn a_duplicate_send_is_answered_with_the_last_psn_carried_out() {
        for (expected_psn, duplicate, acknowledged) in [(10, 3, 9), (0, 0x90_0000, MASK_24)] {
            let mut responder = Responder {
                expected_psn,
                ..Responder::default()
            };
            let bth = Bth {
                opcode: opcode::SEND_ONLY,
                ack_request: true,
                psn: duplicate,
                ..Bth::default()
            };
            let headers = Headers {
                bth,
                ..Headers::default()
            };
            answer_again(&mut responder, &Packet::new(&headers, &[]));
            let answers = Vec::from_iter(responder.pending.iter().map(|answer| answer.psn));
            assert_eq!(answers, [acknowledged]);
        }
    }
}
