//! `decode`: a recorded console, with its defmt frames as text.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::process::Child;
use crate::{Verdict, firmware};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The raw record of a serial console
    file: PathBuf,
    /// The unstripped firmware that wrote it, if that was not this commit's standard one
    #[arg(long, value_name = "ELF")]
    kernel: Option<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Result<Verdict> {
    let name = args.file.display();
    let record = File::open(&args.file).with_context(|| format!("cannot read {name}"))?;
    let mut decoder = firmware::log_decoder(&firmware::choose(args.kernel.as_deref())?)?;
    let status = Child::spawn(decoder.stdin(record))?.wait()?;
    ensure!(status.success(), "cannot decode {name}");
    Ok(Verdict::Passed)
}
