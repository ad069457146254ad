//! The one layer that queues, matches, retries, times out and cancels MADs. It does no I/O.
//!
//! Cancelling is immediate and reports nothing. What the card still holds of a cancelled or
//! reloaded transaction carries a [`Ticket`] that no longer matches, so its completion acts on
//! nothing.

use ironband_hca::ib::{Lid, Port, Qpn};
use ironband_hca::{Arena, Deadlines, Duration, Id, Instant, OutOfMemory, Pool, PoolFull, Usage};

use crate::counters::Counters;
use crate::limits::{Limits, QPS_PER_PORT};
use crate::list::{Links, List};
use crate::transport::address::{MadAddress, Received};
use crate::transport::qp::MadQpId;
use crate::wire::directed::DirectedRoute;
use crate::wire::mad::{Mad, MadHeader, class, method};

/// How long a MAD that expects no response may wait for the card.
const SEND_TIMEOUT: Duration = Duration::from_secs(2);
const SMA_BUDGET: usize = 32;
const STATELESS_BUDGET: usize = 64;

/// How long to wait for a response, and how often to send again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    pub timeout: Duration,
    pub retries: u8,
}

/// MADs that nobody waits for have separate budgets, so a flood of one kind leaves the others room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Budget {
    /// The subnet management agent's replies.
    Sma,
    /// Replies that belong to no connection or agent.
    Stateless,
    /// The rest: RTUs, DREPs, RMPP's ACKs and the like.
    Protocol,
}

/// Where a MAD waits for its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    /// MADs for the sending port itself, which wait for room at the card's agent.
    LocalRequests,
    /// Their responses, which must not wait behind them.
    LocalResponses,
    Qp(MadQpId),
}

impl Queue {
    const LOCAL_COUNT: usize = 2;

    fn of(port: Port, to: &MadAddress, mad: &Mad) -> Self {
        let header = MadHeader::read(mad);
        let is_local = *to == MadAddress::CARD
            || to.qpn == Qpn::SMI
                && match header.class {
                    class::SUBNET_DIRECTED => DirectedRoute::read(mad).is_local(),
                    // The card's own traps come from LID 0.
                    _ => to.lid == Lid(0) && header.method == method::TRAP_REPRESS,
                };
        match (is_local, header.is_response()) {
            (true, false) => Self::LocalRequests,
            (true, true) => Self::LocalResponses,
            (false, _) => Self::Qp(MadQpId::towards(port, to.qpn)),
        }
    }

    fn index(self) -> usize {
        match self {
            Self::LocalRequests => 0,
            Self::LocalResponses => 1,
            Self::Qp(qp) => Self::LOCAL_COUNT + qp.index(),
        }
    }
}

pub(crate) enum Transaction {}

#[derive(Clone, Copy)]
enum Owner<O> {
    /// The transaction ends by itself.
    Nobody(Budget),
    /// The owner ends it, with [`Transactions::cancel`].
    Token(O),
}

struct Entry<O> {
    mad: Mad,
    port: Port,
    to: MadAddress,
    owner: Owner<O>,
    queue: Queue,
    /// `None` if no response is expected.
    retry: Option<Retry>,
    /// Counts the MADs that this transaction has carried.
    load: u32,
}

/// Names one MAD of one transaction while the card holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    id: Id<Transaction>,
    load: u32,
}

/// A MAD whose turn has come.
pub(crate) struct Outgoing {
    pub ticket: Ticket,
    pub port: Port,
    pub to: MadAddress,
    pub mad: Mad,
}

/// `O` is a token for a transaction's owner, which means nothing here.
pub(crate) struct Transactions<'m, O> {
    pool: Pool<'m, Entry<O>, Transaction>,
    timers: Deadlines<'m, Transaction>,
    links: Links<'m>,
    queues: &'m mut [List],
    /// What is left of each [`Budget`].
    budgets: [usize; 3],
    /// Hides ids in TIDs, so that those of the previous boot match nothing.
    tid_mask: u64,
}

impl<'m, O: Copy> Transactions<'m, O> {
    pub fn new(
        arena: &mut Arena<'m>,
        limits: &Limits,
        port_count: u8,
        tid_mask: u64,
    ) -> Result<Self, OutOfMemory> {
        const NAME: &str = "MAD transactions";
        let protocol = limits
            .connections
            .saturating_add(limits.groups)
            .max(STATELESS_BUDGET);
        let budgets = [SMA_BUDGET, STATELESS_BUDGET, protocol];
        // Each owner has at most one transaction, so none of them finds the pool full.
        let owners = [
            limits.paths,
            limits.groups,
            limits.exchanges,
            limits.endpoints(),
        ];
        let capacity = budgets
            .into_iter()
            .chain(owners)
            .fold(0, usize::saturating_add);
        let queues = Queue::LOCAL_COUNT + usize::from(port_count) * QPS_PER_PORT;
        Ok(Self {
            pool: Pool::new(arena, NAME, capacity)?,
            timers: Deadlines::new(arena, NAME, capacity)?,
            links: Links::new(arena, NAME, capacity)?,
            queues: arena.slice(NAME, queues, |_| List::default())?,
            budgets,
            tid_mask,
        })
    }

