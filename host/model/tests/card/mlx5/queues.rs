//! What EQs, CQs and QPs do.

use ironband_model::{Fault, Profile};

use super::rig::*;

fn active() -> Rig {
    Rig::active(config(Profile::A))
}

/// Sends one word inline to the QP itself, in two blocks.
fn send_datagram(rig: &mut Rig, qp: u32, flags: u32) {
    let words = [
        (8, flags),
        (0x18, 1 << 31 | qp),
        (0x1c, rig.lid),
        (0x40, 1 << 31 | 4),
        (0x44, 7),
    ];
    rig.post(qp, 0xa, 5, &words);
}

#[test]
fn rule_224_an_eq_is_born_armed_fires_once_and_again_if_entries_remain() {
    let mut rig = Rig::open(config(Profile::A));
    rig.enable_interrupts();
    let event = Fault::Event { kind: 0x30 };
    (0..64).for_each(|_| rig.inject(event));
    assert_eq!(rig.interrupts(), 1);
    for (doorbell, consumer, interrupts) in [(0x48, 1, 1), (0x40, 2, 2), (0x40, 64, 2)] {
        rig.ring(doorbell, &(rig.eq << 24 | consumer).to_be_bytes());
        assert_eq!(rig.interrupts(), interrupts);
    }
    rig.inject(event);
    assert_eq!((rig.interrupts(), rig.get(EQ_RING + 0x3c)), (3, 1));
    rig.assert_clean();
}

#[test]
fn rule_226_a_large_cqe_has_its_fields_in_the_second_half() {
    let mut rig = active();
    rig.cq = rig.create_cq(&[(0x10, 1 << 21), (0x1c, 3 << 24 | rig.uar)]);
    let qp = rig.ready_qp(UD, &[]);
    rig.post(qp, 0, 1, &[]);
    assert_eq!(
        [0x38, 0x78].map(|at| rig.get(CQ_RING + at)),
        [0xf0f0_f0f0, qp]
    );
}

#[test]
fn rule_226_version_1_of_the_cqe_has_the_user_index() {
    for (profile, index) in [(Profile::A, 0), (Profile::B, 77)] {
        let mut rig = Rig::stepped(config(profile));
        let qp = rig.ready_qp(UD, &[(0x28, 77)]);
        rig.post(qp, 0, 1, &[]);
        assert_eq!(rig.poll().unwrap().user_index, index);
    }
}

#[test]
fn a_short_message_comes_in_its_cqe_only_if_the_qp_asks() {
    for (asks, len, is_carried) in [(1, 32, true), (1, 33, false), (0, 32, false)] {
        let mut rig = active();
        let qp = rig.ready_qp(RC, &[(0xdc, asks)]);
        rig.post_receive();
        rig.post(qp, 0xa, 4, &[(8, 0), (0x10, 1 << 31 | len), (0x14, 77)]);
        assert_eq!(rig.poll_for(RECEIVED)[0].length, len);
        assert_eq!(rig.get(CQ_RING + 0x3c) & 4 != 0, is_carried);
        let places = [CQ_RING, INBOX].map(|at| rig.get(at) == 77);
        assert_eq!(places, [is_carried, !is_carried]);
        rig.assert_clean();
    }
}

#[test]
fn rule_228_only_a_doorbell_arms_a_cq_and_for_one_event_of_its_kind() {
    let mut rig = active();
    let qp = rig.ready_qp(UD, &[]);
    let events_after_send = |rig: &mut Rig, flags| {
        rig.post_receive();
        send_datagram(rig, qp, flags);
        assert_eq!(rig.poll_for(RECEIVED).len(), 1);
        rig.events(EQ_RING, 0)
            .into_iter()
            .filter(|&kind| kind == 0)
            .count()
    };
    let arm = |rig: &mut Rig, request: u32| {
        rig.put(CQ_RECORD + 4, request | rig.polled);
        rig.ring(
            0x20,
            &structure(8, &[(0, request | rig.polled), (4, rig.cq)]),
        );
    };
    assert_eq!(events_after_send(&mut rig, 2), 0);
    arm(&mut rig, 1 << 24);
    assert_eq!(
        [0, 2, 2].map(|flags| events_after_send(&mut rig, flags)),
        [0, 1, 1]
    );
    arm(&mut rig, 1 << 28);
    assert_eq!(events_after_send(&mut rig, 0), 2);
    rig.assert_clean();
}

