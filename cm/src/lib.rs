//! InfiniBand management datagrams, the SA client and the connection manager.

#![no_std]
