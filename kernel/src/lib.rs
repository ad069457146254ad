//! An InfiniBand node: its client API, console and applications.

#![no_std]
