//! `verbs`, `verbs_mlx5` and `bus`: the instructions and bus transactions of posting and polling.

use anyhow::Result;
use ironband_model::Family;

use super::counter::{CALLS, Counter, Phase};
use super::report::{INSTRUCTIONS, Row, median};
use super::rig::{Bench, Guest, Rig, address, number, require};
use super::ucx;

/// In the order in which the guests run them, with the messages in a batch, and the locks that
/// the mlx4 provider takes for it: one in each call, and one for BlueFlame.
const CASES: [(&str, u32, u32); 4] = [
    ("plain, alone", 1, 4),
    ("plain, batch of 16", 16, 4),
    ("inline, alone", 1, 5),
    ("inline, batch of 16", 16, 4),
];
/// UCX posts no batches, and sends a short message inline.
const LIKE_UCX: &str = CASES[2].0;
/// The guests print a line before and after each.
const WINDOWS: usize = 9;

/// What one side spends on a message in one case.
struct Cost {
    calls: [f64; CALLS.len()],
    transactions: f64,
}

pub(super) fn mlx4(rig: &Rig<'_>) -> Result<Vec<Row>> {
    compare(rig, Family::Mlx4, Some("verbs"))
}

pub(super) fn mlx5(rig: &Rig<'_>) -> Result<Vec<Row>> {
    const NAME: &str = "verbs_mlx5";
    let mut rows = compare(rig, Family::Mlx5, Some(NAME))?;
    // The short pass spares the download.
    if let Some(like) = rows
        .iter()
        .find(|row| row.case == LIKE_UCX && !rig.args.quick)
    {
        let case = format!("{LIKE_UCX}, beside UCX's rc_mlx5");
        let (ours, theirs) = (like.ours.clone(), vec![ucx::short_message(rig)?]);
        rows.push(Row::new(NAME, case, INSTRUCTIONS, ours, theirs).detail());
    }
    Ok(rows)
}

pub(super) fn mthca(rig: &Rig<'_>) -> Result<Vec<Row>> {
    compare(rig, Family::Mthca, None)
}

/// The rows of `bus`, after those of the instructions if they have a `name`. Both sides talk to
/// the same firmware, which echoes.
fn compare(rig: &Rig<'_>, family: Family, name: Option<&'static str>) -> Result<Vec<Row>> {
    let (our_counter, their_counter) = (rig.counter()?, rig.counter()?);
    // A port with no cable would be polled.
    let (ports, calls) = match family {
        Family::Mlx5 => (&[1][..], "fastest"),
        _ => (&[1, 2][..], "classic"),
    };
    let measured =
        |guest: Guest, counter| guest.on(family).with("ports", ports).counted_by(counter);
    let mut lab = rig.counted_lab([
        measured(rig.job("ours", 1, "verbs", "datagram")?, &our_counter),
        rig.job("echo", 2, "echo", "datagram")?,
        measured(Guest::linux("linux", "verbs"), &their_counter),
    ])?;
    lab.await_ready(&["ours", "echo"])?;
    lab.link_up("linux", 3, "datagram")?;
    lab.start_job("echo", 1)?;
    let ours = costs(&mut lab, "ours", &our_counter)?;
    lab.run("linux", &format!("bench-verbs {} {calls} &", address(2)))?;
    let theirs = costs(&mut lab, "linux", &their_counter)?;
    lab.finish()?;
    let lock = (their_counter.phases()?.get(CASES.len())).map_or(f64::NAN, |phase| call(phase, 0));

    let (mut rows, mut bus) = (Vec::new(), Vec::new());
    for (index, (case, batch, locks)) in CASES.into_iter().enumerate() {
        let (ours, theirs) = (&ours[index], &theirs[index]);
        bus.push(Row::new(
            "bus",
            format!("{family}, {case}"),
            "transactions",
            vec![ours.transactions],
            vec![theirs.transactions],
        ));
        let Some(name) = name else { continue };
        let row = |case, ours, theirs| Row::new(name, case, INSTRUCTIONS, vec![ours], vec![theirs]);
        let total = |cost: &Cost| cost.calls.iter().sum();
        rows.push(row(case.to_owned(), total(ours), total(theirs)));
        for (at, call) in CALLS.into_iter().enumerate() {
            rows.push(row(format!("{case}: {call}"), ours.calls[at], theirs.calls[at]).detail());
        }
        if family == Family::Mlx4 {
            let locks = lock * f64::from(locks) / f64::from(batch);
            rows.push(row(format!("{case}: locks, within those"), 0.0, locks).detail());
        }
        let messages = our_counter.phases()?[index].rounds.len() * batch as usize;
        rig.profile(&format!("{name} {case}"), rig.example()?, messages, || {
            our_counter.profile(index + 1)
        })?;
    }
    rows.append(&mut bus);
    Ok(rows)
}

/// The instructions of one of [`CALLS`].
fn call(phase: &Phase, at: usize) -> f64 {
    median(phase.rounds.iter().map(|round| round[at] as f64))
}

/// The transactions for each message in the cheapest window, from the messages, packets and
/// transactions at each end of one.
///
/// Other windows have the driver's look at the card's health in them or, on mlx5, a BlueFlame write
/// that the host has cut in two, after which the card fetches the WQE. A reading that comes late
/// moves messages out of the next window, whose few packets then show that.
fn quietest(readings: &[[f64; 3]]) -> f64 {
    let windows = || {
        let each =
            |[from, to]: &[[f64; 3]; 2]| [1, 2].map(|at| (to[at] - from[at]) / (to[0] - from[0]));
        readings.array_windows().map(each)
    };
    let usual = median(windows().map(|[packets, _]| packets));
    let whole = windows().filter(|&[packets, _]| packets >= usual);
    whole.map(|[_, count]| count).fold(f64::NAN, f64::min)
}

/// Medians leave out the rounds that a timer interrupts.
fn costs(lab: &mut Bench, node: &str, counter: &Counter) -> Result<Vec<Cost>> {
    let mut transactions = Vec::new();
    for _ in CASES {
        let mut readings = Vec::new();
        for _ in 0..=WINDOWS {
            let messages = number(&lab.line(node, "bench: window")?, "messages=")?;
            let counts = lab
                .0
                .with_card(node, |world, card| world.card(card).counts())?;
            readings.push([
                messages,
                counts.packets_sent as f64,
                counts.bus_transactions() as f64,
            ]);
        }
        transactions.push(quietest(&readings));
    }
    lab.line(node, "bench: done")?;
    let phases = counter.phases()?;
    let complete =
        phases.len() >= CASES.len() && phases.iter().all(|phase| !phase.rounds.is_empty());
    require(complete, format_args!("{node}'s marks are missing"))?;
    let cases = phases.iter().zip(CASES).zip(transactions);
    let costs = cases.map(|((phase, (_, batch, _)), transactions)| Cost {
        calls: std::array::from_fn(|at| call(phase, at) / f64::from(batch)),
        transactions,
    });
    Ok(costs.collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_window_that_a_late_reading_has_emptied_is_not_the_quietest() {
        // Eight messages of two packets and seven transactions each. The third reading has four
        // of the next window's, and the first and the last windows have extra transactions.
        let readings = [
            [0.0, 0.0, 0.0],
            [8.0, 16.0, 60.0],
            [16.0, 40.0, 144.0],
            [24.0, 48.0, 172.0],
            [32.0, 64.0, 228.0],
            [40.0, 80.0, 290.0],
        ];
        assert_eq!(super::quietest(&readings), 7.0);
    }
}
