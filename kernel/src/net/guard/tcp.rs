//! Stands between one smoltcp TCP socket and the wire.
//!
//! smoltcp keeps its sequence numbers to itself, so `Sequences` follows them from the segments
//! that pass. A segment that smoltcp would mishandle is replaced by one or more that it handles
//! rightly. Its own timeout and keep-alives stay off: see `net::lifetime`.

use core::net::SocketAddr;

use ironband_hca::Instant;
use smoltcp::iface::Interface;
use smoltcp::phy::{ChecksumCapabilities, TxToken};
use smoltcp::socket::tcp::{CongestionControl, Socket, State};
use smoltcp::wire::{
    IPV6_HEADER_LEN, IpProtocol, IpRepr, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber,
};

use super::recovery::Cause;
use super::sequences::{distance, segment_in};
use super::{NO_TOKEN, isn};
use crate::net::table::{Entry, Key};
use crate::net::{HOP_LIMIT, IP_PACKET_BYTES_MAX};

/// An IPv6 header, and a TCP header with all the options that fit.
pub(super) const HEADERS_BYTES_MAX: usize = IPV6_HEADER_LEN + 60;
/// Room to write any segment anew.
pub(in crate::net) const SCRATCH_BYTES: usize = IP_PACKET_BYTES_MAX;
/// No window is larger, so nothing older can be a retransmission.
const WINDOW_MAX: i32 = 1 << 30;
/// The most acknowledgements that one is split into.
const ACK_STEPS_MAX: usize = 64;
/// The duplicate acknowledgements that start a fast retransmission.
const DUPLICATES: usize = 3;

/// Prepares a spare socket for a connection. smoltcp would leave it the last one's congestion
/// window.
pub(in crate::net) fn renew(socket: &mut Socket<'_>) {
    // CUBIC needs floating point, which the firmware has only in software.
    socket.set_congestion_control(CongestionControl::Reno);
}

/// What a segment showed of the peer.
#[derive(Clone, Copy, Default)]
pub(in crate::net) struct Heard {
    /// It was a believable part of this connection.
    pub(in crate::net) alive: bool,
    /// It acknowledged something new.
    pub(in crate::net) took: bool,
    /// It brought something new.
    pub(in crate::net) gave: bool,
}

/// A segment that the guard writes in the peer's name.
#[derive(Clone, Copy)]
struct Forged<'p> {
    control: TcpControl,
    seq: TcpSeqNumber,
    ack: TcpSeqNumber,
    window: u16,
    payload: &'p [u8],
}

/// A connection, with all that it takes to run it.
pub(in crate::net) struct Guarded<'a, 'm> {
    pub(in crate::net) entry: &'a mut Entry<'m>,
    interface: &'a mut Interface,
    scratch: &'a mut [u8],
    local: SocketAddr,
    peer: SocketAddr,
    now: Instant,
}

impl<'a, 'm> Guarded<'a, 'm> {
    /// `None` unless the entry is a TCP connection that has not ended.
    pub(in crate::net) fn new(
        interface: &'a mut Interface,
        scratch: &'a mut [u8],
        entry: &'a mut Entry<'m>,
        now: Instant,
    ) -> Option<Self> {
        let Key::Tcp { local, peer } = entry.key else {
            return None;
        };
        (entry.socket.tcp_state() != State::Closed).then_some(Self {
            entry,
            interface,
            scratch,
            local,
            peer,
            now,
        })
    }

    pub(in crate::net) fn state(&self) -> State {
        self.entry.socket.tcp_state()
    }

