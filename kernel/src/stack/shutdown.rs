//! Closing a node's layers in order.

use ironband_hca::{Duration, Task, WaitQueue};

use super::Stack;
use crate::client;

/// How long the layers get to say goodbye at shutdown, before the drivers stop the cards anyway.
const FAREWELL_TIME_MAX: Duration = Duration::from_secs(2);
/// The part of that in which sockets may send what they hold: enough for one retransmission.
const DRAIN_TIME_MAX: Duration = Duration::from_millis(1500);

/// Where [`Stack::shut_down`] waits for the DPC.
#[derive(Default)]
pub(super) struct Waiters {
    drained: WaitQueue,
    idle: WaitQueue,
}

impl<'m> Stack<'m> {
    /// Closes the layers from the top down, and then has the drivers stop the cards. `last_words`
    /// runs once the clients have been closed, while the node's own sockets still work.
    pub async fn shut_down(&'m self, task: Task<'m>, last_words: impl Future<Output = ()>) {
        let before = self.all_undelivered_bytes();
        (self.interfaces.iter()).for_each(|interface| client::close_all(interface, task));
        last_words.await;
        let deadline = task.now() + FAREWELL_TIME_MAX;
        self.close_sockets(task).await;
        (self.undelivered_bytes).set(self.all_undelivered_bytes() - before);
        (self.links.iter()).for_each(|link| link.ipoib.borrow_mut().shutdown());
        // IPoIB's step closes its connections and leaves its groups, which needs the layer below.
        task.yield_now().await;
        for card in &self.cards {
            let management = &mut card.management.borrow_mut();
            card.managers.shutdown(task.now(), management);
            management.shutdown();
        }
        task.poll_again();
        let idle = task.wait(&self.shutdown.idle, || self.is_idle().then_some(()));
        // Past the deadline, resetting the cards ends whatever is left.
        let _ = task.by(deadline, idle).await;
        self.cards.iter().for_each(|card| card.verbs.shutdown());
    }

    async fn close_sockets(&self, task: Task<'m>) {
        let interfaces = || self.interfaces.iter();
        interfaces().for_each(|each| each.net.borrow_mut().close_all(task.now()));
        task.poll_again();
        let drained = task.wait(&self.shutdown.drained, || self.is_drained().then_some(()));
        // Past the deadline, what is left is reset and counted.
        let _ = task.timeout(DRAIN_TIME_MAX, drained).await;
        for interface in interfaces() {
            let ipoib = &mut interface.active().ipoib.borrow_mut();
            interface.net.borrow_mut().shutdown(task.now(), ipoib);
        }
    }

    fn all_undelivered_bytes(&self) -> u64 {
        let interfaces = self.interfaces.iter();
        (interfaces.map(|each| each.net.borrow().undelivered_bytes())).sum()
    }

    fn is_idle(&self) -> bool {
        self.cards.iter().all(|card| card.is_idle())
            && self.links.iter().all(|link| link.ipoib.borrow().is_idle())
    }

    fn is_drained(&self) -> bool {
        self.interfaces.iter().all(|each| {
            each.net.borrow().is_drained() && !each.active().ipoib.borrow().holds_frames()
        })
    }

    /// Once the layers have been stepped or flushed.
    #[inline]
    pub(super) fn wake_shutdown(&self) {
        let Waiters { drained, idle } = &self.shutdown;
        if !drained.is_empty() && self.is_drained() {
            drained.wake_all();
        }
        if !idle.is_empty() && self.is_idle() {
            idle.wake_all();
        }
    }
}
