//! Requests and replies over many connections, each of which has a task at both ends. Both ends
//! mark the start of a run, and the end of connecting, of the requests and of closing.

use core::cell::Cell;
use core::net::SocketAddr;

use embassy_sync::{blocking_mutex::raw::NoopRawMutex, signal::Signal};
use ironband_x86::heapless::Vec;
use ironband_x86::{Buffer, Client, Connection, Duration, Error, Node, Options, Request};
use static_cell::StaticCell;

use crate::{CONNECTIONS_MAX, MESSAGE_BYTES, SERVICE_PORT, mark, message, outlast_timewait};

/// Over all connections together. `bench-rpc.c` has the same number.
const REQUESTS: usize = 4000;
/// Each connection's first keepalive follows it by 100 ms, and is part of its cost. Without this
/// wait, a short run would count few of them, and a long one nearly all.
const PROBE_TIME: Duration = Duration::from_millis(110);

enum Order {
    Ask(usize),
    Close,
}

/// Has one task after another do something, so that the server is idle before each request.
pub struct Callers {
    orders: [Signal<NoopRawMutex, Order>; CONNECTIONS_MAX],
    outcome: Signal<NoopRawMutex, Result<(), Error>>,
    random: Cell<u64>,
}

impl Callers {
    /// Once.
    pub fn new() -> &'static Self {
        static CALLERS: StaticCell<Callers> = StaticCell::new();
        CALLERS.init_with(|| Self {
            orders: [const { Signal::new() }; CONNECTIONS_MAX],
            outcome: Signal::new(),
            random: Cell::new(1),
        })
    }

    /// Knuth's linear congruential generator.
    fn below(&self, count: usize) -> usize {
        let next = |state: u64| {
            state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1)
        };
        self.random.update(next);
        (self.random.get() >> 32) as usize % count
    }

    async fn order(&self, index: usize, order: Order) -> Result<(), Error> {
        self.orders[index].signal(order);
        self.outcome.wait().await
    }

    pub async fn run(
        &'static self,
        client: &Client<'static>,
        server: SocketAddr,
        count: usize,
    ) -> Result<(), Error> {
        mark::put::<{ mark::PHASE }>();
        for index in 0..count {
            let connection = client.connection(&Options::DEFAULT)?;
            connection.post_receive(client.buffer(MESSAGE_BYTES)?)?;
            let request = client.buffer(MESSAGE_BYTES)?;
            client.node().spawn(async move {
                let outcome = self.call(index, connection, server, request).await;
                self.outcome.signal(outcome);
            })?;
            self.outcome.wait().await?;
        }
        client.node().task().sleep(PROBE_TIME).await;
        mark::put::<{ mark::PHASE }>();
        for number in 0..REQUESTS {
            self.order(self.below(count), Order::Ask(number)).await?;
        }
        mark::put::<{ mark::PHASE }>();
        let mut open: Vec<_, CONNECTIONS_MAX> = (0..count).collect();
        while !open.is_empty() {
            let index = open.swap_remove(self.below(open.len()));
            self.order(index, Order::Close).await?;
        }
        mark::put::<{ mark::PHASE }>();
        outlast_timewait(client).await;
        Ok(())
    }

    async fn call(
        &self,
        index: usize,
        connection: Connection<'static>,
        server: SocketAddr,
        mut request: Buffer<'static>,
    ) -> Result<(), Error> {
        connection.connect(server, &[]).await?;
        self.outcome.signal(Ok(()));
        while let Order::Ask(number) = self.orders[index].wait().await {
            request.copy_from_slice(&message(number));
            request = connection.send(request).await?;
            let reply = connection.receive().await?.buffer;
            assert!(*reply == *request, "a reply is wrong");
            connection.post_receive(reply)?;
            self.outcome.signal(Ok(()));
        }
        connection.disconnect().await?;
        connection.close().await;
        Ok(())
    }
}

/// How far the server is through a run.
#[derive(Default)]
struct Progress {
    requests: Cell<usize>,
    open: Cell<usize>,
    is_over: Signal<NoopRawMutex, ()>,
}

/// Sends each request back. The connections have one completion queue if `is_shared`.
pub async fn serve(client: &Client<'static>, count: usize, is_shared: bool) -> Result<(), Error> {
    static PROGRESS: StaticCell<Progress> = StaticCell::new();
    let (node, progress) = (client.node(), &*PROGRESS.init_with(Progress::default));
    let queue = is_shared.then(|| client.completion_queue(shared_entries(count)));
    let (queue, listener) = (queue.transpose()?, client.listen(SERVICE_PORT)?);
    writeln!(node, "bench: ready");
    loop {
        progress.requests.set(0);
        progress.open.set(count);
        for index in 0..count {
            let request = listener.next().await?;
            if index == 0 {
                mark::put::<{ mark::PHASE }>();
            }
            let connection = match &queue {
                Some(queue) => client.connection_on(queue, &Options::DEFAULT)?,
                None => client.connection(&Options::DEFAULT)?,
            };
            connection.post_receive(client.buffer(MESSAGE_BYTES)?)?;
            let spare = client.buffer(MESSAGE_BYTES)?;
            node.spawn(attend(node, connection, request, spare, progress))?;
        }
        progress.is_over.wait().await;
        mark::put::<{ mark::PHASE }>();
        outlast_timewait(client).await;
        writeln!(node, "bench: done");
    }
}

pub fn shared_entries(connections: usize) -> u32 {
    connections as u32 * (Options::DEFAULT.send_depth + Options::DEFAULT.receive_depth)
}

async fn attend(
    node: Node<'static>,
    connection: Connection<'static>,
    request: Request<'static>,
    spare: Buffer<'static>,
    progress: &Progress,
) {
    let Err(end) = answer(&connection, request, spare, progress).await;
    if end != Error::Disconnected {
        writeln!(node, "app: failed: {end}");
    }
    connection.close().await;
    progress.open.update(|open| open - 1);
    if progress.open.get() == 0 {
        progress.is_over.signal(());
    }
}

async fn answer(
    connection: &Connection<'static>,
    request: Request<'static>,
    mut spare: Buffer<'static>,
    progress: &Progress,
) -> Result<core::convert::Infallible, Error> {
    connection.accept(request, &[]).await?;
    loop {
        let request = connection.receive().await?.buffer;
        let number = progress.requests.replace(progress.requests.get() + 1);
        if number == 0 || number == REQUESTS - 1 {
            mark::put::<{ mark::PHASE }>();
        }
        // The next request may come before the reply has completed.
        connection.post_receive(spare)?;
        spare = connection.send(request).await?;
    }
}
