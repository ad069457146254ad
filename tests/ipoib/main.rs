//! IPoIB on whole nodes, the card model and the fabric.

mod bad_input;
mod connected;
mod cost;
mod datagram;
mod dhcp;
mod fabric_changes;
mod support;
mod teardown;
