//! Counts results and prints them.

use std::fmt::Display;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result};

use crate::process::Child;
use crate::{Verdict, say};

const RUST_SUMMARY: &str = "test result: ";

#[derive(Default)]
pub(super) struct Tally {
    passed: u64,
    skipped: u64,
    /// Their names.
    failed: Vec<String>,
}

impl Tally {
    pub(super) fn is_empty(&self) -> bool {
        self.passed + self.skipped == 0 && self.failed.is_empty()
    }

    /// Runs one test, which fails by any error.
    pub(super) fn test(&mut self, name: &str, test: impl FnOnce() -> Result<()>) -> bool {
        let started = Instant::now();
        let result = test();
        let seconds = started.elapsed().as_secs_f64();
        match &result {
            Ok(()) => {
                say!("test {name} ... ok ({seconds:.1} s)");
                self.passed += 1;
            }
            Err(error) => {
                say!("test {name} ... FAILED ({seconds:.1} s)\n{error:#}");
                self.failed.push(name.to_owned());
            }
        }
        result.is_ok()
    }

    pub(super) fn skip(&mut self, name: &str, why: impl Display) {
        say!("test {name} ... did not run: {why}");
        self.skipped += 1;
    }

    /// Runs a `cargo test`, and counts the tests that it reports.
    pub(super) fn rust(&mut self, name: &str, cargo: &mut Command) -> Result<()> {
        let mut child = Child::spawn(cargo.stdin(Stdio::null()).stdout(Stdio::piped()))?;
        let output = child.inner.stdout.take().context("cargo has no output")?;
        let failed_before = self.failed.len();
        for line in BufReader::new(output).split(b'\n') {
            let line = line?;
            let line = String::from_utf8_lossy(&line);
            say!("{line}");
            self.count(&line);
        }
        if !child.wait()?.success() && self.failed.len() == failed_before {
            self.failed
                .push(format!("{name} (a build failed, or a test crashed)"));
        }
        Ok(())
    }

    fn count(&mut self, line: &str) {
        if let Some(summary) = line.strip_prefix(RUST_SUMMARY) {
            let number = |label| {
                let (before, _) = summary.split_once(label)?;
                before.rsplit(' ').next()?.parse::<u64>().ok()
            };
            self.passed += number(" passed;").unwrap_or_default();
            self.skipped += number(" ignored;").unwrap_or_default();
        } else if let Some(test) = line
            .strip_prefix("test ")
            .and_then(|rest| rest.strip_suffix(" ... FAILED"))
        {
            self.failed.push(test.to_owned());
        }
    }

    pub(super) fn conclude(self) -> Verdict {
        say!();
        for name in &self.failed {
            say!("FAILED: {name}");
        }
        say!(
            "{} passed, {} failed, {} skipped",
            self.passed,
            self.failed.len(),
            self.skipped
        );
        Verdict::passed_if(self.failed.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rust_results_are_added_up() {
        let mut tally = Tally::default();
        tally.count("test pool::full ... FAILED");
        tally.count("test result: FAILED. 12 passed; 1 failed; 2 ignored; 0 measured");
        tally.count("test result: ok. 30 passed; 0 failed; 0 ignored; 0 measured");
        assert_eq!((tally.passed, tally.skipped), (42, 2));
        assert_eq!(tally.failed, ["pool::full"]);
    }

    #[test]
    fn a_runner_that_fails_silently_is_a_failure() {
        let mut tally = Tally::default();
        tally.rust("suite", &mut Command::new("false")).unwrap();
        assert_eq!(tally.failed.len(), 1);
    }
}
