//! Where the built-in subnet manager runs, and how it is started, stopped and moved.

use super::{AdapterConfig, Fabric, NodeId, PortId, WiringError, directed};
use crate::Nanos;
use crate::link::Link;
use crate::mad::Mad;
use crate::mad::smp::{self, port_info};
use crate::packet::Packet;
use crate::sm::{MulticastGroup, Outgoing, SmConfig, SubnetManager};

const STANDBY_GUID: u64 = 0x0002_c903_00f1_0000;

#[derive(Default)]
pub(super) struct Manager {
    config: SmConfig,
    home: Option<PortId>,
    /// Where it ran before it last moved.
    standby: Option<PortId>,
    running: Option<SubnetManager>,
    starts: u32,
}

impl Manager {
    /// The subnet manager, if it runs on this port.
    pub fn at(&mut self, port: PortId) -> Option<&mut SubnetManager> {
        self.running.as_mut().filter(|_| self.home == Some(port))
    }

    pub fn deadline(&self) -> Option<Nanos> {
        self.running.as_ref()?.deadline()
    }
}

impl Fabric {
    /// Starts the built-in subnet manager, or restarts it: ports keep their LIDs, groups lose
    /// their members, and every port is asked to re-register.
    ///
    /// It runs on the first switch or, with none, on an idle adapter that has a cable.
    pub fn start_sm(&mut self, now: Nanos) -> Result<(), WiringError> {
        self.set_time(now);
        let home = self
            .manager
            .home
            .or_else(|| self.sm_homes().next())
            .ok_or(WiringError::NoPlaceForSm)?;
        self.manager.home = Some(home);
        self.manager.starts += 1;
        self.manager.running = Some(SubnetManager::new(
            self.manager.config.clone(),
            self.manager.starts,
        ));
        self.advertise_sm(true);
        Ok(())
    }

    /// Stops it. Ports stay active and switches keep their tables.
    pub fn stop_sm(&mut self, now: Nanos) {
        self.set_time(now);
        self.manager.running = None;
        self.advertise_sm(false);
    }

    /// Stops it, and starts one at another LID, as when a standby takes over. The next move goes
    /// back. With no other switch or idle adapter to run on, one is plugged in.
    pub fn move_sm(&mut self, now: Nanos) -> Result<(), WiringError> {
        let old = self.manager.home.or_else(|| self.sm_homes().next());
        let known = self
            .manager
            .standby
            .or_else(|| self.sm_homes().find(|&home| Some(home) != old));
        let new = match known {
            Some(home) => home,
            None => self.add_standby(now)?,
        };
        self.stop_sm(now);
        (self.manager.home, self.manager.standby) = (Some(new), old);
        self.start_sm(now)
    }

    fn add_standby(&mut self, now: Nanos) -> Result<PortId, WiringError> {
        let free = self.free_port().ok_or(WiringError::NoPlaceForSm)?;
        let description = "standby subnet manager".to_owned();
        let id = self.add_idle_adapter(AdapterConfig {
            description,
            ..AdapterConfig::new(STANDBY_GUID)
        });
        self.cable(now, (id, 1), free, Link::default())?;
        Ok((id, 1))
    }

    fn sm_homes(&self) -> impl Iterator<Item = PortId> {
        let cabled = |id: NodeId| {
            let mut ports = 1..=self.nodes[id.0].agent.port_count();
            Some((id, ports.find(|&port| self.peer(id, port).is_some())?))
        };
        self.switches()
            .map(|id| (id, 0))
            .chain(self.idle_adapters().filter_map(cabled))
    }

    fn advertise_sm(&mut self, running: bool) {
        let Some((node, port)) = self.manager.home else {
            return;
        };
        let others =
            self.port(node, port).map_or(0, |port| port.capabilities()) & !port_info::IS_SM;
        self.nodes[node.0].agent.set_capabilities(
            port,
            if running {
                others | port_info::IS_SM
            } else {
                others
            },
        );
        self.settle(node);
    }

    /// Changes the policy, which outlives restarts. A running subnet manager sweeps at once.
    pub fn configure_sm(&mut self, now: Nanos, change: impl FnOnce(&mut SmConfig)) {
        self.set_time(now);
        change(&mut self.manager.config);
        if let Some(running) = &mut self.manager.running {
            running.configure(self.manager.config.clone());
        }
    }

    /// The node and port that the subnet manager is running on.
    pub fn sm_port(&self) -> Option<(NodeId, u8)> {
        self.manager.running.as_ref().and(self.manager.home)
    }

    /// Whether it is running, and its last sweep set up every port that it found.
    pub fn sm_is_settled(&self) -> bool {
        self.manager
            .running
            .as_ref()
            .is_some_and(SubnetManager::is_settled)
    }

    /// The groups that it knows.
    pub fn multicast_groups(&self) -> Vec<MulticastGroup> {
        self.manager
            .running
            .as_ref()
            .map(SubnetManager::groups)
            .unwrap_or_default()
    }

    /// Lets the subnet manager do what is due, and says whether there was anything.
    pub(super) fn run_manager(&mut self) -> bool {
        let (Some(home), Some(running)) = (self.manager.home, &mut self.manager.running) else {
            return false;
        };
        if running.deadline().is_none_or(|due| due > self.now) {
            return false;
        }
        for outgoing in running.poll(self.now) {
            match outgoing {
                Outgoing::Routed(headers, mad) => self.transmit(home, Packet::new(&headers, &mad)),
                Outgoing::Directed(smp) => self.send_directed(home, smp),
            }
        }
        true
    }

    fn send_directed(&mut self, from: PortId, mut smp: Mad) {
        if smp::HOP_COUNT.get(&smp) == 0 {
            return self.deliver(from, directed::packet(&smp));
        }
        // A switch's port 0 is before the first link, and an adapter's port is on it.
        smp::HOP_POINTER.set(&mut smp, (from.1 != 0).into());
        self.transmit(from, directed::packet(&smp));
    }
}
