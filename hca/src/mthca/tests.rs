//! The rings and rates, with no card. Miri runs these.

use super::cq_ring::CqRing;
use super::rate;
use super::records::Records;
use crate::Limits;
use crate::dma::{PAGE, Region};
use crate::family::CompletionRing;
use crate::hcr::layout::event::InboundRing;
use crate::ib::Rate;
use crate::queue::CompletionQueue;
use crate::testing::NoCard;

#[test]
fn a_completion_is_seen_once_whether_it_is_polled_or_purged() {
    let platform = NoCard::default();
    let memory = Region::allocate(&platform, "test", PAGE).unwrap();
    let records = Records::new(&platform, &Limits::default()).unwrap().cq(0);
    let ring = CqRing::new(InboundRing::new(memory, 4), records, &platform, 0);
    assert!(ring.get(0).is_none());
    let queue = CompletionQueue::new(ring);
    for first in (0..12).step_by(3) {
        for qp in first..first + 3 {
            let entry = memory.part(qp as usize % 4 * 32, 32);
            assert_eq!(entry.get8(31), 0x80, "the card owns it");
            entry.put32(0, qp);
            entry.put32(28, 0);
        }
        queue.purge(|entry| entry.qp == first + 1);
        let mut seen = std::vec::Vec::new();
        queue.poll(|entry, _| {
            seen.push(entry.qp);
            true
        });
        assert_eq!(seen, [first, first + 2]);
        assert_eq!(records[0].memory.get32(0), first + 3);
    }
}

#[test]
fn a_static_rate_is_the_largest_fraction_of_the_link_that_is_not_too_fast() {
    // The port's own, then 2.5, 5, 10, 14, 20 and 40 Gb/s, and one that does not exist.
    let codes = |link_mbps, supported| {
        [0, 2, 5, 3, 11, 6, 7, 63].map(|code| rate::code(Rate(code), link_mbps, supported))
    };
    assert_eq!(
        codes(20_000, rate::supported(0xf, 2)),
        [0, 2, 1, 3, 3, 0, 0, 0]
    );
    assert_eq!(
        codes(10_000, rate::supported(0, 1)),
        [0, 1, 3, 0, 0, 0, 0, 0]
    );
    assert_eq!(
        codes(20_000, rate::supported(0, 2)),
        [0, 1, 1, 1, 1, 0, 0, 0]
    );
}
