//! The queue objects: batches, and what they do before and after their QP's life in the card.

use heapless::Vec;
use ironband_hca::verbs::*;
use ironband_hca::{BufferQueue, Random};
use ironband_model::Fault as Injected;
use ironband_tests::bare::poll;

use crate::rig::*;

#[test]
fn receives_that_are_posted_before_the_qp_has_its_number_are_filled() {
    let (mut rig, a, b) = Rig::pair();
    let early = rig.begin(a, QpKind::Reliable, |_| {});
    early.receive(2);
    assert_eq!(
        early.try_send(Operation::Send, Payload::Empty),
        Err(Error::WrongState)
    );
    let early = rig.numbered(early).unwrap();
    let peer = rig.open(b, QpKind::Reliable, |_| {});
    rig.connect(early, peer);
    peer.send(Operation::Send, peer.payload(b"hello"));
    assert_eq!(&*rig.completion(early).buffer.unwrap(), b"hello");
}

#[test]
fn mixed_batches_arrive_in_order_with_one_doorbell_each() {
    let (mut rig, a, b) = Rig::pair();
    let (a, b) = rig.connected(a, b, |spec| spec.inline_len = 100);
    let mut random = Random::new(1, 0);
    for _ in 0..400 {
        let count = 1 + random.below(8) as usize;
        let messages: Vec<_, 8> = (0..count)
            .map(|_| pattern(random.below(60) as usize))
            .collect();
        let (mut buffers, mut requests) = (BufferQueue::new(), Vec::<_, 8>::new());
        for (id, bytes) in (0..).zip(&messages) {
            buffers.push(b.buffer(&[]));
            let signalled = random.below(4) != 0 || id + 1 == count as u64;
            requests.extend([Send {
                id,
                operation: if random.below(9) == 0 {
                    Operation::SendImmediate(7)
                } else {
                    Operation::Send
                },
                payload: if random.below(2) == 0 {
                    Payload::Inline(bytes)
                } else {
                    a.payload(bytes)
                },
                flags: if signalled {
                    SendFlags::SIGNAL
                } else {
                    SendFlags::NONE
                },
            }]);
        }
        b.receives.post(&mut buffers).unwrap();
        let writes = rig.counts(a.node).mmio_writes;
        a.sends.post(&mut requests).unwrap();
        assert!(count == 1 || rig.counts(a.node).mmio_writes == writes + 1);

        let reported = requests
            .iter()
            .filter(|request| request.flags == SendFlags::SIGNAL);
        let reported: std::vec::Vec<_> = reported.map(|request| (request.id, Done::Sent)).collect();
        let (mut sent, mut received) = (vec![], vec![]);
        rig.wait("the batch", SOON, || {
            sent.extend(a.poll().iter().map(|sent| (sent.id, sent.done)));
            received.extend(
                b.poll()
                    .iter()
                    .map(|got| got.buffer.as_deref().unwrap().to_vec()),
            );
            sent.len() >= reported.len() && received.len() >= count
        });
        assert_eq!((sent, &received[..]), (reported, &messages[..]));
    }
    assert_eq!([a, b].map(|end| buffers_held(end.node)), [0, 0]);
}

