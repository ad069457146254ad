//! `boot`: from power-on to the first ping reply.

use std::fs;

use anyhow::Result;

use super::report::Row;
use super::rig::{Guest, Rig, address};
use crate::tools::linux;

/// Linux and the firmware leave a card alone for this long after resetting it. iPXE does not.
const RESET_WAIT_MS: f64 = 1000.0;

/// Each node in turn is switched on, and pings one that is up already.
pub(super) fn boot(rig: &Rig<'_>) -> Result<Vec<Row>> {
    const SIDES: [&str; 3] = ["ours", "linux", "ipxe"];
    let peer = address(1);
    let initramfs = linux::bare_initramfs(&format!(
        "ip addr add {}/16 dev ib0; ip link set ib0 up
        until read -r up < /sys/class/net/ib0/carrier && [ $up = 1 ]; do usleep 2000; done
        until ping -c 1 -W 1 {peer}; do :; done",
        address(3)
    ))?;
    let script = rig.scratch.join("ping.ipxe");
    let ipxe = format!(
        "#!ipxe\nset net0/ip {}\nset net0/netmask 255.255.0.0\nifopen net0\niflinkwait net0 ||\n\
        :again\nping -c 1 {peer} || goto again\nifclose\nshell\n",
        address(4)
    );
    fs::write(&script, ipxe)?;
    let mut lab = rig.timed_lab([
        Guest::firmware("peer", 1, &[]),
        Guest::firmware("ours", 2, &[&format!("run=ping {peer} -c 1 -W 60")]),
        Guest::new("linux", "linux").with("qemu", ("-initrd", initramfs)),
        Guest::new("ipxe", "ipxe").with("qemu", ("-initrd", script)),
    ])?;
    lab.0.await_prompts()?;
    let reply = format!("bytes from {peer}");
    for side in SIDES {
        lab.line(side, &reply)?;
    }
    let mut times = SIDES.map(|_| Vec::new());
    for _ in 0..rig.runs() {
        for (side, times) in SIDES.into_iter().zip(&mut times) {
            let started = lab.0.switch_off_and_on(side)?;
            lab.line(side, &reply)?;
            times.push(started.elapsed().as_secs_f64() * 1000.0);
        }
    }
    lab.finish()?;
    let [ours, linux, ipxe] = times;
    let net = |times: &[f64]| times.iter().map(|time| time - RESET_WAIT_MS).collect();
    Ok(vec![
        Row::new(
            "boot",
            "less the reset's second",
            "ms",
            net(&ours),
            net(&linux),
        ),
        Row::new("boot", "total", "ms", ours.clone(), linux).detail(),
        Row::new("boot", "total, beside iPXE", "ms", ours, ipxe).detail(),
    ])
}
