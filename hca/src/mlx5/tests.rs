//! The rings, the messages and the firmware's pages, byte for byte and with no card. Miri runs these.

use std::collections::BTreeSet;
use std::vec::Vec;

use zerocopy::transmute;

use super::capabilities::Config;
use super::cq_ring::CqRing;
use super::doorbell::Doorbells;
use super::events::decode;
use super::layout::context::{path, qp};
use super::layout::entry::Address;
use super::message::Message;
use super::page_pool::PagePool;
use super::send_ring::{BLOCK, SendRing, SendShape};
use super::sizes::QpRings;
use super::{Mlx5, vport};
use crate::common::wqe::Lkey;
use crate::dma::{PAGE, Region};
use crate::family::{
    CardEvent, CompletionRing, Data, Destination, Objects, Outcome, PortUpdate, QpSize, Received,
    SendRing as _, Work, Written,
};
use crate::ib::{AddressVector, Gid, GlobalRoute, Lid, Port, Qkey, Qpn, Rate, Rkey};
use crate::testing::{NoCard, memory};
use crate::types::{Done, Operation, QpEvent, QpKind, Remote, SendFlags, Source, Status};
use crate::{Arena, Id};

const QPN: u32 = 0xab_cdef;

fn pages(platform: &NoCard, count: usize) -> Region<'_> {
    Region::allocate(platform, "test", count * PAGE).unwrap()
}

fn words<const N: usize>(memory: Region<'_>, offset: usize) -> [u32; N] {
    core::array::from_fn(|index| memory.get32(offset + 4 * index))
}

fn doorbells(platform: &NoCard) -> Doorbells<'_> {
    let doorbells = Doorbells::new(platform);
    let config = Config {
        uars: [0x10, 0x0f],
        register_bytes: 512,
        has_blueflame: true,
        ..Config::default()
    };
    doorbells.map(&config).unwrap();
    doorbells
}

/// Of eight blocks. Gives its memory and its record too.
fn send_ring<'m>(
    platform: &'m NoCard,
    doorbells: &'m Doorbells<'m>,
    kind: QpKind,
) -> (SendRing<'m>, Region<'m>, Region<'m>) {
    let (memory, record) = (
        pages(platform, 1).part(0, 8 * BLOCK),
        pages(platform, 1).part(0, 8),
    );
    memory.fill(0xee);
    let has_checksums = kind == QpKind::Ipoib;
    let ring = SendRing::new(
        memory,
        record,
        doorbells,
        SendShape {
            kind,
            lkey: Lkey::new(9),
            has_checksums,
        },
    );
    ring.prepare(QPN);
    (ring, memory, record)
}

fn work<'a>(operation: &'a Operation, bytes: &'a [u8]) -> Work<'a, 'a, Address> {
    Work {
        operation,
        destination: None,
        data: Data::Inline(bytes),
        flags: SendFlags::NONE,
        signalled: true,
        alone: true,
    }
}

#[test]
fn a_message_goes_on_from_its_slot_into_aligned_numbered_blocks() {
    let platform = NoCard::default();
    let (head, blocks) = (pages(&platform, 1).part(0, 16), pages(&platform, 1));
    blocks.fill(0xee);
    let message = Message::new(head, blocks);
    assert_eq!(message.clear(16, 5), 0);
    assert_eq!(message.clear(16 + 513, 5), blocks.bus());
    let second = blocks.bus() + 1024;
    assert_eq!(
        words(blocks, 0x230),
        [(second >> 32) as u32, second as u32, 0, 5 << 16]
    );
    assert_eq!(words(blocks, 1024 + 0x230), [0, 0, 1, 5 << 16]);

    message.put64(12, 0x1_0000_0002);
    message.put64(16 + 508, 0x3_0000_0004);
    assert_eq!(
        [
            head.get32(12),
            blocks.get32(0),
            blocks.get32(508),
            blocks.get32(1024)
        ],
        [1, 2, 3, 4]
    );
}

#[test]
fn fields_share_their_words_and_keep_to_their_widths() {
    let platform = NoCard::default();
    let message = Message::new(pages(&platform, 1).part(0, 16), pages(&platform, 1));
    message.set(qp::ST, qp::SERVICE_QP1);
    message.set(qp::PM_STATE, qp::MIGRATED);
    message.set(path::MLID, u8::MAX);
    message.set(path::RLID, 0x1234u16);
    assert_eq!(
        [message.get32(0x18), message.get32(0x34)],
        [0x0008_1800, 0x007f_1234]
    );
    assert_eq!(
        (message.get(qp::PM_STATE), message.has(path::GRH)),
        (3, false)
    );
}

