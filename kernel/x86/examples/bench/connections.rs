//! Making and closing many connections, against the clock.

use core::cell::Cell;
use core::net::SocketAddr;

use ironband_x86::join::join_array;
use ironband_x86::{Client, Connection, Error, Options};

use crate::{CONNECTIONS_MAX, SERVICE_PORT, message, outlast_timewait};

/// How many connections are being made or closed at a time.
const AT_ONCE: usize = 32;
/// As cmtime's.
pub const OPTIONS: Options = Options::DEFAULT.with_depths(1, 1);

type Slot = Cell<Option<Connection<'static>>>;

/// They would crowd the stack.
fn slots(count: usize) -> &'static [Slot] {
    struct Slots([Slot; CONNECTIONS_MAX]);
    // SAFETY: the firmware has one thread, and no interrupt handler uses this.
    unsafe impl Sync for Slots {}
    static SLOTS: Slots = Slots([const { Cell::new(None) }; CONNECTIONS_MAX]);
    &SLOTS.0[..count]
}

/// Runs `job` for each number below `count`, [`AT_ONCE`] at a time.
async fn each(count: usize, job: impl AsyncFn(usize) -> Result<(), Error>) -> Result<(), Error> {
    let next = Cell::new(0);
    let worker = async || {
        while next.get() < count {
            job(next.replace(next.get() + 1)).await?;
        }
        Ok(())
    };
    join_array::<_, AT_ONCE>(core::array::from_fn(|_| worker()))
        .await
        .into_iter()
        .collect()
}

async fn connect_all(
    client: &Client<'static>,
    server: SocketAddr,
    slots: &[Slot],
) -> Result<(), Error> {
    each(slots.len(), async |index| {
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

async fn close_all(slots: &[Slot]) -> Result<(), Error> {
    each(slots.len(), async |index| {
        let connection = slots[index].take().ok_or(Error::Closed)?;
        connection.disconnect().await?;
        connection.close().await;
        Ok(())
    })
    .await
}

pub async fn time(client: &Client<'static>, server: SocketAddr, count: usize) -> Result<(), Error> {
    let (node, slots) = (client.node(), slots(count));
    let started = node.now();
    connect_all(client, server, slots).await?;
    close_all(slots).await?;
    writeln!(
        node,
        "bench: connected time_us={}",
        (node.now() - started).as_micros()
    );
    outlast_timewait(client).await;
    Ok(())
}

/// The other end of each run.
pub async fn serve(client: &Client<'static>, count: usize) -> Result<(), Error> {
    let (slots, listener) = (slots(count), client.listen(SERVICE_PORT)?);
    writeln!(client.node(), "bench: ready");
    loop {
        let accept = async |_| {
            let request = listener.next().await?;
            let index =
                usize::from_le_bytes(*request.private_data().first_chunk().ok_or(Error::Broken)?);
            let connection = client.connection(&OPTIONS)?;
            connection.accept(request, &message(index)).await?;
            slots[index].set(Some(connection));
            Ok(())
        };
        each(count, accept).await?;
        let close = async |index: usize| {
            let connection = slots[index].take().ok_or(Error::Closed)?;
            let end = connection.receive().await.err().map(Error::from);
            assert_eq!(end, Some(Error::Disconnected));
            connection.close().await;
            Ok(())
        };
        each(count, close).await?;
        outlast_timewait(client).await;
        writeln!(client.node(), "bench: done");
    }
}
