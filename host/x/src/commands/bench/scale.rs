//! `scale`: what ten times as many connections and neighbours add to the cost of each.

use anyhow::Result;

use super::counter::Counter;
use super::report::{INSTRUCTIONS, Row};
use super::rig::{Guest, Rig};
use super::rpc::{MARKS, REQUESTS};

/// Between the phase marks of a run, with the number of each if it is not that of the connections.
const PHASES: [(&str, Option<usize>); 3] = [
    ("connect", None),
    ("message", Some(REQUESTS)),
    ("close", None),
];
const DATAGRAMS: usize = 10_000;
/// How many connections, the first host, and the nodes: a client, its server, and one that asks as
/// many neighbours.
const SIDES: [(usize, u8, [&str; 3]); 2] = [
    (1000, 1, ["many", "many-server", "many-neighbours"]),
    (100, 4, ["few", "few-server", "few-neighbours"]),
];
const JOBS: [&str; 3] = ["ask", "answer", "neighbours"];

/// Each node has pools for its number. One Linux host is all the neighbours.
pub(super) fn scale(rig: &Rig<'_>) -> Result<Vec<Row>> {
    let mut guests = vec![Guest::linux("crowd", "udp"), rig.console("starter", 8)?];
    let mut counters = Vec::new();
    for (count, first, nodes) in SIDES {
        for (host, (node, job)) in (first..).zip(nodes.into_iter().zip(JOBS)) {
            let guest = rig.job(node, host, &format!("{job}-{count}"), "datagram")?;
            guests.push(guest.counted_by(&*counters.push_mut(rig.counter()?)));
        }
    }
    let mut lab = rig.counted_lab(guests)?;
    SIDES.iter().try_for_each(|side| lab.await_ready(&side.2))?;
    lab.await_addresses(&["starter"])?;
    lab.link_up("crowd", 9, "datagram")?;
    lab.run("crowd", "ip route add local 198.18.4.0/22 dev lo")?;
    lab.serve("crowd", "bench-udp")?;
    let runs = rig.runs().min(3);
    for (_, first, [client, server, asker]) in (0..runs).flat_map(|_| SIDES) {
        lab.run_job("starter", first, &[client, server])?;
        lab.run_job("starter", first + 2, &[asker])?;
    }
    lab.finish()?;

    // A side's cost is that of its `nodes` together.
    let row = |case: &str, nodes: &[usize], marks, phase, units: Option<usize>| {
        let mut costs = [vec![0.0; runs], vec![0.0; runs]];
        let sides = SIDES.into_iter().zip(counters.chunks(JOBS.len()));
        for (costs, ((count, _, names), counters)) in costs.iter_mut().zip(sides) {
            let units = units.unwrap_or(count);
            for &node in nodes {
                let counter: &Counter = &counters[node];
                let each = counter.costs(runs, marks, phase, units)?;
                costs
                    .iter_mut()
                    .zip(each)
                    .for_each(|(sum, cost)| *sum += cost);
                let name = format!("scale {case} {}", names[node]);
                rig.profile(&name, rig.example()?, units, || counter.profile(phase + 1))?;
            }
        }
        let [many, few] = costs;
        Ok(Row::new("scale", case, INSTRUCTIONS, many, few))
    };
    let connections = (0..).zip(PHASES);
    connections
        .map(|(phase, (case, units))| row(case, &[0, 1], MARKS, phase, units))
        .chain([row("datagram", &[2], 2, 0, Some(DATAGRAMS))])
        .collect()
}
