//! This checkout, and cargo run inside it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::process::Child;

/// The folder that holds `x.py`.
pub(crate) fn root() -> PathBuf {
    let built_in = || {
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .ancestors()
            .nth(2)
            .map(Path::to_owned)
    };
    env::var_os("IRONBAND_ROOT")
        .map(PathBuf::from)
        .or_else(built_in)
        .unwrap_or_default()
}

/// `cargo` with these words, in the root.
pub(crate) fn cargo(words: &str) -> Command {
    let mut command = Command::new("cargo");
    command.current_dir(root()).args(words.split_whitespace());
    // `cargo test` sets these for its tests. Build scripts watch them, and would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// Runs a `cargo build` of one program, with its progress on standard error. Returns the program.
pub(crate) fn build(cargo: &mut Command) -> Result<PathBuf> {
    cargo.arg("--message-format=json-render-diagnostics");
    let mut child = Child::spawn(cargo.stdin(Stdio::null()).stdout(Stdio::piped()))?;
    let messages = child.inner.stdout.take().context("cargo has no output")?;
    let messages = serde_json::Deserializer::from_reader(std::io::BufReader::new(messages));
    let program = messages
        .into_iter::<Value>()
        .map_while(Result::ok)
        .filter_map(|message| message["executable"].as_str().map(PathBuf::from))
        .last();
    ensure!(child.wait()?.success(), "the build failed");
    program.context("the build made no program")
}
