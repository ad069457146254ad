//! Send queues: writing WQEs and ringing for them.
//!
//! The card reads ahead, and may run a WQE before the doorbell. So each 64-byte chunk's first word
//! is written last in its chunk, the owner bit is written last of all, and a WQE some way ahead is
//! stamped as unwritten for each one posted.

use heapless::Vec;

use super::address::AddressHandle;
use super::dma::{Entry, Ring, write_barrier};
use super::doorbell::Doorbells;
use super::driver::{Driver, check_limit};
use super::layout::entry::QPN_MASK;
use super::layout::entry::wqe::{CHUNK, SEGMENT, STAMP, control, data, datagram, opcode, remote};
use super::limits::Shape;
use super::pages::Slot;
use super::receive::TOO_MANY_SEGMENTS;
use super::special;
use crate::verbs::{Ah, Error, Operation, Payload, PostError, Qp, QpKind, Remote, Send, SendFlags};
use crate::{Buffer, Id, Pool};

pub const SEGMENTS_MAX: usize = 32;
pub const WRONG_OPERATION: Error = Error::Invalid("operation for this kind of queue pair");

pub type Wqe<'m> = Entry<'m, CHUNK>;

/// The control segment's flags for each combination of [`SendFlags`].
const CONTROL_FLAGS: [u8; 16] = {
    let mut table = [0; 16];
    let mut bits = 0;
    while bits < table.len() {
        let flags = SendFlags::from_bits(bits as u8);
        let signal = if flags.contains(SendFlags::SIGNAL) {
            control::SIGNAL
        } else {
            0
        };
        let solicit = if flags.contains(SendFlags::SOLICIT) {
            control::SOLICIT
        } else {
            0
        };
        let checksums = if flags.contains(SendFlags::CHECKSUM) {
            control::CHECKSUMS
        } else {
            0
        };
        table[bits] = (signal | solicit | checksums) as u8;
        bits += 1;
    }
    table
};

/// A WQE that is written but for its control segment.
#[derive(Clone, Copy)]
pub struct Draft {
    pub opcode: u8,
    /// Its length in bytes.
    pub end: usize,
    pub flags: u32,
    pub immediate: u32,
}

/// What a request's payload may be.
#[derive(Clone, Copy)]
pub struct PayloadRules {
    pub lkey: u32,
    pub segments: u8,
    pub inline_len: u16,
}

pub struct SendQueue<'m> {
    ring: Ring<'m, CHUNK>,
    slots: &'m [Slot<'m>],
    /// Running indices: the next WQE to post, and the oldest that has not been retired.
    head: u32,
    tail: u32,
    /// The most that may be outstanding: `depth`, or 0 while none may be posted.
    limit: u32,
    depth: u32,
    /// Unless an earlier one is signalled, this WQE will be, so that the queue cannot fill with
    /// requests that no completion retires.
    signal_at: u32,
    signal_interval: u32,
    spare: u32,
    /// The QP's number in the card.
    pub number: u32,
    pub rules: PayloadRules,
}

