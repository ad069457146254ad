//! The data path: turns at sending, dispatch of what arrives, and failure.

mod checksum;
mod counters;
mod datagram;
mod receive;
mod recovery;
mod requester;
mod responder;
mod send;

use std::collections::VecDeque;

use ironband_fabric::packet::{Bth, Grh, Headers, Lrh, opcode};
use ironband_fabric::{Gid, Packet, pkeys_match};

pub(super) use receive::{ReceiveQueue, ReceiveWqe};
pub(super) use requester::Requester;
pub(super) use responder::Responder;
pub(super) use send::SendQueue;

use super::Device;
use super::limits::PORTS;
use super::queue::{Qp, Service, State, event};
use crate::layout::context::qp;
use crate::{MICROSECOND, MILLISECOND, Nanos};

/// A QP sends at most this many packets before the next has its turn.
const PACKETS_PER_TURN: usize = 16;
/// About what a link of 56 Gb/s carries.
const BYTES_PER_NANOSECOND: u64 = 6;
/// How far ahead of the link the card may get.
const BURST: Nanos = 20 * MICROSECOND;
/// A receive queue has no doorbell, so the card looks this often for WQEs to flush.
const FLUSH_INTERVAL_MIN: Nanos = 50 * MICROSECOND;
const FLUSH_INTERVAL_MAX: Nanos = 100 * MILLISECOND;

#[derive(Default)]
pub(super) struct Transport {
    pub special_base: Option<u32>,
    /// The slots of the QPs that wait for a turn.
    ready: VecDeque<u32>,
    link_free_at: Nanos,
    looped: VecDeque<Arrival>,
    /// By port, the SMPs in a row that found no QP0.
    unserved_smps: [u32; PORTS as usize],
    counters: counters::Counters,
}

struct Arrival {
    port: u8,
    packet: Packet,
    /// The sender's number, if it is one of this card's QPs and the packet never left.
    looped_from: Option<u32>,
}

/// Where a packet goes.
struct Route {
    port: u8,
    sl: u8,
    dlid: u16,
    path_bits: u8,
    /// The index of the source GID, and the rest of the GRH.
    global: Option<(u8, Grh)>,
}

impl Transport {
    pub fn deadline(&self) -> Option<Nanos> {
        if !self.looped.is_empty() {
            return Some(0);
        }
        (!self.ready.is_empty()).then(|| self.link_free_at.saturating_sub(BURST))
    }
}

