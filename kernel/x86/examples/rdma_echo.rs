//! An RDMA echo server: every message that arrives on RDMA-CM port 7000 goes back to its sender.

#![no_std]
#![no_main]

use ironband_x86::{Client, Error, Node, Options, Request};

const PORT: u16 = 7000;
const MESSAGE_BYTES_MAX: usize = 4096;

ironband_x86::entry!(main);

async fn main(node: Node<'static>) -> Result<(), Error> {
    let address = node.ready().await?;
    let client = node.client()?;
    let listener = client.listen(PORT)?;
    writeln!(node, "echo: listening on {address}:{PORT}");
    loop {
        let request = listener.next().await?;
        let mut messages = 0;
        match echo(&client, request, &mut messages).await {
            Ok(()) | Err(Error::Disconnected) => writeln!(node, "echo: {messages} messages"),
            Err(error) => writeln!(node, "echo: {error}"),
        }
    }
}

/// However this returns, dropping the connection disconnects and takes back its buffers.
async fn echo<'m>(client: &Client<'m>, request: Request<'m>, count: &mut u64) -> Result<(), Error> {
    let options = Options::DEFAULT;
    let connection = client.connection(&options)?;
    for _ in 0..options.receive_depth {
        connection.post_receive(client.buffer(MESSAGE_BYTES_MAX)?)?;
    }
    connection.accept(request, &[]).await?;
    loop {
        let message = connection.receive().await?;
        *count += 1;
        let buffer = connection.send(message.buffer).await?;
        connection.post_receive(buffer)?;
    }
}
