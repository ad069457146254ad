//! CQs that several endpoints report to. The DPC and tasks both use them; nothing here waits.
//!
//! Whoever polls one empties it, and sorts its completions into an inbox for each side of each
//! endpoint. An inbox then stands in for a private CQ.

use heapless::vec::{Vec, VecView};
use ironband_hca::verbs::{self, Completion, CompletionQueue, Cq, Done, Event, Verbs};
use ironband_hca::{Arena, Handle, Id, OutOfMemory, Pool, PoolFull, Usage};

use super::clients::{ClientSlot, Clients};
use super::tags::Kind;
use super::unread::{Line, Unread};
use crate::Limits;
use crate::client::error::Error;
use crate::client::waiters::{Side, Waiters};

const BATCH: usize = 16;

/// A shared CQ, for ids.
pub(crate) enum SharedCq {}

struct Slot<'m> {
    client: Id<ClientSlot>,
    completions: CompletionQueue<'m>,
    /// `None` once it is closing, or the card is lost.
    cq: Option<Handle<Cq>>,
    /// The card holds nothing of it.
    is_released: bool,
    /// Why it takes no more endpoints.
    refusal: Option<Error>,
    free_entries: u32,
    members: usize,
    is_armed: bool,
    /// How many inboxes have asked for an event.
    wanted: usize,
}

/// An endpoint that reports to a shared CQ, until the card has let go of its QP.
struct Member {
    queue: Id<SharedCq>,
    entries: u32,
    /// By [`Side`].
    inboxes: [Line; 2],
    wants_event: [bool; 2],
}

pub(crate) struct SharedCqs<'m> {
    verbs: &'m dyn Verbs<'m>,
    waiters: &'m Waiters<'m>,
    entries_max: u32,
    queues: Pool<'m, Slot<'m>, SharedCq>,
    /// By the endpoint's slot.
    members: &'m mut [Option<Member>],
    sorted: Unread<'m>,
}

impl<'m> SharedCqs<'m> {
    pub fn new(
        arena: &mut Arena<'m>,
        verbs: &'m dyn Verbs<'m>,
        waiters: &'m Waiters<'m>,
        limits: &Limits,
    ) -> Result<Self, OutOfMemory> {
        const NAME: &str = "shared completion queues";
        let (count, entries_max) = (limits.completion_queues, limits.completion_queue_entries);
        // Unsignalled sends that fail can bring a whole queue's completions to a full inbox.
        let sorted = count.saturating_mul(entries_max as usize).saturating_mul(2);
        Ok(Self {
            verbs,
            waiters,
            entries_max,
            queues: Pool::new(arena, NAME, count)?,
            members: arena.slice(NAME, limits.endpoints, |_| None)?,
            sorted: Unread::new(arena, "shared completions", sorted)?,
        })
    }

    pub fn census(&self, each: &mut dyn FnMut(Usage)) {
        each(self.queues.usage());
        each(self.sorted.usage());
    }

    pub fn queue_of<E>(&self, endpoint: Id<E>) -> Option<Id<SharedCq>> {
        Some(self.members[endpoint.index()].as_ref()?.queue)
    }

    pub fn open(
        &mut self,
        clients: &mut Clients<'m>,
        client: Id<ClientSlot>,
        entries: u32,
    ) -> Result<Id<SharedCq>, Error> {
        clients.check_open(client)?;
        if entries > self.entries_max {
            return Err(Error::Verbs(verbs::Error::TooLarge {
                what: "a shared completion queue's size",
                asked: entries,
                limit: self.entries_max,
            }));
        }
        let tag = Kind::SharedCq.tag(self.queues.vacant()?);
        let (cq, completions) = self.verbs.create_cq(entries, tag)?;
        clients.add_object(client);
        Ok(self.queues.insert(Slot {
            client,
            completions,
            cq: Some(cq),
            is_released: false,
            refusal: None,
            free_entries: entries,
            members: 0,
            is_armed: false,
            wanted: 0,
        })?)
    }

