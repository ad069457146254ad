//! `boot`: from power-on to the first ping reply.

use std::fs;

use anyhow::Result;
use ironband_model::Family;

use super::report::Row;
use super::rig::{Guest, Rig, address};
use crate::tools::linux;

/// Each family, and how many milliseconds both Linux and the firmware leave its cards alone after a
/// reset. Linux does not reset an mlx5 card.
const FAMILIES: [(Family, f64); 3] = [
    (Family::Mlx4, 1000.0),
    (Family::Mlx5, 0.0),
    (Family::Mthca, 1000.0),
];
const IPXE_FAMILY: Family = Family::Mlx4;

pub(super) fn boot(rig: &Rig<'_>) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (family, shared_wait) in FAMILIES {
        let [ours, linux, ipxe] = times(rig, family)?;
        let row =
            |case, ours, peer| Row::new("boot", format!("{family}, {case}"), "ms", ours, peer);
        let total = row("total", ours.clone(), linux.clone());
        if shared_wait > 0.0 {
            let net = |times: &[f64]| times.iter().map(|time| time - shared_wait).collect();
            rows.push(row("less the reset's second", net(&ours), net(&linux)));
            rows.push(total.detail());
        } else {
            rows.push(total);
        }
        if !ipxe.is_empty() {
            rows.push(row("total, beside iPXE", ours, ipxe).detail());
        }
    }
    Ok(rows)
}

/// Each node in turn is switched on, and pings one that is up already.
fn times(rig: &Rig<'_>, family: Family) -> Result<[Vec<f64>; 3]> {
    let peer = address(1);
    let mut sides = vec!["ours", "linux"];
    let mut guests = vec![
        Guest::firmware("peer", 1, &[]),
        Guest::firmware("ours", 2, &[&format!("run=ping {peer} -c 1 -W 60")]),
        linux(family, &peer)?,
    ];
    if family == IPXE_FAMILY {
        sides.push("ipxe");
        guests.push(ipxe(rig, &peer)?);
    }
    let mut lab = rig.timed_lab(guests.into_iter().map(|guest| guest.on(family)))?;
    lab.0.await_prompts()?;
    let reply = format!("bytes from {peer}");
    for side in &sides {
        lab.line(side, &reply)?;
    }
    let mut times: [Vec<f64>; 3] = Default::default();
    for _ in 0..rig.runs() {
        for (side, times) in sides.iter().zip(&mut times) {
            let started = lab.0.switch_off_and_on(side)?;
            lab.line(side, &reply)?;
            times.push(started.elapsed().as_secs_f64() * 1000.0);
        }
    }
    lab.finish()?;
    Ok(times)
}

fn linux(family: Family, peer: &str) -> Result<Guest> {
    let script = format!(
        "ip addr add {}/16 dev ib0; ip link set ib0 up
        until read -r up < /sys/class/net/ib0/carrier && [ $up = 1 ]; do usleep 2000; done
        until ping -c 1 -W 1 {peer}; do :; done",
        address(3)
    );
    let initramfs = linux::bare_initramfs(family, &script)?;
    Ok(Guest::new("linux", "linux").with("qemu", ("-initrd", initramfs)))
}

fn ipxe(rig: &Rig<'_>, peer: &str) -> Result<Guest> {
    let file = rig.scratch.join("ping.ipxe");
    let script = format!(
        "#!ipxe\nset net0/ip {}\nset net0/netmask 255.255.0.0\nifopen net0\niflinkwait net0 ||\n\
        :again\nping -c 1 {peer} || goto again\nifclose\nshell\n",
        address(4)
    );
    fs::write(&file, script)?;
    Ok(Guest::new("ipxe", "ipxe").with("qemu", ("-initrd", file)))
}
