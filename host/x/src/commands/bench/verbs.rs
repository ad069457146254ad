//! `verbs` and `bus`: the instructions and bus transactions of posting and polling.

use anyhow::Result;
use ironband_model::Family;

use super::counter::{CALLS, Counter};
use super::report::{INSTRUCTIONS, Row, median};
use super::rig::{Bench, Guest, Rig, address, number, require};

/// In the order in which the guests run them, with the messages in a batch.
const CASES: [(&str, u32); 4] = [
    ("plain, alone", 1),
    ("plain, batch of 16", 16),
    ("inline, alone", 1),
    ("inline, batch of 16", 16),
];
/// The guests print a line before and after each.
const WINDOWS: usize = 9;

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
            .on(Family::Mlx4)
            .with("ports", [1, 2])
            .counted_by(&our_counter),
        rig.job("echo", 2, "echo", "datagram")?,
        Guest::linux("linux", "verbs")
            .on(Family::Mlx4)
            .with("ports", [1, 2])
            .counted_by(&their_counter),
    ])?;
    lab.await_ready(&["ours", "echo"])?;
    lab.link_up("linux", 3, "datagram")?;
    lab.start_job("echo", 1)?;
    let ours = costs(&mut lab, "ours", &our_counter)?;
    lab.run("linux", &format!("bench-verbs {} &", address(2)))?;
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
