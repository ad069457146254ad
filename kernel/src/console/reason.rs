//! Why a command failed, as one line of text that can be kept.

use core::fmt::{self, Display, Formatter, Write};

use heapless::String;
use ironband_settings::Escaped;

const BYTES_MAX: usize = 320;
const INTERRUPTED: &str = "interrupted";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Reason(String<BYTES_MAX>);

impl Reason {
    /// Keeps as much as fits.
    pub(super) fn new(cause: impl Display) -> Self {
        Self::from_arguments(format_args!("{cause}"))
    }

    fn from_arguments(cause: fmt::Arguments<'_>) -> Self {
        let mut text = String::new();
        let (Ok(()) | Err(fmt::Error)) = text.write_fmt(cause);
        Self(text)
    }

    pub(super) fn interrupted() -> Self {
        Self::new(INTERRUPTED)
    }

    pub(super) fn is_interruption(&self) -> bool {
        self.0 == INTERRUPTED
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

impl Display for Reason {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Escaped(&self.0).fmt(f)
    }
}
