//! The subnet manager: bring-up, changes, restarts and bad conditions.

use ironband_fabric::{
    AdapterConfig, Fabric, Faults, Link, MILLISECOND, NodeId, PortChange, PortInfoChange,
    PortState, SECOND, SpecialQps, WiringError,
};

use crate::rig::{Rig, status};

fn port_info_changes(rig: &mut Rig, host: NodeId) -> Vec<PortInfoChange> {
    let only = |change| {
        if let PortChange::PortInfo(change) = change {
            Some(change)
        } else {
            None
        }
    };
    rig.changes(host).into_iter().filter_map(only).collect()
}

#[test]
fn no_manager_leaves_ports_in_init_and_passes_no_data() {
    let mut rig = Rig::new(Fabric::with_switch(1, 4));
    let (a, b) = (rig.host(), rig.host());
    rig.run(20 * SECOND);
    assert_eq!(
        (rig.port(a).state(), rig.port(a).lid()),
        (PortState::Init, 0)
    );
    assert_eq!(rig.changes(a), []);
    assert!(!rig.reaches(a, b));
    assert_eq!(rig.fabric.deadline(), None);
}

#[test]
fn sweep_activates_ports_and_later_sweeps_change_nothing() {
    let (mut rig, [a, b]) = Rig::up();
    let first = PortInfoChange {
        lid: true,
        sm_lid: true,
        reregister: true,
        ..PortInfoChange::default()
    };
    assert_eq!(
        rig.changes(a),
        [PortChange::PortInfo(first), PortChange::Active]
    );
    assert!(rig.fabric.sm_is_settled());
    assert!(rig.reaches(a, b) && rig.reaches(b, a) && rig.reaches(a, a));
    rig.run(60 * SECOND);
    assert_eq!(rig.changes(a), []);
}

#[test]
fn late_link_is_found_by_its_trap_when_it_has_trained() {
    let (mut rig, [a]) = Rig::up();
    let late = rig.fabric.add_adapter(AdapterConfig::new(0x9900));
    rig.fabric.plug(0, late, 1, Link::default()).unwrap();
    rig.fabric.adapter(late).enable_port(0, 1, 2 * SECOND);
    rig.run(2 * SECOND - 1);
    assert_eq!(rig.port(late).state(), PortState::Down);
    rig.run(1);
    assert!(rig.reaches(a, late));
}

#[test]
fn flap_keeps_the_lid_and_loses_memberships() {
    let (mut rig, [a, b]) = Rig::up();
    let lid = rig.port(a).lid();
    rig.join_broadcast(a);
    rig.changes(a);
    rig.fabric.set_link_up(rig.now, a, 1, false);
    rig.fabric.set_link_up(rig.now, a, 1, true);
    rig.run(0);
    let reregister = PortChange::PortInfo(PortInfoChange {
        reregister: true,
        ..PortInfoChange::default()
    });
    assert_eq!(
        rig.changes(a),
        [PortChange::Down, reregister, PortChange::Active]
    );
    assert!(rig.fabric.multicast_groups()[0].members.is_empty());
    rig.claim(a);
    rig.run(0);
    assert_eq!(rig.port(a).lid(), lid, "a reset card gets its LID back");
    assert!(rig.reaches(b, a));
}

#[test]
fn stopped_manager_is_silent_and_its_successor_asks_to_reregister() {
    let (mut rig, [a, b]) = Rig::up();
    let (lid, sm_lid) = (rig.port(a).lid(), rig.port(a).sm_lid());
    rig.join_broadcast(a);
    rig.changes(a);
    rig.fabric.stop_sm(rig.now);
    rig.run(30 * SECOND);
    assert!(rig.reaches(a, b));

    rig.fabric.move_sm(rig.now).unwrap();
    rig.run(0);
    let moved = PortInfoChange {
        sm_lid: true,
        reregister: true,
        ..PortInfoChange::default()
    };
    assert_eq!(port_info_changes(&mut rig, a), [moved]);
    assert_eq!(rig.port(a).lid(), lid);
    assert!(rig.fabric.multicast_groups()[0].members.is_empty());
    assert_eq!(status(&rig.join_broadcast(a)), 0);

    rig.fabric.move_sm(rig.now).unwrap();
    rig.run(0);
    assert_eq!(rig.port(a).sm_lid(), sm_lid);
}

