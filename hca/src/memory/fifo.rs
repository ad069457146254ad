//! A bounded queue whose capacity is chosen at start-up.

use core::mem::MaybeUninit;

use super::{Arena, OutOfMemory};

pub struct Fifo<'m, T> {
    /// `len` of them are initialised, from `head` on and round the end.
    slots: &'m mut [MaybeUninit<T>],
    head: usize,
    len: usize,
}

impl<'m, T> Fifo<'m, T> {
    #[inline(always)]
    pub fn new(
        arena: &mut Arena<'m>,
        name: &'static str,
        capacity: usize,
    ) -> Result<Self, OutOfMemory> {
        Ok(Self {
            slots: arena.uninit(name, capacity)?,
            head: 0,
            len: 0,
        })
    }

    /// Gives `value` back if the queue is full.
    #[inline(always)]
    pub fn push(&mut self, value: T) -> Result<(), T> {
        match self.grow() {
            Some(slot) => _ = slot.write(value),
            None => return Err(value),
        }
        Ok(())
    }

    /// The new last slot, which the caller must write.
    fn grow(&mut self) -> Option<&mut MaybeUninit<T>> {
        if self.is_full() {
            return None;
        }
        let slot = self.slots.get_mut(self.slot(self.len))?;
        self.len += 1;
        Some(slot)
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        if self.is_empty() {
            return None;
        }
        let front = self.slots.get(self.head)?;
        (self.head, self.len) = (self.slot(1), self.len - 1);
        // SAFETY: it was the first of the queue, and is now outside it.
        Some(unsafe { front.assume_init_read() })
    }

    pub fn front(&self) -> Option<&T> {
        self.iter().next()
    }

    pub fn front_mut(&mut self) -> Option<&mut T> {
        let front = self.slots.get_mut(self.head).filter(|_| self.len > 0)?;
        // SAFETY: it is the first of the queue.
        Some(unsafe { front.assume_init_mut() })
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let slots = (0..self.len).filter_map(|position| self.slots.get(self.slot(position)));
        // SAFETY: these are the queue's slots.
        slots.map(|slot| unsafe { slot.assume_init_ref() })
    }

    pub fn clear(&mut self) {
        while self.pop().is_some() {}
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.len == self.slots.len()
    }

    #[inline(always)]
    fn slot(&self, position: usize) -> usize {
        let index = self.head + position;
        index.checked_sub(self.slots.len()).unwrap_or(index)
    }
}
