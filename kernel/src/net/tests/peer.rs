//! A TCP peer whose every segment the test writes. It stands in for side 0 of a [`Pair`].

use core::net::IpAddr;
use core::ops::Range;
use std::vec;
use std::vec::Vec;

use smoltcp::phy::ChecksumCapabilities;
pub(super) use smoltcp::wire::TcpControl::{Fin, None as Plain, Rst, Syn};
use smoltcp::wire::{IpProtocol, IpRepr, Ipv4Packet, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber};

use super::pair::{Pair, V4};
use crate::net::TcpStream;

pub(super) const MSS: usize = 2000;
/// Close to the wrap of sequence numbers.
const FIRST: TcpSeqNumber = TcpSeqNumber(-1000);

pub(super) fn ip_packet(from: IpAddr, to: IpAddr, protocol: IpProtocol, body: &[u8]) -> Vec<u8> {
    let ip = IpRepr::new(from.into(), to.into(), protocol, body.len(), 64);
    let mut packet = vec![0; ip.header_len()];
    ip.emit(&mut packet[..], &ChecksumCapabilities::ignored());
    packet.extend(body);
    packet
}

/// A segment from the node. Positions count from the first byte of each stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Heard {
    pub(super) control: TcpControl,
    pub(super) at: i32,
    pub(super) bytes: usize,
    pub(super) ack: i32,
}

pub(super) struct Peer<'p> {
    pair: &'p Pair,
    port: u16,
    pub(super) node_port: u16,
    /// The number of our first byte, and of the node's.
    pub(super) first: TcpSeqNumber,
    pub(super) node_first: TcpSeqNumber,
    /// What our segments acknowledge and offer.
    pub(super) ack: Option<i32>,
    pub(super) window: u16,
    pub(super) window_scale: u8,
    /// What they acknowledge selectively.
    pub(super) beyond: Option<Range<usize>>,
}

impl<'p> Peer<'p> {
    pub(super) fn new(pair: &'p Pair, port: u16, node_port: u16) -> Self {
        pair.wires.borrow_mut()[0].played = true;
        Self {
            pair,
            port,
            node_port,
            first: FIRST,
            node_first: TcpSeqNumber(0),
            ack: None,
            window: 60_000,
            window_scale: 0,
            beyond: None,
        }
    }

    /// A connection that an application on the node has accepted. The node has sent only its SYN.
    pub(super) fn accepted(pair: &'p Pair) -> (Self, TcpStream<'static>) {
        let listener = pair.sockets(1).tcp_listen(80).unwrap();
        let mut peer = Self::new(pair, 2000, 80);
        assert!(peer.knock());
        peer.send(Plain, 0, &[]);
        (peer, pair.run(listener.accept()).unwrap())
    }

    /// Sends a SYN, and says whether the node answered with its own.
    pub(super) fn knock(&mut self) -> bool {
        self.ack = None;
        self.send(Syn, -1, &[]);
        self.hear().iter().any(|heard| heard.control == Syn)
    }

    /// Queues a segment. The node takes all that are queued in one batch.
    pub(super) fn send(&self, control: TcpControl, at: i32, payload: &[u8]) {
        let after = |first: TcpSeqNumber, at| TcpSeqNumber(first.0.wrapping_add(at));
        let number = |at| (self.node_first + at).0.cast_unsigned();
        let block = (self.beyond.as_ref()).map(|block| (number(block.start), number(block.end)));
        let repr = TcpRepr {
            src_port: self.port,
            dst_port: self.node_port,
            control,
            seq_number: after(self.first, at),
            ack_number: self.ack.map(|ack| after(self.node_first, ack)),
            window_len: self.window,
            window_scale: (control == Syn).then_some(self.window_scale),
            max_seg_size: (control == Syn).then_some(MSS as u16),
            sack_permitted: false,
            sack_ranges: [block, None, None],
            timestamp: None,
            payload,
        };
        let mut body = vec![0; repr.buffer_len()];
        let (from, to, sums) = (V4[0].into(), V4[1].into(), ChecksumCapabilities::ignored());
        repr.emit(&mut TcpPacket::new_unchecked(&mut body), &from, &to, &sums);
        let packet = ip_packet(V4[0], V4[1], IpProtocol::Tcp, &body);
        self.pair.wires.borrow_mut()[1].incoming.push_back(packet);
    }

    /// Sends `data` from its start, waiting for the node after each segment.
    pub(super) fn stream(&mut self, data: &[u8]) {
        for (index, part) in data.chunks(32_768).enumerate() {
            self.send(Plain, index as i32 * 32_768, part);
            self.hear();
        }
    }

    pub(super) fn acknowledge(&mut self, ack: usize, window: u16) {
        (self.ack, self.window) = (Some(ack as i32), window);
        self.send(Plain, 0, &[]);
    }

    /// What the node has sent to this peer since the last call. A SYN is acknowledged from now on.
    pub(super) fn hear(&mut self) -> Vec<Heard> {
        self.pair.settle();
        let packets = core::mem::take(&mut self.pair.wires.borrow_mut()[0].incoming);
        let mut all = Vec::new();
        for packet in &packets {
            let tcp = TcpPacket::new_unchecked(Ipv4Packet::new_unchecked(&packet[..]).payload());
            if tcp.dst_port() != self.port {
                continue;
            }
            if tcp.syn() {
                (self.node_first, self.ack) = (tcp.seq_number() + 1, Some(0));
                self.node_port = tcp.src_port();
            }
            let flags = [(tcp.syn(), Syn), (tcp.fin(), Fin), (tcp.rst(), Rst)];
            all.push(Heard {
                control: flags
                    .iter()
                    .find(|flag| flag.0)
                    .map_or(Plain, |flag| flag.1),
                at: tcp.seq_number().0.wrapping_sub(self.node_first.0),
                bytes: tcp.payload().len(),
                ack: tcp.ack_number().0.wrapping_sub(self.first.0),
            });
        }
        all
    }

    pub(super) fn bytes_heard(&mut self) -> usize {
        self.hear().iter().map(|heard| heard.bytes).sum()
    }
}
