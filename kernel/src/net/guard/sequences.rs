//! A TCP connection's sequence numbers, as they are followed from the segments that pass.

use ironband_hca::Instant;
use smoltcp::socket::tcp::{Socket, State};
use smoltcp::wire::{
    IPV4_HEADER_LEN, IPV6_HEADER_LEN, IpProtocol, IpVersion, Ipv4Packet, Ipv6Packet, TcpPacket,
    TcpRepr, TcpSeqNumber,
};

use super::recovery::Recovery;

/// What smoltcp sends in a segment if the peer names no size, and the least that it obeys.
const MSS_DEFAULT: u16 = 536;
const MSS_MIN: u16 = 48;

/// How far `to` lies after `from`. smoltcp's own subtraction panics if it lies before.
pub(super) fn distance(from: TcpSeqNumber, to: TcpSeqNumber) -> i32 {
    to.0.wrapping_sub(from.0)
}

/// Where a connection stands. The names are RFC 9293's.
#[derive(Default)]
pub(in crate::net) struct Sequences {
    pub(super) syn_sent: bool,
    /// The first byte of the send buffer.
    pub(super) snd_una: TcpSeqNumber,
    /// The end of all that has ever been sent. smoltcp forgets it at a retransmission timeout.
    pub(super) snd_max: TcpSeqNumber,
    pub(super) snd_wnd: usize,
    pub(super) snd_wnd_shift: u8,
    pub(super) rcv_nxt: TcpSeqNumber,
    /// The most data in a segment on the wire.
    pub(super) segment_bytes: usize,
    pub(super) recovery: Recovery,
    /// At the end of its last turn, only the congestion window kept the socket from sending.
    pub(super) held_back: bool,
    pub(super) close_wanted: bool,
    pub(super) fin_received: bool,
}

impl Sequences {
    pub(in crate::net) fn peer_has_finished(&self) -> bool {
        self.fin_received
    }

    pub(in crate::net) fn we_have_finished(&self) -> bool {
        self.close_wanted
    }

    pub(in crate::net) fn peer_window_is_closed(&self) -> bool {
        self.snd_wnd == 0
    }

    /// Whether an ICMP error that quotes this number can be about a segment still under way
    /// (RFC 5927, section 4.1). A SYN and a keep-alive lie just before the buffer.
    pub(in crate::net) fn is_in_flight(&self, number: TcpSeqNumber) -> bool {
        self.syn_sent && (-1..=self.flight()).contains(&distance(self.snd_una, number))
    }

    /// If `syn` cannot be an old duplicate, the number with which a new connection may replace
    /// this one in TIME-WAIT (RFC 1122, section 4.2.2.13). The clock is too slow to ensure it.
    pub(in crate::net) fn successor(&self, syn: &TcpRepr<'_>) -> Option<TcpSeqNumber> {
        (distance(self.rcv_nxt, syn.seq_number) >= 0).then(|| self.snd_max + (1 << 16))
    }

    /// Closes the sending side. In LAST-ACK smoltcp ignores window updates and duplicate
    /// acknowledgements, so that state waits until all data has been acknowledged.
    pub(in crate::net) fn close(&mut self, socket: &mut Socket<'_>) {
        self.close_wanted = true;
        match socket.state() {
            State::CloseWait if socket.send_queue() > 0 => {}
            // smoltcp would take the acknowledgement of our SYN for that of a FIN.
            State::SynSent | State::SynReceived => {}
            _ => socket.close(),
        }
    }

    pub(super) fn flight(&self) -> i32 {
        distance(self.snd_una, self.snd_max)
    }

    pub(super) fn on_syn(&mut self, syn: &TcpRepr<'_>) {
        self.rcv_nxt = syn.seq_number + 1;
        self.snd_wnd = syn.window_len.into();
        self.snd_wnd_shift = syn.window_scale.unwrap_or(0);
        let mss = syn.max_seg_size.filter(|&mss| mss != 0);
        self.segment_bytes = mss.unwrap_or(MSS_DEFAULT).max(MSS_MIN).into();
    }

    /// Whether the peer says that it has something beyond a hole (RFC 2018).
    pub(super) fn shows_a_hole(&self, segment: &TcpRepr<'_>) -> bool {
        let mut blocks = segment.sack_ranges.iter().flatten();
        blocks.any(|&(start, _)| {
            let start = TcpSeqNumber(start.cast_signed());
            (1..self.flight()).contains(&distance(self.snd_una, start))
        })
    }

    /// The window field that offers at least `bytes`, if the peer does.
    pub(super) fn window_for(&self, bytes: usize) -> u16 {
        let shift = self.snd_wnd_shift;
        bytes.div_ceil(1 << shift).min(self.snd_wnd >> shift) as u16
    }

    /// Notes a packet on its way out.
    pub(super) fn on_sent(&mut self, packet: &mut [u8], now: Instant) {
        let Some(mut tcp) = segment_in(packet) else {
            return;
        };
        let (start, len) = (tcp.seq_number(), tcp.segment_len());
        if tcp.syn() {
            match self.syn_sent {
                true => self.recovery.on_resent(start + 1, now),
                false => self.recovery.on_sent(start + 1, now),
            }
            (self.syn_sent, self.snd_una, self.snd_max) = (true, start + 1, start + 1);
        } else if len > 0 {
            if self.flight() == 0 {
                self.recovery.on_start(now);
            } else if self.flight() as usize <= self.segment_bytes && start + len > self.snd_max {
                self.recovery.on_second(now);
            }
            if start < self.snd_max {
                self.recovery.on_resent(self.snd_max, now);
            } else if self.snd_wnd > 0 {
                self.recovery.on_sent(start + len, now);
            }
            self.snd_max = self.snd_max.max(start + len);
        } else if tcp.ack() && self.syn_sent {
            // After a timeout smoltcp numbers acknowledgements and resets from where it sends
            // again. A peer that already has that data ignores them, and if both ends are in that
            // state neither ever learns what has arrived.
            tcp.set_seq_number(start.max(self.snd_max.min(self.snd_una + self.snd_wnd)));
        }
    }
}

/// `None` for a multicast report, which smoltcp sends in any socket's turn.
pub(super) fn segment_in(packet: &mut [u8]) -> Option<TcpPacket<&mut [u8]>> {
    let (protocol, start) = match IpVersion::of_packet(packet).ok()? {
        IpVersion::Ipv4 => (
            Ipv4Packet::new_unchecked(&*packet).next_header(),
            IPV4_HEADER_LEN,
        ),
        IpVersion::Ipv6 => (
            Ipv6Packet::new_unchecked(&*packet).next_header(),
            IPV6_HEADER_LEN,
        ),
    };
    (protocol == IpProtocol::Tcp).then(|| TcpPacket::new_unchecked(&mut packet[start..]))
}
