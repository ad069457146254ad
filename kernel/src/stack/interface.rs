//! One IP interface: its sockets, its clients, and a link on each of its cards. One link is active,
//! and the others stand by.

use core::cell::{Cell, RefCell};

use heapless::Vec;
use ironband_hca::ib::Port;
use ironband_hca::{Arena, OutOfMemory};
use ironband_ipoib::{Ipoib, Status};
use ironband_settings::{CARDS_MAX, InterfaceName};

use super::link::Link;
use crate::Limits;
use crate::client::{self, Roster};
use crate::net::{self, Net};

pub(crate) struct Interface<'m> {
    pub name: InterfaceName,
    /// At least one, in the order of the settings.
    pub links: Vec<&'m Link<'m>, CARDS_MAX>,
    pub net: RefCell<Net<'m>>,
    pub roster: RefCell<Roster<'m>>,
    /// An index into `links`.
    active: Cell<usize>,
    /// The active link's port, or the last that it had.
    port: Cell<Option<Port>>,
}

impl<'m> Interface<'m> {
    pub(super) fn new(
        arena: &mut Arena<'m>,
        name: InterfaceName,
        links: Vec<&'m Link<'m>, CARDS_MAX>,
        limits: &Limits,
        sockets: &net::Limits,
    ) -> Result<&'m Self, OutOfMemory> {
        let (first, platform) = (links[0], links[0].card.platform);
        (links[1..].iter()).for_each(|link| link.ipoib.borrow_mut().stand_by());
        let seed = platform.seed() ^ name.number() as u64;
        let device = &mut *first.ipoib.borrow_mut();
        let mut net = Net::new(arena, device, sockets, seed, platform.now())?;
        net.timeouts = limits.tcp_timeouts;
        let interface = Self {
            name,
            links,
            net: net.into(),
            roster: Roster::new(arena, limits)?.into(),
            active: Cell::new(0),
            port: Cell::new(None),
        };
        Ok(arena.place("an interface", interface)?)
    }

    #[inline]
    pub fn active_index(&self) -> usize {
        self.active.get()
    }

    #[inline]
    pub fn active(&self) -> &'m Link<'m> {
        self.links[self.active.get()]
    }

    /// Follows its cards' steps. True if it has moved to another port.
    pub(super) fn follow_links(&self) -> bool {
        let last_link = self.active.get();
        let moved_to = self.choose_port();
        if self.active.get() != last_link {
            client::abandon(self, last_link);
        }
        if let Some(port) = moved_to {
            client::move_to(self, port);
        }
        moved_to.is_some()
    }

    /// Runs `work` on its sockets and its active link.
    #[inline]
    pub(super) fn with_link<T>(&self, work: impl FnOnce(&mut Net<'m>, &mut Ipoib<'m>) -> T) -> T {
        work(
            &mut self.net.borrow_mut(),
            &mut self.active().ipoib.borrow_mut(),
        )
    }

    /// Keeps a port for as long as it is active and in the partition. Returns the port that the
    /// interface has moved to, if it has.
    fn choose_port(&self) -> Option<Port> {
        let active = &self.active().ipoib;
        if let Some(port) = active.borrow().port() {
            // IPoIB itself moves between the ports of one card.
            let last = self.port.replace(Some(port));
            return last.is_some_and(|last| last != port).then_some(port);
        }
        let (next, port) = self.better_link()?;
        (active.borrow_mut()).hand_over(&mut self.links[next].ipoib.borrow_mut());
        self.active.set(next);
        self.port.set(Some(port));
        Some(port)
    }

    /// For an active link with no port in use: another that is ready. Failing that, one with a
    /// physical link is better than none, since the subnet manager may be the node's own.
    fn better_link(&self) -> Option<(usize, Port)> {
        let status = |link: &Link| link.ipoib.borrow().status();
        let is_cut_off = matches!(
            status(self.active()),
            Status::NoCard | Status::NoPort(_) | Status::NoLink(_)
        );
        let others =
            (self.links.iter().enumerate()).filter(|&(index, _)| index != self.active.get());
        let ranked = others.filter_map(|(index, link)| match status(link) {
            Status::Standby(port) => Some((0, index, port)),
            Status::NoSubnetManager(port) if is_cut_off => Some((1, index, port)),
            _ => None,
        });
        let (_, index, port) = ranked.min_by_key(|&(rank, ..)| rank)?;
        Some((index, port))
    }
}
