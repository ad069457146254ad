//! The receiving half of RC and UC: carrying out requests, and answering them in order.

use std::collections::VecDeque;

use ironband_fabric::Packet;
use ironband_fabric::packet::{Aeth, AtomicEth, PAYLOAD_BYTES_MAX, Reth, opcode};

use super::receive::{ReceiveWqe, Received};
use super::recovery::aeth;
use super::requester::ATOMIC_BYTES;
use crate::Nanos;
use crate::card::Device;
use crate::card::limits::MASK_24;
use crate::card::queue::{Denied, Grant, Qp, Right, Service, State, Syndrome, event};
use crate::layout::Field;
use crate::layout::context::qp;
use crate::layout::mailbox::diagnostics;

/// A PSN less than this far ahead of the expected one is early; any other is a repeat.
const PSN_HALF_RANGE: u32 = 1 << 23;
/// The results kept for answering repeated atomics: as many as can be outstanding.
const ATOMICS_KEPT: usize = 128;
/// Repeated requests are not answered while this many responses wait.
const RESPONSES_MAX: usize = 512;

/// A message of which some packets have come.
enum Incoming {
    Send { wqe: ReceiveWqe, received: u64 },
    Write { target: Reth, received: u64 },
}

enum Response {
    Acknowledge { syndrome: u8 },
    Atomic { original: u64 },
    Read { rest: Reth, is_first: bool },
}

struct Pending {
    psn: u32,
    response: Response,
    is_repeat: bool,
}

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

#[derive(Default)]
pub(in crate::card) struct Responder {
    pub expected_psn: u32,
    /// The number of messages completed.
    msn: u32,
    /// A NAK has been sent for the expected PSN, so later packets are dropped in silence.
    is_out_of_sequence: bool,
    has_heard_peer: bool,
    incoming: Option<Incoming>,
    /// What a UC message that lost a packet had taken.
    pub(super) unused_wqe: Option<ReceiveWqe>,
    pending: VecDeque<Pending>,
    atomics: VecDeque<(u32, u64)>,
    pub(super) flush_interval: Nanos,
}

impl Responder {
    fn acknowledge(&mut self, psn: u32, syndrome: u8) {
        // This one covers an acknowledgement that has not left yet.
        self.pending.pop_back_if(|last| {
            matches!(
                last.response,
                Response::Acknowledge {
                    syndrome: aeth::ACK
                }
            )
        });
        self.pending.push_back(Pending {
            psn,
            response: Response::Acknowledge { syndrome },
            is_repeat: false,
        });
    }