impl<'m> SendQueue<'m> {
    pub fn new(
        ring: Ring<'m, CHUNK>,
        slots: &'m [Slot<'m>],
        depth: u32,
        number: u32,
        rules: PayloadRules,
    ) -> Self {
        let signal_interval = depth.div_ceil(2);
        Self {
            ring,
            slots: &slots[..ring.entries() as usize],
            head: 0,
            tail: 0,
            limit: 0,
            depth,
            signal_at: signal_interval.wrapping_sub(1),
            signal_interval,
            spare: Shape::spare_sends(ring.stride()),
            number,
            rules,
        }
    }

    /// Before RST2INIT: no WQE is the card's, and no chunk is written.
    pub fn prepare(&self) {
        for index in 0..self.ring.entries() {
            let wqe = self.ring.entry(index);
            wqe.put32(control::OWNER_OPCODE, control::OWNER);
            wqe.put32(control::SIZE, (wqe.len() / SEGMENT) as u32);
            stamp(wqe);
        }
    }

    /// After 2RST: the buffers go to their pools and the indices start again.
    pub fn rewind(&mut self) {
        self.drop_until(self.head);
        *self = Self::new(self.ring, self.slots, self.depth, self.number, self.rules);
    }

    pub fn set_open(&mut self, open: bool) {
        self.limit = if open { self.depth } else { 0 };
    }

    /// Retires the WQE that a completion names and the unsignalled ones before it. `None` if it is
    /// not outstanding.
    #[inline(always)]
    pub fn retire(&mut self, wqe_index: u16) -> Option<&'m Slot<'m>> {
        let skipped = u32::from(wqe_index.wrapping_sub(self.tail as u16));
        if skipped >= self.head.wrapping_sub(self.tail) {
            return None;
        }
        let index = self.tail.wrapping_add(skipped);
        if skipped != 0 {
            self.drop_until(index);
        }
        self.tail = index.wrapping_add(1);
        self.slots.get(self.ring.position(index))
    }

    #[inline(never)]
    fn drop_until(&mut self, end: u32) {
        while self.tail != end {
            self.slots[self.ring.position(self.tail)].buffer.set(None);
            self.tail = self.tail.wrapping_add(1);
        }
    }

    /// Posts `requests` with one doorbell. `draft` writes all of a WQE but its control segment, or
    /// fails without touching any chunk but the first.
    #[inline(always)]
    pub fn post(
        &mut self,
        doorbells: &mut Doorbells<'m>,
        requests: &mut [Send<'_, 'm>],
        mut draft: impl FnMut(Wqe<'m>, &Send<'_, 'm>) -> Result<Draft, Error>,
    ) -> Result<(), PostError> {
        let first = self.head;
        let room = self.limit.saturating_sub(first.wrapping_sub(self.tail)) as usize;
        if let [request] = requests {
            let refused = |error| PostError { posted: 0, error };
            if room == 0 {
                return Err(refused(self.why_no_room()));
            }
            let wqe = self.ring.entry(first);
            let draft = draft(wqe, request).map_err(refused)?;
            self.head = first.wrapping_add(1);
            // BlueFlame pays only when the card then has nothing at all to fetch.
            let whole =
                matches!(request.payload, Payload::Inline([_, ..])) || draft.opcode == opcode::READ;
            if whole && doorbells.fits_blueflame(draft.end) {
                self.finish::<true>(first, wqe, draft, request);
                doorbells.push_blueflame(wqe, draft.end);
            } else {
                self.finish::<false>(first, wqe, draft, request);
                doorbells.ring_send(self.number);
            }
            return Ok(());
        }

        let fitting = requests.len().min(room);
        let mut outcome = if fitting < requests.len() {
            Err(self.why_no_room())
        } else {
            Ok(())
        };
        let mut index = first;
        for request in &mut requests[..fitting] {
            let wqe = self.ring.entry(index);
            match draft(wqe, request) {
                Ok(draft) => self.finish::<false>(index, wqe, draft, request),
                Err(error) => {
                    outcome = Err(error);
                    break;
                }
            }
            index = index.wrapping_add(1);
        }
        self.head = index;
        if index != first {
            doorbells.ring_send(self.number);
        }
        outcome.map_err(|error| PostError {
            posted: index.wrapping_sub(first) as usize,
            error,
        })
    }

    #[cold]
    fn why_no_room(&self) -> Error {
        if self.limit == self.depth {
            Error::QueueFull
        } else {
            Error::WrongState
        }
    }

    /// Takes the request's buffer, and gives its WQE to the card. One that goes by BlueFlame has to
    /// say which QP and which place in the ring it belongs to.
    #[inline(always)]
    fn finish<const BLUEFLAME: bool>(
        &mut self,
        index: u32,
        wqe: Wqe<'m>,
        draft: Draft,
        request: &mut Send<'_, 'm>,
    ) {
        let slot = &self.slots[self.ring.position(index)];
        let signalled = request.flags.contains(SendFlags::SIGNAL);
        slot.id.set(request.id);
        slot.report.set(signalled);
        if let Payload::Buffer(_) = request.payload
            && let Payload::Buffer(buffer) = core::mem::take(&mut request.payload)
        {
            slot.hold(buffer);
        }

        let mut flags = draft.flags;
        if signalled || index == self.signal_at {
            flags |= control::SIGNAL;
            self.signal_at = index.wrapping_add(self.signal_interval);
        }
        let fence = if request.flags.contains(SendFlags::FENCE) {
            control::FENCE
        } else {
            0
        };
        let owner = if index & self.ring.entries() != 0 {
            control::OWNER
        } else {
            0
        };
        let (qpn, place) = if BLUEFLAME {
            (self.number << 8, (index & 0xffff) << 8)
        } else {
            (0, 0)
        };
        wqe.put32(control::FLAGS, flags);
        wqe.put32(control::IMMEDIATE, draft.immediate);
        wqe.put32(control::SIZE, qpn | fence | (draft.end / SEGMENT) as u32);
        if wqe.len() > CHUNK {
            stamp(self.ring.entry(index.wrapping_add(self.spare)));
        }
        write_barrier();
        wqe.put32(
            control::OWNER_OPCODE,
            owner | place | u32::from(draft.opcode),
        );
    }
}