#[test]
fn stale_queues_do_not_reach_the_qp_that_took_their_place() {
    for card_fails in [false, true] {
        let (mut rig, node, other) = Rig::pair();
        let (old, _) = rig.connected(node, other, |_| {});
        if card_fails {
            rig.inject(node, Injected::Fatal);
            rig.event(node, |event| {
                matches!(event, Event::DeviceLost(_)).then_some(())
            });
            rig.wait_active(node, PORT);
        } else {
            rig.close(old);
        }
        let spec = rig.open(node, QpKind::Reliable, |_| {}).spec;
        let new = loop {
            let end = rig.create(node, spec);
            let end = rig.numbered(end).unwrap();
            if end.qp.index() == old.qp.index() {
                break end;
            }
            rig.close(end);
        };
        let peer = rig.open(other, QpKind::Reliable, |_| {});
        rig.connect(new, peer);
        new.receive(1);
        peer.send(Operation::Send, peer.payload(b"for the new one"));
        rig.completion(peer);

        let mut requests = [Send {
            id: 0,
            operation: Operation::Send,
            payload: old.payload(b"from the old one"),
            flags: SendFlags::SIGNAL,
        }];
        assert_eq!(
            old.sends.post(&mut requests).unwrap_err().error,
            Error::Stale
        );
        assert_eq!(
            old.receives.post(&mut old.buffer(&[]).into()),
            Err(Error::Stale)
        );
        assert_eq!(old.receives.room(), Err(Error::Stale));
        // The close of a QP leaves its CQ open.
        let expected = if card_fails { Err(Error::Stale) } else { Ok(0) };
        assert_eq!(poll(old.cq).map(|found| found.len()), expected);
        assert_eq!(&*rig.completion(new).buffer.unwrap(), b"for the new one");
    }
}

/// On mlx5 the shortest come inside their completions.
#[test]
fn short_messages_fill_their_buffers_whole_or_chained_and_no_further() {
    let (mut rig, a, b) = Rig::pair();
    let (a, b) = rig.connected(a, b, |spec| {
        let (depth, segments) = (4, 2);
        (spec.inline_len, spec.receive) = (70, ReceiveSide::Own { depth, segments });
    });
    let with_room = |room: usize| {
        let mut buffer = b.buffer(&[]);
        buffer.set_len(buffer.room());
        buffer.advance(buffer.len() - room);
        buffer
    };
    for len in 1..=70 {
        for first in [len, len / 3] {
            let (bytes, mut buffer) = (pattern(len), with_room(first));
            if first < len {
                buffer.chain(with_room(len - first));
            }
            b.receives.post(&mut buffer.into()).unwrap();
            a.send(Operation::Send, Payload::Inline(&bytes));
            let mut buffer = rig.completion(b).buffer.unwrap();
            assert_eq!(*buffer, bytes[..first]);
            assert_eq!(buffer.unchain().as_deref().unwrap_or(&[]), &bytes[first..]);
            assert_eq!(rig.completion(a).done, Done::Sent);
        }
    }
    b.receives.post(&mut with_room(7).into()).unwrap();
    a.send(Operation::Send, Payload::Inline(&pattern(8)));
    let too_long = Done::ReceiveFailed(Status::LocalLength);
    assert_eq!(rig.completion(b).done, too_long);
}

#[test]
fn a_send_queue_knows_its_room_and_whether_it_owes_a_report() {
    let (mut rig, a, b) = Rig::pair();
    let (a, b) = rig.connected(a, b, |spec| spec.send_depth = 3);
    for _ in 0..4 {
        assert_eq!((a.sends.room(), a.sends.owes_reports()), (Ok(3), false));
        b.receive(2);
        for room in [2, 1] {
            a.send(Operation::Send, a.payload(b"hello"));
            assert_eq!((a.sends.room(), a.sends.owes_reports()), (Ok(room), true));
        }
        rig.completions(a, 2);
    }
}

#[test]
fn a_qp_is_in_error_from_the_completion_that_shows_it() {
    let (mut rig, a, b) = Rig::pair();
    let (a, b) = rig.connected(a, b, |_| {});
    rig.close(b);
    a.send(Operation::Send, Payload::Empty);
    assert_eq!(
        rig.completion(a).done,
        Done::SendFailed(Status::RetriesExceeded)
    );
    assert_eq!(a.node.verbs.qp_state(a.qp), Ok(QpState::Error));
}

ironband_tests::on_cards! {
    all:
    receives_that_are_posted_before_the_qp_has_its_number_are_filled,
    mixed_batches_arrive_in_order_with_one_doorbell_each,
    stale_queues_do_not_reach_the_qp_that_took_their_place,
    short_messages_fill_their_buffers_whole_or_chained_and_no_further,
    a_send_queue_knows_its_room_and_whether_it_owes_a_report,
    a_qp_is_in_error_from_the_completion_that_shows_it,
}
