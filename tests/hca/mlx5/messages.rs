//! How short messages leave and arrive.

use ironband_hca::verbs::*;
use ironband_model::CardConfig;

use super::on;
use crate::rig::*;

#[test]
fn a_short_message_comes_in_its_completion_only_if_the_card_offers_that() {
    on(&["mlx5_a"], || {
        let writes = [0, CardConfig::DATA_IN_CQES].map(|missing| {
            let mut rig = Rig::new();
            let a = rig.start(|_| {});
            let b = rig.start(|card| card.missing_flags = missing);
            rig.wait_active(a, PORT);
            rig.wait_active(b, PORT);
            let (from, to) = rig.connected(a, b, |_| {});
            to.receive(1);
            let before = rig.counts(b).dma_writes;
            from.send(Operation::Send, from.payload(b"hello"));
            assert_eq!(*rig.completion(to).buffer.unwrap(), *b"hello");
            rig.counts(b).dma_writes - before
        });
        assert_eq!(writes, [1, 2]);
    });
}

#[test]
fn a_send_with_no_data_rings_the_doorbell() {
    on(&["mlx5_a"], || {
        let (mut rig, a, b) = Rig::pair();
        let (from, to) = rig.connected(a, b, |_| {});
        to.receive(2);
        for (payload, is_pushed) in [(Payload::Empty, false), (from.payload(b"hello"), true)] {
            from.send(Operation::Send, payload);
            assert_eq!(rig.completion(from).done, Done::Sent);
            assert_eq!(rig.trace(a).contains("BLUEFLAME"), is_pushed);
        }
    });
}
