//! The events that wait for the layers above.

use crate::family::DriverWaker;
use crate::types::Event;
use crate::{Arena, Fifo, OutOfMemory};

const EVENTS_MAX: usize = 128;
/// Nothing that may end in an event is begun with less room than this, which is more than all the
/// workers together can then add. So no event is ever lost.
const EVENTS_SPARE: usize = 32;

pub struct EventQueue<'m> {
    waker: &'m DriverWaker<'m>,
    events: Fifo<'m, Event>,
}

impl<'m> EventQueue<'m> {
    pub fn new(arena: &mut Arena<'m>, waker: &'m DriverWaker<'m>) -> Result<Self, OutOfMemory> {
        let events = Fifo::new(arena, "driver events", EVENTS_MAX)?;
        Ok(Self { waker, events })
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.events.len() < EVENTS_MAX - EVENTS_SPARE
    }

    /// From the DPC, after which the node collects events anyway.
    #[inline]
    pub fn push(&mut self, event: Event) {
        let pushed = self.events.push(event);
        assert!(pushed.is_ok(), "the spare room for events ran out");
    }

    /// From the driver's task.
    pub fn emit(&mut self, event: Event) {
        self.push(event);
        self.waker.wake();
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Event> {
        // A worker may be waiting for room.
        if !self.has_room() {
            core::hint::cold_path();
            self.waker.wake();
        }
        // A copy is cheaper than a move, which swaps all of a large event with `None`.
        let event = self.events.front().copied();
        self.events.drop_front();
        event
    }

    pub fn clear(&mut self) {
        self.events.clear();
    }
}
