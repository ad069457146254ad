//! Pools, the platform and verbs traits, and the ConnectX-3 driver.

#![no_std]
