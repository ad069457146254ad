//! Datagrams through a `UdpSocket`: a server, and a client of many neighbours.

use core::net::Ipv4Addr;

use ironband_x86::{Client, Duration, Error};

use crate::{MESSAGE_BYTES, SERVICE_PORT, mark, message};

const DATAGRAM_BYTES_MAX: usize = 2048;
/// Round trips over all neighbours together. ARP confirms each neighbour every ten seconds, so a
/// much shorter run would charge a whole period's requests to its few datagrams.
const DATAGRAMS: usize = 10_000;
/// One Linux host answers for the addresses from here on, and echoes.
const FIRST_NEIGHBOUR: Ipv4Addr = Ipv4Addr::new(198, 18, 4, 1);
const ECHO_TIMEOUT: Duration = Duration::from_secs(30);

/// Sends every datagram back, in a task of its own: `main` has the large frame of all the jobs.
pub fn echo(client: &Client<'static>) -> Result<(), Error> {
    let (node, socket) = (client.node(), client.udp_bind(SERVICE_PORT)?);
    writeln!(node, "bench: ready");
    node.spawn(async move {
        let mut datagram = [0; DATAGRAM_BYTES_MAX];
        while let Ok((len, sender)) = socket.receive_from(&mut datagram).await
            && socket.send_to(&datagram[..len], sender).await.is_ok()
        {}
        writeln!(node, "app: failed: the socket has ended");
    })
}

/// Marks the start and the end of the round trips.
pub async fn ask_neighbours(client: &Client<'_>, count: usize) -> Result<(), Error> {
    let (task, socket) = (client.node().task(), client.udp_bind(0)?);
    let neighbour = |index: usize| Ipv4Addr::from_bits(FIRST_NEIGHBOUR.to_bits() + index as u32);
    for index in 0..count {
        client.path_to(neighbour(index).into()).await?;
    }
    mark::put::<{ mark::PHASE }>();
    for number in 0..DATAGRAMS {
        let (mut echo, peer) = ([0; MESSAGE_BYTES], neighbour(number % count));
        let peer = (peer, SERVICE_PORT).into();
        socket.send_to(&message(number), peer).await?;
        task.timeout(ECHO_TIMEOUT, socket.receive_from(&mut echo))
            .await??;
        assert!(echo == message(number), "an echo is wrong");
    }
    mark::put::<{ mark::PHASE }>();
    Ok(())
}
