//! Builds a node, and runs it as one future.

use core::cell::Cell;
use core::fmt::Write;
use core::future::poll_fn;
use core::pin::{Pin, pin};
use core::task::{Context, Poll};

use embassy_futures::join::join3;
use ironband_hca::{Arena, OutOfMemory, Platform, Schedule, Usage, WaitQueue};
use ironband_settings::command::UNDELIVERED;
use ironband_settings::{CARDS_MAX, PciAddress, Settings};

use crate::console::log::{Backlog, Sender};
use crate::node::State;
use crate::stack::{Found, Stack};
use crate::tasks::{Tasks, Woken};
use crate::{Ending, Limits, Machine, Node, console, metrics};

const REFUSAL_BYTES_MAX: usize = 384;

/// What a machine gives its node.
pub struct Boot<'a, 'm> {
    /// Memory for every pool.
    pub arena: &'a mut Arena<'m>,
    pub machine: &'m dyn Machine,
    /// The card, or one line that says why there is none. See also [`Runner::with_cards`].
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

/// A node that has its memory and has done no more to its cards than begin their resets. If it is
/// not to run, or could not be built, leave them alone for [`ironband_hca::Driver::QUIET_TIME`].
pub struct Runner<'m> {
    node: Node<'m>,
    metrics: Option<metrics::Server<'m>>,
}

impl<'m> Runner<'m> {
    /// Bad settings are no error here: the console reports them and stays up. After one that may
    /// have been meant to confine the node, the card is left alone.
    ///
    /// [`Boot::card`] stands for the first card that the settings name, if they name any.
    pub fn new(boot: Boot<'_, 'm>) -> Result<Self, StartError> {
        let mut only = Some(boot.card);
        let none = Err("this machine drives only one card");
        Self::with_cards(boot, |_| only.take().unwrap_or(none))
    }

    /// Like [`Self::new`], for a machine that can drive several cards. `open` is asked once for each
    /// card that the settings name, and gives its platform or one line that says why there is none.
    /// [`Boot::card`] serves only if they name none.
    ///
    /// The platforms must share a clock and a DMA domain; see [`Platform`].
    pub fn with_cards(
        boot: Boot<'_, 'm>,
        open: impl FnMut(PciAddress) -> Result<&'m dyn Platform, &'m str>,
    ) -> Result<Self, StartError> {
        let Boot {
            arena,
            machine,
            card,
            config,
            command_line,
            limits,
        } = boot;
        let mut parsed = ironband_settings::parse(config, command_line);
        if let Some(functions) = machine.default_functions() {
            parsed.settings.default_to_functions(functions);
        }
        let schedule = &*arena.place("the schedule", Schedule::new())?;
        schedule.begin(machine.now());
        let found = match parsed.errors.confining() {
            Some(mistake) => Err(refusal(arena, mistake)?),
            None => find_cards(&parsed.settings, card, open),
        };
        // A node with no card has no pools.
        let task_count = found.as_ref().map_or(0, |_| limits.tasks);
        let tasks = Tasks::new(arena, machine, schedule, task_count, limits)?;
        let is_logged = found.is_ok() && parsed.settings.log.is_some();
        let log = is_logged.then(|| Backlog::new(arena)).transpose()?;
        let stack = match found {
            Ok(found) => Ok(Stack::new(
                arena,
                found,
                schedule,
                &parsed.settings,
                limits,
            )?),
            Err(reason) => Err(reason),
        };
        let served = stack.ok().zip(parsed.settings.metrics);
        let metrics = served.map(|(stack, port)| metrics::Server::new(arena, stack, port));
        let metrics = metrics.transpose()?;
        let state = State {
            machine,
            schedule,
            parsed,
            limits: *limits,
            stack,
            ending: Cell::new(None),
            console: console::Shared::new(machine, log),
            tasks,
            status_waiters: WaitQueue::default(),
        };
        let node = Node(arena.place("the node", state)?);
        Ok(Self { node, metrics })
    }

