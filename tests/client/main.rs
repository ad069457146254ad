//! The client API, on whole nodes.

mod access;
mod connecting;
mod datagrams;
mod mads;
mod many;
mod messages;
mod support;
mod teardown;
