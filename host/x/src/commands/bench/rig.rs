//! What the benchmarks share: their guests, and how figures are read from them.

use std::cell::{Cell, OnceCell};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use ironband_model::Family;
use ironband_settings::command::APP_FAILED;
use serde_json::json;

use super::Args;
use super::counter::{Counter, Profile};
use crate::lab::{Lab, Options, Spec};
use crate::scratch::Scratch;
use crate::tools::qemu::{Accel, Qemu};
use crate::{Failure, firmware, project};

/// For anything that a guest is asked, on a crowded host.
const TIMEOUT: Duration = Duration::from_secs(300);
const PROGRAMS: &str = "host/x/src/commands/bench/linux";
/// The first release that can load counter.c.
const QEMU_MIN: (u32, u32) = (11, 1);
const START_PORT: u16 = 7000;
pub(super) const SERVICE_PORT: u16 = 7100;

/// The address of a lab's host `number`, in the range that RFC 2544 sets aside for benchmarks.
pub(super) fn address(number: u8) -> String {
    format!("198.18.0.{number}")
}

pub(super) struct Rig<'a> {
    pub args: &'a Args,
    pub scratch: Scratch,
    counters: Cell<usize>,
    example: OnceCell<PathBuf>,
}

/// A node's part of a lab file.
pub(super) struct Guest(String);

impl Guest {
    pub(super) fn new(name: &str, kind: &str) -> Self {
        Self(format!("[nodes.{name}]\nkind = '{kind}'\n"))
    }

    /// No node, but the keys of the lab itself. It goes first.
    pub(super) fn fabric() -> Self {
        Self(String::new())
    }

    /// It has the command `bench-PROGRAM`.
    pub(super) fn linux(name: &str, program: &str) -> Self {
        Self::new(name, "linux").with("programs", [format!("{PROGRAMS}/bench-{program}.c")])
    }

    /// The stock firmware.
    pub(super) fn firmware(name: &str, host: u8, settings: &[&str]) -> Self {
        let ip = format!("ip={}/16", address(host));
        Self::new(name, "firmware").with("config", [&[ip.as_str()], settings].concat())
    }

    /// JSON's strings, and its lists of them, are also TOML's.
    pub(super) fn with(self, key: &str, value: impl serde::Serialize) -> Self {
        Self(format!("{}{key} = {}\n", self.0, json!(value)))
    }

    pub(super) fn on(self, family: Family) -> Self {
        self.with("card.family", family.to_string())
    }

    pub(super) fn counted_by<'a>(self, counter: impl Into<Option<&'a Counter>>) -> Self {
        match counter.into() {
            Some(counter) => self.with("qemu", ["-plugin", &counter.plugin]),
            None => self,
        }
    }
}

impl<'a> Rig<'a> {
    pub(super) fn new(args: &'a Args) -> Result<Self> {
        if let Some(folder) = &args.profile {
            fs::create_dir_all(folder)
                .with_context(|| format!("cannot make {}", folder.display()))?;
        }
        Ok(Self {
            args,
            scratch: Scratch::new()?,
            counters: Cell::new(0),
            example: OnceCell::new(),
        })
    }

    /// `full`, or `quick` for the short pass.
    pub(super) fn size<T>(&self, full: T, quick: T) -> T {
        if self.args.quick { quick } else { full }
    }

    /// How many times each side runs.
    pub(super) fn runs(&self) -> usize {
        self.args.runs.map_or(self.size(5, 1), usize::from)
    }

    /// The ELF of kernel/x86/examples/bench.
    pub(super) fn example(&self) -> Result<&Path> {
        if self.example.get().is_none() {
            let _ = self.example.set(firmware::build_example("bench")?);
        }
        self.example.get().map(PathBuf::as_path).context("no ELF")
    }

    /// A node that does one of that example's jobs.
    pub(super) fn job(&self, name: &str, host: u8, job: &str, mode: &str) -> Result<Guest> {
        let settings = [&format!("name={job}")[..], &format!("mode={mode}")];
        Ok(Guest::firmware(name, host, &settings).with("kernel", self.example()?))
    }

    /// A node that only takes commands. It is that example too, which spares a link.
    pub(super) fn console(&self, name: &str, host: u8) -> Result<Guest> {
        self.job(name, host, "memory", "datagram")
    }

    pub(super) fn counter(&self) -> Result<Counter> {
        let name = format!("counter-{}", self.counters.replace(self.counters.get() + 1));
        Counter::new(&self.scratch.join(name), self.args.profile.is_some())
    }

    /// For a timed node, which is counted only to profile it.
    pub(super) fn profiler(&self) -> Result<Option<Counter>> {
        self.args
            .profile
            .as_ref()
            .map(|_| self.counter())
            .transpose()
    }

