//! IP over InfiniBand (RFC 4391 and 4755) as a [smoltcp] device.
//!
//! The layer above sees a bare IP medium with an MTU of 65535. [`Ipoib`] does all that
//! depends on the link: ARP, neighbour discovery, paths, multicast groups, connections, DHCP, address
//! conflicts, the next hop, path MTUs, fragments, IPv6 extension headers, the MSS clamp, cutting
//! and joining TCP segments, and every checksum.
//!
//! Nothing here waits or reads a clock, so all of it runs in a DPC. One round is:
//!
//! 1. [`Ipoib::on_event`] for each of the driver's events;
//! 2. [`Ipoib::step`], after the management layer's own;
//! 3. smoltcp's ingress and egress, with the [`Ipoib`] as its device;
//! 4. [`Ipoib::flush`];
//! 5. sleep until an interrupt or [`Ipoib::deadline`].
//!
//! Give smoltcp's interface the [`Ipoib::addresses`] whenever [`Ipoib::generation`] changes, and a
//! default route of each family by any address.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

mod addresses;
mod claims;
mod config;
mod connected;
mod corrupt;
mod counters;
mod destinations;
mod device;
mod dhcp;
mod discovery;
mod egress;
mod failover;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod ingress;
mod interface;
mod lease;
mod link;
mod manager;
mod multicast;
mod needs;
mod neighbours;
mod queues;
mod rate;
mod reassembly;
mod segments;
mod self_assigned;
mod status;
mod table;
#[cfg(test)]
mod testing;
mod wire;

pub use addresses::Addresses;
pub use config::{CONNECTED_MTU_MAX, Config, Ipv4Source, Limits, MTU_MIN, Mode, SetupError};
pub use corrupt::Corrupt;
pub use device::{RxToken, TxToken};
pub use interface::Ipoib;
pub use link::Link;
pub use multicast::GroupError;
pub use needs::Needs;
pub use neighbours::{NeighbourInfo, NeighbourState, Resolution};
pub use rate::RateLimit;
pub use status::{Conflict, Status};
pub use wire::address::LinkAddress;
pub use wire::dhcp::ClientId;
