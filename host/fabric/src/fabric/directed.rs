//! Directed routes: SMPs that list the ports to leave by, and so work before any LID exists.
//!
//! The hop pointer on a link is that link's number, counted from the requester, in both
//! directions. A route may begin with a LID-routed part, but not end with one.

use crate::mad::smp::{
    DR_DLID, DR_SLID, HOP_COUNT, HOP_POINTER, HOPS_MAX, INITIAL_PATH, RETURN_PATH, RETURNING,
};
use crate::mad::{self, Mad, class};
use crate::packet::{PERMISSIVE_LID, Packet};

/// What a switch does with a packet that is addressed to it.
pub(super) enum Step {
    Arrived(Packet),
    Leave(u8, Packet),
    /// The directed part is over; the rest of the way is by LID.
    Route(Packet),
    Discard,
}

pub(super) fn packet(smp: &Mad) -> Packet {
    Packet::new(&mad::smp_headers(PERMISSIVE_LID, PERMISSIVE_LID), smp)
}

/// A response for the LID-routed part of its way, from the node at `lid`.
pub(super) fn routed_home(smp: &Mad, lid: u16) -> Packet {
    Packet::new(&mad::smp_headers(lid, DR_SLID.get(smp)), smp)
}

pub(super) fn at_switch(incoming: Packet, input: u8, own_lid: u16) -> Step {
    let mut smp = match mad::carried_by(&incoming) {
        Some(smp) if mad::CLASS.get(smp) == class::SUBNET_DIRECTED => *smp,
        _ => return Step::Arrived(incoming),
    };
    let (pointer, count) = (HOP_POINTER.get(&smp), HOP_COUNT.get(&smp));
    if count > HOPS_MAX || pointer > count {
        return Step::Discard;
    }
    let (next, path) = match (RETURNING.get(&smp), pointer) {
        (false, _) if pointer == count => return Step::Arrived(incoming),
        (false, _) => {
            RETURN_PATH.nth(pointer.into()).set(&mut smp, input);
            (pointer + 1, INITIAL_PATH)
        }
        (true, 1) if DR_SLID.get(&smp) != PERMISSIVE_LID => {
            HOP_POINTER.set(&mut smp, 0);
            return Step::Route(routed_home(&smp, own_lid));
        }
        (true, 0 | 1) => return Step::Arrived(incoming),
        (true, _) => (pointer - 1, RETURN_PATH),
    };
    HOP_POINTER.set(&mut smp, next);
    match path.nth(next.into()).get(&smp) {
        0 => Step::Discard,
        output => Step::Leave(output, packet(&smp)),
    }
}

/// Checks that an SMP's route ends here, and notes the port for the way back.
pub(super) fn arrive(smp: &mut Mad, input: u8) -> Option<()> {
    let (pointer, count) = (HOP_POINTER.get(smp), HOP_COUNT.get(smp));
    if RETURNING.get(smp) {
        return (pointer <= 1 && mad::IS_RESPONSE.get(smp)).then_some(());
    }
    let ends_here = pointer == count && count <= HOPS_MAX && DR_DLID.get(smp) == PERMISSIVE_LID;
    ends_here.then(|| RETURN_PATH.nth(pointer.into()).set(smp, input))
}
