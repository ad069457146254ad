//! `scale`: what ten times as many connections and neighbours add to the cost of each.

use anyhow::Result;

use super::report::{INSTRUCTIONS, Row};
use super::rig::{Guest, Rig, require};

/// Between the phase marks of a run, with the number of each if it is not that of the connections.
const SCALE_PHASES: [(&str, Option<usize>); 4] = [
    ("connect", None),
    ("UDP round trip", Some(10_000)),
    ("RC round trip", Some(2000)),
    ("close", None),
];

/// Two pairs of nodes, each with pools for its number. One Linux host is all the neighbours.
pub(super) fn scale(rig: &Rig<'_>) -> Result<Vec<Row>> {
    const PAIRS: [(usize, u8, [&str; 2]); 2] = [
        (1000, 1, ["many", "many-server"]),
        (100, 3, ["few", "few-server"]),
    ];
    let (mut guests, mut counters) = (vec![Guest::linux("crowd", "udp")], Vec::new());
    for (count, host, [client, server]) in PAIRS {
        let ends = [rig.counter()?, rig.counter()?];
        guests.push(
            rig.job(client, host, &format!("scale-{count}"), "datagram")?
                .counted_by(&ends[0]),
        );
        guests.push(
            rig.job(server, host + 1, &format!("serve-{count}"), "datagram")?
                .counted_by(&ends[1]),
        );
        counters.push(ends);
    }
    guests.push(Guest::firmware("starter", 8, &[]));
    let mut lab = rig.counted_lab(guests)?;
    PAIRS.iter().try_for_each(|pair| lab.await_ready(&pair.2))?;
    lab.await_addresses(&["starter"])?;
    lab.link_up("crowd", 9, "datagram")?;
    lab.run("crowd", "ip route add local 198.18.4.0/22 dev lo")?;
    lab.serve("crowd", "bench-udp")?;
    let runs = rig.runs().min(3);
    for (_, host, nodes) in PAIRS.into_iter().cycle().take(runs * PAIRS.len()) {
        lab.start_job("starter", host)?;
        nodes
            .into_iter()
            .try_for_each(|node| lab.line(node, "bench: done").map(drop))?;
    }
    lab.finish()?;

    let mut rows = Vec::new();
    for (index, (case, units)) in SCALE_PHASES.into_iter().enumerate() {
        let mut costs = [vec![0.0; runs], vec![0.0; runs]];
        for ((costs, (count, _, nodes)), ends) in costs.iter_mut().zip(PAIRS).zip(&counters) {
            let units = units.unwrap_or(count);
            for (node, counter) in nodes.into_iter().zip(ends) {
                let phases = counter.phases()?;
                require(
                    phases.len() == runs * (SCALE_PHASES.len() + 1),
                    format_args!("{node}'s marks are missing"),
                )?;
                for (cost, run) in costs.iter_mut().zip(phases.chunks(SCALE_PHASES.len() + 1)) {
                    *cost += run[index].instructions as f64 / units as f64;
                }
                rig.profile(
                    &format!("scale {case} {node}"),
                    rig.example()?,
                    units,
                    || counter.profile(index + 1),
                )?;
            }
        }
        let [many, few] = costs;
        rows.push(Row::new("scale", case, INSTRUCTIONS, many, few));
    }
    Ok(rows)
}
