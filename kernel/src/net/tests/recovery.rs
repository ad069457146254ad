//! How soon what was lost is sent again, and that a silent peer is not hurried.

use super::peer::{Fin, MSS, Peer, Plain};
use super::*;

const WINDOW: u16 = 60_000;

fn pass(pair: &Pair, micros: u64) {
    pair.run(pair.schedule.task().sleep(Duration::from_micros(micros)));
}

/// Each segment of the next `millis`: when it came, to the nearest millisecond, and where it starts.
fn sent_within(pair: &Pair, peer: &mut Peer<'_>, millis: u64) -> Vec<(u64, usize)> {
    let mut all = Vec::new();
    for now in 0..millis {
        pass(pair, if now == 0 { 499 } else { 999 });
        all.extend(peer.hear().iter().map(|heard| (now, heard.at as usize)));
    }
    all
}

/// A connection with eight segments under way, from the returned place on, and `more` bytes to come.
fn under_way(pair: &Pair, more: usize) -> (Peer<'_>, TcpStream<'static>, usize) {
    let (mut peer, stream) = Peer::accepted(pair);
    let mut start = 0;
    for segments in [1, 2, 4] {
        pair.run(stream.write_all(&data(segments * MSS))).unwrap();
        start += peer.bytes_heard();
        (start - (segments - 1) * MSS..=start)
            .step_by(MSS)
            .for_each(|ack| peer.acknowledge(ack, WINDOW));
    }
    pair.run(stream.write_all(&data(8 * MSS))).unwrap();
    assert_eq!(peer.bytes_heard(), 8 * MSS);
    pair.run(stream.write_all(&data(more))).unwrap();
    peer.hear();
    (peer, stream, start)
}

#[test]
fn one_selective_acknowledgement_has_the_hole_filled_once() {
    let pair = Pair::new();
    let (mut peer, _stream, start) = under_way(&pair, 0);
    peer.beyond = Some(start + MSS..start + 8 * MSS);
    peer.acknowledge(start, WINDOW);
    assert_eq!(sent_within(&pair, &mut peer, 1), [(0, start)]);
    (0..6).for_each(|_| peer.acknowledge(start, WINDOW));
    assert_eq!(sent_within(&pair, &mut peer, 8), []);
}

#[test]
fn each_hole_of_a_window_is_filled_when_the_last_has_been() {
    let pair = Pair::new();
    let (mut peer, _stream, start) = under_way(&pair, 0);
    (0..3).for_each(|_| peer.acknowledge(start, WINDOW));
    for hole in [0, 2, 3, 7].map(|segment| start + segment * MSS) {
        peer.acknowledge(hole, WINDOW);
        assert_eq!(sent_within(&pair, &mut peer, 1), [(0, hole)]);
    }
    peer.acknowledge(start + 8 * MSS, WINDOW);
    assert_eq!(sent_within(&pair, &mut peer, 3000), []);
}

#[test]
fn a_fin_that_arrived_beyond_a_hole_and_was_dropped_is_sent_again_at_once() {
    let pair = Pair::new();
    let (mut peer, stream, start) = under_way(&pair, 0);
    assert_eq!(pair.within(0, stream.finish()), None);
    peer.hear();
    (0..3).for_each(|_| peer.acknowledge(start, WINDOW));
    peer.hear();
    peer.acknowledge(start + 8 * MSS, WINDOW);
    assert_eq!(sent_within(&pair, &mut peer, 1), [(0, start + 8 * MSS)]);
}

#[test]
fn a_report_of_a_duplicate_or_of_what_was_never_sent_shows_no_hole() {
    let pair = Pair::new();
    let (mut peer, _stream, start) = under_way(&pair, 0);
    for block in [0..MSS, start + 8 * MSS..start + 9 * MSS] {
        peer.beyond = Some(block);
        peer.acknowledge(start, WINDOW);
        assert_eq!(sent_within(&pair, &mut peer, 2), []);
    }
}

