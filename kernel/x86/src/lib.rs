//! The x86-64 machine layer of the Ironband unikernel.

#![no_std]
