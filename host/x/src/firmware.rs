//! Builds the unikernel.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};

use crate::terminal::progress;
use crate::{process, project};

pub(crate) const TARGET: &str = "x86_64-unknown-none";
const ELF_MAGIC: [u8; 4] = *b"\x7fELF";

/// The standard firmware's ELF.
pub fn build() -> Result<PathBuf> {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    if let Some(elf) = BUILT.get() {
        return Ok(elf.clone());
    }
    let elf = build_target("--bin", "ironband")?;
    Ok(BUILT.get_or_init(|| elf).clone())
}

/// The ELF of one of the examples in kernel/x86.
pub fn build_example(name: &str) -> Result<PathBuf> {
    build_target("--example", name)
}

/// The user's ELF if there is one, else the standard firmware's.
pub(crate) fn choose(elf: Option<&Path>) -> Result<PathBuf> {
    elf.map_or_else(build, |elf| check_elf(elf).map(|()| elf.to_owned()))
}

pub(crate) fn check_elf(path: &Path) -> Result<()> {
    let mut magic = Vec::new();
    File::open(path)
        .and_then(|file| file.take(ELF_MAGIC.len() as u64).read_to_end(&mut magic))
        .with_context(|| format!("cannot read the kernel {}", path.display()))?;
    ensure!(
        magic == ELF_MAGIC,
        "the kernel {} is not an ELF file",
        path.display()
    );
    Ok(())
}

/// A filter that turns the defmt frames on the console of `elf` into lines.
pub(crate) fn log_decoder(elf: &Path) -> Result<Command> {
    let program = project::build(&mut decoder_cargo("build"));
    let mut decoder = Command::new(program.context("cannot build the defmt decoder")?);
    decoder.arg(elf);
    Ok(decoder)
}

/// `cargo` with these words, for the decoder. It has much to compile and little to do, so it is
/// not optimised.
pub(crate) fn decoder_cargo(words: &str) -> Command {
    project::cargo(&format!(
        "{words} --package ironband-defmt --config profile.dev.opt-level=0"
    ))
}

fn build_target(kind: &str, name: &str) -> Result<PathBuf> {
    let mut cargo = cargo("build --release --package ironband-x86")?;
    project::build(cargo.args([kind, name])).context("cannot build the firmware")
}

/// `cargo` with these words, for the firmware's target. Adds the target if it is missing, or else
/// builds `core` from its source.
pub fn cargo(words: &str) -> Result<Command> {
    let rustc = |words: &[&str]| {
        let answer = process::output(
            Command::new("rustc")
                .current_dir(project::root())
                .args(words),
        );
        answer.map(|path| PathBuf::from(path.trim_end()))
    };
    let mut cargo = project::cargo(words);
    cargo.args(["--config", &crate::image::reproducible_flags()?]);
    cargo.args(["--target", TARGET]);
    if rustc(&["--print", "target-libdir", "--target", TARGET])?.exists() {
        return Ok(cargo);
    }
    let _progress = progress(format!("Adding Rust's {TARGET} target"));
    let mut rustup = Command::new("rustup");
    rustup
        .current_dir(project::root())
        .args(["target", "add", TARGET]);
    if let Err(error) = process::output(&mut rustup) {
        if !rustc(&["--print", "sysroot"])?
            .join("lib/rustlib/src/rust")
            .exists()
        {
            return Err(error.context(format!("install Rust's {TARGET} target, or rust-src")));
        }
        cargo.env("RUSTC_BOOTSTRAP", "1").arg("-Zbuild-std=core");
    }
    Ok(cargo)
}