#[test]
fn a_silent_peer_gets_one_segment_after_each_of_ever_longer_waits() {
    let pair = Pair::new();
    let (mut peer, _stream, start) = under_way(&pair, 100 * MSS);
    let times = [50, 150, 350, 750, 1000, 2000, 4000];
    assert_eq!(
        sent_within(&pair, &mut peer, 7000),
        times.map(|time| (time, start))
    );
}

#[test]
fn a_lost_copy_is_followed_sooner() {
    let pair = Pair::new();
    let (mut peer, _stream, start) = under_way(&pair, 0);
    peer.beyond = Some(start + MSS..start + 8 * MSS);
    peer.acknowledge(start, WINDOW);
    let times = [0, 10, 30, 70, 150, 310, 630, 1000, 2000];
    assert_eq!(
        sent_within(&pair, &mut peer, 3000),
        times.map(|time| (time, start))
    );
}

#[test]
fn a_probe_that_fills_a_hole_shows_the_next() {
    let pair = Pair::new();
    let (mut peer, _stream, start) = under_way(&pair, 0);
    assert_eq!(sent_within(&pair, &mut peer, 51), [(50, start)]);
    peer.acknowledge(start + MSS, WINDOW);
    assert_eq!(sent_within(&pair, &mut peer, 1), [(0, start + MSS)]);
}

#[test]
fn a_peer_that_was_only_slow_costs_one_segment_and_half_the_window() {
    let pair = Pair::new();
    let (mut peer, stream, start) = under_way(&pair, 0);
    assert_eq!(sent_within(&pair, &mut peer, 51), [(50, start)]);
    peer.acknowledge(start + 3 * MSS, WINDOW);
    assert_eq!(sent_within(&pair, &mut peer, 20), []);
    peer.acknowledge(start + 8 * MSS, WINDOW);
    pair.run(stream.write_all(&data(8 * MSS))).unwrap();
    // One acknowledgement has widened it since.
    assert_eq!(peer.bytes_heard(), 4 * MSS + MSS / 4);
}

#[test]
fn a_single_segment_or_a_fin_waits_for_a_delayed_acknowledgement() {
    for is_fin in [false, true] {
        let pair = Pair::new();
        let (mut peer, stream) = Peer::accepted(&pair);
        match is_fin {
            true => assert_eq!(pair.within(0, stream.finish()), None),
            false => pair.run(stream.write_all(b"x")).unwrap(),
        }
        peer.hear();
        assert_eq!(sent_within(&pair, &mut peer, 199), []);
        pass(&pair, 2000);
        let again: Vec<_> = peer.hear().iter().map(|h| (h.control, h.at)).collect();
        assert_eq!(again, [(if is_fin { Fin } else { Plain }, 0)]);
    }
}

#[test]
fn data_that_follows_a_single_segment_starts_the_wait_again() {
    let pair = Pair::new();
    let (mut peer, stream, start) = under_way(&pair, 0);
    let start = start + 8 * MSS;
    peer.acknowledge(start, WINDOW);
    pair.run(stream.write_all(b"x")).unwrap();
    assert_eq!(sent_within(&pair, &mut peer, 60), [(0, start)]);
    pair.run(stream.write_all(&data(MSS))).unwrap();
    assert_eq!(
        sent_within(&pair, &mut peer, 51),
        [(0, start + 1), (50, start)]
    );
}

#[test]
fn a_long_path_is_given_two_round_trips_and_a_quarter_of_one_for_reordering() {
    for (beyond, expected) in [(None, 400), (Some(1000..2000), 25)] {
        let pair = Pair::new();
        let listener = pair.sockets(1).tcp_listen(80).unwrap();
        let mut peer = Peer::new(&pair, 2000, 80);
        assert!(peer.knock());
        pass(&pair, 100_000);
        peer.send(Plain, 0, &[]);
        let stream = pair.run(listener.accept()).unwrap();
        pair.run(stream.write_all(&data(MSS))).unwrap();
        peer.hear();
        peer.beyond = beyond;
        peer.acknowledge(0, WINDOW);
        assert_eq!(sent_within(&pair, &mut peer, 401)[0], (expected, 0));
    }
}
