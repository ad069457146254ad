//! Host tests of the firmware crates on the card model.

pub mod cluster;
pub mod platform;
