//! The operator's console: a task that reads and runs commands, runs the `run` setting, and reports
//! each change in the node's state.

mod commands;
mod diagnosis;
mod editor;
mod keyboard;
mod keys;
mod reason;
mod reports;
mod script;
mod watcher;

use core::cell::{Cell, RefCell};
use core::fmt::{self, Write};
use core::future::{pending, poll_fn};
use core::pin::pin;
use core::task::Poll;

use embassy_futures::join::join;
use ironband_hca::Instant;
use ironband_macros::outline;
use ironband_settings::command::{self, FAILED, LINE_BYTES_MAX, OK};

use crate::{Ending, Node};
use editor::{Editor, Entered};
use keyboard::{Interrupted, Keyboard};
use reason::Reason;
use script::Script;

/// Bytes of input that one round handles.
const INPUT_BUDGET: usize = 32;

/// Runs for as long as the node does.
pub(crate) async fn run(node: Node<'_>) {
    let screen = Screen {
        node,
        editor: RefCell::default(),
        at_prompt: Cell::new(false),
        awaits_key: Cell::new(false),
        up_at: Cell::new(None),
    };
    let keyboard = Keyboard::new(node);
    let mut tasks = pin!(attend(&screen, &keyboard));
    // Most rounds are for a packet, and bring the console nothing.
    let round = poll_fn(|context| {
        if screen.is_idle() && !keyboard.is_touched() {
            return Poll::Pending;
        }
        screen.awaits_key.set(false);
        tasks.as_mut().poll(context)
    });
    round.await;
}

#[outline]
async fn attend<'m>(screen: &Screen<'m>, keyboard: &Keyboard<'m>) {
    let node = screen.node;
    writeln!(
        node,
        "Ironband {}; `help` lists the commands",
        env!("CARGO_PKG_VERSION")
    );
    reports::settings_errors(node);
    let mut console = Console {
        node,
        screen,
        keyboard,
        ending: None,
    };
    join(watcher::run(screen), console.run()).await;
}

/// The console's output, shared by the commands and the messages that come between them.
struct Screen<'m> {
    node: Node<'m>,
    editor: RefCell<Editor>,
    at_prompt: Cell<bool>,
    /// Nothing but input can give the prompt something to do.
    awaits_key: Cell<bool>,
    /// IPoIB's generation, if the last news was that the node is up. Any loss changes it.
    up_at: Cell<Option<u32>>,
}

impl Screen<'_> {
    #[inline(always)]
    fn is_idle(&self) -> bool {
        match (self.awaits_key.get(), self.up_at.get(), self.node.stack()) {
            (true, Some(generation), Ok(stack)) => {
                stack.ipoib.borrow_mut().generation() == generation
            }
            _ => false,
        }
    }

    fn edit<T: Default>(
        &self,
        action: impl FnOnce(&mut Editor, &mut dyn Write) -> Result<T, fmt::Error>,
    ) -> T {
        struct Terminal<'m>(Node<'m>);

        impl Write for Terminal<'_> {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                self.0.machine().write_str(text);
                Ok(())
            }
        }

        action(&mut self.editor.borrow_mut(), &mut Terminal(self.node)).unwrap_or_default()
    }

    fn show_prompt(&self) {
        self.at_prompt.set(true);
        self.edit(|editor, out| editor.show(out));
    }

    /// Returns whether it was showing.
    fn hide_prompt(&self) -> bool {
        let showing = self.at_prompt.replace(false);
        if showing {
            self.edit(|editor, out| editor.hide(out));
        }
        showing
    }

    /// Prints a line without spoiling one that is being typed.
    fn announce(&self, message: fmt::Arguments<'_>) {
        let showing = self.hide_prompt();
        writeln!(self.node, "{message}");
        if showing {
            self.show_prompt();
        }
    }
}

struct Console<'a, 'm> {
    node: Node<'m>,
    screen: &'a Screen<'m>,
    keyboard: &'a Keyboard<'m>,
    /// Set by `shutdown` and `reboot`, and acted on once their outcome has been printed.
    ending: Option<Ending>,
}

/// What the console waits for at its prompt.
#[expect(clippy::large_enum_variant, reason = "there is no heap to box it in")]
enum Input {
    Typed(Entered),
    ScriptDue,
}

impl Console<'_, '_> {
    #[outline]
    async fn run(&mut self) {
        let mut script = Script::new(self.node);
        let ending = loop {
            if let Some(ending) = self.ending {
                break ending;
            }
            self.screen.show_prompt();
            match self.input(script.as_ref()).await {
                Input::Typed(entered) => {
                    self.screen.at_prompt.set(false);
                    self.obey(entered).await;
                    // Pasted input must not keep the DPCs waiting.
                    self.node.task().yield_now().await;
                }
                Input::ScriptDue => {
                    self.screen.hide_prompt();
                    if let Some(script) = script.take() {
                        script.run(self).await;
                    }
                }
            }
        };
        self.node.end(ending);
        pending().await
    }

    #[outline]
    async fn input(&self, script: Option<&Script<'_>>) -> Input {
        let (task, screen) = (self.node.task(), self.screen);
        let ready = || {
            if script.is_some_and(Script::is_due) {
                return Some(Input::ScriptDue);
            }
            for _ in 0..INPUT_BUDGET {
                let Some(byte) = self.keyboard.next() else {
                    screen.awaits_key.set(script.is_none());
                    return None;
                };
                if let Some(entered) = screen.edit(|editor, out| editor.feed(byte, out)) {
                    return Some(Input::Typed(entered));
                }
            }
            task.poll_again();
            None
        };
        let deadline = script.map_or(Instant::NEVER, |script| script.deadline);
        let input = task.until_by(deadline, ready).await;
        input.unwrap_or(Input::ScriptDue)
    }

    /// A typed line is one command to a program that drives the console: it stops at the first
    /// failure, and has one outcome.
    #[outline]
    async fn obey(&mut self, entered: Entered) {
        let outcome = match entered {
            Entered::Line(line) if command::split(&line).next().is_none() => return,
            Entered::Cancelled => return,
            Entered::Line(line) => self.execute_all(&line).await,
            Entered::TooLong => Err(Reason::new(format_args!(
                "a line is limited to {LINE_BYTES_MAX} bytes"
            ))),
            Entered::NotAscii => Err(Reason::new("the line has characters that are not ASCII")),
        };
        self.print_outcome(&outcome);
    }

    #[outline]
    async fn execute_all(&mut self, line: &str) -> Result<(), Reason> {
        for text in command::split(line) {
            if self.ending.is_none() {
                self.execute(text).await?;
            }
        }
        Ok(())
    }

    fn print_outcome(&self, outcome: &Result<(), Reason>) {
        match outcome {
            Ok(()) => writeln!(self.node, "{OK}"),
            Err(reason) => writeln!(self.node, "{FAILED}{reason}"),
        }
    }
}

impl From<Interrupted> for Reason {
    fn from(_: Interrupted) -> Self {
        Self::interrupted()
    }
}
