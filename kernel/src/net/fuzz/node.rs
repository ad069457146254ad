//! The IP layer under test, on a device in memory and in virtual time. Only this file of the
//! harness knows the layer's insides.

use core::cell::RefCell;
use core::net::{IpAddr, SocketAddr};
use core::pin::pin;
use core::task::{Context, Poll, Waker};
use std::collections::VecDeque;
use std::vec::Vec;
use std::{format, vec};

use ironband_hca::{Arena, Duration, Instant, Schedule};
use ironband_ipoib::Addresses;
use smoltcp::phy::{Device, DeviceCapabilities, TxToken};

use super::packet::{NODE, PACKET_BYTES_MAX};
use crate::net::in_memory::{Received, capabilities};
use crate::net::table::Key;
use crate::net::{Limits, Net, Sockets};

const OWNER: u64 = 1;
/// No two rounds share a reading of the clock.
const ROUND_TIME: Duration = Duration::from_micros(10);

#[derive(Default)]
pub(super) struct Wire {
    pub(super) incoming: VecDeque<Vec<u8>>,
    outgoing: Vec<Vec<u8>>,
    /// If set, it takes this many more packets and then only replies, as a send queue that fills.
    pub(super) room: Option<usize>,
}

impl TxToken for &mut Wire {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        assert!(len <= PACKET_BYTES_MAX, "a packet is over the device's MTU");
        self.room = self.room.map(|room| room.saturating_sub(1));
        write(self.outgoing.push_mut(vec![0; len]))
    }
}

impl Device for Wire {
    type RxToken<'a> = Received;
    type TxToken<'a> = &'a mut Wire;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(Received, &mut Wire)> {
        Some((Received(self.incoming.pop_front()?), self))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<&mut Wire> {
        (self.room != Some(0)).then_some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        capabilities(PACKET_BYTES_MAX)
    }
}

pub(super) struct Node<'m> {
    net: &'m RefCell<Net<'m>>,
    schedule: &'m Schedule,
    pub(super) wire: Wire,
}

impl<'m> Node<'m> {
    pub(super) fn new(arena: &mut Arena<'m>, limits: &Limits, seed: u64) -> Self {
        let mut wire = Wire::default();
        let net = Net::new(arena, &mut wire, limits, seed, Instant::ZERO).unwrap();
        let node = Self {
            net: arena.place("the IP layer", RefCell::new(net)).unwrap(),
            schedule: arena.place("the schedule", Schedule::new()).unwrap(),
            wire,
        };
        node.set_addresses([true; 3]);
        node
    }

    pub(super) fn sockets(&self) -> Sockets<'m> {
        Sockets::new(self.net, self.schedule.task(), OWNER)
    }

    /// Which of [`NODE`] it has.
    pub(super) fn set_addresses(&self, held: [bool; 3]) {
        let mut addresses = Addresses::default();
        let cidr = |index: usize, prefix| format!("{}/{prefix}", NODE[index]);
        addresses.ipv4 = cidr(0, 24).parse().ok().filter(|_| held[0]);
        addresses.link_local = cidr(1, 64).parse().ok().filter(|_| held[1]);
        addresses.ipv6 = cidr(2, 64).parse().ok().filter(|_| held[2]);
        self.net.borrow_mut().set_addresses(addresses);
        self.schedule.poll_again();
    }

    pub(super) fn set_membership(&self, group: IpAddr, member: bool) {
        let _ = self.net.borrow_mut().set_membership(group, member);
        self.schedule.poll_again();
    }

    pub(super) fn set_room(&mut self, room: Option<usize>) {
        trace!("room on the link: {room:?}");
        self.wire.room = room;
        self.schedule.poll_again();
    }

    /// The first half of a shutdown, in which connections may still close in good order.
    pub(super) fn close_all(&self) {
        self.net.borrow_mut().close_all(self.now());
        self.schedule.poll_again();
    }

    pub(super) fn shut_down(&mut self) {
        self.net.borrow_mut().stop(self.now(), &mut self.wire);
        self.schedule.poll_again();
    }

    /// The port of the connection to `peer`, even before its SYN has left: a peer can guess it.
    pub(super) fn port_towards(&self, wanted: SocketAddr) -> Option<u16> {
        let net = self.net.borrow();
        let mut keys = net.table.entries.iter().map(|(_, entry)| entry.key);
        keys.find_map(|key| match key {
            Key::Tcp { local, peer } if peer == wanted => Some(local.port()),
            _ => None,
        })
    }

    pub(super) fn now(&self) -> Instant {
        self.schedule.now()
    }

    /// Rounds run only when one was asked for, so a missed wake-up shows as a stall.
    pub(super) fn next_round(&self) -> Option<Instant> {
        self.schedule.wake_at(self.net.borrow().deadline());
        match self.wire.incoming.is_empty() {
            true => self.schedule.next_round(),
            false => Some(Instant::ZERO),
        }
    }

    /// Runs the DPC at `time` or as soon after as can be, and returns what it sent.
    pub(super) fn round(&mut self, time: Instant) -> Vec<Vec<u8>> {
        let (mut net, now) = (self.net.borrow_mut(), time.max(self.now() + ROUND_TIME));
        self.schedule.begin(now);
        if net.poll(now, &mut self.wire) {
            self.schedule.poll_again();
        }
        core::mem::take(&mut self.wire.outgoing)
    }

    pub(super) fn assert_idle(&self) {
        self.net.borrow().census(&mut |pool| {
            assert!(pool.used == 0, "{} are still in use", pool.name);
        });
        assert!(self.next_round().is_none(), "a timer is still running");
    }
}

/// Tries a call once. Every socket call may be cancelled.
pub(super) fn attempt<T>(call: impl Future<Output = T>) -> Option<T> {
    match pin!(call).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}
