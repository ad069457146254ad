//! The benchmarks that count instructions and bus transactions.

use anyhow::Result;

use super::counter::{CALLS, Counter};
use super::report::{Row, median};
use super::rig::{Bench, Guest, Rig, address, number, require};
use crate::firmware;

const INSTRUCTIONS: &str = "instructions";
/// In the order in which the guests run them, with the messages in a batch.
const CASES: [(&str, u32); 4] = [
    ("plain, alone", 1),
    ("plain, batch of 16", 16),
    ("inline, alone", 1),
    ("inline, batch of 16", 16),
];
/// The guests print a line before and after each.
const WINDOWS: usize = 9;
/// Between the phase marks of a run, with the number of each if it is not that of the connections.
const SCALE_PHASES: [(&str, Option<usize>); 4] = [
    ("connect", None),
    ("UDP round trip", Some(10_000)),
    ("RC round trip", Some(2000)),
    ("close", None),
];

/// What one side spends on a message in one case.
struct Cost {
    calls: [f64; CALLS.len()],
    transactions: f64,
}

/// `verbs` and `bus`. Both sides talk to the same firmware, which echoes.
pub(super) fn verbs(rig: &Rig<'_>) -> Result<Vec<Row>> {
    let (our_counter, their_counter) = (rig.counter()?, rig.counter()?);
    let mut lab = rig.counted_lab([
        // A port with no cable would be polled.
        rig.job("ours", 1, "verbs", "datagram")?
            .with("ports", [1, 2])
            .counted_by(&our_counter),
        rig.job("echo", 2, "echo", "datagram")?,
        Guest::linux("linux")
            .with("ports", [1, 2])
            .counted_by(&their_counter),
    ])?;
    lab.await_ready(&["ours", "echo"])?;
    lab.link_up("linux", 3, "datagram")?;
    lab.start_job("echo", 1)?;
    let ours = costs(&mut lab, "ours", &our_counter)?;
    lab.run("linux", &format!("bench verbs {} &", address(2)))?;
    let theirs = costs(&mut lab, "linux", &their_counter)?;
    lab.finish()?;

    let (mut rows, mut bus) = (Vec::new(), Vec::new());
    for (index, ((case, _), (ours, theirs))) in
        CASES.into_iter().zip(ours.iter().zip(&theirs)).enumerate()
    {
        let total = |cost: &Cost| vec![cost.calls.iter().sum()];
        rows.push(Row::new(
            "verbs",
            case,
            INSTRUCTIONS,
            total(ours),
            total(theirs),
        ));
        for (call, name) in CALLS.into_iter().enumerate() {
            let (ours, theirs) = (vec![ours.calls[call]], vec![theirs.calls[call]]);
            rows.push(
                Row::new(
                    "verbs",
                    format!("{case}: {name}"),
                    INSTRUCTIONS,
                    ours,
                    theirs,
                )
                .detail(),
            );
        }
        bus.push(Row::new(
            "bus",
            case,
            "transactions",
            vec![ours.transactions],
            vec![theirs.transactions],
        ));
        let messages = our_counter.phases()?[index].rounds.len() * CASES[index].1 as usize;
        rig.profile(&format!("verbs {case}"), rig.example()?, messages, || {
            our_counter.profile(index + 1)
        })?;
    }
    rows.append(&mut bus);
    Ok(rows)
}

/// Medians leave out the rounds that a timer interrupts. The lower quartile leaves out the windows
/// in which the driver looks at the card's health.
fn costs(lab: &mut Bench, node: &str, counter: &Counter) -> Result<Vec<Cost>> {
    let mut transactions = Vec::new();
    for _ in CASES {
        let mut readings = Vec::new();
        for _ in 0..=WINDOWS {
            let messages = number(&lab.line(node, "bench: window")?, "messages=")?;
            let counts = lab
                .0
                .with_card(node, |world, card| world.card(card).counts())?;
            readings.push((messages, counts.bus_transactions() as f64));
        }
        let windows = readings.array_windows();
        let mut windows: Vec<_> = windows
            .map(|[from, to]| (to.1 - from.1) / (to.0 - from.0))
            .collect();
        windows.sort_by(f64::total_cmp);
        transactions.push(windows[WINDOWS / 4]);
    }
    lab.line(node, "bench: done")?;
    let phases = counter.phases()?;
    let complete =
        phases.len() == CASES.len() && phases.iter().all(|phase| !phase.rounds.is_empty());
    require(complete, format_args!("{node}'s marks are missing"))?;
    let cases = phases.iter().zip(CASES).zip(transactions);
    let costs = cases.map(|((phase, (_, batch)), transactions)| Cost {
        calls: std::array::from_fn(|call| {
            median(phase.rounds.iter().map(|round| round[call] as f64)) / f64::from(batch)
        }),
        transactions,
    });
    Ok(costs.collect())
}

/// One request at a time, so that each costs an interrupt.
pub(super) fn udp_echo(rig: &Rig<'_>) -> Result<Vec<Row>> {
    let (counters, requests) = ([rig.counter()?, rig.counter()?], rig.size(1000, 100));
    let mut lab = rig.counted_lab([
        Guest::firmware("client", 1, &[]),
        Guest::firmware("ours", 2, &[]).counted_by(&counters[0]),
        Guest::linux("linux").counted_by(&counters[1]),
    ])?;
    lab.await_addresses(&["client", "ours"])?;
    lab.link_up("linux", 3, "datagram")?;
    lab.serve("linux", "echo")?;
    let mut cost = |side: usize| -> Result<f64> {
        let (before, server) = (counters[side].total()?, address(2 + side as u8));
        lab.run(
            "client",
            &format!("echo {server} --udp -s 64 -c {requests} -i 0 -W 60 -q"),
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
    rig.profile(
        "udp_echo",
        &firmware::build()?,
        requests * rig.runs(),
        || Ok(counters[0].profile(0)?.since(&warm)),
    )?;
    lab.finish()?;
    Ok(vec![Row::new(
        "udp_echo",
        "64 bytes",
        INSTRUCTIONS,
        ours,
        theirs,
    )])
}

/// Two pairs of nodes, each with pools for its number. One Linux host is all the neighbours.
pub(super) fn scale(rig: &Rig<'_>) -> Result<Vec<Row>> {
    const PAIRS: [(usize, u8, [&str; 2]); 2] = [
        (1000, 1, ["many", "many-server"]),
        (100, 3, ["few", "few-server"]),
    ];
    let (mut guests, mut counters) = (vec![Guest::linux("crowd")], Vec::new());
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
    lab.serve("crowd", "echo")?;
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
