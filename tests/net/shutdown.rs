//! What becomes of a socket's data when its node shuts down.

use std::net::SocketAddr;

use ironband_kernel::{Duration, Ending};
use ironband_tests::cluster::address;

use crate::*;

const BYTES: usize = 400_000;

/// `a` writes more than `b`'s window holds and shuts down. `b` starts to read after `pause`.
fn write_and_shut_down(pause: Duration) -> (Result<usize, net::Error>, String, Option<Ending>) {
    let (mut cluster, [a, b]) = pair("");
    let reader = b.spawn(async move |node| {
        let client = node.client().unwrap();
        let stream = client.tcp_listen(5000).unwrap().accept().await?;
        node.task().sleep(pause).await;
        let (mut total, mut chunk) = (0, [0; 4096]);
        while let bytes @ 1.. = stream.read(&mut chunk).await? {
            total += bytes;
        }
        Ok(total)
    });
    cluster.run_for(Duration::from_millis(1));
    cluster.on(a, async |node| {
        let client = Box::leak(Box::new(node.client().unwrap()));
        let peer = SocketAddr::from((address(1), 5000));
        let stream = client.tcp_connect(peer).await.unwrap();
        stream.write_all(&[7; BYTES]).await.unwrap();
        std::mem::forget(stream);
    });
    a.node.end(Ending::Exit { passed: true });
    cluster.wait(Duration::from_secs(3), || a.ending().is_some());
    assert_eq!(a.pools_in_use(), []);
    (cluster.finish(reader), a.console(), a.ending())
}

#[test]
fn what_was_written_is_delivered_and_ends_cleanly() {
    let (read, console, ending) = write_and_shut_down(Duration::from_millis(500));
    assert_eq!(read, Ok(BYTES));
    assert!(!console.contains("warning"), "{console}");
    assert_eq!(ending, Some(Ending::Exit { passed: true }));
}

#[test]
fn what_cannot_be_delivered_in_time_resets_the_peer_and_is_reported() {
    let (read, console, ending) = write_and_shut_down(Duration::from_secs(10));
    assert_eq!(read, Err(net::Error::Reset));
    assert_has(&console, "bytes of TCP data were not delivered");
    assert_eq!(ending, Some(Ending::Exit { passed: false }));
}

#[test]
fn the_shutdown_goes_on_as_soon_as_the_last_of_many_datagrams_has_left() {
    for count in [50, 75, 100, 125] {
        let (mut cluster, [a, b]) = pair("");
        cluster.command(a, "ping 192.0.2.2 -c 1");
        let started = cluster.bench.now();
        a.spawn(async move |node| {
            let (client, peer) = (node.client().unwrap(), (address(1), 9).into());
            for socket in [0, 0].map(|port| client.udp_bind(port).unwrap()) {
                for _ in 0..count {
                    socket.send_to(b"bye", peer).await.unwrap();
                }
            }
            node.end(Ending::Exit { passed: true });
        });
        let is_closing = || {
            a.pools_in_use()
                .iter()
                .all(|pool| pool.name != "IPoIB groups")
        };
        cluster.wait(Duration::from_secs(3), is_closing);
        let took = cluster.bench.now() - started;
        assert!(took < Duration::from_millis(20), "{count}: {took:?}");
        cluster.wait(Duration::from_secs(3), || a.ending().is_some());
        assert_eq!(b.counter("net.udp_discarded"), 2 * count);
    }
}

#[test]
fn a_last_datagram_waits_for_its_neighbour() {
    let (mut cluster, [a, b]) = pair("");
    a.spawn(async |node| {
        let client = node.client().unwrap();
        let peer = SocketAddr::from((address(1), 9));
        client
            .udp_bind(0)
            .unwrap()
            .send_to(b"bye", peer)
            .await
            .unwrap();
        node.end(Ending::Exit { passed: true });
    });
    cluster.wait(Duration::from_secs(3), || a.ending().is_some());
    assert_eq!(b.counter("net.udp_discarded"), 1);
}
