//! Whatever a host sends or answers, the fabric neither panics nor hangs.

use fastrand::Rng;
use ironband_fabric::{Fabric, Link, MILLISECOND, Mad, Packet, SECOND, SpecialQps};

use crate::rig::{Rig, datagram, mad, put, u16_at};

/// Mostly values that mean something, so that requests get past the first checks.
fn byte(random: &mut Rng) -> u8 {
    match random.u8(..8) {
        0..=2 => 0,
        3..=5 => random.u8(..5),
        6 => 0xff,
        _ => random.u8(..),
    }
}

fn random_mad(random: &mut Rng) -> Mad {
    let class = random.choice([1, 0x81, 0x81, 3, 3, 4]).unwrap();
    let method = random.choice([1, 2, 2, 2, 5, 7, 0x12, 0x15, 0x81]).unwrap();
    let attributes = [
        1, 0x10, 0x11, 0x12, 0x14, 0x15, 0x16, 0x17, 0x18, 0x19, 0x1b, 0x1d, 0x20, 0x35, 0x38,
        0xff90,
    ];
    let mut mad = mad(class, method, random.choice(attributes).unwrap(), 0);
    for index in (4..8)
        .chain(20..24)
        .chain(48..256)
        .chain(24..if random.bool() { 48 } else { 24 })
    {
        mad[index] = byte(random);
    }
    if class == 0x81 && random.bool() {
        put(&mut mad, 4, [0, 0, 1, random.u8(1..4)]);
        put(&mut mad, 32, [0xff; 4]);
    }
    mad
}

#[test]
fn random_requests_are_survived() {
    for seed in 0..100 {
        let random = &mut Rng::with_seed(seed);
        let (mut rig, [a, _]) = Rig::up();
        for _ in 0..500 {
            let request = random_mad(random);
            let dlid = random.choice([0xffff, 1, 1, 2, 3, 0xc000, 0]).unwrap();
            rig.send(a, dlid, u32::from(request[1] & 0x7f != 1), &request);
            rig.fabric
                .adapter(a)
                .process_mad(rig.now, byte(random), &request, random.bool());
            rig.run(10 * MILLISECOND);
        }
        assert!(rig.fabric.statistics().sent > 100, "seed {seed}");
    }
}

#[test]
fn host_that_lies_to_the_manager_does_not_stop_it() {
    for seed in 0..200 {
        let random = &mut Rng::with_seed(seed);
        let (mut rig, [liar, a, b]) = Rig::up();
        rig.fabric.adapter(liar).set_special_qps(SpecialQps::Both);
        rig.start();
        for _ in 0..300 {
            for request in rig.mads(liar) {
                let Some(mut answer) = rig.fabric.adapter(liar).process_mad(0, 1, &request, false)
                else {
                    continue;
                };
                answer[4] |= 0x80;
                answer[192 + usize::from(answer[6])] = 1;
                for _ in 0..random.u8(..6) {
                    answer[random.usize(64..104)] = byte(random);
                }
                rig.fabric
                    .adapter(liar)
                    .send(rig.now, 1, datagram(0xffff, 0xffff, 0, &answer));
            }
            rig.run(50 * MILLISECOND);
        }
        rig.claim(liar);
        rig.run(30 * SECOND);
        assert!(rig.reaches(a, b), "seed {seed}");
    }
}

#[test]
fn tables_that_loop_do_not_keep_a_packet() {
    let mut fabric = Fabric::with_switch(1, 8);
    let switch = fabric.switches().next().unwrap();
    for port in [5, 7] {
        fabric
            .cable(0, (switch, port), (switch, port + 1), Link::default())
            .unwrap();
    }
    let mut rig = Rig::new(fabric);
    let a = rig.host();
    rig.start();
    let mut flood = mad(1, 2, 0x1b, 0);
    put(&mut flood, 64, [0x01, 0xe2]);
    rig.send(a, rig.port(a).sm_lid(), 0, &flood);
    rig.send(a, 0xc000, 0xff_ffff, b"round and round");
    assert!((1..200).contains(&rig.received(a).len()));
}

#[test]
fn random_bytes_seal_or_are_refused() {
    let random = &mut Rng::with_seed(1);
    let mut sealed = 0;
    for _ in 0..20_000 {
        let words = random.u16(2..30);
        let mut bytes: Vec<u8> = (0..words * 4).map(|_| byte(random)).collect();
        put(&mut bytes, 4, words.to_be_bytes());
        if let Ok(packet) = Packet::seal(bytes) {
            assert_eq!(Packet::from_wire(packet.bytes()).as_ref(), Ok(&packet));
            assert_eq!(u16_at(packet.bytes(), 4), words);
            sealed += 1;
        }
    }
    assert!(sealed > 500);
}
