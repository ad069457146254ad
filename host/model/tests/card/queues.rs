//! The tests' driver for QPs, regions and groups.

use crate::rig::{CQ, Rig, UAR, Words, op, structure, wide, word};

pub const RC: u32 = 0;
pub const UC: u32 = 1;
pub const UD: u32 = 3;
pub const MLX: u32 = 7;
pub const SPECIAL: u32 = 64;
pub const PD: u32 = 9;
pub const QKEY: u32 = 0x1234;
pub const RESERVED_LKEY: u32 = 0x8000;
pub const SQ_ENTRIES: u32 = 64;
pub const STRIDE: u64 = 128;
const RQ_ENTRIES: u32 = 64;
const RQ_STRIDE: u64 = 32;
/// Both queues' sizes and strides, and the use of the reserved lkey.
pub const GEOMETRY: u32 = 6 << 19 | 1 << 16 | 6 << 11 | 3 << 8 | 1 << 4;

pub const WRITE: u32 = 0x08;
pub const SEND: u32 = 0x0a;
pub const READ: u32 = 0x10;
pub const FETCH_ADD: u32 = 0x12;
pub const SIGNALLED: u32 = 3 << 2;
pub const FLUSHED: u8 = 0x05;
pub const GROUP: [u32; 4] = [0xff12_401b, 0xffff_0000, 0, 0xffff_ffff];

pub struct Qp {
    pub number: u32,
    pub port: u32,
    pub ring: u64,
    pub record: u64,
    pub sent: u32,
    pub received: u32,
}

pub fn pointer(key: u32, address: u64, length: u32) -> Vec<u8> {
    structure(
        16,
        &[&[(0, length), (4, key)][..], &wide(8, address)].concat(),
    )
}

pub fn inline(data: &[u8]) -> Vec<u8> {
    let mut segment = [&(1 << 31 | data.len() as u32).to_be_bytes(), data].concat();
    segment.resize(segment.len().next_multiple_of(16), 0);
    segment
}

pub fn remote(key: u32, address: u64) -> Vec<u8> {
    structure(16, &[&wide(0, address)[..], &[(8, key)]].concat())
}

/// A completion's QP, and its syndrome or 0.
pub fn outcome(entry: &[u8]) -> (u32, u8) {
    (
        word(entry, 0) & 0xff_ffff,
        if entry[31] & 0x1f == 0x1e {
            entry[27]
        } else {
            0
        },
    )
}

impl Qp {
    pub fn slot(&self, index: u32) -> u64 {
        self.ring + u64::from(index % SQ_ENTRIES) * STRIDE
    }

    /// The next WQE. `flags` holds the control segment's last two words.
    pub fn wqe(&self, opcode: u32, flags: [u32; 2], segments: &[Vec<u8>]) -> Vec<u8> {
        let (owner, body) = (
            u32::from(self.sent & SQ_ENTRIES != 0) << 31,
            segments.concat(),
        );
        let control = [
            (0, owner | opcode),
            (4, 1 + body.len() as u32 / 16),
            (8, flags[0]),
            (12, flags[1]),
        ];
        [structure(16, &control), body].concat()
    }
}

impl Rig {
    pub fn lid(&self, port: u32) -> u32 {
        self.world
            .fabric()
            .port(self.world.adapter(self.card), port as u8)
            .unwrap()
            .lid()
            .into()
    }

    pub fn outcomes(&mut self) -> Vec<(u32, u8)> {
        self.completions()
            .iter()
            .map(|entry| outcome(entry))
            .collect()
    }

    pub fn create_qp(&mut self, number: u32, service: u32, port: u32, changes: Words) -> Qp {
        let send_bytes = u64::from(SQ_ENTRIES) * STRIDE;
        let (ring, mtt) = self.paged(send_bytes + u64::from(RQ_ENTRIES) * RQ_STRIDE);
        self.store(ring, &vec![0xff; send_bytes as usize]);
        let record = self.allocate(4);
        let context = [
            (0x08, service << 16 | 3 << 11),
            (0x0c, PD),
            (0x10, GEOMETRY),
            (0x14, UAR as u32),
            (0x84, CQ),
            (0x98, 0b111 << 13),
            (0xa4, CQ),
            (0xb0, QKEY),
            (0xd4, mtt),
        ];
        self.with_mailbox(
            op::RST2INIT,
            number,
            &[&context[..], &wide(0xa8, record), changes].concat(),
        );
        Qp {
            number,
            port,
            ring,
            record,
            sent: 0,
            received: 0,
        }
    }

