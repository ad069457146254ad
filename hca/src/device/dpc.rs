//! The DPC: reads the card's events, and tells the tables and the layers above.

use super::Device;
use super::tables::Tables;
use super::tables::objects::ObjectState;
use crate::family::{CardEvent, Family};
use crate::types::{Event, QpState, Tag};
use crate::{Duration, Instant};

/// The most events handled in one round. The card judges overflow by what was last released, so a
/// family's event queue needs this much spare room.
const BUDGET: u32 = 64;
/// Without interrupts, events are read a quarter of the time since the last, within these bounds.
const POLL_INTERVAL_MIN: Duration = Duration::from_micros(20);
const POLL_INTERVAL_MAX: Duration = Duration::from_millis(1);

/// True if events are left for another round.
pub fn service<'m, F: Family<'m>>(device: &Device<'m, F>, now: Instant) -> bool {
    let more = device.family.has_event() && drain(device, now);
    if more {
        device.schedule.poll_again();
    } else if device.family.is_polled() {
        let quiet = Duration::from_micros((now - device.last_event.get()).as_micros() / 4);
        let interval = quiet.clamp(POLL_INTERVAL_MIN, POLL_INTERVAL_MAX);
        device.schedule.wake_at(now + interval);
    }
    more
}

/// For a card that has an event.
fn drain<'m, F: Family<'m>>(device: &Device<'m, F>, now: Instant) -> bool {
    let (family, tables) = (&device.family, &mut *device.tables());
    let (mut taken, mut more) = (0, true);
    while more && taken < BUDGET && tables.events.has_room() {
        let mut is_of_cq = false;
        family.take_event(|event| {
            is_of_cq = matches!(event, CardEvent::Completions { .. });
            dispatch(device, tables, event)
        });
        // This covers the events that the family keeps to itself.
        if !is_of_cq {
            device.waker.wake();
        }
        (taken, more) = (taken + 1, family.has_event());
    }
    family.release_events(!more);
    device.last_event.set(now);
    more
}

/// False if the event names nothing that the card has from us.
fn dispatch<'m, F: Family<'m>>(
    device: &Device<'m, F>,
    tables: &mut Tables<'m, F>,
    event: CardEvent,
) -> bool {
    let unless_closing =
        |state: &ObjectState, event: fn(Tag) -> Event| (!state.closing).then(|| event(state.tag));
    let known = match event {
        CardEvent::Completions { cq } => tables.cqs.find(cq).map(|(state, cq)| {
            cq.seat.queue.on_event();
            unless_closing(state, Event::Completions)
        }),
        CardEvent::CqFailed(cq) => {
            (tables.cqs.find(cq)).map(|(state, _)| unless_closing(state, Event::QueueFailed))
        }
        CardEvent::SrqFailed(srq) => {
            (tables.srqs.find(srq)).map(|(state, _)| unless_closing(state, Event::QueueFailed))
        }
        CardEvent::Qp(number, event) => (tables.qps.find(number))
            .filter(|(_, qp)| qp.state != QpState::Reset)
            .map(|(_, qp)| {
                qp.on_event(event);
                (!qp.closing).then_some(Event::Qp(qp.setup.spec.tag, event))
            }),
        CardEvent::Port(port, update) => {
            return tables.ports.change(port, |data| data.note_update(update));
        }
        CardEvent::Fatal(fault) => {
            device.reset.raise(fault);
            return true;
        }
    };
    if let Some(Some(event)) = known {
        tables.events.push(event);
    }
    known.is_some()
}
