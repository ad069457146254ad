//! IPoIB on whole nodes, the card model and the fabric.

mod bad_input;
mod conflicts;
mod connected;
mod cost;
mod datagram;
mod dhcp;
mod fabric_changes;
mod fragments;
mod ipv6;
mod link_local;
mod routes;
mod streams;
mod support;
mod teardown;
