//! The QPs and CQs of clients' connections and datagram endpoints.

use ironband_cm::Management;
use ironband_hca::ib::{AddressVector, Pkey, Port, Qpn};
use ironband_hca::verbs::{
    Ah, Completion, CompletionQueue, Cq, Event, Pd, Qp, QpEvent, QpKind, QpSpec, QpState,
    ReceiveQueue, ReceiveSide, SendQueue, Transition, Verbs,
};
use ironband_hca::{Arena, Handle, Id, Map, OutOfMemory, Pool, Usage};

use super::clients::{ClientSlot, Clients};
use super::shared::{SharedCq, SharedCqs};
use super::tags::Kind;
use super::unread::{Line, Unread};
use crate::Limits;
use crate::client::error::Error;
use crate::client::options::Options;
use crate::client::waiters::{Side, Waiters};

const NAME: &str = "client endpoints";

/// A QP, and its two CQs unless it shares one.
pub(crate) struct EndpointSlot {
    client: Id<ClientSlot>,
    qp: Option<Handle<Qp>>,
    cqs: [Option<Handle<Cq>>; 2],
    /// For the datagram that was sent last.
    ah: Option<Handle<Ah>>,
    /// Queues whose close the driver has not confirmed.
    unconfirmed: u8,
    /// Why no call can work any more: closed, or the card lost.
    gone: Option<Error>,
    /// Send completions that an awaited call had to take to reach its own. They wait for a work queue.
    unread: Line,
    /// `None` until the card has created the QP, or has refused to.
    pub qpn: Option<Result<Qpn, Error>>,
    /// Its own CQs, by [`Side`].
    pub armed: [bool; 2],
    pub cep: Option<Id<ironband_cm::Connection>>,
    /// What answers lookups for a datagram endpoint.
    pub published: Option<Id<ironband_cm::Listener>>,
    /// What the card reported, if it stopped one of the queues.
    pub broken: Option<Error>,
    /// The QP or a CQ is missing or has failed, so what is posted comes back only at the close.
    pub queue_failed: bool,
    /// For a datagram endpoint: the slot of the partition table that its QP names, and the key.
    pub partition: Option<(Port, u16, Pkey)>,
}

pub(crate) struct EndpointSpec<'a> {
    pub client: Id<ClientSlot>,
    pub kind: QpKind,
    pub port: Port,
    pub options: &'a Options,
    pub shared: Option<Id<SharedCq>>,
}

/// Where an endpoint's completions go.
pub(crate) enum Cqs<'m> {
    /// By [`Side`].
    Own([CompletionQueue<'m>; 2]),
    Shared(Id<SharedCq>),
}

pub(crate) struct Opened<'m> {
    pub id: Id<EndpointSlot>,
    pub qp: Id<Qp>,
    pub sends: SendQueue<'m>,
    pub receives: ReceiveQueue<'m>,
    pub cqs: Cqs<'m>,
}

pub(crate) struct Endpoints<'m> {
    verbs: &'m dyn Verbs<'m>,
    waiters: &'m Waiters<'m>,
    pool: Pool<'m, EndpointSlot>,
    unread: Unread<'m>,
    by_cep: Map<'m, Id<ironband_cm::Connection>, Id<EndpointSlot>>,
    pub(super) shared: SharedCqs<'m>,
}

impl<'m> Endpoints<'m> {
    pub(super) fn new(
        arena: &mut Arena<'m>,
        verbs: &'m dyn Verbs<'m>,
        waiters: &'m Waiters<'m>,
        limits: &Limits,
    ) -> Result<Self, OutOfMemory> {
        let send_depth = limits.endpoint_options.send_depth as usize;
        let unread = limits.endpoints.saturating_mul(send_depth);
        Ok(Self {
            verbs,
            waiters,
            pool: Pool::new(arena, NAME, limits.endpoints)?,
            unread: Unread::new(arena, "unread completions", unread)?,
            by_cep: Map::new(arena, NAME, limits.endpoints)?,
            shared: SharedCqs::new(arena, verbs, waiters, limits)?,
        })
    }

