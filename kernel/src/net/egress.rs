//! Runs the sockets that have something to send or a timer due, and frees those that are done.
//! Runs in the DPC.

use ironband_hca::{Duration, Id, Instant};
use smoltcp::iface::PollResult;
use smoltcp::phy::Device;
use smoltcp::socket::tcp::State;

use super::table::{Entry, Holder, Key, Open};
use super::{BLOCKED_RETRY, Error, Net, smoltcp_time};

/// Packets sent in one step.
const BUDGET: usize = 64;
/// How long an incoming connection may take over its handshake.
const HANDSHAKE_MAX: Duration = Duration::from_secs(10);

/// When to let smoltcp send IGMP and MLD reports. It keeps their timers to itself, so after a query
/// it is polled for as long as a querier usually allows.
#[derive(Default)]
pub(super) struct Reports {
    next: Option<Instant>,
    until: Instant,
}

impl Reports {
    const PERIOD: Duration = Duration::from_millis(500);
    const RESPONSE_TIME_MAX: Duration = Duration::from_secs(26);

    pub(super) fn next(&self) -> Option<Instant> {
        self.next
    }

    pub(super) fn send_now(&mut self) {
        self.next = Some(Instant::ZERO);
    }

    pub(super) fn on_query(&mut self, now: Instant) {
        self.until = now + Self::RESPONSE_TIME_MAX;
        self.next.get_or_insert(now);
    }

    fn take_due(&mut self, now: Instant) -> bool {
        let due = self.next.is_some_and(|next| next <= now);
        if due {
            self.next = (now < self.until).then(|| now + Self::PERIOD);
        }
        due
    }
}

/// Why a socket's turn ended.
enum Turn {
    Done,
    OutOfBudget,
    LinkFull,
}

impl Net<'_> {
    /// True if the budget ran out.
    #[inline]
    pub(super) fn egress(&mut self, now: Instant, device: &mut impl Device) -> bool {
        self.blocked_until = None;
        if self.reports.take_due(now) {
            self.interface
                .poll_egress(smoltcp_time(now), device, &mut self.no_sockets);
        }
        let mut budget = BUDGET;
        while self.table.timers.first() <= now
            && let Some(id) = self.table.timers.pop_due(now)
        {
            match self.run_socket(id, now, device, &mut budget) {
                Turn::Done => {}
                Turn::OutOfBudget => return true,
                Turn::LinkFull => {
                    self.blocked_until = Some(now + BLOCKED_RETRY);
                    break;
                }
            }
        }
        false
    }

    /// Leaves the socket's timer at `now` or later, and so behind the sockets that have not had a
    /// turn. Only an unfinished turn leaves it at `now`.
    #[inline(never)]
    fn run_socket(
        &mut self,
        id: Id<Open>,
        now: Instant,
        device: &mut impl Device,
        budget: &mut usize,
    ) -> Turn {
        let Some(entry) = self.table.entries.get_mut(id) else {
            return Turn::Done;
        };
        if let Holder::Service(service) = entry.holder {
            service.serve_tcp(entry.socket.tcp(), &mut self.counters);
        }
        if must_reset(entry, now) {
            self.reset_and_release(id, now, device);
            return Turn::Done;
        }
        let was_open = entry.is_tcp() && entry.socket.tcp().is_open();
        let time = smoltcp_time(now);
        // The end of TIME-WAIT would discard what the application has yet to read.
        let keep = entry.is_tcp()
            && entry.socket.tcp_state() == State::TimeWait
            && entry.socket.tcp().can_recv();
        let mut due = self.interface.poll_at(time, &entry.socket.set);
        if keep && due != Some(smoltcp::time::Instant::ZERO) {
            return Turn::Done;
        }
        while *budget > 0
            && self
                .interface
                .poll_egress(time, device, &mut entry.socket.set)
                != PollResult::None
        {
            *budget -= 1;
            if keep {
                break;
            }
        }
        due = self.interface.poll_at(time, &entry.socket.set);
        if was_open && entry.socket.tcp_state() == State::Closed {
            self.counters.tcp_timed_out += 1;
            entry.failure = Some(Error::TimedOut);
        }
        entry.unsent = due.is_some();
        if is_spent(entry, due.is_none()) {
            self.table.release(id);
            return Turn::Done;
        }
        let due = due.map(|due| Instant::from_micros(due.total_micros().cast_unsigned()));
        match Instant::earliest(due, limit(entry)) {
            None => Turn::Done,
            Some(due) if due > now => {
                self.table.timers.set(id, due);
                Turn::Done
            }
            Some(_) => {
                self.table.timers.set(id, now);
                if *budget == 0 {
                    Turn::OutOfBudget
                } else {
                    Turn::LinkFull
                }
            }
        }
    }

    /// Tells the peer, if the link has room for that.
    pub(super) fn reset_and_release(
        &mut self,
        id: Id<Open>,
        now: Instant,
        device: &mut impl Device,
    ) {
        if let Some(entry) = self.table.entries.get_mut(id)
            && entry.is_tcp()
            && entry.socket.tcp().is_active()
        {
            entry.socket.tcp().abort();
            self.interface
                .poll_egress(smoltcp_time(now), device, &mut entry.socket.set);
        }
        self.table.release(id);
    }
}

/// When a socket that no application holds is taken back, whatever its peer does.
fn limit(entry: &Entry<'_>) -> Option<Instant> {
    match entry.holder {
        Holder::Client(_) => None,
        Holder::Closing(until) => Some(until),
        Holder::Listener(_) | Holder::Service(_) => {
            (entry.socket.tcp_state() == State::SynReceived).then(|| entry.opened + HANDSHAKE_MAX)
        }
    }
}

/// A peer whose data nobody will read is told so (RFC 2525, section 2.17).
fn must_reset(entry: &mut Entry<'_>, now: Instant) -> bool {
    let unread = matches!(
        (entry.holder, entry.key),
        (Holder::Closing(_), Key::Tcp { .. })
    ) && entry.socket.tcp().can_recv();
    unread || limit(entry).is_some_and(|limit| limit <= now)
}

/// Whether a socket can be freed. One in LISTEN has had a bad SYN, or a reset after it.
fn is_spent(entry: &Entry<'_>, nothing_to_send: bool) -> bool {
    match (entry.holder, entry.key) {
        (Holder::Client(_), _) => false,
        (_, Key::Tcp { .. }) => {
            nothing_to_send && matches!(entry.socket.tcp_state(), State::Closed | State::Listen)
        }
        _ => nothing_to_send,
    }
}
