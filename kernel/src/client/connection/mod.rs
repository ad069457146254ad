//! Reliable connections: messages, RDMA and atomics.

mod by_hand;

use core::cell::OnceCell;
use core::net::SocketAddr;

use ironband_cm::{ConnectionStatus, End, LocalQp, Management, Path, ServiceId};
use ironband_hca::verbs::{Done, Operation, QpKind, Remote};
use ironband_hca::{Buffer, Id};

use by_hand::ByHand;
pub use by_hand::QpAddress;

use super::listener::{PrivateData, private_data};
use super::queues::Queues;
use super::turns::Turns;
use super::{Client, CompletionQueue, Error, Failed, Options, Owned, Request, WorkQueue};

const ATOMIC_LEN: usize = size_of::<u64>();

/// One end of a reliable connection. From [`Client::connection`].
///
/// Post receives, then [`connect`](Self::connect), [`accept`](Self::accept) or
/// [`connect_qp`](Self::connect_qp), once. Dropping it disconnects. Sends, reads, writes and atomics
/// from several futures take turns; for many in flight use [`work_queue`](Self::work_queue). If such a
/// future is dropped, its request is either never posted or runs to its end, and the buffer goes to
/// its pool.
///
/// ```
/// use ironband_kernel::{Error, Node, Options};
///
/// async fn ask(node: Node<'_>) -> Result<(), Error> {
///     node.ready().await?;
///     let client = node.client()?;
///     let connection = client.connection(&Options::DEFAULT)?;
///     connection.post_receive(client.buffer(64)?)?;
///     connection.connect(([192, 0, 2, 1], 7000).into(), &[]).await?;
///
///     let mut question = client.buffer(4)?;
///     question.copy_from_slice(b"ping");
///     connection.send(question).await?;
///     assert_eq!(*connection.receive().await?.buffer, *b"ping");
///     Ok(())
/// }
/// # async fn echo(node: Node<'_>) -> Result<(), Error> {
/// #     node.ready().await?;
/// #     let client = node.client()?;
/// #     let connection = client.connection(&Options::DEFAULT)?;
/// #     connection.post_receive(client.buffer(64)?)?;
/// #     let listener = client.listen(7000)?;
/// #     connection.accept(listener.next().await?, &[]).await?;
/// #     let _ = connection.send(connection.receive().await?.buffer).await;
/// #     Ok(())
/// # }
/// # use ironband_kit::{Setup, Testbed};
/// # let mut bed = Testbed::new(1);
/// # let server = bed.boot(Setup::new().app(echo));
/// # bed.wait_up(server);
/// # let caller = bed.boot(Setup::new().app(ask));
/// # bed.finish(caller).unwrap();
/// # bed.finish(server).unwrap();
/// ```
pub struct Connection<'m> {
    // Dropped in this order: the peer is told, then the queues close.
    cep: OnceCell<Owned<'m, ironband_cm::Connection>>,
    queues: Queues<'m>,
    turns: Turns,
    by_hand: ByHand,
    owner: Id<ironband_cm::Client>,
    options: Options,
}

/// What a receive brought.
#[derive(Debug)]
#[non_exhaustive]
pub struct Message<'m> {
    /// The buffer that was posted, holding the message.
    pub buffer: Buffer<'m>,
    pub immediate: Option<u32>,
    /// For an RDMA write with immediate data: how many bytes it wrote. The buffer is empty.
    pub written: Option<u32>,
}

impl<'m> Client<'m> {
    /// An end that is not connected yet, on the interface's port. The card creates its queues in the
    /// background; if it refuses, `connect` or `accept` fails with [`Error::Verbs`].
    ///
    /// # Errors
    /// [`Error::NotReady`], a full pool, or options beyond the card's limits.
    pub fn connection(&self, options: &Options) -> Result<Connection<'m>, Error> {
        self.open_connection(None, options)
    }

    /// Like [`Self::connection`], with `cq` in place of two completion queues of its own. It is
    /// used in the same way.
    ///
    /// # Errors
    /// Also [`Error::Full`] if `cq` has too few entries left, [`Error::CardLost`] if it went with
    /// the card, or a `cq` of another client.
    pub fn connection_on(
        &self,
        cq: &CompletionQueue<'m>,
        options: &Options,
    ) -> Result<Connection<'m>, Error> {
        self.open_connection(Some(cq), options)
    }

    fn open_connection(
        &self,
        cq: Option<&CompletionQueue<'m>>,
        options: &Options,
    ) -> Result<Connection<'m>, Error> {
        let shared = cq.map(|cq| self.find_queue(cq)).transpose()?;
        let queues = Queues::open(self, QpKind::Reliable, options, shared)?;
        Ok(Connection {
            cep: OnceCell::new(),
            queues,
            turns: Turns::default(),
            by_hand: ByHand::default(),
            owner: self.on_card().1.owner,
            options: *options,
        })
    }
}

