//! Times two firmware nodes and two Linux hosts, turn and turn about. Each pair has its own fabric,
//! and is idle during the other's turn.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::counter::Counter;
use super::report::{Row, median};
use super::rig::{Bench, Guest, Rig, address};
use crate::vfio_user::WorkClock;

pub(super) const CLIENT: &str = "client";
pub(super) const SERVER: &str = "server";

/// A figure, and the share of its time in which the model was working.
pub(super) type Sample = (f64, f64);

pub(super) struct Stopwatch(WorkClock, Duration, Instant);

impl Stopwatch {
    pub(super) fn start(clock: &WorkClock) -> Self {
        Self(clock.clone(), clock.read(), Instant::now())
    }

    pub(super) fn model_share(&self) -> f64 {
        (self.0.read() - self.1).div_duration_f64(self.2.elapsed())
    }
}

/// Runs `command` on the client.
pub(super) fn timed(lab: &mut Bench, command: &str) -> Result<(String, f64)> {
    let watch = Stopwatch::start(&lab.0.model_clock());
    Ok((lab.run(CLIENT, command)?, watch.model_share()))
}

/// The two Linux hosts.
pub(super) struct Linux(pub Bench);

impl Linux {
    pub(super) fn boot(rig: &Rig<'_>) -> Result<Self> {
        let hosts = [CLIENT, SERVER].map(|name| Guest::new(name, "linux"));
        rig.timed_lab(hosts).map(Self)
    }

    pub(super) fn set_mode(&mut self, mode: &str) -> Result<()> {
        self.0.link_up(CLIENT, 1, mode)?;
        self.0.link_up(SERVER, 2, mode)?;
        let script = format!("until ping -c 1 -W 1 {}; do sleep 0.1; done", address(2));
        self.0.run(CLIENT, &script).map(drop)
    }

    pub(super) fn finish(self) -> Result<()> {
        self.0.finish()
    }
}

/// The two firmware nodes.
pub(super) struct Pair {
    pub lab: Bench,
    profilers: [Option<Counter>; 2],
}

impl Pair {
    pub(super) fn boot(rig: &Rig<'_>, [client, server]: [Guest; 2]) -> Result<Self> {
        let profilers = [rig.profiler()?, rig.profiler()?];
        let guests = [
            client.counted_by(&profilers[0]),
            server.counted_by(&profilers[1]),
        ];
        let lab = rig.timed_lab(guests)?;
        Ok(Self { lab, profilers })
    }

    pub(super) fn stock(rig: &Rig<'_>) -> Result<Self> {
        let guests = [(CLIENT, 1), (SERVER, 2)]
            .map(|(name, host)| Guest::firmware(name, host, &["mode=datagram"]));
        let mut pair = Self::boot(rig, guests)?;
        pair.lab.await_addresses(&[CLIENT, SERVER])?;
        Ok(pair)
    }

    /// Alternates the two sides, after a run of each that lets QEMU translate their code. `ours`
    /// does `units` of work, for the profile.
    pub(super) fn compare(
        mut self,
        rig: &Rig<'_>,
        mut row: Row,
        (elf, units): (&Path, usize),
        mut ours: impl FnMut(&mut Bench) -> Result<Sample>,
        mut theirs: impl FnMut() -> Result<Sample>,
    ) -> Result<Row> {
        let booted = self.profilers.iter().flatten().map(Counter::whole_profile);
        let booted = booted.collect::<Result<Vec<_>>>()?;
        ours(&mut self.lab)?;
        for ((counter, booted), node) in self
            .profilers
            .iter()
            .flatten()
            .zip(&booted)
            .zip([CLIENT, SERVER])
        {
            let name = format!("{} {} {node}", row.name, row.case);
            rig.profile(&name, elf, units, || {
                Ok(counter.whole_profile()?.since(booted))
            })?;
        }
        theirs()?;
        let mut shares = Vec::new();
        for _ in 0..rig.runs() {
            let (ours, theirs) = (ours(&mut self.lab)?, theirs()?);
            row.ours.push(ours.0);
            row.peer.push(theirs.0);
            shares.push([ours.1, theirs.1]);
        }
        row.model_share = Some([0, 1].map(|side| median(shares.iter().map(|shares| shares[side]))));
        self.lab.finish()?;
        Ok(row)
    }
}
