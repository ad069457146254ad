//! A lab that is running. Every wait also watches for whatever must fail the lab at once: a
//! violation, a panic, an oops or a QEMU that has died.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ironband_model::CardId;

use super::console::Screen;
use super::control::{self, Cards, Control};
use super::file::{Kind, Sm};
use super::machine::Machine;
use super::network::{self, Function};
use super::node::{Ending, Node};
use super::spec::Spec;
use crate::Failure;
use crate::scratch::Scratch;
use crate::terminal::progress;
use crate::tools::qemu::{Accel, Qemu};
use crate::vfio_user::WorkClock;
use crate::vfio_user::{Server, World};

/// Generous: Linux takes ten seconds on idle cores, and minutes on crowded ones.
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
/// How often a wait looks at the rest of the lab.
const WATCH_INTERVAL: Duration = Duration::from_millis(200);
const VIOLATIONS_SHOWN_MAX: usize = 10;
const BANNER: &str = "Ironband ";

/// The flags of every command that boots guests.
#[derive(Clone, Default, clap::Args)]
pub(crate) struct Options {
    /// How QEMU runs the guests
    #[arg(long, value_enum, default_value_t)]
    pub accel: Accel,
    /// Write every packet to FILE, for Wireshark
    #[arg(long, value_name = "FILE")]
    pub pcap: Option<PathBuf>,
    /// Copy every node's console to standard error
    #[arg(short, long)]
    pub verbose: bool,
}

impl Options {
    /// Fails if the capture would replace one of the lab's files.
    pub(crate) fn check(&self, spec: &Spec) -> Result<()> {
        let pcap = self.pcap.as_ref();
        pcap.map_or(Ok(()), |pcap| spec.ensure_spared_by(pcap))
    }
}

pub(crate) struct Lab {
    // In the order of their end: the guests, their cards, their files.
    pub(super) nodes: Vec<Node>,
    /// By node, and then by card.
    cards: Vec<Vec<Vec<Function>>>,
    server: Server,
    _scratch: Scratch,
    watched: Instant,
    is_sound: bool,
}

impl Lab {
    /// Prepares what the nodes boot, and switches them on.
    pub(crate) fn switch_on(spec: &Spec, options: &Options) -> Result<Self> {
        Self::switch_on_in(&Qemu::find()?, spec, options)
    }

    /// The same, with a QEMU of the caller's choice.
    pub(crate) fn switch_on_in(qemu: &Qemu, spec: &Spec, options: &Options) -> Result<Self> {
        options.check(spec)?;
        let scratch = Scratch::new()?;
        let mut machines = Vec::new();
        for (index, node) in spec.nodes.iter().enumerate() {
            let machine =
                Machine::prepare(node, qemu, options.accel, &scratch.join(index.to_string()));
            machines.push(machine.with_context(|| format!("cannot prepare {}", node.name))?);
        }
        let fabric = network::fabric(spec.seed, spec.topology.as_ref(), spec.card_count());
        let server = Server::start(fabric, options.pcap.as_deref())?;
        let (mut cards, mut further) = (Vec::new(), spec.nodes.len()..);
        for (index, (node, machine)) in spec.nodes.iter().zip(&machines).enumerate() {
            // Each node's first card has the GUID of its place in the file, whatever others there are.
            let places = [index].into_iter().chain(further.by_ref());
            let mut own = Vec::new();
            for (slot, place) in node.slots.iter().cloned().zip(places) {
                let seed = spec.seed;
                let functions = server.with(move |world| slot.fill(world, place, seed))??;
                for (number, function) in functions.iter().enumerate() {
                    server.listen(function.card, &machine.socket(own.len(), number))?;
                }
                own.push(functions);
            }
            cards.push(own);
        }
        if spec.sm == Sm::Builtin {
            server.with(|world| control::set_sm(world, true))??;
        }
        let nodes = spec.nodes.iter().zip(machines);
        let nodes = nodes.map(|(node, machine)| Node::start(node, machine, options.verbose));
        Ok(Self {
            nodes: nodes.collect::<Result<_>>()?,
            cards,
            server,
            _scratch: scratch,
            watched: Instant::now(),
            is_sound: true,
        })
    }

    /// Waits until every node has its prompt.
    pub(crate) fn await_prompts(&mut self) -> Result<()> {
        let names: Vec<_> = self.nodes.iter().map(|node| node.name.as_str()).collect();
        let _progress = progress(format!("Booting {}", names.join(", ")));
        (0..self.nodes.len()).try_for_each(|index| self.await_boot(index))
    }

