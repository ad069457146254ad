//! RMPP transfers, in both directions.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| ironband_cm::fuzz::rmpp(data));
