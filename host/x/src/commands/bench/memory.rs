//! The size of the stock firmware, and the memory that it uses.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use super::report::Footprint;
use super::rig::{Rig, number};
use crate::{firmware, process};

const KIB: f64 = 1024.0;
const MODES: [&str; 2] = ["datagram", "connected"];

/// The pools are those of the default limits, and the rest is read from the stock firmware's ELF.
pub(super) fn memory(rig: &Rig<'_>) -> Result<Vec<Footprint>> {
    let (elf, stripped) = (firmware::build()?, rig.scratch.join("stripped"));
    process::output(Command::new("strip").arg(&elf).arg("-o").arg(&stripped))?;
    let sizes = process::output(Command::new("size").arg(&elf))?;
    // Text, data and bss, and then their sum.
    let loaded = sizes
        .lines()
        .nth(1)
        .and_then(|line| line.split_whitespace().nth(3));
    let loaded: f64 = loaded.context("`size` gave no sum")?.parse()?;

    let guests = (1..)
        .zip(MODES)
        .map(|(host, mode)| rig.job(mode, host, "memory", mode));
    let mut lab = rig.timed_lab(guests.collect::<Result<Vec<_>>>()?)?;
    let mut footprints = Vec::new();
    let mut add = |name: &str, bytes: f64| {
        footprints.push(Footprint {
            name: name.to_owned(),
            kib: (bytes / KIB).ceil(),
        });
    };
    add("stripped kernel", fs::metadata(stripped)?.len() as f64);
    for mode in MODES {
        let line = lab.line(mode, "bench: memory")?;
        add(
            &format!("{mode} mode"),
            loaded + number(&line, "pools=")? + number(&line, "dma=")?,
        );
        add(
            &format!("the card's own, {mode} mode"),
            number(&line, "card=")?,
        );
    }
    lab.finish()?;
    Ok(footprints)
}
