//! What every protocol in this crate works with: the time, the port view, transactions and owners.

use ironband_hca::ib::{Pkey, Port};
use ironband_hca::verbs::{DeviceState, PortInfo, PortState, Verbs};
use ironband_hca::{Instant, Random};

use crate::Error;
use crate::clients::Clients;
use crate::counters::Counters;
use crate::mad::MadAddress;
use crate::mad::transaction::{Budget, Transactions};
use crate::wire::mad::Mad;

pub(crate) struct Context<'m> {
    pub verbs: &'m dyn Verbs<'m>,
    /// The time of the latest step or event.
    pub now: Instant,
    pub random: Random,
    pub counters: Counters,
    pub clients: Clients<'m>,
    pub transactions: Transactions<'m>,
}

impl Context<'_> {
    pub fn active_port(&self, port: Port) -> Result<PortInfo, Error> {
        self.verbs
            .port(port)
            .filter(|info| info.state == PortState::Active)
            .filter(|_| self.verbs.state() == DeviceState::Up)
            .ok_or(Error::PortDown(port))
    }

    /// Whether `port` can send in `pkey`'s partition just now.
    pub fn check_partition(&self, port: Port, pkey: Pkey) -> Result<(), Error> {
        self.active_port(port)?;
        self.find_pkey(port, pkey)
            .map(|_| ())
            .ok_or(Error::NoPartition(pkey))
    }

    /// The slot that holds `wanted`'s partition, and the key in it. Full membership is preferred.
    pub fn find_pkey(&self, port: Port, wanted: Pkey) -> Option<(u16, Pkey)> {
        let mut held = (0..=u16::MAX)
            .map_while(|index| Some((index, self.verbs.pkey(port, index)?)))
            .filter(|(_, pkey)| pkey.partition() == wanted.partition() && pkey.partition() != 0);
        let first = held.next()?;
        if first.1.is_full_member() {
            return Some(first);
        }
        held.find(|(_, pkey)| pkey.is_full_member()).or(Some(first))
    }

    /// Sends `mad` once. If `budget` is spent it is dropped and counted, as the wire might drop it.
    pub fn send_once(&mut self, budget: Budget, port: Port, to: &MadAddress, mad: &Mad) {
        if !self.transactions.send_once(budget, port, to, mad, self.now) {
            self.counters.mad_dropped_queue_full += 1;
        }
    }
}
