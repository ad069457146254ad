//! Many connections at once: making them, using them and closing them.

use core::cell::Cell;
use core::net::{Ipv4Addr, SocketAddr};

use ironband_x86::join::join_array;
use ironband_x86::{Client, Connection, Duration, Error, Options};

use crate::verbs::filled;
use crate::{MESSAGE_BYTES, SERVICE_PORT, mark, message};

/// Round trips over all connections together.
pub const MESSAGES: usize = 2000;
/// Round trips over all neighbours together. ARP confirms each neighbour every ten seconds, so a
/// much shorter run would charge a whole period's requests to its few datagrams.
const DATAGRAMS: usize = 10_000;
const CONNECTIONS_MAX: usize = 1000;
/// How many connections are being made or closed at a time, in a timed run.
pub const AT_ONCE: usize = 32;
/// The same in a counted run. With more, the count depends on how many of them share a round, which
/// the host's timing decides, and a cost of the round that grows with the pools is divided among them.
pub const IN_TURN: usize = 1;
/// As cmtime's.
const OPTIONS: Options = Options::DEFAULT.with_depths(1, 1);
/// One Linux host answers for the addresses from here on, and echoes.
const FIRST_NEIGHBOUR: Ipv4Addr = Ipv4Addr::new(198, 18, 4, 1);
const ECHO_PORT: u16 = 7;
const ECHO_TIMEOUT: Duration = Duration::from_secs(30);
const TIMEWAIT_POLL: Duration = Duration::from_millis(100);

type Slot = Cell<Option<Connection<'static>>>;

/// They would crowd the stack.
fn slots(count: usize) -> &'static [Slot] {
    struct Slots([Slot; CONNECTIONS_MAX]);
    // SAFETY: the firmware has one thread, and no interrupt handler uses this.
    unsafe impl Sync for Slots {}
    static SLOTS: Slots = Slots([const { Cell::new(None) }; CONNECTIONS_MAX]);
    &SLOTS.0[..count]
}

/// Runs `job` for each number below `count`, `N` at a time.
async fn each<const N: usize>(
    count: usize,
    job: impl AsyncFn(usize) -> Result<(), Error>,
) -> Result<(), Error> {
    let next = Cell::new(0);
    let worker = async || {
        while next.get() < count {
            job(next.replace(next.get() + 1)).await?;
        }
        Ok(())
    };
    join_array::<_, N>(core::array::from_fn(|_| worker()))
        .await
        .into_iter()
        .collect()
}

async fn connect_all<const N: usize>(
    client: &Client<'static>,
    server: SocketAddr,
    slots: &[Slot],
) -> Result<(), Error> {
    each::<N>(slots.len(), async |index| {
        let connection = client.connection(&OPTIONS)?;
        connection.connect(server, &message(index)).await?;
        assert!(
            connection
                .peer_data()?
                .as_ref()
                .starts_with(&message(index)),
            "a reply is wrong"
        );
        slots[index].set(Some(connection));
        Ok(())
    })
    .await
}

async fn close_all<const N: usize>(slots: &[Slot]) -> Result<(), Error> {
    each::<N>(slots.len(), async |index| {
        let connection = slots[index].take().ok_or(Error::Closed)?;
        connection.disconnect().await?;
        connection.close().await;
        Ok(())
    })
    .await
}

/// So that the next run starts as this one did.
async fn outlast_timewait(client: &Client<'_>) {
    let mut left = 1;
    while left != 0 {
        client.node().task().sleep(TIMEWAIT_POLL).await;
        left = 0;
        client.node().census(|pool| {
            left += if pool.name == "connections" {
                pool.used
            } else {
                0
            }
        });
    }
}

pub async fn time(client: &Client<'static>, server: SocketAddr, count: usize) -> Result<(), Error> {
    let (node, slots) = (client.node(), slots(count));
    let started = node.now();
    connect_all::<AT_ONCE>(client, server, slots).await?;
    close_all::<AT_ONCE>(slots).await?;
    writeln!(
        node,
        "bench: connected time_us={}",
        (node.now() - started).as_micros()
    );
    outlast_timewait(client).await;
    Ok(())
}

