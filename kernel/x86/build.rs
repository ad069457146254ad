//! Hands the linker script to every firmware that depends on this crate.
//!
//! Cargo does not pass a dependency's linker arguments on, but it does pass its libraries on, and
//! the linker reads a library that is a text file as a script. So a user's crate needs neither a
//! build script nor a Cargo configuration.

use std::{env, fs, io, path::PathBuf};

const SCRIPT: &str = "ironband.ld";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={SCRIPT}");
    println!("cargo::rerun-if-env-changed=DEFMT_LOG");
    if env::var("CARGO_CFG_TARGET_OS").as_deref() != Ok("none") {
        return Ok(());
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    fs::copy(SCRIPT, out.join(SCRIPT))?;
    println!("cargo::rustc-link-search=native={}", out.display());
    println!("cargo::rustc-link-lib=static:-bundle,+verbatim={SCRIPT}");
    // Every loader copies the segments, so the file needs no padding to whole pages.
    println!("cargo::rustc-link-arg=--nmagic");
    if env::var_os("DEFMT_LOG").is_none() {
        println!("cargo::rustc-env=DEFMT_LOG=info");
    }
    Ok(())
}
