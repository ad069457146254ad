//! `udp_echo`: the instructions of a server for one datagram.

use anyhow::Result;

use super::report::{INSTRUCTIONS, Row};
use super::rig::{Guest, Rig, SERVICE_PORT, address};

/// One request at a time, so that each costs an interrupt.
pub(super) fn udp_echo(rig: &Rig<'_>) -> Result<Vec<Row>> {
    let (counters, requests) = ([rig.counter()?, rig.counter()?], rig.size(1000, 100));
    let mut lab = rig.counted_lab([
        rig.console("client", 1)?,
        rig.job("ours", 2, "udp", "datagram")?
            .counted_by(&counters[0]),
        Guest::linux("linux", "udp").counted_by(&counters[1]),
    ])?;
    lab.await_addresses(&["client"])?;
    lab.await_ready(&["ours"])?;
    lab.link_up("linux", 3, "datagram")?;
    lab.serve("linux", "bench-udp")?;
    let mut cost = |side: usize| -> Result<f64> {
        let (before, server) = (counters[side].total()?, address(2 + side as u8));
        lab.run(
            "client",
            &format!("echo {server} --udp -p {SERVICE_PORT} -s 64 -c {requests} -i 0 -W 60 -q"),
        )?;
        Ok((counters[side].total()? - before) as f64 / requests as f64)
    };
    cost(0).and_then(|_| cost(1))?;
    let warm = counters[0].profile(0)?;
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..rig.runs() {
        ours.push(cost(0)?);
        theirs.push(cost(1)?);
    }
    rig.profile("udp_echo", rig.example()?, requests * rig.runs(), || {
        Ok(counters[0].profile(0)?.since(&warm))
    })?;
    lab.finish()?;
    Ok(vec![Row::new(
        "udp_echo",
        "64 bytes",
        INSTRUCTIONS,
        ours,
        theirs,
    )])
}
