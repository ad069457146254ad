//! UDP sockets, for tasks.

use core::net::{IpAddr, SocketAddr};
use core::num::NonZeroU8;

use smoltcp::wire::IpAddress;

use super::Error;
use super::datagram::Outgoing;
use super::notices::{News, Notice, Undelivered};
use super::services::Service;
use super::socket::{Handle, Sockets};
use super::table::Key;

/// A bound UDP port, on all of the node's addresses and groups.
///
/// Every call can be cancelled by dropping its future, and loses no datagram. Dropping the socket
/// still sends what it has queued.
///
/// ```
/// use ironband_kernel::{Client, net::Error};
///
/// async fn use_echo_service(client: &Client<'_>) -> Result<(), Error> {
///     let (socket, peer) = (client.udp_bind(0)?, ([192, 0, 2, 2], 7).into());
///     socket.send_to(b"hello", peer).await?;
///     assert_eq!(socket.receive_from(&mut [0; 16]).await?, (5, peer));
///     Ok(())
/// }
/// # use ironband_kit::{Setup, Testbed};
/// # let mut bed = Testbed::new(1);
/// # let nodes = [Setup::new(), Setup::new()].map(|setup| bed.boot(setup));
/// # for node in nodes { bed.wait_up(node); }
/// # bed.run(nodes[0], async |node| use_echo_service(&node.client().unwrap()).await).unwrap();
/// ```
pub struct UdpSocket<'m> {
    handle: Handle<'m>,
    port: u16,
}

impl<'m> Sockets<'m> {
    /// Port 0 picks a free one.
    pub(crate) fn udp_bind(self, port: u16) -> Result<UdpSocket<'m>, Error> {
        let port = match port {
            0 => self
                .net
                .borrow_mut()
                .ephemeral_port(&|port| Key::Udp { port })?,
            _ => port,
        };
        let key = Key::Udp { port };
        if Service::on_port(port, self.net.borrow().services).is_some() {
            return Err(Error::PortInUse(port));
        }
        let handle = self.open(key, &|_| Ok(()))?;
        Ok(UdpSocket { handle, port })
    }
}

impl UdpSocket<'_> {
    /// The local port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Sets how many hops a datagram to a multicast group may take. It starts at 1, which keeps
    /// them on the link.
    ///
    /// # Errors
    /// [`Error::Closed`].
    pub fn set_multicast_hops(&self, hops: NonZeroU8) -> Result<(), Error> {
        self.handle
            .change(|entry| entry.socket.datagrams.multicast_hops = hops.get())
    }

    /// Waits for room, and queues one datagram. It is fragmented as needed.
    ///
    /// # Errors
    /// [`Error::NoAddress`], [`Error::NoRoute`], [`Error::InvalidAddress`], [`Error::TooLarge`] or
    /// [`Error::Closed`].
    pub async fn send_to(&self, data: &[u8], peer: SocketAddr) -> Result<(), Error> {
        let fill = |buffer: &mut [u8]| buffer.copy_from_slice(data);
        self.handle
            .until(|| self.try_send_with(peer, data.len(), fill))
            .await
    }

    /// Waits for a datagram, and returns its size and its sender.
    ///
    /// # Errors
    /// [`Error::BufferTooSmall`], which leaves the datagram queued, or [`Error::Closed`].
    pub async fn receive_from(&self, buffer: &mut [u8]) -> Result<(usize, SocketAddr), Error> {
        let mut copy = |data: &[u8], peer| {
            let place = buffer
                .get_mut(..data.len())
                .ok_or(Error::BufferTooSmall(data.len()))?;
            place.copy_from_slice(data);
            Ok((data.len(), peer))
        };
        self.handle.until(|| self.try_receive_with(&mut copy)).await
    }

    /// Waits for an ICMP error about a datagram that this socket sent. The latest 64 are kept. They
    /// fail no other call, so one client that has gone does not stop a server.
    ///
    /// # Errors
    /// [`Error::Closed`].
    pub async fn undelivered(&self) -> Result<Undelivered, Error> {
        loop {
            let notice = self.handle.until(|| self.try_notice()).await?;
            if let News::Undelivered(undelivered) = notice.news {
                return Ok(undelivered);
            }
        }
    }

    /// Like [`Self::send_to`], from one of the node's addresses.
    pub(super) async fn send_from(
        &self,
        local: IpAddr,
        data: &[u8],
        peer: SocketAddr,
    ) -> Result<(), Error> {
        let fill = |buffer: &mut [u8]| buffer.copy_from_slice(data);
        let send = || {
            let source = self.handle.sockets.net.borrow().as_source(local)?;
            if source.is_some() && local.is_ipv4() != peer.is_ipv4() {
                return Err(Error::InvalidAddress);
            }
            self.try_send_from(source, peer, data.len(), fill)
        };
        self.until(send).await
    }

    /// Repeats `try_` calls whenever the socket changes, until they have a result.
    pub(super) fn until<T>(
        &self,
        calls: impl FnMut() -> Result<Option<T>, Error>,
    ) -> impl Future<Output = Result<T, Error>> {
        self.handle.until(calls)
    }

    /// Waits until a `try_` call may have another result.
    pub(crate) async fn changed(&self) {
        self.handle.changed().await;
    }

    pub(crate) fn try_notice(&self) -> Result<Option<Notice>, Error> {
        self.handle.try_notice()
    }

    /// Lets `fill` write a datagram in place. It must not use a socket.
    pub(crate) fn try_send_with(
        &self,
        peer: SocketAddr,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Option<()>, Error> {
        self.try_send_from(None, peer, bytes, fill)
    }

    #[inline]
    fn try_send_from(
        &self,
        local_address: Option<IpAddress>,
        peer: SocketAddr,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Option<()>, Error> {
        let routed = self.handle.sockets.net.borrow().source_for(peer.ip())?;
        if peer.port() == 0 {
            return Err(Error::InvalidAddress);
        }
        let from = (local_address.unwrap_or(routed).into(), self.port);
        let datagram = Outgoing::udp(from, (peer.ip(), peer.port()), bytes);
        self.handle.try_send(&datagram, fill)
    }

    /// Shows `take` the next datagram in place, and consumes it unless that fails. `take` must not
    /// use a socket.
    pub(crate) fn try_receive_with<T>(
        &self,
        take: impl FnOnce(&[u8], SocketAddr) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.try_receive_at(|data, _, peer| take(data, peer))
    }

    /// The same, with the address that the datagram was sent to before its sender's.
    pub(super) fn try_receive_at<T>(
        &self,
        take: impl FnOnce(&[u8], SocketAddr, SocketAddr) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.handle.try_receive(|ip, [port, ..], data| {
            let local = SocketAddr::new(ip.destination, self.port);
            take(data, local, SocketAddr::new(ip.source, port))
        })
    }
}