/// Marks the start, and the end of connecting, of the datagrams, of the messages and of closing.
pub async fn count(
    client: &Client<'static>,
    server: SocketAddr,
    count: usize,
) -> Result<(), Error> {
    let (task, slots, socket) = (client.node().task(), slots(count), client.udp_bind(0)?);
    let neighbour = |index: usize| Ipv4Addr::from_bits(FIRST_NEIGHBOUR.to_bits() + index as u32);
    for address in (0..count)
        .map(|index| neighbour(index).into())
        .chain([server.ip()])
    {
        client.path_to(address).await?;
    }
    mark::put::<{ mark::PHASE }>();
    connect_all::<IN_TURN>(client, server, slots).await?;
    mark::put::<{ mark::PHASE }>();
    for number in 0..DATAGRAMS {
        let mut echo = [0; MESSAGE_BYTES];
        socket
            .send_to(
                &message(number),
                (neighbour(number % count), ECHO_PORT).into(),
            )
            .await?;
        task.timeout(ECHO_TIMEOUT, socket.receive_from(&mut echo))
            .await??;
        assert!(echo == message(number), "an echo is wrong");
    }
    mark::put::<{ mark::PHASE }>();
    for (number, slot) in slots.iter().cycle().take(MESSAGES).enumerate() {
        let connection = slot.take().ok_or(Error::Closed)?;
        connection.post_receive(client.buffer(MESSAGE_BYTES)?)?;
        connection.send(filled(client, &message(number))?).await?;
        assert!(
            *connection.receive().await?.buffer == message(number),
            "an echo is wrong"
        );
        slot.set(Some(connection));
    }
    mark::put::<{ mark::PHASE }>();
    close_all::<IN_TURN>(slots).await?;
    mark::put::<{ mark::PHASE }>();
    outlast_timewait(client).await;
    Ok(())
}

/// The other end of each run, with the same marks.
pub async fn serve<const N: usize>(
    client: &Client<'static>,
    count: usize,
    messages: usize,
) -> Result<(), Error> {
    let (slots, listener) = (slots(count), client.listen(SERVICE_PORT)?);
    writeln!(client.node(), "bench: ready");
    loop {
        let first = Cell::new(Some(listener.next().await?));
        mark::put::<{ mark::PHASE }>();
        let accept = async |_| {
            let request = match first.take() {
                Some(request) => request,
                None => listener.next().await?,
            };
            let index =
                usize::from_le_bytes(*request.private_data().first_chunk().ok_or(Error::Broken)?);
            let connection = client.connection(&OPTIONS)?;
            if messages != 0 {
                connection.post_receive(client.buffer(MESSAGE_BYTES)?)?;
            }
            connection.accept(request, &message(index)).await?;
            slots[index].set(Some(connection));
            Ok(())
        };
        each::<N>(count, accept).await?;
        mark::put::<{ mark::PHASE }>();
        // The datagrams go to another host.
        mark::put::<{ mark::PHASE }>();
        for slot in slots.iter().cycle().take(messages) {
            let connection = slot.take().ok_or(Error::Closed)?;
            let buffer = connection.receive().await?.buffer;
            // The next message on this connection may come before the echo has completed.
            connection.post_receive(client.buffer(MESSAGE_BYTES)?)?;
            connection.send(buffer).await?;
            slot.set(Some(connection));
        }
        mark::put::<{ mark::PHASE }>();
        let close = async |index: usize| {
            let connection = slots[index].take().ok_or(Error::Closed)?;
            let end = connection.receive().await.err().map(Error::from);
            assert_eq!(end, Some(Error::Disconnected));
            connection.close().await;
            Ok(())
        };
        each::<N>(count, close).await?;
        mark::put::<{ mark::PHASE }>();
        outlast_timewait(client).await;
        writeln!(client.node(), "bench: done");
    }
}
