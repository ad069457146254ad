//! A bounded hash map whose capacity is chosen at start-up: open addressing, at most half full.

use core::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;

use super::arena::{Arena, OutOfMemory};
use super::pool::PoolFull;

pub struct Map<'m, K, V> {
    name: &'static str,
    buckets: &'m mut [Option<(K, V)>],
    len: usize,
    capacity: usize,
}

impl<'m, K: Hash + Eq, V> Map<'m, K, V> {
    pub fn new(
        arena: &mut Arena<'m>,
        name: &'static str,
        capacity: usize,
    ) -> Result<Self, OutOfMemory> {
        let count = capacity
            .saturating_mul(2)
            .checked_next_power_of_two()
            .unwrap_or(usize::MAX);
        Ok(Self {
            name,
            buckets: arena.slice(name, count, |_| None)?,
            len: 0,
            capacity,
        })
    }

    #[inline]
    pub fn get(&self, key: &K) -> Option<&V> {
        self.buckets[self.find(key)]
            .as_ref()
            .map(|(_, value)| value)
    }

    /// Returns the value that `key` had before.
    pub fn insert(&mut self, key: K, value: V) -> Result<Option<V>, PoolFull> {
        let bucket = &mut self.buckets[self.find(&key)];
        if bucket.is_none() {
            if self.len == self.capacity {
                return Err(PoolFull(self.name));
            }
            self.len += 1;
        }
        Ok(bucket.replace((key, value)).map(|(_, old)| old))
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let mut index = self.find(key);
        let (_, value) = self.buckets[index].take()?;
        self.len -= 1;
        // Entries later in the run may have probed past the new gap: place them afresh.
        loop {
            index = (index + 1) & (self.buckets.len() - 1);
            let Some(entry) = self.buckets[index].take() else {
                return Some(value);
            };
            let home = self.find(&entry.0);
            self.buckets[home] = Some(entry);
        }
    }

    pub fn clear(&mut self) {
        self.buckets.fill_with(|| None);
        self.len = 0;
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bucket that holds `key`, or the empty one where it belongs. One is always empty.
    #[inline]
    fn find(&self, key: &K) -> usize {
        let mask = self.buckets.len() - 1;
        let mut index = FxBuildHasher.hash_one(key) as usize & mask;
        while self.buckets[index]
            .as_ref()
            .is_some_and(|(held, _)| held != key)
        {
            index = (index + 1) & mask;
        }
        index
    }
}
