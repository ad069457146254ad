//! Awaited sends, reads, writes and atomics. An endpoint has one in flight, and futures take turns.

use core::cell::Cell;
use core::slice;

use ironband_hca::verbs::{self, Completion, Done, Operation, Payload, Send, SendFlags};
use ironband_hca::{Buffer, RawBuffer};

use super::queues::{One, Queues};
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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Claim {
    None,
    Waiting,
    Held,
}

/// One future's turn, which it has yet to take when it is made.
pub(super) struct Turn<'a, 'm> {
    turns: &'a Turns,
    queues: &'a Queues<'m>,
    claim: Claim,
}

impl Drop for Turn<'_, '_> {
    /// One that was waiting may have been offered the turn, and so passes it on too.
    #[inline]
    fn drop(&mut self) {
        if self.claim == Claim::Held {
            self.turns.is_taken.set(false);
        }
        if self.claim != Claim::None && !self.turns.is_taken.get() {
            self.turns.is_offered.set(false);
            if !self.queues.endpoint.waiters.turn.is_empty() {
                self.offer();
            }
        }
    }
}

impl Turns {
    #[inline]
    pub fn next<'a, 'm>(&'a self, queues: &'a Queues<'m>) -> Turn<'a, 'm> {
        Turn {
            turns: self,
            queues,
            claim: Claim::None,
        }
    }
}

impl<'m> Turn<'_, 'm> {
    fn offer(&self) {
        let (turns, endpoint) = (self.turns, &self.queues.endpoint);
        // After a close, the queue may be that of another endpoint in the same slot.
        (turns.is_offered).set(endpoint.check_open().is_ok() && endpoint.waiters.turn.wake_one());
        turns.offers.update(|count| count.wrapping_add(1));
    }

    /// Takes it, unless another future holds it.
    #[inline]
    fn try_take(&mut self) -> bool {
        if !self.turns.is_taken.replace(true) {
            self.turns.is_offered.set(false);
            self.claim = Claim::Held;
        }
        self.claim == Claim::Held
    }

    /// Waits for other futures' requests, and for one that a dropped future left.
    pub async fn take(&mut self) -> Result<(), Error> {
        let (turns, queues) = (self.turns, self.queues);
        let endpoint = &queues.endpoint;
        if self.claim == Claim::None {
            self.claim = Claim::Waiting;
        }
        // A future that was offered the turn goes first. An offer that outlasts a round was made to
        // one that is not being polled.
        let mut seen = None;
        while turns.is_offered.get() && seen.replace(turns.offers.get()) != seen {
            endpoint.scope.task.yield_now().await;
        }
        let take = || match self.try_take() {
            true => Some(Ok(())),
            // The holder may have been forgotten.
            false => endpoint.check_open().err().map(Err),
        };
        (endpoint.scope.task.wait(&endpoint.waiters.turn, take)).await?;
        if turns.in_flight.get().is_some() {
            let mut left = One::new();
            queues
                .next(Side::Send, || self.try_complete(&mut left))
                .await?;
        }
        Ok(())
    }

    /// Takes the turn if it has not been taken, and runs one request in it.
    pub async fn run(
        mut self,
        operation: Operation,
        buffer: Buffer<'m>,
    ) -> Result<Buffer<'m>, Failed<'m>> {
        let (turns, queues, name) = (self.turns, self.queues, BufferName::of(&buffer));
        let mut request = Send {
            id: 0,
            operation,
            payload: Payload::Buffer(buffer),
            flags: SendFlags::SIGNAL | SendFlags::INLINE,
        };
        let is_clear = !turns.is_offered.get() && self.try_take() && !queues.is_owed();
        let is_posted = is_clear
            && turns.in_flight.get().is_none()
            && queues.post_sends(slice::from_mut(&mut request)).is_ok();
        if !is_posted && let Err(error) = self.wait_and_post(&mut request).await {
            let buffer = match request.payload {
                Payload::Buffer(buffer) => Some(buffer),
                _ => None,
            };
            return Err(Failed { error, buffer });
        }
        turns.in_flight.set(Some(name));
        let mut one = One::new();
        queues
            .next(Side::Send, || self.try_complete(&mut one))
            .await?;
        let Completion { done, buffer, .. } = &mut one[0];
        match (*done, buffer.take()) {
            (Done::SendFailed(status), buffer) => Err(Failed {
                error: queues.endpoint.explain_status(status),
                buffer,
            }),
            (_, buffer) => Ok(buffer.ok_or(Error::Closed)?),
        }
    }

    /// For a request that something is in the way of.
    async fn wait_and_post(&mut self, request: &mut Send<'_, 'm>) -> Result<(), Error> {
        self.take().await?;
        // The completions that a work queue is owed move aside, each once it has a place.
        let queues = self.queues;
        while queues.is_owed() {
            let next = queues.next(Side::Send, || {
                (queues.endpoint.scope.table().endpoints).check_room_for_unread()?;
                Ok(self.set_one_aside()?.then_some(()))
            });
            next.await?;
        }
        let post = || Ok(self.try_post(request)?.then_some(()));
        queues.next_send_room(post).await
    }

    /// False if there is none.
    fn set_one_aside(&self) -> Result<bool, Error> {
        let mut one = One::new();
        self.queues.poll_or_arm(Side::Send, &mut one)?;
        let kept = one
            .pop()
            .map(|completion| self.queues.set_aside(completion));
        Ok(kept.transpose()?.is_some())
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
        while self.set_one_aside()? {}
        post()
    }

    /// Puts the completion of the request in flight in `one`, once there is one. Those before it are
    /// of a work queue's requests that have failed, and no more than the queue holds.
    #[inline]
    fn try_complete(&self, one: &mut One<'m>) -> Result<Option<()>, Error> {
        let (queues, in_flight) = (self.queues, &self.turns.in_flight);
        loop {
            queues.poll_or_arm(Side::Send, one)?;
            let Some(completion) = one.first() else {
                return Ok(None);
            };
            if completion.buffer.as_ref().map(BufferName::of) == in_flight.get() {
                in_flight.set(None);
                return Ok(Some(()));
            }
            one.pop().map_or(Ok(()), |other| queues.set_aside(other))?;
        }
    }
}
