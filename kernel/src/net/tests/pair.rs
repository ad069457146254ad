//! Two IP layers joined by a wire, in virtual time.

use core::cell::RefCell;
use core::mem::MaybeUninit;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use core::pin::pin;
use core::task::{Context, Poll, Waker};
use std::boxed::Box;
use std::collections::VecDeque;
use std::vec::Vec;
use std::{format, vec};

use ironband_hca::Schedule;
use smoltcp::phy::{DeviceCapabilities, TxToken};

use crate::net::in_memory::{Received, capabilities};
use crate::net::*;

pub(super) const V4: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)),
];
pub(super) const V6: [IpAddr; 2] = [
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2)),
];
/// The buffers have the product's size, at which windows are scaled.
pub(super) const LIMITS: Limits = Limits {
    tcp_sockets: 8,
    tcp_buffer_bytes: 256 * 1024,
    udp_sockets: 4,
    ..Limits::DEFAULT
};
const WIRE_PACKETS_MAX: usize = 256;

#[derive(Default)]
pub(super) struct Wire {
    pub(super) incoming: VecDeque<Vec<u8>>,
    outgoing: Vec<Vec<u8>>,
    /// Takes nothing, as a full send queue does.
    pub(super) jammed: bool,
    /// Takes packets and loses them.
    pub(super) cut: bool,
    /// Its node does not run: the test plays that end.
    pub(super) played: bool,
    /// Every packet that got through.
    pub(super) log: Vec<Vec<u8>>,
}

impl TxToken for &mut Wire {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        write(self.outgoing.push_mut(vec![0xaa; length]))
    }
}

impl Device for Wire {
    type RxToken<'a> = Received;
    type TxToken<'a> = &'a mut Wire;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(Received, &mut Wire)> {
        Some((Received(self.incoming.pop_front()?), self))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<&mut Wire> {
        (!self.jammed && self.outgoing.len() < WIRE_PACKETS_MAX).then_some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        capabilities(IP_PACKET_BYTES_MAX)
    }
}

pub(super) struct Pair {
    pub(super) schedule: &'static Schedule,
    pub(super) nets: [&'static RefCell<Net<'static>>; 2],
    pub(super) wires: RefCell<[Wire; 2]>,
}

impl Pair {
    pub(super) fn new() -> Self {
        let mut arena = Arena::new(vec![MaybeUninit::uninit(); 16 << 20].leak());
        let nets = [0, 1].map(|side| {
            let wire = &mut Wire::default();
            let mut net = Net::new(&mut arena, wire, &LIMITS, side as u64, Instant::ZERO).unwrap();
            let mut addresses = Addresses::default();
            addresses.ipv4 = format!("{}/24", V4[side]).parse().ok();
            addresses.ipv6 = format!("{}/64", V6[side]).parse().ok();
            net.set_addresses(addresses);
            &*Box::leak(Box::new(RefCell::new(net)))
        });
        Self {
            schedule: Box::leak(Box::default()),
            nets,
            wires: RefCell::default(),
        }
    }

    pub(super) fn sockets(&self, side: usize) -> Sockets<'static> {
        Sockets::new(self.nets[side], self.schedule.task(), 1)
    }

    /// Runs rounds only when someone has asked for one, so a missed wake-up fails the test.
    pub(super) fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let (mut work, mut now) = (pin!(work), self.schedule.now());
        for _ in 0..100_000 {
            self.schedule.begin(now);
            (0..2).for_each(|side| self.step(side, now));
            if let Poll::Ready(output) = work.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                return output;
            }
            // As a node does, once its tasks have run.
            for side in (0..2).filter(|&side| !self.wires.borrow()[side].played) {
                self.schedule.wake_at(self.nets[side].borrow().deadline());
            }
            now = now.max(
                self.schedule
                    .next_round()
                    .expect("nothing is left to wait for"),
            );
        }
        panic!("the nodes spin");
    }

    fn step(&self, side: usize, now: Instant) {
        let (mut net, mut wires) = (self.nets[side].borrow_mut(), self.wires.borrow_mut());
        if wires[side].played {
            return;
        }
        let more = net.poll(now, &mut wires[side]);
        let mut sent = core::mem::take(&mut wires[side].outgoing);
        sent.retain(|_| !wires[side].cut);
        if more || !sent.is_empty() {
            self.schedule.poll_again();
        }
        wires[side].log.extend(sent.iter().cloned());
        wires[1 - side].incoming.extend(sent);
    }

    pub(super) fn sleep(&self, seconds: u64) {
        self.run(self.schedule.task().sleep(Duration::from_secs(seconds)));
    }

    /// Lets both nodes do all that needs no timer.
    pub(super) fn settle(&self) {
        self.run(self.schedule.task().sleep(Duration::from_micros(1)));
    }

    pub(super) fn cut(&self, cut: bool) {
        let mut wires = self.wires.borrow_mut();
        wires.iter_mut().for_each(|wire| wire.cut = cut);
    }

    /// What `work` comes to within `seconds`, if anything.
    pub(super) fn within<T>(&self, seconds: u64, work: impl Future<Output = T>) -> Option<T> {
        let task = self.schedule.task();
        self.run(task.timeout(Duration::from_secs(seconds), work))
            .ok()
    }

    pub(super) fn connect(&self, port: u16) -> Result<TcpStream<'static>, Error> {
        self.run(self.sockets(0).tcp_connect(SocketAddr::new(V4[1], port)))
    }

    /// The connecting end and the accepting end.
    pub(super) fn connection(&self) -> (TcpStream<'static>, TcpStream<'static>) {
        let listener = self.sockets(1).tcp_listen(80).unwrap();
        (
            self.connect(80).unwrap(),
            self.run(listener.accept()).unwrap(),
        )
    }

    pub(super) fn used(&self, side: usize) -> usize {
        let mut used = 0;
        self.nets[side]
            .borrow()
            .census(&mut |pool| used += pool.used);
        used
    }

    pub(super) fn counter(&self, side: usize, wanted: &str) -> u64 {
        let mut found = None;
        self.nets[side].borrow().counters(&mut |name, value| {
            found = found.or((name.strip_prefix("net.") == Some(wanted)).then_some(value));
        });
        found.expect(wanted)
    }
}
