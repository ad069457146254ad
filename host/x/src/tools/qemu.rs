//! Finds a QEMU that speaks vfio-user.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::cache;
use super::debian::{self, Depends, LIBRARIES, Tree};
use crate::process;

const PROGRAM: &str = "qemu-system-x86_64";
/// The first release with `vfio-user-pci`.
const VERSION_MIN: (u32, u32) = (10, 1);
const ROM_FOLDERS: [&str; 3] = ["usr/share/qemu", "usr/share/seabios", "usr/lib/ipxe/qemu"];

/// How QEMU runs the guest's processor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Accel {
    /// Emulated. Works everywhere, also where /dev/kvm exists but is broken.
    #[default]
    Tcg,
    /// On the host's processor.
    Kvm,
}

impl Accel {
    /// QEMU's flags for it.
    pub(crate) fn flags(self) -> [&'static str; 4] {
        match self {
            Self::Tcg => ["-accel", "tcg", "-cpu", "qemu64"],
            Self::Kvm => ["-accel", "kvm", "-cpu", "host"],
        }
    }
}

#[derive(Clone)]
pub(crate) enum Qemu {
    Installed(OsString),
    Unpacked(Tree),
}

impl Qemu {
    /// `$IRONBAND_QEMU`, else the one on `PATH` if it is new enough, else Debian's in the cache.
    pub(crate) fn find() -> Result<Self> {
        Self::at_least(VERSION_MIN)
    }

    /// The same, for those who need a later release than the first with vfio-user.
    pub(crate) fn at_least(least: (u32, u32)) -> Result<Self> {
        if let Some(program) = env::var_os("IRONBAND_QEMU").filter(|name| !name.is_empty()) {
            return Self::installed(program, least).context("IRONBAND_QEMU cannot be used");
        }
        Self::installed(PROGRAM.into(), least).or_else(|_| {
            let tree = debian::unpack("qemu", &["qemu-system-x86"], Depends::WithBackports);
            let (major, minor) = least;
            tree.map(Self::Unpacked).with_context(|| {
                format!("install QEMU {major}.{minor} or later ({PROGRAM}), or mend the download")
            })
        })
    }

    /// The same, but an installed QEMU of any age will do: for guests with no modelled card.
    pub(crate) fn find_any() -> Result<Self> {
        let chosen = env::var_os("IRONBAND_QEMU").filter(|name| !name.is_empty());
        let program = chosen.unwrap_or_else(|| PROGRAM.into());
        match process::output(Command::new(&program).arg("--version")) {
            Ok(_) => Ok(Self::Installed(program)),
            Err(_) => Self::find(),
        }
    }

    fn installed(program: OsString, least: (u32, u32)) -> Result<Self> {
        let banner = process::output(Command::new(&program).arg("--version"))?;
        let (major, minor) = least;
        ensure!(
            version(&banner).is_some_and(|version| version >= least),
            "{} is not QEMU {major}.{minor} or later",
            program.display()
        );
        Ok(Self::Installed(program))
    }

    /// A program that users can run as QEMU: for Debian's, a script that finds its libraries.
    pub(crate) fn program(&self) -> Result<OsString> {
        let plain = self.plain();
        if let Self::Installed(program) = self {
            return Ok(program.clone());
        }
        let word = |word: &OsStr| process::quoted(&word.to_string_lossy()) + " ";
        let mut script = String::from("#!/bin/sh\nexec env ");
        for (name, value) in plain.get_envs() {
            script += &format!("{}={}", name.display(), word(value.unwrap_or_default()));
        }
        script.extend(
            [plain.get_program()]
                .into_iter()
                .chain(plain.get_args())
                .map(word),
        );
        script += "\"$@\"\n";
        let folder = cache::entry("qemu-script", &script, |folder| {
            fs::write(folder.join(PROGRAM), &script)?;
            Ok(fs::set_permissions(
                folder.join(PROGRAM),
                Permissions::from_mode(0o755),
            )?)
        })?;
        Ok(folder.join(PROGRAM).into())
    }

    fn plain(&self) -> Command {
        match self {
            Self::Installed(program) => Command::new(program),
            Self::Unpacked(tree) => {
                let mut command = tree.command(Path::new("usr/bin").join(PROGRAM));
                command.env("QEMU_MODULE_DIR", tree.path(LIBRARIES).join("qemu"));
                for folder in ROM_FOLDERS {
                    command.arg("-L").arg(tree.path(folder));
                }
                command
            }
        }
    }

    /// QEMU with no network, no display and no default devices.
    pub(crate) fn command(&self) -> Command {
        let mut command = self.plain();
        command.args(["-nodefaults", "-no-user-config"]);
        command.args(["-nic", "none", "-display", "none"]);
        command
    }
}

/// A path as the value in one of QEMU's `key=value,…` options.
pub(crate) fn option_value(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}

fn version(banner: &str) -> Option<(u32, u32)> {
    let mut numbers = banner.strip_prefix("QEMU emulator version ")?.split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        let of = |text: &str| version(&format!("QEMU emulator version {text} (Debian 1:1.2)"));
        assert!(of("9.2.4") < Some(VERSION_MIN));
        assert!(of("10.0.11") < Some(VERSION_MIN));
        assert_eq!(of("10.1.0"), Some(VERSION_MIN));
        assert_eq!(version("true (GNU coreutils) 9.1"), None);
    }
}
