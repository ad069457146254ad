//! From the settings and the machine's cards to a [`Stack`].

use core::cell::Cell;

use heapless::Vec;
use ironband_hca::{Arena, Instant, Platform, Schedule};
use ironband_ipoib::{ClientId, Config, Ipv4Source};
use ironband_settings::{CARDS_MAX, INTERFACES_MAX, Ip, Mode, PciAddress, Settings};
use smoltcp::wire::{Ipv4Cidr, Ipv6Cidr};

use super::{Card, ClientPool, Interface, Link, Stack};
use crate::limits::BUFFER_POOLS;
use crate::{Limits, StartError, metrics, net};

/// For all that is placed after the sockets' buffers, and for each socket's own state.
const SPARE_BYTES: usize = 1 << 20;
const SPARE_BYTES_PER_SOCKET: usize = 32 << 10;

/// A card that the settings ask for, and its platform or why the machine has none.
pub(crate) type Found<'m> = (Option<PciAddress>, Result<&'m dyn Platform, &'m str>);

impl<'m> Stack<'m> {
    /// The settings have no confining mistake, and at least one of `found` has a platform.
    pub fn new(
        arena: &mut Arena<'m>,
        found: Vec<Found<'m>, CARDS_MAX>,
        schedule: &'m Schedule,
        settings: &Settings,
        limits: &Limits,
    ) -> Result<&'m Self, StartError> {
        // The cards share a DMA domain, so these serve them all. They come first, while the RAM is
        // as the machine saw it in `Limits::buffer_blocks`.
        let platform = found.iter().find_map(|(_, platform)| platform.ok());
        let platform = platform.expect("the machine has a card");
        let mut buffers = Vec::<_, BUFFER_POOLS>::new();
        for (name, size) in limits.buffer_pools() {
            buffers.extend([ClientPool::new(arena, platform, name, size)?]);
        }
        let mut cards = Vec::new();
        for &(address, platform) in &found {
            let Ok(platform) = platform else { continue };
            let users = (settings.interfaces().iter())
                .filter(|interface| wanted_cards(settings, interface).any(|at| at == address));
            let configs: Vec<_, INTERFACES_MAX> = users.map(|each| config(each, 0)).collect();
            let card = Card::new(
                arena, address, platform, schedule, settings, limits, &configs,
            )?;
            if let Some(name) = &settings.name {
                card.management.borrow_mut().set_name(name);
            }
            cards.extend([card]);
        }
        let mut stack = Self {
            buffers: core::array::from_fn(|index| buffers[index]),
            zeroed_ahead: (buffers.into_iter().filter(|pool| pool.is_zeroed_ahead())).collect(),
            found,
            cards,
            links: Vec::new(),
            interfaces: Vec::new(),
            control_due: Cell::new(Instant::ZERO),
            status_version: Cell::new(0),
            undelivered_bytes: Cell::new(0),
            shutdown: Default::default(),
        };
        stack.add_interfaces(arena, settings, limits)?;
        Ok(arena.place("the stack", stack)?)
    }

    fn add_interfaces(
        &mut self,
        arena: &mut Arena<'m>,
        settings: &Settings,
        limits: &Limits,
    ) -> Result<(), StartError> {
        let mut linked = Vec::<_, INTERFACES_MAX>::new();
        for interface in settings.interfaces() {
            let mut links = Vec::new();
            for address in wanted_cards(settings, interface) {
                if let Some(card) = self.cards.iter().find(|card| card.address == address) {
                    let config = config(interface, self.links.len() as u8);
                    let link = Link::new(arena, card, limits, config)?;
                    self.links.extend([link]);
                    links.extend([link]);
                }
            }
            linked.extend((!links.is_empty()).then_some((interface, links)));
        }
        // Sockets come last, so that they can see how much memory is left.
        let share_bytes = arena.available() / linked.len();
        for (wanted, links) in linked {
            let sockets = socket_limits(
                with_reports(limits.sockets, settings),
                wanted.mode,
                share_bytes,
            );
            let interface = Interface::new(arena, wanted.name, links, limits, &sockets)?;
            interface.net.borrow_mut().services = settings.services;
            self.interfaces.extend([interface]);
        }
        Ok(())
    }
}

/// The cards of `interface`, as [`Card::address`] names them.
pub(crate) fn wanted_cards<'a>(
    settings: &'a Settings,
    interface: &'a ironband_settings::Interface,
) -> impl Iterator<Item = Option<PciAddress>> {
    let named = settings.cards_of(interface);
    (named.iter().copied().map(Some)).chain(named.is_empty().then_some(None))
}

/// The node's reports take none of the sockets that an application has asked for.
fn with_reports(mut limits: net::Limits, settings: &Settings) -> net::Limits {
    if settings.log.is_some() {
        limits.udp_sockets = limits.udp_sockets.saturating_add(1);
    }
    if settings.metrics.is_some() {
        limits.tcp_listeners = limits.tcp_listeners.saturating_add(1);
        limits.tcp_sockets = limits.tcp_sockets.saturating_add(metrics::CLIENTS_MAX);
    }
    limits
}

/// Connected mode's segments deserve larger TCP buffers, but not at the price of a node that
/// cannot start: they take at most half of what is left, as the card's own memory is yet to come.
fn socket_limits(limits: net::Limits, mode: Mode, available_bytes: usize) -> net::Limits {
    if mode == Mode::Datagram {
        return limits;
    }
    let bytes = |count: usize, each: usize| {
        count.saturating_mul(
            each.saturating_mul(2)
                .saturating_add(SPARE_BYTES_PER_SOCKET),
        )
    };
    // One more is for ICMP.
    let datagrams = bytes(
        limits.udp_sockets.saturating_add(1),
        limits.datagram_buffer_bytes,
    );
    let room = available_bytes.saturating_sub(datagrams.saturating_add(SPARE_BYTES));
    let mut larger = (2..=4)
        .rev()
        .map(|n| limits.tcp_buffer_bytes.saturating_mul(n));
    let fitting = larger.find(|&each| bytes(limits.tcp_sockets, each) <= room / 2);
    net::Limits {
        tcp_buffer_bytes: fitting.unwrap_or(limits.tcp_buffer_bytes),
        ..limits
    }
}

fn config(settings: &ironband_settings::Interface, instance: u8) -> Config {
    Config {
        instance,
        port: settings.port.number(),
        pkey: settings.pkey,
        mode: match settings.mode {
            Mode::Datagram => ironband_ipoib::Mode::Datagram,
            Mode::Connected => ironband_ipoib::Mode::Connected,
        },
        mtu: settings.mtu,
        ipv4: match settings.ip {
            Ip::Dhcp => Ipv4Source::Dhcp,
            Ip::LinkLocal => Ipv4Source::LinkLocal,
            Ip::Static(address, prefix) => Ipv4Source::Static(Ipv4Cidr::new(address, prefix)),
        },
        ipv6: settings
            .ip6
            .map(|(address, prefix)| Ipv6Cidr::new(address, prefix)),
        gateway: settings.gateway,
        gateway6: settings.gateway6,
        client_id: settings.client_id.as_ref().and_then(|id| ClientId::new(id)),
    }
}