    /// Sets `entries` aside for an endpoint, and returns the CQ for its QP.
    pub fn join<E>(
        &mut self,
        id: Id<SharedCq>,
        client: Id<ClientSlot>,
        endpoint: Id<E>,
        entries: u32,
    ) -> Result<Id<Cq>, Error> {
        let queue = self.queues.get_mut(id).ok_or(Error::Closed)?;
        if queue.client != client {
            return Err(verbs::Error::Invalid("completion queue: it is another client's").into());
        }
        queue.refusal.map_or(Ok(()), Err)?;
        let cq = queue.cq.as_ref().ok_or(Error::Closed)?.id();
        let left = queue.free_entries.checked_sub(entries);
        queue.free_entries = left.ok_or(PoolFull("completion queue entries"))?;
        queue.members += 1;
        self.members[endpoint.index()] = Some(Member {
            queue: id,
            entries,
            inboxes: Default::default(),
            wants_event: [false; 2],
        });
        Ok(cq)
    }

    /// Returns the buffers in an endpoint's inboxes to their pools.
    pub fn discard<E>(&mut self, endpoint: Id<E>) {
        let Some(member) = &mut self.members[endpoint.index()] else {
            return;
        };
        for (inbox, wants_event) in member.inboxes.iter_mut().zip(&mut member.wants_event) {
            while self.sorted.pop(inbox).is_some() {}
            if let Some(queue) = self.queues.get_mut(member.queue) {
                queue.wanted -= usize::from(core::mem::take(wants_event));
            }
        }
    }

    /// For an endpoint whose QP has gone.
    pub fn leave<E>(&mut self, clients: &mut Clients<'m>, endpoint: Id<E>) {
        self.discard(endpoint);
        if let Some(member) = self.members[endpoint.index()].take()
            && let Some(queue) = self.queues.get_mut(member.queue)
        {
            queue.free_entries += member.entries;
            queue.members -= 1;
            self.free_if_done(clients, member.queue);
        }
    }

    /// The CQ closes with its last endpoint.
    pub fn close(&mut self, clients: &mut Clients<'m>, id: Id<SharedCq>) {
        self.refuse(id, Error::Closed);
        self.free_if_done(clients, id);
    }

    pub fn close_all(&mut self, clients: &mut Clients<'m>, client: Id<ClientSlot>) {
        let mut from = 0;
        while let Some(id) = self.queues.scan(&mut from, |queue| queue.client == client) {
            self.close(clients, id);
        }
    }

    pub fn on_event(&mut self, clients: &mut Clients<'m>, id: Id<SharedCq>, event: &Event) {
        match event {
            Event::QueueFailed(_) => self.refuse(id, Error::Broken),
            Event::Closed(_) => self.on_released(clients, id),
            _ => {}
        }
    }

    /// A client's queues take no more endpoints.
    pub(super) fn abandon(&mut self, client: Id<ClientSlot>) {
        for (_, queue) in self.queues.iter_mut() {
            if queue.client == client && queue.refusal != Some(Error::Closed) {
                queue.refusal = Some(Error::CardLost);
            }
        }
    }

    pub fn on_card_lost(&mut self, clients: &mut Clients<'m>) {
        for index in 0..self.queues.capacity() {
            if let Some(id) = self.queues.id_at(index) {
                self.refuse(id, Error::CardLost);
                self.on_released(clients, id);
            }
        }
    }

    /// Takes no more endpoints. [`Error::Closed`] is final, and lets [`Self::free_if_done`] act.
    fn refuse(&mut self, id: Id<SharedCq>, why: Error) {
        if let Some(queue) = self.queues.get_mut(id)
            && queue.refusal != Some(Error::Closed)
        {
            queue.refusal = Some(why);
        }
    }

    /// The driver has confirmed the close, or has lost the card.
    fn on_released(&mut self, clients: &mut Clients<'m>, id: Id<SharedCq>) {
        if let Some(queue) = self.queues.get_mut(id) {
            (queue.cq, queue.is_released) = (None, true);
        }
        self.free_if_done(clients, id);
    }

    /// Takes the next step of a close.
    fn free_if_done(&mut self, clients: &mut Clients<'m>, id: Id<SharedCq>) {
        let is_unused =
            |queue: &&mut Slot| queue.refusal == Some(Error::Closed) && queue.members == 0;
        let Some(queue) = self.queues.get_mut(id).filter(is_unused) else {
            return;
        };
        if let Some(cq) = queue.cq.take() {
            self.verbs.close_cq(cq);
        }
        if queue.is_released {
            clients.remove_object(queue.client);
            self.queues.remove(id);
        }
    }

