//! TCP, UDP and ICMP sockets over IPoIB, and the echo and discard services.
//!
//! smoltcp runs TCP and multicast. Each TCP socket sits in a `SocketSet` of its own, and this module finds
//! the socket for a packet by a hash and the next to run by a timer heap. The cost of a packet
//! therefore does not grow with the number of sockets, and a TCP socket is taken from its pool only
//! when a SYN arrives. All that works round smoltcp is in `guard`.

mod admission;
mod client;
mod counters;
mod datagram;
mod egress;
mod error;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod groups;
mod guard;
mod icmp;
#[cfg(any(test, feature = "fuzz"))]
mod in_memory;
mod ingress;
mod lifetime;
mod nal;
mod notices;
mod packets;
mod segments;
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
use ironband_ipoib::{Addresses, Ipoib, RateLimit};
use ironband_settings::Services;
use smoltcp::iface::{Config, Interface, SocketSet};
use smoltcp::phy::Device;
use smoltcp::socket::tcp::State;
use smoltcp::wire::{HardwareAddress, IpCidr, Ipv4Cidr};

use counters::Counters;
pub use error::Error;
pub(crate) use icmp::IcmpSocket;
pub use lifetime::Timeouts;
pub use nal::{BoundUdpSocket, ConnectedUdpSocket};
pub(crate) use notices::News;
pub use notices::Undelivered;
pub(crate) use socket::Sockets;
use table::{Holder, Table};
pub use tcp::{TcpListener, TcpStream};
pub use udp::UdpSocket;

/// Keeps this module's random numbers apart from the other users of the platform's seed.
const RANDOM_STREAM: u64 = u64::from_be_bytes(*b"\0\0\0\0\0net");
/// A completion normally ends a wait for the send queue sooner.
const BLOCKED_RETRY: Duration = Duration::from_millis(50);
/// ICMP errors leave at most this often, after a burst. Both are Linux's figures.
const ERROR_INTERVAL: Duration = Duration::from_millis(1);
const ERROR_BURST: u64 = 50;
const HOP_LIMIT: u8 = 64;
const IP_PACKET_BYTES_MAX: usize = 65_535;

/// How many sockets there are, and how large.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// TCP connections. The echo and discard services may hold half, and so may each listener's
    /// backlog. A quarter is kept from all that no application holds.
    pub tcp_sockets: usize,
    /// The size of each connection's send buffer, and of its receive window. In connected mode,
    /// where one segment can take 64 KiB, both are up to four times as large, as memory allows.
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
        tcp_sockets: 32,
        tcp_buffer_bytes: 256 * 1024,
        tcp_listeners: 16,
        udp_sockets: 16,
        datagram_buffer_bytes: 128 * 1024,
    };
}

impl Default for Limits {
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// The IP layer of an interface. The DPC steps it; tasks reach it through [`Sockets`].
pub(crate) struct Net<'m> {
    pub(crate) services: Services,
    pub(crate) timeouts: Timeouts,
    interface: Interface,
    /// The link's, for their routes.
    addresses: Addresses,
    /// The interface's IPv4 address and its subnet's broadcast address, which every packet needs.
    ipv4: Option<Ipv4Addr>,
    broadcast: Option<Ipv4Addr>,
    table: Table<'m>,
    /// For packets that belong to no socket, which smoltcp answers or refuses by itself.
    no_sockets: SocketSet<'m>,
    memberships: groups::Memberships,
    reports: guard::reports::Reports,
    error_rate: RateLimit,
    secret: guard::isn::Secret,
    /// Where the guards write segments.
    scratch: &'m mut [u8],
    /// The link's generation when its addresses were last copied.
    generation: Option<u32>,
    /// Set while the link has no room for what a socket wants to send.
    blocked_until: Option<Instant>,
    /// A second after a handshake last had to give way.
    flooded_until: Instant,
    stopped: bool,
    random: Random,
    counters: Counters,
}

