//! One interface's IPoIB on one card.

use core::cell::{Cell, RefCell};

use ironband_hca::ib::Port;
use ironband_hca::{Arena, Instant};
use ironband_ipoib::{Config, Ipoib};

use super::card::Card;
use crate::client::Resolutions;
use crate::{Limits, StartError};

pub(crate) struct Link<'m> {
    pub card: &'m Card<'m>,
    pub ipoib: RefCell<Ipoib<'m>>,
    pub resolutions: Resolutions<'m>,
    /// The `port` setting.
    pub set_port: Option<Port>,
    generation_seen: Cell<u32>,
}

impl<'m> Link<'m> {
    pub(super) fn new(
        arena: &mut Arena<'m>,
        card: &'m Card<'m>,
        limits: &Limits,
        config: Config,
    ) -> Result<&'m Self, StartError> {
        let link = Self {
            card,
            ipoib: Ipoib::new(arena, card.platform, card.verbs, &limits.ipoib, config)?.into(),
            resolutions: Resolutions::new(arena, limits.ipoib.neighbours)?,
            set_port: config.port.map(Port),
            generation_seen: Cell::new(0),
        };
        Ok(arena.place("a link", link)?)
    }

    /// Its port, if another interface has the card's other one.
    pub fn only_port(&self) -> Option<Port> {
        self.set_port.filter(|_| self.card.is_shared)
    }

    /// When it next has more to do than to move packets.
    #[inline]
    pub(super) fn control_deadline(&self, ipoib: &Ipoib<'_>) -> Instant {
        match ipoib.generation() == self.generation_seen.get() {
            true => ipoib.control_deadline(),
            false => Instant::ZERO,
        }
    }

    /// Whether its state or its addresses may have changed since the last call.
    pub(super) fn take_status_change(&self) -> bool {
        let generation = self.ipoib.borrow().generation();
        self.generation_seen.replace(generation) != generation
    }
}
