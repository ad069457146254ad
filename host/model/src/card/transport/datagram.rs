//! Datagrams: UD QPs, the special QPs and multicast.

use ironband_fabric::packet::{self, Bth, Deth, Grh, Headers, Lrh, opcode};
use ironband_fabric::{Gid, Mad, Packet};

use super::receive::Received;
use super::send::{Operation, SendWqe};
use super::{Arrival, Route, checksum};
use crate::card::Device;
use crate::card::limits::PORTS;
use crate::card::queue::{Denied, Qp, Service, State, Syndrome};
use crate::layout::array;
use crate::layout::context::{member, qp};
use crate::layout::mailbox::{diagnostics, init};
use crate::layout::ring::{control, cqe, datagram};
use crate::trace::SendForm;

const GRH_BYTES: usize = 40;
const GRH_JUNK: u8 = 0xa5;
/// A Q_Key with this bit stands for the QP's own.
const CONTROLLED_QKEY: u32 = 1 << 31;
const LRH_SLID: std::ops::Range<usize> = 6..8;
/// The most that software adds to a payload: LRH, GRH, BTH, DETH, immediate data and ICRC.
const MLX_OVERHEAD_BYTES: usize = 76;
/// A subnet manager gives up on a node after this many tries.
const SMP_TRIES: u32 = 4;

