//! The interface itself, and the DPC that drives it.

use core::net::IpAddr;

use ironband_cm::{Management, Subject};
use ironband_hca::verbs::{self, Event, QpEvent, Tag, Verbs};
use ironband_hca::{
    Arena, BufferPool, BufferQueue, Duration, Id, Instant, Platform, Random, Usage,
};

use crate::addresses::NextHop;
use crate::claims::Claims;
use crate::connected::Connections;
use crate::counters::Counters;
use crate::destinations::Destinations;
use crate::egress::{BufferPriority, Outbox};
use crate::ingress::BUSY_PACKETS;
use crate::link::{Attachment, Carrier};
use crate::manager::Manager;
use crate::multicast::Groups;
use crate::neighbours::Neighbours;
use crate::queues::{DATAGRAM_QP, Queues, RECEIVE_CQ, SEND_CQ, SHARED_QUEUE, Side};
use crate::reassembly::Reassembly;
use crate::wire::ip::PACKET_LEN_MAX;
use crate::{Addresses, Config, Limits, RateLimit, SetupError, Status, corrupt, dhcp};

/// The most notices, and the most timers of each kind, handled in one step.
const STEP_BUDGET: usize = 64;
/// The pace of our ICMP errors, after a first burst.
const ERROR_INTERVAL: Duration = Duration::from_millis(100);
const ERROR_BURST: u64 = 10;
const RANDOM_STREAM: u64 = u64::from_be_bytes(*b"   ipoib");

/// One IPoIB interface. The crate's documentation gives the order of calls in a round.
pub struct Ipoib<'m> {
    pub(crate) verbs: &'m dyn Verbs<'m>,
    pub(crate) config: Config,
    pub(crate) now: Instant,
    pub(crate) random: Random,
    pub(crate) counters: Counters,
    pub(crate) manager: Manager<'m>,

    pub(crate) has_card: bool,
    /// What [`Self::set_enabled`] was last told.
    pub(crate) is_enabled: Option<bool>,
    pub(crate) is_stopping: bool,
    /// The interface is on another card.
    pub(crate) is_standby: bool,
    /// Something has happened that the stages of bring-up may depend on.
    pub(crate) link_changed: bool,
    pub(crate) generation: u32,
    pub(crate) attachment: Result<Attachment, Status>,
    pub(crate) last_attachment: Option<Attachment>,
    pub(crate) queues: Queues<'m>,
    pub(crate) queue_error: Option<ironband_cm::Error>,
    pub(crate) rebuild_at: Option<Instant>,
    /// When to look at the link again, though no event may come.
    pub(crate) review_at: Option<Instant>,
    /// No later than [`Self::next_link_timer`]. A packet or an event that may change that sets it to
    /// zero, and the next step works it out.
    pub(crate) link_timer: Instant,
    pub(crate) carrier: Option<Carrier>,
    pub(crate) claims: Claims,
    pub(crate) addresses: Addresses,
    pub(crate) dhcp: Option<dhcp::Client>,

    pub(crate) neighbours: Neighbours<'m>,
    pub(crate) destinations: Destinations<'m>,
    pub(crate) groups: Groups<'m>,
    pub(crate) connections: Connections<'m>,
    /// Packets for smoltcp, and fragments of them.
    pub(crate) inbox: BufferQueue<'m>,
    pub(crate) reassembly: Reassembly<'m>,
    pub(crate) errors: RateLimit,
    pub(crate) corrupt: corrupt::Reports,
    pub(crate) outbox: Outbox<'m>,

    /// A budget ran out, or work turned up after the step.
    pub(crate) has_work: bool,
    /// The receive CQ is not armed, so nothing will tell us of its next entry.
    pub(crate) must_poll: bool,
    /// Packets received in this round.
    received: usize,
    /// smoltcp was refused a token in this round.
    pub(crate) wants_room: bool,
    pub(crate) is_send_armed: bool,
}

