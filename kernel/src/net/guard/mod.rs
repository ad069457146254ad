//! All that works round smoltcp 0.14, which is used as published. Each guard gives its reason, and
//! has a test in `net::tests`. Check them all when smoltcp changes.
//!
//! - [`tcp`] stands between a connection and the wire, in both directions.
//! - [`sequences`] follows the numbers that smoltcp keeps to itself.
//! - [`recovery`] says when a connection sends again what seems lost.
//! - [`isn`] chooses initial sequence numbers.
//! - [`reports`] times those of multicast.
//! - This file has the device through which smoltcp sees one packet at a time, and the addresses
//!   that it cannot be trusted with.

pub(super) mod isn;
mod recovery;
pub(super) mod reports;
pub(super) mod sequences;
pub(super) mod tcp;

use core::net::IpAddr;

use ironband_hca::Instant;
use smoltcp::iface::{Interface, SocketSet};
use smoltcp::phy::{
    ChecksumCapabilities, Device, DeviceCapabilities, Medium, PacketMeta, RxToken, TxToken,
};
use smoltcp::wire::{Icmpv6Packet, IpAddress, IpCidr, IpProtocol};

use super::{IP_PACKET_BYTES_MAX, smoltcp_time};

/// smoltcp panics if the interface is given any other, and a lease could hold anything.
pub(super) fn can_be_ours(cidr: &IpCidr) -> bool {
    cidr.address().is_unicast()
}

/// smoltcp asserts that it is never made to answer the first two, and answers the third on the wire.
pub(super) fn can_be_answered(source: IpAddr) -> bool {
    !source.is_unspecified() && !source.is_multicast() && !source.is_loopback()
}

/// smoltcp takes any IPv6 address that ends like one of ours for a solicited-node group. With no
/// IPv6 address, it would answer for a group from the loopback one.
pub(super) fn is_our_group(interface: &Interface, address: IpAddr) -> bool {
    address.is_multicast()
        && interface.has_multicast_group(address)
        && (address.is_ipv4() || interface.ipv6_addr().is_some())
}

/// smoltcp would go on to report any address that it takes for one of its groups, and then assert
/// that it is a multicast one.
pub(super) fn is_sound_mld_query(message: &[u8]) -> bool {
    Icmpv6Packet::new_checked(message).is_ok_and(|query| {
        let group = query.mcast_addr();
        group.is_unspecified() || group.is_multicast()
    })
}

/// Whether smoltcp can be left to refuse a protocol. It would act on whatever follows a hop-by-hop
/// header, unseen by these guards. The link removes that header wherever it is allowed.
pub(super) fn can_refuse(protocol: IpProtocol) -> bool {
    protocol != IpProtocol::HopByHop
}

/// With no IPv6 address, smoltcp offers the loopback one.
pub(super) fn source_for(interface: &Interface, peer: IpAddr) -> Option<IpAddress> {
    let source = interface.get_source_address(&peer.into());
    source.filter(|&source| interface.has_ip_addr(source))
}

/// Sees each packet that smoltcp has written, and may change it before the link sums it.
type Tap<'a> = &'a mut dyn FnMut(&mut [u8]);

/// Gives smoltcp one packet. An answer uses up `token`; only TCP may come without one.
pub(super) fn deliver(
    interface: &mut Interface,
    sockets: &mut SocketSet<'_>,
    now: Instant,
    packet: &[u8],
    token: &mut Option<impl TxToken>,
    tap: Tap<'_>,
) {
    let device = &mut OnePacket { packet, token, tap };
    interface.poll_ingress_single(smoltcp_time(now), device, sockets);
}

/// Runs the socket's timers, and lets it send one packet. True if that used up `token`.
fn send_one(
    interface: &mut Interface,
    sockets: &mut SocketSet<'_>,
    now: Instant,
    token: &mut Option<impl TxToken>,
    tap: Tap<'_>,
) -> bool {
    let (packet, had_room) = (&[], token.is_some());
    let device = &mut OnePacket { packet, token, tap };
    interface.poll_egress(smoltcp_time(now), device, sockets);
    had_room && token.is_none()
}

/// When a socket next has something to do. [`Instant::ZERO`] is "at once", and never a timer.
pub(super) fn due(
    interface: &mut Interface,
    sockets: &SocketSet<'_>,
    now: Instant,
) -> Option<Instant> {
    let due = interface.poll_at(smoltcp_time(now), sockets)?;
    Some(Instant::from_micros(due.total_micros().cast_unsigned()))
}

/// For a caller that has no link to send on.
pub(super) const NO_TOKEN: Option<Never> = None;

pub(super) enum Never {}

impl TxToken for Never {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, _: usize, _: F) -> R {
        match self {}
    }
}

struct OnePacket<'a, T> {
    packet: &'a [u8],
    token: &'a mut Option<T>,
    tap: Tap<'a>,
}

struct Incoming<'a>(&'a [u8]);

impl RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl<T: TxToken> TxToken for &mut OnePacket<'_, T> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let Some(token) = self.token.take() else {
            // TCP answers with headers alone. This one is lost, as it might be on the wire.
            return write(&mut [0; tcp::HEADERS_BYTES_MAX][..len]);
        };
        token.consume(len, |packet| {
            let result = write(packet);
            (self.tap)(packet);
            result
        })
    }

    fn set_meta(&mut self, meta: PacketMeta) {
        if let Some(token) = self.token {
            token.set_meta(meta);
        }
    }
}

impl<'p, T: TxToken> Device for OnePacket<'p, T> {
    type RxToken<'a>
        = Incoming<'p>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a mut Self
    where
        Self: 'a;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(Incoming<'p>, &mut Self)> {
        Some((Incoming(self.packet), self))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<&mut Self> {
        self.token.is_some().then_some(self)
    }

    /// The link does the fragments and the checksums.
    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = IP_PACKET_BYTES_MAX;
        capabilities.checksum = ChecksumCapabilities::ignored();
        capabilities
    }
}
