//! Entry points for the fuzz targets and the seeded tests. Each takes any bytes as a script for an
//! application, its peers and the link between them, and runs it on the IP layer at the firmware's
//! own buffer sizes.
//!
//! It panics if the layer does, if a byte arrives wrong or a stream ends early, if the layer spins or
//! stalls, or if anything is still held after the script.

/// Prints what happens, while a test replays a script that has failed.
macro_rules! trace {
    ($($text:tt)*) => {
        if $crate::net::fuzz::TRACING.get() {
            std::println!($($text)*);
        }
    };
}

mod connection;
mod datagrams;
mod input;
mod node;
mod packet;
mod peer;
mod ranges;
mod stranger;
mod tcp;
#[cfg(test)]
mod tests;

use core::cell::Cell;
use std::boxed::Box;
use std::vec;
use std::vec::Vec;

use ironband_hca::{Arena, Duration, Instant};
use smoltcp::wire::IpProtocol;

use super::{Limits, TcpListener};
use connection::Connection;
use datagrams::Datagrams;
use input::{Input, STEP_BYTES};
use node::Node;
use packet::{NODE, PEER, Packet};

/// Few enough for a short script to fill the pool, and to use a socket again.
const TCP_SOCKETS: usize = 6;
const ARENA_BYTES: usize = 24 << 20;
const STEPS_MAX: usize = 256;
/// Enough to empty every send buffer in the smallest segments.
const BUSY_ROUNDS_MAX: usize = 5000;
/// Timers in a row that may send nothing. Reports for groups are polled for.
const IDLE_ROUNDS_MAX: usize = 200;
/// By then the layer has given up on every silent peer.
const PATIENCE_MAX: Duration = Duration::from_secs(4 * 3600);

std::thread_local! {
    static TRACING: Cell<bool> = const { Cell::new(false) };
}

/// Whole TCP connections, among a little other traffic.
pub fn tcp(data: &[u8]) {
    run(data, Mix::TCP, &mut Reached::default());
}

/// UDP, ICMP and damaged packets, among a few connections.
pub fn datagrams(data: &[u8]) {
    run(data, Mix::DATAGRAMS, &mut Reached::default());
}

/// How many steps in 32 are of each kind. The rest concern time and the link.
#[derive(Clone, Copy)]
struct Mix {
    tcp: usize,
    datagrams: usize,
    stranger: usize,
}

impl Mix {
    const TCP: Self = Self {
        tcp: 27,
        datagrams: 0,
        stranger: 1,
    };
    const DATAGRAMS: Self = Self {
        tcp: 4,
        datagrams: 15,
        stranger: 10,
    };
}

/// A state that only a script which gets far can reach.
#[derive(Clone, Copy, Debug)]
enum Mark {
    Accepted,
    Connected,
    ScaledWindow,
    ReceiveBufferFull,
    SendBufferFull,
    PeerSequenceWrapped,
    OwnSequenceWrapped,
    CleanEnd,
    Delivered,
    Echoed,
    PoolFull,
    ErrorQuoted,
    DatagramRead,
    DatagramSent,
    PingRead,
}

/// A bit for each [`Mark`].
#[derive(Clone, Copy, Default)]
struct Reached(u32);

impl Reached {
    fn note(&mut self, mark: Mark, is_reached: bool) {
        self.0 |= u32::from(is_reached) << mark as u32;
    }
}

/// What the peers do while the node runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Peers {
    Silent,
    /// They acknowledge what they are sent.
    Answering,
}

struct World<'m> {
    node: Node<'m>,
    /// Which of its addresses the node has.
    held: [bool; 3],
    buffer_bytes: usize,
    connections: Vec<Connection<'m>>,
    listener: Option<TcpListener<'m>>,
    datagrams: Datagrams<'m>,
    /// The start of the last packet that the node sent.
    quote: Vec<u8>,
    /// What the application reads into.
    scratch: Vec<u8>,
    reached: &'m mut Reached,
}

/// The first step sets the scene and chooses the ending.
fn run(data: &[u8], mix: Mix, reached: &mut Reached) {
    let mut steps = data.chunks(STEP_BYTES).take(STEPS_MAX).map(Input);
    let mut scene = steps.next().unwrap_or(Input(&[]));
    let limits = Limits {
        tcp_sockets: TCP_SOCKETS,
        // Datagram mode, or connected mode.
        tcp_buffer_bytes: Limits::DEFAULT.tcp_buffer_bytes * scene.pick(&[1, 1, 4]),
        udp_sockets: datagrams::UDP_PORTS.len(),
        ..Limits::DEFAULT
    };
    trace!("{limits:?}");
    let mut memory = Box::new_uninit_slice(ARENA_BYTES);
    let node = Node::new(&mut Arena::new(&mut memory), &limits, scene.word().into());
    let mut world = World {
        listener: node.sockets().tcp_listen(tcp::LISTENER_PORT).ok(),
        node,
        held: [true; 3],
        buffer_bytes: limits.tcp_buffer_bytes,
        connections: Vec::new(),
        datagrams: Datagrams::default(),
        quote: Vec::new(),
        scratch: vec![0; 1 << 20],
        reached,
    };
    world.bind_sockets();
    steps.for_each(|mut input| world.step(mix, &mut input));
    world.end(&mut scene);
}

