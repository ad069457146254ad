//! Counts a guest's instructions, through the QEMU plugin in `counter.c`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use zerocopy::IntoBytes;

use super::rig::require;
use crate::process;
use crate::tools::cache;
use crate::tools::qemu::option_value;

const SOURCE: &str = include_str!("counter.c");
/// The plugin's file, in 64-bit words.
const TOTAL: usize = 0;
const MARKS: usize = 1;
const LOG: usize = 2;
const PROFILES: usize = LOG + 2 * (1 << 16);
const PHASES_MAX: usize = 8;
const CODE_START: u64 = 32 << 20;
const CODE_BYTES: usize = 4 << 20;

const START: u64 = 0;
const KEEP: u64 = 5;
const PHASE: u64 = 6;
/// What the marks between `START` and `KEEP` end.
pub(super) const CALLS: [&str; 4] = ["send", "receive", "send completion", "receive completion"];
const FUNCTIONS_SHOWN: usize = 25;

/// What a guest did from one phase mark to the next.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Phase {
    /// 0 if it has not ended.
    pub instructions: u64,
    /// The instructions of each of [`CALLS`], for each round that the guest kept.
    pub rounds: Vec<[u64; CALLS.len()]>,
}

pub(super) struct Counter {
    file: File,
    /// The value of QEMU's `-plugin`.
    pub plugin: String,
}

impl Counter {
    pub(super) fn new(path: &Path, profile: bool) -> Result<Self> {
        let (plugin, file) = (option_value(&plugin()?), option_value(path));
        let profile = if profile { ",profile=on" } else { "" };
        Ok(Self {
            file: File::create_new(path)?,
            plugin: format!("{plugin},log={file}{profile}"),
        })
    }

    fn words(&self, start: usize, count: usize) -> Result<Vec<u64>> {
        let mut words = vec![0u64; count];
        let offset = (start * size_of::<u64>()) as u64;
        let read = self.file.read_exact_at(words.as_mut_bytes(), offset);
        read.context("QEMU has not loaded the instruction counter")?;
        Ok(words)
    }

    /// All instructions up to the guest's last halt.
    pub(super) fn total(&self) -> Result<u64> {
        Ok(self.words(TOTAL, 1)?[0])
    }

    /// One for each phase mark so far.
    pub(super) fn phases(&self) -> Result<Vec<Phase>> {
        let marks = self.words(MARKS, 1)?[0] as usize;
        Ok(phases(self.words(LOG, 2 * marks)?.as_chunks().0))
    }

    /// For each of `runs` that have `marks` phase marks: the instructions of its `phase`, for each of
    /// `units`.
    pub(super) fn costs(
        &self,
        runs: usize,
        marks: usize,
        phase: usize,
        units: usize,
    ) -> Result<Vec<f64>> {
        let phases = self.phases()?;
        require(phases.len() == runs * marks, "a guest's marks are missing")?;
        let cost = |run: &[Phase]| run[phase].instructions as f64 / units as f64;
        Ok(phases.chunks(marks).map(cost).collect())
    }

    /// How often each of the firmware's instructions ran while there were `marks` phase marks.
    pub(super) fn profile(&self, marks: usize) -> Result<Profile> {
        let counts = self.words(PROFILES + marks * CODE_BYTES, CODE_BYTES)?;
        let counts = (CODE_START..).zip(counts).filter(|&(_, count)| count != 0);
        Ok(Profile(counts.collect()))
    }

    pub(super) fn whole_profile(&self) -> Result<Profile> {
        let mut whole = BTreeMap::new();
        for marks in 0..PHASES_MAX {
            for (address, count) in self.profile(marks)?.0 {
                *whole.entry(address).or_default() += count;
            }
        }
        Ok(Profile(whole))
    }
}

fn plugin() -> Result<PathBuf> {
    let folder = cache::entry("instruction-counter", SOURCE, |folder| {
        fs::write(folder.join("counter.c"), SOURCE)?;
        let flags = "-O2 -Wall -Wextra -shared -fPIC counter.c -o counter.so".split(' ');
        process::output(Command::new("cc").current_dir(folder).args(flags)).map(drop)
    })?;
    Ok(folder.join("counter.so"))
}

fn phases(log: &[[u64; 2]]) -> Vec<Phase> {
    let mut phases = Vec::<Phase>::new();
    let (mut phase_start, mut call_start, mut round) = (0, 0, [0; CALLS.len()]);
    for &[mark, total] in log {
        match (mark, phases.last_mut()) {
            (PHASE, last) => {
                if let Some(last) = last {
                    last.instructions = total - phase_start;
                }
                phase_start = total;
                phases.push(Phase::default());
            }
            (START, _) => call_start = total,
            (KEEP, Some(phase)) => phase.rounds.push(round),
            (1..KEEP, _) => round[mark as usize - 1] = total - call_start,
            _ => {}
        }
    }
    phases
}

/// Counts by address.
pub(super) struct Profile(BTreeMap<u64, u64>);

impl Profile {
    pub(super) fn since(mut self, earlier: &Self) -> Self {
        for (address, count) in &mut self.0 {
            *count -= earlier.0.get(address).unwrap_or(&0);
        }
        self
    }

    /// The busiest functions, and then each instruction that ran, in counts for each of `units`.
    pub(super) fn listing(&self, elf: &Path, units: usize) -> Result<String> {
        let flags = ["-d", "-C", "--no-show-raw-insn"];
        let code = process::output(Command::new("objdump").args(flags).arg(elf))?;
        let each = |count: u64| count as f64 / units as f64;
        let mut functions = Vec::<(&str, u64, String)>::new();
        for line in code.lines() {
            let address = line
                .split_once(":\t")
                .and_then(|(address, _)| u64::from_str_radix(address.trim(), 16).ok());
            if let Some((_, name)) = line
                .strip_suffix(">:")
                .and_then(|line| line.split_once(" <"))
            {
                functions.push((name, 0, String::new()));
            } else if let Some(&count @ 1..) = address.and_then(|address| self.0.get(&address))
                && let Some((_, total, text)) = functions.last_mut()
            {
                *total += count;
                *text += &format!("{:12.2} {line}\n", each(count));
            }
        }
        functions.retain(|function| function.1 != 0);
        functions.sort_by_key(|function| std::cmp::Reverse(function.1));
        let mut listing = format!("{:12.2} in all\n", each(self.0.values().sum()));
        for (name, total, _) in functions.iter().take(FUNCTIONS_SHOWN) {
            listing += &format!("{:12.2} {name}\n", each(*total));
        }
        for (name, _, text) in functions {
            listing += &format!("\n{name}\n{text}");
        }
        Ok(listing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rounds_that_the_guest_keeps_count() {
        let round = |at: u64, cost: u64| {
            (1..KEEP).flat_map(move |call| {
                [
                    [START, at + 100 * call],
                    [call, at + 100 * call + cost * call],
                ]
            })
        };
        let mut log = vec![[PHASE, 500]];
        log.extend(round(1000, 9).chain(round(2000, 10)));
        log.extend([[KEEP, 3000], [PHASE, 3500]]);
        let first = Phase {
            instructions: 3000,
            rounds: vec![[10, 20, 30, 40]],
        };
        assert_eq!(phases(&log), [first, Phase::default()]);
    }
}