    fn await_boot(&mut self, index: usize) -> Result<()> {
        // `run=` commands hide the prompt, and may need the steps before they can finish.
        if self.nodes[index].after_script.is_some() {
            Ok(())
        } else {
            self.await_prompt(index, 0)?;
            let node = &self.nodes[index];
            node.check_boot().map_err(|trouble| trouble.on(&node.name))
        }
    }

    /// Waits until a firmware that shows no prompt has printed its banner, or has ended.
    pub(super) fn await_banner(&mut self, index: usize) -> Result<()> {
        let has_banner = |screen: &Screen| {
            let mut lines = screen.transcript.since(0);
            screen.closed || lines.any(|(_, line)| line.contains(BANNER))
        };
        if !self.wait(index, BOOT_TIMEOUT, has_banner)? {
            let name = &self.nodes[index].name;
            return Err(Failure(format!("{name} has no banner after {BOOT_TIMEOUT:?}")).into());
        }
        Ok(())
    }

    fn if_linux(&self, index: usize, job: fn(&mut World, CardId)) -> Result<()> {
        if self.nodes[index].kind != Kind::Linux {
            return Ok(());
        }
        let cards = self.functions_of(index);
        self.server
            .with(move |world| cards.into_iter().for_each(|card| job(world, card)))
    }

    /// Every function of every card of a node.
    fn functions_of(&self, index: usize) -> Vec<CardId> {
        self.cards[index]
            .iter()
            .flatten()
            .map(|function| function.card)
            .collect()
    }

    /// Waits for a prompt from line `start` on, or for the guest's end.
    pub(super) fn await_prompt(&mut self, index: usize, start: usize) -> Result<()> {
        let kind = self.nodes[index].kind;
        let ready = |screen: &Screen| screen.closed || Node::has_prompted(kind, screen, start);
        if !self.wait(index, BOOT_TIMEOUT, ready)? {
            let name = &self.nodes[index].name;
            return Err(Failure(format!("{name} has no prompt after {BOOT_TIMEOUT:?}")).into());
        }
        self.if_linux(index, network::release_links)
    }

    pub(super) fn index(&self, name: &str) -> Result<usize> {
        let index = self.nodes.iter().position(|node| node.name == name);
        index.with_context(|| format!("the lab has no node {name:?}"))
    }

