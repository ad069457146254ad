//! Rings and their pages, byte for byte and with no card. Miri runs these.

use std::vec::Vec;

use super::Limits;
use super::dma::{InboundRing, PAGE, Region, Ring};
use super::doorbell::Doorbells;
use super::layout::entry::Cqe;
use super::layout::entry::wqe::{CHUNK, SEGMENT, STAMP};
use super::limits::Shape;
use super::pages::Pages;
use super::receive::{OwnQueue, ReceiveCursor};
use super::send::{PayloadRules, put_inline};
use super::send_queue::{SendCursor, SendQueue};
use crate::testing::{NoCard, STEPS, memory};
use crate::verbs::{Error, Operation, Payload, QpKind, Send, SendFlags};
use crate::{Arena, BufferPool, BufferQueue, Random};

fn page(platform: &NoCard) -> Region<'_> {
    Region::allocate(platform, "test", PAGE).unwrap()
}

#[test]
fn runs_of_pages_never_overlap_and_are_refused_only_if_no_gap_fits() {
    const COUNT: usize = if cfg!(miri) { 10 } else { 150 };
    let (platform, mut random) = (NoCard::default(), Random::new(1, 0));
    let mut memory = std::boxed::Box::new_uninit_slice(COUNT * PAGE);
    let mut pages = Pages::new(&mut Arena::new(&mut memory), &platform, COUNT * PAGE).unwrap();
    let base = pages.take(COUNT * PAGE).unwrap().memory.bus();
    pages.clear();
    let (mut runs, mut taken) = (Vec::new(), [false; COUNT]);
    for _ in 0..STEPS {
        let count = 1 + random.below(COUNT as u64 / 2).min(random.below(9)) as usize;
        let gap = taken
            .windows(count)
            .position(|window| !window.contains(&true));
        let run = pages.take(count * PAGE - 1).ok();
        assert_eq!(
            run.as_ref()
                .map(|run| (run.memory.bus() - base) as usize / PAGE),
            gap
        );
        if let Some((run, first)) = run.zip(gap) {
            taken[first..first + count].fill(true);
            runs.push((run, first..first + count));
        } else {
            let (run, span) = runs.swap_remove(random.below(runs.len() as u64) as usize);
            taken[span].fill(false);
            pages.give_back(run);
        }
    }
}

#[test]
fn an_inbound_entry_is_new_only_on_the_lap_that_its_owner_bit_names() {
    let platform = NoCard::default();
    let memory = page(&platform);
    let mut ring = InboundRing::new(memory, 4);
    let card = Ring::<32>::new(memory, 4, 32);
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
            let shape = Shape::sends(kind, 1, 1, len);
            let end = put_inline(Ring::new(memory, 1, shape.stride).entry(0), offset, &bytes);
            let (wqe, mut at, mut found) = (memory.read::<[u8; 512]>(), offset, Vec::new());
            while found.len() < bytes.len() {
                let count =
                    (u32::from_be_bytes(wqe[at..at + 4].try_into().unwrap()) ^ 1 << 31) as usize;
                assert!(at % CHUNK + 4 + count <= CHUNK);
                found.extend_from_slice(&wqe[at + 4..][..count]);
                at += 4 + count;
            }
            assert_eq!((found, end), (bytes, at.next_multiple_of(SEGMENT)));
        }
    }
}

#[test]
fn a_send_queue_stamps_ahead_signals_in_time_and_alternates_blueflame_halves() {
    const DEPTH: u32 = 6;
    let (mut memory, platform) = (memory(), NoCard::default());
    let mut pages = Pages::new(&mut Arena::new(&mut memory), &platform, PAGE).unwrap();
    let run = pages.take(PAGE).unwrap();
    let (ring, rules) = (
        Ring::new(run.memory, 32, 128),
        PayloadRules {
            lkey: 0,
            segments: 1,
            inline_len: 64,
            atomics: false,
        },
    );
    let (cursor, doorbells) = (SendCursor::default(), Doorbells::new(&platform));
    let queue = SendQueue::new(ring, run.slots, &cursor, &doorbells, DEPTH, 0xabcdef, rules);
    doorbells.find_blueflame(4 << 20, Some(512));
    queue.prepare();
    queue.set_open(true);

    for index in 0..80u32 {
        let request = Send {
            id: index.into(),
            operation: Operation::Send,
            payload: Payload::Inline(&[7; 60]),
            flags: SendFlags::NONE,
        };
        queue.post_reliable(&mut [request]).unwrap();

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
            assert_eq!(
                queue.retire(index as u16).unwrap().id.get(),
                u64::from(index)
            );
            assert!(queue.retire(index as u16).is_none());
        }
    }
}

#[test]
fn a_receive_list_has_an_end_mark_only_if_it_is_short() {
    let (mut memory, platform) = (memory(), NoCard::default());
    let mut arena = Arena::new(&mut memory);
    let pool = BufferPool::new(&mut arena, &platform, "buffers", 4, 100).unwrap();
    let (ring, record) = (page(&platform), page(&platform).record());
    let at = &*arena.place("cursor", ReceiveCursor::new(record)).unwrap();
    at.limit.set(2);
    let queue = OwnQueue {
        ring: Ring::new(ring, 2, 32),
        at,
        lkey: 9,
    };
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
    assert_eq!((record.get32(0), buffers.len()), (2, 1));
}

#[test]
fn ring_sizes_leave_room_for_the_prefetch_and_do_not_overflow() {
    assert_eq!(
        Limits::qp_bytes(QpKind::Reliable, 31, 1, 28, Some((256, 1))),
        2 * PAGE
    );
    assert_eq!(
        Limits::qp_bytes(QpKind::Reliable, 32, 1, 28, None),
        2 * PAGE
    );
    assert_eq!(
        [Limits::cq_bytes(127), Limits::cq_bytes(128)],
        [PAGE, 2 * PAGE]
    );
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