    pub(super) fn census(&self, each: &mut dyn FnMut(Usage)) {
        each(self.pool.usage());
        each(self.unread.usage());
        self.shared.census(each);
    }

    pub(super) fn open(
        &mut self,
        clients: &mut Clients<'m>,
        spec: &EndpointSpec,
    ) -> Result<Opened<'m>, Error> {
        let pd = clients.pd(spec.client)?;
        let id = self.pool.insert(EndpointSlot {
            client: spec.client,
            qp: None,
            cqs: [None, None],
            ah: None,
            unconfirmed: 0,
            gone: None,
            unread: Line::default(),
            qpn: None,
            armed: [false; 2],
            cep: None,
            published: None,
            broken: None,
            queue_failed: false,
            partition: None,
        })?;
        clients.add_object(spec.client);
        self.create_queues(id, pd, spec)
            .inspect_err(|_| self.close(clients, id))
    }

    fn create_queues(
        &mut self,
        id: Id<EndpointSlot>,
        pd: Id<Pd>,
        spec: &EndpointSpec,
    ) -> Result<Opened<'m>, Error> {
        let options = spec.options;
        let (send_cq, receive_cq, cqs) = match spec.shared {
            Some(queue) => {
                let entries = options.send_depth.saturating_add(options.receive_depth);
                let cq = self.shared.join(queue, spec.client, id, entries)?;
                (cq, cq, Cqs::Shared(queue))
            }
            None => {
                let (send_cq, sent) = self.create_cq(id, Side::Send, options.send_depth)?;
                let (receive_cq, received) =
                    self.create_cq(id, Side::Receive, options.receive_depth)?;
                (send_cq, receive_cq, Cqs::Own([sent, received]))
            }
        };
        let (qp, sends, receives) = self.verbs.create_qp(&QpSpec {
            kind: spec.kind,
            port: spec.port,
            pd,
            send_cq,
            receive_cq,
            send_depth: options.send_depth,
            send_segments: options.segments,
            inline_len: options.inline_len,
            receive: ReceiveSide::Own {
                depth: options.receive_depth,
                segments: options.segments,
            },
            tag: Kind::Qp.tag(id),
        })?;
        let qp = self.get(id)?.qp.insert(qp).id();
        Ok(Opened {
            id,
            qp,
            sends,
            receives,
            cqs,
        })
    }

    fn create_cq(
        &mut self,
        id: Id<EndpointSlot>,
        side: Side,
        depth: u32,
    ) -> Result<(Id<Cq>, CompletionQueue<'m>), Error> {
        let kind = match side {
            Side::Send => Kind::SendCq,
            Side::Receive => Kind::ReceiveCq,
        };
        let (cq, completions) = self.verbs.create_cq(depth, kind.tag(id))?;
        Ok((
            self.get(id)?.cqs[side as usize].insert(cq).id(),
            completions,
        ))
    }

    /// The slot, unless it is closed or its card was lost.
    #[inline]
    pub fn get(&mut self, id: Id<EndpointSlot>) -> Result<&mut EndpointSlot, Error> {
        let endpoint = self.pool.get_mut(id).ok_or(Error::Closed)?;
        endpoint.gone.map_or(Ok(endpoint), Err)
    }

    pub fn contains(&self, id: Id<EndpointSlot>) -> bool {
        self.pool.get(id).is_some()
    }

    /// The shared CQs, for a call about an endpoint that is neither closed nor lost.
    pub fn shared_for(&mut self, id: Id<EndpointSlot>) -> Result<&mut SharedCqs<'m>, Error> {
        self.get(id)?;
        Ok(&mut self.shared)
    }

    /// Has the notices of `cep` wake the endpoint's calls.
    pub fn bind(
        &mut self,
        id: Id<EndpointSlot>,
        cep: Id<ironband_cm::Connection>,
    ) -> Result<(), Error> {
        self.get(id)?.cep = Some(cep);
        self.by_cep.insert(cep, id)?;
        Ok(())
    }

    pub fn check_room_for_unread(&self) -> Result<(), Error> {
        Ok(self.unread.check_room()?)
    }

    pub fn keep_unread(
        &mut self,
        id: Id<EndpointSlot>,
        completion: Completion<'m>,
    ) -> Result<(), Error> {
        let endpoint = self.pool.get_mut(id).ok_or(Error::Closed)?;
        Ok(self.unread.push(&mut endpoint.unread, completion)?)
    }

    pub fn next_unread(&mut self, id: Id<EndpointSlot>) -> Option<Completion<'m>> {
        self.unread.pop(&mut self.pool.get_mut(id)?.unread)
    }

    /// Replaces the endpoint's address handle. No send may be using the old one.
    pub(super) fn address(
        &mut self,
        clients: &mut Clients<'m>,
        id: Id<EndpointSlot>,
        vector: &AddressVector,
    ) -> Result<Id<Ah>, Error> {
        let verbs = self.verbs;
        let endpoint = self.get(id)?;
        let pd = clients.pd(endpoint.client)?;
        if let Some(old) = endpoint.ah.take() {
            verbs.close_ah(old);
        }
        Ok(endpoint.ah.insert(verbs.create_ah(pd, vector)?).id())
    }

    /// Wakes every call on an endpoint.
    fn wake(&self, id: Id<EndpointSlot>) {
        self.waiters.endpoints.of(id).wake_all();
        if let Some(queue) = self.shared.queue_of(id) {
            self.waiters.send_room.of(queue).wake_all();
        }
    }

    pub(super) fn on_notice(&self, cep: Id<ironband_cm::Connection>) {
        if let Some(&id) = self.by_cep.get(&cep) {
            self.wake(id);
        }
    }

    pub(super) fn on_completions(&mut self, id: Id<EndpointSlot>, side: Side) {
        if let Some(endpoint) = self.pool.get_mut(id) {
            endpoint.armed[side as usize] = false;
            self.waiters.endpoints.of(id).completions[side as usize].wake_all();
        }
    }

    /// For any other event of the endpoint's QP or CQs.
    pub(super) fn on_event(
        &mut self,
        clients: &mut Clients<'m>,
        id: Id<EndpointSlot>,
        event: &Event,
    ) {
        let Some(endpoint) = self.pool.get_mut(id) else {
            return;
        };
        match *event {
            Event::Qp(_, QpEvent::Created(result)) => {
                endpoint.qpn = Some(result.map_err(Error::from));
                if let Err(error) = result {
                    (endpoint.broken, endpoint.queue_failed) = (Some(error.into()), true);
                }
            }
            Event::Qp(_, QpEvent::Settled(Err(error))) => endpoint.broken = Some(error.into()),
            Event::Qp(_, QpEvent::Failed) => endpoint.broken = Some(Error::Broken),
            Event::QueueFailed(_) => {
                (endpoint.broken, endpoint.queue_failed) = (Some(Error::Broken), true)
            }
            // No call waits for the first step of a connect, or for part of a close.
            Event::Qp(_, QpEvent::Settled(Ok(()))) if is_on_its_way(self.verbs, endpoint) => return,
            Event::Closed(_) if endpoint.unconfirmed > 1 => return endpoint.unconfirmed -= 1,
            Event::Closed(_) => endpoint.unconfirmed = 0,
            _ => {}
        }
        self.wake(id);
        self.free_if_done(clients, id);
    }

    /// The failure of a shared CQ is that of each endpoint on it.
    pub(super) fn on_shared_event(
        &mut self,
        clients: &mut Clients<'m>,
        queue: Id<SharedCq>,
        event: &Event,
    ) {
        self.shared.on_event(clients, queue, event);
        if let Event::QueueFailed(_) = event {
            for index in 0..self.pool.capacity() {
                if let Some(id) = self.pool.id_at(index)
                    && self.shared.queue_of(id) == Some(queue)
                {
                    self.on_event(clients, id, event);
                }
            }
        }
    }

    /// Stops each QP whose slot now holds another partition, in which it would go on working.
    pub(super) fn check_partitions(&mut self) {
        for (id, endpoint) in self.pool.iter_mut() {
            if let (Some(qp), Some((port, index, pkey))) = (&endpoint.qp, endpoint.partition)
                && self.verbs.pkey(port, index).map(Pkey::partition) != Some(pkey.partition())
            {
                endpoint.partition = None;
                endpoint.broken = Some(Error::PartitionChanged);
                // It fails only for a QP that is gone.
                let _ = self.verbs.modify_qp(qp.id(), &Transition::Error);
                self.waiters.endpoints.of(id).wake_all();
            }
        }
    }

    pub(super) fn on_card_lost(&mut self, clients: &mut Clients<'m>) {
        self.shared.on_card_lost(clients);
        for index in 0..self.pool.capacity() {
            if let Some(id) = self.pool.id_at(index)
                && let Some(endpoint) = self.pool.get_mut(id)
            {
                (endpoint.qp, endpoint.cqs, endpoint.ah) = Default::default();
                endpoint.unconfirmed = 0;
                endpoint.gone.get_or_insert(Error::CardLost);
                self.wake(id);
                self.shared.discard(id);
                self.free_if_done(clients, id);
            }
        }
    }

    /// Tells the peers, if the port still can, and closes the queues. The slots stay, to tell their
    /// handles why.
    pub(super) fn abandon(&mut self, client: Id<ClientSlot>, management: &mut Management<'_>) {
        for index in 0..self.pool.capacity() {
            if let Some(id) = self.pool.id_at(index)
                && let Ok(endpoint) = self.get(id)
                && endpoint.client == client
            {
                if let Some(cep) = endpoint.cep {
                    management.disconnect(cep);
                }
                if let Some(listener) = endpoint.published.take() {
                    // Its owner's handle goes stale.
                    management.close_listener(Handle::new(listener));
                }
                self.close_queues(id, Error::CardLost);
            }
        }
        self.shared.abandon(client);
    }

    pub(super) fn close(&mut self, clients: &mut Clients<'m>, id: Id<EndpointSlot>) {
        if let Some(endpoint) = self.pool.get_mut(id) {
            while self.unread.pop(&mut endpoint.unread).is_some() {}
            self.close_queues(id, Error::Closed);
            self.free_if_done(clients, id);
        }
    }

    fn close_queues(&mut self, id: Id<EndpointSlot>, why: Error) {
        let Some(endpoint) = self.pool.get_mut(id) else {
            return;
        };
        endpoint.gone = Some(why);
        self.shared.discard(id);
        if let Some(cep) = endpoint.cep.take() {
            self.by_cep.remove(&cep);
        }
        if let Some(qp) = endpoint.qp.take() {
            self.verbs.close_qp(qp);
            endpoint.unconfirmed += 1;
        }
        for cq in endpoint.cqs.iter_mut().filter_map(Option::take) {
            self.verbs.close_cq(cq);
            endpoint.unconfirmed += 1;
        }
        self.wake(id);
    }

    /// Closes a client's endpoints, and then its shared CQs.
    pub(super) fn close_all(&mut self, clients: &mut Clients<'m>, client: Id<ClientSlot>) {
        let mut from = 0;
        while let Some(id) = self
            .pool
            .scan(&mut from, |endpoint| endpoint.client == client)
        {
            self.close(clients, id);
        }
        self.shared.close_all(clients, client);
    }

    /// Its waiters have been woken.
    fn free_if_done(&mut self, clients: &mut Clients<'m>, id: Id<EndpointSlot>) {
        let is_done =
            |slot: &EndpointSlot| slot.gone == Some(Error::Closed) && slot.unconfirmed == 0;
        if self.pool.get(id).is_some_and(is_done)
            && let Some(endpoint) = self.pool.remove(id)
        {
            if let Some(ah) = endpoint.ah {
                self.verbs.close_ah(ah);
            }
            self.shared.leave(clients, id);
            clients.remove_object(endpoint.client);
        }
    }
}

/// Whether the endpoint's QP is between its reset and being ready to send.
fn is_on_its_way(verbs: &dyn Verbs<'_>, endpoint: &EndpointSlot) -> bool {
    let state = endpoint.qp.as_ref().map(|qp| verbs.qp_state(qp.id()));
    matches!(state, Some(Ok(QpState::Init | QpState::ReadyToReceive)))
}