impl<'m> Ipoib<'m> {
    /// Sets aside all the memory that the interface will use. It comes up by itself after
    /// [`Event::DeviceUp`].
    pub fn new(
        arena: &mut Arena<'m>,
        platform: &'m dyn Platform,
        verbs: &'m dyn Verbs<'m>,
        limits: &Limits,
        config: Config,
    ) -> Result<Self, SetupError> {
        limits.check(&config)?;
        let stream = RANDOM_STREAM + u64::from(config.instance);
        let mut random = Random::new(platform.seed(), stream);
        let slots = limits.reassembly_slots;
        let slots = BufferPool::new(
            arena,
            platform,
            "IPoIB reassembly buffers",
            slots,
            PACKET_LEN_MAX,
        )?;
        Ok(Self {
            verbs,
            config,
            now: Instant::ZERO,
            counters: Counters::default(),
            manager: Manager::new(arena, limits, &config)?,
            has_card: false,
            is_enabled: None,
            is_stopping: false,
            is_standby: false,
            link_changed: false,
            generation: 0,
            attachment: Err(Status::NoCard),
            last_attachment: None,
            queues: Queues::new(arena, platform, verbs, limits, &config)?,
            queue_error: None,
            rebuild_at: None,
            review_at: None,
            link_timer: Instant::ZERO,
            carrier: None,
            claims: Claims::new(&config),
            addresses: Addresses {
                gateway: config.gateway,
                gateway6: config.gateway6,
                ..Addresses::default()
            },
            dhcp: None,
            neighbours: Neighbours::new(arena, limits.neighbours)?,
            destinations: Destinations::new(arena)?,
            groups: Groups::new(arena, limits.groups)?,
            connections: Connections::new(arena, limits.connection_caps(&config))?,
            inbox: BufferQueue::new(),
            reassembly: Reassembly::new(arena, slots)?,
            errors: RateLimit::new(ERROR_INTERVAL, ERROR_BURST),
            corrupt: corrupt::Reports::new(),
            outbox: Outbox::new(
                arena,
                platform,
                [limits.send_depth, limits.large_buffers],
                random.next_u32() as u16,
            )?,
            random,
            has_work: false,
            must_poll: false,
            received: 0,
            wants_room: false,
            is_send_armed: false,
        })
    }

    /// [`Self::on_event`] for [`Event::Completions`] of its own, with the token of the tag.
    #[inline]
    pub fn on_completions(&mut self, token: u64) {
        match token {
            RECEIVE_CQ => self.must_poll = true,
            SEND_CQ => self.is_send_armed = false,
            _ => {}
        }
    }

    /// Takes any event of the driver's, and ignores those of other layers and interfaces.
    pub fn on_event(&mut self, event: &Event, now: Instant) {
        self.now = now;
        self.link_timer = Instant::ZERO;
        match *event {
            Event::DeviceUp => {
                (self.has_card, self.link_changed) = (true, true);
                // It may have been asked for while the card had no ports.
                if let Some(enabled) = self.is_enabled {
                    self.set_enabled(enabled);
                }
            }
            Event::DeviceLost(_) => {
                self.close_queues();
                self.queues.forget();
                self.set_attachment(Err(Status::NoCard));
                (self.has_card, self.queue_error, self.rebuild_at) = (false, None, None);
            }
            Event::PortChanged { port, changes } => {
                self.link_changed = true;
                let is_ours = self.attachment.is_ok_and(|ours| ours.port == port);
                if is_ours && (changes.state || changes.sm || changes.reregister) {
                    self.doubt_paths();
                    self.claims.doubt_self_assigned(now);
                }
            }
            Event::Completions(Tag { owner, token })
            | Event::Qp(Tag { owner, token }, _)
            | Event::QueueFailed(Tag { owner, token })
            | Event::Closed(Tag { owner, token })
                if owner == self.queues.owner =>
            {
                self.on_queue_event(token, event);
            }
            _ => {}
        }
    }

    fn on_queue_event(&mut self, token: u64, event: &Event) {
        match (token, *event) {
            (_, Event::Completions(_)) => self.on_completions(token),
            (DATAGRAM_QP, Event::Qp(_, event)) if self.queues.is_started() => {
                self.on_datagram_qp_event(event);
            }
            (_, Event::Qp(_, QpEvent::Created(result))) => {
                self.on_connected_qp_created(token, result);
            }
            (_, Event::QueueFailed(_)) if self.queues.is_started() => {
                self.fail_queues(verbs::Error::WrongState);
            }
            (DATAGRAM_QP..=SHARED_QUEUE, Event::Closed(_)) => {
                self.queues.on_closed(token);
                self.link_changed = true;
            }
            _ => {}
        }
    }

