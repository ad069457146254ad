//! Quotes and comments, in a file and on the kernel command line.

use core::fmt::{self, Display, Formatter, Write};
use core::str::Chars;

use heapless::String;

use crate::RUN_BYTES_MAX;
use crate::error::Cause;

/// The longest line of a file or word of the command line: the longest value, every byte of it
/// escaped, and its key.
pub(crate) const LINE_BYTES_MAX: usize = 2 * RUN_BYTES_MAX + 64;

pub(crate) type Line = String<LINE_BYTES_MAX>;

/// The quote that ends what `opening` starts. Word processors put in the curly ones.
fn closing_quote(opening: char) -> Option<char> {
    match opening {
        '"' | '\'' => Some(opening),
        '\u{201c}' => Some('\u{201d}'),
        '\u{2018}' => Some('\u{2019}'),
        _ => None,
    }
}

pub(crate) fn is_blank_or_comment(line: &str) -> bool {
    let line = line.trim_start();
    line.is_empty() || line.starts_with(['#', ';'])
}

/// Takes the spaces, quotes and comment off what follows a file's `=`. In free text, a `#` starts
/// a comment only at the start of a word.
pub(crate) fn file_value(raw: &str, free_text: bool) -> Result<Line, Cause> {
    let mut chars = raw.trim_start().chars();
    let mut value = Line::new();
    let Some(closing) = chars.next().and_then(closing_quote) else {
        let mut starts_word = true;
        let (bare, _comment) = raw
            .split_once(|c: char| {
                let is_comment = c == '#' && (starts_word || !free_text);
                starts_word = c.is_whitespace();
                is_comment
            })
            .unwrap_or((raw, ""));
        return bare.trim().try_into().map_err(|_| Cause::LineTooLong);
    };
    read_quoted(&mut chars, closing, &mut value)?;
    match chars.as_str().trim() {
        rest if rest.is_empty() || rest.starts_with('#') => Ok(value),
        rest => Err(Cause::AfterQuote(rest.into())),
    }
}

/// Appends characters up to `closing` to `value`.
fn read_quoted(chars: &mut Chars<'_>, closing: char, value: &mut Line) -> Result<(), Cause> {
    loop {
        match chars.next().ok_or(Cause::OpenQuote)? {
            c if c == closing => return Ok(()),
            c => value
                .push(unescape(c, chars))
                .map_err(|_| Cause::LineTooLong)?,
        }
    }
}

/// A backslash escapes a quote or a backslash, as GRUB writes them, and is otherwise itself.
fn unescape(c: char, rest: &mut Chars<'_>) -> char {
    if c == '\\' && rest.as_str().starts_with(['"', '\'', '\\']) {
        rest.next().unwrap_or(c)
    } else {
        c
    }
}

/// The words of a kernel command line, with their quotes taken off.
pub(crate) fn words(command_line: &str) -> impl Iterator<Item = Result<Line, Cause>> {
    let mut chars = command_line.chars();
    core::iter::from_fn(move || {
        chars = chars.as_str().trim_start().chars();
        if chars.as_str().is_empty() {
            return None;
        }
        let word = read_word(&mut chars);
        if word.is_err() {
            chars = "".chars(); // Where the next word starts is anyone's guess.
        }
        Some(word)
    })
}

fn read_word(chars: &mut Chars<'_>) -> Result<Line, Cause> {
    let mut word = Line::new();
    while let Some(c) = chars.next().filter(|c| !c.is_whitespace()) {
        let may_open = word.is_empty() || word.ends_with('=');
        match closing_quote(c).filter(|_| may_open) {
            Some(closing) => read_quoted(chars, closing, &mut word)?,
            None => word
                .push(unescape(c, chars))
                .map_err(|_| Cause::LineTooLong)?,
        }
    }
    Ok(word)
}

fn write_quoted_if(needed: bool, text: &str, f: &mut Formatter<'_>) -> fmt::Result {
    if !needed {
        return f.write_str(text);
    }
    f.write_char('"')?;
    for c in text.chars() {
        if matches!(c, '"' | '\\') {
            f.write_char('\\')?;
        }
        f.write_char(c)?;
    }
    f.write_char('"')
}

/// Prints one `key=value` as a single word of a kernel command line, quoted where it must be.
#[derive(Clone, Copy, Debug)]
pub struct Argument<'a>(pub &'a str);

impl Display for Argument<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let special = |c: char| c.is_whitespace() || c == '\\' || closing_quote(c).is_some();
        write_quoted_if(self.0.contains(special), self.0, f)
    }
}

/// Prints free text so that [`file_value`] reads it back.
pub(crate) struct FileValue<'a>(pub(crate) &'a str);

impl Display for FileValue<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let special = |c: char| c == '#' || closing_quote(c).is_some();
        write_quoted_if(self.0.contains(special), self.0, f)
    }
}
