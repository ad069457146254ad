//! Python's linter and type checker, in pinned versions.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::cache;
use crate::process;
use crate::terminal::progress;

const REQUIREMENTS: [&str; 2] = ["ruff==0.17.8", "mypy==2.5.0"];

/// A virtual environment that holds ruff and mypy.
pub(crate) struct Linters(PathBuf);

impl Linters {
    pub(crate) fn find() -> Result<Self> {
        let version = process::output(Command::new("python3").arg("--version"))?;
        let folder = cache::entry("linters", (REQUIREMENTS, version), |folder| {
            let _progress = progress(format!("Installing {}", REQUIREMENTS.join(", ")));
            process::output(Command::new("python3").args(["-m", "venv"]).arg(folder))
                .context("Python's venv module is needed; on Debian, install python3-venv")?;
            let mut pip = Self(folder.to_owned()).command("pip");
            process::output(pip.args(["install", "--quiet"]).args(REQUIREMENTS)).map(drop)
        });
        folder.map(Self)
    }

    /// Runs `module`. The environment's own scripts name the folder it was built in, so they are
    /// of no use.
    pub(crate) fn command(&self, module: &str) -> Command {
        let mut command = Command::new(self.0.join("bin/python"));
        command.args(["-m", module]);
        command
    }
}
