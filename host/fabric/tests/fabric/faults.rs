//! Faults strike what they should, and a seed repeats them.

use ironband_fabric::{CmMessage, Faults, MILLISECOND, SECOND, Verdict};

use crate::rig::{Rig, mad, status};

fn arrivals(faults: Faults) -> Vec<u16> {
    let (mut rig, [a, b]) = Rig::up();
    rig.fabric.set_faults(faults);
    for number in 0..1000u16 {
        rig.send(a, rig.port(b).lid(), 0x48, &number.to_be_bytes());
    }
    rig.run(SECOND);
    rig.received(b)
        .iter()
        .map(|packet| crate::rig::u16_at(packet.payload(), 0))
        .collect()
}

#[test]
fn loss_delay_and_repeat_have_their_chances() {
    let lossy = arrivals(Faults {
        loss: 0.25,
        ..Faults::default()
    });
    assert!((700..800).contains(&lossy.len()) && lossy.is_sorted());
    let late = Faults {
        delay: 0.5,
        delay_max: MILLISECOND,
        ..Faults::default()
    };
    assert!(arrivals(late).len() == 1000 && !arrivals(late).is_sorted());
    assert_eq!(arrivals(late), arrivals(late));
    assert_eq!(
        arrivals(Faults {
            repeat: 1.0,
            ..Faults::default()
        })
        .len(),
        2000
    );
}

#[test]
fn ip_loss_spares_arp_and_management() {
    let (mut rig, [a, b]) = Rig::up();
    rig.fabric.set_faults(Faults {
        ip_loss: 1.0,
        ..Faults::default()
    });
    for frame in [
        [0x08, 0x00, 0, 0, 0x45],
        [0x86, 0xdd, 0, 0, 0x60],
        [0x08, 0x06, 0, 0, 0],
    ] {
        rig.send(a, rig.port(b).lid(), 0x48, &frame);
    }
    let received = rig.received(b);
    assert_eq!((received.len(), received[0].payload()[1]), (1, 0x06));
    assert_eq!(
        (status(&rig.join_broadcast(a)), rig.fabric.statistics().lost),
        (0, 2)
    );
}

#[test]
fn drop_next_takes_one_message_of_one_sender() {
    let (mut rig, [a, b]) = Rig::up();
    rig.fabric.drop_next(a, "RTU".parse().unwrap());
    let (rep, rtu) = (mad(7, 3, 0x13, 0), mad(7, 3, 0x14, 0));
    for (from, message) in [(b, rtu), (a, rep), (a, rtu), (a, rtu)] {
        rig.send(from, rig.port(b).lid(), 1, &message);
    }
    assert_eq!(rig.mads(b), [rtu, rep, rtu]);
    assert!(
        "ack"
            .parse::<CmMessage>()
            .unwrap_err()
            .to_string()
            .contains("dreq, drep")
    );
}

#[test]
fn latency_and_a_filter_delay_add_up() {
    let (mut rig, [a, b]) = Rig::up();
    rig.fabric.set_latency(5);
    rig.fabric.set_filter(|_, _| Verdict::Delay(10));
    assert!(!rig.reaches(a, b));
    assert_eq!(rig.fabric.deadline(), Some(15));
    rig.run(15);
    assert_eq!(rig.received(b).len(), 1);
}
