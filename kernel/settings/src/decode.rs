//! Turns a file's bytes into characters, whichever editor saved it.

use core::char::{REPLACEMENT_CHARACTER, decode_utf16};

/// Calls `emit` with each character of a UTF-8 or UTF-16 file, and `\n` for each line ending.
/// Bytes that do not decode come out as [`REPLACEMENT_CHARACTER`].
pub(crate) fn decode(file: &[u8], emit: &mut dyn FnMut(char)) {
    let mut after_return = false;
    let mut clean = |c: char| {
        match c {
            // Byte-order marks, zero-width spaces from web pages, padding and DOS's end of file.
            '\u{feff}' | '\u{200b}' | '\0' | '\u{1a}' => return,
            '\n' if after_return => {}
            '\r' => emit('\n'),
            _ => emit(c),
        }
        after_return = c == '\r';
    };
    match utf16_order(file) {
        Some(unit) => {
            let (pairs, odd) = file.as_chunks();
            decode_utf16(pairs.iter().copied().map(unit))
                .for_each(|c| clean(c.unwrap_or(REPLACEMENT_CHARACTER)));
            if !odd.is_empty() {
                clean(REPLACEMENT_CHARACTER);
            }
        }
        None => file.utf8_chunks().for_each(|chunk| {
            chunk.valid().chars().for_each(&mut clean);
            if !chunk.invalid().is_empty() {
                clean(REPLACEMENT_CHARACTER);
            }
        }),
    }
}

/// A file starts with ASCII, so without a byte-order mark the place of the zero byte tells.
fn utf16_order(file: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    match file {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => Some(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => Some(u16::from_be_bytes),
        _ => None,
    }
}
