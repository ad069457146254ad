//! With something missing, a node says which in one line, and keeps its console.

use ironband_model::Fault;
use ironband_tests::platform::HostOptions;

use crate::*;

const SETTINGS: &str = "ip=192.0.2.1/24 wait=90 run=status";

fn status_lines(member: Member) -> Vec<String> {
    let console = member.console();
    let lines = console
        .split(['\r', '\n'])
        .filter_map(|line| line.strip_prefix("status: "));
    lines.map(str::to_owned).collect()
}

/// The log, the verdict, `status` and `ping` all give the same cause.
#[track_caller]
fn assert_missing(cluster: &mut Cluster, member: Member, missing: &str, cause: &str) {
    wait_for_text(cluster, member, "verdict: ");
    let verdict = format!(
        r#""result":"fail","commands":0,"failed":0,"missing":"{missing}","reason":"{cause}"#
    );
    assert_has(&member.console(), &verdict);
    let lines = status_lines(member);
    assert!(
        lines.len() == 1 && lines[0].starts_with(cause),
        "{lines:#?}"
    );
    for command in ["status", "ping 192.0.2.2", "echo 192.0.2.2"] {
        assert_has(
            &refusal(cluster, member, command),
            &format!("error: {cause}"),
        );
    }
    cluster.command(member, "pools; counters -a; settings");
    member.type_text("shutdown\r");
    cluster.wait(Duration::from_secs(120), || member.ending().is_some());
}

#[test]
fn no_card() {
    let mut cluster = Cluster::new(1);
    let node = cluster.boot_without_card("no card: none on the bus", SETTINGS);
    assert_missing(&mut cluster, node, "card", "no card: none on the bus");
    assert!(
        cluster.bench.now().as_micros() < 1_000_000,
        "waiting cannot bring a card"
    );
}

#[test]
fn a_card_that_never_answers() {
    let mut cluster = Cluster::new(1);
    let mut config = cluster.bench.card_config();
    config.never_answers = true;
    let node = cluster.add(config, SETTINGS, &Limits::DEFAULT);
    assert_missing(&mut cluster, node, "card", "the card does not answer");
}

#[test]
fn no_link() {
    let mut cluster = Cluster::new(1);
    let card = cluster
        .bench
        .add_unplugged_card(cluster.bench.card_config());
    let node = cluster.boot(card, HostOptions::default(), SETTINGS, &Limits::DEFAULT);
    assert_missing(
        &mut cluster,
        node,
        "link",
        "no link on any port; check the cable",
    );
}

#[test]
fn no_subnet_manager() {
    let mut cluster = Cluster::new(1);
    with_fabric(&cluster, Fabric::stop_sm);
    let node = add_node(&mut cluster, SETTINGS);
    assert_missing(
        &mut cluster,
        node,
        "subnet manager",
        "no subnet manager has configured port 1",
    );
}

#[test]
fn no_pkey() {
    let mut cluster = Cluster::new(1);
    let node = add_node(&mut cluster, &format!("{SETTINGS} pkey=0x8001"));
    assert_missing(&mut cluster, node, "P_Key", "no P_Key 0x8001");
}

#[test]
fn no_group() {
    let mut cluster = Cluster::new(1);
    with_fabric(&cluster, |fabric, now| {
        fabric.configure_sm(now, |config| config.groups.clear())
    });
    let node = add_node(&mut cluster, SETTINGS);
    assert_missing(&mut cluster, node, "group", "no such group");
}

#[test]
fn no_lease() {
    let mut cluster = Cluster::new(1);
    let node = add_node(&mut cluster, "wait=90 run=status");
    assert_has(
        &refusal(&mut cluster, node, "status --wait 20"),
        "client id: ",
    );
    assert_missing(&mut cluster, node, "lease", "no lease from a DHCP server");
}

#[test]
fn a_healthy_boot_shows_the_card_and_one_status_line() {
    let (mut cluster, [node, _]) = pair("");
    cluster.run_for(Duration::from_secs(30));
    assert_eq!(status_lines(node), ["up, with address 192.0.2.1/24"]);
    for wanted in [
        "Ironband 0.",
        "card: ConnectX-3, firmware 2.",
        ", board MT_",
        "MSI-X",
        "GUIDs: node ",
        ", port 2 ",
    ] {
        assert_has(&node.console(), wanted);
    }
    let status = cluster.command(node, "status");
    for wanted in [
        "port 1: Active, 4x",
        "port 2: Down",
        "datagram mode, MTU 2044",
        "ip6: fe80::",
    ] {
        assert_has(&status, wanted);
    }
    assert_has(
        &cluster.command(node, "ping 192.0.2.2 -c 1; neighbours"),
        "neighbours: 1",
    );
}

#[test]
fn a_fatal_error_and_the_recovery_are_both_reported() {
    let (mut cluster, [node, _]) = pair("");
    cluster.bench.world().inject(node.card(), Fault::Fatal);
    wait_for_text(&mut cluster, node, "status: the card reported fatal error");
    cluster.command(node, "status --wait 60; ping 192.0.2.2 -c 1");
}

#[test]
fn the_link_can_be_taken_down_and_brought_back() {
    let (mut cluster, [a, b]) = pair("");
    assert_has(
        &refusal(&mut cluster, a, "link down; status"),
        "run `link up`",
    );
    refusal(&mut cluster, b, "ping 192.0.2.1 -c 1");
    cluster.command(a, "link up; status --wait 60; ping 192.0.2.2 -c 1");
}

#[test]
fn f4_a_node_without_interrupts_says_that_it_polls() {
    let mut cluster = Cluster::new(1);
    let card = cluster.bench.add_card(cluster.bench.card_config());
    let options = ironband_tests::platform::HostOptions {
        interrupts: ironband_tests::platform::Interrupts::None,
        ..Default::default()
    };
    let node = cluster.boot(card, options, "ip=192.0.2.1/24", &Limits::DEFAULT);
    cluster.wait_up(node);
    assert_has(&node.console(), ", polling");
}

#[test]
fn a_console_that_has_been_idle_reports_a_lost_link_and_then_takes_a_command() {
    let (mut cluster, [node, _]) = pair("");
    cluster.run_for(Duration::from_secs(30));
    let adapter = cluster.bench.world().adapter(node.card());
    with_fabric(&cluster, |fabric, now| {
        fabric.set_link_up(now, adapter, 1, false)
    });
    cluster.wait(Duration::from_secs(10), || status_lines(node).len() > 1);
    assert_has(&status_lines(node)[1], "link");
    assert_has(&cluster.command(node, "settings"), "ip=192.0.2.1/24");
}
