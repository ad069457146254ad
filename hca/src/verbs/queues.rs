//! The data path. No call here waits, takes a lock or reads a register.
//!
//! Each queue has one of these objects, from the verb that created it. The ring and the posted
//! buffers stay the device's, so the object does not keep its queue open, and may be dropped or
//! forgotten. Once the queue is closed or the card lost, every call gives [`Error::Stale`].

use core::fmt;

use heapless::vec::VecView;

use crate::device::data_path::{self, ReceiveQueueId};
use crate::device::shortcuts::{CompletionShortcut, Progress, ReceiveShortcut, SendShortcut};
use crate::families::{AnyDevice, with_device};
use crate::types::{Completion, Cq, Error, Polled, PostError, Qp, Send};
use crate::{BufferQueue, Id};

/// A QP's send queue.
pub struct SendQueue<'m> {
    pub(super) device: AnyDevice<'m>,
    pub(super) qp: Id<Qp>,
    pub(super) shortcut: &'m dyn SendShortcut<'m>,
}

impl<'m> SendQueue<'m> {
    /// Posts `requests` in order with one doorbell, and takes the buffers of those that it posts.
    /// Allowed once the QP is ready to send; in an error state they complete as flushed.
    #[inline]
    pub fn post(&self, requests: &mut [Send<'_, 'm>]) -> Result<(), PostError> {
        let first = if let [request] = requests {
            if self.shortcut.post_one(self.qp.generation(), request) {
                return Ok(());
            }
            0
        } else {
            match self.shortcut.post_batch(self.qp.generation(), requests) {
                0 if !requests.is_empty() => return Ok(()),
                left => requests.len() - left,
            }
        };
        self.post_rest(requests, first)
    }

    /// How many more requests it has room for.
    pub fn room(&self) -> Result<u32, Error> {
        with_device!(self.device, |device| {
            Ok(device.tables().qps.open(self.qp)?.queues.sends.room())
        })
    }

    /// Whether a request that was posted with [`SIGNAL`](crate::verbs::SendFlags::SIGNAL) has yet
    /// to be polled.
    #[inline]
    pub fn owes_reports(&self) -> bool {
        (self.shortcut.owes_reports(self.qp.generation())).unwrap_or_else(|| {
            with_device!(self.device, |device| {
                (device.tables().qps.open(self.qp)).is_ok_and(|qp| qp.queues.sends.owes_reports())
            })
        })
    }

    #[inline(never)]
    fn post_rest(&self, requests: &mut [Send<'_, 'm>], first: usize) -> Result<(), PostError> {
        with_device!(self.device, |device| {
            data_path::post_send(&mut device.tables(), self.qp, requests, first)
        })
    }
}

/// A QP's own receive queue, or a shared one.
pub struct ReceiveQueue<'m> {
    pub(super) device: AnyDevice<'m>,
    pub(super) id: ReceiveQueueId,
    pub(super) shortcut: &'m dyn ReceiveShortcut<'m>,
    /// That of `id`.
    pub(super) generation: u32,
}

impl<'m> ReceiveQueue<'m> {
    /// Posts buffers from the front of `buffers`, each with all its room, until none is left or
    /// the queue is full ([`Error::QueueFull`]).
    #[inline]
    pub fn post(&self, buffers: &mut BufferQueue<'m>) -> Result<(), Error> {
        if self.shortcut.post(self.generation, buffers) {
            return Ok(());
        }
        self.post_any(buffers)
    }

    /// How many more buffers it would take.
    #[inline]
    pub fn room(&self) -> Result<u32, Error> {
        (self.shortcut.room(self.generation)).map_or_else(|| self.any_room(), Ok)
    }

    #[inline(never)]
    fn post_any(&self, buffers: &mut BufferQueue<'m>) -> Result<(), Error> {
        with_device!(self.device, |device| {
            data_path::post_receive(&mut device.tables(), self.id, buffers)
        })
    }

    #[inline(never)]
    fn any_room(&self) -> Result<u32, Error> {
        with_device!(self.device, |device| {
            data_path::receive_room(&mut device.tables(), self.id)
        })
    }
}

/// Where requests end.
pub struct CompletionQueue<'m> {
    pub(super) device: AnyDevice<'m>,
    pub(super) cq: Id<Cq>,
    pub(super) shortcut: &'m dyn CompletionShortcut<'m>,
}

impl<'m> CompletionQueue<'m> {
    /// Appends completions until `into` is full or there are no more.
    #[inline]
    pub fn poll(&self, into: &mut VecView<Completion<'m>>) -> Result<Polled, Error> {
        match self.shortcut.poll(self.cq.generation(), into) {
            Progress::All => Ok(Polled::Successes),
            Progress::Nothing => Ok(Polled::Nothing),
            unfinished => self.poll_rest(into, unfinished),
        }
    }

    /// Asks for one [`Event::Completions`](crate::verbs::Event::Completions). Poll again afterwards.
    #[inline]
    pub fn arm(&self) -> Result<(), Error> {
        let is_open = self.shortcut.arm(self.cq.generation());
        is_open.then_some(()).ok_or(Error::Stale)
    }

    #[inline(never)]
    fn poll_rest(
        &self,
        into: &mut VecView<Completion<'m>>,
        progress: Progress,
    ) -> Result<Polled, Error> {
        let polled = match progress {
            Progress::All | Progress::Some => Polled::Successes,
            Progress::Nothing | Progress::None => Polled::Nothing,
        };
        with_device!(self.device, |device| {
            data_path::poll_cq(&mut device.tables(), self.cq, into, polled)
        })
    }
}

impl fmt::Debug for SendQueue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SendQueue").field(&self.qp).finish()
    }
}

impl fmt::Debug for ReceiveQueue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReceiveQueue").field(&self.id).finish()
    }
}

impl fmt::Debug for CompletionQueue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionQueue").field(&self.cq).finish()
    }
}
