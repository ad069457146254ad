//! The SA's answers on their way out: single MADs, and tables in RMPP segments.

use std::collections::BTreeMap;

use super::Outgoing;
use crate::mad::sa::{self, rmpp};
use crate::mad::{self, Mad};
use crate::packet::Headers;
use crate::{MILLISECOND, Nanos};

const TRANSFERS_MAX: usize = 64;
const ACK_TIMEOUT: Nanos = 500 * MILLISECOND;
const RESENDS: u8 = 8;

/// The requester's LID and QP, and its transaction.
type Key = (u16, u32, u64);

fn key(reply: &Headers, mad: &Mad) -> Key {
    (reply.lrh.dlid, reply.bth.dest_qp, mad::TID.get(mad))
}

/// Segments count from 1.
struct Transfer {
    headers: Headers,
    template: Mad,
    table: Vec<u8>,
    acknowledged: usize,
    sent: usize,
    window_last: usize,
    timeout: Nanos,
    resends_left: u8,
}

impl Transfer {
    fn segments(&self) -> usize {
        self.table.len().div_ceil(sa::DATA_BYTES).max(1)
    }

    fn can_send(&self) -> bool {
        self.sent < self.window_last.min(self.segments())
    }

    fn segment(&self, number: usize) -> Mad {
        let data = self
            .table
            .chunks(sa::DATA_BYTES)
            .nth(number - 1)
            .unwrap_or_default();
        let (first, last) = (number == 1, number == self.segments());
        let length = match (first, last) {
            (true, _) => self.table.len() + self.segments() * sa::HEADER_BYTES,
            (_, true) => data.len() + sa::HEADER_BYTES,
            _ => 0,
        };
        let mut mad = self.template;
        rmpp::VERSION.set(&mut mad, 1);
        rmpp::KIND.set(&mut mad, rmpp::DATA);
        rmpp::RESPONSE_TIME.set(&mut mad, rmpp::NO_RESPONSE_TIME);
        rmpp::ACTIVE.set(&mut mad, true);
        rmpp::FIRST.set(&mut mad, first);
        rmpp::LAST.set(&mut mad, last);
        rmpp::SEGMENT.set(&mut mad, number as u32);
        rmpp::PAYLOAD_LENGTH.set(&mut mad, length as u32);
        mad[sa::DATA_OFFSET..].fill(0);
        mad[sa::DATA_OFFSET..][..data.len()].copy_from_slice(data);
        mad
    }

    /// Takes an ACK, a STOP or an ABORT, and says whether the transfer goes on.
    fn control(&mut self, mad: &Mad) -> bool {
        let (segment, window_last) = (
            rmpp::SEGMENT.get(mad) as usize,
            rmpp::WINDOW_LAST.get(mad) as usize,
        );
        if rmpp::KIND.get(mad) != rmpp::ACK || segment > self.window_last || window_last < segment {
            return false;
        }
        if segment > self.acknowledged {
            (self.acknowledged, self.resends_left) = (segment, RESENDS);
            self.sent = self.sent.max(segment);
        }
        self.window_last = self.window_last.max(window_last);
        self.acknowledged < self.segments()
    }

    /// Sends what is due, and says whether the transfer goes on.
    fn poll(&mut self, now: Nanos, out: &mut Vec<Outgoing>) -> bool {
        if !self.can_send() && self.timeout <= now {
            let Some(left) = self.resends_left.checked_sub(1) else {
                return false;
            };
            (self.resends_left, self.sent, self.timeout) =
                (left, self.acknowledged, now + ACK_TIMEOUT);
        }
        while self.can_send() {
            self.sent += 1;
            self.timeout = now + ACK_TIMEOUT;
            out.push(Outgoing::Routed(
                Box::new(self.headers),
                self.segment(self.sent),
            ));
        }
        true
    }
}

#[derive(Default)]
pub(super) struct Replies {
    single: Vec<Outgoing>,
    transfers: BTreeMap<Key, Transfer>,
}

impl Replies {
    pub fn send(&mut self, headers: &Headers, mad: Mad) {
        self.single.push(Outgoing::Routed(Box::new(*headers), mad));
    }

    pub fn has_room(&self) -> bool {
        self.transfers.len() < TRANSFERS_MAX
    }

    /// Starts to send a table. A repeated request starts again.
    pub fn send_table(&mut self, headers: &Headers, template: Mad, table: Vec<u8>) {
        let transfer = Transfer {
            headers: *headers,
            template,
            table,
            acknowledged: 0,
            sent: 0,
            window_last: 1,
            timeout: 0,
            resends_left: RESENDS,
        };
        self.transfers.insert(key(headers, &template), transfer);
    }

    pub fn control(&mut self, reply: &Headers, mad: &Mad) {
        let key = key(reply, mad);
        if self
            .transfers
            .get_mut(&key)
            .is_some_and(|transfer| !transfer.control(mad))
        {
            self.transfers.remove(&key);
        }
    }

    pub fn deadline(&self) -> Option<Nanos> {
        let due = |transfer: &Transfer| {
            if transfer.can_send() {
                0
            } else {
                transfer.timeout
            }
        };
        if self.single.is_empty() {
            self.transfers.values().map(due).min()
        } else {
            Some(0)
        }
    }

    pub fn poll(&mut self, now: Nanos, out: &mut Vec<Outgoing>) {
        out.append(&mut self.single);
        self.transfers.retain(|_, transfer| transfer.poll(now, out));
    }
}