    /// Sends `mad` with the TID that it has.
    pub fn start(
        &mut self,
        owner: O,
        port: Port,
        to: &MadAddress,
        mad: &Mad,
        retry: Option<Retry>,
        now: Instant,
    ) -> Result<Id<Transaction>, PoolFull> {
        self.insert(Owner::Token(owner), port, to, mad, retry, now)
    }

    fn insert(
        &mut self,
        owner: Owner<O>,
        port: Port,
        to: &MadAddress,
        mad: &Mad,
        retry: Option<Retry>,
        now: Instant,
    ) -> Result<Id<Transaction>, PoolFull> {
        let id = self.pool.insert(Entry {
            mad: *mad,
            port,
            to: *to,
            owner,
            queue: Queue::of(port, to, mad),
            retry,
            load: 0,
        })?;
        self.enqueue(id, now);
        Ok(id)
    }

    /// The TID by which [`Self::find_request`] will know the transaction that starts next.
    pub fn next_tid(&self) -> Result<u64, PoolFull> {
        Ok(self.pool.vacant()?.to_bits() ^ self.tid_mask)
    }

    fn with_next_tid(&self, mut mad: Mad) -> Result<Mad, PoolFull> {
        MadHeader {
            tid: self.next_tid()?,
            ..MadHeader::read(&mad)
        }
        .write(&mut mad);
        Ok(mad)
    }

    /// Sends `mad` with a TID of its own.
    pub fn request(
        &mut self,
        owner: O,
        port: Port,
        to: &MadAddress,
        mad: Mad,
        retry: Retry,
        now: Instant,
    ) -> Result<Id<Transaction>, PoolFull> {
        self.start(owner, port, to, &self.with_next_tid(mad)?, Some(retry), now)
    }

    /// False if `budget` is spent.
    pub fn send_once(
        &mut self,
        budget: Budget,
        port: Port,
        to: &MadAddress,
        mad: &Mad,
        now: Instant,
    ) -> bool {
        self.spend(budget)
            && self
                .insert(Owner::Nobody(budget), port, to, mad, None, now)
                .is_ok()
    }

    /// Like [`Self::request`], but only the retries care whether a response comes.
    pub fn request_unowned(
        &mut self,
        port: Port,
        to: &MadAddress,
        mad: Mad,
        retry: Retry,
        now: Instant,
    ) -> Option<Id<Transaction>> {
        let (owner, mad) = (
            Owner::Nobody(Budget::Protocol),
            self.with_next_tid(mad).ok()?,
        );
        self.spend(Budget::Protocol)
            .then(|| self.insert(owner, port, to, &mad, Some(retry), now).ok())?
    }

    /// Sends another MAD in place of the present one.
    pub fn reload(&mut self, id: Id<Transaction>, mad: &Mad, retry: Option<Retry>, now: Instant) {
        if let Some(transaction) = self.pool.get_mut(id) {
            transaction.mad = *mad;
            transaction.retry = retry;
            transaction.load = transaction.load.wrapping_add(1);
            self.enqueue(id, now);
        }
    }

    /// Sends the MAD once more. Its timer and its retries are not affected.
    pub fn repeat(&mut self, id: Id<Transaction>) {
        if let Some(transaction) = self.pool.get(id) {
            self.links
                .push(&mut self.queues[transaction.queue.index()], id.index());
        }
    }

    /// The peer has the MAD: waits `timeout` from now, then goes on with at most `retries` more.
    pub fn extend(&mut self, id: Id<Transaction>, timeout: Duration, retries: u8, now: Instant) {
        if let Some(transaction) = self.pool.get_mut(id) {
            let retry = transaction.retry.get_or_insert(Retry {
                timeout,
                retries: 0,
            });
            retry.retries = retry.retries.min(retries);
            self.links
                .remove(&mut self.queues[transaction.queue.index()], id.index());
            self.timers.set(id, now + timeout);
        }
    }

    pub fn cancel(&mut self, id: Id<Transaction>) {
        let Some(transaction) = self.pool.remove(id) else {
            return;
        };
        self.timers.cancel(id);
        self.links
            .remove(&mut self.queues[transaction.queue.index()], id.index());
        if let Owner::Nobody(budget) = transaction.owner {
            self.budgets[budget as usize] += 1;
        }
    }

    /// Cancels the transaction in `slot`, if there is one, and empties it.
    pub fn cancel_slot(&mut self, slot: &mut Option<Id<Transaction>>) {
        if let Some(id) = slot.take() {
            self.cancel(id);
        }
    }

