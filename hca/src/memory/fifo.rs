//! A bounded queue whose capacity is chosen at start-up.

use super::arena::{Arena, OutOfMemory};

pub struct Fifo<'m, T> {
    /// `len` of them are filled, from `head` on and round the end.
    slots: &'m mut [Option<T>],
    head: usize,
    len: usize,
}

impl<'m, T> Fifo<'m, T> {
    pub fn new(
        arena: &mut Arena<'m>,
        name: &'static str,
        capacity: usize,
    ) -> Result<Self, OutOfMemory> {
        Ok(Self {
            slots: arena.slice(name, capacity, |_| None)?,
            head: 0,
            len: 0,
        })
    }

    /// Gives `value` back if the queue is full.
    #[inline]
    pub fn push(&mut self, value: T) -> Result<(), T> {
        if self.is_full() {
            return Err(value);
        }
        self.slots[self.slot(self.len)] = Some(value);
        self.len += 1;
        Ok(())
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let front = self.slots.get_mut(self.head)?.take()?;
        (self.head, self.len) = (self.slot(1), self.len - 1);
        Some(front)
    }

    /// Like [`Self::pop`], with nothing moved.
    #[inline]
    pub fn drop_front(&mut self) {
        if self.len != 0 {
            self.slots[self.head] = None;
            (self.head, self.len) = (self.slot(1), self.len - 1);
        }
    }

    #[inline]
    pub fn front(&self) -> Option<&T> {
        self.slots.get(self.head)?.as_ref()
    }

    pub fn front_mut(&mut self) -> Option<&mut T> {
        self.slots.get_mut(self.head)?.as_mut()
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len).filter_map(|position| self.slots[self.slot(position)].as_ref())
    }

    pub fn clear(&mut self) {
        while self.pop().is_some() {}
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn is_full(&self) -> bool {
        self.len == self.slots.len()
    }

    fn slot(&self, position: usize) -> usize {
        let index = self.head + position;
        index.checked_sub(self.slots.len()).unwrap_or(index)
    }
}
