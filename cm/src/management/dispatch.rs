//! Takes each MAD to its layer, and each queued one to its QP. QP0 and QP1 share one path, which
//! SMPs for the sending port itself join without reaching the wire.

use ironband_hca::Id;
use ironband_hca::ib::Lid;
use ironband_hca::verbs::Completion;

use super::{BUDGET, Management};
use crate::agent::sma::{Requester, forward_trap, is_for_card};
use crate::connection::listener::IsOurs;
use crate::context::TransactionOwner;
use crate::sa::is_busy;
use crate::transaction::{Outgoing, Queue, Ticket, Transaction};
use crate::transport::address::Received;
use crate::transport::qp::MadQpId;
use crate::transport::qps::{Datagram, Outcome};
use crate::wire::directed::{self, DirectedRoute};
use crate::wire::mad::{MadHeader, class, method};

impl<'m> Management<'m> {
    pub(super) fn poll(&mut self, qp: MadQpId, is_ours: IsOurs) {
        let mut completions = heapless::Vec::<Completion<'m>, BUDGET>::new();
        self.transport.poll(qp, completions.as_mut_view());
        for completion in completions {
            let (now, counters) = (self.context.now, &mut self.context.counters);
            match self.transport.complete(qp, completion, now, counters) {
                Some(Outcome::Received(datagram)) => self.receive(qp, datagram, is_ours),
                Some(Outcome::Sent(ticket)) => self.on_sent(ticket),
                Some(Outcome::Flushed(ticket)) => self.context.transactions.flushed(ticket),
                Some(Outcome::Failed(ticket)) => self.on_unsendable(ticket),
                None => {}
            }
        }
        self.transport.post_receives(qp);
    }

    fn on_sent(&mut self, ticket: Ticket) {
        if let Some(TransactionOwner::Exchange(id)) = self.context.transactions.sent(ticket) {
            self.agents.exchanges.on_sent(&mut self.context, id);
        }
    }

    fn on_unsendable(&mut self, ticket: Ticket) {
        self.context.counters.mad_dropped_unsendable += 1;
        self.context.transactions.lost(ticket);
    }

    fn receive(&mut self, qp: MadQpId, datagram: Datagram<'m>, is_ours: IsOurs) {
        let (context, port) = (&mut self.context, qp.port());
        context.counters.mad_received += 1;
        let Some(mut received) =
            Received::parse(context.verbs, port, &datagram.origin, &datagram.buffer)
                .filter(|received| received.header.is_smp() == qp.is_smi())
        else {
            return context.counters.mad_dropped_malformed += 1;
        };
        let header = received.header;
        if qp.is_smi()
            && let Some(info) = context.verbs.port(port)
        {
            self.unconfigured[usize::from(port.0 - 1)].on_smp(&header, info.state, context.now);
        }
        match header.class {
            class::SUBNET_DIRECTED if !self.end_route(&mut received) => {
                self.context.counters.sma_dropped_route += 1;
            }
            // The card hands its own traps to the driver, as if from LID 0.
            class::SUBNET if header.method == method::TRAP && received.from.lid == Lid(0) => {
                self.on_card_trap(&received);
            }
            _ => self.dispatch(&received, Some(datagram), is_ours),
        }
    }

    /// False if the SMP is to be dropped. A route that ends with a LID-routed part is served only
    /// on a port that has a subnet agent.
    fn end_route(&self, smp: &mut Received) -> bool {
        let ends_by_lid = DirectedRoute::read(&smp.mad).is_past_end();
        let ends_here = (!ends_by_lid || self.agents.has_subnet_agent(smp.port))
            && directed::arrive(&mut smp.mad, smp.port);
        smp.header = MadHeader::read(&smp.mad);
        ends_here
    }