#[test]
fn rule_229_a_programs_overrun_is_an_event_that_fails_its_qp() {
    for (profile, capacity) in [(Profile::A, 8), (Profile::B, 7)] {
        let mut rig = Rig::open(config(profile));
        rig.become_a_program();
        rig.put(CQ_RECORD, 0x00ab_cdef); // An impossible index counts as 0.
        let qp = rig.ready_qp(UD, &[]);
        (0..capacity).for_each(|_| rig.post(qp, 0, 1, &[]));
        assert_eq!(rig.events(EQ_RING, 0), []);
        rig.post(qp, 0, 1, &[]);
        assert_eq!(
            (rig.events(EQ_RING, 0), rig.get(EQ_RING + 0x20)),
            (vec![4 << 16], rig.cq)
        );
        rig.ok(0x50b, 0, &[(8, qp)]);
        assert_eq!(rig.output(0x18) >> 28, 6);
        rig.assert_clean();
    }
}

#[test]
fn rule_229_a_cq_can_ignore_an_overrun() {
    let mut rig = Rig::open(config(Profile::A));
    rig.cq = rig.create_cq(&[(0x10, 1 << 17), (0x1c, 3 << 24 | rig.uar)]);
    let qp = rig.ready_qp(UD, &[]);
    (0..9).for_each(|_| rig.post(qp, 0, 1, &[]));
    assert_eq!(rig.get(CQ_RING + 0x3c), 8 << 16 | 1);
    rig.assert_clean();
}

#[test]
fn rule_229_a_resized_cq_ends_its_old_ring_with_a_mark_and_goes_on_one_place_later() {
    for profile in PROFILES {
        let mut rig = Rig::open(config(profile));
        let qp = rig.ready_qp(UD, &[]);
        rig.write(SPARE, &[0xf0; PAGE as usize]);
        let resize = |rig: &mut Rig, log_size: u32| {
            rig.run(
                0x403,
                1,
                &[(8, rig.cq), (0x1c, log_size << 24), (0x114, SPARE)],
            )
        };
        (0..4).for_each(|_| rig.post(qp, 0, 1, &[]));
        assert_eq!(resize(&mut rig, 2), 0x40);
        (0..2).for_each(|_| _ = rig.poll());
        assert_eq!(resize(&mut rig, 2), 0);
        assert_eq!(rig.get(CQ_RING + 4 * 64 + 0x3c), 5 << 4);
        rig.post(qp, 0, 1, &[]);
        assert_eq!(rig.get(SPARE + 64 + 0x3c), 4 << 16 | 1);
        rig.assert_clean();
    }
}

#[test]
fn rule_233_a_transition_takes_an_optional_field_only_with_its_bit() {
    let mut rig = active();
    let qp = rig.ready_qp(UD, &[]);
    for (mask, qkey) in [(0, 0), (1 << 5, 9)] {
        rig.ok(0x505, 0, &[(8, qp), (0x10, mask), (0xc0, 9)]);
        rig.ok(0x50b, 0, &[(8, qp)]);
        assert_eq!(
            [0x1c, 0x94, 0xc0].map(|at| rig.output(at)),
            [rig.pd, rig.cq, qkey]
        );
    }
}

