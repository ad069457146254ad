//! When a connection's oldest segment is to be sent again, ahead of smoltcp's own timeout.
//!
//! smoltcp reads no selective acknowledgements, repairs one hole in a window, and otherwise waits a
//! second at least. This finds losses by time instead, after RFC 8985 and RFC 6582. Each repair is
//! one of smoltcp's fast retransmissions, so it halves the congestion window.

use ironband_hca::{Duration, Instant};
use smoltcp::wire::TcpSeqNumber;

/// What a busy peer may add to two round trips. A needless probe costs half the window.
const PEER_DELAY: Duration = Duration::from_millis(50);
/// The same, once the path has lost something, so that silence more likely means loss.
const LOSSY_DELAY: Duration = Duration::from_millis(10);
/// How long a peer may hold back its acknowledgement of a single segment.
const ACK_DELAY: Duration = Duration::from_millis(200);
/// A loss that is not repaired by then is left to smoltcp's timeout, which starts slowly again. This
/// is its least, so nothing here interferes once it has fired. Each probe puts it off, so the last
/// comes when it would have.
const PATIENCE: Duration = Duration::from_secs(1);

/// Why a segment is sent again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    /// The peer has what was sent after it.
    Hole,
    /// The peer has said nothing new.
    Silence,
}

#[derive(Clone, Copy)]
struct RoundTrip {
    smoothed: Duration,
    least: Duration,
}

/// From a retransmission until all that was then under way has been acknowledged.
#[derive(Clone, Copy)]
struct Repair {
    end: TcpSeqNumber,
    /// The last progress before it.
    since: Instant,
}

#[derive(Default)]
pub(super) struct Recovery {
    round_trip: Option<RoundTrip>,
    /// The end of the one segment that is being timed, and when it left.
    timed: Option<(TcpSeqNumber, Instant)>,
    repair: Option<Repair>,
    is_lossy: bool,
    /// When a second segment last joined a single one, which ends the wait for a delayed
    /// acknowledgement and begins a shorter one.
    joined: Instant,
    /// When the oldest segment became the oldest. The rest of the fields are about that segment.
    oldest_since: Instant,
    /// When it was last sent again, and the end of all that was then under way.
    resent: Option<(Instant, TcpSeqNumber)>,
    hole_seen: Option<Instant>,
    probes: u32,
}

impl Recovery {
    /// Something is sent while nothing is under way.
    pub(super) fn on_start(&mut self, now: Instant) {
        self.oldest_since = now;
        (self.resent, self.hole_seen, self.probes) = (None, None, 0);
    }

    /// Something new is sent while a single segment is under way.
    pub(super) fn on_second(&mut self, now: Instant) {
        self.joined = now;
    }

    /// A segment that ends at `end` is sent for the first time.
    pub(super) fn on_sent(&mut self, end: TcpSeqNumber, now: Instant) {
        self.timed.get_or_insert((end, now));
    }

    /// A segment is sent again, so the next acknowledgement times nothing (Karn's rule).
    pub(super) fn on_resent(&mut self, snd_max: TcpSeqNumber, now: Instant) {
        (self.timed, self.resent) = (None, Some((now, snd_max)));
        self.repair.get_or_insert(Repair {
            end: snd_max,
            since: self.oldest_since,
        });
    }

    /// What [`Self::due`] asked for is being done.
    pub(super) fn on_due(&mut self, cause: Cause, snd_max: TcpSeqNumber, now: Instant) {
        self.probes += u32::from(cause == Cause::Silence);
        self.on_resent(snd_max, now);
    }

    /// The peer has acknowledged something new, up to `snd_una`. `is_single` if that is one segment.
    pub(super) fn on_progress(&mut self, snd_una: TcpSeqNumber, is_single: bool, now: Instant) {
        if let Some((_, sent)) = self.timed.take_if(|(end, _)| snd_una >= *end) {
            self.measure(now - sent);
        }
        let is_partial = self.resent.is_some_and(|(_, end)| snd_una < end);
        // After a probe, a peer that takes more than the copy may only have been slow.
        let was_lost = self.probes == 0 || self.hole_seen.is_some() || is_single;
        self.on_start(now);
        self.repair.take_if(|repair| snd_una >= repair.end);
        if is_partial && was_lost {
            self.on_hole(now);
        }
    }

    /// The peer lacks the oldest segment, but has one that was sent after it.
    pub(super) fn on_hole(&mut self, now: Instant) {
        self.hole_seen.get_or_insert(now);
        self.is_lossy = true;
    }

    fn measure(&mut self, sample: Duration) {
        let (smoothed, least) = (sample, sample);
        let known = self.round_trip.get_or_insert(RoundTrip { smoothed, least });
        known.smoothed = Duration::from_micros((known.smoothed.times(7) + sample).as_micros() / 8);
        known.least = known.least.min(sample);
    }

    /// For a connection with something under way. `is_single` if that is one segment.
    pub(super) fn due(&self, is_single: bool) -> Option<(Instant, Cause)> {
        let RoundTrip { smoothed, least } = self.round_trip?;
        let due = match (self.hole_seen, self.resent) {
            // The segment may only have been overtaken.
            (Some(seen), None) => {
                let reordering = Duration::from_micros(least.as_micros() / 4);
                (seen + reordering, Cause::Hole)
            }
            (_, resent) => {
                let delay = match (is_single, self.is_lossy) {
                    (true, _) => ACK_DELAY,
                    (false, true) => LOSSY_DELAY,
                    (false, false) => PEER_DELAY,
                };
                let wait = (smoothed.times(2) + delay).times(2u64.saturating_pow(self.probes));
                let sent = resent.map_or(self.oldest_since, |(at, _)| at);
                (sent.max(self.joined) + wait, Cause::Silence)
            }
        };
        let since = self.repair.map_or(self.oldest_since, |repair| repair.since);
        let limit = since + PATIENCE;
        let owes_a_probe = self.probes > 0 && self.resent.is_some_and(|(at, _)| at < limit);
        (due.0 < limit || owes_a_probe).then_some((due.0.min(limit), due.1))
    }
}
