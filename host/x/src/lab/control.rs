//! The commands that a step can give the fabric.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ironband_fabric::{CmMessage, Fabric, Faults, Link, NodeId};
use ironband_model::{CardId, Fault};

use super::file::Seconds;
use crate::vfio_user::World;

const USAGE: &str = "link NODE[:CARD] down|up|1xSDR [PORT], errors NODE[:CARD] PERCENT [PORT], \
    power-cycle NODE, fatal NODE[:CARD], sm stop|start, drop PERCENT, \
    drop-next NODE[:CARD] MESSAGE and sleep SECONDS";
/// Names the switch of a fabric that has only one.
const ONLY_SWITCH: &str = "switch";

/// Nodes are given by their place in the lab.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Control {
    PowerCycle(usize),
    Sleep(Duration),
    Card(Cards, CardChange),
    Switch(NodeId, CableChange),
    Sm {
        running: bool,
    },
    /// The share of IP packets to lose, from 0 to 1.
    Drop(f64),
}

/// A node's cards, or only one of them, counted from 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cards {
    pub(super) node: usize,
    pub(super) only: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CardChange {
    Cable(CableChange),
    Fatal,
    DropNext(CmMessage),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CableChange {
    /// With no port, all.
    port: Option<u8>,
    to: CableState,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum CableState {
    Connected(bool),
    Carrying(Link),
    /// The share of packets to damage, from 0 to 1.
    Damaging(f64),
}

/// A percentage, as a share from 0 to 1.
pub(crate) fn parse_percent(text: &str) -> Result<f64> {
    let percent = text.trim_end_matches('%').parse::<f64>().ok();
    let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
    Ok(percent.with_context(|| format!("{text:?} is not a percentage from 0 to 100"))? / 100.0)
}

impl Control {
    /// `errors`, for all the cables of a node.
    pub(super) fn errors(node: usize, share: f64) -> Self {
        let (port, to) = (None, CableState::Damaging(share));
        let cards = Cards { node, only: None };
        Self::Card(cards, CardChange::Cable(CableChange { port, to }))
    }

    /// `nodes` has each node's name, and how many cards it has. `fabric` is cabled as the lab's
    /// will be.
    pub(super) fn parse(line: &str, nodes: &[(&str, usize)], fabric: &Fabric) -> Result<Self> {
        let names: Vec<_> = nodes.iter().map(|&(name, _)| name).collect();
        let node = |name: &str| {
            let place = names.iter().position(|&node| node == name);
            place.with_context(|| format!("{name:?} is not one of the nodes: {}", names.join(", ")))
        };
        let cards = |word: &str| -> Result<Cards> {
            let Some((name, number)) = word.split_once(':') else {
                return node(word).map(|node| Cards { node, only: None });
            };
            let node = node(name)?;
            let count = nodes[node].1;
            let number = number.parse().ok().filter(|n| (1..=count).contains(n));
            let number = number.with_context(|| {
                format!("{word:?} is no card: {name} has {count}, counted from 1")
            })?;
            Ok(Cards {
                node,
                only: Some(number - 1),
            })
        };
        let cable = |word: &str, to, port: &[&str]| -> Result<Self> {
            let is_node = names.contains(&word.split(':').next().unwrap_or(word));
            if is_node {
                let port = match port {
                    [] => None,
                    ["1"] => Some(1),
                    ["2"] => Some(2),
                    _ => bail!("the port is 1 or 2"),
                };
                return Ok(Self::Card(
                    cards(word)?,
                    CardChange::Cable(CableChange { port, to }),
                ));
            }
            let switch = find_switch(fabric, word).with_context(|| {
                format!(
                    "{word:?} is not a switch, or one of the nodes: {}",
                    names.join(", ")
                )
            })?;
            let port = cabled_port(fabric, switch, port)?;
            Ok(Self::Switch(switch, CableChange { port, to }))
        };
        Ok(match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["link", name, state @ ("down" | "up"), ref port @ ..] => {
                cable(name, CableState::Connected(state == "up"), port)?
            }
            ["link", name, link, ref port @ ..] => {
                let link = link
                    .parse()
                    .map_err(|error| anyhow!("{error}; or give down or up"))?;
                cable(name, CableState::Carrying(link), port)?
            }
            ["errors", name, percent, ref port @ ..] => {
                cable(name, CableState::Damaging(parse_percent(percent)?), port)?
            }
            ["power-cycle", name] => Self::PowerCycle(node(name)?),
            ["fatal", name] => Self::Card(cards(name)?, CardChange::Fatal),
            ["sm", state @ ("stop" | "start")] => Self::Sm {
                running: state == "start",
            },
            ["drop", percent] => Self::Drop(parse_percent(percent)?),
            ["drop-next", name, message] => {
                Self::Card(cards(name)?, CardChange::DropNext(message.parse()?))
            }
            ["sleep", seconds] => {
                let number = seconds.parse::<f64>();
                let number =
                    number.map_err(|_| anyhow!("{seconds:?} is not a number of seconds"))?;
                Self::Sleep(Seconds::try_from(number).map_err(anyhow::Error::msg)?.0)
            }
            _ => bail!("{line:?} is not a fabric command; they are {USAGE}"),
        })
    }
}

fn find_switch(fabric: &Fabric, name: &str) -> Option<NodeId> {
    let is_only = name == ONLY_SWITCH && fabric.switches().count() == 1;
    fabric
        .find_switch(name)
        .or(fabric.switches().find(|_| is_only))
}

/// The port of a switch that `words` name, if they name one.
fn cabled_port(fabric: &Fabric, switch: NodeId, words: &[&str]) -> Result<Option<u8>> {
    if words.is_empty() {
        return Ok(None);
    }
    let text = words.join(" ");
    let port = text
        .parse()
        .ok()
        .filter(|&port| fabric.peer(switch, port).is_some());
    ensure!(port.is_some(), "the switch has no cable in port {text:?}");
    Ok(port)
}

impl CableChange {
    pub(super) fn apply(self, world: &mut World, node: NodeId) {
        let (now, fabric) = (world.now(), world.fabric_mut());
        let ports = self
            .port
            .map_or(1..=fabric.port_count(node), |port| port..=port);
        for port in ports {
            match self.to {
                CableState::Connected(up) => fabric.set_link_up(now, node, port, up),
                CableState::Carrying(link) => fabric.set_link(now, node, port, link),
                CableState::Damaging(share) => fabric.set_errors(node, port, share),
            }
        }
    }
}

impl CardChange {
    /// What this means to the PCI function that stands for a card's `port`, if anything.
    pub(super) fn for_function(self, port: u8) -> Option<Self> {
        let Self::Cable(change) = self else {
            return Some(self);
        };
        let is_meant = change.port.is_none_or(|only| only == port);
        is_meant.then_some(Self::Cable(CableChange {
            port: None,
            ..change
        }))
    }

    pub(super) fn apply(self, world: &mut World, card: CardId) {
        let adapter = world.adapter(card);
        match self {
            Self::Cable(change) => change.apply(world, adapter),
            Self::Fatal => world.inject(card, Fault::Fatal),
            Self::DropNext(message) => world.fabric_mut().drop_next(adapter, message),
        }
    }
}

pub(crate) fn set_sm(world: &mut World, running: bool) -> Result<()> {
    let now = world.now();
    if running {
        world
            .fabric_mut()
            .start_sm(now)
            .context("cannot start the subnet manager")?;
    } else {
        world.fabric_mut().stop_sm(now);
    }
    Ok(())
}

pub(super) fn set_ip_loss(world: &mut World, ip_loss: f64) {
    let faults = world.fabric().faults();
    world.fabric_mut().set_faults(Faults { ip_loss, ..faults });
}

#[cfg(test)]
mod tests {
    use ironband_fabric::Topology;

    use super::*;

    #[test]
    fn a_cable_is_named_by_a_node_or_by_a_switch() {
        let mut world = World::new(Fabric::from_topology(0, &Topology::ring(2, 1).unwrap()));
        let parse = |line, world: &World| Control::parse(line, &[("fw", 1)], world.fabric());
        let (port, to) = (Some(2), CableState::Damaging(0.01));
        let cards = Cards {
            node: 0,
            only: None,
        };
        let errors = Control::Card(cards, CardChange::Cable(CableChange { port, to }));
        assert_eq!(parse("errors fw 1 2", &world).unwrap(), errors);

        let Control::Switch(switch, change) = parse("link switch2 1xSDR 3", &world).unwrap() else {
            panic!("switch2 is a switch");
        };
        change.apply(&mut world, switch);
        let link = |port| world.fabric().port(switch, port).unwrap().link().unwrap();
        assert_eq!(
            [2, 3].map(|port| link(port).to_string()),
            ["4xFDR", "1xSDR"]
        );

        for (line, cause) in [
            ("link switch 1xSDR", "not a switch"),
            ("link switch1 3xSDR", "down or up"),
            ("errors switch1 1 4", "no cable in port"),
            ("errors fw 101", "percentage"),
            ("errors fw 1 3", "1 or 2"),
        ] {
            let error = parse(line, &world).unwrap_err().to_string();
            assert!(error.contains(cause), "{line}: {error}");
        }
        let plain = World::new(Fabric::with_switch(0, 4));
        assert!(matches!(
            parse("errors switch 5", &plain),
            Ok(Control::Switch(..))
        ));
    }

    #[test]
    fn a_command_names_all_of_a_nodes_cards_or_one() {
        let parse = |line| Control::parse(line, &[("host", 1), ("fw", 2)], &Fabric::new(0));
        let fatal = |only| Control::Card(Cards { node: 1, only }, CardChange::Fatal);
        assert_eq!(parse("fatal fw").unwrap(), fatal(None));
        assert_eq!(parse("fatal fw:2").unwrap(), fatal(Some(1)));
        for line in ["fatal fw:0", "fatal fw:3", "link host:2 down", "fatal fw:"] {
            assert!(
                parse(line).unwrap_err().to_string().contains("is no card"),
                "{line}"
            );
        }
    }
}