    /// INIT2RTR, with an MTU of 1024 and a PSN that is about to wrap.
    pub fn ready_to_receive(&mut self, qp: &Qp, peer: &Qp, changes: Words) -> u8 {
        let schedule = if qp.number < SPECIAL + 2 { 0x3f } else { 0x83 } | (qp.port - 1) << 6;
        let context = [
            (0x10, 3 << 29 | 30 << 24),
            (0x1c, peer.number),
            (0x24, self.lid(peer.port)),
            (0x40, schedule << 24),
            (0x98, 2 << 21),
            (0x9c, 1 << 24 | 0xff_fff0),
        ];
        self.with_mailbox(op::INIT2RTR, qp.number, &[&context, changes].concat())
    }

    pub fn start(&mut self, qp: &Qp, peer: &Qp) {
        self.ready_to_receive(qp, peer, &[]);
        let context = [
            (0x28, 14 << 27),
            (0x78, 2 << 21 | 7 << 16 | 3 << 13),
            (0x80, 0xff_fff0),
        ];
        self.with_mailbox(op::RTR2RTS, qp.number, &context);
    }

    /// Two QPs in RTS, on ports 1 and 2.
    pub fn pair_at(&mut self, number: u32, service: u32, changes: Words) -> (Qp, Qp) {
        let near = self.create_qp(number, service, 1, &[]);
        let far = self.create_qp(0xab_0001 + number, service, 2, changes);
        self.start(&near, &far);
        self.start(&far, &near);
        (near, far)
    }

    pub fn pair(&mut self, service: u32) -> (Qp, Qp) {
        self.pair_at(80, service, &[])
    }

    /// QP0 (`index` 0 and 1) or QP1 (2 and 3), in RTS.
    pub fn special(&mut self, index: u32) -> Qp {
        let qp = self.create_qp(SPECIAL + index, MLX, 1 + index % 2, &[]);
        self.start(&qp, &qp);
        qp
    }

    /// Puts a WQE in the ring, without ringing or stamping.
    pub fn place(&mut self, qp: &mut Qp, wqe: &[u8]) {
        self.store(qp.slot(qp.sent), wqe);
        qp.sent += 1;
    }

    pub fn kick(&mut self, qp: &Qp) {
        self.ring(UAR, 0x14, &(qp.number << 8).to_be_bytes());
    }

    pub fn post_send(&mut self, qp: &mut Qp, opcode: u32, flags: [u32; 2], segments: &[Vec<u8>]) {
        self.place(qp, &qp.wqe(opcode, flags, segments));
        self.store(qp.slot(qp.sent + 2048 / STRIDE as u32) + 64, &[0xff; 4]);
        self.kick(qp);
    }

    pub fn send(&mut self, qp: &mut Qp, opcode: u32, segments: &[Vec<u8>]) {
        self.post_send(qp, opcode, [SIGNALLED, 0], segments);
    }

    /// Places a WQE that sends `data`, and returns the 64 bytes to push by BlueFlame.
    pub fn place_for_blueflame(&mut self, qp: &mut Qp, data: &[u8]) -> Vec<u8> {
        let mut wqe = qp.wqe(qp.sent << 8 | SEND, [SIGNALLED, 0], &[inline(data)]);
        wqe[4..7].copy_from_slice(&qp.number.to_be_bytes()[1..]);
        wqe.resize(64, 0);
        self.place(qp, &wqe);
        wqe
    }

    pub fn push(&mut self, half: u64, wqe: &[u8]) {
        for (offset, piece) in (half * 256..).step_by(8).zip(wqe.chunks(8)) {
            self.ring(1024 + UAR, offset, piece);
        }
    }

    /// Posts a fresh buffer, and returns its address.
    pub fn receive(&mut self, qp: &mut Qp, length: u32) -> u64 {
        let buffer = self.allocate(length.into());
        self.post_receive(
            qp,
            &[pointer(RESERVED_LKEY, buffer, length), pointer(0x100, 0, 0)].concat(),
        );
        buffer
    }

