//! Keeps the builder's folders out of the firmware, where panic messages would carry them.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;

use crate::{firmware, process, project};

/// A value for cargo's `--config`, with which every user's build gives the same bytes. Cargo
/// already names the workspace's own files by relative paths.
pub(crate) fn reproducible_flags() -> Result<String> {
    let rustc =
        |word| process::output(Command::new("rustc").current_dir(project::root()).arg(word));
    let (version, sysroot) = (rustc("-vV")?, rustc("--print=sysroot")?);
    let commit = version
        .lines()
        .find_map(|line| line.strip_prefix("commit-hash: "));
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let home = home.context("set HOME or CARGO_HOME")?;

    let remap = |from: &Path, to: &str| format!("--remap-path-prefix={}={to}", from.display());
    // Where the standard library's source is installed, rustc names that in place of its own path.
    let library = Path::new(sysroot.trim_end()).join("lib/rustlib/src/rust");
    let mut flags = vec![remap(
        &library,
        &format!("/rustc/{}", commit.unwrap_or("unknown")),
    )];
    // Each registry has a folder, named after its address. Building this program made it.
    let registries = crate::sysfs::entries(&home.join("registry/src"));
    flags.extend(registries.iter().map(|registry| remap(registry, "/crates")));
    Ok(format!(
        "target.{}.rustflags={}",
        firmware::TARGET,
        json!(flags)
    ))
}
