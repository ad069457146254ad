//! Attaches modelled cards to stock QEMU over the vfio-user protocol.
//!
//! One thread owns the model and serves every card's socket, with the model's clock tied to the
//! host's. Every register access is trapped; guest memory is shared through file descriptors.

mod bus;
mod connection;
mod device;
mod memory;
mod protocol;
mod server;
mod work_clock;

pub(crate) use bus::GuestBus;
pub(crate) use server::{Server, World};
pub(crate) use work_clock::WorkClock;