    /// Writes the listing `name`, if profiles were asked for.
    pub(super) fn profile(
        &self,
        name: &str,
        elf: &Path,
        units: usize,
        profile: impl FnOnce() -> Result<Profile>,
    ) -> Result<()> {
        let Some(folder) = &self.args.profile else {
            return Ok(());
        };
        let path = folder.join(name.replace(", ", "-").replace(' ', "-") + ".txt");
        fs::write(&path, profile()?.listing(elf, units)?)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// A lab whose time is measured.
    pub(super) fn timed_lab(&self, guests: impl IntoIterator<Item = Guest>) -> Result<Bench> {
        self.lab(guests, self.args.accel)
    }

    /// A lab whose instructions are counted, which only emulation can do.
    pub(super) fn counted_lab(&self, guests: impl IntoIterator<Item = Guest>) -> Result<Bench> {
        self.lab(guests, Accel::Tcg)
    }

    fn lab(&self, guests: impl IntoIterator<Item = Guest>, accel: Accel) -> Result<Bench> {
        let nodes: String = guests.into_iter().map(|guest| guest.0).collect();
        let path = project::root().join("the benchmark's lab");
        let spec = Spec::parse(&format!("version = 1\n{nodes}"), &path)?;
        let options = Options {
            accel,
            verbose: self.args.verbose,
            ..Options::default()
        };
        let qemu = Qemu::at_least(QEMU_MIN)?;
        Ok(Bench(Lab::switch_on_in(&qemu, &spec, &options)?))
    }
}

/// A lab in which whatever goes wrong is an error that shows the consoles.
pub(super) struct Bench(pub Lab);

impl Bench {
    fn checked<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| self.0.with_tails(error))
    }

    /// Runs a command that must succeed, and returns its output.
    pub(super) fn run(&mut self, node: &str, command: &str) -> Result<String> {
        self.run_showing(node, command, |_| {})
    }

    pub(super) fn run_showing(
        &mut self,
        node: &str,
        command: &str,
        show: impl FnMut(&str),
    ) -> Result<String> {
        let outcome = self
            .0
            .run_showing(node, command, TIMEOUT, show)
            .and_then(|outcome| {
                require(
                    outcome.succeeded,
                    format_args!("{node}: `{}` failed", command.trim()),
                )?;
                Ok(outcome.output)
            });
        self.checked(outcome)
    }

    /// The node's next line that has `text` in it.
    pub(super) fn line(&mut self, node: &str, text: &str) -> Result<String> {
        let pattern =
            regex_lite::Regex::new(&format!("{APP_FAILED}|{}", regex_lite::escape(text)))?;
        let line = self
            .0
            .wait_for(node, &pattern, TIMEOUT)
            .and_then(|outcome| {
                let line = outcome.output.lines().last().unwrap_or_default();
                require(
                    outcome.succeeded && !line.contains(APP_FAILED),
                    format_args!("{node} did not get as far as {text:?}"),
                )?;
                Ok(line.to_owned())
            });
        self.checked(line)
    }

    /// Waits until firmware nodes have their addresses.
    pub(super) fn await_addresses(&mut self, nodes: &[&str]) -> Result<()> {
        nodes
            .iter()
            .try_for_each(|node| self.run(node, "status --wait 100").map(drop))
    }

    /// Waits until jobs or servers have started.
    pub(super) fn await_ready(&mut self, nodes: &[&str]) -> Result<()> {
        nodes
            .iter()
            .try_for_each(|node| self.line(node, "bench: ready").map(drop))
    }

    /// Has the firmware `node` ask the job on `host` for a run.
    pub(super) fn start_job(&mut self, node: &str, host: u8) -> Result<()> {
        let command = format!(
            "echo {} --udp -p {START_PORT} -c 1 -s 8 -W 60 -q",
            address(host)
        );
        self.run(node, &command).map(drop)
    }

    /// The same, and waits until each of `ends` is done.
    pub(super) fn run_job(&mut self, node: &str, host: u8, ends: &[&str]) -> Result<()> {
        self.start_job(node, host)?;
        ends.iter()
            .try_for_each(|end| self.line(end, "bench: done").map(drop))
    }

    /// Brings a Linux node's interface up, with the largest MTU that `mode` allows.
    pub(super) fn link_up(&mut self, node: &str, host: u8, mode: &str) -> Result<()> {
        let (address, mtu) = (
            address(host),
            if mode == "connected" { "mtu 65520" } else { "" },
        );
        let script = format!(
            "set -e; ip link set ib0 down; echo {mode} > /sys/class/net/ib0/mode
            ip addr replace {address}/16 dev ib0; ip link set ib0 up {mtu}
            until grep -qx 1 /sys/class/net/ib0/carrier; do sleep 0.1; done"
        );
        self.run(node, &script).map(drop)
    }

    /// Starts a server on a Linux node.
    pub(super) fn serve(&mut self, node: &str, command: &str) -> Result<()> {
        self.run(node, &format!("{command} &"))?;
        self.await_ready(&[node])
    }

    /// Fails if a guest or the model has found anything wrong.
    pub(super) fn finish(mut self) -> Result<()> {
        let outcome = self.0.finish();
        self.checked(outcome)
    }
}

pub(super) fn require(holds: bool, otherwise: impl std::fmt::Display) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(Failure(otherwise.to_string()).into())
    }
}

/// The number after `label`.
pub(super) fn number(text: &str, label: &str) -> Result<f64> {
    let after = text
        .split_once(label)
        .and_then(|(_, rest)| rest.split_whitespace().next());
    let number = after.and_then(|word| word.parse().ok());
    number.ok_or_else(|| Failure(format!("no number follows {label:?} in {text:?}")).into())
}
