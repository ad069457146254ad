//! Memory that is sized once, at start-up: the arena and the collections carved from it.

mod arena;
mod buffer;
mod cursor;
mod deadlines;
mod fifo;
mod map;
mod pool;
mod seat;
#[cfg(test)]
mod tests;

pub use arena::{Arena, OutOfMemory};
pub use buffer::{Buffer, BufferPool, BufferQueue, RawBuffer};
pub use cursor::Cursor;
pub use deadlines::Deadlines;
pub use fifo::Fifo;
pub use map::Map;
pub use pool::{Handle, Id, Pool, PoolFull, Usage};
pub use seat::{Seat, Seats};
