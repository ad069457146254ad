//! One test for each of the guards around smoltcp's TCP.

use super::peer::{Fin, MSS, Peer, Plain, Rst, Syn};
use super::*;

const BUFFER: usize = LIMITS.tcp_buffer_bytes;

/// All that can be read now, and whether the end of the stream followed.
fn readable(stream: &TcpStream<'_>) -> (Vec<u8>, bool) {
    let mut all = Vec::new();
    let mut take = |data: &[u8]| {
        all.extend(data);
        data.len()
    };
    let ended = loop {
        match stream.try_read_with(&mut take).unwrap() {
            Some(1..) => {}
            last => break last.is_some(),
        }
    };
    (all, ended)
}

/// Sends more than the buffer holds, all in one batch, before the node can state its window again.
fn overrun(peer: &Peer<'_>) {
    for (index, part) in data(BUFFER + 50_000).chunks(60_000).enumerate() {
        peer.send(Plain, index as i32 * 60_000, part);
    }
}

#[test]
fn data_past_the_buffer_is_trimmed_after_a_passive_open() {
    let pair = Pair::new();
    let (mut peer, stream) = Peer::accepted(&pair);
    overrun(&peer);
    assert_eq!(peer.hear().last().unwrap().ack, BUFFER as i32);
    assert!(readable(&stream) == (data(BUFFER), false));
}

#[test]
fn data_past_the_buffer_is_trimmed_after_an_active_open() {
    let pair = Pair::new();
    let mut peer = Peer::new(&pair, 2000, 0);
    let mut opening = pin!(pair.sockets(1).tcp_connect(SocketAddr::new(V4[0], 2000)));
    assert!(pair.within(0, &mut opening).is_none());
    peer.hear();
    peer.send(Syn, -1, &[]);
    overrun(&peer);
    let stream = pair.run(opening).unwrap();
    assert!(readable(&stream) == (data(BUFFER), false));
}

#[test]
fn a_segment_past_the_buffer_is_not_recorded_as_received() {
    let pair = Pair::new();
    let (mut peer, stream) = Peer::accepted(&pair);
    peer.send(Plain, BUFFER as i32, b"never stored");
    peer.hear();
    let mut read = Vec::new();
    for (index, part) in data(BUFFER).chunks(32_768).enumerate() {
        peer.send(Plain, index as i32 * 32_768, part);
        peer.hear();
        read.extend(readable(&stream).0);
    }
    assert!(read == data(BUFFER));
}

#[test]
fn a_fin_is_trimmed_with_the_data_before_it() {
    let pair = Pair::new();
    let (mut peer, stream) = Peer::accepted(&pair);
    let (sent, last) = (data(BUFFER + 200), BUFFER - 800);
    peer.stream(&sent[..last]);
    peer.send(Fin, last as i32, &sent[last..]);
    peer.hear();
    assert!(readable(&stream) == (data(BUFFER), false));
    peer.hear();
    peer.send(Fin, last as i32, &sent[last..]);
    peer.hear();
    assert_eq!(readable(&stream), (sent[BUFFER..].to_vec(), true));
}

#[test]
fn a_segment_half_the_sequence_space_away_is_outside_a_closed_window() {
    for at in [i32::MIN, i32::MIN + 1, i32::MAX] {
        let pair = Pair::new();
        let (mut peer, stream) = Peer::accepted(&pair);
        peer.stream(&data(BUFFER));
        peer.send(Fin, BUFFER as i32, &[]);
        peer.send(Plain, at.wrapping_add(BUFFER as i32 + 1), b"x");
        peer.hear();
        assert!(readable(&stream) == (data(BUFFER), true));
    }
}

#[test]
fn data_after_the_fin_is_ignored() {
    let pair = Pair::new();
    let (mut peer, stream) = Peer::accepted(&pair);
    peer.send(Fin, 0, b"all");
    peer.send(Plain, 4, b"more");
    assert_eq!(peer.hear().last().unwrap().ack, 4);
    assert_eq!(readable(&stream), (b"all".to_vec(), true));
}

