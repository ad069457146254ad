//! Child processes and scratch folders that never outlive this program, whether it returns, is
//! interrupted or is killed.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, thread};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, waitpid};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// A shell reports death by signal N as this plus N.
const EXIT_SIGNAL_BASE: i32 = 128;

/// What a signal must clear away.
struct Litter {
    groups: Vec<Pid>,
    folders: Vec<PathBuf>,
}

static LITTER: Mutex<Litter> = Mutex::new(Litter {
    groups: Vec::new(),
    folders: Vec::new(),
});

fn litter() -> MutexGuard<'static, Litter> {
    LITTER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From now on, Ctrl-C and its kin end every child, remove every scratch folder and exit.
pub(crate) fn clean_up_on_signals() -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    thread::spawn(move || {
        let Some(signal) = signals.forever().next() else {
            return;
        };
        // Held to the end, so that nothing new starts and nobody reports the deaths as failures.
        let litter = litter();
        for &group in &litter.groups {
            let _ = kill_process_group(group, Signal::KILL);
            let _ = waitpid(Some(group), WaitOptions::empty());
        }
        for folder in &litter.folders {
            let _ = fs::remove_dir_all(folder);
        }
        crate::terminal::restore();
        std::process::exit(EXIT_SIGNAL_BASE + signal);
    });
    Ok(())
}

/// A running program in its own process group. Dropping it ends the whole group.
pub(crate) struct Child {
    pub(crate) inner: std::process::Child,
    group: Pid,
    reaped: bool,
}

impl Child {
    /// Starts `command`. The kernel also ends the program when the calling thread ends.
    pub(crate) fn spawn(command: &mut Command) -> Result<Self> {
        let die_with_parent = || {
            Ok(rustix::process::set_parent_process_death_signal(Some(
                Signal::KILL,
            ))?)
        };
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(die_with_parent) };
        let mut litter = litter();
        let inner = command
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let group = Pid::from_child(&inner);
        litter.groups.push(group);
        Ok(Self {
            inner,
            group,
            reaped: false,
        })
    }

    /// Waits for the program to end.
    pub(crate) fn wait(&mut self) -> io::Result<ExitStatus> {
        let status = self.inner.wait();
        self.reaped = true;
        litter().groups.retain(|&group| group != self.group);
        status
    }

    /// Ends the whole group at once.
    pub(crate) fn kill(&mut self) {
        if !self.reaped {
            let _ = kill_process_group(self.group, Signal::KILL);
            let _ = self.wait();
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs `command` to its end, with its output wherever the caller sent it.
pub(crate) fn status(command: &mut Command) -> Result<ExitStatus> {
    Ok(Child::spawn(command.stdin(Stdio::null()))?.wait()?)
}

/// Runs `command` and returns its standard output. A failure carries its standard error.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let mut errors = tempfile::tempfile()?;
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    let mut child = Child::spawn(command.stderr(errors.try_clone()?))?;
    let mut text = Vec::new();
    if let Some(mut stdout) = child.inner.stdout.take() {
        stdout.read_to_end(&mut text)?;
    }
    let status = child.wait()?;
    if !status.success() {
        io::Seek::rewind(&mut errors)?;
        errors.read_to_end(&mut text)?;
        let text = String::from_utf8_lossy(&text);
        let program = command.get_program().display();
        bail!("{program} failed ({status}):\n{}", text.trim_end());
    }
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// A private temporary folder, removed on drop.
pub(crate) struct Scratch(tempfile::TempDir);

impl Scratch {
    pub(crate) fn new() -> Result<Self> {
        use std::os::unix::fs::PermissionsExt;
        let mut litter = litter();
        let folder = tempfile::Builder::new()
            .prefix("ironband-")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir()
            .context("cannot make a temporary folder")?;
        litter.folders.push(folder.path().to_owned());
        Ok(Self(folder))
    }

    pub(crate) fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        litter().folders.retain(|folder| folder != self.0.path());
    }
}

/// `word` as a POSIX shell must be given it.
pub(crate) fn quoted(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_=,./+:".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
