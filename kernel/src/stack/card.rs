//! One PCI function: its driver, its management layer, and what clients have opened on it.

use core::cell::{Cell, RefCell};
use core::fmt::{self, Display, Formatter};

use ironband_cm::Management;
use ironband_hca::verbs::{DeviceState, Verbs};
use ironband_hca::{Arena, Driver, OutOfMemory, Platform, Schedule};
use ironband_ipoib::Config;
use ironband_settings::{PciAddress, Settings};

use super::managed::Managed;
use super::managers::Managers;
use crate::Limits;
use crate::client::{Table, Waiters};

pub(crate) struct Card<'m> {
    /// `None` if the settings leave the choice to the machine. It is then the only card.
    pub address: Option<PciAddress>,
    pub platform: &'m dyn Platform,
    pub driver: Driver<'m>,
    pub verbs: &'m dyn Verbs<'m>,
    pub management: Managed<'m>,
    pub managers: Managers<'m>,
    pub clients: RefCell<Table<'m>>,
    pub waiters: &'m Waiters<'m>,
    /// A task has made a call that may have left notices in the management layer.
    pub is_managed: Cell<bool>,
    /// Each of its ports has an interface of its own.
    pub is_shared: bool,
    state_seen: Cell<Option<DeviceState>>,
}

impl<'m> Card<'m> {
    /// `interfaces` are those that may use the card.
    pub(super) fn new(
        arena: &mut Arena<'m>,
        address: Option<PciAddress>,
        platform: &'m dyn Platform,
        schedule: &'m Schedule,
        settings: &Settings,
        limits: &Limits,
        interfaces: &[Config],
    ) -> Result<&'m Self, OutOfMemory> {
        let driver = Driver::new(arena, platform, schedule, &limits.driver(interfaces))?;
        let verbs = driver.verbs();
        let mut management_limits = limits.management(interfaces);
        let managers = Managers::new(arena, verbs, settings, &limits.sm, interfaces)?;
        managers.add_needs(&limits.sm, &mut management_limits);
        let management = Management::new(arena, platform, verbs, &management_limits)?;
        let waiters = Waiters::new(arena, limits, &management_limits)?;
        let card = Self {
            address,
            platform,
            driver,
            verbs,
            management: Managed::new(management, schedule),
            managers,
            clients: Table::new(arena, verbs, waiters, limits)?.into(),
            waiters,
            is_managed: Cell::new(false),
            is_shared: interfaces.len() > 1,
            state_seen: Cell::new(None),
        };
        Ok(arena.place("a card", card)?)
    }

    /// Whether its state has changed since the last call.
    pub(super) fn take_status_change(&self) -> bool {
        let state = Some(self.verbs.state());
        (self.state_seen.replace(state) != state) | self.managers.take_status_change()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.clients.borrow().is_idle() && self.management.borrow().is_idle()
    }
}

impl Display for Card<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("card")?;
        self.address.map_or(Ok(()), |at| write!(f, " {at}"))
    }
}