#[test]
fn an_acknowledgement_of_what_was_never_sent_is_ignored() {
    let pair = Pair::new();
    let (mut peer, stream) = Peer::accepted(&pair);
    peer.acknowledge(0, 100);
    pair.run(stream.write_all(&data(5000))).unwrap();
    assert_eq!(peer.bytes_heard(), 100);
    peer.acknowledge(5000, 100);
    assert_eq!(pair.within(1, stream.flush()), None);
}

#[test]
fn a_syn_that_overtakes_ours_is_ignored() {
    let pair = Pair::new();
    let mut peer = Peer::new(&pair, 2000, 0);
    pair.wires.borrow_mut()[1].jammed = true;
    let mut opening = pin!(pair.sockets(1).tcp_connect(SocketAddr::new(V4[0], 2000)));
    assert!(pair.within(0, &mut opening).is_none());
    let line = pair.nets[1]
        .borrow()
        .connections()
        .next()
        .unwrap()
        .to_string();
    peer.node_port = line.split(' ').nth(2).unwrap().parse().unwrap();
    peer.send(Syn, -1, &[]);
    pair.settle();
    pair.wires.borrow_mut()[1].jammed = false;
    assert_eq!(peer.hear()[0].control, Syn);
    peer.send(Syn, -1, &[]);
    assert!(pair.run(opening).is_ok());
}

#[test]
fn a_syn_after_a_reset_handshake_starts_afresh() {
    let pair = Pair::new();
    let mut peer = Peer::new(&pair, 2000, 7);
    assert!(peer.knock());
    peer.send(Rst, 0, &[]);
    peer.first += 1 << 20;
    assert!(peer.knock());
    peer.send(Plain, 0, b"echo");
    assert_eq!(peer.bytes_heard(), 4);
}

#[test]
fn a_handshake_that_loses_its_listener_is_reset() {
    let pair = Pair::new();
    let listener = pair.sockets(1).tcp_listen(80).unwrap();
    let mut peer = Peer::new(&pair, 2000, 80);
    assert!(peer.knock());
    drop(listener);
    assert_eq!(peer.hear()[0].control, Rst);
    assert_eq!(pair.used(1), 0);
}

#[test]
fn a_fin_acknowledged_with_a_closed_window_ends_the_probing() {
    let pair = Pair::new();
    let (mut peer, stream) = Peer::accepted(&pair);
    peer.acknowledge(0, 0);
    pair.run(stream.write_all(b"x")).unwrap();
    assert_eq!(pair.within(2, stream.finish()), None);
    assert_eq!(peer.hear().last().unwrap().control, Fin);
    peer.acknowledge(2, 0);
    pair.sleep(10);
    assert_eq!(peer.hear(), []);
}

#[test]
fn a_fin_is_sent_again_after_duplicate_acknowledgements() {
    let pair = Pair::new();
    let (mut peer, stream) = Peer::accepted(&pair);
    assert_eq!(pair.within(0, stream.finish()), None);
    peer.hear();
    (0..4).for_each(|_| peer.acknowledge(0, 60_000));
    pair.sleep(3);
    assert!(peer.hear().iter().any(|heard| heard.control == Fin));
}

#[test]
fn a_fast_retransmission_waits_for_a_full_link() {
    let pair = Pair::new();
    let (mut peer, stream) = Peer::accepted(&pair);
    pair.run(stream.write_all(&data(100))).unwrap();
    peer.hear();
    pair.wires.borrow_mut()[1].jammed = true;
    (0..4).for_each(|_| peer.acknowledge(0, 60_000));
    pair.settle();
    pair.wires.borrow_mut()[1].jammed = false;
    assert_eq!(peer.bytes_heard(), 100);
}

#[test]
fn a_window_that_closes_over_data_in_flight_is_probed() {
    let pair = Pair::new();
    let (mut peer, stream) = Peer::accepted(&pair);
    pair.run(stream.write_all(&data(100))).unwrap();
    peer.hear();
    peer.acknowledge(0, 0);
    pair.sleep(5);
    assert!(peer.bytes_heard() > 0);
}

