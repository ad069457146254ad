//! A connection's queues, for an application that posts and polls by itself.

use heapless::vec::VecView;
use ironband_hca::BufferQueue;
use ironband_hca::verbs::{Completion, PostError, Send};

use super::Error;
use super::queues::Queues;
use super::waiters::Side;

/// Direct use of a connection's queues: batches, inline data, selective signalling, and many
/// requests in flight. From [`super::Connection::work_queue`].
///
/// Only the `wait_` methods wait. A completion stays until it is polled, even if the connection's
/// awaited calls are used in between. Those wait for earlier signalled requests, and fail with
/// [`Error::Full`] before they post if the pool of unread completions has no room.
///
/// ```
/// use ironband_kernel::{Connection, Error, Operation, Payload, SendFlags, SendRequest, heapless};
///
/// /// Three messages with one doorbell, and one completion for them all.
/// async fn send_batch(connection: &mut Connection<'_>) -> Result<(), Error> {
///     let queue = connection.work_queue().await?;
///     let mut requests = [1, 2, 3].map(|id| SendRequest {
///         id,
///         operation: Operation::Send,
///         payload: Payload::Inline(b"hello"),
///         flags: if id == 3 { SendFlags::SIGNAL } else { SendFlags::NONE },
///     });
///     queue.post_sends(&mut requests)?;
///     let mut completions = heapless::Vec::<_, 4>::new();
///     queue.wait_sends(&mut completions).await?;
///     assert_eq!(completions[0].id, 3);
///     Ok(())
/// }
/// # use ironband_kernel::{Node, Options};
/// # async fn call(node: Node<'_>) -> Result<(), Error> {
/// #     node.ready().await?;
/// #     let client = node.client()?;
/// #     let mut connection = client.connection(&Options::DEFAULT)?;
/// #     connection.connect(([192, 0, 2, 1], 7000).into(), &[]).await?;
/// #     send_batch(&mut connection).await
/// # }
/// # async fn take_three(node: Node<'_>) -> Result<(), Error> {
/// #     node.ready().await?;
/// #     let client = node.client()?;
/// #     let (listener, connection) = (client.listen(7000)?, client.connection(&Options::DEFAULT)?);
/// #     for _ in 0..3 { connection.post_receive(client.buffer(8)?)?; }
/// #     connection.accept(listener.next().await?, &[]).await?;
/// #     for _ in 0..3 { assert_eq!(*connection.receive().await?.buffer, *b"hello"); }
/// #     node.task().sleep(ironband_kernel::Duration::from_secs(1)).await;
/// #     Ok(())
/// # }
/// # use ironband_kit::{Setup, Testbed};
/// # let mut bed = Testbed::new(1);
/// # let server = bed.boot(Setup::new().app(take_three));
/// # bed.wait_up(server);
/// # let caller = bed.boot(Setup::new().app(call));
/// # bed.finish(caller).unwrap();
/// # bed.finish(server).unwrap();
/// ```
pub struct WorkQueue<'a, 'm>(pub(super) &'a Queues<'m>);

impl<'m> WorkQueue<'_, 'm> {
    /// Posts `requests` in order, with one doorbell.
    ///
    /// # Errors
    /// The requests from [`PostError::posted`] on were not posted, and keep their buffers.
    #[inline]
    pub fn post_sends(&self, requests: &mut [Send<'_, 'm>]) -> Result<(), PostError> {
        self.0.post_sends(requests)
    }

    /// Posts all of `buffers`.
    ///
    /// # Errors
    /// Those that did not fit stay in `buffers`.
    #[inline]
    pub fn post_receives(&self, buffers: &mut BufferQueue<'m>) -> Result<(), Error> {
        self.0.post_receives(buffers)
    }

    /// Appends the sends that have completed, as far as `into` has room.
    #[inline]
    pub fn poll_sends(&self, into: &mut VecView<Completion<'m>>) -> Result<(), Error> {
        self.0.take_unread(into);
        self.0.poll(Side::Send, into)
    }

    /// Appends the receives that have completed, as far as `into` has room.
    #[inline]
    pub fn poll_receives(&self, into: &mut VecView<Completion<'m>>) -> Result<(), Error> {
        self.0.poll(Side::Receive, into)
    }

    /// Like [`Self::poll_sends`], and waits while `into` is empty.
    pub async fn wait_sends(&self, into: &mut VecView<Completion<'m>>) -> Result<(), Error> {
        self.wait(Side::Send, into).await
    }

    /// Like [`Self::poll_receives`], and waits while `into` is empty.
    ///
    /// # Errors
    /// Why the connection ended, once every posted buffer has come back.
    pub async fn wait_receives(&self, into: &mut VecView<Completion<'m>>) -> Result<(), Error> {
        self.wait(Side::Receive, into).await
    }

    async fn wait(&self, side: Side, into: &mut VecView<Completion<'m>>) -> Result<(), Error> {
        let attempt = || {
            if let Side::Send = side {
                self.0.take_unread(into);
            }
            self.0.poll_or_arm(side, into)?;
            if into.is_empty() {
                // On a shared CQ, the failure may be in the other side's completions.
                self.0.endpoint.notice_failure();
                if let Side::Receive = side {
                    self.0.expect_a_receive()?;
                }
            }
            Ok((!into.is_empty()).then_some(()))
        };
        self.0.next(side, attempt).await
    }
}
