//! `sim`: hands over to the simulator, which is a program of its own.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{Verdict, project};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Args {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<OsString>,
}

/// Builds the simulator.
pub(super) fn simulator() -> Result<Command> {
    let program = project::build(&mut project::cargo("build --package ironband-sim"));
    Ok(Command::new(program.context("cannot build the simulator")?))
}

pub(crate) fn run(args: &Args) -> Result<Verdict> {
    Err(simulator()?.arg0("x.py sim").args(&args.flags).exec()).context("cannot run the simulator")
}
