//! Queues of pool slots that any member can leave at no cost.

use ironband_hca::{Arena, OutOfMemory};

#[derive(Clone, Copy, Default)]
struct Link {
    previous: Option<u32>,
    next: Option<u32>,
    listed: bool,
}

/// The ends of one queue. Its members are kept in a [`Links`].
#[derive(Default)]
pub(crate) struct List {
    first: Option<u32>,
    last: Option<u32>,
    len: usize,
}

impl List {
    pub fn first(&self) -> Option<usize> {
        self.first.map(|index| index as usize)
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

/// One link for each slot of a pool, so a slot is in at most one of the lists that share them.
pub(crate) struct Links<'m> {
    links: &'m mut [Link],
    listed: usize,
}

impl<'m> Links<'m> {
    pub fn new(arena: &mut Arena<'m>, name: &'static str, len: usize) -> Result<Self, OutOfMemory> {
        let links = arena.slice(name, len, |_| Link::default())?;
        Ok(Self { links, listed: 0 })
    }

    /// Whether all its lists are.
    pub fn is_empty(&self) -> bool {
        self.listed == 0
    }

    /// Does nothing if the slot is listed already.
    pub fn push(&mut self, list: &mut List, index: usize) {
        if self.links[index].listed {
            return;
        }
        let slot = Some(index as u32);
        self.links[index] = Link {
            previous: list.last,
            next: None,
            listed: true,
        };
        match list.last {
            Some(last) => self.links[last as usize].next = slot,
            None => list.first = slot,
        }
        list.last = slot;
        list.len += 1;
        self.listed += 1;
    }

    /// The slot must be in `list` or in none.
    pub fn remove(&mut self, list: &mut List, index: usize) {
        let Link {
            previous,
            next,
            listed: true,
        } = core::mem::take(&mut self.links[index])
        else {
            return;
        };
        match previous {
            Some(previous) => self.links[previous as usize].next = next,
            None => list.first = next,
        }
        match next {
            Some(next) => self.links[next as usize].previous = previous,
            None => list.last = previous,
        }
        list.len -= 1;
        self.listed -= 1;
    }

    pub fn pop(&mut self, list: &mut List) -> Option<usize> {
        let index = list.first()?;
        self.remove(list, index);
        Some(index)
    }
}