#[test]
fn policy_moves_lids_pkeys_and_the_prefix() {
    let (mut rig, [a, b]) = Rig::up();
    let (guid, taken) = (rig.port(a).guid(), rig.port(b).lid());
    rig.changes(b);
    rig.fabric.configure_sm(rig.now, |config| {
        config.lids.insert(guid, taken);
        config
            .pkeys
            .insert(guid, [vec![0x7fff], vec![0; 39], vec![0x8001]].concat());
        config.subnet_prefix = 0xfec0 << 48;
    });
    rig.run(0);
    assert_eq!(rig.port(a).lid(), taken);
    assert!(rig.reaches(a, b) && rig.reaches(b, a));
    assert_eq!(
        (rig.port(a).find_pkey(0x0001), rig.port(a).find_pkey(0x7fff)),
        (Some(40), None)
    );
    assert!(rig.changes(a).contains(&PortChange::PKeyTable { block: 1 }));
    let change = PortInfoChange {
        lid: true,
        prefix: true,
        reregister: true,
        ..PortInfoChange::default()
    };
    assert_eq!(port_info_changes(&mut rig, b), [change]);
    assert_eq!(rig.gid(b)[..2], [0xfe, 0xc0]);
}

#[test]
fn mute_host_delays_but_does_not_stop_the_sweep() {
    let mut rig = Rig::new(Fabric::with_switch(1, 4));
    let [mute, a, b] = [(); 3].map(|()| rig.host());
    rig.fabric.adapter(mute).set_special_qps(SpecialQps::Both);
    rig.start();
    rig.run(1550 * MILLISECOND);
    assert!(rig.reaches(a, b) && !rig.fabric.sm_is_settled());
    assert_eq!(rig.received(mute).len(), 5, "one SMP, tried five times");
    rig.fabric.adapter(mute).set_special_qps(SpecialQps::Gsi);
    rig.run(3 * SECOND);
    assert!(rig.reaches(a, mute) && rig.fabric.sm_is_settled());
}

#[test]
fn subnet_recovers_from_lost_late_and_repeated_smps() {
    for seed in 0..40 {
        let mut rig = Rig::new(Fabric::with_switch(seed, 4));
        let (a, b) = (rig.host(), rig.host());
        let faults = Faults {
            loss: 0.3,
            delay: 0.2,
            repeat: 0.2,
            delay_max: SECOND,
            ..Faults::default()
        };
        rig.fabric.set_faults(faults);
        rig.start();
        rig.run(20 * SECOND);
        rig.fabric.set_faults(Faults::default());
        rig.run(14 * SECOND);
        assert!(
            rig.reaches(a, b) && rig.fabric.sm_is_settled(),
            "seed {seed}"
        );
    }
}

#[test]
fn manager_runs_on_an_idle_adapter_when_there_is_no_switch() {
    let mut rig = Rig::new(Fabric::new(1));
    let host = rig.fabric.add_adapter(AdapterConfig::new(0x100));
    assert_eq!(rig.fabric.start_sm(0), Err(WiringError::NoPlaceForSm));
    let idle = rig.fabric.add_idle_adapter(AdapterConfig::new(0x200));
    rig.fabric
        .cable(0, (host, 1), (idle, 2), Link::default())
        .unwrap();
    rig.claim(host);
    rig.start();
    assert_eq!(rig.fabric.sm_port(), Some((idle, 2)));
    assert_eq!(status(&rig.join_broadcast(host)), 0);
}

#[test]
fn ring_of_switches_routes_round_a_cut_and_multicasts_once() {
    let mut fabric = Fabric::new(1);
    let switches = [(); 4].map(|()| fabric.add_switch(3));
    for index in 0..4 {
        fabric
            .cable(
                0,
                (switches[index], 2),
                (switches[(index + 1) % 4], 3),
                Link::default(),
            )
            .unwrap();
    }
    let mut rig = Rig::new(fabric);
    let hosts = [(); 4].map(|()| rig.host());
    rig.start();
    for host in hosts {
        rig.join_broadcast(host);
    }
    for cut in [false, true] {
        rig.fabric.set_link_up(rig.now, switches[0], 2, !cut);
        rig.run(0);
        for from in hosts {
            rig.send(from, 0xc000, 0xff_ffff, b"all");
            assert_eq!(
                hosts.map(|to| rig.received(to).len()),
                hosts.map(|to| usize::from(to != from))
            );
            assert!(hosts.iter().all(|&to| rig.reaches(from, to)));
        }
    }
}

#[test]
fn wiring_mistakes_are_named() {
    let mut rig = Rig::new(Fabric::with_switch(1, 1));
    let a = rig.host();
    let b = rig.fabric.add_adapter(AdapterConfig::new(0x200));
    let mut cable = |port| rig.fabric.cable(0, (b, port), (a, 1), Link::default());
    assert_eq!(
        cable(3),
        Err(WiringError::NoSuchPort {
            guid: 0x200,
            port: 3
        })
    );
    assert_eq!(
        cable(1),
        Err(WiringError::PortInUse {
            guid: 0x100,
            port: 1
        })
    );
    assert_eq!(
        rig.fabric.plug(0, b, 1, Link::default()),
        Err(WiringError::NoFreePort)
    );
}
