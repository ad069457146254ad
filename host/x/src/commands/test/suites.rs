//! The suites of tests that are not labs.

use anyhow::Result;

use super::tally::Tally;
use crate::project::cargo;

pub(super) struct Suite {
    pub name: &'static str,
    /// Only `--long` runs it.
    pub long: bool,
    /// Told whether `--long` was given. An error is one of set-up.
    pub run: fn(&mut Tally, bool) -> Result<()>,
}

pub(super) const ALL: &[Suite] = &[Suite {
    name: "rust",
    long: false,
    run: |tally, _| rust_tests_matching("", tally),
}];

pub(super) fn rust_tests_matching(filter: &str, tally: &mut Tally) -> Result<()> {
    for words in ["test --no-fail-fast", "test --package ironband-x86 --lib"] {
        tally.rust("rust", cargo(words).arg("--").arg(filter))?;
    }
    Ok(())
}