#[test]
fn data_lost_while_the_window_was_closed_is_sent_again() {
    let pair = Pair::new();
    let (mut peer, stream) = Peer::accepted(&pair);
    pair.run(stream.write_all(&data(100))).unwrap();
    peer.hear();
    peer.acknowledge(40, 0);
    peer.acknowledge(40, 1000);
    pair.sleep(2);
    let again = peer.hear();
    assert!(
        again
            .iter()
            .any(|heard| (heard.at, heard.bytes) == (40, 60))
    );
}

#[test]
fn a_window_that_opens_after_both_sides_have_closed_is_used() {
    let pair = Pair::new();
    let (mut peer, stream) = Peer::accepted(&pair);
    peer.window = 0;
    peer.send(Fin, 0, &[]);
    pair.run(stream.write_all(&data(100))).unwrap();
    assert_eq!(pair.within(5, stream.finish()), None);
    assert_eq!(pair.run(stream.write(b"late")), Err(Error::Closed));
    peer.hear();
    peer.window = 1000;
    peer.send(Plain, 1, &[]);
    assert_eq!(peer.bytes_heard(), 100);
}

#[test]
fn acknowledgements_and_resets_after_a_timeout_are_not_numbered_in_the_past() {
    let pair = Pair::new();
    let (mut peer, stream) = Peer::accepted(&pair);
    pair.run(stream.write_all(&data(50_000))).unwrap();
    let first = peer.bytes_heard();
    peer.acknowledge(first, 60_000);
    let sent = (first + peer.bytes_heard()) as i32;
    pair.sleep(2);
    peer.hear();
    peer.send(Plain, 0, b"unread");
    assert_eq!(peer.hear()[0].at, sent);
    drop(stream);
    let reset = peer.hear()[0];
    assert_eq!((reset.control, reset.at), (Rst, sent));
}

#[test]
fn each_use_of_a_socket_starts_slowly_and_doubles_with_few_acknowledgements() {
    let pair = Pair::new();
    for _ in 0..=LIMITS.tcp_sockets {
        let (mut peer, stream) = Peer::accepted(&pair);
        pair.run(stream.write_all(&data(200_000))).unwrap();
        let (mut total, mut flight) = (0, peer.bytes_heard());
        assert!(flight <= 2 * MSS, "{flight}");
        for _ in 0..4 {
            total += flight;
            peer.acknowledge(total, 60_000);
            let next = peer.bytes_heard();
            assert!(
                (flight * 3 / 2..=flight * 2).contains(&next),
                "{flight}, {next}"
            );
            flight = next;
        }
        pair.sleep(1);
        peer.hear(); // The probes.
        pair.sleep(1);
        assert_eq!(peer.bytes_heard(), MSS, "after a timeout");
        peer.send(Rst, 0, &[]);
        drop(stream);
        peer.hear();
    }
}

#[test]
fn initial_sequence_numbers_follow_a_clock_and_a_secret() {
    let first_of = |pair, port| {
        let mut peer = Peer::new(pair, port, 7);
        assert!(peer.knock());
        peer.send(Rst, 0, &[]);
        peer.hear();
        peer.node_first.0
    };
    let pair = Pair::new();
    let (earlier, other) = (first_of(&pair, 2000), first_of(&pair, 2001));
    assert!(earlier.wrapping_sub(other).unsigned_abs() > 1 << 16);
    pair.sleep(4);
    let ticks = first_of(&pair, 2000).wrapping_sub(earlier);
    assert!((1_000_000..1_000_010).contains(&ticks), "{ticks}");
}

#[test]
fn only_a_later_syn_ends_time_wait_and_it_gets_later_numbers() {
    let pair = Pair::new();
    let (mut peer, stream) = Peer::accepted(&pair);
    let _listener = pair.sockets(1).tcp_listen(80).unwrap();
    pair.run(stream.write_all(&data(1000))).unwrap();
    drop(stream);
    peer.hear();
    peer.ack = Some(1001);
    peer.send(Fin, 0, &[]);
    peer.hear();
    assert!(!peer.knock(), "a copy of the old SYN");
    let old_end = peer.node_first + 1001;
    peer.first += 2;
    assert!(peer.knock());
    assert!(peer.node_first > old_end && peer.node_first < old_end + (1 << 20));
}
