//! The client API, on whole nodes.

mod access;
mod connecting;
mod datagrams;
mod faults;
mod mads;
mod many;
mod messages;
mod support;
mod teardown;
mod waiting;
