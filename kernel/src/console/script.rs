//! The `run` setting: waits for an address, runs the commands, and gives the verdict.

use core::fmt::{self, Display, Formatter, Write};

use ironband_hca::{Duration, Instant};
use ironband_macros::outline;
use ironband_settings::Then;
use ironband_settings::command::{self, VERDICT};

use super::Console;
use super::diagnosis::Diagnosis;
use super::reason::Reason;
use crate::{Ending, Node};

pub(super) struct Script<'m> {
    node: Node<'m>,
    commands: &'m str,
    pub(super) deadline: Instant,
}

impl<'m> Script<'m> {
    /// With a mistake in the settings, the commands might test the wrong network, and `then` would
    /// take the message off the screen. So neither happens, and the verdict comes at once. It
    /// comes without `run` too, since the mistake may be what hid that setting.
    pub(super) fn new(node: Node<'m>) -> Option<Self> {
        let settings = node.settings();
        if let Some(error) = node.settings_errors().iter().next() {
            writeln!(node, "{}", Verdict::not_run("settings", Reason::new(error)));
            return None;
        }
        let commands = settings.run.as_deref()?;
        let deadline = node.now() + Duration::from_secs(settings.wait_s.into());
        Some(Self {
            node,
            commands,
            deadline,
        })
    }

    pub(super) fn is_due(&self) -> bool {
        let diagnosis = Diagnosis::of(self.node);
        diagnosis.is_up() || diagnosis.is_final()
    }

    #[outline]
    pub(super) async fn run(self, console: &mut Console<'_, '_>) {
        let diagnosis = Diagnosis::of(self.node);
        let verdict = match diagnosis.missing() {
            Some(missing) => Verdict::not_run(missing, Reason::new(diagnosis)),
            None => self.run_commands(console).await,
        };
        writeln!(self.node, "{verdict}");
        let then = match self.node.settings().then {
            _ if verdict.interrupted => None, // Someone is at the console.
            Then::Stay => None,
            Then::Poweroff => Some(Ending::PowerOff),
            Then::Reboot => Some(Ending::Reboot),
            Then::Exit => Some(Ending::Exit {
                passed: verdict.reason.is_none(),
            }),
        };
        console.ending = console.ending.or(then);
    }

    /// Goes on after a failure, since whoever reads the log cannot try the rest by hand.
    #[outline]
    async fn run_commands(&self, console: &mut Console<'_, '_>) -> Verdict<'m> {
        let mut verdict = Verdict::default();
        for text in command::split(self.commands) {
            writeln!(self.node, "running: {text}");
            let outcome = console.execute(text).await;
            console.print_outcome(&outcome);
            verdict.record(text, outcome);
            if verdict.interrupted || console.ending.is_some() {
                break;
            }
        }
        verdict
    }
}

/// Prints as one line of JSON, after [`VERDICT`].
#[derive(Default)]
struct Verdict<'a> {
    commands: usize,
    failed: usize,
    /// What kept the commands from starting.
    missing: Option<&'static str>,
    /// The first command that failed.
    command: Option<&'a str>,
    reason: Option<Reason>,
    interrupted: bool,
}

impl<'a> Verdict<'a> {
    fn not_run(missing: &'static str, reason: Reason) -> Self {
        Self {
            missing: Some(missing),
            reason: Some(reason),
            ..Self::default()
        }
    }

    fn record(&mut self, command: &'a str, outcome: Result<(), Reason>) {
        self.commands += 1;
        if let Err(reason) = outcome {
            self.failed += 1;
            self.interrupted = reason.is_interruption();
            self.command.get_or_insert(command);
            self.reason.get_or_insert(reason);
        }
    }
}

impl Display for Verdict<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self {
            commands,
            failed,
            missing,
            command,
            reason,
            ..
        } = self;
        let result = if reason.is_none() { "pass" } else { "fail" };
        write!(
            f,
            r#"{VERDICT}{{"result":"{result}","commands":{commands},"failed":{failed}"#
        )?;
        let reason = reason.as_ref().map(Reason::as_str);
        for (key, text) in [
            ("missing", *missing),
            ("command", *command),
            ("reason", reason),
        ] {
            if let Some(text) = text {
                write!(f, r#","{key}":"#)?;
                write_json_string(text, f)?;
            }
        }
        f.write_char('}')
    }
}

/// In ASCII, which survives any serial console.
fn write_json_string(text: &str, f: &mut Formatter<'_>) -> fmt::Result {
    f.write_char('"')?;
    for unit in text.encode_utf16() {
        match u8::try_from(unit).map(char::from) {
            Ok(c @ ('"' | '\\')) => write!(f, "\\{c}"),
            Ok(c @ ' '..='~') => f.write_char(c),
            _ => write!(f, "\\u{unit:04x}"),
        }?;
    }
    f.write_char('"')
}

#[cfg(test)]
mod tests {
    use std::string::ToString;

    use super::*;

    #[test]
    fn a_verdict_names_the_first_failure_and_escapes_it() {
        let mut verdict = Verdict::default();
        verdict.record("status", Ok(()));
        assert_eq!(
            verdict.to_string(),
            r#"verdict: {"result":"pass","commands":1,"failed":0}"#
        );
        verdict.record("ping", Err(Reason::new("a \"b\"\\\n\u{1f600}")));
        verdict.record("echo", Err(Reason::new("later")));
        assert_eq!(
            verdict.to_string(),
            r#"verdict: {"result":"fail","commands":3,"failed":2,"command":"ping","reason":"a \"b\"\\\u000a\ud83d\ude00"}"#
        );
    }
}
