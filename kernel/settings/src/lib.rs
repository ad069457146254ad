//! The parser for the firmware's settings.

#![no_std]
