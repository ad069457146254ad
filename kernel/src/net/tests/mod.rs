//! The sockets and services, without IPoIB beneath them.

mod admission;
mod guards;
mod icmp;
mod lifetime;
mod pair;
mod peer;
mod recovery;

use core::net::{IpAddr, Ipv4Addr, SocketAddr};
use core::pin::pin;
use std::string::ToString;
use std::vec;
use std::vec::Vec;

use embassy_futures::join::join;
use ironband_hca::PoolFull;

use super::*;
use pair::{LIMITS, Pair, V4, V6};

fn data(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

async fn read_to_end(stream: &TcpStream<'_>) -> Result<Vec<u8>, Error> {
    let (mut all, mut chunk) = (Vec::new(), [0; 1000]);
    loop {
        match stream.read(&mut chunk).await? {
            0 => return Ok(all),
            bytes => all.extend(&chunk[..bytes]),
        }
    }
}

#[test]
fn tcp_echo_returns_more_than_its_buffers_hold_and_then_frees_everything() {
    for peer in [V4[1], V6[1]] {
        let (pair, sent) = (Pair::new(), data(1_000_000));
        let stream = pair
            .run(pair.sockets(0).tcp_connect(SocketAddr::new(peer, 7)))
            .unwrap();
        let send = async {
            stream.write_all(&sent).await?;
            stream.finish().await
        };
        assert_eq!(
            pair.run(join(send, read_to_end(&stream))),
            (Ok(()), Ok(sent.clone()))
        );
        assert_eq!(pair.schedule.now(), Instant::ZERO, "a timer had to help");
        drop(stream);
        pair.sleep(11);
        assert_eq!((pair.used(0), pair.used(1)), (0, 0));
        assert_eq!(
            pair.nets[0].borrow().deadline(),
            ironband_hca::Instant::NEVER
        );
    }
}

#[test]
fn tcp_discard_counts_what_it_takes() {
    let pair = Pair::new();
    let stream = pair.connect(9).unwrap();
    pair.run(stream.write_all(&data(50_000))).unwrap();
    pair.run(stream.flush()).unwrap();
    assert_eq!(pair.counter(1, "tcp_discarded_bytes"), 50_000);
}

#[test]
fn a_closed_port_refuses_and_a_silent_peer_times_out() {
    let pair = Pair::new();
    assert_eq!(pair.connect(80).err(), Some(Error::Refused));
    let stream = pair.connect(7).unwrap();
    pair.sleep(200); // Keep-alives hold an idle connection open.
    pair.run(stream.write_all(b"x")).unwrap();
    assert_eq!(pair.run(stream.read(&mut [0])), Ok(1));
    pair.wires.borrow_mut()[0].cut = true;
    pair.wires.borrow_mut()[1].cut = true;
    assert_eq!(pair.connect(7).err(), Some(Error::TimedOut));
    assert_eq!(pair.run(stream.read(&mut [0])), Err(Error::TimedOut));
    drop(stream);
    pair.sleep(61);
    assert_eq!((pair.used(0), pair.used(1)), (0, 0));
}

#[test]
fn a_dropped_stream_delivers_what_was_written() {
    let pair = Pair::new();
    let (client, server) = pair.connection();
    pair.run(client.write_all(&data(5000))).unwrap();
    drop(client);
    assert_eq!(pair.run(read_to_end(&server)), Ok(data(5000)));
}

#[test]
fn a_stream_dropped_with_data_unread_resets_its_peer() {
    let pair = Pair::new();
    let (client, server) = pair.connection();
    pair.run(client.write_all(b"unread")).unwrap();
    pair.run(client.flush()).unwrap();
    drop(server);
    assert_eq!(pair.run(read_to_end(&client)), Err(Error::Reset));
    assert_eq!(pair.counter(0, "tcp_reset_by_peer"), 1);
}

#[test]
fn data_outlasts_time_wait_for_a_slow_reader() {
    let pair = Pair::new();
    let (client, server) = pair.connection();
    pair.run(client.finish()).unwrap();
    pair.run(server.write_all(&data(3000))).unwrap();
    pair.run(server.finish()).unwrap();
    pair.sleep(100);
    assert_eq!(pair.run(client.read(&mut [0; 1000])), Ok(1000));
    pair.sleep(100);
    assert_eq!(
        pair.run(read_to_end(&client)),
        Ok(data(3000)[1000..].to_vec())
    );
}

#[test]
fn time_wait_and_half_open_sockets_give_way() {
    let pair = Pair::new();
    assert_eq!(pair.connect(80).err(), Some(Error::Refused));
    let mut syn = pair.wires.borrow()[0].log[0].clone();
    pair.wires.borrow_mut()[1].cut = true;
    for port in 2000..2020 {
        let mut segment = smoltcp::wire::TcpPacket::new_unchecked(&mut syn[20..]);
        segment.set_src_port(port);
        segment.set_dst_port(7);
        pair.wires.borrow_mut()[1].incoming.push_back(syn.clone());
    }
    pair.sleep(1);
    assert_eq!(pair.counter(1, "drop_tcp_pool_full"), 16);
    pair.wires.borrow_mut()[1].cut = false;
    for _ in 0..20 {
        let stream = pair.connect(7).unwrap();
        pair.run(stream.finish()).unwrap();
    }
    assert_eq!(
        (pair.schedule.now() - Instant::ZERO).as_secs(),
        1,
        "nobody had to wait"
    );
    pair.sleep(61);
    assert_eq!((pair.used(0), pair.used(1)), (0, 0));
}

#[test]
fn closing_a_client_ends_its_calls_and_frees_what_it_forgot() {
    let pair = Pair::new();
    let (stream, _server) = pair.connection();
    core::mem::forget((pair.sockets(0).tcp_listen(1), pair.sockets(0).udp_bind(1)));
    let other = Sockets::new(pair.nets[0], pair.schedule.task(), 2)
        .udp_bind(2)
        .unwrap();
    pair.nets[0]
        .borrow_mut()
        .table
        .close_where(pair.schedule.now(), |owner| owner == 1);
    assert_eq!(pair.run(stream.read(&mut [0])), Err(Error::Closed));
    pair.sleep(61);
    assert_eq!((pair.used(0), other.port()), (1, 2));
}

#[test]
fn stopping_resets_peers_and_empties_every_pool() {
    let pair = Pair::new();
    let (client, server) = pair.connection();
    let (_listener, _udp) = (pair.sockets(1).tcp_listen(1), pair.sockets(1).udp_bind(1));
    pair.nets[1]
        .borrow_mut()
        .stop(Instant::ZERO, &mut pair.wires.borrow_mut()[1]);
    assert_eq!(pair.used(1), 0);
    assert_eq!(pair.run(server.write(b"x")), Err(Error::Closed));
    assert_eq!(pair.run(client.read(&mut [0])), Err(Error::Reset));
    assert_eq!(pair.sockets(1).udp_bind(5).err(), Some(Error::Closed));
}

#[test]
fn udp_echo_returns_each_size_up_to_the_largest() {
    let pair = Pair::new();
    let (socket, mut buffer) = (pair.sockets(0).udp_bind(0).unwrap(), vec![0; 65_536]);
    for (address, max) in [(V4[1], 65_507), (V6[1], 65_487)] {
        let peer = SocketAddr::new(address, 7);
        for size in [0, 1, max, 2016] {
            pair.run(socket.send_to(&data(size), peer)).unwrap();
            assert_eq!(pair.run(socket.receive_from(&mut buffer)), Ok((size, peer)));
            assert_eq!(buffer[..size], data(size));
        }
        let refused = pair.run(socket.send_to(&data(max + 1), peer));
        assert_eq!(
            refused,
            Err(Error::TooLarge {
                bytes: max + 1,
                max
            })
        );
    }
}

#[test]
fn udp_echo_does_not_answer_another_service() {
    let pair = Pair::new();
    let chargen = pair.sockets(0).udp_bind(19).unwrap();
    pair.run(chargen.send_to(b"loop", SocketAddr::new(V4[1], 7)))
        .unwrap();
    pair.sleep(1);
    assert_eq!(
        (
            pair.counter(1, "drop_udp_echo_loop"),
            pair.counter(1, "udp_echoed")
        ),
        (1, 0)
    );
}

#[test]
fn a_datagram_survives_a_small_buffer_a_full_link_and_its_socket() {
    let pair = Pair::new();
    let receiver = pair.sockets(1).udp_bind(5000).unwrap();
    assert_eq!(
        pair.sockets(1).udp_bind(5000).err(),
        Some(Error::PortInUse(5000))
    );
    pair.wires.borrow_mut()[0].jammed = true;
    for word in [b"one", b"two"] {
        let sender = pair.sockets(0).udp_bind(6000).unwrap();
        pair.run(sender.send_to(word, SocketAddr::new(V4[1], 5000)))
            .unwrap();
    }
    pair.sleep(1);
    pair.wires.borrow_mut()[0].jammed = false;
    assert_eq!(
        pair.run(receiver.receive_from(&mut [0; 2])),
        Err(Error::BufferTooSmall(3))
    );
    for word in [b"one", b"two"] {
        let mut buffer = [0; 3];
        pair.run(receiver.receive_from(&mut buffer)).unwrap();
        assert_eq!(&buffer, word);
    }
    assert_eq!(pair.used(0), 0);
}

#[test]
fn a_queued_datagram_goes_with_its_address_and_the_others_stay() {
    let pair = Pair::new();
    let sender = pair.sockets(0).udp_bind(0).unwrap();
    let receiver = pair.sockets(1).udp_bind(5000).unwrap();
    pair.wires.borrow_mut()[0].jammed = true;
    for (number, peer) in (0..).zip([V6[1], V4[1], V6[1], V4[1]]) {
        pair.run(sender.send_to(&[number], SocketAddr::new(peer, 5000)))
            .unwrap();
    }
    let mut addresses = Addresses::default();
    addresses.ipv4 = "192.0.2.1/24".parse().ok();
    pair.nets[0].borrow_mut().set_addresses(addresses);
    pair.wires.borrow_mut()[0].jammed = false;
    pair.sleep(1);
    let next = || receiver.try_receive_with(|data, _| Ok(data[0])).unwrap();
    assert!(core::iter::from_fn(next).eq([1, 3]));
    assert_eq!(pair.wires.borrow()[0].log.len(), 2);
}

#[test]
fn a_queue_holds_127_datagrams_that_fit_its_size_and_a_sender_waits_for_room() {
    let (pair, peer) = (Pair::new(), SocketAddr::new(V6[1], 5000));
    let datagram = data(pair::LIMITS.datagram_buffer_bytes / 127);
    let sender = pair.sockets(0).udp_bind(0).unwrap();
    let receiver = pair.sockets(1).udp_bind(5000).unwrap();
    pair.wires.borrow_mut()[0].jammed = true;
    for _ in 0..127 {
        assert_eq!(
            pair.within(1, sender.send_to(&datagram, peer)),
            Some(Ok(()))
        );
    }
    assert_eq!(pair.within(1, sender.send_to(&datagram, peer)), None);
    pair.wires.borrow_mut()[0].jammed = false;
    assert_eq!(
        pair.within(1, sender.send_to(&datagram, peer)),
        Some(Ok(()))
    );
    pair.sleep(1);
    let next = || receiver.try_receive_with(|data, _| Ok(data == datagram));
    assert!(core::iter::from_fn(|| next().unwrap()).eq([true; 127]));
    assert_eq!(pair.counter(1, "drop_socket_queue_full"), 1);
}

#[test]
fn every_datagram_of_a_flood_is_queued_or_counted() {
    for size in [0, 100, 30_000] {
        let pair = Pair::new();
        let (sender, receiver) = (
            pair.sockets(0).udp_bind(0).unwrap(),
            pair.sockets(1).udp_bind(5000).unwrap(),
        );
        for _ in 0..200 {
            pair.run(sender.send_to(&data(size), SocketAddr::new(V4[1], 5000)))
                .unwrap();
        }
        pair.sleep(1);
        let queued =
            core::iter::from_fn(|| receiver.try_receive_with(|_, _| Ok(())).unwrap()).count();
        assert_eq!(
            queued as u64 + pair.counter(1, "drop_socket_queue_full"),
            200,
            "size {size}"
        );
    }
}

#[test]
fn a_group_is_answered_only_while_joined() {
    let (pair, group) = (Pair::new(), IpAddr::V4(Ipv4Addr::new(239, 1, 2, 3)));
    let socket = pair.sockets(0).udp_bind(0).unwrap();
    for member in [false, true, false] {
        pair.nets[1]
            .borrow_mut()
            .set_membership(group, member)
            .unwrap();
        pair.run(socket.send_to(b"x", SocketAddr::new(group, 7)))
            .unwrap();
        pair.sleep(1);
        let from = socket.try_receive_with(|_, from| Ok(from.ip()));
        assert_eq!(from, Ok(member.then_some(V4[1])));
    }
}

#[test]
fn a_late_reply_to_the_last_ping_is_not_taken_for_the_first_of_the_next() {
    for peer in [V4[1], V6[1]] {
        let pair = Pair::new();
        let ping = |byte| {
            let socket = pair.sockets(0).icmp().unwrap();
            socket
                .try_send_with(peer, 1, 1, |payload| payload[0] = byte)
                .unwrap();
            socket
        };
        drop(ping(b'a'));
        let socket = ping(b'b');
        pair.sleep(1);
        let reply = || socket.try_receive_with(|data, from, sequence| (data[0], from, sequence));
        assert_eq!(
            [reply(), reply()],
            [Ok(Some((b'a', peer, 0))), Ok(Some((b'b', peer, 1)))]
        );
    }
}

#[test]
fn damaged_copies_of_real_packets_leave_the_services_working() {
    let pair = Pair::new();
    let exercise = |peer| {
        let (udp, service) = (
            pair.sockets(0).udp_bind(0).unwrap(),
            SocketAddr::new(peer, 7),
        );
        pair.sockets(0)
            .icmp()
            .unwrap()
            .try_send_with(peer, 1, 8, |_| {})
            .unwrap();
        pair.run(udp.send_to(b"datagram", service)).unwrap();
        assert_eq!(pair.run(udp.receive_from(&mut [0; 8])), Ok((8, service)));
        let tcp = pair.run(pair.sockets(0).tcp_connect(service)).unwrap();
        pair.run(tcp.write_all(b"stream")).unwrap();
        pair.run(tcp.finish()).unwrap();
        assert_eq!(pair.run(read_to_end(&tcp)), Ok(b"stream".to_vec()));
    };
    [V4[1], V6[1]].into_iter().for_each(exercise);
    let (samples, mut random) = (pair.wires.borrow()[0].log.clone(), Random::new(1, 0));
    for _ in 0..20_000 {
        let mut packet = samples[random.below(samples.len() as u64) as usize].clone();
        for _ in 0..=random.below(3) {
            let at = random.below(packet.len() as u64) as usize;
            packet[at] = [0, 0xff, random.next_u32() as u8][random.below(3) as usize];
        }
        packet.truncate(random.below(4 * packet.len() as u64) as usize);
        pair.wires.borrow_mut()[1].incoming.push_back(packet);
    }
    pair.sleep(1000);
    assert!(pair.counter(1, "drop_malformed") > 0);
    assert_eq!(pair.used(1), 0);
    [V4[1], V6[1]].into_iter().for_each(exercise);
}
