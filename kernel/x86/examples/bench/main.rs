//! The firmware's side of `./x.py bench`. The `name` setting picks its job, as `JOB` or
//! `JOB-CONNECTIONS`. A server has the address after its client's.

#![no_std]
#![no_main]

mod connections;
mod rpc;
mod streams;
mod udp;
mod verbs;

use core::net::{Ipv4Addr, SocketAddr};

use ironband_x86::{Client, Duration, Error, Limits, Node, memory_use};

const SERVICE_PORT: u16 = 7100;
/// A client starts a run for each datagram that it gets here.
const START_PORT: u16 = 7000;
const MESSAGE_BYTES: usize = 32;
/// For the peers and buffers that are not among those counted.
const SPARE: usize = 64;
const CONNECTIONS_MAX: usize = 1000;
const TIMEWAIT_POLL: Duration = Duration::from_millis(100);

ironband_x86::entry!(@define |computer| {
    let name = computer.command_line().split_once("name=").map_or("", |(_, rest)| rest);
    let name = name.split(' ').next().unwrap_or_default();
    let (job, count) = name.split_once('-').unwrap_or((name, "0"));
    let count = count.parse().expect("a number of connections");
    computer.run(&limits(job, count), async |node| main(node, job, count).await)
});

/// The pools grow with the work, so that a scan of one would show.
fn limits(job: &str, count: usize) -> Limits {
    let mut limits = Limits::DEFAULT;
    if count != 0 {
        (limits.endpoints, limits.tasks) = (count, count);
        limits.small_buffers.count = 2 * count + SPARE;
        limits.ipoib.neighbours = count + SPARE;
    }
    match job {
        "connect" | "accept" => limits.endpoint_options = connections::OPTIONS,
        "share" => limits.completion_queue_entries = rpc::shared_entries(count),
        _ => {}
    }
    limits
}

async fn main(node: Node<'static>, job: &str, count: usize) -> Result<(), Error> {
    let address = node.ready().await?;
    let client = &node.client()?;
    let server = SocketAddr::from((Ipv4Addr::from_bits(address.to_bits() + 1), SERVICE_PORT));
    match job {
        "memory" => {
            report_memory(node);
            Ok(())
        }
        "streams" => streams::serve(client).await,
        "echo" => verbs::echo(client).await,
        "verbs" => on_request(client, async || verbs::measure(client, server).await).await,
        "connect" => {
            on_request(client, async || {
                connections::time(client, server, count).await
            })
            .await
        }
        "accept" => connections::serve(client, count).await,
        "ask" => {
            let callers = rpc::Callers::new();
            on_request(client, async || callers.run(client, server, count).await).await
        }
        "answer" | "share" => rpc::serve(client, count, job == "share").await,
        "udp" => {
            udp::echo(client)?;
            core::future::pending().await
        }
        "neighbours" => on_request(client, async || udp::ask_neighbours(client, count).await).await,
        _ => panic!("there is no job {job:?}"),
    }
}

async fn on_request(
    client: &Client<'_>,
    run: impl AsyncFn() -> Result<(), Error>,
) -> Result<(), Error> {
    let socket = client.udp_bind(START_PORT)?;
    writeln!(client.node(), "bench: ready");
    loop {
        let mut request = [0; MESSAGE_BYTES];
        let (len, sender) = socket.receive_from(&mut request).await?;
        socket.send_to(&request[..len], sender).await?;
        run().await?;
        writeln!(client.node(), "bench: done");
    }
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

fn report_memory(node: Node<'_>) {
    let card = node.card_firmware_bytes();
    let used = memory_use();
    writeln!(
        node,
        "bench: memory pools={} dma={} card={card}",
        used.pools,
        used.dma - card
    );
}

/// No two messages are alike, and no two bytes of one.
fn message(number: usize) -> [u8; MESSAGE_BYTES] {
    let mut bytes = core::array::from_fn(|index| index as u8);
    bytes[..size_of::<usize>()].copy_from_slice(&number.to_le_bytes());
    bytes
}

/// Signs to the instruction counter, whose source lists them too.
mod mark {
    pub const START: u32 = 0;
    pub const SEND: u32 = 1;
    pub const RECEIVE: u32 = 2;
    pub const SEND_COMPLETION: u32 = 3;
    pub const RECEIVE_COMPLETION: u32 = 4;
    pub const KEEP: u32 = 5;
    pub const PHASE: u32 = 6;

    #[inline(always)]
    pub fn put<const MARK: u32>() {
        // SAFETY: it does nothing. The compiler must assume that it reads and writes memory, and so
        // moves no work across it.
        unsafe {
            core::arch::asm!("nop dword ptr [rax + {}]", const 0x4942_0000 + MARK, options(nostack))
        };
    }
}
