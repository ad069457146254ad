//! The data path, call by call. `bench-verbs.c` does the same through libibverbs.

use core::hint::black_box;
use core::net::SocketAddr;

use ironband_x86::heapless::Vec;
use ironband_x86::{
    Buffer, BufferQueue, Client, Completion, Done, Duration, Error, Operation, Options, Payload,
    SendFlags, SendRequest, WorkQueue,
};

use crate::{MESSAGE_BYTES, SERVICE_PORT, mark, message};

const BATCH: usize = 16;
const DEPTH: u32 = 32;
const WINDOWS: usize = 9;
const ROUNDS_PER_WINDOW: usize = 8;
/// For the host to read the card's counts between two windows.
const PAUSE: Duration = Duration::from_millis(60);
/// How long the echoes get to come back: it doubles when they are late, and shrinks when not.
const PATIENCE_MIN_US: u64 = 2000;
const COMPLETION_TIMEOUT: Duration = Duration::from_secs(30);

/// Sends every message back, for one connection after another.
pub async fn echo(client: &Client<'_>) -> Result<(), Error> {
    let listener = client.listen(SERVICE_PORT)?;
    writeln!(client.node(), "bench: ready");
    loop {
        let request = listener.next().await?;
        let connection = client.connection(&Options::DEFAULT.with_depths(DEPTH, DEPTH))?;
        for _ in 0..DEPTH {
            connection.post_receive(client.buffer(MESSAGE_BYTES)?)?;
        }
        connection.accept(request, &[]).await?;
        while let Ok(received) = connection.receive().await
            && let Ok(buffer) = connection.send(received.buffer).await
            && connection.post_receive(buffer).is_ok()
        {}
        connection.close().await;
    }
}

pub async fn measure(client: &Client<'_>, server: SocketAddr) -> Result<(), Error> {
    for inline in [false, true] {
        case::<1>(client, server, inline).await?;
        case::<BATCH>(client, server, inline).await?;
    }
    Ok(())
}

async fn case<const N: usize>(
    client: &Client<'_>,
    server: SocketAddr,
    inline: bool,
) -> Result<(), Error> {
    let (node, mut options) = (client.node(), Options::DEFAULT.with_depths(DEPTH, DEPTH));
    options.inline_len = if inline { MESSAGE_BYTES as u16 } else { 0 };
    let mut connection = client.connection(&options)?;
    connection.connect(server, &[]).await?;
    let queue = connection.work_queue().await?;
    let (mut sent, mut patience_us) = (0, PATIENCE_MIN_US);
    mark::put::<{ mark::PHASE }>();
    for window in 0..=WINDOWS {
        writeln!(node, "bench: window messages={sent}");
        node.task().sleep(PAUSE).await;
        let mut kept = 0;
        while window < WINDOWS && kept < ROUNDS_PER_WINDOW {
            let whole = round::<N>(
                client,
                &queue,
                inline,
                sent,
                Duration::from_micros(patience_us),
            )
            .await?;
            patience_us = if whole {
                PATIENCE_MIN_US.max(patience_us * 15 / 16)
            } else {
                patience_us * 2
            };
            kept += usize::from(whole);
            sent += N;
        }
    }
    connection.disconnect().await?;
    connection.close().await;
    Ok(())
}

/// Counts the instructions of `call`, which knows nothing of `argument` beforehand.
#[inline(never)]
fn counted<const PART: u32, A: ?Sized, T>(argument: &mut A, call: impl FnOnce(&mut A) -> T) -> T {
    let argument = black_box(argument);
    mark::put::<{ mark::START }>();
    let outcome = call(argument);
    mark::put::<PART>();
    outcome
}

/// Sends `N` messages and checks their echoes. True if one poll of each queue found them all.
async fn round<'m, const N: usize>(
    client: &Client<'m>,
    queue: &WorkQueue<'_, 'm>,
    inline: bool,
    first: usize,
    patience: Duration,
) -> Result<bool, Error> {
    let messages: [_; N] = core::array::from_fn(|index| message(first + index));
    let (mut buffers, mut requests) = (BufferQueue::new(), Vec::<_, N>::new());
    for bytes in &messages {
        buffers.push(client.buffer(MESSAGE_BYTES)?);
        let payload = if inline {
            Payload::Inline(bytes)
        } else {
            Payload::Buffer(filled(client, bytes)?)
        };
        requests.extend([SendRequest {
            id: 0,
            operation: Operation::Send,
            payload,
            flags: SendFlags::SIGNAL,
        }]);
    }
    counted::<{ mark::RECEIVE }, _, _>(&mut buffers, |buffers| queue.post_receives(buffers))?;
    counted::<{ mark::SEND }, _, _>(&mut requests[..], |requests| queue.post_sends(requests))?;
    let task = client.node().task();
    task.sleep(patience).await;

    let (mut sends, mut receives) = (
        Vec::<Completion<'m>, N>::new(),
        Vec::<Completion<'m>, N>::new(),
    );
    counted::<{ mark::SEND_COMPLETION }, _, _>(sends.as_mut_view(), |into| queue.poll_sends(into))?;
    counted::<{ mark::RECEIVE_COMPLETION }, _, _>(receives.as_mut_view(), |into| {
        queue.poll_receives(into)
    })?;
    let whole = sends.is_full() && receives.is_full();
    if whole {
        mark::put::<{ mark::KEEP }>();
    }
    let deadline = task.now() + COMPLETION_TIMEOUT;
    while !(sends.is_full() && receives.is_full()) {
        task.by(deadline, task.sleep(patience)).await?;
        queue.poll_sends(&mut sends)?;
        queue.poll_receives(&mut receives)?;
    }
    for ((send, receive), bytes) in sends.iter().zip(&receives).zip(&messages) {
        assert!(
            send.done == Done::Sent && receive.buffer.as_deref() == Some(bytes),
            "an echo is wrong"
        );
    }
    Ok(whole)
}

fn filled<'m>(client: &Client<'m>, bytes: &[u8]) -> Result<Buffer<'m>, Error> {
    let mut buffer = client.buffer(bytes.len())?;
    buffer.copy_from_slice(bytes);
    Ok(buffer)
}
