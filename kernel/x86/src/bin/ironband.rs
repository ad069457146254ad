//! The appliance: a node with its console and services, and no application of its own.

#![no_std]
#![no_main]

ironband_x86::entry!();
