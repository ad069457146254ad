//! Runs the sockets that have something to send or a timer due, and frees those that are done.
//! Runs in the DPC, and again after the tasks.

use ironband_hca::{Duration, Id, Instant};
use smoltcp::phy::{Device, TxToken};

use super::table::{Entry, Holder, Open};
use super::{BLOCKED_RETRY, Net, smoltcp_time};

/// Packets sent in one step.
const BUDGET: usize = 64;
/// How long a dropped datagram socket waits for the link to take more of its queue.
const LINGER: Duration = Duration::from_secs(10);

impl Net<'_> {
    /// True if the budget ran out.
    #[inline]
    pub(super) fn egress(&mut self, now: Instant, device: &mut impl Device) -> bool {
        self.blocked_until = None;
        self.deadline() <= now && self.run_due(now, device)
    }

    fn run_due(&mut self, now: Instant, device: &mut impl Device) -> bool {
        if self.reports.is_due(now) {
            let time = smoltcp_time(now);
            self.interface
                .poll_egress(time, device, &mut self.no_sockets);
            self.reports.on_polled(now, device.transmit(time).is_none());
        }
        let mut budget = BUDGET;
        while self.table.timers.first() <= now
            && let Some(id) = self.table.timers.pop_due(now)
        {
            let due = match self.table.entries.get(id).is_some_and(Entry::is_tcp) {
                true => self.run_tcp(id, now, device, &mut budget),
                false => self.run_datagrams(id, now, device, &mut budget),
            };
            let Some(due) = due else { continue };
            // An unfinished turn goes behind the sockets that have not had one.
            self.table.timers.set(id, due.max(now));
            if due <= now {
                if budget > 0 {
                    self.blocked_until = Some(now + BLOCKED_RETRY);
                }
                return budget == 0;
            }
        }
        false
    }

    /// Gives a UDP or ICMP socket its turn, and says when it needs the next.
    fn run_datagrams(
        &mut self,
        id: Id<Open>,
        now: Instant,
        device: &mut impl Device,
        budget: &mut usize,
    ) -> Option<Instant> {
        let entry = self.table.entries.get_mut(id)?;
        let (socket, budget_before) = (&mut entry.socket.datagrams, *budget);
        while !socket.unsent.is_empty()
            && *budget > 0
            && let Some(token) = device.transmit(smoltcp_time(now))
            && let Some(packet) = socket.unsent.pop()
        {
            token.consume(packet.len(), |frame| frame.copy_from_slice(packet));
            (*budget, entry.progress) = (*budget - 1, now);
        }
        entry.unsent = !socket.unsent.is_empty();
        let due = entry.unsent.then_some(now);
        if entry.holder == Holder::Closing && (!entry.unsent || entry.progress + LINGER <= now) {
            self.table.release(id);
            return None;
        }
        if *budget < budget_before && core::mem::take(&mut socket.wants_room) {
            self.table.wake(id);
        }
        due
    }
}
