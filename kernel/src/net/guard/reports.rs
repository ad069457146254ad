//! The timers of multicast reports.

use ironband_hca::{Duration, Instant};

/// When to let smoltcp send IGMP and MLD reports. It keeps their timers to itself, so after a query
/// it is polled for as long as a querier usually allows.
#[derive(Default)]
pub(in crate::net) struct Reports {
    next: Option<Instant>,
    until: Instant,
}

impl Reports {
    const PERIOD: Duration = Duration::from_millis(500);
    const RESPONSE_TIME_MAX: Duration = Duration::from_secs(26);

    pub(in crate::net) fn next(&self) -> Option<Instant> {
        self.next
    }

    pub(in crate::net) fn send_now(&mut self) {
        self.next = Some(Instant::ZERO);
    }

    pub(in crate::net) fn on_query(&mut self, now: Instant) {
        self.until = now + Self::RESPONSE_TIME_MAX;
        self.next.get_or_insert(now);
    }

    pub(in crate::net) fn is_due(&self, now: Instant) -> bool {
        self.next.is_some_and(|next| next <= now)
    }

    /// Nor does smoltcp say that a report found the link full.
    pub(in crate::net) fn on_polled(&mut self, now: Instant, link_is_full: bool) {
        self.next = (link_is_full || now < self.until).then(|| now + Self::PERIOD);
    }
}
