//! The counters that a driver can read: traffic by QP's choice of counter, and transport errors.

use ironband_fabric::Packet;

use crate::card::Device;
use crate::card::control::{Command, Outcome};
use crate::card::limits::COUNTERS;
use crate::card::queue::Syndrome;
use crate::layout::Field;
use crate::layout::mailbox::{counter, diagnostics};

/// In QUERY_IF_STAT's modifier.
const CLEAR_COUNTER: u32 = 1 << 31;

#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    packets: u64,
    bytes: u64,
}

impl Traffic {
    pub fn add(&mut self, packet: &Packet) {
        self.packets += 1;
        self.bytes += packet.wire_length() as u64;
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Counter {
    pub sent: Traffic,
    pub received: Traffic,
}

pub(super) struct Counters {
    traffic: Vec<Counter>,
    errors: [u8; diagnostics::BYTES],
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            traffic: Vec::new(),
            errors: [0; diagnostics::BYTES],
        }
    }
}

impl Counters {
    pub fn traffic(&mut self, index: u32) -> &mut Counter {
        let index = (index % COUNTERS) as usize;
        if self.traffic.len() <= index {
            self.traffic.resize(index + 1, Counter::default());
        }
        &mut self.traffic[index]
    }
}

impl Device<'_> {
    pub(in crate::card) fn query_counter(&mut self, command: &mut Command) -> Outcome {
        let stored = self.hca.transport.counters.traffic(command.modifier);
        let Counter { sent, received } = *stored;
        if command.modifier & CLEAR_COUNTER != 0 {
            *stored = Counter::default();
        }
        let out = &mut [0; counter::BYTES];
        counter::RECEIVED_PACKETS.set(out, received.packets);
        counter::RECEIVED_BYTES.set(out, received.bytes);
        counter::SENT_PACKETS.set(out, sent.packets);
        counter::SENT_BYTES.set(out, sent.bytes);
        self.write_mailbox(command, out)
    }

    pub(in crate::card) fn query_diagnostics(&mut self, command: &mut Command) -> Outcome {
        let errors = self.hca.transport.counters.errors;
        self.write_mailbox(command, &errors)
    }

    pub(in crate::card) fn count_error(&mut self, counter: Field) {
        let errors = &mut self.hca.transport.counters.errors;
        let count = counter.get(errors).wrapping_add(1);
        counter.set(errors, count);
    }

    pub(super) fn count_failure(&mut self, syndrome: Syndrome, is_send: bool) {
        self.count_error(match (syndrome, is_send) {
            (Syndrome::LocalLength, true) => diagnostics::SEND_LENGTH,
            (Syndrome::LocalLength, false) => diagnostics::RECEIVE_LENGTH,
            (Syndrome::LocalProtection, true) => diagnostics::SEND_PROTECTION,
            (Syndrome::LocalProtection, false) => diagnostics::RECEIVE_PROTECTION,
            (Syndrome::Flushed, true) => diagnostics::SEND_FLUSHED,
            (Syndrome::Flushed, false) => diagnostics::RECEIVE_FLUSHED,
            (Syndrome::LocalOperation, _) => diagnostics::SEND_OPERATION,
            (Syndrome::BadResponse, _) => diagnostics::BAD_RESPONSE,
            (Syndrome::RemoteInvalidRequest, _) => diagnostics::SENT_INVALID_REQUEST,
            (Syndrome::RemoteAccess, _) => diagnostics::SENT_BAD_ACCESS,
            (Syndrome::RemoteOperation, _) => diagnostics::REMOTE_OPERATION,
            (Syndrome::RetriesExceeded, _) => diagnostics::RETRIES_EXCEEDED,
            (Syndrome::RnrRetriesExceeded, _) => diagnostics::RNR_RETRIES_EXCEEDED,
        });
    }
}
