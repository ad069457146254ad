//! Futures that run side by side inside one task.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

type Member<'m> = Pin<Box<dyn Future<Output = ()> + 'm>>;

/// Dropping it drops its members, wherever they are waiting.
#[derive(Default)]
pub(super) struct Group<'m> {
    waiting: RefCell<Vec<Member<'m>>>,
    members: Cell<usize>,
}

impl<'m> Group<'m> {
    pub fn spawn(&self, member: impl Future<Output = ()> + 'm) {
        self.members.set(self.members.get() + 1);
        self.waiting.borrow_mut().push(Box::pin(member));
    }

    /// Runs `main` beside the members until it ends.
    pub async fn during<T>(&self, main: impl Future<Output = T>) -> T {
        let mut main = pin!(main);
        poll_fn(|context| {
            let outcome = main.as_mut().poll(context);
            self.poll_members(context);
            outcome
        })
        .await
    }

    /// Runs the members until none is left.
    pub async fn finish(&self) {
        poll_fn(|context| {
            self.poll_members(context);
            if self.members.get() == 0 {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
    }

    /// Polls each member once, those that are spawned meanwhile included.
    fn poll_members(&self, context: &mut Context<'_>) {
        let mut polled = Vec::new();
        while let mut batch = self.waiting.take()
            && !batch.is_empty()
        {
            batch.retain_mut(|member| member.as_mut().poll(context).is_pending());
            polled.append(&mut batch);
        }
        self.members.set(polled.len());
        self.waiting.replace(polled);
    }
}
