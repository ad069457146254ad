//! `tcp_stream` and `tcp_loss`: the time of a bulk transfer, on a sound fabric and on a bad cable.
//!
//! Two nodes and two Linux hosts share a fabric, and all but the two ends of a stream are idle.

use anyhow::Result;

use super::counter::Counter;
use super::pair::{CLIENT, Linux, SERVER, timed};
use super::report::{Row, median};
use super::rig::{Bench, Guest, Rig, address, number, require};

/// A guest's name, and the number of its address.
type Host = (&'static str, u8);
/// A sender and a receiver.
type Ends = [Host; 2];

const LINUX: Ends = [(CLIENT, 1), (SERVER, 2)];
const NODES: Ends = [("sender", 3), ("receiver", 4)];
const TO_LINUX: Ends = [NODES[0], LINUX[1]];
const FROM_LINUX: Ends = [LINUX[0], NODES[1]];

struct Hosts {
    lab: Bench,
}

/// Streams that were sent one after another.
struct Streams {
    micros: Vec<f64>,
    /// How long the sender's processor worked for all of them, and the receiver's.
    busy_micros: [f64; 2],
    model_share: f64,
}

impl Hosts {
    fn boot(rig: &Rig<'_>, mode: &str, profilers: &[Option<Counter>; 2]) -> Result<Self> {
        let mut guests = Vec::from(LINUX.map(|(name, _)| Guest::linux(name, "tcp")));
        for ((name, host), profiler) in NODES.into_iter().zip(profilers) {
            guests.push(rig.job(name, host, "streams", mode)?.counted_by(profiler));
        }
        let mut linux = Linux(rig.timed_lab(guests)?);
        linux.set_mode(mode)?;
        let Linux(mut lab) = linux;
        lab.serve(SERVER, "bench-tcp check")?;
        lab.await_ready(&NODES.map(|(name, _)| name))?;
        Ok(Self { lab })
    }

    fn send(&mut self, ends: Ends, bytes: usize, count: usize) -> Result<Streams> {
        let (lab, [from, to]) = (&mut self.lab, ends);
        let how = match from.0 {
            CLIENT => "send".to_owned(),
            _ => format!("ask {}", address(from.1)),
        };
        let command = format!("bench-tcp {how} {} {bytes} {count}", address(to.1));
        let before = [lab.0.busy_time(from.0)?, lab.0.busy_time(to.0)?];
        let (output, model_share) = timed(lab, &command)?;
        let after = [lab.0.busy_time(from.0)?, lab.0.busy_time(to.0)?];
        let micros = output.lines().map(|line| number(line, "time_us="));
        let micros: Vec<_> = micros.flatten().collect();
        require(micros.len() == count, format!("no times in {output:?}"))?;
        Ok(Streams {
            micros,
            busy_micros: [0, 1]
                .map(|end| after[end].saturating_sub(before[end]).as_micros() as f64),
            model_share,
        })
    }

    /// The runs of each of `sides`, which take turns.
    fn alternate<const N: usize>(
        &mut self,
        rig: &Rig<'_>,
        sides: [Ends; N],
        (bytes, count): (usize, usize),
    ) -> Result<[Vec<Streams>; N]> {
        let mut all = sides.map(|_| Vec::new());
        for _ in 0..rig.runs() {
            for (ends, runs) in sides.into_iter().zip(&mut all) {
                runs.push(self.send(ends, bytes, count)?);
            }
        }
        Ok(all)
    }
}

fn row(
    (name, unit): (&'static str, &'static str),
    case: String,
    sides: [&[Streams]; 2],
    figure: impl Fn(&Streams) -> f64,
) -> Row {
    let [ours, peer] = sides.map(|runs| runs.iter().map(&figure).collect());
    let mut row = Row::new(name, case, unit, ours, peer);
    row.model_share = Some(sides.map(|runs| median(runs.iter().map(|run| run.model_share))));
    row
}

pub(super) fn tcp_stream(rig: &Rig<'_>) -> Result<Vec<Row>> {
    let mut rows = stream(rig, "datagram", rig.size(64 << 20, 2 << 20))?;
    rows.extend(stream(rig, "connected", rig.size(192 << 20, 2 << 20))?);
    Ok(rows)
}

/// Only the time between two nodes counts. The slower end sets it, so it judges both, where a stream
/// to or from Linux takes at least as long as Linux's end.
fn stream(rig: &Rig<'_>, mode: &str, bytes: usize) -> Result<Vec<Row>> {
    let profilers = [rig.profiler()?, rig.profiler()?];
    let mut hosts = Hosts::boot(rig, mode, &profilers)?;
    let sides = [NODES, LINUX, TO_LINUX, FROM_LINUX];
    // This lets QEMU translate their code.
    for ends in sides {
        hosts.send(ends, bytes / 8, 1)?;
    }
    for ((node, _), counter) in NODES.iter().zip(profilers.iter().flatten()) {
        let name = format!("tcp_stream {mode} {node}");
        rig.profile(&name, rig.example()?, bytes >> 10, || {
            let before = counter.whole_profile()?;
            hosts.send(NODES, bytes, 1)?;
            Ok(counter.whole_profile()?.since(&before))
        })?;
    }
    let [nodes, linux, to_linux, from_linux] = hosts.alternate(rig, sides, (bytes, 1))?;
    hosts.lab.finish()?;
    let row = |case: &str, ours: &[Streams], micros: fn(&Streams) -> f64| {
        let (kind, case) = (("tcp_stream", "ns a byte"), format!("{mode}{case}"));
        row(kind, case, [ours, &linux], |run| {
            micros(run) * 1000.0 / bytes as f64
        })
    };
    Ok(vec![
        row("", &nodes, |run| run.micros[0]),
        row(": sender's processor", &nodes, |run| run.busy_micros[0]).detail(),
        row(": receiver's processor", &nodes, |run| run.busy_micros[1]).detail(),
        row(": node to Linux", &to_linux, |run| run.micros[0]).detail(),
        row(": Linux to node", &from_linux, |run| run.micros[0]).detail(),
    ])
}

/// In datagram mode, since in connected mode the cards send again what is lost. The bad cable is
/// the receiver's, so both senders meet the same one, in both directions.
///
/// A few timeouts can take longer than all other streams together. The mean shows them, and the
/// median shows the rest, so both count.
pub(super) fn tcp_loss(rig: &Rig<'_>) -> Result<Vec<Row>> {
    let (bytes, sides) = (rig.size(3_000_000, 300_000), [TO_LINUX, LINUX]);
    let mut hosts = Hosts::boot(rig, "datagram", &[None, None])?;
    for ends in sides {
        hosts.send(ends, bytes, 1)?;
    }
    let mut rows = Vec::new();
    for (percent, count) in [(1, rig.size(21, 1)), (5, rig.size(11, 1))] {
        hosts
            .lab
            .0
            .spoil_cables(SERVER, f64::from(percent) / 100.0)?;
        let [ours, linux] = hosts.alternate(rig, sides, (bytes, count))?;
        let row = |statistic: &str, micros: fn(&[f64]) -> f64| {
            let case = format!("{percent}% lost, {statistic} of {count}");
            row(("tcp_loss", "ms"), case, [&ours, &linux], |run| {
                micros(&run.micros) / 1000.0
            })
        };
        rows.push(row("mean", |all| {
            all.iter().sum::<f64>() / all.len() as f64
        }));
        rows.push(row("median", |all| median(all.iter().copied())));
    }
    hosts.lab.finish()?;
    Ok(rows)
}