    fn on_datagram_qp_event(&mut self, event: QpEvent) {
        match event {
            QpEvent::Created(Ok(qpn)) => {
                self.queues.on_created(qpn);
                self.link_changed = true;
            }
            QpEvent::Settled(Ok(())) => {
                (self.queues.is_running, self.must_poll) = (true, true);
                self.queues.refill(false);
                self.wake_broadcast();
            }
            QpEvent::Created(Err(error)) | QpEvent::Settled(Err(error)) => self.fail_queues(error),
            QpEvent::Failed => self.fail_queues(verbs::Error::WrongState),
            QpEvent::Attached { group, result } => _ = self.on_attached(group, result),
            _ => {}
        }
    }

    /// The DPC: takes completions, notices and timers, each within a budget. True if it should run
    /// again at once, because work is left over or `cm` has been given some.
    pub fn step(&mut self, now: Instant, cm: &mut Management<'m>) -> bool {
        self.poll(now);
        self.link_timer = self.next_link_timer();
        let notice = self.manager.next_notice(cm);
        if notice.is_some() || self.control_deadline() <= now {
            self.run_control(notice, cm);
            self.move_backlog();
            self.link_timer = self.next_link_timer();
        }
        self.has_work
    }

    /// The part of [`Self::step`] that moves packets. It is enough in a round that comes before
    /// [`Self::control_deadline`], if the management layer has done nothing.
    #[inline]
    pub fn poll(&mut self, now: Instant) -> bool {
        (self.now, self.has_work) = (now, false);
        if self.expects_completion() {
            self.poll_sends();
        }
        if self.must_poll {
            self.received += self.poll_receives();
        }
        self.move_backlog();
        self.has_work
    }

    #[inline]
    fn move_backlog(&mut self) {
        if self.outbox.is_backlogged() {
            self.drain_backlog();
        }
    }

    fn run_control(&mut self, first: Option<ironband_cm::Notice>, cm: &mut Management<'m>) {
        self.has_work = true;
        if let Some(notice) = first {
            self.on_notice(notice, cm);
        }
        for _ in 1..STEP_BUDGET {
            self.manager.close_spent(cm);
            let Some(notice) = self.manager.next_notice(cm) else {
                break;
            };
            self.on_notice(notice, cm);
        }
        let now = self.now;
        self.link_changed |= self.rebuild_at.take_if(|due| *due <= now).is_some();
        self.link_changed |= self.review_at.take_if(|due| *due <= now).is_some();
        if self.link_changed {
            self.review_link(cm);
        }
        self.run_timers(cm);
        self.manager.close_spent(cm);
    }

    fn on_notice(&mut self, notice: ironband_cm::Notice, cm: &mut Management<'m>) {
        let token = notice.token;
        match notice.subject {
            Subject::Path(_) => _ = self.on_path_notice(Id::from_bits(token), cm),
            Subject::Membership(_) => _ = self.on_membership_notice(Id::from_bits(token), cm),
            Subject::Connection(_) => _ = self.on_connection_notice(Id::from_bits(token), cm),
            Subject::Listener(listener) => self.on_requests(listener, cm),
            _ => {}
        }
    }

    fn run_timers(&mut self, cm: &mut Management<'m>) {
        let now = self.now;
        self.reconcile_claims();
        if self.dhcp_deadline().is_some_and(|due| due <= now) {
            self.run_dhcp();
        }
        if self.reassembly.deadline().is_some_and(|due| due <= now) {
            self.reassembly.expire(now, &mut self.counters);
        }
        for _ in 0..STEP_BUDGET {
            if let Some(id) = self.groups.table.timers.pop_due(now) {
                self.reconcile_group(id, cm);
            } else if let Some(id) = self.neighbours.table.timers.pop_due(now) {
                self.reconcile_neighbour(id, cm);
            } else if let Some(id) = self.connections.table.timers.pop_due(now) {
                self.reconcile_connection(id, cm);
            } else {
                break;
            }
        }
    }

    /// Posts what has been sent, with one doorbell.
    #[inline]
    pub fn post(&mut self) {
        self.post_connected();
        if self.queues.sender.has_batch() && self.queues.is_running {
            self.post_datagrams();
        }
    }

    /// Ends a round: posts, returns the receive buffers that were read, and asks for an interrupt
    /// unless traffic is heavy. Read [`Self::deadline`] afterwards.
    #[inline]
    pub fn flush(&mut self) {
        self.post();
        if !self.queues.is_running {
            return;
        }

        self.queues.refill(self.received > 0);
        let is_held_up = self.outbox.is_backlogged() || self.connections.congested > 0;
        if core::mem::take(&mut self.wants_room) || is_held_up {
            self.await_room();
        }
        if core::mem::take(&mut self.received) >= BUSY_PACKETS {
            self.has_work = true;
        } else if self.must_poll {
            // Arming comes after the doorbell, so that it does not delay a reply.
            self.must_poll = self.queues.arm(Side::Receive) && self.poll_receives() > 0;
            self.has_work |= self.must_poll;
        }
    }

