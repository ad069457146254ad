//! `Management`'s part in the DPC: events, timers, and the next deadline.

use core::fmt::Write;
use core::net::IpAddr;

use ironband_hca::Instant;
use ironband_hca::ib::Port;
use ironband_hca::verbs::Event;

use super::unconfigured::Unconfigured;
use super::{BUDGET, Management, Phase};
use crate::agent::exchange::MadError;
use crate::agent::sma::NAME_LEN;
use crate::connection::listener::IsOurs;
use crate::context::TransactionOwner;

impl Management<'_> {
    /// Takes every event of the driver's, whoever it is for.
    pub fn on_event(&mut self, event: &Event, now: Instant) {
        let context = &mut self.context;
        context.now = now;
        let flushed = |ticket| context.transactions.flushed(ticket);
        self.transport
            .on_event(event, now, &mut context.counters, flushed);
        match *event {
            Event::Qp(tag, event) => self.connections.on_qp_event(context, tag, event),
            Event::DeviceUp => {
                self.name_by_default();
                for port in self.context.ports() {
                    self.on_port_state(port);
                    self.on_port_changed(Some(port));
                }
            }
            Event::PortChanged { port, changes } => {
                if changes.state {
                    self.on_port_state(port);
                }
                self.on_port_changed(Some(port));
            }
            Event::DeviceLost(_) => {
                self.unconfigured.fill(Unconfigured::default());
                self.sma.clear();
                self.connections.on_device_lost(context);
                self.agents
                    .exchanges
                    .fail_all(context, None, MadError::DeviceLost);
                self.on_port_changed(None);
            }
            _ => {}
        }
    }

    fn on_port_state(&mut self, port: Port) {
        let context = &mut self.context;
        // Such a link does not follow QP0, and the subnet manager's interest in it cannot be seen.
        if context.verbs.info().is_some_and(|card| card.self_managed) {
            return;
        }
        if let Some(info) = context.verbs.port(port)
            && let Some(wait) = self
                .unconfigured
                .get_mut(usize::from(port.0).wrapping_sub(1))
        {
            wait.on_state(info.state, context.now, &mut context.random);
        }
    }

    /// `None` means that the card is lost.
    fn on_port_changed(&mut self, port: Option<Port>) {
        self.groups.on_port_changed(&mut self.context, port);
        self.paths.on_port_changed(&mut self.context, port);
    }

    /// For calls between steps, whose timers count from this.
    pub fn set_time(&mut self, now: Instant) {
        self.context.now = now;
    }

    /// [`Self::step_with`] for a node with no IP layer to ask, which answers for any address.
    pub fn step(&mut self, now: Instant) -> bool {
        self.step_with(now, &|_, _| true)
    }

    /// Receives, runs timers and sends, within a budget. True if it did anything, in which case
    /// there may be more. `is_ours` knows each port's IP addresses: see [`Offer::Datagrams`].
    ///
    /// [`Offer::Datagrams`]: crate::Offer::Datagrams
    pub fn step_with(&mut self, now: Instant, is_ours: &dyn Fn(Port, IpAddr) -> bool) -> bool {
        self.context.now = now;
        let answered = self.sma.expects_reply() && self.sma.step(&mut self.context);
        if !answered && self.deadline().is_none_or(|due| due > now) {
            return false;
        }
        self.work(now, is_ours);
        true
    }

    fn work(&mut self, now: Instant, is_ours: IsOurs) {
        // Answers to an application's own queries must not take the room of the requests to come.
        self.sma.step(&mut self.context);
        self.transport.open_due(now, &mut self.context.counters);
        let mut polled = None;
        while let Some(qp) = self.transport.next_to_poll(polled) {
            self.poll(qp, is_ours);
            polled = Some(qp);
        }
        self.run_timers();
        self.send_queued(is_ours);
        if self.drain_deadline().is_some_and(|due| due <= now) {
            self.stop();
        }
    }

    /// Until when the port may be down only because it was restarted for want of a subnet manager.
    pub fn training_deadline(&self, port: Port) -> Option<Instant> {
        let index = usize::from(port.0).checked_sub(1)?;
        self.unconfigured.get(index)?.training_deadline()
    }

    fn restart_deadline(&self) -> Option<Instant> {
        let deadlines = self.unconfigured.iter().filter_map(Unconfigured::deadline);
        deadlines.min()
    }

    /// When [`Self::step_with`] next has work, apart from what events bring.
    pub fn deadline(&self) -> Option<Instant> {
        let now = self.context.now;
        (self.context.transactions.deadline())
            .min(self.connections.deadline())
            .or_earlier(self.transport.deadline(now))
            .or_earlier(self.can_send_any().then_some(now))
            .or_earlier(self.agents.deadline())
            .or_earlier(self.drain_deadline())
            .or_earlier(self.restart_deadline())
            .if_ever()
    }

    fn run_timers(&mut self) {
        let context = &mut self.context;
        for _ in 0..BUDGET {
            match context
                .transactions
                .next_timed_out(context.now, &mut context.counters)
            {
                Some(TransactionOwner::Path(id)) => self.paths.on_timeout(context, id),
                Some(TransactionOwner::Membership(id)) => self.groups.on_timeout(context, id),
                Some(TransactionOwner::Exchange(id)) => {
                    self.agents.exchanges.on_timeout(context, id)
                }
                Some(TransactionOwner::Connection(id)) => self.connections.on_timeout(context, id),
                None => break,
            }
        }
        self.connections.expire(context, BUDGET);
        self.agents.expire(context, context.now);
        for (port, wait) in context.ports().zip(&mut *self.unconfigured) {
            let is_sm = self.agents.configures(port);
            if wait.expire(context.now, &mut context.random, is_sm) {
                context.counters.sma_link_restarts += 1;
                self.transport.restart_link(port, context.now);
            }
        }
    }

    fn name_by_default(&mut self) {
        let mut name = heapless::String::<NAME_LEN>::new();
        if let Some(device) = self.context.verbs.info().filter(|_| !self.sma.has_name())
            && write!(name, "ironband {}", device.node_guid).is_ok()
        {
            self.set_name(&name);
        }
    }

    fn drain_deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Draining { .. } if self.is_drained() => Some(self.context.now),
            Phase::Draining { until } => Some(until),
            _ => None,
        }
    }

    /// True if every MAD that can leave has left.
    fn is_drained(&self) -> bool {
        !(self.transport.holds_sends() || self.can_send_any() || self.sma.is_busy())
    }

    fn stop(&mut self) {
        self.phase = Phase::Stopped;
        self.transport.stop();
        self.sma.clear();
        self.connections.discard_lingering(&mut self.context);
        self.agents
            .expire(&mut self.context, Instant::from_micros(u64::MAX));
        self.context.transactions.cancel_all();
    }
}