#[inline(always)]
fn stamp(wqe: Wqe<'_>) {
    for chunk in 1..wqe.len() / CHUNK {
        wqe.put32(chunk * CHUNK, STAMP);
    }
}

impl<'m> Driver<'m> {
    #[inline(always)]
    pub fn post_send(
        &mut self,
        id: Id<Qp>,
        requests: &mut [Send<'_, 'm>],
    ) -> Result<(), PostError> {
        let stale = PostError {
            posted: 0,
            error: Error::Stale,
        };
        let qp = self.qps.get_mut(id).filter(|qp| !qp.closing).ok_or(stale)?;
        if qp.spec.kind != QpKind::Reliable {
            return self.post_unreliable(id, requests);
        }
        let (rules, atomics) = (qp.sends.rules, &self.abilities.atomics);
        qp.sends.post(
            &mut self.doorbells,
            requests,
            |wqe, request| match request.operation {
                Operation::Send => reliable(wqe, opcode::SEND, SEGMENT, 0, request, rules),
                _ => draft_rdma(wqe, request, rules, *atomics),
            },
        )
    }

    #[inline(never)]
    fn post_unreliable(
        &mut self,
        id: Id<Qp>,
        requests: &mut [Send<'_, 'm>],
    ) -> Result<(), PostError> {
        let qp = self.qps.get_mut(id).ok_or(PostError {
            posted: 0,
            error: Error::Stale,
        })?;
        if matches!(qp.spec.kind, QpKind::Smi | QpKind::Gsi) {
            return special::post(self, id, requests);
        }
        let checksums = qp.spec.kind == QpKind::Ipoib && self.abilities.checksums;
        let (rules, port_and_pd, ahs) = (qp.sends.rules, qp.port_and_pd, &self.ahs);
        qp.sends
            .post(&mut self.doorbells, requests, |wqe, request| {
                if request.flags.contains(SendFlags::CHECKSUM) && !checksums {
                    return Err(Error::Unsupported("checksums on this queue pair"));
                }
                draft_datagram(wqe, request, rules, ahs, port_and_pd)
            })
    }
}

#[inline(always)]
fn control_flags(request: &Send<'_, '_>) -> u32 {
    CONTROL_FLAGS[usize::from(request.flags.bits()) % CONTROL_FLAGS.len()].into()
}