    pub fn cancel_all(&mut self) {
        for index in 0..self.pool.capacity() {
            self.cancel_slot(&mut self.pool.id_at(index));
        }
    }

    /// The present try is the last.
    pub fn stop_retries(&mut self, id: Id<Transaction>) {
        if let Some(Entry {
            retry: Some(retry), ..
        }) = self.pool.get_mut(id)
        {
            retry.retries = 0;
        }
    }

    pub fn will_retry(&self, id: Id<Transaction>) -> bool {
        let retry = self.pool.get(id).and_then(|transaction| transaction.retry);
        retry.is_some_and(|retry| retry.retries > 0)
    }

    /// The transaction that `response` answers, and its owner if it has one. The whole TID, the
    /// class, the port and the source must match.
    pub fn find_request(&self, response: &Received) -> Option<(Id<Transaction>, Option<O>)> {
        let id = Id::from_bits(response.header.tid ^ self.tid_mask);
        let transaction = self.pool.get(id)?;
        let request = MadHeader::read(&transaction.mad);
        // A directed route may have permissive LIDs (`ib_find_send_mad` in Linux).
        let matches = (request.tid, request.class) == (response.header.tid, response.header.class)
            && transaction.port == response.port
            && (transaction.to.lid == response.from.lid || request.class == class::SUBNET_DIRECTED);
        let owner = match transaction.owner {
            Owner::Token(owner) => Some(owner),
            Owner::Nobody(_) => None,
        };
        matches.then_some((id, owner))
    }

    #[inline]
    pub fn has_queued(&self, queue: Queue) -> bool {
        self.queues[queue.index()].len() > 0
    }

    pub fn has_any_queued(&self) -> bool {
        !self.links.is_empty()
    }

    /// Takes the MAD that has waited longest in `queue`.
    pub fn next_queued(&mut self, queue: Queue) -> Option<Outgoing> {
        let index = self.links.pop(&mut self.queues[queue.index()])?;
        let id = self.pool.id_at(index)?;
        let &Entry {
            mad,
            port,
            to,
            load,
            ..
        } = self.pool.get(id)?;
        Some(Outgoing {
            ticket: Ticket { id, load },
            port,
            to,
            mad,
        })
    }

    /// The MAD has left. Returns the owner to tell, if that was all that it waited for.
    pub fn sent(&mut self, ticket: Ticket) -> Option<O> {
        let owner = self
            .current(ticket)
            .filter(|sent| sent.retry.is_none())?
            .owner;
        self.finish(ticket.id, owner)
    }

    /// The card gave the MAD back unsent.
    pub fn flushed(&mut self, ticket: Ticket) {
        if self.current(ticket).is_some() {
            self.repeat(ticket.id);
        }
    }

    /// The MAD cannot be sent just now. An owner finds out as it would of a loss on the wire.
    pub fn lost(&mut self, ticket: Ticket) {
        if let Some(Entry {
            owner: Owner::Nobody(_),
            retry: None,
            ..
        }) = self.current(ticket)
        {
            self.cancel(ticket.id);
        }
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        self.timers.first()
    }

    /// Sends again whatever is due, until it finds an owner whose last try has timed out.
    pub fn next_timed_out(&mut self, now: Instant, counters: &mut Counters) -> Option<O> {
        while let Some(id) = self.timers.pop_due(now) {
            let transaction = self.pool.get_mut(id)?;
            if let Some(Retry {
                retries: left @ 1..,
                ..
            }) = &mut transaction.retry
            {
                *left -= 1;
                counters.mad_resent += 1;
                self.enqueue(id, now);
                continue;
            }
            counters.mad_timed_out += 1;
            let owner = transaction.owner;
            if let Some(owner) = self.finish(id, owner) {
                return Some(owner);
            }
        }
        None
    }

    pub fn usage(&self) -> Usage {
        self.pool.usage()
    }

    fn spend(&mut self, budget: Budget) -> bool {
        let left = &mut self.budgets[budget as usize];
        left.checked_sub(1).map(|rest| *left = rest).is_some()
    }

    fn current(&self, ticket: Ticket) -> Option<&Entry<O>> {
        self.pool
            .get(ticket.id)
            .filter(|transaction| transaction.load == ticket.load)
    }

    /// The timer runs from now, not from the post, so that a jammed queue cannot stop it.
    fn enqueue(&mut self, id: Id<Transaction>, now: Instant) {
        if let Some(transaction) = self.pool.get(id) {
            let timeout = transaction
                .retry
                .map_or(SEND_TIMEOUT, |retry| retry.timeout);
            self.timers.set(id, now + timeout);
            self.repeat(id);
        }
    }

    fn finish(&mut self, id: Id<Transaction>, owner: Owner<O>) -> Option<O> {
        let Owner::Token(owner) = owner else {
            self.cancel(id);
            return None;
        };
        self.timers.cancel(id);
        Some(owner)
    }
}