    /// Makes sure that a round follows once there is room to send.
    fn await_room(&mut self) {
        if !self.expects_completion() {
            // The room, if any, came from a frame that was copied into its request.
            self.has_work |= self.outbox.can_grant(BufferPriority::Socket);
        } else if !self.is_send_armed {
            self.is_send_armed = self.queues.arm(Side::Send);
            self.has_work |= self.is_send_armed;
        }
    }

    fn expects_completion(&self) -> bool {
        self.queues.sender.expects_completion() || self.connections.in_flight > 0
    }

    /// When [`Self::step`] next has more to do than [`Self::poll`]; [`Instant::NEVER`] for never.
    #[inline]
    pub fn control_deadline(&self) -> Instant {
        if self.link_changed || self.manager.has_spent() {
            return Instant::ZERO;
        }
        debug_assert!(self.link_timer <= self.next_link_timer());
        (self.neighbours.table.timers.first())
            .min(self.groups.table.timers.first())
            .min(self.connections.table.timers.first())
            .or_earlier(self.reassembly.deadline())
            .min(self.link_timer)
    }

    fn next_link_timer(&self) -> Instant {
        Instant::NEVER
            .or_earlier(self.dhcp_deadline())
            .or_earlier(self.carrier.and_then(|_| self.claims.deadline()))
            .or_earlier(self.rebuild_at)
            .or_earlier(self.review_at)
    }

    /// Whether there is work for another round at once.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.has_work || !self.inbox.is_empty() && self.outbox.can_grant(BufferPriority::Reply)
    }

    /// When the next round is due. It is in the past while there is work to do.
    pub fn deadline(&self) -> Option<Instant> {
        match self.is_busy() {
            true => Some(Instant::ZERO),
            false => self.control_deadline().if_ever(),
        }
    }

    /// Whether [`Self::next_corrupt`] or the device may have a packet.
    #[inline]
    pub fn has_input(&self) -> bool {
        !(self.inbox.is_empty() && self.corrupt.is_empty())
    }

    /// The addresses that smoltcp's interface should have.
    pub fn addresses(&self) -> Addresses {
        self.addresses
    }

    /// Whether a packet to `destination` has a next hop: ourselves, a group, a neighbour or a
    /// gateway. The link need not be up.
    pub fn has_route(&self, destination: IpAddr) -> bool {
        self.addresses.has_route(destination)
    }

    /// Whether `destination` is a multicast or broadcast address.
    pub fn is_group(&self, destination: IpAddr) -> bool {
        matches!(self.next_hop(destination), Some(NextHop::Group(_)))
    }

    /// The host on the link that takes packets for `destination`: itself, or a router. `None` for a
    /// group, and with no route.
    pub fn neighbour_towards(&self, destination: IpAddr) -> Option<IpAddr> {
        match self.next_hop(destination)? {
            NextHop::Ourselves => Some(destination),
            NextHop::Neighbour(hop) | NextHop::Gateway(hop) => Some(hop),
            NextHop::Group(_) => None,
        }
    }

    /// Changes whenever [`Self::addresses`], [`Self::link`] or [`Self::status`] may have.
    #[inline]
    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// Reports every pool.
    pub fn census(&self, each: &mut dyn FnMut(Usage)) {
        each(self.neighbours.table.pool.usage());
        each(self.groups.table.pool.usage());
        each(self.connections.usage());
        self.queues.census(each);
        self.outbox.census(each);
        each(self.reassembly.usage());
    }

    /// Reports every counter.
    pub fn counters(&self, each: &mut dyn FnMut(&'static str, u64)) {
        self.counters.report(each);
    }

    /// Closes everything, from any state and for good. Keep stepping until [`Self::is_idle`].
    pub fn shutdown(&mut self) {
        (self.is_stopping, self.link_changed) = (true, true);
    }

    /// Whether the interface holds nothing of the card's or of the management layer's.
    pub fn is_idle(&self) -> bool {
        self.attachment.is_err() && self.queues.is_closed() && self.manager.is_closed()
    }
}