    /// Runs `job` on the model and the first card of the node `name`.
    pub(crate) fn with_card<T: Send + 'static>(
        &self,
        name: &str,
        job: impl FnOnce(&mut World, CardId) -> T + Send + 'static,
    ) -> Result<T> {
        let card = self.functions_of(self.index(name)?)[0];
        self.server.with(move |world| job(world, card))
    }

    /// Damages `share` of the packets on the cables of the node `name`, as `errors` does.
    pub(crate) fn spoil_cables(&mut self, name: &str, share: f64) -> Result<()> {
        self.control(Control::errors(self.index(name)?, share))
    }

    /// How long the host's processors have worked for the node `name`.
    pub(crate) fn busy_time(&self, name: &str) -> Result<Duration> {
        self.nodes[self.index(name)?].console.busy_time()
    }

    pub(crate) fn model_clock(&self) -> WorkClock {
        self.server.work_clock()
    }

    /// Cuts a node's power, and returns the moment at which it came back. Only for Linux, whose
    /// links wait for that, does it wait for the prompt.
    pub(crate) fn switch_off_and_on(&mut self, name: &str) -> Result<Instant> {
        let index = self.index(name)?;
        self.nodes[index].console.kill();
        self.if_linux(index, network::hold_links)?;
        let now = Instant::now();
        self.nodes[index].power_cycle()?;
        if self.nodes[index].kind == Kind::Linux {
            self.await_boot(index)?;
        }
        Ok(now)
    }

    /// The features that each node has used, each after its card's family, with the node's kind.
    pub(crate) fn usage(&self) -> Result<Vec<(Kind, BTreeSet<String>)>> {
        let of = |node: &Node| Ok((node.kind, self.usage_of(node)?));
        self.nodes.iter().map(of).collect()
    }

    pub(crate) fn usage_by_name(&self) -> Result<BTreeMap<&str, BTreeSet<String>>> {
        let nodes = self.nodes.iter();
        nodes
            .map(|node| Ok((node.name.as_str(), self.usage_of(node)?)))
            .collect()
    }

    fn usage_of(&self, node: &Node) -> Result<BTreeSet<String>> {
        let cards = self.functions_of(self.index(&node.name)?);
        self.server.with(move |world| {
            let lines = |card| {
                let (family, lines) = (
                    world.card(card).config().family,
                    world.card(card).trace().lines(),
                );
                lines
                    .into_iter()
                    .map(move |line| format!("{family} {line}"))
            };
            cards.into_iter().flat_map(lines).collect()
        })
    }

    /// Fails if anything has gone wrong with the model or a guest.
    pub(crate) fn watch(&mut self) -> Result<()> {
        self.watched = Instant::now();
        self.inspect().inspect_err(|_| self.is_sound = false)
    }

    /// Whether [`watch`](Self::watch) has never failed.
    pub(crate) fn is_sound(&self) -> bool {
        self.is_sound
    }

    fn inspect(&mut self) -> Result<()> {
        let violations = self.server.with(World::take_violations)?;
        if !violations.is_empty() {
            let lines = violations
                .iter()
                .take(VIOLATIONS_SHOWN_MAX)
                .map(|violation| {
                    let index = (0..self.nodes.len())
                        .find(|&index| self.functions_of(index).contains(&violation.card));
                    let name = index.map_or("a node", |index| &self.nodes[index].name);
                    format!(
                        "{name}: model violation of rule {}: {}",
                        violation.rule, violation.detail
                    )
                });
            return Err(Failure(lines.collect::<Vec<_>>().join("\n")).into());
        }
        for node in &mut self.nodes {
            node.health().map_err(|trouble| trouble.on(&node.name))?;
        }
        Ok(())
    }

    /// A last look, which also fails on a failing verdict or an application's error that no step
    /// has expected.
    pub(crate) fn finish(&mut self) -> Result<()> {
        self.watch()?;
        for node in &mut self.nodes {
            let failure = node.console.screen().failures.take();
            if let Some(line) = failure.filter(|_| node.kind == Kind::Firmware) {
                return Err(Failure(format!("{}: {line}", node.name)).into());
            }
            if !node.ending_seen && matches!(node.health(), Ok(Some(Ending::FailingVerdict))) {
                return Err(Failure(format!("{} ended with a failing verdict", node.name)).into());
            }
        }
        Ok(())
    }

    /// Adds each node's last console lines to the report of a failure.
    pub(crate) fn with_tails(&self, error: anyhow::Error) -> anyhow::Error {
        if !error.is::<Failure>() {
            return error;
        }
        // The rest of a panic's report follows its first line.
        std::thread::sleep(WATCH_INTERVAL);
        let tails: String = self.nodes.iter().map(Node::tail).collect();
        Failure(format!("{error:#}\n{tails}").trim_end().to_owned()).into()
    }

    /// Waits until a node's screen satisfies `done`. False if `time` ran out or the guest ended.
    pub(super) fn wait(
        &mut self,
        index: usize,
        time: Duration,
        mut done: impl FnMut(&Screen) -> bool,
    ) -> Result<bool> {
        let started = Instant::now();
        loop {
            let screen = self.nodes[index].console.screen();
            let (done, closed, version) = (done(&screen), screen.closed, screen.version);
            drop(screen);
            if closed || self.watched.elapsed() >= WATCH_INTERVAL {
                self.watch()?;
            }
            let left = time.saturating_sub(started.elapsed());
            if done || closed || left.is_zero() {
                return Ok(done);
            }
            self.nodes[index]
                .console
                .wait(version, left.min(WATCH_INTERVAL));
        }
    }

    pub(crate) fn sleep(&mut self, time: Duration) -> Result<()> {
        let started = Instant::now();
        while let Some(left) = time.checked_sub(started.elapsed()) {
            std::thread::sleep(left.min(WATCH_INTERVAL));
            self.watch()?;
        }
        Ok(())
    }

    pub(crate) fn control(&mut self, control: Control) -> Result<()> {
        match control {
            Control::Sleep(time) => self.sleep(time),
            Control::Sm { running } => self
                .server
                .with(move |world| control::set_sm(world, running))?,
            Control::Drop(share) => self
                .server
                .with(move |world| control::set_ip_loss(world, share)),
            Control::Card(Cards { node, only }, change) => {
                let all = &self.cards[node];
                let functions = only.map_or_else(|| all.concat(), |card| all[card].clone());
                let apply = move |world: &mut World| {
                    for Function { card, port } in functions {
                        if let Some(change) =
                            port.map_or(Some(change), |port| change.for_function(port))
                        {
                            change.apply(world, card);
                        }
                    }
                };
                self.server.with(apply)
            }
            Control::Switch(switch, change) => {
                self.server.with(move |world| change.apply(world, switch))
            }
            Control::PowerCycle(index) => {
                self.watch()?;
                self.if_linux(index, network::hold_links)?;
                self.nodes[index].power_cycle()?;
                self.await_boot(index)
            }
        }
    }
}
