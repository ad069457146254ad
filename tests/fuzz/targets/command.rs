//! Any text is a console command, or gets a message of one line.
#![no_main]

use ironband_settings::command;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    for text in command::split(&String::from_utf8_lossy(data)) {
        if let Err(error) = command::parse(text) {
            assert!(!error.to_string().contains(char::is_control));
        }
    }
});