impl Device<'_> {
    /// Sends the next WQE. Returns whether there was one.
    pub(super) fn send_datagram(&mut self, qp: &mut Qp) -> bool {
        let Some(wqe) = self.take_send_wqe(qp) else {
            return false;
        };
        let sent = match (wqe.error, wqe.operation, qp.service) {
            (Some(syndrome), ..) => Err(syndrome),
            (_, Operation::Nop, _) => Ok(()),
            (_, _, Service::Ud) => self.send_addressed(qp, &wqe),
            _ => self.send_as_built(qp, &wqe),
        };
        match sent {
            Ok(()) => self.complete_send(qp, &wqe),
            Err(syndrome) => {
                qp.state = State::SqError;
                self.fail_send(qp, wqe.index, syndrome);
            }
        }
        true
    }

    fn gather_all(&mut self, qp: &Qp, wqe: &SendWqe, overhead: usize) -> Result<Vec<u8>, Syndrome> {
        if wqe.length > qp.message_bytes_max().min(qp.mtu() as u64) + overhead as u64 {
            return Err(Syndrome::LocalLength);
        }
        let mut bytes = vec![0; wqe.length as usize];
        self.gather(qp.domain(), wqe, 0, &mut bytes)
            .map_err(|Denied| Syndrome::LocalProtection)?;
        Ok(bytes)
    }

    fn send_addressed(&mut self, qp: &mut Qp, wqe: &SendWqe) -> Result<(), Syndrome> {
        let route = self.route_of(qp, wqe)?;
        let mut headers = self.address(qp, &route).ok_or(Syndrome::LocalOperation)?;
        let mut payload = self.gather_all(qp, wqe, 0)?;
        if self.hca.tables.enables(init::CHECKSUMS) {
            let (ip, transport) = (
                wqe.has(control::IP_CHECKSUM),
                wqe.has(control::TRANSPORT_CHECKSUM),
            );
            checksum::insert(&mut payload, ip, transport);
        }
        let qkey = datagram::QKEY.get(&wqe.bytes);
        let qkey = if qkey & CONTROLLED_QKEY == 0 {
            qkey
        } else {
            qp.get(qp::QKEY)
        };
        headers.deth = Some(Deth {
            qkey,
            src_qp: qp.number,
        });
        headers.immediate = wqe.immediate();
        let operation = headers
            .immediate
            .map_or(opcode::SEND_ONLY, |_| opcode::SEND_ONLY_IMMEDIATE);
        headers.bth.opcode = opcode::UD | operation;
        headers.bth.solicited = wqe.has(control::SOLICITED);
        headers.bth.dest_qp = datagram::REMOTE_QP.get(&wqe.bytes);
        headers.bth.psn = qp.requester.take_datagram_psn();
        self.launch(qp, wqe, route.port, Packet::new(&headers, &payload));
        Ok(())
    }

    fn route_of(&mut self, qp: &Qp, wqe: &SendWqe) -> Result<Route, Syndrome> {
        let get = |field: crate::layout::Field| field.get(&wqe.bytes);
        let (port, pd) = (get(datagram::PORT) as u8, get(datagram::PD));
        let is_wrong_port = port != qp.port() && self.hca.tables.enables(init::CHECK_AV_PORT);
        if is_wrong_port || pd != qp.get(qp::PD) {
            violation!(
                self,
                Port,
                "QP {:#x} on port {} in PD {} has an address for port {port} in PD {pd}",
                qp.number,
                qp.port(),
                qp.get(qp::PD)
            );
            return Err(Syndrome::LocalOperation);
        }
        let global = wqe.has(datagram::GLOBAL).then(|| {
            self.note_form(qp, SendForm::GlobalRoute);
            let grh = Grh {
                traffic_class: get(datagram::TRAFFIC_CLASS) as u8,
                flow_label: get(datagram::FLOW_LABEL),
                hop_limit: get(datagram::HOP_LIMIT) as u8,
                sgid: Gid::default(),
                dgid: array(&wqe.bytes, datagram::GID.offset),
            };
            (get(datagram::GID_INDEX) as u8, grh)
        });
        Ok(Route {
            port: qp.port(),
            sl: get(datagram::SL) as u8,
            dlid: get(datagram::DLID) as u16,
            path_bits: get(datagram::PATH_BITS) as u8,
            global,
        })
    }

    /// Sends the headers that software built for QP0 or QP1, changing only the SLID and the CRCs.
    fn send_as_built(&mut self, qp: &Qp, wqe: &SendWqe) -> Result<(), Syndrome> {
        let mut bytes = self.gather_all(qp, wqe, MLX_OVERHEAD_BYTES)?;
        if !wqe.has(control::MLX_KEEP_SLID)
            && let (Some(slid), Some(port)) =
                (bytes.get_mut(LRH_SLID), self.adapter.port(qp.port()))
        {
            let path_bits = u16::from(slid[1]) & ((1 << port.lmc()) - 1);
            slid.copy_from_slice(&(port.lid() | path_bits).to_be_bytes());
        }
        let packet = Packet::seal(bytes).map_err(|error| {
            violation!(
                self,
                MlxHeader,
                "{} was given a bad packet: {error}",
                qp.service.name()
            );
            Syndrome::LocalOperation
        })?;
        self.check_built_headers(qp, wqe, packet.headers())?;
        self.launch(qp, wqe, qp.port(), packet);
        Ok(())
    }

    fn check_built_headers(
        &mut self,
        qp: &Qp,
        wqe: &SendWqe,
        headers: &Headers,
    ) -> Result<(), Syndrome> {
        let (name, is_qp0) = (qp.service.name(), qp.service == Service::Smi);
        let Lrh { vl, sl, dlid, .. } = headers.lrh;
        let (own_dlid, own_sl) = (
            control::MLX_DLID.get(&wqe.bytes),
            control::MLX_SL.get(&wqe.bytes),
        );
        if wqe.has(control::MLX_VL15) != is_qp0 {
            violation!(
                self,
                MlxHeader,
                "the VL15 flag is for QP0 alone, and is wrong on {name}"
            );
        } else if own_dlid != dlid.into() || ![0, sl.into()].contains(&own_sl) {
            violation!(
                self,
                MlxHeader,
                "a {name} WQE has DLID {own_dlid} and SL {own_sl}, but its header {dlid} and {sl}"
            );
        } else if headers.deth.map(|deth| deth.src_qp) != Some((!is_qp0).into()) {
            violation!(
                self,
                MlxHeader,
                "a {name} packet is no datagram from {name}"
            );
        } else if (vl == packet::MANAGEMENT_VL) != is_qp0 {
            violation!(self, MlxLane, "a {name} packet is on VL {vl}");
        } else {
            return Ok(());
        }
        Err(Syndrome::LocalOperation)
    }

    fn launch(&mut self, qp: &Qp, wqe: &SendWqe, port: u8, packet: Packet) {
        let stays_here = wqe.has(control::FORCE_LOOPBACK);
        if stays_here || packet::is_multicast(packet.headers().lrh.dlid) {
            let arrival = Arrival {
                port,
                packet: packet.clone(),
                looped_from: Some(qp.number),
            };
            self.hca.transport.looped.push_back(arrival);
        }
        if !stays_here {
            self.emit(qp, port, packet);
        }
    }

    /// The firmware's own traps reach QP0 from LID 0, for software to forward.
    pub(in crate::card) fn deliver_trap(&mut self, port: u8, trap: &Mad) {
        let dlid = self.adapter.port(port).map_or(0, |port| port.lid());
        let headers = Headers {
            lrh: Lrh {
                vl: packet::MANAGEMENT_VL,
                sl: 0,
                dlid,
                slid: 0,
            },
            bth: Bth {
                opcode: opcode::UD | opcode::SEND_ONLY,
                pkey: u16::MAX,
                ..Bth::default()
            },
            deth: Some(Deth::default()),
            ..Headers::default()
        };
        let packet = Packet::new(&headers, trap);
        self.hca.transport.looped.push_back(Arrival {
            port,
            packet,
            looped_from: None,
        });
    }

    pub(super) fn dispatch_management(&mut self, arrival: &Arrival, wire_number: u32) -> bool {
        // An adapter from a topology may have more ports than the card.
        let base = self.hca.transport.special_base;
        let Some(base) = base.filter(|_| arrival.port <= PORTS) else {
            return false;
        };
        let qp0 = base + u32::from(arrival.port) - 1;
        let qp1 = qp0 + u32::from(PORTS);
        if wire_number == 1 {
            return self.offer(qp1, arrival, true);
        }
        let is_unserved = self.qp_state(qp0).is_none() && self.qp_state(qp1).is_some();
        let (port, counts) = (arrival.port, &mut self.hca.transport.unserved_smps);
        let count = &mut counts[usize::from(port - 1)];
        *count = if is_unserved {
            count.saturating_add(1)
        } else {
            0
        };
        if *count == SMP_TRIES {
            violation!(
                self,
                UnservedQp0,
                "port {port} has a QP1, but no QP0 to answer the SM"
            );
        }
        self.offer(qp0, arrival, true)
    }

    pub(super) fn dispatch_multicast(&mut self, arrival: &Arrival) -> bool {
        let headers = arrival.packet.headers();
        let Some(grh) = headers
            .grh
            .filter(|_| headers.bth.dest_qp == packet::MULTICAST_QP)
        else {
            return false;
        };
        let mut is_taken = false;
        for word in self
            .group_members(&grh.dgid)
            .unwrap_or_default()
            .chunks_exact(member::BYTES)
        {
            let number = member::QP.get(word);
            let is_blocked =
                member::BLOCK_LOOPBACK.is_set(word) && arrival.looped_from == Some(number);
            is_taken |=
                is_blocked || (headers.deth.is_some() && self.offer(number, arrival, false));
        }
        is_taken
    }

    /// Returns whether the QP had a use and a buffer for the packet.
    pub(super) fn receive_datagram(
        &mut self,
        qp: &mut Qp,
        packet: &Packet,
        pkey_index: u16,
    ) -> bool {
        let headers = packet.headers();
        if qp.service != Service::Smi
            && headers.deth.map(|deth| deth.qkey) != Some(qp.get(qp::QKEY))
        {
            self.adapter.count_bad_qkey(qp.port());
            return false;
        }
        let Some(wqe) = self.take_receive_wqe(qp) else {
            self.count_error(diagnostics::DATAGRAMS_DISCARDED);
            return false;
        };
        let message = [
            packet.grh_bytes().unwrap_or(&[GRH_JUNK; GRH_BYTES]),
            packet.payload(),
        ]
        .concat();
        if let Err(syndrome) = self.fill(qp, &wqe, 0, &message) {
            self.fail_receive(qp, &wqe, syndrome);
            self.enter_error(qp);
            return true;
        }
        let mut completion = self.reception(
            qp,
            &wqe,
            Received::send(headers),
            headers,
            message.len() as u64,
        );
        cqe::GLOBAL.set(&mut completion.entry, headers.grh.is_some());
        cqe::IMMEDIATE.set(
            &mut completion.entry,
            headers.immediate.unwrap_or(pkey_index.into()),
        );
        if qp.service == Service::Ud && self.hca.tables.enables(init::CHECKSUMS) {
            checksum::report(packet.payload(), &mut completion.entry);
        }
        self.complete(qp.get(qp::RECEIVE_CQ), completion);
        true
    }
}
