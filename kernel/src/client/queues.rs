//! Posting to an endpoint's queues, polling them, and waiting for a completion.
//!
//! The task is the only consumer of an endpoint's own completion queues. The DPC only wakes it when
//! an armed one has fired.

use core::cell::Cell;
use core::mem::replace;
use core::pin::Pin;
use core::task::{Context, Poll};

use heapless::vec::{Vec, VecView};
use ironband_hca::verbs::{
    self, Completion, Done, Polled, PostError, QpKind, ReceiveQueue, Send, SendQueue, Status,
};
use ironband_hca::{Buffer, BufferQueue, Id, WaitQueue};
use pin_project_lite::pin_project;

use super::endpoint::Endpoint;
use super::table::{Cqs, EndpointSpec, Opened, SharedCq};
use super::waiters::Side;
use super::{Client, Error, Failed, Options};

/// After this many results in a row that needed no wait, the DPC and the other tasks get a round.
/// A card that refills a queue as fast as a task empties it would otherwise keep them out.
const STREAK_MAX: u8 = 64;

/// Room for a completion.
pub(super) type One<'m> = Vec<Completion<'m>, 1>;

pin_project! {
    /// Yields once before `wait` if the streak is long enough.
    struct Paced<'a, F> {
        streak: &'a Cell<u8>,
        #[pin]
        wait: F,
    }
}

impl<F: Future> Future for Paced<'_, F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let streak = this.streak.take();
        if streak >= STREAK_MAX {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let progress = this.wait.poll(context);
        if progress.is_ready() {
            this.streak.set(streak + 1);
        }
        progress
    }
}

pub(super) struct Queues<'m> {
    pub endpoint: Endpoint<'m>,
    sends: SendQueue<'m>,
    receives: ReceiveQueue<'m>,
    cqs: Cqs<'m>,
    receive_depth: u32,
    /// Some of its completions may be waiting in the table.
    has_unread: Cell<bool>,
    streak: Cell<u8>,
}

impl<'m> Queues<'m> {
    pub fn open(
        client: &Client<'m>,
        kind: QpKind,
        options: &Options,
        shared: Option<Id<SharedCq>>,
    ) -> Result<Self, Error> {
        let (scope, client) = client.on_card();
        let port = scope.link()?.port;
        let spec = EndpointSpec {
            client: client.slot,
            kind,
            port,
            options,
            shared,
        };
        let Opened {
            id,
            qp,
            sends,
            receives,
            cqs,
        } = scope.table().open_endpoint(&spec)?;
        Ok(Self {
            endpoint: Endpoint::new(scope, id, qp, port),
            sends,
            receives,
            cqs,
            receive_depth: options.receive_depth,
            has_unread: Cell::new(false),
            streak: Cell::new(0),
        })
    }

    /// The completions that have left a shared CQ, and that the application has yet to take.
    #[inline]
    fn held(&self, side: Side) -> usize {
        let Cqs::Shared(_) = self.cqs else {
            return 0;
        };
        let Endpoint { scope, id, .. } = self.endpoint;
        (scope.table().endpoints.shared_for(id)).map_or(0, |shared| shared.held(id, side))
    }

    /// How many more requests may be posted, if that is not for the driver alone to say. It gives a
    /// request's place back when the completion leaves the CQ, which for a shared one is before the
    /// application has it.
    fn room_left(&self, side: Side) -> Option<usize> {
        let room = match (self.held(side), side) {
            (0, _) => return None,
            (_, Side::Send) => self.sends.room(),
            (_, Side::Receive) => self.receives.room(),
        };
        Some((room.ok()? as usize).saturating_sub(self.held(side)))
    }

    /// Whether a signalled request's completion is still to be taken.
    #[inline]
    pub fn is_owed(&self) -> bool {
        self.sends.owes_reports() || self.held(Side::Send) != 0
    }

