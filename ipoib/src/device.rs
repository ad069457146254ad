//! The interface as a smoltcp device. smoltcp reads and writes packets in the card's own buffers.

use core::num::NonZero;

use ironband_hca::Buffer;
use smoltcp::phy::{self, ChecksumCapabilities, DeviceCapabilities, Medium, PacketMeta};
use smoltcp::time::Instant;

use crate::egress::BufferPriority;
use crate::segments::UNCUT_LEN_MAX;
use crate::wire::FRAME_HEADER_LEN;
use crate::wire::ip::PACKET_LEN_MAX;
use crate::{Ipoib, Mode};

/// More than the longest headers: IPv6 and TCP with all its options.
const HEADERS_LEN_MAX: usize = 128;

/// A packet that has arrived.
pub struct RxToken<'m>(Buffer<'m>);

/// Sends one packet, in a buffer that is known to be free.
pub struct TxToken<'a, 'm> {
    link: &'a mut Ipoib<'m>,
    /// The most data in a TCP segment, if the packet has more; or else 0.
    piece_len: u16,
}

impl<'a, 'm> TxToken<'a, 'm> {
    fn new(link: &'a mut Ipoib<'m>) -> Self {
        Self { link, piece_len: 0 }
    }
}

impl<'m> Ipoib<'m> {
    fn grant(&mut self, priority: BufferPriority) -> Option<()> {
        let granted = self.outbox.can_grant(priority);
        self.wants_room |= !granted;
        granted.then_some(())
    }
}

/// The time is that of the last [`Ipoib::step`]. Packets leave at the next [`Ipoib::flush`].
impl<'m> phy::Device for Ipoib<'m> {
    type RxToken<'a>
        = RxToken<'m>
    where
        Self: 'a;
    type TxToken<'a>
        = TxToken<'a, 'm>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(RxToken<'m>, TxToken<'_, 'm>)> {
        if self.inbox.is_empty() {
            return None;
        }
        self.grant(BufferPriority::Reply)?;
        Some((RxToken(self.next_packet()?), TxToken::new(self)))
    }

    #[inline]
    fn transmit(&mut self, _: Instant) -> Option<TxToken<'_, 'm>> {
        self.grant(BufferPriority::Socket)?;
        Some(TxToken::new(self))
    }

    #[inline]
    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = PACKET_LEN_MAX;
        capabilities.checksum = ChecksumCapabilities::ignored();
        if self.config.mode == Mode::Datagram {
            capabilities.segmentation.tcpv4 = NonZero::new(UNCUT_LEN_MAX);
        }
        capabilities
    }
}

impl phy::RxToken for RxToken<'_> {
    #[inline]
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for TxToken<'_, '_> {
    /// `len` must be within the device's MTU, as the trait requires. The first 128 bytes are zero,
    /// because smoltcp leaves unused header fields unwritten. `write` must set every later byte.
    #[inline]
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let mut frame = self
            .link
            .outbox
            .take(len)
            .expect("a token has a buffer of each size");
        let packet = &mut frame[FRAME_HEADER_LEN..];
        packet[..len.min(HEADERS_LEN_MAX)].fill(0);
        let result = write(packet);
        self.link.send_in_pieces(frame, self.piece_len);
        result
    }

    fn set_meta(&mut self, meta: PacketMeta) {
        self.piece_len = meta.segmentation_offload_size.map_or(0, NonZero::get);
    }
}
