//! What lets a handle reach its queue without the device's tables.

use core::cell::Cell;

use crate::Id;

/// Open to one object's handle, or to none. A later object in the same place has another
/// generation, and no id has the generation 0.
#[derive(Default)]
pub struct Gate(Cell<u32>);

impl Gate {
    pub fn set<K>(&self, id: Id<K>, is_open: bool) {
        self.0.set(if is_open { id.generation() } else { 0 });
    }

    pub fn shut(&self) {
        self.0.set(0);
    }

    #[inline]
    pub fn admits(&self, generation: u32) -> bool {
        self.0.get() == generation
    }
}
