//! Input at the prompt, and while a command runs.

use ironband_hca::Random;

use crate::*;

#[test]
fn control_c_stops_a_ping_with_its_summary_and_frees_its_socket() {
    let (mut cluster, [node, _]) = pair("");
    node.type_text("ping 192.0.2.2 -c 1000\r");
    wait_for_text(&mut cluster, node, "icmp_seq=3");
    node.type_text("reboot\r\x03");
    wait_for_text(&mut cluster, node, "error: interrupted");
    assert_has(&node.console(), "3 packets transmitted, 3 received");
    assert_has(
        &cluster.command(node, "ping 192.0.2.2 -c 1"),
        "1 received, 0%",
    );
    assert_eq!(node.ending(), None, "what was typed before Ctrl-C was run");
}

#[test]
fn a_pasted_script_larger_than_the_type_ahead_runs_in_full() {
    let (mut cluster, [node, peer]) = pair("");
    node.type_text(&"ping 192.0.2.2 -q -c 1\r\n".repeat(100));
    cluster.run_for(Duration::from_secs(10));
    assert_eq!(node.console().matches("\nok\n").count(), 100);
    assert_eq!(peer.counter("net.icmp_echo_requests"), 100);
}

#[test]
fn a_line_stops_at_its_first_failure() {
    let (mut cluster, [node, peer]) = pair("");
    let output = refusal(&mut cluster, node, "pnig; ping 192.0.2.2");
    assert_has(
        &output,
        "error: unknown command `pnig`; did you mean `ping`?",
    );
    assert_eq!(peer.counter("net.icmp_echo_requests"), 0);
    assert_has(
        &refusal(&mut cluster, node, &"x".repeat(300)),
        "a line is limited to 256 bytes",
    );
}

#[test]
fn a_status_line_does_not_spoil_what_is_being_typed() {
    let mut cluster = Cluster::new(1);
    let node = add_node(&mut cluster, "ip=192.0.2.1/24");
    node.type_text("sett");
    wait_for_text(
        &mut cluster,
        node,
        "\r\x1b[Kstatus: up, with address 192.0.2.1/24\nironband> sett",
    );
    assert_has(&cluster.command(node, "ings"), "ip=192.0.2.1/24\n");
}

#[test]
fn line_noise_leaves_the_console_working() {
    const PIECES: [&str; 16] = [
        "\x1b[",
        "\x1b",
        "A",
        "D",
        "3~",
        "\t",
        "\r",
        " ",
        "\x7f",
        "\x17",
        "\x01",
        "é",
        "ping ",
        "192.0.2.2",
        "-s",
        "pools",
    ];
    let (mut cluster, [node, _]) = pair("");
    let mut random = Random::new(1, 0);
    for _ in 0..200 {
        for _ in 0..100 {
            let byte = char::from(random.below(128) as u8).to_string();
            node.type_text(
                PIECES
                    .get(random.below(20) as usize)
                    .unwrap_or(&byte.as_str()),
            );
        }
        node.type_text("\x03");
        cluster.run_for(Duration::from_millis(100));
    }
    cluster.command(node, "ping 192.0.2.2 -c 1");
}

#[test]
fn endless_input_and_long_listings_leave_the_dpc_its_turns() {
    let (mut cluster, [node, _]) = pair("");
    for input in [
        "\r".repeat(500),
        "\x03".repeat(500),
        "x\x08".repeat(500),
        "counters -a; pools\r".into(),
    ] {
        let start = node.console().len();
        let (mut shown, mut most) = (start, 0);
        node.type_text(&input);
        cluster.runner.run_until(Duration::from_secs(1), || {
            let len = node.console().len();
            (most, shown) = (most.max(len - shown), len);
            false
        });
        assert!(
            most < 400 && shown - start > 1000,
            "{most} bytes in a round for {input:?}"
        );
    }
}
