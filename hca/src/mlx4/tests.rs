//! The rings with their queues, byte for byte and with no card. Miri runs these.

use std::vec::Vec;

use super::Mlx4;
use super::doorbell::Doorbells;
use super::layout::entry::Cqe;
use super::layout::entry::wqe::{CHUNK, STAMP};
use super::send_ring::SendRing;
use super::sizes::QpRings;
use super::wqe::put_inline;
use crate::common::receive_ring::{ListKeys, OwnRing};
use crate::dma::{PAGE, Region, Ring, RingSize};
use crate::family::{Capabilities, Objects, QpSize};
use crate::hcr::layout::event::InboundRing;
use crate::queue::{Pages, ReceiveQueue, RequestRules, SendQueue};
use crate::testing::{NoCard, memory, qp_spec};
use crate::types::{Error, Operation, Payload, QpKind, QpSpec, Send, SendFlags};
use crate::{Arena, BufferPool, BufferQueue, Limits};

fn page(platform: &NoCard) -> Region<'_> {
    Region::allocate(platform, "test", PAGE).unwrap()
}

fn size(entries: u32, stride: u32) -> RingSize {
    RingSize { entries, stride }
}

#[test]
fn an_inbound_entry_is_new_only_on_the_lap_that_its_owner_bit_names() {
    let platform = NoCard::default();
    let memory = page(&platform);
    let ring = InboundRing::new(memory, 4);
    let card = Ring::<32>::new(memory, size(4, 32));
    for index in 0..12 {
        assert!(ring.get::<Cqe>(index).is_none());
        card.entry(index).put32(0, index);
        card.entry(index).put32(28, (index & 4) << 5);
        assert_eq!(ring.get::<Cqe>(index).unwrap().qpn.get(), index);
        if index % 4 == 0 && index > 0 {
            ring.move_entry(index - 1, index);
            assert_eq!(ring.get::<Cqe>(index).unwrap().qpn.get(), index - 1);
        }
    }
}

#[test]
fn inline_bytes_of_any_length_fit_their_wqe_and_cross_no_chunk() {
    let platform = NoCard::default();
    let memory = page(&platform);
    for (kind, offset) in [(QpKind::Reliable, 32), (QpKind::Datagram, 64)] {
        for len in (1..=400).step_by(if cfg!(miri) { 13 } else { 1 }) {
            let bytes: Vec<u8> = (0..len).map(|at| at as u8).collect();
            let rings = QpRings::of(&QpSize {
                kind,
                send_depth: 1,
                send_segments: 1,
                inline_len: len,
                receive: None,
            });
            let end = put_inline(memory.part(0, rings.sends.stride as usize), offset, &bytes);
            let (wqe, mut at, mut found) = (memory.read::<[u8; 512]>(), offset, Vec::new());
            while found.len() < bytes.len() {
                let count =
                    (u32::from_be_bytes(wqe[at..at + 4].try_into().unwrap()) ^ 1 << 31) as usize;
                assert!(at % CHUNK + 4 + count <= CHUNK);
                found.extend_from_slice(&wqe[at + 4..][..count]);
                at += 4 + count;
            }
            assert_eq!((found, end), (bytes, at));
        }
    }
}

#[test]
fn a_send_queue_stamps_ahead_signals_in_time_and_alternates_blueflame_halves() {
    const DEPTH: u32 = 6;
    let (mut memory, platform) = (memory(), NoCard::default());
    let mut pages = Pages::new(&mut Arena::new(&mut memory), &platform, PAGE).unwrap();
    let run = pages.take(PAGE).unwrap();
    let (memory, size, doorbells) = (run.memory.region, size(32, 128), Doorbells::new(&platform));
    let spec = QpSpec {
        inline_len: 64,
        ..qp_spec(QpKind::Reliable)
    };
    let rules = RequestRules::new(&spec, &Capabilities::default());
    let sends = SendRing::new(memory, size, &doorbells, spec.kind, 0);
    let (ring, queue) = (
        Ring::<128>::new(memory, size),
        SendQueue::new(sends, run.slots, DEPTH, rules),
    );
    doorbells.map(4 << 20, Some(512));
    queue.prepare(0xabcdef);
    queue.is_open.set(true);

    for index in 0..80u32 {
        let request = Send {
            id: index.into(),
            operation: Operation::Send,
            payload: Payload::Inline(&[7; 60]),
            flags: SendFlags::NONE,
        };
        queue.post(&mut [request], 0, |_| Ok(None)).unwrap();

        let wqe = ring.entry(index);
        assert_eq!(
            [wqe.get32(0), wqe.get32(4)],
            [(index & 32) << 26 | index << 8 | 0x0a, 0xabcd_ef06]
        );
        assert!((1..=17).all(|ahead| ring.entry(index + ahead).get32(CHUNK) == STAMP));
        let (offset, chunks) = platform.combined.take();
        assert_eq!((offset % PAGE, chunks.len()), (index as usize % 2 * 256, 2));
        assert_eq!(wqe.get32(8) != 0, index % (DEPTH / 2) == 2);
        if wqe.get32(8) != 0 {
            assert!(queue.retire(index as u16 + 1).is_none());
            assert_eq!(queue.retire(index as u16).unwrap().id, u64::from(index));
            assert!(queue.retire(index as u16).is_none());
        }
    }
}

#[test]
fn a_receive_list_has_an_end_mark_only_if_it_is_short() {
    let (mut memory, platform) = (memory(), NoCard::default());
    let mut arena = Arena::new(&mut memory);
    let pool = BufferPool::new(&mut arena, &platform, "buffers", 4, 100).unwrap();
    let (ring, record) = (page(&platform), page(&platform));
    let queue = ReceiveQueue::new(
        Some(OwnRing::new(ring, size(2, 32), record, ListKeys::new(9))),
        2,
    );
    let mut buffers = BufferQueue::new();
    let mut pair = pool.take().unwrap();
    pair.chain(pool.take().unwrap());
    [pair, pool.take().unwrap(), pool.take().unwrap()]
        .into_iter()
        .for_each(|buffer| buffers.push(buffer));

    assert_eq!(queue.post(&mut buffers), Err(Error::QueueFull));
    let segments = ring
        .read::<[[u32; 4]; 5]>()
        .map(|[count, lkey, ..]| [count, lkey].map(u32::from_be));
    assert_eq!(segments, [[100, 9], [100, 9], [100, 9], [0, 0x100], [0, 0]]);
    assert_eq!((record.get32(0), buffers.len()), (0, 1));
    queue.start();
    assert_eq!(record.get32(0), 2);
}

#[test]
fn ring_sizes_leave_room_for_the_prefetch_and_do_not_overflow() {
    let reliable = |send_depth, receive| {
        Mlx4::qp_bytes(&QpSize {
            kind: QpKind::Reliable,
            send_depth,
            send_segments: 1,
            inline_len: 28,
            receive,
        })
    };
    assert_eq!(reliable(31, Some((256, 1))), 2 * PAGE);
    assert_eq!(reliable(32, None), 2 * PAGE);
    assert_eq!([127, 128].map(Mlx4::cq_bytes), [PAGE, 2 * PAGE]);
    assert!(
        Limits::qp_bytes(
            QpKind::Gsi,
            u32::MAX,
            u8::MAX,
            u16::MAX,
            Some((u32::MAX, u8::MAX))
        ) > 1 << 30
    );
}
