//! Lets smoltcp handle up to 64 KiB of a TCP stream at a time, on a link of 2 KiB datagrams. Long
//! segments are cut on their way out, and those that arrive in a row are joined. Either costs a copy,
//! which is less than each segment's way through the layers above.
//!
//! Both are for IPv4 only: in IPv6, smoltcp does not tell a device how long the pieces may be.

use ironband_hca::Buffer;
use zerocopy::IntoBytes;

use crate::Ipoib;
use crate::egress::Outbox;
use crate::queues::DATAGRAM_LEN_MAX;
use crate::wire::ip::PACKET_LEN_MAX;
use crate::wire::segment::{HEADERS_LEN, Headers};
use crate::wire::{EtherType, FRAME_HEADER_LEN};

/// The longest packet to be cut. It leaves no short piece at the usual MTU.
pub(crate) const UNCUT_LEN_MAX: usize = HEADERS_LEN + 32 * (2044 - HEADERS_LEN);
const DATA_AT: usize = FRAME_HEADER_LEN + HEADERS_LEN;

/// The most data in each piece of a frame that has yet to be cut. The reserved half of its header
/// holds that meanwhile, so that it can wait in any queue.
#[inline]
pub(crate) fn piece_len(frame: &[u8]) -> Option<usize> {
    let &[_, _, high, low] = frame.first_chunk()?;
    Some(u16::from_be_bytes([high, low]).into()).filter(|&len| len != 0)
}

#[inline]
pub(crate) fn set_piece_len(frame: &mut [u8], len: u16) {
    frame[2..FRAME_HEADER_LEN].copy_from_slice(&len.to_be_bytes());
}

fn write_headers(frame: &mut [u8], headers: &Headers) {
    frame[..FRAME_HEADER_LEN].copy_from_slice(&EtherType::IPV4.header());
    frame[FRAME_HEADER_LEN..DATA_AT].copy_from_slice(headers.as_bytes());
}

/// What became of a frame that was to be cut.
pub(crate) enum Cut<'m> {
    /// This was its front, and it now holds the rest.
    Piece(Buffer<'m>),
    /// It is short enough, and is now as any other frame.
    Done,
    NoBuffer,
}

impl<'m> Outbox<'m> {
    /// Cuts off a segment that has up to `piece_len` bytes of data, and fits `mtu`.
    pub(crate) fn cut(&mut self, frame: &mut Buffer<'m>, piece_len: usize, mtu: usize) -> Cut<'m> {
        let len = piece_len.min(mtu - HEADERS_LEN);
        let parts = Headers::split(&frame[FRAME_HEADER_LEN..]);
        let Some((headers, data)) = parts.filter(|(_, data)| data.len() > len) else {
            set_piece_len(frame, 0);
            return Cut::Done;
        };
        let Some(mut piece) = self.take(HEADERS_LEN + len) else {
            return Cut::NoBuffer;
        };
        let [front, mut rest] = headers.cut(len, data.len());
        if rest.ip.allows_fragmenting() {
            rest.ip.allow_fragmenting(self.next_ident());
        }
        write_headers(&mut piece, &front);
        piece[DATA_AT..].copy_from_slice(&data[..len]);
        frame.advance(len);
        write_headers(frame, &rest);
        set_piece_len(frame, len as u16);
        Cut::Piece(piece)
    }
}

impl<'m> Ipoib<'m> {
    /// One packet for `first` and those in the inbox that continue it. `None` if there are none.
    pub(crate) fn join_segments(&mut self, first: &[u8]) -> Option<Buffer<'m>> {
        let (headers, data) = Headers::split(first).filter(|_| first.len() <= DATAGRAM_LEN_MAX)?;
        let mut next = self.continuation(headers, data.len())?;
        let Some(mut whole) = self.outbox.take_spare_large() else {
            self.inbox.push_front(next);
            return None;
        };
        let mut fits = whole.extend(first);
        loop {
            fits &= whole.extend(&next[HEADERS_LEN..]);
            debug_assert!(fits, "a large buffer holds any packet");
            self.counters.rx_segments_joined += 1;
            let len = whole.len() - HEADERS_LEN;
            let Some(another) = self.continuation(headers, len) else {
                whole[..HEADERS_LEN].copy_from_slice(headers.holding(len).as_bytes());
                return Some(whole);
            };
            next = another;
        }
    }

    /// Takes the next packet, if it follows `len` bytes under `headers` and fits in one with them.
    fn continuation(&mut self, headers: &Headers, len: usize) -> Option<Buffer<'m>> {
        let next = self.inbox.pop()?;
        if next.len() <= DATAGRAM_LEN_MAX.min(PACKET_LEN_MAX - len)
            && Headers::split(&next).is_some_and(|(next, _)| headers.is_continued_by(len, next))
        {
            return Some(next);
        }
        self.inbox.push_front(next);
        None
    }
}