#[inline(always)]
fn reliable(
    wqe: Wqe<'_>,
    opcode: u8,
    offset: usize,
    immediate: u32,
    request: &Send<'_, '_>,
    rules: PayloadRules,
) -> Result<Draft, Error> {
    let end = put_payload(wqe, offset, &request.payload, rules)?;
    Ok(Draft {
        opcode,
        end,
        flags: control_flags(request) & !control::CHECKSUMS,
        immediate,
    })
}

/// Everything on a reliable QP but a plain send.
#[inline(never)]
fn draft_rdma(
    wqe: Wqe<'_>,
    request: &Send<'_, '_>,
    rules: PayloadRules,
    atomics: bool,
) -> Result<Draft, Error> {
    let put_remote = |Remote { address, rkey }| {
        wqe.put64(remote::ADDRESS, address);
        wqe.put64(remote::RKEY, u64::from(rkey.0) << 32);
        remote::END
    };
    let put_atomic = |target: Remote, swap_or_add, compare| {
        if !atomics {
            return Err(Error::Unsupported("atomics"));
        }
        if !matches!(&request.payload, Payload::Buffer(old) if old.len() == 8 && !old.is_chained())
        {
            return Err(Error::Invalid("buffer: an atomic needs one of 8 bytes"));
        }
        put_remote(target);
        wqe.put64(remote::SWAP_OR_ADD, swap_or_add);
        wqe.put64(remote::COMPARE, compare);
        Ok(remote::ATOMIC_END)
    };
    let (opcode, offset, immediate) = match request.operation {
        Operation::Send => (opcode::SEND, SEGMENT, 0),
        Operation::SendImmediate(immediate) => (opcode::SEND_IMMEDIATE, SEGMENT, immediate),
        Operation::Write(target) => (opcode::WRITE, put_remote(target), 0),
        Operation::WriteImmediate(target, immediate) => {
            (opcode::WRITE_IMMEDIATE, put_remote(target), immediate)
        }
        Operation::Read(_) if matches!(request.payload, Payload::Inline(_)) => {
            return Err(Error::Invalid("payload: a read needs a buffer"));
        }
        Operation::Read(source) => (opcode::READ, put_remote(source), 0),
        Operation::FetchAdd(target, add) => (opcode::FETCH_ADD, put_atomic(target, add, 0)?, 0),
        Operation::CompareSwap {
            remote,
            compare,
            swap,
        } => (opcode::COMPARE_SWAP, put_atomic(remote, swap, compare)?, 0),
        Operation::Datagram { .. } => return Err(WRONG_OPERATION),
    };
    reliable(wqe, opcode, offset, immediate, request, rules)
}

#[inline(always)]
fn draft_datagram(
    wqe: Wqe<'_>,
    request: &Send<'_, '_>,
    rules: PayloadRules,
    ahs: &Pool<'_, AddressHandle, Ah>,
    port_and_pd: u32,
) -> Result<Draft, Error> {
    let Operation::Datagram { ah, qpn, qkey, .. } = request.operation else {
        return Err(WRONG_OPERATION);
    };
    let handle = ahs.get(ah).ok_or(Error::Stale)?;
    if handle.port_and_pd() != port_and_pd {
        return Err(Error::Invalid(
            "address handle: it is for another port or domain",
        ));
    }
    for (index, word) in handle.words.into_iter().enumerate() {
        wqe.put64(datagram::VECTOR + index * 8, word);
    }
    wqe.put64(
        datagram::QPN_QKEY,
        u64::from(qpn.0 & QPN_MASK) << 32 | u64::from(qkey.0),
    );
    wqe.put64(datagram::ETHERNET, 0);
    let end = put_payload(wqe, datagram::END, &request.payload, rules)?;
    Ok(Draft {
        opcode: opcode::SEND,
        end,
        flags: control_flags(request),
        immediate: 0,
    })
}

