//! Sends TCP streams on request, and checks those that arrive. bench-tcp.c does the same for Linux.

use core::net::{Ipv4Addr, SocketAddr};

use ironband_x86::net::{TcpListener, UdpSocket};
use ironband_x86::select::{Either, select};
use ironband_x86::{Client, Error};

use crate::{SERVICE_PORT, START_PORT};

const CHUNK_BYTES: usize = 128 << 10;
/// A prime, so that bytes from another lap of any buffer are wrong.
const PERIOD: usize = 65_521;

static PATTERN: [u8; PERIOD + CHUNK_BYTES] = {
    let (mut bytes, mut at) = ([0; _], 0);
    while at < bytes.len() {
        bytes[at] = (((at % PERIOD) as u32).wrapping_mul(0x9e37_79b1) >> 24) as u8;
        at += 1;
    }
    bytes
};

/// The bytes of every stream from `offset` on.
fn pattern(offset: u64, len: usize) -> &'static [u8] {
    &PATTERN[offset as usize % PERIOD..][..len]
}

pub async fn serve(client: &Client<'_>) -> Result<(), Error> {
    let (requests, listener) = (
        client.udp_bind(START_PORT)?,
        client.tcp_listen(SERVICE_PORT)?,
    );
    writeln!(client.node(), "bench: ready");
    let (Either::First(ended) | Either::Second(ended)) =
        select(send(client, &requests), check(&listener)).await;
    ended
}

/// A request is an address and a number of bytes. Its answer is the time in microseconds.
async fn send(client: &Client<'_>, requests: &UdpSocket<'_>) -> Result<(), Error> {
    loop {
        let mut request = [0; 8];
        let (_, asker) = requests.receive_from(&mut request).await?;
        let request = u64::from_be_bytes(request);
        let (address, total) = (Ipv4Addr::from_bits((request >> 32) as u32), request as u32);
        let micros = time(client, (address, SERVICE_PORT).into(), total.into()).await?;
        requests.send_to(&micros.to_le_bytes(), asker).await?;
    }
}

/// From the first byte until the peer says how many it has checked.
async fn time(client: &Client<'_>, peer: SocketAddr, total: u64) -> Result<u64, Error> {
    let stream = client.tcp_connect(peer).await?;
    let started = client.node().now();
    for sent in (0..total).step_by(CHUNK_BYTES) {
        let len = CHUNK_BYTES.min((total - sent) as usize);
        stream.write_all(pattern(sent, len)).await?;
    }
    stream.finish().await?;
    let mut checked = [0; 8];
    stream.read(&mut checked).await?;
    assert_eq!(u64::from_le_bytes(checked), total, "bytes that arrived");
    Ok((client.node().now() - started).as_micros())
}

async fn check(listener: &TcpListener<'_>) -> Result<(), Error> {
    // It would crowd the stack.
    static mut CHUNK: [u8; CHUNK_BYTES] = [0; _];
    // SAFETY: a node has one job, which calls this once.
    let chunk = unsafe { (&raw mut CHUNK).as_mut_unchecked() };
    loop {
        let (stream, mut total) = (listener.accept().await?, 0);
        while let len @ 1.. = stream.read(chunk).await? {
            assert!(chunk[..len] == *pattern(total, len), "wrong after {total}");
            total += len as u64;
        }
        stream.write_all(&total.to_le_bytes()).await?;
    }
}
