//! Holds the firmware to what drivers that are proven on real cards ask of the model. Whatever only
//! the firmware uses could be a fiction that it and the model share.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Context, Result, ensure};

use crate::lab::Kind;
use crate::{project, say};

const EXCEPTIONS: &str = "tests/usage-exceptions.toml";

/// The features of the card that the labs' nodes have used.
#[derive(Default)]
pub(super) struct Usage {
    firmware: BTreeSet<String>,
    proven: BTreeSet<String>,
}

impl Usage {
    pub(super) fn add(&mut self, nodes: Vec<(Kind, BTreeSet<String>)>) {
        for (kind, features) in nodes {
            match kind {
                Kind::Firmware => self.firmware.extend(features),
                Kind::Linux | Kind::Ipxe => self.proven.extend(features),
            }
        }
    }

    pub(super) fn compare(&self) -> Result<()> {
        let text = fs::read_to_string(project::root().join(EXCEPTIONS)).context(EXCEPTIONS)?;
        self.compare_allowing(&toml::from_str(&text).context(EXCEPTIONS)?)
    }

    /// `exceptions` gives the source that shows each feature to work on a real card.
    fn compare_allowing(&self, exceptions: &BTreeMap<String, String>) -> Result<()> {
        ensure!(!self.firmware.is_empty(), "no firmware has used a card");
        let (excepted, unproven): (Vec<&str>, Vec<&str>) = self
            .firmware
            .difference(&self.proven)
            .map(String::as_str)
            .partition(|&feature| {
                exceptions
                    .get(feature)
                    .is_some_and(|source| !source.is_empty())
            });
        ensure!(
            unproven.is_empty(),
            "neither Linux nor iPXE used these; have a lab do so, or give a source in {EXCEPTIONS}:\n  {}",
            unproven.join("\n  ")
        );
        let (used, excepted) = (self.firmware.len(), excepted.len());
        say!(
            "The firmware used {used} features of the card; Linux or iPXE used all but {excepted}."
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_feature_that_only_the_firmware_uses_needs_a_source() {
        let set = |features: &[&str]| features.iter().map(|&feature| feature.to_owned()).collect();
        let mut usage = Usage::default();
        usage.add(vec![
            (Kind::Firmware, set(&["a", "b", "c"])),
            (Kind::Linux, set(&["a", "z"])),
            (Kind::Ipxe, set(&["b"])),
        ]);
        let error = usage.compare_allowing(&BTreeMap::new()).unwrap_err();
        assert!(error.to_string().ends_with(":\n  c"), "{error}");
        let exception = |source: &str| BTreeMap::from([("c".to_owned(), source.to_owned())]);
        assert!(usage.compare_allowing(&exception("")).is_err());
        assert!(usage.compare_allowing(&exception("the manual")).is_ok());
    }
}