    pub fn post_receive(&mut self, qp: &mut Qp, wqe: &[u8]) {
        let slot = u64::from(SQ_ENTRIES) * STRIDE + u64::from(qp.received % RQ_ENTRIES) * RQ_STRIDE;
        self.store(qp.ring + slot, wqe);
        qp.received += 1;
        self.store(qp.record, &(qp.received & 0xffff).to_be_bytes());
    }

    /// A data segment for a fresh copy of `data`.
    pub fn source(&mut self, data: &[u8]) -> Vec<u8> {
        let address = self.allocate(data.len() as u64);
        self.store(address, data);
        pointer(RESERVED_LKEY, address, data.len() as u32)
    }

    /// The address segment of a datagram from `qp` to `peer`.
    pub fn address(&self, qp: &Qp, peer: &Qp, changes: Words) -> Vec<u8> {
        let words = [
            (0, qp.port << 24 | PD),
            (4, self.lid(peer.port)),
            (0x20, peer.number),
            (0x24, QKEY),
        ];
        structure(48, &[&words, changes].concat())
    }

    pub fn group_address(&self, qp: &Qp) -> Vec<u8> {
        let gid = (0x10..).step_by(4).zip(GROUP);
        let changes: Vec<_> = gid
            .chain([(4, 1 << 23 | 0xc000), (0x20, 0xff_ffff)])
            .collect();
        self.address(qp, qp, &changes)
    }

    pub fn group_hash(&mut self) -> u32 {
        self.with_mailbox(
            op::MGID_HASH,
            0,
            &(0..).step_by(4).zip(GROUP).collect::<Vec<_>>(),
        );
        self.read_register(crate::rig::HCR + 16)
    }

    pub fn write_group(&mut self, index: u32, members: &[u32], changes: Words) {
        let gid = (0x10..).step_by(4).zip(GROUP);
        let words = gid.chain((0x20..).step_by(4).zip(members.iter().copied()));
        let words = words
            .chain([(4, members.len() as u32)])
            .chain(changes.iter().copied());
        self.with_mailbox(op::WRITE_MCG, index, &words.collect::<Vec<_>>());
    }

    /// Registers fresh memory with every right. Returns its address, which is also its address
    /// under the key, and the key.
    pub fn register(&mut self, index: u32, length: u32, changes: Words) -> (u64, u32) {
        let (address, mtt) = self.paged(length.into());
        let entry = [
            (0, 0b111_1101 << 8),
            (8, index),
            (0xc, PD),
            (0x1c, length),
            (0x30, mtt),
            (0x38, 12),
        ];
        self.with_mailbox(
            op::SW2HW_MPT,
            index & 511,
            &[&entry[..], &wide(0x10, address), changes].concat(),
        );
        (address, index.rotate_left(8))
    }

    /// An SRQ of eight entries with buffers posted in this order, and its QPs' changes of context.
    pub fn create_srq(&mut self, order: &[u32], changes: Words) -> [(usize, u32); 2] {
        let ((ring, mtt), record) = (self.paged(8 * 32), self.allocate(4));
        let context = [(0, 3 << 24 | 64), (4, 1 << 24), (0x14, mtt), (0x18, PD)];
        self.with_mailbox(
            op::SW2HW_SRQ,
            64,
            &[&context[..], &wide(0x28, record), changes].concat(),
        );
        for link in order.windows(2) {
            let buffer = pointer(RESERVED_LKEY, self.allocate(64), 64);
            self.store(
                ring + u64::from(link[0]) * 32,
                &[structure(16, &[(0, link[1])]), buffer].concat(),
            );
        }
        self.store(record, &(order.len() as u32 - 1).to_be_bytes());
        [(0x98, 1 << 4), (0xb4, 1 << 24 | 64)]
    }

    /// Sends a MAD from port 1 to QP1 of port 2, with headers built as `changes` say.
    pub fn send_mad(&mut self, qp1: &mut Qp, flags: u32, changes: Words) {
        let dlid = self.lid(2);
        let headers = [
            (0, 2 << 16 | dlid),
            (4, 72 << 16),
            (8, 0x6400_ffff),
            (12, 1),
            (20, QKEY),
            (24, 1),
        ];
        let headers = inline(&structure(28, &[&headers, changes].concat()));
        let segments = [headers, self.source(&[7; 256]), inline(&[0; 4])];
        self.post_send(qp1, SEND, [SIGNALLED | flags, dlid << 16], &segments);
    }
}
