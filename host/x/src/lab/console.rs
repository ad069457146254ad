//! A running QEMU, and the serial port that is its standard input and output.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, ExitStatus, Stdio};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use ironband_settings::command::{APP_DONE, APP_FAILED, APP_STARTED};
use rustix::fs::{OFlags, fcntl_setfl};

use super::failures::{Failures, verdict_passed};
use super::transcript::Transcript;
use crate::process::Child;

/// QEMU says this at every start with a vfio-user device, and nothing comes of it.
const HARMLESS: &str = "Could not enable error recovery";
const PANIC: &str = "panic: ";

#[derive(Default)]
pub(super) struct Screen {
    pub transcript: Transcript,
    /// The first line that reports a firmware panic.
    pub panic: Option<String>,
    /// A firmware's own application has started, and not yet ended.
    pub app_running: bool,
    pub failures: Failures,
    /// QEMU has gone.
    pub closed: bool,
    /// Whether output is also copied to our standard output, as it comes.
    pub shown: bool,
    /// Counts changes.
    pub version: u64,
}

impl Screen {
    /// Whether the node's verdict is a pass, if it has printed one.
    pub(super) fn verdict(&self) -> Option<bool> {
        let mut lines = self.transcript.since(0);
        lines.find_map(|(_, line)| verdict_passed(line))
    }
}

#[derive(Default)]
struct Shared {
    screen: Mutex<Screen>,
    changed: Condvar,
}

impl Shared {
    fn screen(&self) -> MutexGuard<'_, Screen> {
        self.screen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn listen(&self, mut output: ChildStdout, label: Option<String>) {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = output.read(&mut buffer) {
            let bytes = &buffer[..count];
            let screen = &mut *self.screen();
            if screen.shown {
                let _ = io::stdout()
                    .write_all(bytes)
                    .and_then(|()| io::stdout().flush());
            }
            let start = screen.transcript.end();
            screen.transcript.feed(bytes);
            for (_, line) in screen.transcript.since(start) {
                if let Some(label) = label.as_ref().filter(|_| !screen.shown) {
                    eprintln!("{label} | {line}");
                }
                if screen.panic.is_none() && line.starts_with(PANIC) {
                    screen.panic = Some(line.to_owned());
                }
                if line == APP_STARTED {
                    screen.app_running = true;
                } else if line == APP_DONE || line.starts_with(APP_FAILED) {
                    screen.app_running = false;
                }
                screen.failures.note(line);
            }
            screen.version += 1;
            self.changed.notify_all();
        }
        let mut screen = self.screen();
        (screen.closed, screen.version) = (true, screen.version + 1);
        self.changed.notify_all();
    }
}

pub(super) struct Console {
    qemu: Child,
    _filter: Option<Child>,
    shared: Arc<Shared>,
    errors: PathBuf,
    /// Typed, but not yet taken by QEMU.
    unsent: Vec<u8>,
}

impl Console {
    /// Starts `qemu`, with its own messages going to the file `errors`. The guest's output passes
    /// through `filter`. With a `label`, each line is also copied to standard error.
    pub(super) fn start(
        qemu: &mut Command,
        errors: &Path,
        filter: Option<&mut Command>,
        label: Option<String>,
    ) -> Result<Self> {
        qemu.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut qemu = Child::spawn(qemu.stderr(File::create(errors)?))?;
        let mut output = qemu.inner.stdout.take().context("QEMU has no output")?;
        let filter = match filter {
            Some(command) => {
                let mut filter = Child::spawn(command.stdin(output).stdout(Stdio::piped()))?;
                output = filter.inner.stdout.take().context("no filtered output")?;
                Some(filter)
            }
            None => None,
        };
        let input = qemu.inner.stdin.as_ref().context("QEMU has no input")?;
        fcntl_setfl(input, OFlags::NONBLOCK)?;
        let shared = Arc::new(Shared::default());
        let listener = shared.clone();
        thread::spawn(move || listener.listen(output, label));
        Ok(Self {
            qemu,
            _filter: filter,
            shared,
            errors: errors.to_owned(),
            unsent: Vec::new(),
        })
    }

    pub(super) fn screen(&self) -> MutexGuard<'_, Screen> {
        self.shared.screen()
    }

    /// Types `bytes`. It never blocks: what does not fit goes during later waits.
    pub(super) fn send(&mut self, bytes: &[u8]) {
        self.unsent.extend(bytes);
        if let Some(input) = self
            .qemu
            .inner
            .stdin
            .as_mut()
            .filter(|_| !self.unsent.is_empty())
            && let Ok(count) = input.write(&self.unsent)
        {
            self.unsent.drain(..count);
        }
    }

    /// Returns when the screen is newer than `version`, or after `time`.
    pub(super) fn wait(&mut self, version: u64, time: Duration) {
        self.send(&[]);
        let unchanged = |screen: &mut Screen| screen.version == version;
        drop(
            self.shared
                .changed
                .wait_timeout_while(self.screen(), time, unchanged),
        );
    }

    /// The processor time of all of QEMU's threads.
    pub(super) fn busy_time(&self) -> Result<Duration> {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.qemu.inner.id()))?;
        let nanos = threads.flatten().filter_map(|thread| {
            let figures = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
            figures.split(' ').next()?.parse::<u64>().ok()
        });
        Ok(Duration::from_nanos(nanos.sum()))
    }

    pub(super) fn kill(&mut self) {
        self.qemu.kill();
    }

    /// How QEMU ended, once it has and all its output is in.
    pub(super) fn exit_status(&mut self) -> Option<ExitStatus> {
        let closed = self.screen().closed;
        closed.then(|| self.qemu.wait().ok()).flatten()
    }

    /// What QEMU itself has complained of.
    pub(super) fn errors(&self) -> String {
        let text = fs::read(&self.errors).unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        let lines: Vec<_> = text
            .lines()
            .filter(|line| !line.contains(HARMLESS))
            .collect();
        lines.join("\n")
    }
}
