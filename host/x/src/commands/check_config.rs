//! `check-config`: a settings file, as the firmware's own parser reads it.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use ironband_settings::FILE_BYTES_MAX;

use crate::{Verdict, input, say};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A node.cfg
    file: PathBuf,
}

pub(crate) fn run(args: &Args) -> Result<Verdict> {
    let text = input::read(&args.file, FILE_BYTES_MAX)?;
    let settings = ironband_settings::parse(&text, "")
        .into_result()
        .map_err(|errors| {
            anyhow!(
                "the firmware refuses {}:\n{}",
                args.file.display(),
                errors.to_string().trim_end()
            )
        })?;
    say!("{}", settings.to_string().trim_end());
    Ok(Verdict::Passed)
}
