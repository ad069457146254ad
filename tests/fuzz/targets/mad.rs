//! MAD headers, directed routes and the subnet administrator's answers.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| ironband_cm::fuzz::mad(data));
