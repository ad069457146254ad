//! The connection manager's messages, and RDMA-CM's header.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| ironband_cm::fuzz::cm(data));
