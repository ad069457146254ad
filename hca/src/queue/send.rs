//! A send queue: posting a batch with one doorbell, signalling often enough, and retiring.

use core::cell::Cell;
use core::mem;

use super::pages::Slot;
use super::request::RequestRules;
use crate::Buffer;
use crate::family::{Data, Destination, SHORT_INLINE_MAX, SendRing, Work, Written};
use crate::memory::Cursor;
use crate::types::{Error, Operation, Payload, PostError, Send, SendFlags};

/// The state of a slot whose sender is to hear of success is its WQE's name, in the byte order of a
/// completion. This is added for any other sender.
const SILENT: u32 = 1 << 16;
/// The state of a slot that holds no request, and so no buffer.
const FREE: u32 = 2 << 16;

#[inline]
fn reported(wqe: u16) -> u32 {
    wqe.to_be().into()
}

/// A request that has left the queue.
pub struct Retired<'m> {
    pub id: u64,
    pub buffer: Option<Buffer<'m>>,
    /// The sender asked to hear of success.
    pub is_reported: bool,
}

pub struct SendQueue<'m, R> {
    ring: R,
    /// The slot for the next request. There are as many as the queue is deep.
    head: Cursor<'m, Slot<'m>>,
    /// That of the oldest which has not been retired.
    tail: Cursor<'m, Slot<'m>>,
    rules: RequestRules,
    depth: u32,
    /// Requests are refused while this is false.
    pub is_open: Cell<bool>,
    /// The requests since the last that asked for a completion.
    unsignalled: Cell<u32>,
    /// One request in each half of the queue is signalled, so that the queue cannot fill with
    /// requests that no completion retires.
    unsignalled_max: u32,
}

