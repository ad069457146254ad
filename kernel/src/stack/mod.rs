//! The layers of a node that has a card, and the DPC that steps them.
//!
//! A [`Card`] is one PCI function. An [`Interface`] has a [`Link`] on each card that it may use.

mod buffers;
mod build;
mod card;
mod interface;
mod link;
mod managed;
mod managers;
mod parts;
mod shutdown;

use core::cell::Cell;
use core::ptr;

use embassy_futures::join::join_array;
use heapless::Vec;
use ironband_cm::Management;
use ironband_hca::verbs::{Event, Owner, PORTS_MAX, Tag};
use ironband_hca::{Instant, Task, WaitQueue};
use ironband_settings::{CARDS_MAX, INTERFACES_MAX};

pub(crate) use buffers::{ClientPool, set_len_in_slices};
pub(crate) use build::{Found, wanted_cards};
pub(crate) use card::Card;
pub(crate) use interface::Interface;
pub(crate) use link::Link;
pub(crate) use parts::Part;

use crate::Machine;
use crate::limits::BUFFER_POOLS;

/// Each card's events that one round handles.
const EVENT_BUDGET: usize = 64;
/// No two interfaces share a port.
const LINKS_MAX: usize = CARDS_MAX * PORTS_MAX as usize;

/// Borrows of the layers never span an `await`, and no layer calls back into another's owner.
pub(crate) struct Stack<'m> {
    /// Every card that the settings ask for.
    pub found: Vec<Found<'m>, CARDS_MAX>,
    /// Those that the machine has.
    pub cards: Vec<&'m Card<'m>, CARDS_MAX>,
    /// By the instance in their events' tags.
    links: Vec<&'m Link<'m>, LINKS_MAX>,
    /// Those that have a card.
    pub interfaces: Vec<&'m Interface<'m>, INTERFACES_MAX>,
    pub buffers: [&'m ClientPool<'m>; BUFFER_POOLS],
    /// Those of them that the DPC zeroes.
    zeroed_ahead: Vec<&'m ClientPool<'m>, BUFFER_POOLS>,
    /// When the layers next have more to do than to move packets and completions.
    control_due: Cell<Instant>,
    /// Changes with the state of a card, a link or the addresses.
    pub status_version: Cell<u32>,
    /// TCP data that applications had written, and that shutdown could not deliver.
    pub undelivered_bytes: Cell<u64>,
    shutdown: shutdown::Waiters,
}

impl<'m> Stack<'m> {
    /// The drivers' tasks. It ends once every card has been stopped.
    pub async fn run_drivers(&self, task: Task<'_>) {
        let run = async |index: usize| {
            if let Some(card) = self.cards.get(index) {
                card.driver.run(task).await;
            }
        };
        join_array::<_, CARDS_MAX>(core::array::from_fn(run)).await;
    }

    /// The drivers' task has run, and may have changed anything that the layers look at.
    pub fn after_drivers(&self) {
        self.cards.iter().for_each(|card| card.management.disturb());
    }

    /// Steps the layers that have work, from the bottom up, and wakes the tasks that have news, those
    /// of `status_waiters` among them. True if there is more to do at once.
    #[inline]
    pub fn dpc(&self, now: Instant, status_waiters: &WaitQueue) -> bool {
        let (mut again, mut is_control_due) = (false, self.control_due.get() <= now);
        for card in &self.cards {
            again |= self.take_events(card, now);
            is_control_due |= card.management.is_disturbed();
        }
        if is_control_due {
            again |= self.step_control(now, status_waiters);
        }
        for link in &self.links {
            let ipoib = &mut *link.ipoib.borrow_mut();
            again |= !is_control_due && ipoib.poll(now);
            link.resolutions.step(now, ipoib);
        }
        for interface in &self.interfaces {
            again |= interface.with_link(|net, link| net.step(now, link));
        }
        for pool in &self.zeroed_ahead {
            again |= pool.zero_a_slice();
        }
        self.wake_shutdown();
        again
    }

    /// After the tasks: sends what they have queued, and has the cards interrupt for more.
    #[inline]
    pub fn flush(&self, began: Instant, machine: &dyn Machine) {
        for interface in &self.interfaces {
            interface.with_link(|net, link| net.flush(began, || machine.now(), link));
        }
        self.wake_shutdown();
    }