impl Device<'_> {
    /// Gives a QP a turn soon.
    pub(super) fn schedule(&mut self, qp: &mut Qp) {
        if !std::mem::replace(&mut qp.is_scheduled, true) {
            self.hca.transport.ready.push_back(qp.slot);
        }
    }

    /// Gives QPs their turns for as long as the link has room.
    pub(super) fn transmit(&mut self) -> bool {
        let mut any = false;
        while self.hca.transport.link_free_at.saturating_sub(BURST) <= self.now
            && let Some(slot) = self.hca.transport.ready.pop_front()
        {
            self.with_qp(slot, Self::take_turn);
            any = true;
        }
        any
    }

    fn take_turn(&mut self, qp: &mut Qp) {
        qp.is_scheduled = false;
        if (0..PACKETS_PER_TURN).all(|_| self.send_response(qp) || self.send_request(qp)) {
            self.schedule(qp);
        }
        if qp.state == State::Sqd && qp.requester.is_idle() && std::mem::take(&mut qp.reports_drain)
        {
            self.raise_event(event::SEND_QUEUE_DRAINED, qp.number);
        }
    }

    /// Makes one step on the send queue. Returns whether there may be another.
    fn send_request(&mut self, qp: &mut Qp) -> bool {
        match qp.state {
            State::Init | State::Rtr => false,
            State::Error | State::SqError => qp.has_reached_rts && self.flush_send_wqe(qp),
            _ if qp.service.is_connected() => self.send_connected(qp),
            State::Rts => self.send_datagram(qp),
            State::Sqd => false,
        }
    }

    /// The headers that all of a QP's packets share, or `None` if the route names no GID.
    fn address(&self, qp: &Qp, route: &Route) -> Option<Headers> {
        let port = self.adapter.port(route.port)?;
        let slid = port.lid() | u16::from(route.path_bits) & ((1 << port.lmc()) - 1);
        let grh = match route.global {
            Some((index, grh)) => Some(Grh {
                sgid: port.gid(index)?,
                ..grh
            }),
            None => None,
        };
        let pkey = port.pkey(qp.get(qp::PKEY_INDEX) as u16)?;
        Some(Headers {
            lrh: Lrh {
                vl: port.vl(route.sl),
                sl: route.sl,
                dlid: route.dlid,
                slid,
            },
            grh,
            bth: Bth {
                pkey,
                migrated: true,
                ..Bth::default()
            },
            ..Headers::default()
        })
    }

    /// Sends a packet to a connected QP's peer. `describe` adds the extended headers.
    fn send_to_peer(
        &mut self,
        qp: &Qp,
        operation: u8,
        psn: u32,
        payload: &[u8],
        describe: impl FnOnce(&mut Headers),
    ) {
        let grh = || Grh {
            traffic_class: qp.get(qp::TRAFFIC_CLASS) as u8,
            flow_label: qp.get(qp::FLOW_LABEL),
            hop_limit: qp.get(qp::HOP_LIMIT) as u8,
            sgid: Gid::default(),
            dgid: crate::layout::array(&qp.context, qp::REMOTE_GID_PREFIX.offset),
        };
        let route = Route {
            port: qp.port(),
            sl: qp.sl(),
            dlid: qp.get(qp::REMOTE_LID) as u16,
            path_bits: qp.get(qp::PATH_BITS) as u8,
            global: (qp.get(qp::GLOBAL) != 0).then(|| (qp.get(qp::GID_INDEX) as u8, grh())),
        };
        let Some(mut headers) = self.address(qp, &route) else {
            return;
        };
        headers.bth.opcode = transport_of(qp.service) | operation;
        headers.bth.dest_qp = qp.get(qp::REMOTE_QP);
        headers.bth.psn = psn;
        describe(&mut headers);
        self.emit(qp, route.port, Packet::new(&headers, payload));
    }

    fn emit(&mut self, qp: &Qp, port: u8, packet: Packet) {
        let transport = &mut self.hca.transport;
        let time = packet.wire_length() as u64 / BYTES_PER_NANOSECOND;
        transport.link_free_at = transport.link_free_at.max(self.now).saturating_add(time);
        transport
            .counters
            .traffic(qp.get(qp::COUNTER))
            .sent
            .add(&packet);
        self.log.counts.packets_sent += 1;
        self.adapter.send(self.now, port, packet);
    }

    pub(super) fn receive_packets(&mut self) -> bool {
        let mut any = false;
        while let Some(arrival) = self.next_arrival() {
            any = true;
            self.log.counts.packets_received += 1;
            if !(self.hca.open && self.dispatch(&arrival)) {
                self.log.counts.packets_dropped += 1;
            }
        }
        any
    }

    fn next_arrival(&mut self) -> Option<Arrival> {
        self.hca.transport.looped.pop_front().or_else(|| {
            let (port, packet) = self.adapter.receive()?;
            Some(Arrival {
                port,
                packet,
                looped_from: None,
            })
        })
    }

    /// Returns whether a QP took the packet.
    fn dispatch(&mut self, arrival: &Arrival) -> bool {
        let headers = arrival.packet.headers();
        if ironband_fabric::packet::is_multicast(headers.lrh.dlid) {
            return self.dispatch_multicast(arrival);
        }
        let port = self.adapter.port(arrival.port);
        let is_ours = |grh: Grh| port.and_then(|port| port.find_gid(&grh.dgid)).is_some();
        if !headers.grh.is_none_or(is_ours) {
            return false;
        }
        match headers.bth.dest_qp {
            wire_number @ (0 | 1) => self.dispatch_management(arrival, wire_number),
            number => self.offer(number, arrival, false),
        }
    }

    /// Offers a packet to one QP. Only packets for QP0 and QP1 may reach the special QPs.
    fn offer(&mut self, number: u32, arrival: &Arrival, is_management: bool) -> bool {
        let taken = self.with_qp(self.hca.tables.qp_slot(number), |device, qp| {
            let transport = arrival.packet.headers().bth.opcode & opcode::TRANSPORT_MASK;
            qp.number == number
                && qp.can_receive()
                && qp.port() == arrival.port
                && transport == transport_of(qp.service)
                && is_management == matches!(qp.service, Service::Smi | Service::Gsi)
                && device.accept(qp, &arrival.packet)
        });
        taken == Some(true)
    }

    fn accept(&mut self, qp: &mut Qp, packet: &Packet) -> bool {
        let Headers { lrh, bth, .. } = packet.headers();
        let Some(pkey_index) = self.match_pkey(qp, bth.pkey) else {
            self.adapter.count_bad_pkey(qp.port());
            return false;
        };
        self.hca
            .transport
            .counters
            .traffic(qp.get(qp::COUNTER))
            .received
            .add(packet);
        if !qp.service.is_connected() {
            return self.receive_datagram(qp, packet, pkey_index);
        }
        if u32::from(lrh.slid) != qp.get(qp::REMOTE_LID) {
            return false;
        }
        match bth.opcode & opcode::OPERATION_MASK {
            opcode::READ_RESPONSE_FIRST..=opcode::ATOMIC_ACKNOWLEDGE => {
                self.receive_response(qp, packet)
            }
            _ => self.receive_request(qp, packet),
        }
        true
    }

    fn match_pkey(&self, qp: &Qp, pkey: u16) -> Option<u16> {
        let (port, index) = (self.adapter.port(qp.port())?, qp.get(qp::PKEY_INDEX) as u16);
        match qp.service {
            Service::Smi => Some(0),
            Service::Gsi => port.find_pkey(pkey),
            _ => pkeys_match(port.pkey(index)?, pkey).then_some(index),
        }
    }

    /// Moves a QP to the error state and flushes it. An SRQ's WQEs stay where they are.
    pub(super) fn enter_error(&mut self, qp: &mut Qp) {
        let is_new = std::mem::replace(&mut qp.state, State::Error) != State::Error;
        self.flush_requests(qp);
        self.abandon_responses(qp);
        qp.send.is_awake = true;
        while qp.has_reached_rts && self.flush_send_wqe(qp) {}
        if qp.receive.is_some() {
            self.keep_flushing_receives(qp, FLUSH_INTERVAL_MIN);
        } else {
            self.set_qp_timer(qp, None);
            if is_new {
                self.raise_event(event::LAST_WQE, qp.number);
            }
        }
    }

    fn keep_flushing_receives(&mut self, qp: &mut Qp, interval: Nanos) {
        let interval = if self.flush_receives(qp) {
            FLUSH_INTERVAL_MIN
        } else {
            interval
        };
        qp.responder.flush_interval = interval;
        self.set_qp_timer(qp, Some(interval));
    }

    pub(super) fn expire_qp_timer(&mut self, slot: u32) {
        self.with_qp(slot, |device, qp| {
            if qp.timer.take_if(|due| *due <= device.now).is_none() {
                return;
            }
            if qp.state == State::Error {
                let interval = FLUSH_INTERVAL_MAX.min(2 * qp.responder.flush_interval);
                device.keep_flushing_receives(qp, interval);
            } else {
                device.expire_requester(qp);
            }
        });
    }
}

fn transport_of(service: Service) -> u8 {
    match service {
        Service::Rc => opcode::RC,
        Service::Uc => opcode::UC,
        Service::Ud | Service::Smi | Service::Gsi => opcode::UD,
    }
}