#[test]
fn rule_234_a_failed_qp_and_a_programs_mistakes_are_no_violations() {
    let mut rig = active();
    let qp = rig.ready_qp(UD, &[]);
    rig.ok(0x507, 0, &[(8, qp)]);
    assert_eq!(rig.run(0x505, 0, &[(8, qp)]), 0x10);
    rig.become_a_program();
    let qp = rig.ready_qp(UD, &[]);
    assert_eq!(rig.run(0x504, 0, &[(8, qp)]), 0x10);
    rig.ok(0x803, 0, &[(8, rig.uar)]);
    rig.assert_clean();
}

#[test]
fn rule_237_the_largest_wqe_may_wrap_and_one_completion_retires_those_before() {
    let mut rig = active();
    let qp = rig.ready_qp(RC, &[]);
    (0..30).for_each(|_| _ = rig.write_wqe(qp, 0, 1, &[(8, 0)]));
    rig.post(qp, 0, 1, &[]);
    assert_eq!((rig.poll().unwrap().counter, rig.poll()), (30, None));
    rig.post_receive();
    rig.post(qp, 0xa, 64, &[(0x10, 1 << 31 | 1004), (1020, 7)]);
    assert_eq!(
        (rig.poll().unwrap().length, rig.poll().unwrap().counter),
        (1004, 31)
    );
    assert_eq!(rig.get(INBOX + 1000), 7);
    rig.assert_clean();
}

#[test]
fn rule_238_blueflame_may_come_in_pieces_to_either_half() {
    let mut rig = active();
    let qp = rig.ready_qp(RC, &[]);
    for (half, piece) in [(0x800, 64), (0x900, 8), (0x900, 4)] {
        rig.post_receive();
        let wqe = rig.write_wqe(qp, 0xa, 2, &[(0x10, 1 << 31 | 4)]);
        for (data, at) in wqe.chunks(piece).zip((half..).step_by(piece)) {
            rig.ring(at, data);
        }
        assert_eq!(rig.poll_for(RECEIVED).len(), 1);
    }
    assert!(
        rig.world
            .card(rig.card)
            .trace()
            .lines()
            .contains("send RC BlueFlame")
    );
    rig.assert_clean();
}

#[test]
fn rule_241_a_datagram_skips_40_bytes_and_its_counter_wraps_only_on_profile_a() {
    for (profile, counter) in [(Profile::A, 0), (Profile::B, 8)] {
        let mut rig = Rig::active(config(profile));
        let qp = rig.ready_qp(UD, &[]);
        for _ in 0..9 {
            rig.post_receive();
            send_datagram(&mut rig, qp, 8);
        }
        let last = &rig.poll_for(RECEIVED)[8];
        assert_eq!(
            (last.counter, last.length, rig.get(INBOX + 40)),
            (counter, 44, 7)
        );
        assert_eq!((last.source_qp, last.source_lid), (qp, rig.lid));
        rig.assert_clean();
    }
}

#[test]
fn rule_241_an_srq_follows_its_links() {
    let mut rig = active();
    let shared = rig.create_srq(&[]);
    let qp = rig.ready_qp(UD, &shared);
    for (index, next) in [(0, 3), (3, 1), (1, 2)] {
        let wqe = structure(32, &[(0, next), (0x10, 64), (0x14, rig.key), (0x1c, INBOX)]);
        rig.write(SPARE + 32 * index, &wqe);
    }
    rig.put(QP_RECORD, 3);
    (0..4).for_each(|_| send_datagram(&mut rig, qp, 8));
    let order: Vec<_> = rig
        .poll_for(RECEIVED)
        .iter()
        .map(|entry| entry.counter)
        .collect();
    assert_eq!(order, [0, 3, 1]);
    rig.assert_clean();
}

#[test]
fn rule_249_multicast_loops_back_unless_the_qp_blocks_it() {
    for (flag, copies) in [(0, 1), (1 << 30, 0)] {
        let mut rig = active();
        let qp = rig.ready_qp(UD, &[(0x1c, flag | rig.pd)]);
        rig.post_receive();
        rig.send_to_self(qp);
        assert_eq!(rig.poll_for(RECEIVED).len(), copies);
    }
}
