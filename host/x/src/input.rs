//! Reads what users give: files of bounded size, and firmware settings.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use ironband_settings::{Argument, Settings};

const UTF16_MARK: u16 = 0xfeff;

/// The bytes of a file that may hold at most `bytes_max`.
pub(crate) fn read(path: &Path, bytes_max: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(bytes_max as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() <= bytes_max,
        "{} is over the limit of {bytes_max} bytes",
        path.display()
    );
    Ok(bytes)
}

/// The same as text with plain line ends, from UTF-8 or, given a byte-order mark, UTF-16.
pub(crate) fn read_text(path: &Path, bytes_max: usize) -> Result<String> {
    let bytes = read(path, bytes_max)?;
    let (pairs, _) = bytes.as_chunks::<2>();
    let order = [u16::from_le_bytes, u16::from_be_bytes]
        .into_iter()
        .find(|order| pairs.first().is_some_and(|&pair| order(pair) == UTF16_MARK));
    let text = match order {
        Some(order) => String::from_utf16(&pairs.iter().copied().map(order).collect::<Vec<_>>())
            .map_err(|_| anyhow!("{} is not valid UTF-16", path.display()))?,
        None => String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = valid.split(|&byte| byte == b'\n').count();
            anyhow!(
                "{}, line {line}: this is not UTF-8; save the file as UTF-8",
                path.display()
            )
        })?,
    };
    Ok(text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

/// The kernel command line that carries these `key=value` settings.
pub(crate) fn command_line(settings: &[String]) -> String {
    let words = settings.iter().map(|word| Argument(word).to_string());
    words.collect::<Vec<_>>().join(" ")
}

/// Reads `key=value` settings as the firmware will.
pub(crate) fn check_settings(settings: &[String]) -> Result<Settings> {
    let parsed = ironband_settings::parse(&[], &command_line(settings));
    parsed
        .into_result()
        .map_err(|errors| anyhow!("{}", errors.to_string().trim_end()))
}