    /// Waits until the free buffers that are zeroed ahead of their use have been.
    pub async fn until_zeroed(&self, task: Task<'_>) {
        for pool in &self.zeroed_ahead {
            pool.until_zeroed(task).await;
        }
    }

    fn links_of(&self, card: &Card<'m>) -> impl Iterator<Item = &Link<'m>> {
        let links = self.links.iter().copied();
        links.filter(move |link| ptr::eq(link.card, card))
    }

    /// True if some may be left.
    #[inline]
    fn take_events(&self, card: &Card<'m>, now: Instant) -> bool {
        let more = card.verbs.service(now);
        for _ in 0..EVENT_BUDGET {
            match card.verbs.next_event() {
                None => return more,
                // The usual event of a packet concerns no other layer.
                Some(Event::Completions(Tag {
                    owner: Owner::Ipoib(instance),
                    token,
                })) => {
                    let link = self.links[usize::from(instance)];
                    link.ipoib.borrow_mut().on_completions(token);
                }
                Some(Event::Completions(tag)) if tag.owner == Owner::Client => {
                    card.clients.borrow_mut().on_completions(tag);
                }
                Some(ref event) => self.on_event(card, event, now),
            }
        }
        true
    }

    #[cold]
    fn on_event(&self, card: &Card<'m>, event: &Event, now: Instant) {
        card.management.borrow_mut().on_event(event, now);
        card.managers.on_event(event);
        (self.links_of(card)).for_each(|link| link.ipoib.borrow_mut().on_event(event, now));
        card.clients.borrow_mut().on_event(event);
        card.is_managed.set(true);
    }

    /// All but the data path. True if there is more to do at once.
    #[cold]
    fn step_control(&self, now: Instant, status_waiters: &WaitQueue) -> bool {
        let mut again = false;
        for card in &self.cards {
            again |= (card.management).step(|management| self.step_card(card, management, now));
        }
        for interface in &self.interfaces {
            again |= interface.follow_links();
        }
        if self.take_status_change() {
            status_waiters.wake_all();
        }
        again
    }

    fn step_card(&self, card: &Card<'m>, management: &mut Management<'m>, now: Instant) -> bool {
        let is_ours = |port, address| {
            let links = self.links_of(card);
            let mut on_port = links.filter(|link| link.set_port.is_none_or(|set| set == port));
            on_port.any(|link| link.ipoib.borrow().addresses().owns(address))
        };
        let mut has_worked = management.step_with(now, &is_ours);
        has_worked |= card.managers.step(now, management);
        for link in self.links_of(card) {
            has_worked |= link.ipoib.borrow_mut().step(now, management);
        }
        if card.is_managed.take() || has_worked {
            card.clients.borrow().take_notices(management);
        }
        has_worked
    }

    /// Whether the state of a card, a link or the addresses has changed since the last call.
    fn take_status_change(&self) -> bool {
        let cards = self.cards.iter().map(|card| card.take_status_change());
        let links = self.links.iter().map(|link| link.take_status_change());
        let changes = cards.chain(links).map(u32::from).sum();
        (self.status_version).update(|version| version.wrapping_add(changes));
        changes > 0
    }

    /// Ends a round, and says when the DPC next has work; [`Instant::NEVER`] if only an event can
    /// bring any.
    #[inline]
    pub fn end_round(&self) -> Instant {
        let (mut control, mut data) = (Instant::NEVER, Instant::NEVER);
        for card in &self.cards {
            control = control.min(card.management.deadline(|| card.managers.deadline()));
        }
        for link in &self.links {
            let ipoib = link.ipoib.borrow();
            control = control.min(link.control_deadline(&ipoib));
            if ipoib.is_busy() {
                data = Instant::ZERO;
            }
        }
        for interface in &self.interfaces {
            data = data.min(interface.net.borrow().deadline());
        }
        self.control_due.set(control);
        control.min(data)
    }

    /// Whether the settings ask for one card and one interface, which then need no names.
    pub fn is_single(&self) -> bool {
        self.found.len() == 1 && self.links.len() == 1
    }
}
