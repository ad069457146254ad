//! IPoIB frames: IP headers, checksums, fragments, TCP options and neighbour discovery.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| ironband_ipoib::fuzz::frame(data));