impl<'m> Net<'m> {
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
            services: Services::ALL,
            timeouts: Timeouts::DEFAULT,
            interface: Interface::new(config, device, smoltcp_time(now)),
            addresses: Addresses::default(),
            ipv4: None,
            broadcast: None,
            table: Table::new(arena, limits, random.next_u32() as u16)?,
            no_sockets: SocketSet::new(&mut [][..]),
            memberships: groups::Memberships::new(),
            reports: guard::reports::Reports::default(),
            error_rate: RateLimit::new(ERROR_INTERVAL, ERROR_BURST),
            secret: guard::isn::Secret::new(&mut random),
            scratch: arena.slice("socket buffers", guard::tcp::SCRATCH_BYTES, |_| 0)?,
            generation: None,
            blocked_until: None,
            flooded_until: Instant::ZERO,
            stopped: false,
            random,
            counters: Counters::default(),
        })
    }

    /// Handles a batch of packets in each direction. True if there is more to do at once.
    #[inline]
    pub(crate) fn step(&mut self, now: Instant, link: &mut Ipoib<'m>) -> bool {
        if self.generation != Some(link.generation()) {
            self.generation = Some(link.generation());
            self.set_addresses(link.addresses());
        }
        let more_in = link.has_input() && self.receive(now, link);
        let more_out = self.egress(now, link);
        link.post();
        more_in || more_out
    }

    fn receive(&mut self, now: Instant, link: &mut Ipoib<'m>) -> bool {
        let more = self.ingress(now, link);
        while let Some(packet) = link.next_corrupt() {
            self.on_corrupt(&packet);
        }
        more
    }

    /// Ends a round: sends what the tasks have queued in it. They may have taken long since it
    /// `began`, and TCP times each segment from when it leaves.
    #[inline]
    pub(crate) fn flush(
        &mut self,
        began: Instant,
        clock: impl FnOnce() -> Instant,
        link: &mut Ipoib<'m>,
    ) {
        if self.blocked_until.is_none() && self.deadline() <= began {
            self.egress(clock(), link);
        }
        link.flush();
    }

    /// A step with no link.
    #[cfg(any(test, feature = "fuzz"))]
    fn poll(&mut self, now: Instant, device: &mut impl Device) -> bool {
        self.ingress(now, device) | self.egress(now, device)
    }

    #[cold]
    fn set_addresses(&mut self, addresses: Addresses) {
        self.addresses = addresses;
        let ipv4 = addresses
            .ipv4
            .filter(|&cidr| guard::can_be_ours(&cidr.into()));
        let v6 = [addresses.link_local, addresses.ipv6].map(|cidr| cidr.map(IpCidr::Ipv6));
        let all = [ipv4.map(IpCidr::Ipv4), v6[0], v6[1]].into_iter().flatten();
        let usable: heapless::Vec<_, _> = all.filter(guard::can_be_ours).collect();
        if usable != self.interface.ip_addrs() {
            self.interface.update_ip_addrs(|current| *current = usable);
            self.ipv4 = ipv4.as_ref().map(Ipv4Cidr::address);
            self.broadcast = ipv4.as_ref().and_then(Ipv4Cidr::broadcast);
            self.table
                .drop_unsent(|source| self.interface.has_ip_addr(source));
            self.table.schedule_all(); // A connection ends with its address.
            self.table.wake_all(); // So does a send that is waiting for room.
        }
    }

    /// [`Instant::NEVER`] for none.
    pub(crate) fn deadline(&self) -> Instant {
        let due = self.table.timers.first().or_earlier(self.reports.next());
        self.blocked_until.map_or(due, |retry| due.max(retry))
    }

    /// Closes every socket and listener that a client opened, and leaves its groups.
    pub(crate) fn close_owner(&mut self, owner: u64, now: Instant, link: &mut Ipoib<'m>) {
        self.leave_all(owner, link);
        self.table.close_where(now, |client| client == owner);
    }

    /// Closes every socket and listener in good order. Nothing can be opened afterwards.
    pub(crate) fn close_all(&mut self, now: Instant) {
        self.stopped = true;
        self.table.close_where(now, |_| true);
    }

    /// Whether the sockets that were closed have delivered all that they held.
    pub(crate) fn is_drained(&self) -> bool {
        let mut closing = (self.table.entries.iter()).filter(|(_, e)| e.holder == Holder::Closing);
        closing.all(|(_, entry)| entry.is_tcp() && !entry.is_owed_an_acknowledgement())
    }

    /// What dropped streams have still held when they ended, since boot.
    pub(crate) fn undelivered_bytes(&self) -> u64 {
        self.counters.tcp_undelivered_bytes
    }

    /// Frees every socket, and resets the connections that have not delivered everything.
    pub(crate) fn shutdown(&mut self, now: Instant, link: &mut Ipoib<'m>) {
        self.stop(now, link);
        link.flush();
    }

    fn stop(&mut self, now: Instant, device: &mut impl Device) {
        self.close_all(now);
        for index in 0..self.table.entries.capacity() {
            let Some(id) = self.table.entries.id_at(index) else {
                continue;
            };
            let tcp = self.table.entries.get(id).filter(|entry| entry.is_tcp());
            match tcp.map(|entry| entry.socket.tcp_state()) {
                None | Some(State::FinWait2) => self.table.release(id),
                Some(_) => self.reset(id, None, now, &mut device.transmit(smoltcp_time(now))),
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
