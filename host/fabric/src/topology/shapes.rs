//! Regular topologies of a given size. Their one-port adapters are `host1`, `host2` and so on, in
//! the order of their switches, on each switch's lowest ports.

use super::Topology;
use crate::PORTS_MAX;

/// A size that no topology can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "a topology needs a switch, and has at most {} nodes with 1 to {PORTS_MAX} ports each",
    Topology::NODES_MAX
)]
pub struct ShapeError;

impl Topology {
    /// `switch1`, `switch2` and so on in a loop, with `hosts_each` adapters on each. The port after
    /// those leads to the next switch, and the last port to the one before.
    pub fn ring(switches: u8, hosts_each: u8) -> Result<Self, ShapeError> {
        let mut file = File::default();
        let (onward, back) = (usize::from(hosts_each) + 1, usize::from(hosts_each) + 2);
        for number in 1..=switches {
            file.switch(&format!("switch{number}"), back, hosts_each);
            file.cable(onward, &format!("switch{}", number % switches + 1), back);
        }
        parse(file.finish())
    }

    /// Two levels: `leaf1` and so on, with `hosts_each` adapters and then a cable to each of
    /// `spine1` and so on. Port N of a spine leads to leaf N.
    pub fn fat_tree(leaves: u8, spines: u8, hosts_each: u8) -> Result<Self, ShapeError> {
        parse(Self::fat_tree_file(leaves, spines, hosts_each))
    }

    /// The same as the text of a file, unchecked.
    pub fn fat_tree_file(leaves: u8, spines: u8, hosts_each: u8) -> String {
        let mut file = File::default();
        let uplink = |spine| usize::from(hosts_each) + usize::from(spine);
        for leaf in 1..=leaves {
            file.switch(&format!("leaf{leaf}"), uplink(spines), hosts_each);
            for spine in 1..=spines {
                file.cable(uplink(spine), &format!("spine{spine}"), leaf.into());
            }
        }
        for spine in 1..=spines {
            file.switch(&format!("spine{spine}"), leaves.into(), 0);
        }
        file.finish()
    }
}

/// A topology file in the making, so that the parser's checks are the only ones.
#[derive(Default)]
struct File {
    text: String,
    hosts: usize,
}

impl File {
    fn switch(&mut self, name: &str, ports: usize, hosts: u8) {
        self.text += &format!("Switch {ports} \"{name}\"\n");
        for port in 1..=hosts {
            self.hosts += 1;
            self.cable(port.into(), &format!("host{}", self.hosts), 1);
        }
    }

    fn cable(&mut self, port: usize, peer: &str, peer_port: usize) {
        self.text += &format!("[{port}] \"{peer}\"[{peer_port}]\n");
    }

    fn finish(mut self) -> String {
        for host in 1..=self.hosts {
            self.text += &format!("Ca 1 \"host{host}\"\n");
        }
        self.text
    }
}

fn parse(text: String) -> Result<Topology, ShapeError> {
    Topology::parse(text).map_err(|_| ShapeError)
}
