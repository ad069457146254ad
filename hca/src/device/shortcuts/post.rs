//! The short cuts for posting.

use super::QpQueues;
use crate::BufferQueue;
use crate::family::{Destination, Objects};
use crate::memory::Seat;
use crate::types::{Operation, Send};

/// In a request's Q_Key: use the QP's own.
pub const OWN_QKEY: u32 = 1 << 31;

pub trait SendShortcut<'m> {
    /// False if it has left `request` alone.
    fn post_one(&self, generation: u32, request: &mut Send<'_, 'm>) -> bool;
    /// Gives how many of `requests` it leaves. Unless that is none, the doorbell is still to ring.
    fn post_batch(&self, generation: u32, requests: &mut [Send<'_, 'm>]) -> usize;
    /// `None` unless the gate is open.
    fn owes_reports(&self, generation: u32) -> Option<bool>;
}

impl<'m, F: Objects<'m>> SendShortcut<'m> for Seat<QpQueues<'m, F>> {
    fn post_one(&self, generation: u32, request: &mut Send<'_, 'm>) -> bool {
        if !self.send_gate.admits(generation) {
            return self.post_datagram(generation, request);
        }
        self.sends.post_usual(request)
    }

    fn post_batch(&self, generation: u32, requests: &mut [Send<'_, 'm>]) -> usize {
        if !self.send_gate.admits(generation) {
            return self.post_datagrams(generation, requests);
        }
        self.sends.post_usual_batch(requests)
    }

    fn owes_reports(&self, generation: u32) -> Option<bool> {
        (self.send_gate.admits(generation)).then(|| self.sends.owes_reports())
    }
}

impl<'m, F: Objects<'m>> QpQueues<'m, F> {
    #[inline(never)]
    fn post_datagram(&self, generation: u32, request: &mut Send<'_, 'm>) -> bool {
        self.datagram_gate.admits(generation) && self.write_datagram(request, true)
    }

    #[inline(never)]
    fn post_datagrams(&self, generation: u32, requests: &mut [Send<'_, 'm>]) -> usize {
        if !self.datagram_gate.admits(generation) {
            return requests.len();
        }
        (self.sends).post_while(requests, |request| self.write_datagram(request, false))
    }

    #[inline(always)]
    fn write_datagram(&self, request: &mut Send<'_, 'm>, alone: bool) -> bool {
        let Operation::Datagram { ah, qpn, qkey, .. } = request.operation else {
            return false;
        };
        match self.addresses.borrow().get(ah) {
            Some(handle)
                if handle.pd == self.pd
                    && handle.vector.port == self.port
                    && qkey.0 & OWN_QKEY == 0 =>
            {
                let (address, route) = (&handle.address, None);
                let to = Destination {
                    address,
                    qpn,
                    qkey,
                    route,
                };
                self.sends.write_datagram(request, to, alone)
            }
            _ => false,
        }
    }
}

pub trait ReceiveShortcut<'m> {
    /// Posts all of `buffers`, or else none and says false.
    fn post(&self, generation: u32, buffers: &mut BufferQueue<'m>) -> bool;
    /// `None` unless the gate is open.
    fn room(&self, generation: u32) -> Option<u32>;
}

impl<'m, F: Objects<'m>> ReceiveShortcut<'m> for Seat<QpQueues<'m, F>> {
    fn post(&self, generation: u32, buffers: &mut BufferQueue<'m>) -> bool {
        self.receive_gate.admits(generation) && self.receives.post_usual(buffers)
    }

    fn room(&self, generation: u32) -> Option<u32> {
        (self.receive_gate.admits(generation)).then(|| self.receives.room())
    }
}

/// For a shared receive queue.
pub struct NoShortcut;

impl<'m> ReceiveShortcut<'m> for NoShortcut {
    fn post(&self, _: u32, _: &mut BufferQueue<'m>) -> bool {
        false
    }

    fn room(&self, _: u32) -> Option<u32> {
        None
    }
}
