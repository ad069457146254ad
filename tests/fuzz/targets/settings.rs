//! Any bytes, as a settings file and as a command line: each message is one line, and the settings
//! print as a file that reads back the same.
#![no_main]

use ironband_settings::parse;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    for parsed in [parse(data, ""), parse(b"", &String::from_utf8_lossy(data))] {
        let mut messages = parsed.errors.iter().map(ToString::to_string);
        assert!(!messages.any(|message| message.contains(char::is_control)));
        let printed = parsed.settings.to_string();
        assert_eq!(parse(printed.as_bytes(), "").settings, parsed.settings);
    }
});