    /// How many completions an inbox holds.
    pub fn held<E>(&self, endpoint: Id<E>, side: Side) -> usize {
        let member = self.members[endpoint.index()].as_ref();
        member.map_or(0, |member| member.inboxes[side as usize].len())
    }

    /// Appends an endpoint's completions, as far as `into` has room. A caller that `will_wait`
    /// leaves an armed CQ to the DPC, which its next entry brings.
    pub fn poll<E>(
        &mut self,
        endpoint: Id<E>,
        side: Side,
        will_wait: bool,
        into: &mut VecView<Completion<'m>>,
    ) -> Result<(), Error> {
        let id = self.queue_of(endpoint).ok_or(Error::Closed)?;
        if !(will_wait && self.queues.get(id).is_some_and(|queue| queue.is_armed)) {
            self.sort(id)?;
        }
        let member = self.members[endpoint.index()].as_mut();
        let inbox = &mut member.ok_or(Error::Closed)?.inboxes[side as usize];
        while inbox.len() != 0
            && !into.is_full()
            && let Some(completion) = self.sorted.pop(inbox)
        {
            let _ = into.push(completion);
        }
        Ok(())
    }

    /// Keeps the CQ armed until this inbox gets a completion. Poll again if it returns true.
    pub fn arm<E>(&mut self, endpoint: Id<E>, side: Side) -> Result<bool, Error> {
        let member = self.members[endpoint.index()].as_mut();
        let member = member.ok_or(Error::Closed)?;
        let id = member.queue;
        if !core::mem::replace(&mut member.wants_event[side as usize], true) {
            self.queues.get_mut(id).ok_or(Error::Closed)?.wanted += 1;
        }
        self.arm_if_wanted(id)
    }

    fn arm_if_wanted(&mut self, id: Id<SharedCq>) -> Result<bool, Error> {
        let queue = self.queues.get_mut(id).ok_or(Error::Closed)?;
        if queue.wanted == 0 || core::mem::replace(&mut queue.is_armed, true) {
            return Ok(false);
        }
        queue.completions.arm()?;
        Ok(true)
    }

    /// The armed CQ has entries. It fails only if the card is lost, which has its own event.
    pub fn on_completions(&mut self, id: Id<SharedCq>) -> Result<(), Error> {
        self.queues.get_mut(id).ok_or(Error::Closed)?.is_armed = false;
        self.waiters.send_room.of(id).wake_all();
        self.sort(id)?;
        if self.arm_if_wanted(id)? {
            self.sort(id)?;
        }
        Ok(())
    }

    /// No request is posted meanwhile, so the CQ runs empty.
    fn sort(&mut self, id: Id<SharedCq>) -> Result<(), Error> {
        loop {
            let mut batch = Vec::<Completion<'m>, BATCH>::new();
            let queue = self.queues.get(id).ok_or(Error::Closed)?;
            queue.completions.poll(&mut batch)?;
            for completion in &mut batch {
                let buffer = completion.buffer.take();
                self.deliver(Completion {
                    buffer,
                    ..*completion
                });
            }
            if !batch.is_full() {
                return Ok(());
            }
        }
    }

    /// The driver gives none for a QP that is closing, so the token names a present member.
    fn deliver(&mut self, completion: Completion<'m>) -> Option<()> {
        let endpoint = Id::<Member>::from_bits(completion.token);
        let member = self.members.get_mut(endpoint.index())?.as_mut()?;
        let side = match completion.done {
            Done::Sent | Done::Read | Done::Atomic | Done::SendFailed(_) => Side::Send,
            _ => Side::Receive,
        } as usize;
        let waiters = self.waiters.endpoints.of(endpoint);
        match completion.done {
            // The QP has stopped, which concerns every call.
            Done::SendFailed(_) | Done::ReceiveFailed(_) => waiters.wake_all(),
            _ => waiters.completions[side].wake_all(),
        }
        let kept = self.sorted.push(&mut member.inboxes[side], completion);
        assert!(kept.is_ok(), "each post has room for its completion");
        let was_wanted = core::mem::take(&mut member.wants_event[side]);
        self.queues.get_mut(member.queue)?.wanted -= usize::from(was_wanted);
        Some(())
    }
}
