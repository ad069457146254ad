//! An InfiniBand node: its client API, console and applications.

#![no_std]
#![forbid(unsafe_code)]

mod machine;

pub use machine::{Ending, Machine};
