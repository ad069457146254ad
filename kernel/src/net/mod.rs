//! TCP, UDP and ICMP sockets over IPoIB, and the echo and discard services.
//!
//! smoltcp runs the protocols. Each socket sits in a `SocketSet` of its own, and this module finds
//! the socket for a packet by a hash and the next to run by a timer heap. The cost of a packet
//! therefore does not grow with the number of sockets, and a TCP socket is taken from its pool only
//! when a SYN arrives.

mod client;
mod counters;
mod egress;
mod error;
mod groups;
mod headers;
mod icmp;
mod ingress;
mod services;
mod socket;
mod spares;
mod table;
mod tcp;
#[cfg(test)]
mod tests;
mod udp;

use core::net::Ipv4Addr;

use ironband_hca::{Arena, Duration, Instant, OutOfMemory, Random, Usage};
use ironband_ipoib::Ipoib;
use smoltcp::iface::{Config, Interface, SocketSet};
use smoltcp::phy::Device;
use smoltcp::wire::{HardwareAddress, IpCidr, Ipv4Cidr};

use counters::Counters;
pub use error::Error;
pub(crate) use icmp::IcmpSocket;
pub(crate) use socket::Sockets;
use table::Table;
pub use tcp::{TcpListener, TcpStream};
pub use udp::UdpSocket;

/// Keeps this module's random numbers apart from the other users of the platform's seed.
const RANDOM_STREAM: u64 = u64::from_be_bytes(*b"\0\0\0\0\0net");
/// A completion normally ends a wait for the send queue sooner.
const BLOCKED_RETRY: Duration = Duration::from_millis(50);

/// How many sockets there are, and how large.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// TCP connections. A quarter of them is kept from incoming connections that no application
    /// has accepted, those of the echo and discard services included.
    pub tcp_sockets: usize,
    /// The size of each connection's send buffer, and of its receive window. Both are four times
    /// as large in connected mode, where one segment can take 64 KiB.
    pub tcp_buffer_bytes: usize,
    /// TCP ports that applications listen on.
    pub tcp_listeners: usize,
    /// UDP ports that applications bind.
    pub udp_sockets: usize,
    /// The size of a UDP or ICMP socket's queue in each direction, and so of the largest datagram.
    pub datagram_buffer_bytes: usize,
}

impl Limits {
    /// The limits of the stock firmware.
    pub const DEFAULT: Self = Self {
        tcp_sockets: 8,
        tcp_buffer_bytes: 96 * 1024,
        tcp_listeners: 4,
        udp_sockets: 4,
        datagram_buffer_bytes: 64 * 1024,
    };
}

impl Default for Limits {
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// The IP layer of a node. The DPC steps it; tasks reach it through [`Sockets`].
pub(crate) struct Net<'m> {
    interface: Interface,
    /// The interface's IPv4 address and its subnet's broadcast address, which every packet needs.
    ipv4: Option<Ipv4Addr>,
    broadcast: Option<Ipv4Addr>,
    table: Table<'m>,
    /// For packets that belong to no socket, which smoltcp answers or refuses by itself.
    no_sockets: SocketSet<'m>,
    memberships: groups::Memberships,
    reports: egress::Reports,
    /// The link's generation when its addresses were last copied.
    generation: Option<u32>,
    /// Set while the link has no room for what a socket wants to send.
    blocked_until: Option<Instant>,
    stopped: bool,
    random: Random,
    counters: Counters,
}

impl<'m> Net<'m> {
    #[inline(never)]
    pub(crate) fn new(
        arena: &mut Arena<'m>,
        device: &mut impl Device,
        limits: &Limits,
        seed: u64,
        now: Instant,
    ) -> Result<Self, OutOfMemory> {
        let mut random = Random::new(seed, RANDOM_STREAM);
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = random.next_u64();
        Ok(Self {
            interface: Interface::new(config, device, smoltcp_time(now)),
            ipv4: None,
            broadcast: None,
            table: Table::new(arena, limits, random.next_u32() as u16)?,
            no_sockets: SocketSet::new(&mut [][..]),
            memberships: groups::Memberships::new(),
            reports: egress::Reports::default(),
            generation: None,
            blocked_until: None,
            stopped: false,
            random,
            counters: Counters::default(),
        })
    }

    /// Handles a batch of packets in each direction. True if there is more to do at once.
    pub(crate) fn step(&mut self, now: Instant, link: &mut Ipoib<'m>) -> bool {
        if self.generation != Some(link.generation()) {
            self.generation = Some(link.generation());
            let addresses = link.addresses();
            let v6 = [addresses.link_local, addresses.ipv6].map(|cidr| cidr.map(IpCidr::Ipv6));
            self.set_addresses([addresses.ipv4.map(IpCidr::Ipv4), v6[0], v6[1]]);
        }
        let more = self.poll(now, link);
        link.flush();
        more
    }

    fn poll(&mut self, now: Instant, device: &mut impl Device) -> bool {
        let more_in = self.ingress(now, device);
        let more_out = self.egress(now, device);
        more_in || more_out
    }

    #[inline(never)]
    fn set_addresses(&mut self, addresses: [Option<IpCidr>; 3]) {
        // smoltcp panics on an address that is not unicast, and a lease could hold anything.
        let mut usable = heapless::Vec::new();
        let mut ipv4 = None;
        for &cidr in addresses.iter().flatten() {
            if cidr.address().is_unicast()
                && usable.push(cidr).is_ok()
                && let IpCidr::Ipv4(cidr) = cidr
            {
                ipv4 = Some(cidr);
            }
        }
        if usable != self.interface.ip_addrs() {
            self.interface.update_ip_addrs(|current| *current = usable);
            self.ipv4 = ipv4.as_ref().map(Ipv4Cidr::address);
            self.broadcast = ipv4.as_ref().and_then(Ipv4Cidr::broadcast);
            self.table.wake_all(); // A connection ends with its address.
        }
    }

    /// [`Instant::NEVER`] for none.
    #[inline(always)]
    pub(crate) fn deadline(&self) -> Instant {
        let due = self.table.timers.first().or_earlier(self.reports.next());
        self.blocked_until.map_or(due, |retry| due.max(retry))
    }

    /// Closes every socket and listener that a client opened, and leaves its groups.
    pub(crate) fn close_owner(&mut self, owner: u64, now: Instant, link: &mut Ipoib<'m>) {
        self.leave_all(owner, link);
        self.table.close_where(now, |client| client == owner);
    }

    /// Resets every connection and frees every socket. Nothing can be opened afterwards.
    pub(crate) fn shutdown(&mut self, now: Instant, link: &mut Ipoib<'m>) {
        self.stop(now, link);
        link.flush();
    }

    fn stop(&mut self, now: Instant, device: &mut impl Device) {
        self.stopped = true;
        self.table.close_where(now, |_| true);
        for index in 0..self.table.entries.capacity() {
            if let Some(id) = self.table.entries.id_at(index) {
                self.reset_and_release(id, now, device);
            }
        }
    }

    pub(crate) fn census(&self, each: &mut dyn FnMut(Usage)) {
        self.table.census(each);
    }

    pub(crate) fn counters(&self, each: &mut dyn FnMut(&'static str, u64)) {
        self.counters.report(each);
    }
}

fn smoltcp_time(now: Instant) -> smoltcp::time::Instant {
    smoltcp::time::Instant::from_micros(now.as_micros().cast_signed())
}