/// Writes `payload` from `offset` on, and gives the end of its last segment. An empty one has no
/// segment, since the card takes a count of 0 to mean 2 GiB.
#[inline(always)]
fn put_payload(
    wqe: Wqe<'_>,
    offset: usize,
    payload: &Payload<'_, '_>,
    rules: PayloadRules,
) -> Result<usize, Error> {
    match payload {
        Payload::Buffer(buffer) if !buffer.is_chained() && !buffer.is_empty() => {
            put_pointer(
                wqe,
                offset,
                rules.lkey,
                buffer.bus_address(),
                buffer.len() as u32,
            );
            Ok(offset + SEGMENT)
        }
        Payload::Buffer(buffer) => Ok(put_pointers(
            wqe,
            offset,
            rules.lkey,
            &gather(buffer, rules)?,
        )),
        Payload::Inline([]) | Payload::Empty => Ok(offset),
        Payload::Inline(bytes) if bytes.len() <= rules.inline_len.into() => {
            Ok(put_inline(wqe, offset, bytes))
        }
        Payload::Inline(bytes) => {
            let asked = u32::try_from(bytes.len()).unwrap_or(u32::MAX);
            check_limit("an inline payload's length", asked, rules.inline_len.into())
                .map(|()| offset)
        }
    }
}

/// The address and length of each segment that is not empty.
#[inline(never)]
pub fn gather(
    buffer: &Buffer<'_>,
    rules: PayloadRules,
) -> Result<Vec<(u64, u32), SEGMENTS_MAX>, Error> {
    let mut list = Vec::new();
    for (address, len, _) in buffer.segments().filter(|&(_, len, _)| len != 0) {
        if list.len() == usize::from(rules.segments) || list.push((address, len)).is_err() {
            return Err(TOO_MANY_SEGMENTS);
        }
    }
    Ok(list)
}

/// Last to first, so that each chunk's stamp goes only when the rest of it is written.
#[inline(never)]
pub fn put_pointers(wqe: Wqe<'_>, offset: usize, lkey: u32, list: &[(u64, u32)]) -> usize {
    for (index, &(address, len)) in list.iter().enumerate().rev() {
        put_pointer(wqe, offset + index * SEGMENT, lkey, address, len);
    }
    offset + list.len() * SEGMENT
}

#[inline(always)]
fn put_pointer(wqe: Wqe<'_>, offset: usize, lkey: u32, address: u64, len: u32) {
    wqe.put32(offset + data::LKEY, lkey);
    wqe.put64(offset + data::ADDRESS, address);
    put_count(wqe, offset, len);
}

/// An inline segment may not cross into another chunk, so longer bytes are split.
#[inline(always)]
pub fn put_inline(wqe: Wqe<'_>, offset: usize, bytes: &[u8]) -> usize {
    if bytes.len() <= inline_room(offset) {
        put_inline_segment(wqe, offset, bytes).next_multiple_of(SEGMENT)
    } else {
        put_inline_split(wqe, offset, bytes)
    }
}

#[inline(never)]
fn put_inline_split(wqe: Wqe<'_>, mut offset: usize, mut bytes: &[u8]) -> usize {
    while !bytes.is_empty() {
        let (part, rest) = bytes.split_at(bytes.len().min(inline_room(offset)));
        offset = put_inline_segment(wqe, offset, part);
        bytes = rest;
    }
    offset.next_multiple_of(SEGMENT)
}

#[inline(always)]
fn inline_room(offset: usize) -> usize {
    CHUNK - offset % CHUNK - data::INLINE_HEADER
}

#[inline(always)]
fn put_inline_segment(wqe: Wqe<'_>, offset: usize, bytes: &[u8]) -> usize {
    wqe.put_bytes(offset + data::INLINE_HEADER, bytes);
    put_count(wqe, offset, data::INLINE | bytes.len() as u32);
    offset + data::INLINE_HEADER + bytes.len()
}

/// Past the first chunk, which the owner bit guards, a count may be what replaces a stamp.
#[inline(always)]
fn put_count(wqe: Wqe<'_>, offset: usize, count: u32) {
    if offset >= CHUNK {
        write_barrier();
    }
    wqe.put32(offset + data::COUNT, count);
}
