//! Sockets on whole nodes: what needs the link, the settings or the node's shutdown.

mod cost;
mod nal;
mod replies;
mod shutdown;

use ironband_kernel::{Limits, net};
use ironband_tests::cluster::{Cluster, Member};
use ironband_tests::platform::HostOptions;

fn pair(settings: &str) -> (Cluster, [Member; 2]) {
    Cluster::start(1, settings, &Limits::DEFAULT)
}

#[track_caller]
fn assert_has(output: &str, wanted: &str) {
    assert!(output.contains(wanted), "no {wanted:?} in:\n{output}");
}

#[test]
fn the_services_setting_closes_ports_and_frees_them() {
    let (mut cluster, [a, b]) = pair("services=discard");
    let refusal = cluster.try_command(a, "echo 192.0.2.2").unwrap_err();
    assert_has(&refusal, "error: connection refused");
    cluster.command(a, "stream 192.0.2.2 -s 1000");
    let outcomes = cluster.on(b, async |node| {
        let client = node.client().unwrap();
        [7, 9].map(|port| client.udp_bind(port).err())
    });
    assert_eq!(outcomes, [None, Some(net::Error::PortInUse(9))]);
}

#[test]
fn every_command_names_a_missing_route() {
    let (mut cluster, [a, _]) = pair("");
    for command in ["ping", "echo --udp", "echo --tcp", "stream"] {
        let refusal = cluster.try_command(a, &format!("{command} 198.51.100.1"));
        assert_has(&refusal.unwrap_err(), "error: no route to that address");
    }
}

#[test]
fn connected_mode_starts_in_the_memory_of_a_small_machine() {
    let mut cluster = Cluster::new(1);
    let [a, b] = [1, 2].map(|n| {
        let card = cluster.bench.add_card(cluster.bench.card_config());
        let options = HostOptions {
            arena_bytes: 40 << 20,
            ..HostOptions::default()
        };
        let settings = format!("ip=192.0.2.{n}/24 mode=connected");
        cluster.boot(card, options, &settings, &Limits::DEFAULT)
    });
    [a, b].into_iter().for_each(|node| cluster.wait_up(node));
    cluster.command(a, "stream 192.0.2.2 -s 2000000");
}
