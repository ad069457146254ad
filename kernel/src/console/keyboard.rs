//! Console input, which is read ahead while a command runs so that Ctrl-C can stop it.

use embassy_futures::select::{Either, select};
use heapless::Deque;

use super::keys::CONTROL_C;
use crate::Node;

/// Past this, input stays with the machine until the command ends.
const TYPE_AHEAD_BYTES_MAX: usize = 1024;

/// Ctrl-C was pressed.
pub(super) struct Interrupted;

pub(super) struct Keyboard<'m> {
    node: Node<'m>,
    ahead: Deque<u8, TYPE_AHEAD_BYTES_MAX>,
}

impl<'m> Keyboard<'m> {
    pub(super) fn new(node: Node<'m>) -> Self {
        Self {
            node,
            ahead: Deque::new(),
        }
    }

    #[inline]
    pub(super) fn next(&mut self) -> Option<u8> {
        self.ahead
            .pop_front()
            .or_else(|| self.node.machine().read_byte())
    }

    /// Runs `work`, and drops it at a Ctrl-C, along with what was typed before that.
    pub(super) async fn watch<F: Future>(&mut self, work: F) -> Result<F::Output, Interrupted> {
        let task = self.node.task();
        match select(work, task.until(|| self.read_ahead())).await {
            Either::First(output) => Ok(output),
            Either::Second(interrupted) => {
                writeln!(self.node, "^C");
                Err(interrupted)
            }
        }
    }

    fn read_ahead(&mut self) -> Option<Interrupted> {
        while !self.ahead.is_full() {
            let byte = self.node.machine().read_byte()?;
            if byte == CONTROL_C {
                self.ahead.clear();
                return Some(Interrupted);
            }
            self.ahead.push_back(byte).expect("it is not full");
        }
        None
    }
}
