//! A completion queue: how far it has been read, and whether it is armed.

use core::cell::Cell;

use crate::dma::Region;
use crate::family::{CompletionEntry, CompletionRing, Glance};
use crate::types::Source;

pub struct CompletionQueue<R> {
    ring: R,
    /// The running index of the next entry to read.
    consumed: Cell<u32>,
    /// `None` while the card does not have the CQ.
    number: Cell<Option<u32>>,
    /// Its owner wants an event. The doorbell has been rung, or will be once the card has the CQ.
    is_armed: Cell<bool>,
    /// The card ignores a request to arm that has an old count.
    events: Cell<u32>,
}

impl<R: CompletionRing> CompletionQueue<R> {
    pub fn new(ring: R) -> Self {
        Self {
            ring,
            consumed: Cell::new(0),
            number: Cell::new(None),
            is_armed: Cell::new(false),
            events: Cell::new(0),
        }
    }

    /// Gives entries to `take` for as long as it says true, and then tells the card, once. Each comes
    /// with the message that it carries, if it has one.
    #[inline]
    pub fn poll(&self, mut take: impl FnMut(CompletionEntry, Option<Region<'_>>) -> bool) {
        let first = self.consumed.get();
        // The card cannot get a lap ahead before it is told.
        for _ in 0..self.ring.entries() {
            let index = self.consumed.get();
            let Some(entry) = self.ring.get(index) else {
                break;
            };
            self.advance();
            if !take(entry, self.ring.carried(index)) {
                break;
            }
        }
        if self.consumed.get() != first {
            self.release();
        }
    }

    /// At the next entry.
    #[inline(always)]
    pub fn glance(&self) -> Glance<'_> {
        self.ring.glance()
    }

    /// Of the datagram that a glance has shown, and whether its checksums are right.
    #[inline(always)]
    pub fn sender(&self) -> (Source, bool) {
        self.ring.sender()
    }

    /// Passes the next entry, which the card has written.
    #[inline]
    pub fn advance(&self) {
        self.ring.advance();
        self.consumed.update(|index| index.wrapping_add(1));
    }

    /// Gives the card back the entries that have been passed.
    #[inline]
    pub fn release(&self) {
        self.ring.release(self.consumed.get());
    }

    /// Takes out the waiting entries for which `remove` says true. The others close up towards the
    /// newest.
    pub fn purge(&self, mut remove: impl FnMut(CompletionEntry) -> bool) {
        let first = self.consumed.get();
        let waiting = (0..self.ring.entries())
            .take_while(|&age| self.ring.get(first.wrapping_add(age)).is_some())
            .count() as u32;
        let mut removed = 0;
        for index in (0..waiting).rev().map(|age| first.wrapping_add(age)) {
            if self.ring.get(index).is_some_and(&mut remove) {
                removed += 1;
            } else if removed != 0 {
                self.ring.move_entry(index, index.wrapping_add(removed));
            }
        }
        (0..removed).for_each(|_| self.advance());
        self.release();
    }

    /// Asks for one event.
    #[inline]
    pub fn arm(&self) {
        if !self.is_armed.replace(true)
            && let Some(number) = self.number.get()
        {
            (self.ring).arm(number, self.events.get(), self.consumed.get());
        }
    }

    /// The card has created the CQ, whose owner may have asked for an event already.
    pub fn start(&self, number: u32) {
        self.number.set(Some(number));
        if self.is_armed.take() {
            self.arm();
        }
    }

    #[inline]
    pub fn on_event(&self) {
        self.events.update(|count| count.wrapping_add(1));
        self.is_armed.set(false);
    }
}
