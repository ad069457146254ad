//! Sending on a connection. Frames in a row for one connection share a doorbell and a completion.

use ironband_hca::verbs::{Operation, Payload, Send, SendFlags};
use ironband_hca::{Buffer, Id};

use super::{ConnectionId, Role, SEND_DEPTH};
use crate::Ipoib;
use crate::queues::DATAGRAM_LEN_MAX;

/// A frame up to this long that travels alone is copied into its request: an ACK, or a usual ping.
pub(crate) const INLINE_LEN: usize = 88;
/// Half of a send queue, so that the card has work while a batch completes.
const BATCH_MAX: usize = SEND_DEPTH as usize / 2;

#[derive(Default)]
pub(super) struct Batch<'m> {
    /// `None` while there is no request.
    connection: Option<ConnectionId>,
    requests: heapless::Vec<Send<'m, 'm>, BATCH_MAX>,
}

impl Batch<'_> {
    pub(super) fn discard(&mut self, id: ConnectionId) {
        if self.connection.take_if(|own| *own == id).is_some() {
            self.requests.clear();
        }
    }
}

impl<'m> Ipoib<'m> {
    pub(crate) fn send_connected(&mut self, id: ConnectionId, frame: Buffer<'m>) {
        if self.connections.batch.connection != Some(id) {
            self.post_connected();
        }
        let connections = &mut self.connections;
        let Some(entry) = connections.table.pool.get_mut(id) else {
            return;
        };
        (entry.in_flight, entry.last_used) = (entry.in_flight + 1, self.now);
        connections.in_flight += 1;
        connections.congested += usize::from(entry.in_flight == SEND_DEPTH);
        self.counters.tx_connected += 1;
        self.counters.tx_bytes += frame.len() as u64;
        // There are few large buffers, so each leaves at once and comes back by itself.
        let is_large = frame.room() > DATAGRAM_LEN_MAX;
        let batch = &mut connections.batch;
        batch.connection = Some(id);
        let pushed = batch.requests.push(Send {
            id: 0,
            operation: Operation::Send,
            payload: Payload::Buffer(frame),
            flags: SendFlags::NONE,
        });
        debug_assert!(pushed.is_ok(), "a full batch is posted at once");
        if is_large || batch.requests.is_full() {
            self.post_connected();
        }
    }

    #[inline]
    pub(crate) fn post_connected(&mut self) {
        if let Some(id) = self.connections.batch.connection.take() {
            self.post_batch(id);
        }
    }

    /// The last request is signalled, and its id says how many its completion stands for.
    #[inline(never)]
    fn post_batch(&mut self, id: ConnectionId) {
        let requests = &mut self.connections.batch.requests;
        let count = requests.len() as u64;
        let (Some(entry), Some(last)) = (self.connections.table.pool.get(id), requests.last_mut())
        else {
            return requests.clear();
        };
        (last.id, last.flags) = (count, SendFlags::SIGNAL);
        let posted = match &last.payload {
            Payload::Buffer(frame) if count == 1 && frame.len() <= INLINE_LEN => {
                let payload = Payload::Inline(frame);
                entry.sends.post(&mut [Send { payload, ..*last }])
            }
            _ => entry.sends.post(requests),
        };
        requests.clear();
        if posted.is_err() {
            self.on_connected_failure(id.to_bits());
        }
    }

    pub(crate) fn on_connected_sent(&mut self, token: u64, count: u64) {
        let Some(entry) = self.connections.table.pool.get_mut(Id::from_bits(token)) else {
            return;
        };
        let count = entry.in_flight.min(count as u32);
        let was_full = entry.in_flight == SEND_DEPTH && count > 0;
        entry.in_flight -= count;
        self.connections.in_flight -= count;
        if let (Role::Outbound { neighbour, .. }, true) = (entry.role, was_full) {
            self.connections.congested -= 1;
            self.release_waiting(neighbour);
        }
    }
}
