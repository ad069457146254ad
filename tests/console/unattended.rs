//! The `run`, `wait` and `then` settings.

use ironband_kernel::Ending;

use crate::*;

/// Boots a node beside a peer at 192.0.2.1, and waits a minute past its verdict.
fn run(settings: &str) -> (Cluster, Member, String) {
    let (mut cluster, [_]) = Cluster::start(1, "", &Limits::DEFAULT);
    let node = add_node(&mut cluster, &format!("ip=192.0.2.2/24 {settings}"));
    wait_for_text(&mut cluster, node, "verdict: ");
    cluster.run_for(Duration::from_secs(60));
    let console = node.console();
    let verdicts: Vec<_> = console
        .lines()
        .filter_map(|line| line.strip_prefix("verdict: "))
        .collect();
    assert_eq!(verdicts.len(), 1, "{console}");
    let verdict = verdicts[0].to_owned();
    (cluster, node, verdict)
}

#[test]
fn each_ending_follows_the_verdict_with_the_card_stopped() {
    for (then, ending) in [
        ("stay", None),
        ("poweroff", Some(Ending::PowerOff)),
        ("reboot", Some(Ending::Reboot)),
        ("exit", Some(Ending::Exit { passed: true })),
    ] {
        let (cluster, node, verdict) = run(&format!(
            "then={then} run='ping 192.0.2.1 -c 1; echo 192.0.2.1 -c 1'"
        ));
        assert_eq!(verdict, r#"{"result":"pass","commands":2,"failed":0}"#);
        assert_eq!(node.ending(), ending);
        assert_eq!(
            cluster.bench.world().card(node.card()).is_quiet(),
            ending.is_some()
        );
    }
}

#[test]
fn a_failure_is_named_and_the_rest_still_run() {
    let (_, node, verdict) = run("then=exit run='ping 192.0.2.9 -c 1; ping 192.0.2.1 -c 1'");
    assert_eq!(
        verdict,
        r#"{"result":"fail","commands":2,"failed":1,"command":"ping 192.0.2.9 -c 1","reason":"1 of 1 lost, 0 corrupt"}"#
    );
    assert_eq!(node.ending(), Some(Ending::Exit { passed: false }));
}

#[test]
fn shutdown_among_the_commands_still_gives_a_verdict() {
    let (_, node, verdict) = run("run='status; shutdown; ping 192.0.2.9'");
    assert_eq!(verdict, r#"{"result":"pass","commands":2,"failed":0}"#);
    assert_eq!(node.ending(), Some(Ending::PowerOff));
}

#[test]
fn a_bad_setting_fails_the_run_and_leaves_the_console_up() {
    let (mut cluster, node, verdict) = run("mdoe=connected then=poweroff run=reboot");
    let message = "command line: unknown key `mdoe`; did you mean `mode`?";
    assert_has(
        &verdict,
        &format!(r#""missing":"settings","reason":"{message}""#),
    );
    assert_eq!(node.ending(), None);
    assert_has(
        &cluster.command(node, "status"),
        &format!("settings: {message}"),
    );
}

#[test]
fn the_console_works_while_the_run_waits_and_control_c_keeps_the_node_on() {
    let mut cluster = Cluster::new(1);
    with_fabric(&cluster, Fabric::stop_sm);
    let node = add_node(
        &mut cluster,
        "ip=192.0.2.1/24 then=poweroff run='sleep 1000; status'",
    );
    assert_has(
        &refusal(&mut cluster, node, "status --wait 30"),
        "error: no subnet manager",
    );
    with_fabric(&cluster, Fabric::start_sm).unwrap();
    wait_for_text(&mut cluster, node, "running: sleep 1000");
    node.type_text("\x03");
    wait_for_text(
        &mut cluster,
        node,
        r#""command":"sleep 1000","reason":"interrupted"}"#,
    );
    cluster.command(node, "sleep 60");
}

#[test]
fn a_mistake_that_hides_the_run_setting_still_gives_a_verdict() {
    let too_long = format!("run='{}'", "status; ".repeat(200));
    for settings in ["run='status", "rnu=status", &too_long] {
        let (_, _, verdict) = run(settings);
        assert_has(
            &verdict,
            r#""result":"fail","commands":0,"failed":0,"missing":"settings""#,
        );
    }
}
