//! The socket that `ping` uses: echo requests out and echo replies in, for IPv4 and IPv6.

use core::net::IpAddr;

use smoltcp::wire::{Icmpv4Message, Icmpv6Message, IpProtocol};

use super::Error;
use super::datagram::Outgoing;
use super::notices::News;
use super::socket::{Handle, Sockets};
use super::table::Key;

/// The ICMP types of an echo.
pub(super) struct EchoTypes {
    pub(super) request: u8,
    pub(super) reply: u8,
}

pub(super) fn echo_types(peer: IpAddr) -> EchoTypes {
    match peer {
        IpAddr::V4(_) => EchoTypes {
            request: Icmpv4Message::EchoRequest.into(),
            reply: Icmpv4Message::EchoReply.into(),
        },
        IpAddr::V6(_) => EchoTypes {
            request: Icmpv6Message::EchoRequest.into(),
            reply: Icmpv6Message::EchoReply.into(),
        },
    }
}

/// An echo message has the same layout in both versions. `mark` is its identifier and its sequence
/// number.
pub(super) fn echo(
    kind: u8,
    (source, destination): (IpAddr, IpAddr),
    mark: [u16; 2],
    payload_bytes: usize,
) -> Outgoing {
    Outgoing {
        source,
        destination,
        protocol: match destination {
            IpAddr::V4(_) => IpProtocol::Icmp,
            IpAddr::V6(_) => IpProtocol::Icmpv6,
        },
        header: [u16::from(kind) << 8, 0, mark[0], mark[1]],
        payload_bytes,
    }
}

pub(crate) struct IcmpSocket<'m> {
    handle: Handle<'m>,
    identifier: u16,
    /// See [`Datagrams::sequence_base`](super::datagram::Datagrams::sequence_base).
    base: u16,
}

impl<'m> Sockets<'m> {
    pub(crate) fn icmp(self) -> Result<IcmpSocket<'m>, Error> {
        let identifier = self.net.borrow().table.icmp_identifier;
        let key = Key::Icmp { identifier };
        let handle = self.open(key, &|_| Ok(()))?;
        let base = handle
            .borrow_entry()
            .ok_or(Error::Closed)?
            .socket
            .datagrams
            .sequence_base;
        Ok(IcmpSocket {
            handle,
            identifier,
            base,
        })
    }
}

impl IcmpSocket<'_> {
    /// Lets `fill` write an echo request's payload in place. It must not use a socket.
    pub(crate) fn try_send_with(
        &self,
        peer: IpAddr,
        sequence: u16,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Option<()>, Error> {
        let source = self.handle.sockets.net.borrow().source_for(peer)?.into();
        let mark = [self.identifier, self.base.wrapping_add(sequence)];
        let request = echo(echo_types(peer).request, (source, peer), mark, bytes);
        let sent = self.handle.try_send(&request, fill)?;
        if let Some(mut entry) = sent.and_then(|()| self.handle.borrow_entry()) {
            entry.socket.datagrams.sequence_end = mark[1];
        }
        Ok(sent)
    }

    /// Waits until a `try_` call may have another result.
    pub(crate) async fn changed(&self) {
        self.handle.changed().await;
    }

    /// The next bad news, and the sequence number that it is about.
    pub(crate) fn try_notice(&self) -> Result<Option<(News, Option<u16>)>, Error> {
        let sequence = |mark| u16::from_be_bytes(mark).wrapping_sub(self.base);
        let notice = self.handle.try_notice()?;
        Ok(notice.map(|notice| (notice.news, notice.mark.map(sequence))))
    }

    /// Shows `take` the next echo reply's payload, sender and sequence number. It must not use a
    /// socket.
    pub(crate) fn try_receive_with<T>(
        &self,
        take: impl FnOnce(&[u8], IpAddr, u16) -> T,
    ) -> Result<Option<T>, Error> {
        self.handle.try_receive(|ip, [.., sequence], payload| {
            Ok(take(payload, ip.source, sequence.wrapping_sub(self.base)))
        })
    }
}