impl World<'_> {
    fn step(&mut self, mix: Mix, input: &mut Input<'_>) {
        let (kind, pace) = (input.below(32), input.below(8));
        if kind < mix.tcp {
            self.tcp_step(input);
        } else if kind < mix.tcp + mix.datagrams {
            self.datagram_step(input);
        } else if kind < mix.tcp + mix.datagrams + mix.stranger {
            self.stranger_step(input);
        } else {
            self.link_step(input);
        }
        match pace {
            0..4 => self.settle(Peers::Silent),
            4 => self.settle(Peers::Answering),
            5 => _ = self.round(Instant::ZERO, Peers::Silent),
            // The next step's packets arrive in the same batch.
            _ => {}
        }
    }

    fn link_step(&mut self, input: &mut Input<'_>) {
        let span = input.pick(&[1, 200, 1000, 1100, 3000, 11_000, 16_000, 61_000, 400_000]);
        let span = Duration::from_millis(span);
        match input.below(16) {
            0..6 => self.wait(span, Peers::Answering),
            6..10 => self.wait(span, Peers::Silent),
            10 => self.jump(span.times(input.pick(&[1, 1, 1, 1000]))),
            11 => {
                let held = [0, 1, 2].map(|_| input.one_in(2));
                self.set_addresses(held);
                for connection in &mut self.connections {
                    let own = connection.peer.identity.node.ip();
                    connection.excused |= (0..3).any(|index| NODE[index] == own && !held[index]);
                }
            }
            12 | 13 => self.node.set_room(Some(input.pick(&[0, 0, 1, 2, 5, 20]))),
            _ => self.mend_link(),
        }
    }

    fn set_addresses(&mut self, held: [bool; 3]) {
        trace!("addresses held: {held:?}");
        self.held = held;
        self.node.set_addresses(held);
    }

    fn mend_link(&mut self) {
        self.set_addresses([true; 3]);
        self.node.set_room(None);
    }

    fn end(&mut self, scene: &mut Input<'_>) {
        let ending = scene.below(8);
        trace!("ending {ending}");
        if ending < 6 {
            self.mend_link();
            self.settle(Peers::Silent);
            self.conclude_datagrams();
            self.conclude_connections(ending >= 3);
        } else if ending == 6 {
            self.connections
                .iter_mut()
                .for_each(Connection::on_shutdown);
            self.node.close_all();
            self.settle(Peers::Answering);
            self.node.shut_down();
            for connection in &mut self.connections {
                connection.read(&mut self.scratch, self.reached);
            }
        }
        // Everything is dropped, and the peers are never heard again.
        self.connections
            .iter_mut()
            .for_each(Connection::drop_stream);
        self.listener = None;
        self.datagrams.drop_sockets();
        self.node.set_room(None);
        self.wait(PATIENCE_MAX, Peers::Silent);
        self.node.assert_idle();
    }

    /// True if the node sent anything.
    fn round(&mut self, time: Instant, peers: Peers) -> bool {
        let sent = self.node.round(time);
        trace!("round at {} us", self.node.now().as_micros());
        sent.iter().for_each(|bytes| self.on_packet(bytes));
        for connection in &mut self.connections {
            connection.poll_connect(self.reached);
            if peers == Peers::Answering && !connection.superseded {
                connection.peer.answer(&mut self.node.wire);
            }
        }
        !sent.is_empty()
    }

    fn on_packet(&mut self, bytes: &[u8]) {
        let packet = Packet::parse(bytes);
        let (source, destination) = (packet.source, packet.destination);
        // A report for a group may be sent before there is an address (RFC 3590).
        let is_report = source.is_unspecified() && destination.is_multicast();
        assert!(
            NODE.contains(&source) || is_report,
            "the node sends from a foreign address"
        );
        assert!(!destination.is_unspecified(), "the node sends to nobody");
        if !PEER.contains(&destination) {
            return;
        }
        self.quote.clear();
        self.quote.extend(&bytes[..bytes.len().min(128)]);
        match packet.protocol {
            IpProtocol::Tcp => self.on_tcp(&packet),
            IpProtocol::Udp => self.on_udp(&packet),
            IpProtocol::Icmp | IpProtocol::Icmpv6 => self.on_icmp(&packet),
            other => panic!("the node sends {other}"),
        }
    }

    /// Runs rounds until the node has nothing to do at once.
    fn settle(&mut self, peers: Peers) {
        for _ in 0..BUSY_ROUNDS_MAX {
            if self
                .node
                .next_round()
                .is_none_or(|due| due > self.node.now())
            {
                return;
            }
            self.round(Instant::ZERO, peers);
        }
        panic!("the node spins");
    }

    /// Lets time pass, with a round for each timer.
    fn wait(&mut self, span: Duration, peers: Peers) {
        if self.node.wire.room.is_some() {
            return self.jump(span);
        }
        trace!("{} ms pass, with peers {peers:?}", span.as_millis());
        let is_silent = peers == Peers::Silent;
        (self.connections.iter_mut()).for_each(|connection| connection.on_wait(span, is_silent));
        let (end, mut idle_rounds) = (self.node.now() + span, 0);
        loop {
            self.settle(peers);
            let Some(due) = self.node.next_round().filter(|&due| due < end) else {
                break;
            };
            idle_rounds = if self.round(due, peers) {
                0
            } else {
                idle_rounds + 1
            };
            assert!(
                idle_rounds < IDLE_ROUNDS_MAX,
                "the node keeps waking for nothing"
            );
        }
        self.round(end, peers);
    }

    /// Lets time pass with no round, as when a virtual machine is paused.
    fn jump(&mut self, span: Duration) {
        trace!("the clock jumps by {} ms", span.as_millis());
        (self.connections.iter_mut()).for_each(|connection| connection.on_wait(span, true));
        self.round(self.node.now() + span, Peers::Silent);
    }
}