    fn socket(&mut self) -> &mut Socket<'m> {
        self.entry.socket.tcp()
    }

    /// Polling a socket whose address has gone would discard what it has received.
    pub(in crate::net) fn has_lost_its_address(&self) -> bool {
        !self.interface.has_ip_addr(self.local.ip())
    }

    /// Gives a listening socket its SYN. `number` is that of our own.
    pub(in crate::net) fn accept(
        &mut self,
        packet: &[u8],
        syn: &TcpRepr<'_>,
        number: TcpSeqNumber,
    ) {
        let interface = &mut isn::interface_that_draws(number, self.now);
        let (set, mut token) = (&mut self.entry.socket.set, NO_TOKEN);
        super::deliver(interface, set, self.now, packet, &mut token, &mut |_| {});
        self.entry.sequences.on_syn(syn);
    }

    /// Takes a packet, whose TCP part is `segment`.
    pub(in crate::net) fn receive(
        &mut self,
        packet: &[u8],
        segment: &TcpRepr<'_>,
        token: &mut Option<impl TxToken>,
    ) -> Heard {
        let (state, sequences) = (self.state(), &self.entry.sequences);
        let before = (sequences.snd_una, sequences.rcv_nxt);
        let alive = match state {
            // A SYN that came before ours had left would meet a window of 0, and smoltcp's
            // arithmetic would panic. Nothing else can be an answer yet.
            _ if !sequences.syn_sent && segment.control != TcpControl::Rst => false,
            State::SynSent => {
                self.deliver(packet, token);
                let answered = self.state() != State::SynSent;
                if answered {
                    self.entry.sequences.on_syn(segment);
                }
                answered
            }
            _ => self.receive_synchronized(packet, segment, token),
        };
        // A reset in the handshake leaves the socket listening, with the old peer's numbers.
        if self.state() == State::Listen {
            self.socket().abort();
        }
        self.stop_needless_probes();
        let shook_hands =
            matches!(state, State::SynSent | State::SynReceived) && self.state() != state;
        let sequences = &mut self.entry.sequences;
        let took = sequences.snd_una != before.0 || shook_hands;
        if took {
            let snd_una = sequences.snd_una;
            let is_single = distance(before.0, snd_una) <= sequences.segment_bytes as i32;
            sequences.recovery.on_progress(snd_una, is_single, self.now);
        }
        if alive && sequences.shows_a_hole(segment) {
            sequences.recovery.on_hole(self.now);
        }
        Heard {
            alive,
            took,
            gave: sequences.rcv_nxt != before.1,
        }
    }

    /// True if the segment is believable.
    fn receive_synchronized(
        &mut self,
        packet: &[u8],
        segment: &TcpRepr<'_>,
        token: &mut Option<impl TxToken>,
    ) -> bool {
        let in_handshake = self.state() == State::SynReceived;
        let free = (self.socket().recv_capacity() - self.socket().recv_queue()) as i32;
        let sequences = &self.entry.sequences;
        let offset = distance(sequences.rcv_nxt, segment.seq_number);
        // After a FIN at its edge smoltcp's window is of length -1, and seems to hold the numbers
        // half the sequence space away, on which it panics.
        let is_near = (-WINDOW_MAX..=free).contains(&offset);
        let ack = match (segment.control, segment.ack_number) {
            (TcpControl::Rst, _) if is_near => {
                self.deliver(packet, token);
                return false;
            }
            (TcpControl::Rst, _) => return false,
            // smoltcp ignores a SYN inside the window, so its restarted sender would never learn.
            (TcpControl::Syn, ack) if ack.is_some() || !in_handshake => {
                self.challenge(token);
                return false;
            }
            (_, None) => return false,
            (_, Some(ack)) => ack,
        };
        let (acked, flight) = (distance(sequences.snd_una, ack), sequences.flight());
        let whole = Forged {
            control: TcpControl::None,
            seq: segment.seq_number,
            ack,
            window: segment.window_len,
            payload: segment.payload,
        };
        let bare = Forged {
            seq: sequences.rcv_nxt,
            payload: &[],
            ..whole
        };
        if in_handshake && acked != 0 {
            self.forge(bare, token); // For smoltcp to answer with a reset.
            return false;
        }
        // smoltcp accepts an acknowledgement of anything in its buffer, sent or not.
        if !is_near || acked > flight {
            self.challenge(token);
            return false;
        }
        if acked < 0 {
            return false;
        }

        let len = segment.payload.len() as i32;
        let is_current = offset >= 0 || offset + len > 0;
        if is_current {
            self.acknowledge_in_steps(bare, acked as usize);
        }
        // smoltcp scales the window of its own SYN, and so takes more than its buffer holds. It
        // also takes data that follows a FIN.
        let room = match self.entry.sequences.fin_received {
            true => 0,
            false => free,
        };
        let fitting = len.min(room - offset).max(0) as usize;
        let has_fin = segment.control == TcpControl::Fin;
        if len == 0 && offset > 0 {
            self.forge(bare, token); // smoltcp refuses one at the very edge of the window.
        } else if fitting == segment.payload.len() && !has_fin {
            self.deliver(packet, token);
        } else if fitting > 0 {
            let payload = &segment.payload[..fitting];
            self.forge(Forged { payload, ..whole }, token);
        } else if len > 0 || offset < 0 {
            self.draw_acknowledgement(token, &mut |_| {});
        }
        // smoltcp honours the FIN of a segment that it has trimmed. Alone, a FIN must be next.
        let (end, sequences) = (whole.seq + whole.payload.len(), &self.entry.sequences);
        if has_fin && end == sequences.rcv_nxt && !sequences.fin_received {
            let (control, seq) = (TcpControl::Fin, end);
            self.forge(
                Forged {
                    control,
                    seq,
                    ..bare
                },
                token,
            );
        }
        let sequences = &mut self.entry.sequences;
        if is_current && sequences.snd_una == ack {
            sequences.snd_wnd = usize::from(segment.window_len) << sequences.snd_wnd_shift;
        }
        true
    }

    /// smoltcp widens its congestion window once for each acknowledgement, however much that
    /// covers. Against a peer that acknowledges whole batches, as Linux and this node do, slow
    /// start would be linear. So count bytes (RFC 3465), while that window is what limits us.
    fn acknowledge_in_steps(&mut self, last: Forged<'_>, acked: usize) {
        let sequences = &self.entry.sequences;
        if !sequences.held_back {
            return;
        }
        let (start, step) = (sequences.snd_una, sequences.segment_bytes);
        for bytes in (step..acked).step_by(step).take(ACK_STEPS_MAX) {
            let ack = start + bytes;
            self.forge_quietly(Forged { ack, ..last });
        }
    }

    /// smoltcp's timer for window probes outlives the data that it was for. It then keeps a lost
    /// FIN from being sent again, and in FIN-WAIT-2 it fires without pause. An open window stops it.
    fn stop_needless_probes(&mut self) {
        let closing = matches!(
            self.state(),
            State::FinWait1 | State::FinWait2 | State::Closing
        );
        if closing && self.entry.sequences.snd_wnd == 0 && self.socket().send_queue() == 0 {
            self.forge_quietly(self.repeated(1));
        }
    }

    /// Lets the socket send one segment. True if that used up `token`.
    pub(in crate::net) fn send_one(&mut self, token: &mut Option<impl TxToken>) -> bool {
        if self.time_wait_is_over() {
            return false;
        }
        let (sequences, socket) = (&mut self.entry.sequences, &mut self.entry.socket);
        if sequences.close_wanted {
            sequences.close(socket.tcp());
        }
        let tap = &mut |packet: &mut [u8]| sequences.on_sent(packet, self.now);
        super::send_one(self.interface, &mut socket.set, self.now, token, tap)
    }

    /// The caller must end it: smoltcp would discard what the application has yet to read.
    pub(in crate::net) fn time_wait_is_over(&mut self) -> bool {
        let now = self.now;
        self.state() == State::TimeWait
            && (self.due()).is_some_and(|due| due != Instant::ZERO && due <= now)
    }

    /// When the socket next has something to do.
    pub(in crate::net) fn due(&mut self) -> Option<Instant> {
        super::due(self.interface, &self.entry.socket.set, self.now)
    }

    /// smoltcp stops all its timers, with data unacknowledged, if the peer's window closes over
    /// that data or a fast retransmission finds the link full. True if it had to be restarted.
    pub(in crate::net) fn restart_if_stalled(&mut self) -> bool {
        if self.socket().send_queue() == 0 || self.due().is_some() {
            return false;
        }
        self.retransmit_afresh(self.entry.sequences.snd_wnd);
        true
    }

    /// Starts a fast retransmission, unless the oldest segment has had one. smoltcp then takes the
    /// peer's window to be `window_bytes`, until the peer says otherwise.
    fn retransmit(&mut self, window_bytes: usize) {
        if let window @ 1.. = self.entry.sequences.window_for(window_bytes) {
            (0..=DUPLICATES).for_each(|_| self.forge_quietly(self.repeated(window)));
        }
    }

    /// The same, even if it has had one.
    fn retransmit_afresh(&mut self, window_bytes: usize) {
        // A closed window starts the probes, and clears the count of duplicates.
        self.forge_quietly(self.repeated(0));
        self.retransmit(window_bytes);
    }

    fn loss(&self) -> Option<(Instant, Cause)> {
        let (sequences, queued) = (&self.entry.sequences, self.entry.socket.tcp_send_queue());
        let (flight, segment_bytes) = (sequences.flight() as usize, sequences.segment_bytes);
        // smoltcp's fast retransmission takes no notice of the window.
        let window = usize::from(sequences.window_for(usize::MAX)) << sequences.snd_wnd_shift;
        let can_resend = flight > 0 && queued.min(segment_bytes) <= window;
        can_resend.then(|| sequences.recovery.due(flight <= segment_bytes))?
    }

    /// When the oldest segment will count as lost.
    pub(in crate::net) fn loss_due(&self) -> Option<Instant> {
        Some(self.loss()?.0)
    }

    /// If the oldest segment counts as lost, has it sent again: a lone FIN with `token`, and data
    /// by the next [`Self::send_one`].
    pub(in crate::net) fn repair_loss(&mut self, token: &mut Option<impl TxToken>) {
        let Some((_, cause)) = self.loss().filter(|&(due, _)| due <= self.now) else {
            return;
        };
        let sequences = &mut self.entry.sequences;
        sequences
            .recovery
            .on_due(cause, sequences.snd_max, self.now);
        let (window, flight) = (sequences.snd_wnd, sequences.flight() as usize);
        match cause {
            _ if self.socket().send_queue() == 0 => self.probe(token),
            Cause::Hole => self.retransmit(window),
            // Each duplicate would let out a new segment, though none has left the network.
            Cause::Silence => self.retransmit_afresh(flight),
        }
    }

    /// Call when the socket has sent all that it will for now.
    pub(in crate::net) fn end_turn(&mut self) {
        let (queued, sequences) = (self.socket().send_queue(), &mut self.entry.sequences);
        sequences.held_back = (sequences.flight() as usize) < queued.min(sequences.snd_wnd);
    }

    /// smoltcp's fast retransmission sends only data, and then stops the timer that would have
    /// sent a lone FIN again. [`Self::probe`] sends it.
    pub(in crate::net) fn has_forgotten_its_fin(&mut self) -> bool {
        self.awaits_only_its_fin() && self.due().is_none()
    }

    fn awaits_only_its_fin(&mut self) -> bool {
        matches!(
            self.state(),
            State::FinWait1 | State::Closing | State::LastAck
        ) && self.socket().send_queue() == 0
            && self.entry.sequences.flight() == 1
    }

    /// Sends a segment that the peer must answer: our FIN if only that is unacknowledged, or else
    /// a keep-alive. smoltcp's own carries a made-up byte, which can land on data that was lost.
    pub(in crate::net) fn probe(&mut self, token: &mut Option<impl TxToken>) {
        let (is_fin, snd_una) = (self.awaits_only_its_fin(), self.entry.sequences.snd_una);
        self.draw_acknowledgement(token, &mut |packet| {
            if let Some(mut tcp) = segment_in(packet) {
                tcp.set_fin(is_fin);
                tcp.set_seq_number(if is_fin { snd_una } else { snd_una - 1 });
            }
        });
    }

    /// Ends the connection, and tells the peer if `token` allows.
    pub(in crate::net) fn reset(&mut self, token: &mut Option<impl TxToken>) {
        let tell = self.socket().is_active() && !self.has_lost_its_address();
        self.socket().abort();
        if tell {
            self.send_one(token);
        }
    }

    /// The peer's last acknowledgement again, with this window.
    fn repeated(&self, window: u16) -> Forged<'static> {
        Forged {
            control: TcpControl::None,
            seq: self.entry.sequences.rcv_nxt,
            ack: self.entry.sequences.snd_una,
            window,
            payload: &[],
        }
    }

    /// Has the socket say where it stands, at most once a second (RFC 5961).
    fn challenge(&mut self, token: &mut Option<impl TxToken>) {
        let mut keep_alive = self.repeated(0);
        keep_alive.seq = keep_alive.seq - 1;
        self.forge(keep_alive, token);
    }

    /// Has the socket say where it stands, as it always does to a byte that it already has.
    fn draw_acknowledgement(&mut self, token: &mut Option<impl TxToken>, edit: super::Tap<'_>) {
        let mut old_byte = self.repeated(0);
        (old_byte.seq, old_byte.payload) = (old_byte.seq - 1, &[0]);
        let len = self.write(old_byte);
        let packet = &self.scratch[..len];
        deliver(self.interface, self.entry, self.now, packet, token, edit);
    }

    fn forge_quietly(&mut self, segment: Forged<'_>) {
        let mut token = NO_TOKEN;
        self.forge(segment, &mut token);
    }

    fn forge(&mut self, segment: Forged<'_>, token: &mut Option<impl TxToken>) {
        let len = self.write(segment);
        let (packet, edit) = (&self.scratch[..len], &mut |_: &mut [u8]| {});
        deliver(self.interface, self.entry, self.now, packet, token, edit);
    }

    fn deliver(&mut self, packet: &[u8], token: &mut Option<impl TxToken>) {
        let edit = &mut |_: &mut [u8]| {};
        deliver(self.interface, self.entry, self.now, packet, token, edit);
    }

    /// Writes a packet to the scratch buffer, and returns its length.
    fn write(&mut self, segment: Forged<'_>) -> usize {
        let tcp = TcpRepr {
            src_port: self.peer.port(),
            dst_port: self.local.port(),
            control: segment.control,
            seq_number: segment.seq,
            ack_number: Some(segment.ack),
            window_len: segment.window,
            window_scale: None,
            max_seg_size: None,
            sack_permitted: false,
            sack_ranges: [None; 3],
            timestamp: None,
            payload: segment.payload,
        };
        let (from, to) = (self.peer.ip().into(), self.local.ip().into());
        let ip = IpRepr::new(from, to, IpProtocol::Tcp, tcp.buffer_len(), HOP_LIMIT);
        let (header, rest) = self.scratch[..ip.buffer_len()].split_at_mut(ip.header_len());
        let checksums = &ChecksumCapabilities::ignored();
        ip.emit(header, checksums);
        tcp.emit(&mut TcpPacket::new_unchecked(rest), &from, &to, checksums);
        ip.buffer_len()
    }
}

/// Gives the socket a packet, and learns from its buffers what it made of that.
fn deliver(
    interface: &mut Interface,
    entry: &mut Entry<'_>,
    now: Instant,
    packet: &[u8],
    token: &mut Option<impl TxToken>,
    edit: super::Tap<'_>,
) {
    let (sequences, socket) = (&mut entry.sequences, &mut entry.socket);
    let (received, unacknowledged) = (socket.tcp().recv_queue(), socket.tcp().send_queue());
    let tap = &mut |packet: &mut [u8]| {
        sequences.on_sent(packet, now);
        edit(packet);
    };
    super::deliver(interface, &mut socket.set, now, packet, token, tap);
    let socket = socket.tcp();
    sequences.rcv_nxt += socket.recv_queue() - received;
    sequences.snd_una += unacknowledged - socket.send_queue();
    let state = socket.state();
    if matches!(state, State::FinWait2 | State::TimeWait) {
        sequences.snd_una = sequences.snd_max;
    }
    if matches!(state, State::CloseWait | State::Closing | State::TimeWait)
        && !sequences.fin_received
    {
        sequences.fin_received = true;
        sequences.rcv_nxt += 1;
    }
}