impl<'m, R: SendRing> SendQueue<'m, R> {
    pub fn new(ring: R, slots: &'m [Slot<'m>], depth: u32, rules: RequestRules) -> Self {
        let slots = &slots[..depth.max(1) as usize];
        // A queue with no depth is always full.
        let state = if depth == 0 { u32::MAX } else { FREE };
        slots.iter().for_each(|slot| slot.state.set(state));
        Self {
            ring,
            head: Cursor::new(slots),
            tail: Cursor::new(slots),
            rules,
            depth,
            is_open: Cell::new(false),
            unsignalled: Cell::new(0),
            unsignalled_max: depth.saturating_sub(1) / 2,
        }
    }

    /// Before the QP leaves the reset state.
    pub fn prepare(&self, number: u32) {
        self.ring.prepare(number);
    }

    /// After the card has reset the QP: the buffers go to their pools.
    pub fn clear(&self) {
        for _ in 0..self.outstanding().count() {
            self.take_oldest();
        }
        self.unsignalled.set(0);
    }

    /// Posts `requests` in order from the one at `first` on, and rings for them all with one
    /// doorbell. `resolve` finds where a datagram goes.
    #[inline]
    pub fn post<'a>(
        &self,
        requests: &mut [Send<'_, 'm>],
        first: usize,
        resolve: impl Fn(&Operation) -> Result<Option<Destination<'a, R::Address>>, Error>,
    ) -> Result<(), PostError>
    where
        R::Address: 'a,
    {
        let (mut posted, mut to_push, alone) = (first, None, requests.len() == 1);
        let outcome = requests.iter_mut().skip(first).try_for_each(|request| {
            self.check_room()?;
            let work = Work {
                operation: &request.operation,
                data: self.rules.check(request)?,
                destination: resolve(&request.operation)?,
                flags: request.flags,
                signalled: self.is_signalled(request.flags),
                alone,
            };
            let (written, signalled) = (self.ring.write(&work)?, work.signalled);
            self.record(written.name, request.flags, signalled, request);
            (posted, to_push) = (posted + 1, written.to_push);
            Ok(())
        });
        if posted != 0 {
            self.ring.ring_doorbell(to_push);
        }
        outcome.map_err(|error| PostError { posted, error })
    }

    /// The short cut for one request, on a reliable QP that is open. False if it is left to
    /// [`Self::post`].
    #[inline]
    pub fn post_usual(&self, request: &mut Send<'_, 'm>) -> bool {
        // This much needs few registers, so the rest is kept out of its way.
        if let Payload::Buffer(_) = request.payload
            && request.flags == SendFlags::SIGNAL
        {
            return self.write_usual(request, SendFlags::SIGNAL, true);
        }
        self.post_less_usual(request)
    }

    #[inline(never)]
    fn post_less_usual(&self, request: &mut Send<'_, 'm>) -> bool {
        self.write_any_usual(request, true)
    }

    /// The same for several. Gives how many it leaves, and rings only if that is none.
    #[inline]
    pub fn post_usual_batch(&self, requests: &mut [Send<'_, 'm>]) -> usize {
        self.post_while(
            requests,
            #[inline(always)]
            |request| self.write_any_usual(request, false),
        )
    }

    /// Has `write` take requests for as long as it says true. Gives how many are left, and rings only
    /// if that is none.
    #[inline(always)]
    pub fn post_while(
        &self,
        mut requests: &mut [Send<'_, 'm>],
        write: impl Fn(&mut Send<'_, 'm>) -> bool,
    ) -> usize {
        if requests.is_empty() {
            return 0;
        }
        while let [request, ..] = requests {
            if !write(request) {
                return requests.len();
            }
            requests = &mut requests[1..];
        }
        self.ring.ring_doorbell(None);
        0
    }

    /// The short cut for a datagram of one piece, on an ordinary QP that is open. If it is `alone`,
    /// this also rings for it.
    #[inline(always)]
    pub fn write_datagram(
        &self,
        request: &mut Send<'_, 'm>,
        to: Destination<'_, R::Address>,
        alone: bool,
    ) -> bool {
        let (flags, signalled) = (request.flags, self.is_signalled(request.flags));
        let Some(data) = self
            .rules
            .usual_datagram(request)
            .filter(|_| self.has_room())
        else {
            return false;
        };
        let written = self.ring.write(&Work {
            operation: &Operation::Send,
            data,
            destination: Some(to),
            flags,
            signalled,
            alone,
        });
        self.finish(written.ok(), flags, signalled, request, alone)
    }

    #[inline(always)]
    fn write_any_usual(&self, request: &mut Send<'_, 'm>, alone: bool) -> bool {
        match request.flags {
            SendFlags::SIGNAL => self.write_usual(request, SendFlags::SIGNAL, alone),
            flags if (SendFlags::SIGNAL | SendFlags::INLINE).contains(flags) => {
                self.write_usual(request, flags, alone)
            }
            _ => false,
        }
    }

    /// The usual request is a plain send of one piece, in a WQE of the least size. If it is `alone`,
    /// this also rings for it.
    ///
    /// Each arm gets a copy of the ring's writer in which all but the data is known, and so little is
    /// left but the stores.
    #[inline(always)]
    fn write_usual(&self, request: &mut Send<'_, 'm>, flags: SendFlags, alone: bool) -> bool {
        if !matches!(request.operation, Operation::Send) || !self.has_room() {
            return false;
        }
        let signalled = self.is_signalled(flags);
        let work = |data| Work {
            operation: &Operation::Send,
            data,
            destination: None,
            flags: SendFlags::NONE,
            signalled,
            alone,
        };
        let written = match self
            .rules
            .one_piece(&request.payload, flags.contains(SendFlags::INLINE))
        {
            Some(data @ Data::Pointer(..)) => self.ring.write(&work(data)),
            Some(Data::Inline(bytes)) if (1..=SHORT_INLINE_MAX).contains(&bytes.len()) => {
                self.ring.write(&work(Data::Inline(bytes)))
            }
            _ => return false,
        };
        self.finish(written.ok(), flags, signalled, request, alone)
    }

    #[inline(always)]
    fn finish(
        &self,
        written: Option<Written<'_>>,
        flags: SendFlags,
        signalled: bool,
        request: &mut Send<'_, 'm>,
        alone: bool,
    ) -> bool {
        let Some(written) = written else {
            return false;
        };
        self.record(written.name, flags, signalled, request);
        if alone {
            self.ring.ring_doorbell(written.to_push);
        }
        true
    }

    /// Retires the request that a completion names and the unsignalled ones before it. `None` if it
    /// is not outstanding.
    pub fn retire(&self, wqe: u16) -> Option<Retired<'m>> {
        let earlier = self
            .outstanding()
            .position(|state| state & !SILENT == reported(wqe))?;
        for _ in 0..earlier {
            self.take_oldest();
        }
        Some(self.take_oldest())
    }

    /// The short cut for when that request is the oldest, and its sender is to hear of it.
    #[inline]
    pub fn retire_usual(&self, wqe: u16) -> Option<Retired<'m>> {
        (self.tail.get().state.get() == reported(wqe)).then(|| self.take_oldest())
    }

    /// How many more requests it has slots for.
    pub fn room(&self) -> u32 {
        if self.has_room() {
            self.depth - self.tail.steps_to(&self.head) as u32
        } else {
            0
        }
    }

    /// Whether a sender has yet to hear of a request that it signalled.
    #[inline]
    pub fn owes_reports(&self) -> bool {
        self.tail.get().state.get() != FREE && self.outstanding().any(|state| state < SILENT)
    }

    /// The states of the requests that have not been retired, from the oldest on.
    #[inline]
    fn outstanding(&self) -> impl Iterator<Item = u32> {
        let states = self.tail.lap().map(|slot| slot.state.get());
        states.take_while(|&state| state < FREE)
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.head.get().state.get() == FREE
    }

    #[inline]
    fn check_room(&self) -> Result<(), Error> {
        if !self.is_open.get() {
            Err(Error::WrongState)
        } else if !self.has_room() {
            Err(Error::QueueFull)
        } else {
            Ok(())
        }
    }

    #[inline]
    fn is_signalled(&self, flags: SendFlags) -> bool {
        flags.contains(SendFlags::SIGNAL) || self.unsignalled.get() >= self.unsignalled_max
    }

    /// Takes the buffer of a request that the card has been given.
    #[inline(always)]
    fn record(&self, wqe: u16, flags: SendFlags, signalled: bool, request: &mut Send<'_, 'm>) {
        let slot = self.head.get();
        self.head.advance();
        slot.id.set(request.id);
        if flags.contains(SendFlags::SIGNAL) {
            slot.state.set(reported(wqe));
            self.unsignalled.set(0);
        } else {
            slot.state.set(SILENT | reported(wqe));
            (self.unsignalled).update(|count| if signalled { 0 } else { count + 1 });
        }
        if let Payload::Buffer(_) = request.payload
            && let Payload::Buffer(buffer) = mem::take(&mut request.payload)
        {
            // A free slot has no buffer to drop.
            mem::forget(slot.buffer.replace(Some(buffer)));
        }
    }

    #[inline]
    fn take_oldest(&self) -> Retired<'m> {
        let slot = self.tail.get();
        self.tail.advance();
        Retired {
            is_reported: slot.state.replace(FREE) < SILENT,
            id: slot.id.get(),
            buffer: slot.buffer.take(),
        }
    }
}
