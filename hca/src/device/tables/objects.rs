//! CQs, SRQs and regions, which one command creates and another destroys: what is wanted of each,
//! and how far the card has got.

use super::numbers::Numbers;
use crate::types::{Cq, Error, Mr, Srq, Tag};
use crate::{Arena, Id, OutOfMemory, Pool, PoolFull, Usage};

#[derive(Clone, Copy)]
pub enum Object {
    Cq(Id<Cq>),
    Srq(Id<Srq>),
    Mr(Id<Mr>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// The card does not have it yet.
    New,
    /// With the card's number or key for it.
    Live(u32),
    /// The card refused it, or has given it back.
    Gone,
}

pub enum Step {
    Create,
    Destroy(u32),
    ReportRevoked,
    Free,
}

pub struct ObjectState {
    pub tag: Tag,
    stage: Stage,
    pub closing: bool,
    /// For a region: its key is to be withdrawn, and its owner told.
    pub revoking: bool,
    /// The QPs that need it.
    pub users: u32,
    /// Its job is queued or under way.
    pub scheduled: bool,
}

impl ObjectState {
    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn next_step(&self) -> Option<Step> {
        let unwanted = self.closing && self.users == 0;
        match self.stage {
            Stage::New | Stage::Gone if unwanted => Some(Step::Free),
            Stage::New => Some(Step::Create),
            Stage::Live(number) if unwanted || self.revoking => Some(Step::Destroy(number)),
            Stage::Gone if self.revoking => Some(Step::ReportRevoked),
            Stage::Live(_) | Stage::Gone => None,
        }
    }
}

/// The objects of kind `K`, each a `T`.
pub struct ObjectTable<'m, T, K> {
    pool: Pool<'m, (ObjectState, T), K>,
    numbers: Numbers<'m, K>,
}

impl<'m, T, K> ObjectTable<'m, T, K> {
    pub fn new(
        arena: &mut Arena<'m>,
        name: &'static str,
        capacity: usize,
    ) -> Result<Self, OutOfMemory> {
        Ok(Self {
            pool: Pool::new(arena, name, capacity)?,
            numbers: Numbers::new(arena, name, capacity)?,
        })
    }

    /// The id that the next object gets.
    pub fn vacant(&self) -> Result<Id<K>, PoolFull> {
        self.pool.vacant()
    }

    /// After [`Self::vacant`] has found room.
    pub fn insert(&mut self, tag: Tag, object: T) {
        let state = ObjectState {
            tag,
            stage: Stage::New,
            closing: false,
            revoking: false,
            users: 0,
            scheduled: false,
        };
        let inserted = self.pool.insert((state, object));
        assert!(inserted.is_ok(), "the vacant slot was taken");
    }

    #[inline]
    pub fn get(&mut self, id: Id<K>) -> Option<&mut T> {
        self.pool.get_mut(id).map(|(_, object)| object)
    }

    /// The object, unless its owner has closed it.
    #[inline]
    pub fn open(&mut self, id: Id<K>) -> Result<&mut T, Error> {
        match self.pool.get_mut(id) {
            Some((state, object)) if !state.closing => Ok(object),
            _ => Err(Error::Stale),
        }
    }

    #[inline]
    pub fn state(&mut self, id: Id<K>) -> Option<&mut ObjectState> {
        self.pool.get_mut(id).map(|(state, _)| state)
    }

    /// The live object that the card calls `number`.
    #[inline]
    pub fn find(&mut self, number: u32) -> Option<&mut (ObjectState, T)> {
        self.pool.get_mut(self.numbers.get(number)?)
    }

    pub fn set_stage(&mut self, id: Id<K>, stage: Stage) {
        let Some((state, _)) = self.pool.get_mut(id) else {
            return;
        };
        if let Stage::Live(number) = core::mem::replace(&mut state.stage, stage) {
            self.numbers.remove(number, id);
        }
        if let Stage::Live(number) = stage {
            self.numbers.insert(number, id);
        }
    }

    /// For one that is not live.
    pub fn remove(&mut self, id: Id<K>) -> Option<T> {
        self.pool.remove(id).map(|(_, object)| object)
    }

    pub fn drain(&mut self, mut each: impl FnMut(T)) {
        self.pool.drain(|(_, object)| each(object));
        self.numbers.clear();
    }

    pub fn id_at(&self, slot: usize) -> Option<Id<K>> {
        self.pool.id_at(slot)
    }

    pub fn usage(&self) -> Usage {
        self.pool.usage()
    }
}
