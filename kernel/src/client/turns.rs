//! Awaited sends, reads, writes and atomics. An endpoint has one in flight, and futures take turns.

use core::cell::Cell;
use core::slice;

use ironband_hca::verbs::{self, Completion, Done, Operation, Payload, Send, SendFlags};
use ironband_hca::{Buffer, RawBuffer};

use super::queues::Queues;
use super::waiters::Side;
use super::{Error, Failed};

/// The turns on one endpoint, whose [`Queues`] each call is given.
#[derive(Default)]
pub(super) struct Turns {
    /// A future holds the turn.
    is_taken: Cell<bool>,
    /// A future that was waiting has been woken to take it.
    is_offered: Cell<bool>,
    /// Tells one offer from the next.
    offers: Cell<u32>,
    /// The awaited request, until it completes. It outlasts a future that was dropped.
    in_flight: Cell<Option<BufferName>>,
}

/// The awaited request is known by its buffer, which leaves every id to the application. The room
/// tells a window at the very end of one buffer from one at the start of the next.
#[derive(Clone, Copy, PartialEq, Eq)]
struct BufferName {
    bus_address: u64,
    room: usize,
}

impl BufferName {
    fn of(buffer: &Buffer<'_>) -> Self {
        Self {
            bus_address: buffer.bus_address(),
            room: buffer.room(),
        }
    }
}

/// Held by the future that may post the one awaited request.
pub(super) struct Turn<'a, 'm> {
    turns: &'a Turns,
    queues: &'a Queues<'m>,
}

impl Drop for Turn<'_, '_> {
    fn drop(&mut self) {
        self.turns.is_taken.set(false);
        self.turns.offer(self.queues);
    }
}

/// Passes the turn on if a future is dropped after it was offered to it.
struct Applicant<'a, 'm>(&'a Turns, &'a Queues<'m>);

impl Drop for Applicant<'_, '_> {
    fn drop(&mut self) {
        self.0.offer(self.1);
    }
}

impl Turns {
    /// Waits for other futures' requests, and for one that a dropped future left.
    pub async fn take<'a, 'm>(&'a self, queues: &'a Queues<'m>) -> Result<Turn<'a, 'm>, Error> {
        let (endpoint, _applicant) = (&queues.endpoint, Applicant(self, queues));
        // A future that was offered the turn goes first. An offer that outlasts a round was made to
        // one that is not being polled.
        let mut seen = None;
        while self.is_offered.get() && seen.replace(self.offers.get()) != seen {
            endpoint.scope.task.yield_now().await;
        }
        let take = || {
            if self.is_taken.get() {
                // The holder may have been forgotten.
                return endpoint.check_open().err().map(Err);
            }
            self.is_taken.set(true);
            self.is_offered.set(false);
            Some(Ok(()))
        };
        endpoint
            .scope
            .task
            .wait(&endpoint.waiters.turn, take)
            .await?;
        let turn = Turn {
            turns: self,
            queues,
        };
        if self.in_flight.get().is_some() {
            turn.completion().await?;
        }
        Ok(turn)
    }

    fn offer(&self, queues: &Queues<'_>) {
        // After a close, the queue may be that of another endpoint in the same slot.
        if !self.is_taken.get() {
            let waiters = &queues.endpoint.waiters.turn;
            let may_offer = !waiters.is_empty() && queues.endpoint.check_open().is_ok();
            self.is_offered.set(may_offer && waiters.wake_one());
            self.offers.update(|count| count.wrapping_add(1));
        }
    }

    /// Takes a turn, and runs one request in it.
    pub async fn run<'m>(
        &self,
        queues: &Queues<'m>,
        operation: Operation,
        buffer: Buffer<'m>,
    ) -> Result<Buffer<'m>, Failed<'m>> {
        match self.take(queues).await {
            Ok(turn) => turn.run(operation, buffer).await,
            Err(error) => Err(Failed {
                error,
                buffer: Some(buffer),
            }),
        }
    }
}

impl<'m> Turn<'_, 'm> {
    pub async fn run(
        self,
        operation: Operation,
        buffer: Buffer<'m>,
    ) -> Result<Buffer<'m>, Failed<'m>> {
        if let Err(error) = self.clear_the_way().await {
            let buffer = Some(buffer);
            return Err(Failed { error, buffer });
        }
        let name = BufferName::of(&buffer);
        let mut request = Send {
            id: 0,
            operation,
            payload: Payload::Buffer(buffer),
            flags: SendFlags::SIGNAL | SendFlags::INLINE,
        };
        let post = || Ok(self.try_post(&mut request)?.then_some(()));
        if let Err(error) = self.queues.next_send_room(post).await {
            let buffer = match request.payload {
                Payload::Buffer(buffer) => Some(buffer),
                _ => None,
            };
            return Err(Failed { error, buffer });
        }
        self.turns.in_flight.set(Some(name));
        match self.completion().await? {
            Completion {
                done: Done::SendFailed(status),
                buffer,
                ..
            } => Err(Failed {
                error: self.queues.endpoint.explain_status(status),
                buffer,
            }),
            Completion { buffer, .. } => Ok(buffer.ok_or(Error::Closed)?),
        }
    }

    /// Moves the completions that a work queue is owed out of the way, each once it has a place.
    async fn clear_the_way(&self) -> Result<(), Error> {
        let queues = self.queues;
        while queues.is_owed() {
            let next = queues.next(Side::Send, || {
                queues
                    .endpoint
                    .scope
                    .table()
                    .endpoints
                    .check_room_for_unread()?;
                queues.poll_or_arm(Side::Send)
            });
            queues.set_aside(next.await?)?;
        }
        Ok(())
    }

    /// False if there is no room yet. A work queue's unsignalled requests may fill the queue.
    fn try_post(&self, request: &mut Send<'_, 'm>) -> Result<bool, Error> {
        let queues = self.queues;
        let mut post = || match queues.post_sends(slice::from_mut(request)) {
            Ok(()) => Ok(true),
            Err(refused) if refused.error == verbs::Error::QueueFull => Ok(false),
            Err(refused) => Err(queues.endpoint.explain(refused.error)),
        };
        if post()? {
            return Ok(true);
        }
        while let Some(completion) = queues.poll_or_arm(Side::Send)? {
            queues.set_aside(completion)?;
        }
        post()
    }

    /// That of the request in flight.
    async fn completion(&self) -> Result<Completion<'m>, Error> {
        let (queues, in_flight) = (self.queues, &self.turns.in_flight);
        loop {
            let completion = queues
                .next(Side::Send, || queues.poll_or_arm(Side::Send))
                .await?;
            if completion.buffer.as_ref().map(BufferName::of) == in_flight.get() {
                in_flight.set(None);
                return Ok(completion);
            }
            queues.set_aside(completion)?;
        }
    }
}
