//! The connection manager's timeouts. A time code `n` stands for 4.096 µs × 2ⁿ.
//!
//! A code from the wire can ask for hours, so each is kept within bounds before it is used.

use ironband_hca::Duration;

/// 4 ms to 17 s.
const CODES: core::ops::RangeInclusive<u8> = 10..=22;
/// 69 s, which is what Linux's RDMA-CM asks for.
const SERVICE_CODE_MAX: u8 = 24;
/// What our own MRAs ask for: 4.3 s. Each repeat of the message draws another.
pub(super) const MRA_SERVICE_CODE: u8 = 20;
/// How long a message waits for the application or the card.
pub(super) const SERVICE_TIMEOUT: Duration = Duration::from_secs(30);
/// A DREQ is repeated less often than a REQ, since it holds a slot that nobody is waiting on.
pub(super) const DREQ_RETRIES_MAX: u8 = 3;

pub(super) fn bounded(code: u8) -> u8 {
    code.clamp(*CODES.start(), *CODES.end())
}

pub(super) fn duration(code: u8) -> Duration {
    Duration::from_ib_code(bounded(code))
}

/// The code nearest to a round trip and then `delay`. With the responder's ACK delay it is the ACK
/// timeout, and with a CM's response time it is how long its peer should wait.
pub(super) fn round_trip_and(lifetime: u8, delay: u8) -> u8 {
    let round_trip = lifetime.saturating_add(1);
    bounded(
        round_trip
            .max(delay)
            .saturating_add(u8::from(round_trip.abs_diff(delay) <= 1)),
    )
}

/// How long the active side waits for an answer: two packet lifetimes and the peer's response time.
pub(super) fn answer_timeout(lifetime: u8, response: u8) -> Duration {
    Duration::from_ib_code(lifetime.min(*CODES.end() - 1)).times(2) + duration(response)
}

/// How long to wait after an MRA.
pub(super) fn after_mra(service: u8, ack_timeout: u8) -> Duration {
    Duration::from_ib_code(service.min(SERVICE_CODE_MAX)) + duration(ack_timeout)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn opensm_defaults_give_linuxs_figures() {
        assert_eq!(round_trip_and(18, 15), 19);
        assert_eq!(answer_timeout(18, 20).as_millis(), 6_442);
        assert_eq!(after_mra(24, 19).as_secs(), 70);
    }

    #[test]
    fn near_terms_round_the_sum_up() {
        assert_eq!(
            [13, 14, 15, 16].map(|lifetime| round_trip_and(lifetime, 15)),
            [16, 16, 17, 17]
        );
    }

    #[test]
    fn the_largest_codes_wait_seconds_and_not_hours() {
        assert_eq!(answer_timeout(63, 31).as_secs(), 34);
        assert_eq!(after_mra(31, 31).as_secs(), 85);
        assert_eq!(round_trip_and(255, 255), 22);
    }
}
