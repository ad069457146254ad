//! Starting and stopping a card of any family.

use ironband_hca::ib::Pkey;
use ironband_hca::verbs::*;
use ironband_hca::{Duration, Limits};
use ironband_model::Timing;
use ironband_tests::bare::Bare;
use ironband_tests::platform::{HostOptions, Interrupts};

use crate::rig::*;

#[test]
fn a_card_works_at_both_speeds_with_firmware_that_uses_all_its_memory() {
    for timing in [Timing::Fast, Timing::Silicon] {
        let info = works(HostOptions::default(), |card| {
            (card.timing, card.scribble) = (timing, true)
        });
        assert!(info.interrupts);
    }
}

#[test]
fn the_wait_of_the_first_reset_passes_while_the_node_is_built() {
    let mut rig = Rig::new();
    let host = rig.bench.boot(rig.card(|_| {}), HostOptions::default());
    let node = Bare::new(host.leak(), &Limits::default());
    rig.runner.run_for(Duration::from_secs(1));
    rig.runner.spawn(node.host, node.run());
    // No reset is as short as this.
    rig.wait("start", Duration::from_millis(99), || {
        node.verbs.state() == DeviceState::Up
    });
    rig.shut_down(node);
}

#[test]
fn changes_by_the_subnet_manager_are_reported_with_or_without_management_events() {
    const MANAGEMENT_EVENTS: u64 = 1 << 59;
    for missing_flags in [0, MANAGEMENT_EVENTS] {
        let mut rig = Rig::new();
        let node = rig.start(|card| card.missing_flags = missing_flags);
        rig.wait_active(node, PORT);
        let guid = node.verbs.port(PORT).unwrap().gid.guid().0;
        let changed = |rig: &mut Rig, wanted: fn(PortChanges) -> bool| {
            rig.event(node, |event| {
                matches!(event, Event::PortChanged { port: PORT, changes } if wanted(changes))
                    .then_some(())
            });
        };

        rig.runner.run_for(SOON);
        node.events.take();
        let now = rig.bench.world().now();
        rig.bench.world().fabric_mut().configure_sm(now, |sm| {
            sm.lids.insert(guid, 77);
            sm.pkeys.insert(guid, vec![0xffff, 0x8001]);
        });
        rig.runner.run_for(SOON);
        let all = node.events.take();
        let seen = |wanted: fn(&PortChanges) -> bool| {
            all.iter()
                .any(|event| matches!(event, Event::PortChanged { changes, .. } if wanted(changes)))
        };
        assert!(
            seen(|changes| changes.address) && seen(|changes| changes.pkeys),
            "{all:?}"
        );
        assert_eq!(node.verbs.port(PORT).unwrap().lid.0, 77);
        assert_eq!(node.verbs.pkey(PORT, 1), Some(Pkey(0x8001)));

        let now = rig.bench.world().now();
        rig.bench.world().fabric_mut().start_sm(now).unwrap();
        changed(&mut rig, |changes| changes.reregister);
    }
}

#[test]
fn a_disabled_port_goes_down_and_comes_back() {
    let (mut rig, node, peer) = Rig::pair();
    node.verbs.set_port_enabled(PORT, false);
    rig.wait("link down", SOON, || {
        node.verbs.port(PORT).unwrap().state == PortState::Down
    });
    node.verbs.set_port_enabled(PORT, true);
    rig.wait_active(node, PORT);
    rig.exchange(node, peer);
}

#[test]
fn f4_a_machine_whose_interrupts_are_absent_or_lost_polls() {
    for interrupts in [Interrupts::None, Interrupts::Lost] {
        assert!(
            !works(
                HostOptions {
                    interrupts,
                    ..HostOptions::default()
                },
                |_| {}
            )
            .interrupts
        );
    }
}

#[test]
fn shutdown_at_any_moment_of_bring_up_leaves_nothing() {
    let moments = [0, 500_000]
        .into_iter()
        .chain((0..40).map(|step| 1_000_000 + step * step * 5));
    for micros in moments {
        let mut rig = Rig::new();
        let node = rig.start(|_| {});
        rig.runner.run_for(Duration::from_micros(micros));
        rig.shut_down(node);
    }
}

#[test]
fn an_idle_driver_wakes_only_a_few_times_a_second() {
    let (mut rig, node, _) = Rig::pair();
    rig.runner.run_for(Duration::from_secs(1));
    let before = rig.runner.rounds(node.host);
    rig.runner.run_for(Duration::from_secs(5));
    assert!(
        rig.runner.rounds(node.host) - before <= 30,
        "{}",
        rig.runner.rounds(node.host) - before
    );
}

ironband_tests::on_cards! {
    all:
    a_card_works_at_both_speeds_with_firmware_that_uses_all_its_memory,
    changes_by_the_subnet_manager_are_reported_with_or_without_management_events,
    a_disabled_port_goes_down_and_comes_back,
    f4_a_machine_whose_interrupts_are_absent_or_lost_polls,
    shutdown_at_any_moment_of_bring_up_leaves_nothing,
    an_idle_driver_wakes_only_a_few_times_a_second,
}