#[test]
fn inline_sends_wrap_round_the_ring_and_go_by_blueflame_unless_they_do() {
    let platform = NoCard::default();
    let doorbells = doorbells(&platform);
    let (ring, memory, record) = send_ring(&platform, &doorbells, QpKind::Reliable);
    let mut head = 0;
    for (count, len) in (1..=300usize)
        .step_by(if cfg!(miri) { 23 } else { 1 })
        .enumerate()
    {
        let bytes: Vec<u8> = (0..len).map(|at| (at + len) as u8).collect();
        let Written { name, to_push } = ring
            .write(&work(&Operation::SendImmediate(7), &bytes))
            .unwrap();
        ring.ring_doorbell(to_push);
        let (start, segments) = (head * BLOCK % 512, 1 + (4 + len).div_ceil(16));
        let control = [(head as u32) << 8 | 0x0b, QPN << 8 | segments as u32, 8, 7];
        assert_eq!((name, words(memory, start)), (head as u16, control));
        assert_eq!(memory.get32(start + 16), 1 << 31 | len as u32);
        assert!((0..len).all(|at| memory.get8((start + 20 + at) % 512) == bytes[at]));

        let blocks = segments.div_ceil(4);
        head += blocks;
        assert_eq!(words(record, 0), [0, head as u32]);
        let (offset, lines) = platform.combined.take();
        let is_pushed = blocks <= 4 && start + blocks * BLOCK <= 512;
        let expected = (0x10800 + count % 2 * 256, blocks);
        assert_eq!(
            (offset, lines.len()),
            if is_pushed { expected } else { (0, 0) }
        );
    }
    ring.prepare(QPN);
    assert_eq!(words(record, 0), [0, 0]);
}

#[test]
fn a_write_of_nothing_has_its_target_and_no_data_segment() {
    let platform = NoCard::default();
    let doorbells = doorbells(&platform);
    let (ring, memory, _) = send_ring(&platform, &doorbells, QpKind::Reliable);
    let operation = Operation::Write(Remote {
        address: 0x1_0000_0002,
        rkey: Rkey(3),
    });
    let fenced = Work {
        flags: SendFlags::FENCE | SendFlags::SOLICIT,
        signalled: false,
        ..work(&operation, &[])
    };
    ring.write(&fenced).unwrap();
    assert_eq!(words(memory, 0), [0x08, QPN << 8 | 2, 0x42, 0, 1, 2, 3, 0]);
}

#[test]
fn a_datagram_has_its_whole_address_and_on_ipoib_an_ethernet_segment() {
    let global = GlobalRoute {
        dgid: Gid([0x11; 16]),
        flow_label: 0x1_2345,
        traffic_class: 6,
        hop_limit: 7,
    };
    let vector = AddressVector {
        port: Port(1),
        port_guid: None,
        dlid: Lid(0xc001),
        sl: 3,
        source_path_bits: 1,
        rate: Rate(7),
        global: Some(global),
    };
    let (qpn, qkey, pkey_index, address) = (Qpn::MULTICAST, Qkey(0xb1b), 0, &Address::new(&vector));
    let operation = Operation::Datagram {
        ah: Id::from_bits(0),
        qpn,
        qkey,
        pkey_index,
    };
    for (kind, data) in [(QpKind::Datagram, 64), (QpKind::Ipoib, 96)] {
        let platform = NoCard::default();
        let doorbells = doorbells(&platform);
        let (ring, memory, _) = send_ring(&platform, &doorbells, kind);
        let datagram = Work {
            destination: Some(Destination {
                address,
                qpn,
                qkey,
                route: None,
            }),
            flags: SendFlags::CHECKSUM,
            ..work(&operation, &[1; 4])
        };
        ring.write(&datagram).unwrap();
        assert_eq!(words(memory, 0), [0x0a, QPN << 8 | (data as u32 / 16 + 1)]);
        let address = [
            0xb1b,
            0,
            0x80ff_ffff,
            0x0301_c001,
            0,
            0,
            0x0607,
            0x4001_2345,
            0x1111_1111,
        ];
        assert_eq!(words(memory, 16), address);
        assert!(data == 64 || words(memory, 64) == [0, 0, 0, 0, 0, 0xc000_0000, 0, 0]);
        assert_eq!(words(memory, data), [1 << 31 | 4, 0x0101_0101]);
    }
}

#[test]
fn a_completion_is_new_only_on_its_lap_and_says_what_happened() {
    let platform = NoCard::default();
    let (memory, record, doorbells) = (
        pages(&platform, 1),
        pages(&platform, 1).part(0, 8),
        doorbells(&platform),
    );
    let ring = CqRing::new(memory, 2, record, &doorbells);
    assert_eq!(memory.get8(63), 0xf1);
    let complete = |index: u32, opcode: u32, fields: &[(usize, u32)]| {
        assert!(ring.get(index).is_none());
        let entry = memory.part(index as usize % 2 * 64, 64);
        entry.put32(0x38, QPN);
        fields.iter().for_each(|&(at, word)| entry.put32(at, word));
        entry.put32(0x3c, 0x1234 << 16 | opcode << 4 | index >> 1 & 1);
        let found = ring.get(index).unwrap();
        assert_eq!((found.qp, found.wqe), (QPN, 0x1234));
        found.outcome
    };
    let read = complete(0, 0, &[(0x38, 0x10 << 24 | QPN)]);
    assert!(matches!(read, Outcome::Send(Done::Read)));
    let failed = complete(1, 13, &[(0x34, 0x15)]);
    assert!(matches!(
        failed,
        Outcome::Send(Done::SendFailed(Status::RetriesExceeded))
    ));
    let flushed = complete(2, 14, &[(0x34, 0x05)]);
    assert!(matches!(
        flushed,
        Outcome::Receive(Received::Failed(Status::Flushed))
    ));
    let fields = [
        (0x10, 2 << 16),
        (0x14, 9),
        (0x18, 0x2300_0048),
        (0x1c, 6 << 24),
        (0x24, 0x8001),
        (0x2c, 296),
    ];
    let Outcome::Receive(Received::Message {
        len: 296,
        immediate: None,
        source,
        checksum_ok: true,
    }) = complete(3, 2, &fields)
    else {
        panic!("no such message")
    };
    let sender = Source {
        qpn: Qpn(0x48),
        lid: Lid(9),
        sl: 3,
        path_bits: 2,
        pkey_index: 0x8001,
        has_grh: true,
    };
    assert_eq!(source, sender);

    ring.release(0x0100_0004);
    ring.arm(5, 6, 4);
    assert_eq!(words(record, 0), [4, 2 << 28 | 4]);
}