impl<'m> Connection<'m> {
    /// Connects to an RDMA-CM listener, with up to 56 bytes of private data.
    ///
    /// # Errors
    /// [`Error::Unreachable`], [`Error::SubnetAdministrator`], [`Error::Rejected`] or
    /// [`Error::TimedOut`], among others. A connection that has sent its request cannot be used for
    /// another attempt.
    pub async fn connect(&self, peer: SocketAddr, private_data: &[u8]) -> Result<(), Error> {
        let scope = self.queues.endpoint.scope;
        self.queues.endpoint.check_open()?;
        let data = scope
            .ip_header(peer.ip(), self.queues.endpoint.id.index())?
            .emit(private_data)?;
        let service = ServiceId::tcp(peer.port());
        let path = scope.route(self.owner, peer.ip(), service).await;
        // A failover meanwhile is the cause of whatever the lookup says.
        self.queues.endpoint.check_open()?;
        self.connect_service(&path?, service, &data).await
    }

    /// Connects to a plain InfiniBand service, with up to 92 bytes of private data. `path` must
    /// start at this end's own port, so ask for it again after a failover.
    pub async fn connect_service(
        &self,
        path: &Path,
        service: ServiceId,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let (scope, local, rules) = (
            self.queues.endpoint.scope,
            self.unused_qp(path).await?,
            &self.options.parameters,
        );
        let cep = scope
            .manage(|m| m.connect(self.owner, path, service, &local, rules, private_data, 0))?;
        self.establish(scope.own(cep, Management::close_connection))
            .await
    }

    /// Accepts `request`, with up to 196 bytes of private data. It may succeed on a connection that
    /// the peer has already used and left: its messages are then waiting to be received.
    ///
    /// # Errors
    /// The peer gave up or never confirmed. An error of our own rejects the request.
    pub async fn accept(&self, request: Request<'m>, private_data: &[u8]) -> Result<(), Error> {
        let scope = self.queues.endpoint.scope;
        if !scope.is_on_card_of(request.cep.scope) {
            return Err(Error::CardLost);
        }
        let (local, rules) = (
            self.unused_qp(&request.path()).await?,
            &self.options.parameters,
        );
        scope.manage(|m| m.accept(request.cep.id, &local, rules, private_data))?;
        self.establish(request.cep).await
    }

    /// The checks follow the wait, during which another future may have used the connection.
    async fn unused_qp(&self, path: &Path) -> Result<LocalQp, Error> {
        let local = self.queues.endpoint.local_qp(self.options.access).await?;
        if self.cep.get().is_some() || self.by_hand.is_connected() {
            return Err(ironband_cm::Error::InUse.into());
        }
        let (endpoint, guid) = (&self.queues.endpoint, Some(path.sgid.guid()));
        if path.port != endpoint.port || endpoint.scope.is_another_port(path.port, guid) {
            return Err(ironband_cm::Error::Invalid("path: it starts at another port").into());
        }
        Ok(local)
    }

    async fn establish(&self, cep: Owned<'m, ironband_cm::Connection>) -> Result<(), Error> {
        let id = self.cep.get_or_init(|| cep).id;
        self.queues.endpoint.bind(id, self.options.peer_timeout)?;
        let status = |management: &mut Management| {
            self.queues.endpoint.check_open()?;
            let status = management.connection_status(id)?;
            match status.end() {
                None => Ok((status == ConnectionStatus::Established).then_some(())),
                Some(End::PeerDisconnected) => Ok(Some(())),
                Some(end) => Err(end.into()),
            }
        };
        self.queues.endpoint.until(status).await
    }

    /// Its id in the connection manager, once it has one.
    #[cfg(feature = "testing")]
    pub fn id(&self) -> Option<ironband_hca::Id<ironband_cm::Connection>> {
        self.cep.get().map(|cep| cep.id)
    }

    /// The private data of the peer's last request, reply or rejection, padded with zeros.
    pub fn peer_data(&self) -> Result<impl AsRef<[u8]> + use<>, Error> {
        let id = self.cep.get().ok_or(Error::Disconnected)?.id;
        Ok::<PrivateData, _>(private_data(
            self.queues
                .endpoint
                .scope
                .management()
                .peer(id)?
                .private_data,
        ))
    }

    /// Why no more messages will pass, once that is so.
    pub fn ended(&self) -> Option<Error> {
        self.queues.endpoint.ended()
    }