    fn drop_incoming(&mut self) {
        if let Some(Incoming::Send { wqe, .. }) = self.incoming.take() {
            self.unused_wqe = Some(wqe);
        }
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

impl Device<'_> {
    pub(super) fn receive_request(&mut self, qp: &mut Qp, packet: &Packet) {
        let bth = packet.headers().bth;
        let ahead = bth.psn.wrapping_sub(qp.responder.expected_psn) & MASK_24;
        if qp.service == Service::Uc {
            return self.receive_unreliable(qp, packet, ahead == 0);
        }
        if ahead >= PSN_HALF_RANGE {
            self.count_error(diagnostics::REPEATS);
            answer_again(&mut qp.responder, packet);
        } else if ahead > 0 {
            if !std::mem::replace(&mut qp.responder.is_out_of_sequence, true) {
                self.count_error(diagnostics::RECEIVED_OUT_OF_SEQUENCE);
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
    fn receive_unreliable(&mut self, qp: &mut Qp, packet: &Packet, is_in_sequence: bool) {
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
    fn carry_out(&mut self, qp: &mut Qp, packet: &Packet) -> Result<u32, Refusal> {
        if qp.state == State::Rtr && !std::mem::replace(&mut qp.responder.has_heard_peer, true) {
            self.raise_event(event::ESTABLISHED, qp.number);
        }
        let (headers, length) = (packet.headers(), packet.payload().len());
        let operation = headers.bth.opcode & opcode::OPERATION_MASK;
        if operation >= opcode::READ_REQUEST {
            return self.carry_out_fetch(qp, packet);
        }
        let (is_first, is_last) = position(operation);
        let fits = if is_last {
            length <= qp.mtu()
        } else {
            length == qp.mtu()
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
        if headers.bth.ack_request && qp.service == Service::Rc {
            qp.responder.acknowledge(headers.bth.psn, aeth::ACK);
        }
        Ok(1)
    }

    fn store_send(&mut self, qp: &mut Qp, packet: &Packet, is_last: bool) -> Result<(), Refusal> {
        let (wqe, offset) = match qp.responder.incoming.take() {
            Some(Incoming::Send { wqe, received }) => (wqe, received),
            Some(Incoming::Write { .. }) => return Err(Refusal::Invalid),
            None => (self.take_receive_wqe(qp).ok_or(Refusal::NotReady)?, 0),
        };
        if let Err(syndrome) = self.fill(qp, &wqe, offset, packet.payload()) {
            self.fail_receive(qp, &wqe, syndrome);
            return Err(Refusal::Local(syndrome));
        }
        let (headers, received) = (packet.headers(), offset + packet.payload().len() as u64);
        if is_last {
            let completion = self.reception(qp, &wqe, Received::send(headers), headers, received);
            self.complete(qp.get(qp::RECEIVE_CQ), completion);
        } else {
            qp.responder.incoming = Some(Incoming::Send { wqe, received });
        }
        Ok(())
    }

    fn store_write(&mut self, qp: &mut Qp, packet: &Packet, is_last: bool) -> Result<(), Refusal> {
        let (headers, data) = (packet.headers(), packet.payload());
        let (target, offset) = match (&qp.responder.incoming, headers.reth) {
            (Some(Incoming::Write { target, received }), _) => (*target, *received),
            (None, Some(target)) => (target, 0),
            _ => return Err(Refusal::Invalid),
        };
        let (received, length) = (offset + data.len() as u64, u64::from(target.length));
        if if is_last {
            received != length
        } else {
            received >= length
        } {
            return Err(Refusal::Invalid);
        }
        // All that is left is checked each time, so a write that ends outside changes no byte.
        let rest = Reth {
            address: target.address.wrapping_add(offset),
            length: (length - offset) as u32,
            ..target
        };
        let grant = self.grant_remote(qp, qp::REMOTE_WRITE, Right::RemoteWrite, rest)?;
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
            let completion = self.reception(qp, &wqe, Received::WriteImmediate, headers, length);
            self.complete(qp.get(qp::RECEIVE_CQ), completion);
        }
        Ok(())
    }

    /// An access of no bytes needs no key, and gets no grant.
    fn grant_remote(
        &mut self,
        qp: &Qp,
        enabled: Field,
        right: Right,
        target: Reth,
    ) -> Result<Option<Grant>, Denied> {
        let Reth {
            address,
            rkey,
            length,
        } = target;
        if qp.get(enabled) == 0 {
            return Err(Denied);
        }
        (length > 0)
            .then(|| self.grant(qp.domain(), right, rkey, address, length.into()))
            .transpose()
    }

    /// Carries out an atomic, or queues the responses to a read.
    fn carry_out_fetch(&mut self, qp: &mut Qp, packet: &Packet) -> Result<u32, Refusal> {
        if self.hca.tables.reads.is_none() {
            violation!(
                self,
                ContextMemory,
                "a read or atomic came, but INIT_HCA gave no RDMARC table"
            );
            return Err(Refusal::Invalid);
        }
        let is_fetch = |pending: &&Pending| {
            !pending.is_repeat && !matches!(pending.response, Response::Acknowledge { .. })
        };
        let outstanding = qp.responder.pending.iter().filter(is_fetch).count();
        if qp.responder.incoming.is_some() || outstanding >= 1 << qp.get(qp::LOG_RESPONDER_DEPTH) {
            return Err(Refusal::Invalid);
        }
        let (headers, psn) = (packet.headers(), packet.headers().bth.psn);
        let (response, psns) = match (headers.reth, headers.atomic) {
            (Some(rest), _) if u64::from(rest.length) <= qp.message_bytes_max() => {
                self.grant_remote(qp, qp::REMOTE_READ, Right::RemoteRead, rest)?;
                (
                    Response::Read {
                        rest,
                        is_first: true,
                    },
                    rest.length.div_ceil(qp.mtu() as u32).max(1),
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
    fn exchange(&mut self, qp: &Qp, atomic: AtomicEth, is_add: bool) -> Result<u64, Denied> {
        let target = Reth {
            address: atomic.address,
            rkey: atomic.rkey,
            length: ATOMIC_BYTES as u32,
        };
        let grant = self
            .grant_remote(qp, qp::REMOTE_ATOMIC, Right::Atomic, target)?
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

    fn refuse_request(&mut self, qp: &mut Qp, psn: u32, refusal: Refusal) {
        let (syndrome, event) = match refusal {
            Refusal::NotReady => {
                self.count_error(diagnostics::NOT_READY);
                qp.responder.is_out_of_sequence = true;
                return qp
                    .responder
                    .acknowledge(psn, aeth::NOT_READY | qp.get(qp::RNR_TIMER) as u8);
            }
            Refusal::Invalid => (
                aeth::INVALID_REQUEST,
                Some((
                    event::INVALID_REQUEST,
                    diagnostics::RECEIVED_INVALID_REQUEST,
                )),
            ),
            Refusal::Access => (
                aeth::ACCESS_ERROR,
                Some((event::ACCESS_ERROR, diagnostics::RECEIVED_BAD_ACCESS)),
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
        if let Some((kind, counter)) = event {
            self.count_error(counter);
            self.raise_event(kind, qp.number);
        }
        self.enter_error(qp);
    }

    /// Sends the next packet that is owed to the peer. Returns whether there was one.
    pub(super) fn send_response(&mut self, qp: &mut Qp) -> bool {
        let Some(pending) = qp.responder.pending.pop_front() else {
            return false;
        };
        let (operation, syndrome, original) = match pending.response {
            Response::Acknowledge { syndrome } => (opcode::ACKNOWLEDGE, syndrome, None),
            Response::Atomic { original } => {
                (opcode::ATOMIC_ACKNOWLEDGE, aeth::ACK, Some(original))
            }
            Response::Read { rest, is_first } => {
                if let Err(Denied) = self.send_read_response(qp, &pending, rest, is_first) {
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
        qp: &mut Qp,
        pending: &Pending,
        rest: Reth,
        is_first: bool,
    ) -> Result<(), Denied> {
        let length = rest.length.min(qp.mtu() as u32);
        let payload = &mut [0; PAYLOAD_BYTES_MAX][..length as usize];
        if let Some(grant) = self.grant_remote(
            qp,
            qp::REMOTE_READ,
            Right::RemoteRead,
            Reth { length, ..rest },
        )? {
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

    /// Forgets the responses that are owed, and flushes a receive WQE that has been taken.
    pub(super) fn abandon_responses(&mut self, qp: &mut Qp) {
        qp.responder.pending.clear();
        qp.responder.drop_incoming();
        if let Some(wqe) = qp.responder.unused_wqe.take() {
            self.fail_receive(qp, &wqe, Syndrome::Flushed);
        }
    }
}

/// Answers a request that has been carried out already. Only a read is done again.
fn answer_again(responder: &mut Responder, packet: &Packet) {
    let (headers, psn) = (packet.headers(), packet.headers().bth.psn);
    if responder.pending.len() >= RESPONSES_MAX {
        return;
    }
    let response = match headers.bth.opcode & opcode::OPERATION_MASK {
        opcode::READ_REQUEST => headers.reth.map(|rest| Response::Read {
            rest,
            is_first: true,
        }),
        opcode::COMPARE_SWAP | opcode::FETCH_ADD => {
            let kept = responder.atomics.iter().find(|&&(at, _)| at == psn);
            kept.map(|&(_, original)| Response::Atomic { original })
        }
        _ => headers.bth.ack_request.then_some(Response::Acknowledge {
            syndrome: aeth::ACK,
        }),
    };
    responder.pending.extend(response.map(|response| Pending {
        psn,
        response,
        is_repeat: true,
    }));
}