#[test]
fn an_event_names_its_queue_in_the_word_for_its_kind() {
    let event = |kind, subtype| {
        let mut bytes = [0u8; 64];
        (bytes[1], bytes[3], bytes[0x23], bytes[0x3b]) = (kind, subtype, 1, 2);
        decode(&transmute!(bytes))
    };
    assert!(matches!(
        event(0x00, 0),
        Some(CardEvent::Completions { cq: 2 })
    ));
    assert!(matches!(event(0x04, 0), Some(CardEvent::CqFailed(1))));
    assert!(matches!(
        event(0x13, 0),
        Some(CardEvent::Qp(2, QpEvent::LastReceive))
    ));
    assert!(matches!(
        event(0x09, 9),
        Some(CardEvent::Port(Port(1), PortUpdate::Reregister))
    ));
    assert!(event(0x3d, 0).is_none());
}

#[test]
fn a_virtual_port_that_waits_to_be_activated_has_a_link() {
    let platform = NoCard::default();
    let port = Message::new(pages(&platform, 1).part(0, 16), pages(&platform, 1));
    port.put32(0x10 + 0x20, 0x5041);
    port.put32(0x10 + 0x60, 0xffff_0052);
    port.put32(0x10 + 0x64, 0x0001_3000);
    let info = vport::addresses(port, true);
    assert_eq!(
        (info.lid.get(), info.sm_lid.get(), info.sm_sl()),
        (0xffff, 1, 3)
    );
    assert_eq!(
        (info.state_code(), info.lmc(), info.subnet_timeout()),
        (2, 2, 0x12)
    );
    assert_eq!(vport::addresses(port, false).state_code(), 1);
    assert_eq!([0, 2, 4].map(vport::width_code), [0, 16, 2]);
    assert_eq!(
        [0, 8, 32, 128].map(vport::speed_codes),
        [(0, 0), (4, 0), (4, 2), (4, 8)]
    );
}

#[test]
fn each_page_is_lent_once_and_only_a_lent_one_comes_back() {
    let (platform, mut memory) = (NoCard::default(), memory());
    let mut pool = PagePool::new(&mut Arena::new(&mut memory), &platform).unwrap();
    let mut lent = BTreeSet::new();
    for count in [6, 300] {
        pool.provide(count).unwrap();
        assert!((0..count).all(|_| lent.insert(pool.lend().unwrap())));
    }
    assert!(lent.iter().all(|page| page.is_multiple_of(PAGE as u64)));
    let page = *lent.last().unwrap();
    for address in [0, page + 8, page + PAGE as u64, page, page] {
        pool.take_back(address);
    }
    assert_eq!((pool.lent(), pool.lend()), (305, Some(page)));

    let bytes = pool.bytes();
    assert_eq!(
        pool.provide(1 << 20).unwrap_err().bytes,
        (306 + (1 << 20)) * PAGE
    );
    pool.take_all_back();
    pool.provide(306).unwrap();
    assert_eq!(core::iter::from_fn(|| pool.lend()).count() * PAGE, bytes);
}

#[test]
fn the_send_queue_follows_a_block_of_receives_and_holds_its_longest_wqes() {
    let size = |kind, send_depth, inline_len| QpSize {
        kind,
        send_depth,
        send_segments: 1,
        inline_len,
        receive: Some((1, 1)),
    };
    let blocks = |size| QpRings::of(&size).sends.entries;
    assert_eq!(
        QpRings::of(&size(QpKind::Gsi, 1, 0)).receives.bytes(),
        BLOCK
    );
    assert_eq!(
        [28, 29].map(|len| blocks(size(QpKind::Reliable, 32, len))),
        [32, 64]
    );
    assert_eq!(
        [28, 29].map(|len| blocks(size(QpKind::Ipoib, 32, len))),
        [64, 128]
    );
    assert_eq!([0, 63, 64].map(Mlx5::cq_bytes), [PAGE, PAGE, 2 * PAGE]);
    assert!(Mlx5::qp_bytes(&size(QpKind::Ipoib, u32::MAX, u16::MAX)) >= 1 << 30);
}
