//! Whatever the card writes to us: query mailboxes, events, completions and MAD replies.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    ironband_tests::lying_card::run(data);
});
