//! ARP packets.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| ironband_ipoib::fuzz::arp(data));
