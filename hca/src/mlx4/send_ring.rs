//! The ring of a send queue: giving WQEs to the card, and ringing for them.
//!
//! The card reads ahead, and may run a WQE before the doorbell. So each 64-byte chunk's first word
//! is written last in its chunk, the owner bit is written last of all, and each post stamps the WQE
//! some way ahead as unwritten, unless its stamps must still stand.

use core::cell::Cell;

use super::doorbell::Doorbells;
use super::layout::entry::wqe::{CHUNK, SEGMENT, STAMP, control};
use super::sizes::spare_sends;
use super::wqe;
use crate::common::wqe::{Lkey, flag, segments, suits_blueflame};
use crate::dma::{Region, Ring, RingSize, write_barrier};
use crate::family::{self, Destination, Work, Written};
use crate::hcr::headers::HeaderBuilder;
use crate::hcr::path::Address;
use crate::hcr::wqe::Body;
use crate::types::{Error, QpKind, SendFlags};

pub struct SendRing<'m> {
    ring: Ring<'m, CHUNK>,
    doorbells: &'m Doorbells<'m>,
    kind: QpKind,
    lkey: Lkey,
    spare: u32,
    /// The QP's number in the card, where a doorbell has it.
    number: Cell<u32>,
    /// The running index of the next WQE.
    head: Cell<u32>,
    /// A WQE has taken more than one chunk. Until then, the stamps of `prepare` all stand.
    needs_stamps: Cell<bool>,
    headers: HeaderBuilder,
}

impl<'m> SendRing<'m> {
    pub fn new(
        memory: Region<'m>,
        size: RingSize,
        doorbells: &'m Doorbells<'m>,
        kind: QpKind,
        lkey: u32,
    ) -> Self {
        Self {
            ring: Ring::new(memory, size),
            doorbells,
            kind,
            lkey: Lkey::new(lkey),
            spare: spare_sends(size.stride as usize),
            number: Cell::new(0),
            head: Cell::new(0),
            needs_stamps: Cell::new(false),
            headers: HeaderBuilder::new(kind),
        }
    }

    /// Writes the control segment, which gives the WQE at `index` to the card.
    #[inline(always)]
    fn hand_over(
        &self,
        index: u32,
        wqe: Region<'_>,
        work: &Work<'_, '_, Address>,
        body: &Body,
        is_pushed: bool,
    ) {
        let flags = body.flags | flag(work.signalled, control::SIGNAL);
        let fence = flag(work.flags.contains(SendFlags::FENCE), control::FENCE);
        // One that goes by BlueFlame has to say which QP and which place in the ring it is for.
        let qpn = flag(is_pushed, self.number.get());
        let place = flag(is_pushed, (index & 0xffff) << 8);

        let flags_immediate = u64::from(flags) << 32 | u64::from(body.immediate);
        wqe.put64(control::FLAGS, flags_immediate);
        wqe.put32(control::SIZE, qpn | fence | segments(body.len));
        write_barrier();
        let owner = flag(self.ring.is_odd_lap(index), control::OWNER);
        wqe.put32(
            control::OWNER_OPCODE,
            owner | place | u32::from(body.opcode),
        );
    }
}

impl family::SendRing for SendRing<'_> {
    type Address = Address;

    /// No WQE is the card's, and no chunk is written.
    fn prepare(&self, number: u32) {
        self.number.set(number << 8);
        self.head.set(0);
        self.needs_stamps.set(false);
        self.headers.restart();
        for wqe in (0..self.ring.entries()).map(|index| self.ring.entry(index)) {
            wqe.put32(control::OWNER_OPCODE, control::OWNER);
            wqe.put32(control::SIZE, (wqe.len() / SEGMENT) as u32);
            stamp(wqe);
        }
    }

    #[inline(always)]
    fn write(&self, work: &Work<'_, '_, Address>) -> Result<Written<'_>, Error> {
        let index = self.head.get();
        let wqe = self.ring.entry(index);
        let body = match &work.destination {
            Some(
                to @ Destination {
                    route: Some(route), ..
                },
            ) => {
                let headers = self.headers.build(to, route, work)?;
                wqe::special(wqe, work, route.vector, &headers, self.kind, self.lkey)
            }
            Some(to) => wqe::datagram(wqe, work, to, self.lkey),
            None => wqe::reliable(wqe, work, self.lkey),
        };
        if body.len > CHUNK {
            self.needs_stamps.set(true);
        }
        if self.needs_stamps.get() {
            stamp(self.ring.entry(index.wrapping_add(self.spare)));
        }
        self.head.set(index.wrapping_add(1));
        let to_push = if suits_blueflame(work, self.kind) && self.doorbells.fits_blueflame(body.len)
        {
            self.hand_over(index, wqe, work, &body, true);
            Some(match body.len {
                ..=CHUNK => wqe.part(0, CHUNK),
                len => wqe.part(0, len.next_multiple_of(CHUNK)),
            })
        } else {
            self.hand_over(index, wqe, work, &body, false);
            None
        };
        let name = index as u16;
        Ok(Written { name, to_push })
    }

    #[inline(always)]
    fn ring_doorbell(&self, to_push: Option<Region<'_>>) {
        match to_push {
            Some(wqe) => self.doorbells.push_blueflame(wqe),
            None => self.doorbells.ring_send(self.number.get()),
        }
    }
}

/// Marks each chunk but the first, which the owner bit guards, as unwritten.
#[inline]
fn stamp(wqe: Region<'_>) {
    for chunk in 1..wqe.len() / CHUNK {
        wqe.put32(chunk * CHUNK, STAMP);
    }
}
