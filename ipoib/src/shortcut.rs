//! The usual packet out: a datagram of plain IPv4 to the neighbour that had the last one, with
//! nothing to wait for. `egress` would treat it the same, at three times the cost.

use core::net::Ipv4Addr;

use ironband_hca::verbs::SendFlags;
use ironband_hca::{Buffer, Id};

use crate::egress::is_worth_offloading;
use crate::neighbours::NeighbourKind;
use crate::wire::ip::{Ipv4Header, Layout};
use crate::wire::{EtherType, FRAME_HEADER_LEN, mss};
use crate::{Ipoib, Mode};

/// An address on our subnet and its entry, which may be stale. It ends when our own address changes.
#[derive(Clone, Copy)]
pub(crate) struct Shortcut([u8; 4], Id<NeighbourKind>);

impl<'m> Ipoib<'m> {
    pub(crate) fn note_shortcut(&mut self, to: Ipv4Addr, id: Id<NeighbourKind>) {
        self.shortcut = (self.config.mode == Mode::Datagram).then_some(Shortcut(to.octets(), id));
    }

    /// Sends the IP packet that follows the frame's header.
    #[inline(never)]
    pub(crate) fn send_packet(&mut self, mut frame: Buffer<'m>) {
        let (Some((ip, id)), Some(open)) = (self.usual_hop(&frame), &self.queues.open) else {
            return self.send_ip(frame);
        };
        let Some(route) = self.neighbours.use_ready(id, self.now) else {
            return self.send_ip(frame);
        };
        let offloads = open.checksum_offload && is_worth_offloading(&frame, ip);
        let (header, packet) = frame.split_at_mut(FRAME_HEADER_LEN);
        header.copy_from_slice(&EtherType::IPV4.header());
        let flags = if offloads {
            ip.seal_for_offload(packet);
            self.counters.tx_checksums_offloaded += 1;
            SendFlags::CHECKSUM
        } else {
            ip.seal_inline(packet);
            SendFlags::NONE
        };
        self.counters.tx_datagrams += 1;
        self.queues.sender.push(open, route, frame, flags);
        self.post_full_batch();
    }

    #[inline(always)]
    fn usual_hop(&self, frame: &[u8]) -> Option<(Layout, Id<NeighbourKind>)> {
        let packet = frame.get(FRAME_HEADER_LEN..)?;
        let (ip, Shortcut(to, id)) = (Layout::of_plain_ipv4(packet)?, self.shortcut?);
        let is_usual = Ipv4Header::of(packet)?.destination == to
            && packet.len() <= self.carrier.as_ref()?.datagram_mtu
            && !mss::is_syn(ip, packet)
            && !self.outbox.is_backlogged()
            && self.queues.sender.has_room();
        is_usual.then_some((ip, id))
    }
}
