//! A shared receive queue.
//!
//! The WQEs form a linked list, since the card finishes with them in any order. The driver posts at
//! its head and links each finished WQE to its tail, which is never posted.

use super::pages::Slot;
use super::receive::{batch_outcome, rooms};
use crate::family::SharedRing;
use crate::types::Error;
use crate::{Buffer, BufferQueue};

pub struct SharedQueue<'m, R> {
    ring: R,
    /// One for each WQE.
    slots: &'m [Slot<'m>],
    head: u32,
    tail: u32,
    posted: u32,
    room: u32,
    /// The card must find the queue empty when it is given it, and is told of its buffers after.
    is_in_card: bool,
}

impl<'m, R: SharedRing> SharedQueue<'m, R> {
    pub fn new(ring: R, slots: &'m [Slot<'m>], depth: u32) -> Self {
        let entries = ring.entries();
        let queue = Self {
            ring,
            slots: &slots[..entries as usize],
            head: 0,
            tail: entries - 1,
            posted: 0,
            room: depth,
            is_in_card: false,
        };
        (0..entries).for_each(|index| queue.link(index, (index + 1) % entries));
        queue
    }

    /// The card has created the queue.
    pub fn start(&mut self) {
        self.is_in_card = true;
        self.ring.publish(self.posted);
    }

    pub fn room(&self) -> u32 {
        self.room
    }

    pub fn post(&mut self, buffers: &mut BufferQueue<'m>) -> Result<(), Error> {
        while self.room != 0
            && let Some(buffer) = buffers.pop()
        {
            if !self.ring.write(self.head, rooms(&buffer)) {
                buffers.push_front(buffer);
                break;
            }
            let slot = &self.slots[self.head as usize];
            slot.buffer.set(Some(buffer));
            self.head = slot.id.get() as u32;
            self.posted = self.posted.wrapping_add(1);
            self.room -= 1;
        }
        if self.is_in_card {
            self.ring.publish(self.posted);
        }
        batch_outcome(buffers, self.room)
    }

    /// Takes back the WQE that a completion names, if it was posted.
    #[inline]
    pub fn retire(&mut self, wqe: u16) -> Option<Buffer<'m>> {
        let index = self.ring.index(wqe);
        let buffer = self.slots.get(index as usize)?.buffer.take()?;
        self.link(self.tail, index);
        self.tail = index;
        self.room += 1;
        Some(buffer)
    }

    fn link(&self, from: u32, to: u32) {
        self.ring.link(from, to);
        self.slots[from as usize].id.set(to.into());
    }
}
