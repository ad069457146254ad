//! Sends messages to the `rdma_echo` example at 192.0.2.1, and checks what comes back.

#![no_std]
#![no_main]

use core::net::{Ipv4Addr, SocketAddr};

use ironband_x86::{Client, Connection, Duration, Error, Node, Options};

const SERVER: (Ipv4Addr, u16) = (Ipv4Addr::new(192, 0, 2, 1), 7000);
const MESSAGES: u8 = 100;
const ATTEMPTS: usize = 30;

ironband_x86::entry!(main);

async fn main(node: Node<'static>) -> Result<(), Error> {
    node.ready().await?;
    let client = node.client()?;
    let connection = connect(&client).await?;
    let mut intact = 0;
    for number in 1..=MESSAGES {
        let mut sent = client.buffer(usize::from(number) * 40)?;
        sent.fill(number);
        connection.post_receive(client.buffer(sent.len())?)?;
        let sent = connection.send(sent).await?;
        let reply = node
            .task()
            .timeout(Duration::from_secs(10), connection.receive())
            .await??;
        intact += u8::from(*reply.buffer == *sent);
    }
    writeln!(node, "echo: {intact} of {MESSAGES} came back intact");
    client.close().await;
    Ok(())
}

/// The server may still be booting.
async fn connect<'m>(client: &Client<'m>) -> Result<Connection<'m>, Error> {
    for _ in 0..ATTEMPTS {
        let connection = client.connection(&Options::DEFAULT)?;
        match connection.connect(SocketAddr::from(SERVER), &[]).await {
            Ok(()) => return Ok(connection),
            Err(Error::Rejected(_) | Error::Unreachable(_)) => {}
            Err(error) => return Err(error),
        }
        client.node().task().sleep(Duration::from_secs(1)).await;
    }
    Err(Error::TimedOut)
}