    pub fn post_receive(&self, buffer: Buffer<'m>) -> Result<(), Failed<'m>> {
        let mut buffers = BufferQueue::from(buffer);
        self.post_receives(&mut buffers).map_err(|error| Failed {
            error,
            buffer: buffers.pop(),
        })
    }

    #[inline]
    pub fn post_receives(&self, buffers: &mut BufferQueue<'m>) -> Result<(), Error> {
        let posted = match self.cqs {
            Cqs::Own(_) => self.receives.post(buffers),
            Cqs::Shared(_) => self.post_shared_receives(buffers),
        };
        posted.map_err(|error| self.endpoint.explain(error))
    }

    #[inline(never)]
    fn post_shared_receives(&self, buffers: &mut BufferQueue<'m>) -> Result<(), verbs::Error> {
        match self.room_left(Side::Receive) {
            Some(room) if room < buffers.len() => {
                let mut front = BufferQueue::new();
                (0..room)
                    .filter_map(|_| buffers.pop())
                    .for_each(|buffer| front.push(buffer));
                let posted = self.receives.post(&mut front);
                front.append(buffers);
                *buffers = front;
                posted.and(Err(verbs::Error::QueueFull))
            }
            _ => self.receives.post(buffers),
        }
    }

    #[inline]
    pub fn post_sends(&self, requests: &mut [Send<'_, 'm>]) -> Result<(), PostError> {
        match self.cqs {
            Cqs::Own(_) => self.sends.post(requests),
            Cqs::Shared(_) => self.post_shared_sends(requests),
        }
    }

    #[inline(never)]
    fn post_shared_sends(&self, requests: &mut [Send<'_, 'm>]) -> Result<(), PostError> {
        let room = self.room_left(Side::Send);
        let Some(posted) = room.filter(|&room| room < requests.len()) else {
            return self.sends.post(requests);
        };
        if posted > 0 {
            self.sends.post(&mut requests[..posted])?;
        }
        let error = verbs::Error::QueueFull;
        Err(PostError { posted, error })
    }

    /// Appends completions, as far as `into` has room, and tells the connection manager what they
    /// show: that the peer is there, or that the QP has stopped.
    #[inline]
    pub fn poll(&self, side: Side, into: &mut VecView<Completion<'m>>) -> Result<(), Error> {
        self.take(side, false, into)
    }

    #[inline(always)]
    fn take(
        &self,
        side: Side,
        will_wait: bool,
        into: &mut VecView<Completion<'m>>,
    ) -> Result<(), Error> {
        let endpoint = &self.endpoint;
        let polled = match &self.cqs {
            Cqs::Own(cqs) => {
                (cqs[side as usize].poll(into)).map_err(|error| endpoint.explain(error))?
            }
            Cqs::Shared(_) => self.poll_shared(side, will_wait, into)?,
        };
        match polled {
            Polled::Nothing => {}
            Polled::Successes => endpoint.note_traffic(),
            Polled::Failure => {
                endpoint.note_traffic();
                endpoint.notice_failure();
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn poll_shared(
        &self,
        side: Side,
        will_wait: bool,
        into: &mut VecView<Completion<'m>>,
    ) -> Result<Polled, Error> {
        let (endpoint, before) = (&self.endpoint, into.len());
        let polled = (endpoint.scope.table().endpoints.shared_for(endpoint.id))
            .and_then(|shared| shared.poll(endpoint.id, side, will_wait, into));
        polled.map_err(|error| endpoint.explain(error))?;
        Ok(match &into[before..] {
            [] => Polled::Nothing,
            new if new.iter().any(has_failed) => Polled::Failure,
            _ => Polled::Successes,
        })
    }

    /// If there is no completion, makes sure that the next one wakes the waiters of `side`.
    #[inline]
    pub fn poll_or_arm(&self, side: Side, into: &mut VecView<Completion<'m>>) -> Result<(), Error> {
        self.take(side, true, into)?;
        match into.is_empty() {
            true => self.arm(side, into),
            false => Ok(()),
        }
    }

    /// A CQ that was not armed yet is polled once more.
    fn arm(&self, side: Side, into: &mut VecView<Completion<'m>>) -> Result<(), Error> {
        let Endpoint { scope, id, .. } = self.endpoint;
        let mut table = scope.table();
        let slot = table.endpoints.get(id)?;
        if slot.queue_failed {
            drop(table);
            self.endpoint.report_failure();
            return Err(Error::Broken);
        }
        let is_new = match &self.cqs {
            Cqs::Own(_) if replace(&mut slot.armed[side as usize], true) => false,
            Cqs::Own(cqs) => cqs[side as usize].arm().map(|()| true)?,
            Cqs::Shared(_) => table.endpoints.shared_for(id)?.arm(id, side)?,
        };
        drop(table);
        match is_new {
            true => self.poll(side, into),
            false => Ok(()),
        }
    }

    /// Tries `attempt` whenever `side` may have a completion, until it has a result or fails.
    #[inline]
    pub fn next<T>(
        &self,
        side: Side,
        attempt: impl FnMut() -> Result<Option<T>, Error>,
    ) -> impl Future<Output = Result<T, Error>> {
        self.paced(&self.endpoint.waiters.completions[side as usize], attempt)
    }

    /// Likewise, whenever the send queue may have room.
    pub fn next_send_room<T>(
        &self,
        attempt: impl FnMut() -> Result<Option<T>, Error>,
    ) -> impl Future<Output = Result<T, Error>> {
        let waiters = match self.cqs {
            Cqs::Own(_) => &self.endpoint.waiters.completions[Side::Send as usize],
            Cqs::Shared(queue) => self.endpoint.scope.waiters().send_room.of(queue),
        };
        self.paced(waiters, attempt)
    }

    #[inline]
    fn paced<T, E>(
        &self,
        waiters: &WaitQueue,
        mut attempt: impl FnMut() -> Result<Option<T>, E>,
    ) -> impl Future<Output = Result<T, E>> {
        Paced {
            streak: &self.streak,
            wait: (self.endpoint.scope.task).wait(waiters, move || attempt().transpose()),
        }
    }

    /// What `shape` makes of the next receive. Nothing is taken from the queue until it can be
    /// returned.
    #[inline]
    pub fn receive<T>(
        &self,
        shape: impl Fn(Done, Buffer<'m>) -> Result<T, Failed<'m>>,
    ) -> impl Future<Output = Result<T, Failed<'m>>> {
        let attempt = move || {
            let mut one = One::new();
            self.poll_or_arm(Side::Receive, &mut one)?;
            let Some(Completion { done, buffer, .. }) = one.first_mut() else {
                return Ok(self.expect_a_receive().map(|()| None)?);
            };
            match (*done, buffer.take()) {
                (Done::ReceiveFailed(status), buffer) => Err(Failed {
                    error: self.endpoint.explain_status(status),
                    buffer,
                }),
                (done, buffer) => shape(done, buffer.ok_or(Error::Closed)?).map(Some),
            }
        };
        self.paced(
            &self.endpoint.waiters.completions[Side::Receive as usize],
            attempt,
        )
    }

    /// Fails once the endpoint has ended and every posted buffer has come back.
    pub fn expect_a_receive(&self) -> Result<(), Error> {
        if self.receives.room()? < self.receive_depth {
            return Ok(());
        }
        self.endpoint.ended().map_or(Ok(()), Err)
    }

    /// Keeps a work queue's completion. Only the failure of an unsignalled request can find no
    /// room, and its cause then becomes the caller's error.
    pub fn set_aside(&self, completion: Completion<'m>) -> Result<(), Error> {
        self.has_unread.set(true);
        let (Endpoint { scope, id, .. }, done) = (&self.endpoint, completion.done);
        let kept = scope.table().endpoints.keep_unread(*id, completion);
        match (kept, done) {
            (Err(_), Done::SendFailed(Status::Flushed)) => Ok(()),
            (Err(_), Done::SendFailed(status)) => Err(Error::Completion(status)),
            _ => kept,
        }
    }

    /// Appends what has been set aside, as far as `into` has room.
    #[inline]
    pub fn take_unread(&self, into: &mut VecView<Completion<'m>>) {
        if self.has_unread.get() {
            self.move_unread(into);
        }
    }

    #[cold]
    fn move_unread(&self, into: &mut VecView<Completion<'m>>) {
        let Endpoint { scope, id, .. } = self.endpoint;
        while self.has_unread.get() && !into.is_full() {
            match scope.table().endpoints.next_unread(id) {
                Some(completion) => _ = into.push(completion),
                None => self.has_unread.set(false),
            }
        }
    }
}

#[inline]
fn has_failed(completion: &Completion<'_>) -> bool {
    matches!(
        completion.done,
        Done::SendFailed(_) | Done::ReceiveFailed(_)
    )
}