    /// The trap is for the master subnet manager, even if one that stands by runs here.
    fn on_card_trap(&mut self, trap: &Received) {
        let info = self.context.verbs.port(trap.port);
        let has_other_master = info.is_some_and(|info| ![Lid(0), info.lid].contains(&info.sm_lid));
        if self.agents.has_subnet_agent(trap.port) && !has_other_master {
            self.agents.receive(&mut self.context, trap, None);
        } else {
            forward_trap(&mut self.context, trap);
        }
    }

    /// `datagram` is `None` for a MAD from this port's own agents.
    fn dispatch(&mut self, received: &Received, datagram: Option<Datagram<'m>>, is_ours: IsOurs) {
        let (context, header) = (&mut self.context, &received.header);
        if header.class == class::CM {
            self.connections.receive(context, received, is_ours);
        } else if (header.is_response() || header.method == method::TRAP_REPRESS)
            && let Some((transaction, owner)) = context.transactions.find_request(received)
        {
            self.on_response(received, transaction, owner);
        } else if is_for_card(header) {
            match datagram {
                Some(datagram) => self.sma.ask_card(context, received, datagram),
                None => {
                    let buffer = self.transport.take_smp_buffer();
                    self.sma.ask_card_locally(context, received, buffer);
                }
            }
        } else if !self.sma.answer_ping(context, received) {
            self.agents.receive(context, received, None);
        }
    }

    fn on_response(
        &mut self,
        response: &Received,
        transaction: Id<Transaction>,
        owner: Option<TransactionOwner>,
    ) {
        let context = &mut self.context;
        match owner {
            Some(TransactionOwner::Path(id)) => self.paths.on_response(context, id, &response.mad),
            Some(TransactionOwner::Membership(id)) => {
                self.groups.on_response(context, id, &response.mad);
            }
            // The last try's answer stands, whatever it is.
            Some(TransactionOwner::Exchange(id))
                if self.agents.exchanges.is_table_query(id)
                    && is_busy(&response.header)
                    && context.transactions.will_retry(transaction) => {}
            Some(TransactionOwner::Exchange(id)) => {
                self.agents.receive(context, response, Some(id));
            }
            // The CM finds its end points by communication id, so its messages never come here.
            Some(TransactionOwner::Connection(_)) => {}
            None => context.transactions.cancel(transaction),
        }
    }

    fn can_send(&self, queue: Queue) -> bool {
        self.context.transactions.has_queued(queue)
            && match queue {
                Queue::Qp(qp) => self.transport.has_room(qp),
                Queue::LocalRequests => self.sma.has_room(Requester::Local),
                Queue::LocalResponses => true,
            }
    }

    /// Local SMPs come first, since they may draw replies for the other queues.
    fn queues(&self) -> impl Iterator<Item = Queue> + use<> {
        let local = [Queue::LocalRequests, Queue::LocalResponses];
        local
            .into_iter()
            .chain(self.transport.queues().map(Queue::Qp))
    }

    pub(super) fn can_send_any(&self) -> bool {
        self.context.transactions.has_any_queued()
            && self.queues().any(|queue| self.can_send(queue))
    }

    /// Sends what is queued: as much as each QP has room for, and a budget of local SMPs.
    pub(super) fn send_queued(&mut self, is_ours: IsOurs) {
        for queue in self.queues() {
            if !self.context.transactions.has_any_queued() {
                break;
            }
            let mut local_left = BUDGET;
            while local_left > 0
                && self.can_send(queue)
                && let Some(outgoing) = self.context.transactions.next_queued(queue)
            {
                let Outgoing {
                    ticket,
                    port,
                    to,
                    mad,
                } = outgoing;
                let local = match queue {
                    Queue::Qp(_) => Received::looped(self.context.verbs, port, &to, &mad),
                    _ => Some(Received::local(port, mad)),
                };
                if let Some(received) = local {
                    local_left -= 1;
                    self.on_sent(ticket);
                    self.dispatch(&received, None, is_ours);
                } else if self.transport.post(port, &to, &mad, ticket).is_ok() {
                    self.context.counters.mad_sent += 1;
                } else {
                    self.on_unsendable(ticket);
                }
            }
        }
    }
}
