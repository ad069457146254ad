//! Which QPs are to be attached to which multicast groups, and which are.

use crate::family::DriverWaker;
use crate::ib::Gid;
use crate::types::{Error, Qp};
use crate::{Arena, Id, Limits, OutOfMemory, Pool, Usage};

const NAME: &str = "multicast attachments";

/// One QP in one group.
#[derive(Clone, Copy)]
pub struct Attachment {
    pub qp: Id<Qp>,
    pub group: Gid,
    pub wanted: bool,
    pub is_in_card: bool,
    /// Its owner waits to hear that it is attached.
    awaited: bool,
}

pub struct GroupTable<'m> {
    waker: &'m DriverWaker<'m>,
    attachments: Pool<'m, Attachment>,
    /// How many of them each QP has, by its slot. Most have none, and so cause no scan.
    counts: &'m mut [u32],
    /// Some attachment may need work.
    changed: bool,
}

impl<'m> GroupTable<'m> {
    pub fn new(
        arena: &mut Arena<'m>,
        waker: &'m DriverWaker<'m>,
        limits: &Limits,
    ) -> Result<Self, OutOfMemory> {
        Ok(Self {
            waker,
            attachments: Pool::new(arena, NAME, limits.groups)?,
            counts: arena.slice(NAME, limits.qps, |_| 0)?,
            changed: false,
        })
    }

    pub fn attach(&mut self, qp: Id<Qp>, group: Gid) -> Result<(), Error> {
        let existing =
            (self.attachments.iter_mut()).find(|(_, it)| (it.qp, it.group) == (qp, group));
        if let Some((_, existing)) = existing {
            (existing.wanted, existing.awaited) = (true, true);
        } else {
            self.attachments.insert(Attachment {
                qp,
                group,
                wanted: true,
                is_in_card: false,
                awaited: true,
            })?;
            self.counts[qp.index()] += 1;
        }
        self.look_again(qp);
        Ok(())
    }

    /// From `group`, or from all.
    pub fn detach(&mut self, qp: Id<Qp>, group: Option<Gid>) {
        if !self.has_any(qp) {
            return;
        }
        for (_, it) in self.attachments.iter_mut() {
            if it.qp == qp && group.is_none_or(|group| group == it.group) {
                (it.wanted, it.awaited) = (false, false);
            }
        }
        self.look_again(qp);
    }

    /// Has the worker look at `qp`'s attachments.
    pub fn look_again(&mut self, qp: Id<Qp>) {
        if self.has_any(qp) {
            self.changed = true;
            self.waker.wake();
        }
    }

    pub fn has_any(&self, qp: Id<Qp>) -> bool {
        self.counts.get(qp.index()).is_some_and(|&count| count != 0)
    }

    /// The next attachment that needs work, and for whose QP `ready` gives something.
    pub fn next_change<T>(
        &mut self,
        mut ready: impl FnMut(Id<Qp>) -> Option<T>,
    ) -> Option<(Id<Attachment>, Attachment, T)> {
        if !self.changed {
            return None;
        }
        let next = (self.attachments.iter())
            .filter(|(_, it)| it.awaited || !it.wanted)
            .find_map(|(id, &it)| Some((id, it, ready(it.qp)?)));
        self.changed = next.is_some();
        next
    }

    /// True if its owner is to hear of it.
    pub fn end_attach(&mut self, id: Id<Attachment>, succeeded: bool) -> bool {
        let Some(it) = self.attachments.get_mut(id) else {
            return false;
        };
        it.is_in_card |= succeeded;
        it.wanted &= succeeded;
        core::mem::take(&mut it.awaited)
    }

    /// Its owner may have asked for it again meanwhile.
    pub fn end_detach(&mut self, id: Id<Attachment>) {
        match self.attachments.get_mut(id) {
            Some(it) if it.wanted => it.is_in_card = false,
            Some(it) => {
                self.counts[it.qp.index()] -= 1;
                self.attachments.remove(id);
            }
            None => {}
        }
    }

    pub fn clear(&mut self) {
        self.attachments.drain(drop);
        self.counts.fill(0);
    }

    pub fn usage(&self) -> Usage {
        self.attachments.usage()
    }
}
