//! Builds a node, and runs it as one future.

use core::cell::Cell;
use core::future::{pending, poll_fn};
use core::pin::pin;

use embassy_futures::join::{join, join3};
use embassy_futures::select::{Either, select};
use ironband_hca::{Arena, OutOfMemory, Platform, Schedule, Usage};

use crate::apps::rping;
use crate::node::State;
use crate::stack::Stack;
use crate::{Ending, Limits, Machine, Node, console};

/// What a machine gives its node.
pub struct Boot<'a, 'm> {
    /// Memory for every pool.
    pub arena: &'a mut Arena<'m>,
    pub machine: &'m dyn Machine,
    /// The card, or one line that says why there is none.
    pub card: Result<&'m dyn Platform, &'m str>,
    /// The bytes of `node.cfg`, or none.
    pub config: &'a [u8],
    pub command_line: &'a str,
    pub limits: &'a Limits,
}

/// The [`Limits`] cannot be met.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    #[error(transparent)]
    Memory(#[from] OutOfMemory),
    #[error(transparent)]
    Ipoib(#[from] ironband_ipoib::SetupError),
}

/// A node that has its memory and has not touched its card yet.
pub struct Runner<'m>(Node<'m>);

impl<'m> Runner<'m> {
    /// Bad settings are no error here: the console reports them and stays up.
    pub fn new(boot: Boot<'_, 'm>) -> Result<Self, StartError> {
        let Boot {
            arena,
            machine,
            card,
            config,
            command_line,
            limits,
        } = boot;
        let parsed = ironband_settings::parse(config, command_line);
        let schedule = &*arena.place("the schedule", Schedule::new())?;
        schedule.begin(machine.now());
        let stack = match card {
            Ok(platform) => Ok(Stack::new(
                arena,
                platform,
                schedule,
                &parsed.settings,
                limits,
            )?),
            Err(reason) => Err(reason),
        };
        let (ending, rping) = (Cell::new(None), rping::Mailbox::default());
        let state = State {
            machine,
            schedule,
            parsed,
            limits: *limits,
            stack,
            ending,
            rping,
        };
        Ok(Self(Node(arena.place("the node", state)?)))
    }

    pub fn node(&self) -> Node<'m> {
        self.0
    }

    /// The whole node, with `app` beside the console. Each poll is one round: the DPC, then every
    /// task. Poll it again at [`Node::next_round`], and after any interrupt.
    ///
    /// The node outlasts `app`. It ends after [`Node::end`], once the card has been stopped.
    pub async fn run(self, app: impl Future<Output = ()>) -> Ending {
        let node = self.0;
        let schedule = node.0.schedule;
        // The driver goes last, so that it sees what the other tasks asked for in this round.
        let mut tasks = pin!(join(work(node, app), drive(node)));
        let round = poll_fn(|context| {
            let now = node.now();
            schedule.begin(now);
            if node.stack().is_ok_and(|stack| stack.dpc(now)) {
                schedule.poll_again();
            }
            let progress = tasks.as_mut().poll(context);
            if let Some(deadline) = node.stack().ok().and_then(Stack::deadline) {
                schedule.wake_at(deadline);
            }
            progress
        });
        let (ending, ()) = round.await;
        if let Ok(stack) = node.stack() {
            // The layers hear of what the driver's last steps freed.
            stack.dpc(node.now());
            stack.census(&mut |Usage { name, used, .. }| {
                if used > 0 {
                    writeln!(node, "warning: left after shutdown: {used} {name}");
                }
            });
        }
        ending
    }
}

async fn drive(node: Node<'_>) {
    if let Ok(stack) = node.stack() {
        stack.driver.run(node.task()).await;
    }
}

async fn work(node: Node<'_>, app: impl Future<Output = ()>) -> Ending {
    let tasks = async {
        join3(console::run(node), rping::server(node), app).await;
        pending().await
    };
    let asked = node.task().until(|| node.0.ending.get());
    let (Either::First(ending) | Either::Second(ending)) = select(asked, tasks).await;
    if let Ok(stack) = node.stack() {
        stack.shut_down(node.task()).await;
    }
    ending
}
