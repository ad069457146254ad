//! Echo (RFC 862) and discard (RFC 863), over TCP and UDP. They run in the DPC, so they answer
//! whatever the tasks are doing.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ironband_settings::Services;
use smoltcp::phy::TxToken;
use smoltcp::socket::tcp;

use super::Net;
use super::counters::Counters;
use super::datagram::Outgoing;
use super::ingress::{Arrival, Header};
use super::table::Entry;

/// The groups that every node is in.
const EVERYONE: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(224, 0, 0, 1)),
    IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1)),
];
/// A datagram from a port below this may be from another service that answers everything.
const CLIENT_PORT_MIN: u16 = 1024;
/// TCP's two rings cannot be borrowed together, so echoed data passes through the stack.
const ECHO_CHUNK_BYTES: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Service {
    Echo,
    Discard,
}

impl Service {
    pub(super) fn on_port(port: u16, enabled: Services) -> Option<Self> {
        match port {
            7 if enabled.echo => Some(Self::Echo),
            9 if enabled.discard => Some(Self::Discard),
            _ => None,
        }
    }

    /// Consumes what a connection has received, and closes it after the peer.
    pub(super) fn serve_tcp(self, entry: &mut Entry<'_>, counters: &mut Counters) {
        let socket = entry.socket.tcp();
        match self {
            Self::Echo if socket.can_recv() => counters.tcp_echoed_bytes += echo(socket),
            Self::Echo => {}
            Self::Discard => {
                while let Ok(bytes @ 1..) = socket.recv(|data| (data.len(), data.len())) {
                    counters.tcp_discarded_bytes += bytes as u64;
                }
            }
        }
        if socket.state() == tcp::State::CloseWait && !socket.can_recv() {
            entry.sequences.close(socket);
        }
    }
}

fn echo(socket: &mut tcp::Socket<'_>) -> u64 {
    let mut chunk = [0; ECHO_CHUNK_BYTES];
    let mut total = 0;
    loop {
        let room = (socket.send_capacity() - socket.send_queue()).min(chunk.len());
        let Ok(bytes @ 1..) = socket.recv_slice(&mut chunk[..room]) else {
            return total;
        };
        total += socket.send_slice(&chunk[..bytes]).unwrap_or(0) as u64;
    }
}

impl Net<'_> {
    /// `None` for a malformed datagram.
    pub(super) fn serve_udp(
        &mut self,
        service: Service,
        header: &Header<'_>,
        [peer_port, port]: [u16; 2],
        payload: &[u8],
        arrival: &mut Arrival<'_, impl TxToken>,
    ) -> Option<()> {
        if service == Service::Discard {
            self.counters.udp_discarded += 1;
            return Some(());
        }
        let peer = header.source;
        if peer_port < CLIENT_PORT_MIN || self.is_broadcast(peer) {
            self.counters.drop_udp_echo_loop += 1;
            return Some(());
        }
        if self.is_broadcast(header.destination) || EVERYONE.contains(&header.destination) {
            self.counters.drop_echo_broadcast += 1;
            return Some(());
        }
        let reply = Outgoing::udp(
            (self.answerer(header)?, port),
            (peer, peer_port),
            payload.len(),
        );
        reply.send_now(arrival.reply.take()?, payload);
        self.counters.udp_echoed += 1;
        Some(())
    }
}
