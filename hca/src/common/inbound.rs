//! A ring of events or completions, which the card writes.

use core::cell::Cell;

use zerocopy::FromBytes;

use super::owner;
use crate::dma::{Entry, Region, Ring, RingSize};
use crate::memory::Cursor;

/// Each entry has `BYTES`, and the bit `OWNER` of its last byte tells on which lap it was written.
#[derive(Clone, Copy)]
pub struct InboundRing<'m, const BYTES: usize, const OWNER: u8>(Ring<'m, BYTES>);

impl<'m, const BYTES: usize, const OWNER: u8> InboundRing<'m, BYTES, OWNER> {
    const LAST_WORD: usize = BYTES - 4;

    /// Gives every entry to the card. On the first lap it writes 0 as the owner bit, so that
    /// zeroed memory would look full.
    pub fn new(memory: Region<'m>, entries: u32) -> Self {
        Self::marked(memory, entries, 0)
    }

    /// The same, with the bits of `mark` set beside each owner bit.
    pub fn marked(memory: Region<'m>, entries: u32, mark: u8) -> Self {
        let (stride, last) = (BYTES as u32, u32::from(mark | OWNER));
        let ring = Ring::new(memory, RingSize { entries, stride });
        (0..entries).for_each(|index| ring.entry(index).put32(Self::LAST_WORD, last));
        Self(ring)
    }

    #[inline]
    pub fn entries(self) -> u32 {
        self.0.entries()
    }

    #[inline]
    pub fn entry(self, index: u32) -> Region<'m> {
        self.0.entry(index)
    }

    /// At the first entry.
    pub fn reader(self) -> Reader<'m, BYTES, OWNER> {
        Reader {
            next: self.0.cursor(),
            lap: Cell::new(0),
        }
    }

    /// Whether the card has written the entry at the running `index`.
    #[inline]
    pub fn has(self, index: u32) -> bool {
        let last = self.0.entry(index).get8(BYTES - 1);
        owner::acquire(last & OWNER != 0, self.0.is_odd_lap(index))
    }

    #[inline]
    pub fn get<T: FromBytes>(self, index: u32) -> Option<T> {
        self.has(index).then(|| self.0.entry(index).read())
    }

    /// For a card whose owner bit does not alternate, so that every lap is like the first: the
    /// entry has been read, and is the card's again.
    #[inline]
    pub fn give_back(self, index: u32) {
        owner::release(|| self.0.entry(index).put32(Self::LAST_WORD, OWNER.into()));
    }

    /// Moves an entry that software holds over a later one, which keeps its owner bit.
    pub fn move_entry(self, from: u32, to: u32) {
        let (from, to, owner) = (self.0.entry(from), self.0.entry(to), u32::from(OWNER));
        for offset in (0..Self::LAST_WORD).step_by(4) {
            to.put32(offset, from.get32(offset));
        }
        let last = from.get32(Self::LAST_WORD) & !owner | to.get32(Self::LAST_WORD) & owner;
        to.put32(Self::LAST_WORD, last);
    }
}

/// Goes through a ring in order, with no index to work out.
pub struct Reader<'m, const BYTES: usize, const OWNER: u8> {
    next: Cursor<'m, Entry<BYTES>>,
    /// The owner bit of this lap.
    lap: Cell<u8>,
}

impl<'m, const BYTES: usize, const OWNER: u8> Reader<'m, BYTES, OWNER> {
    #[inline]
    pub fn entry(&self) -> Region<'m> {
        self.next.get().region()
    }

    /// The next entry if the card has written it, and its last byte without the owner bit.
    #[inline]
    pub fn peek(&self) -> Option<(Region<'m>, u8)> {
        let entry = self.entry();
        let last = entry.get8(BYTES - 1) ^ self.lap.get();
        owner::acquire(last & OWNER != 0, false).then_some((entry, last))
    }

    /// For a card whose owner bit alternates.
    #[inline]
    pub fn advance(&self) {
        if self.next.advance() {
            core::hint::cold_path();
            self.lap.update(|lap| lap ^ OWNER);
        }
    }

    /// For one whose entries are given back, so that every lap is like the first.
    #[inline]
    pub fn advance_on_same_lap(&self) {
        self.next.advance();
    }
}
