//! TCP streams in datagrams: cutting and joining their segments, and a fabric that loses them.

use ironband_fabric::Faults;
use ironband_kernel::{Duration, Limits};
use ironband_tests::cluster::{Cluster, Member, address};

use crate::support::*;

const PORT: u16 = 5000;

/// Sends `bytes` from the first node to the second, which compares them. Returns how long it took.
fn transfer(cluster: &mut Cluster, [a, b]: [Member; 2], faults: Faults, bytes: usize) -> Duration {
    let data = move || (0..bytes).map(|at| (at % 251) as u8).collect::<Vec<_>>();
    let reader = b.spawn(async move |node| {
        let client = node.client().unwrap();
        let stream = client.tcp_listen(PORT).unwrap().accept().await.unwrap();
        let (mut all, mut chunk) = (Vec::<u8>::new(), vec![0; 1 << 16]);
        while let len @ 1.. = stream.read(&mut chunk).await.unwrap() {
            all.extend(&chunk[..len]);
        }
        assert!(all == data());
        node.now()
    });
    cluster.run_for(MOMENT);
    let bench = cluster.bench.clone();
    let started = cluster.on(a, async move |node| {
        let client = node.client().unwrap();
        let stream = client.tcp_connect((address(1), PORT).into()).await.unwrap();
        bench.world().fabric_mut().set_faults(faults);
        let started = node.now();
        stream.write_all(&data()).await.unwrap();
        stream.finish().await.unwrap();
        started
    });
    cluster.finish(reader) - started
}

#[test]
fn long_segments_leave_in_pieces_that_fit_and_arrive_joined() {
    let (mut cluster, [a, b]) = start("");
    let packets = capture(&mut cluster, |cluster| {
        transfer(cluster, [a, b], Faults::default(), 1_000_000);
    });
    let lens = || packets.iter().map(|packet| packet.payload().len());
    assert_eq!(lens().max(), Some(2048));
    assert!(lens().filter(|&len| len == 2048).count() > 450);
    assert!(packets.iter().all(|packet| {
        let frame = packet.payload();
        !frame.starts_with(&IPV4[..2]) || frame.starts_with(&IPV4)
    }));
    assert!(count(a, "tx_segments_cut") > 400 && count(b, "rx_segments_joined") > 300);
    assert_eq!(count(a, "tx_fragments"), 0);
}

#[test]
fn the_fewest_send_buffers_carry_a_stream_without_loss() {
    let mut limits = Limits::DEFAULT;
    (limits.ipoib.send_depth, limits.ipoib.large_buffers) = (8, 4);
    let (mut cluster, nodes) = start_with("", &limits);
    let time = transfer(&mut cluster, nodes, Faults::default(), 1_000_000);
    assert!(time < MOMENT.times(5), "{time:?}");
    assert_eq!(count(nodes[0], "tx_drop_queue_full"), 0);
}

#[test]
fn three_megabytes_cross_a_lossy_fabric_with_no_timeout() {
    for (ip_loss, mean_millis_max) in [(0.01, 80), (0.05, 300)] {
        let millis = [0, 1, 2, 3, 4, 5].map(|seed| {
            let (mut cluster, nodes) = Cluster::start(seed, "", &Limits::DEFAULT);
            let faults = Faults {
                ip_loss,
                ..Faults::default()
            };
            transfer(&mut cluster, nodes, faults, 3_000_000).as_millis()
        });
        let mean = millis.iter().sum::<u64>() / millis.len() as u64;
        assert!(
            mean <= mean_millis_max && millis.iter().all(|&each| each < 1000),
            "{ip_loss}: {millis:?}"
        );
    }
}

#[test]
fn late_and_repeated_segments_are_joined_only_where_they_belong() {
    let (mut cluster, nodes) = start("");
    let faults = Faults {
        delay: 0.05,
        repeat: 0.05,
        delay_max: 200_000,
        ..Faults::default()
    };
    let time = transfer(&mut cluster, nodes, faults, 1_000_000);
    assert!(time < seconds(1), "{time:?}");
}