    pub fn node(&self) -> Node<'m> {
        self.node
    }

    /// The whole node, with `app` beside the console. Each poll is one round: the DPC, the tasks
    /// that have been woken, and sending what they have queued. Poll it again at
    /// [`Node::next_round`], after any interrupt, and when its waker is woken.
    ///
    /// The node outlasts `app`. It ends after [`Node::end`], once the cards have been stopped.
    /// This future holds `app` twice, so give it a pointer to a large one.
    pub async fn run(self, app: impl Future<Output = ()>) -> Ending {
        let Self { node, metrics } = self;
        let (screen, tasks) = (&node.console().screen, &node.0.tasks);
        let mut drivers = pin!(
            node.stack()
                .ok()
                .map(|stack| stack.run_drivers(node.task()))
        );
        let log = Sender::new(node);
        let ending = {
            let metrics = async {
                if let Some(server) = metrics {
                    server.run(node).await;
                }
            };
            let logging = async {
                if let Some(log) = &log {
                    log.run().await;
                }
            };
            let mut console = pin!(Some(join3(console::run(node), logging, metrics)));
            let mut app = pin!(Some(app));
            let _spawned = EndSpawned(tasks);
            let round = poll_fn(|machine| {
                tasks.queue.resume();
                let is_settled = begin_round(node);
                if let Some(ending) = node.0.ending.get() {
                    return Poll::Ready(ending);
                }
                node.console().typing.check(node.machine());
                tasks.run(
                    is_settled,
                    || flush(node),
                    |task, context| match task {
                        Woken::Console => step(console.as_mut(), context),
                        Woken::Application => {
                            screen.for_application(|| step(app.as_mut(), context))
                        }
                        Woken::Drivers => step_drivers(node, drivers.as_mut(), context),
                        Woken::Shutdown => {}
                        Woken::Spawned(slot) => {
                            screen.for_application(|| tasks.pool.poll(slot, context))
                        }
                    },
                );
                screen.restore_prompt();
                end_round(node);
                tasks.queue.sleep(machine.waker());
                Poll::Pending
            });
            round.await
        };
        let ending = console::close(node, ending);
        let Ok(stack) = node.stack() else {
            return ending;
        };
        let last_words = async {
            if let Some(log) = &log {
                log.flush().await;
            }
        };
        let mut farewell = pin!(Some(stack.shut_down(node.task(), last_words)));
        tasks.wake_own();
        let round = poll_fn(|machine| {
            tasks.queue.resume();
            tasks.run(
                begin_round(node),
                || flush(node),
                |task, context| match task {
                    Woken::Shutdown => step(farewell.as_mut(), context),
                    Woken::Drivers => step_drivers(node, drivers.as_mut(), context),
                    Woken::Console | Woken::Application | Woken::Spawned(_) => {}
                },
            );
            end_round(node);
            if farewell.is_none() && drivers.is_none() {
                return Poll::Ready(());
            }
            tasks.queue.sleep(machine.waker());
            Poll::Pending
        });
        round.await;
        // The layers hear of what the drivers' last steps freed.
        stack.dpc(node.now(), &node.0.status_waiters);
        node.census(|Usage { name, used, .. }| {
            if used > 0 {
                writeln!(node, "warning: left after shutdown: {used} {name}");
            }
        });
        report_undelivered(node, stack.undelivered_bytes.get(), ending)
    }
}

/// The cards that the settings ask for; or, if the machine has none of them, the first reason.
fn find_cards<'m>(
    settings: &Settings,
    auto: Result<&'m dyn Platform, &'m str>,
    mut open: impl FnMut(PciAddress) -> Result<&'m dyn Platform, &'m str>,
) -> Result<heapless::Vec<Found<'m>, CARDS_MAX>, &'m str> {
    let named = settings
        .cards()
        .map(|address| (Some(address), open(address)));
    let mut found: heapless::Vec<_, CARDS_MAX> = named.collect();
    if found.is_empty() {
        found.extend([(None, auto)]);
    }
    match found[0] {
        (_, Err(why)) if found.iter().all(|(_, card)| card.is_err()) => Err(why),
        _ => Ok(found),
    }
}

/// Drops the spawned tasks along with the application, however the node ends.
struct EndSpawned<'a, 'm>(&'a Tasks<'m>);

impl Drop for EndSpawned<'_, '_> {
    fn drop(&mut self) {
        self.0.queue.resume();
        self.0.pool.close();
        self.0.timers.close();
    }
}

/// A run that has lost data has not passed.
fn report_undelivered(node: Node<'_>, bytes: u64, ending: Ending) -> Ending {
    if bytes == 0 {
        return ending;
    }
    writeln!(node, "warning: {bytes} {UNDELIVERED}");
    match ending {
        Ending::Exit { .. } => Ending::Exit { passed: false },
        _ => ending,
    }
}

/// Why the node stays off the fabric.
fn refusal<'m>(
    arena: &mut Arena<'m>,
    mistake: &ironband_settings::Error,
) -> Result<&'m str, OutOfMemory> {
    let text = arena.place("a message", heapless::String::<REFUSAL_BYTES_MAX>::new())?;
    let mistake = console::located(mistake);
    // At worst it is cut short.
    let _ = write!(
        text,
        "off the fabric until the settings are corrected: {mistake}"
    );
    Ok(text)
}

/// Wakes the timers, and runs the DPC. True if that has nothing left to do.
fn begin_round(Node(state): Node<'_>) -> bool {
    let now = state.machine.now();
    state.schedule.begin(now);
    let Ok(stack) = state.stack else { return true };
    let again = stack.dpc(now, &state.status_waiters);
    if again {
        state.schedule.poll_again();
    }
    !again
}

fn flush(Node(state): Node<'_>) {
    if let Ok(stack) = state.stack {
        stack.flush(state.schedule.now(), state.machine);
    }
}

fn end_round(Node(state): Node<'_>) {
    if let Ok(stack) = state.stack {
        state.schedule.wake_at(stack.end_round());
    }
}

fn step_drivers(node: Node<'_>, drivers: Pin<&mut Option<impl Future>>, context: &mut Context<'_>) {
    step(drivers, context);
    node.stack().into_iter().for_each(Stack::after_drivers);
}

/// Polls a task, and drops it when it ends.
fn step(mut task: Pin<&mut Option<impl Future>>, context: &mut Context<'_>) {
    let running = task.as_mut().as_pin_mut();
    if running.is_some_and(|running| running.poll(context).is_ready()) {
        task.set(None);
    }
}
