//! Echo (RFC 862) and discard (RFC 863), over TCP and UDP. They run in the DPC, so they answer
//! whatever the tasks are doing.

use smoltcp::phy::TxToken;
use smoltcp::socket::tcp;
use smoltcp::wire::{IpAddress, IpProtocol, IpRepr, UdpPacket, UdpRepr};

use super::Net;
use super::counters::Counters;
use super::ingress::{Arrival, Header};

const HOP_LIMIT: u8 = 64;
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
    pub(super) fn on_port(port: u16) -> Option<Self> {
        match port {
            7 => Some(Self::Echo),
            9 => Some(Self::Discard),
            _ => None,
        }
    }

    /// Consumes what a connection has received, and closes it after the peer.
    pub(super) fn serve_tcp(self, socket: &mut tcp::Socket<'_>, counters: &mut Counters) {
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
            socket.close();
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
    /// The reply is written straight from the receive buffer to the send buffer: with no socket
    /// between them there is one copy, and no queue to overflow. `None` for a malformed datagram.
    #[inline]
    pub(super) fn serve_udp(
        &mut self,
        service: Service,
        header: &Header<'_>,
        udp: &UdpPacket<&[u8]>,
        arrival: &mut Arrival<'_, impl TxToken>,
    ) -> Option<()> {
        let (peer, target) = (
            IpAddress::from(header.source),
            IpAddress::from(header.destination),
        );
        let request = UdpRepr::parse(udp, &peer, &target, &self.checksums).ok()?;
        if service == Service::Discard {
            self.counters.udp_discarded += 1;
            return Some(());
        }
        if request.src_port < CLIENT_PORT_MIN || self.is_broadcast(header.source) {
            self.counters.drop_udp_echo_loop += 1;
            return Some(());
        }
        let local = match self.interface.has_ip_addr(target) {
            true => target,
            false => self.source_for(header.source).ok()?,
        };
        let payload = udp.payload();
        let reply = UdpRepr {
            src_port: request.dst_port,
            dst_port: request.src_port,
        };
        let length = reply.header_len() + payload.len();
        let ip = IpRepr::new(local, peer, IpProtocol::Udp, length, HOP_LIMIT);
        arrival.reply.take()?.consume(ip.buffer_len(), |packet| {
            ip.emit(&mut *packet, &self.checksums);
            let mut udp = UdpPacket::new_unchecked(&mut packet[ip.header_len()..]);
            let fill = |buffer: &mut [u8]| buffer.copy_from_slice(payload);
            reply.emit(
                &mut udp,
                &local,
                &peer,
                payload.len(),
                fill,
                &self.checksums,
            );
        });
        self.counters.udp_echoed += 1;
        Some(())
    }
}