    /// Gives the card a buffer for one message, with all its room.
    pub fn post_receive(&self, buffer: Buffer<'m>) -> Result<(), Failed<'m>> {
        self.queues.post_receive(buffer)
    }

    /// The next message, in the order of the posts. Dropping the future loses none.
    ///
    /// # Errors
    /// Once the connection has ended and its messages have been received, each call returns one
    /// posted buffer with the error, and then the error alone.
    pub fn receive(&self) -> impl Future<Output = Result<Message<'m>, Failed<'m>>> {
        self.queues.receive(|done, buffer| {
            let (immediate, written) = match done {
                Done::Written { immediate, len } => (Some(immediate), Some(len)),
                Done::Received { immediate } => (immediate, None),
                _ => (None, None),
            };
            Ok(Message {
                buffer,
                immediate,
                written,
            })
        })
    }

    /// Sends one message, and gives the buffer back once the peer's card has it.
    pub fn send(&self, buffer: Buffer<'m>) -> impl Future<Output = Result<Buffer<'m>, Failed<'m>>> {
        self.turns.next(&self.queues).run(Operation::Send, buffer)
    }

    /// Like [`Self::send`], with four bytes that arrive beside the message.
    pub fn send_immediate(
        &self,
        buffer: Buffer<'m>,
        immediate: u32,
    ) -> impl Future<Output = Result<Buffer<'m>, Failed<'m>>> {
        self.turns
            .next(&self.queues)
            .run(Operation::SendImmediate(immediate), buffer)
    }

    /// Writes the buffer to the peer's memory.
    pub fn write(
        &self,
        buffer: Buffer<'m>,
        to: Remote,
    ) -> impl Future<Output = Result<Buffer<'m>, Failed<'m>>> {
        self.turns
            .next(&self.queues)
            .run(Operation::Write(to), buffer)
    }

    /// Like [`Self::write`], and then uses one of the peer's receives to tell it.
    pub fn write_immediate(
        &self,
        buffer: Buffer<'m>,
        to: Remote,
        immediate: u32,
    ) -> impl Future<Output = Result<Buffer<'m>, Failed<'m>>> {
        self.turns
            .next(&self.queues)
            .run(Operation::WriteImmediate(to, immediate), buffer)
    }

    /// Fills the buffer, at its present length, from the peer's memory.
    pub fn read(
        &self,
        buffer: Buffer<'m>,
        from: Remote,
    ) -> impl Future<Output = Result<Buffer<'m>, Failed<'m>>> {
        self.turns
            .next(&self.queues)
            .run(Operation::Read(from), buffer)
    }

    /// Adds to an aligned 64-bit word of the peer's, and returns its old value.
    pub async fn fetch_add(&self, word: Remote, addend: u64) -> Result<u64, Error> {
        self.atomic(Operation::FetchAdd(word, addend)).await
    }

    /// Sets an aligned 64-bit word of the peer's to `swap` if it equals `compare`, and returns its
    /// old value.
    pub async fn compare_swap(&self, word: Remote, compare: u64, swap: u64) -> Result<u64, Error> {
        self.atomic(Operation::CompareSwap {
            remote: word,
            compare,
            swap,
        })
        .await
    }

    async fn atomic(&self, operation: Operation) -> Result<u64, Error> {
        let buffer = self.queues.endpoint.scope.buffer(ATOMIC_LEN)?;
        let old = self.turns.next(&self.queues).run(operation, buffer).await?;
        Ok(u64::from_le_bytes(*old.first_chunk().ok_or(Error::Broken)?))
    }

    /// The queues themselves, once any request of a dropped future is over.
    pub async fn work_queue(&mut self) -> Result<WorkQueue<'_, 'm>, Error> {
        self.turns.next(&self.queues).take().await?;
        self.queues.endpoint.check_open()?;
        Ok(WorkQueue(&self.queues))
    }

    /// Tells the peer, and waits until it has answered or the retries are used up. Every posted
    /// buffer then comes back from [`Self::receive`]. After [`Self::connect_qp`] it only stops this
    /// end.
    pub async fn disconnect(&self) -> Result<(), Error> {
        if self.by_hand.is_connected() {
            return self.queues.endpoint.stop().await;
        }
        let id = self.cep.get().ok_or(Error::Disconnected)?.id;
        self.queues
            .endpoint
            .scope
            .manage(|management| management.disconnect(id));
        let over = |management: &mut Management| {
            let has_ended = matches!(
                management.connection_status(id)?,
                ConnectionStatus::Ended(_)
            );
            Ok((has_ended || self.queues.endpoint.check_open().is_err()).then_some(()))
        };
        self.queues.endpoint.until(over).await
    }

    /// Disconnects, and waits until the card holds nothing of this end. It waits for no peer.
    pub async fn close(self) {
        drop(self.cep);
        self.queues.endpoint.close().await;
    }
}
