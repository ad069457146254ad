//! The send queue: doorbells, prefetching, and the parsing of WQEs.

use std::ops::Range;

use crate::card::Device;
use crate::card::limits::flag;
use crate::card::queue::{Completion, Denied, Domain, Qp, Right, Service, Syndrome, WorkRing};
use crate::layout::context::qp;
use crate::layout::ring::{atomic, control, cqe, datagram, rdma, segment};
use crate::layout::{Field, array};
use crate::trace::{SendForm, Usage};

const CHUNK_BYTES: usize = 64;
const PREFETCH_BYTES: usize = 2048;
/// The first word of a chunk that the card must not take from its prefetch.
const STAMP: [u8; 4] = [0xff; 4];
/// No driver stamps WQEs this wide.
const UNSTAMPED_STRIDE: usize = 1024;
/// How often an idle send queue is prefetched.
const PREFETCH_CHANCE: f64 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Operation {
    Nop = 0x00,
    Write = 0x08,
    WriteImmediate = 0x09,
    Send = 0x0a,
    SendImmediate = 0x0b,
    Read = 0x10,
    CompareSwap = 0x11,
    FetchAdd = 0x12,
}

const OPERATIONS: [(Operation, SendForm); 8] = [
    (Operation::Send, SendForm::Send),
    (Operation::SendImmediate, SendForm::SendImmediate),
    (Operation::Write, SendForm::Write),
    (Operation::WriteImmediate, SendForm::WriteImmediate),
    (Operation::Read, SendForm::Read),
    (Operation::CompareSwap, SendForm::CompareSwap),
    (Operation::FetchAdd, SendForm::FetchAdd),
    (Operation::Nop, SendForm::Nop),
];

const FLAGS: [(Field, SendForm); 4] = [
    (control::SOLICITED, SendForm::Solicited),
    (control::FENCE, SendForm::Fence),
    (control::IP_CHECKSUM, SendForm::Checksum),
    (control::FORCE_LOOPBACK, SendForm::ForceLoopback),
];

impl Operation {
    /// Whether the responder sends data back.
    pub fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::CompareSwap | Self::FetchAdd)
    }

    pub fn has_immediate(self) -> bool {
        matches!(self, Self::SendImmediate | Self::WriteImmediate)
    }

    /// Where a WQE's data segments start, or `None` if the service lacks this operation.
    fn header_bytes(self, service: Service) -> Option<usize> {
        match (self, service) {
            (Self::Send | Self::SendImmediate, Service::Ud) => Some(datagram::BYTES),
            (Self::Nop | Self::Send | Self::SendImmediate, _) => Some(control::BYTES),
            (Self::Write | Self::WriteImmediate, Service::Rc | Service::Uc) => Some(rdma::BYTES),
            (Self::Read, Service::Rc) => Some(rdma::BYTES),
            (Self::CompareSwap | Self::FetchAdd, Service::Rc) => Some(atomic::BYTES),
            _ => None,
        }
    }
}

/// Host memory that a WQE points to.
#[derive(Clone, Copy)]
pub(super) struct Pointer {
    pub key: u32,
    pub address: u64,
    pub length: u32,
}

impl Pointer {
    pub fn parse(bytes: &[u8]) -> Self {
        Self {
            key: segment::KEY.get(bytes),
            address: segment::ADDRESS.in_place(bytes),
            length: segment::LENGTH.get(bytes),
        }
    }
}

enum Segment {
    Inline(Range<usize>),
    Pointer(Pointer),
}

impl Segment {
    fn length(&self) -> u64 {
        match self {
            Self::Inline(range) => range.len() as u64,
            Self::Pointer(pointer) => pointer.length.into(),
        }
    }
}

pub(super) struct SendWqe {
    /// How many WQEs came before it.
    pub index: u32,
    pub operation: Operation,
    pub bytes: Vec<u8>,
    segments: Vec<Segment>,
    pub length: u64,
    /// It cannot be carried out, and will complete with this.
    pub error: Option<Syndrome>,
}

impl SendWqe {
    #[inline(always)]
    pub fn has(&self, flag: Field) -> bool {
        flag.is_set(&self.bytes)
    }

    pub fn immediate(&self) -> Option<u32> {
        self.operation
            .has_immediate()
            .then(|| control::IMMEDIATE.get(&self.bytes))
    }

    pub fn pointers(&self) -> impl Iterator<Item = Pointer> {
        self.segments.iter().filter_map(|segment| match segment {
            Segment::Pointer(pointer) => Some(*pointer),
            Segment::Inline(_) => None,
        })
    }
}

pub(in crate::card) struct SendQueue {
    ring: WorkRing,
    /// How many WQEs the card has taken.
    next: u32,
    /// How many of those a completion has reported.
    retired: u32,
    /// A doorbell has rung since the card last found the queue empty.
    pub is_awake: bool,
    /// A copy of the next WQE, which came by BlueFlame.
    pushed: Option<Vec<u8>>,
    /// The index and old contents of a WQE that was prefetched while it had no stamps.
    prefetched: Option<(u32, Vec<u8>)>,
}

impl SendQueue {
    pub fn new(ring: WorkRing) -> Self {
        Self {
            ring,
            next: 0,
            retired: 0,
            is_awake: false,
            pushed: None,
            prefetched: None,
        }
    }
}

fn unstamped_chunks(wqe: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let later_chunks = (0..)
        .step_by(CHUNK_BYTES)
        .zip(wqe.chunks(CHUNK_BYTES))
        .skip(1);
    later_chunks.filter(|(_, chunk)| !chunk.starts_with(&STAMP))
}

fn is_prefetched(qp: &Qp) -> bool {
    qp.get(qp::NO_PREFETCH) == 0
}

fn needs_stamps(qp: &Qp) -> bool {
    is_prefetched(qp) && (CHUNK_BYTES + 1..UNSTAMPED_STRIDE).contains(&qp.send.ring.stride)
}

impl Device<'_> {
    pub(in crate::card) fn check_send_queue_is_stamped(&mut self, qp: &Qp) {
        let ring = qp.send.ring;
        let mut wqe = vec![
            0;
            if needs_stamps(qp) {
                ring.stride
            } else {
                control::BYTES
            }
        ];
        let unready = (0..ring.entries).find(|&index| {
            self.peek_wqe(&ring, index, &mut wqe);
            !control::OWNER.is_set(&wqe) || unstamped_chunks(&wqe).next().is_some()
        });
        if let Some(index) = unready {
            let number = qp.number;
            violation!(
                self,
                Prefetch,
                "WQE {index} of new QP {number:#x} lacks its owner bit or stamps"
            );
        }
    }

    pub(in crate::card) fn answer_send_doorbell(
        &mut self,
        page: u32,
        number: u32,
        pushed: Option<Vec<u8>>,
    ) {
        self.with_qp(self.hca.tables.qp_slot(number), |device, qp| {
            let (own_number, own_page) = (qp.number, qp.get(qp::UAR));
            if number != own_number {
                return violation!(
                    device,
                    QpNumber,
                    "QP {own_number:#x} was rung as {number:#x}"
                );
            }
            if page != own_page {
                return violation!(
                    device,
                    DoorbellPage,
                    "QP {number:#x} of UAR {own_page} rang on {page}"
                );
            }
            // The card may have found the WQE in memory already, or still be busy with earlier ones.
            let is_next =
                |wqe: &Vec<u8>| control::BLUEFLAME_INDEX.get(wqe) == qp.send.next & 0xffff;
            if let Some(wqe) = pushed.filter(is_next) {
                qp.send.pushed = Some(wqe);
            }
            qp.send.is_awake = true;
            device.schedule(qp);
        });
    }

    /// The first word of the next WQE, if the driver has handed that over.
    fn posted_word(&mut self, queue: &SendQueue) -> Option<[u8; 4]> {
        let mut word = [0; 4];
        self.peek_wqe(&queue.ring, queue.next, &mut word);
        (control::OWNER.is_set(&word) == (queue.next & queue.ring.entries != 0)).then_some(word)
    }

    /// Completes the next WQE as flushed. Returns whether there was one.
    pub(super) fn flush_send_wqe(&mut self, qp: &mut Qp) -> bool {
        qp.send.is_awake = qp.send.is_awake && self.posted_word(&qp.send).is_some();
        if qp.send.is_awake {
            let index = qp.send.next;
            (qp.send.next, qp.send.pushed) = (index.wrapping_add(1), None);
            self.fail_send(qp, index, Syndrome::Flushed);
        }
        qp.send.is_awake
    }

    /// Takes the next WQE, whether or not its own doorbell has rung yet.
    pub(super) fn take_send_wqe(&mut self, qp: &mut Qp) -> Option<SendWqe> {
        if !qp.send.is_awake {
            return None;
        }
        if self.posted_word(&qp.send).is_none() {
            if qp.send.pushed.take().is_some() {
                violation!(
                    self,
                    BlueFlame,
                    "QP {:#x} pushed a WQE that it had not posted",
                    qp.number
                );
            }
            qp.send.is_awake = false;
            self.prefetch(qp);
            return None;
        }
        let bytes = self.fetch(qp);
        let index = qp.send.next;
        qp.send.next = index.wrapping_add(1);
        self.check_headroom(qp);
        let mut wqe = SendWqe {
            index,
            operation: Operation::Nop,
            bytes,
            segments: Vec::new(),
            length: 0,
            error: None,
        };
        wqe.error = self.parse(qp, &mut wqe).err();
        Some(wqe)
    }

    fn fetch(&mut self, qp: &mut Qp) -> Vec<u8> {
        let (index, number) = (qp.send.next, qp.number);
        let mut bytes = vec![0; qp.send.ring.stride];
        self.peek_wqe(&qp.send.ring, index, &mut bytes);
        let size = (control::SIZE.get(&bytes) as usize * segment::BYTES).min(bytes.len());
        let prefetched = qp.send.prefetched.take_if(|(at, _)| *at == index);
        if let Some(pushed) = qp.send.pushed.take() {
            // Silicon is free to drop the copy and read the ring.
            if pushed != bytes[..size] {
                violation!(
                    self,
                    BlueFlame,
                    "QP {number:#x} pushed a WQE unlike that in its ring"
                );
            }
            self.note_form(qp, SendForm::BlueFlame);
            return bytes;
        }
        self.log.counts.dma_reads += 1;
        for (at, old) in prefetched.iter().flat_map(|(_, old)| unstamped_chunks(old)) {
            if at < size && bytes[at..][..CHUNK_BYTES] != *old {
                violation!(
                    self,
                    Prefetch,
                    "WQE {index} of QP {number:#x} was prefetched unstamped"
                );
                bytes[at..][..CHUNK_BYTES].copy_from_slice(old);
            }
        }
        bytes
    }

    /// Remembers one WQE of the next 2 KiB, if it has a chunk that looks valid.
    fn prefetch(&mut self, qp: &mut Qp) {
        if !(self.config.stale_prefetch && needs_stamps(qp) && self.chance.happens(PREFETCH_CHANCE))
        {
            return;
        }
        let ring = qp.send.ring;
        let index = qp.send.next.wrapping_add(
            self.chance
                .rng
                .u32(1..(PREFETCH_BYTES / ring.stride) as u32),
        );
        let mut old = vec![0; ring.stride];
        self.peek_wqe(&ring, index, &mut old);
        // A driver on another thread is not writing this WQE as long as an earlier one is unposted.
        if unstamped_chunks(&old).next().is_some() && self.posted_word(&qp.send).is_none() {
            qp.send
                .prefetched
                .take_if(|(at, _)| at.wrapping_sub(qp.send.next) >= ring.entries);
            qp.send.prefetched.get_or_insert((index, old));
        }
    }

    fn check_headroom(&mut self, qp: &Qp) {
        let SendQueue {
            ring,
            next,
            retired,
            ..
        } = qp.send;
        let spare = if is_prefetched(qp) {
            (PREFETCH_BYTES / ring.stride) as u32 + 1
        } else {
            0
        };
        let outstanding = next.wrapping_sub(retired);
        if outstanding > ring.entries.saturating_sub(spare) {
            violation!(
                self,
                Prefetch,
                "QP {:#x} has {outstanding} of {} WQEs outstanding, but must keep {spare} unused",
                qp.number,
                ring.entries
            );
        }
    }

    fn parse(&mut self, qp: &Qp, wqe: &mut SendWqe) -> Result<(), Syndrome> {
        let code = control::OPCODE.get(&wqe.bytes);
        let size = control::SIZE.get(&wqe.bytes) as usize * segment::BYTES;
        let known = OPERATIONS
            .into_iter()
            .find(|&(operation, _)| operation as u32 == code);
        let start = known.and_then(|(operation, _)| operation.header_bytes(qp.service));
        let start = start.filter(|&start| (start..=wqe.bytes.len()).contains(&size));
        let start = start.filter(|&start| start != atomic::BYTES || self.offers(flag::ATOMICS));
        let (Some((operation, form)), Some(start)) = (known, start) else {
            violation!(
                self,
                SendWqe,
                "WQE {} of {} QP {:#x} has opcode {code:#x} and {size} bytes",
                wqe.index,
                qp.service.name(),
                qp.number
            );
            return Err(Syndrome::LocalOperation);
        };
        wqe.operation = operation;
        if operation != Operation::Nop {
            self.parse_segments(wqe, start..size)?;
        }
        self.note_form(qp, form);
        self.note_forms(qp, wqe);
        Ok(())
    }

    fn parse_segments(
        &mut self,
        wqe: &mut SendWqe,
        Range { start: mut at, end }: Range<usize>,
    ) -> Result<(), Syndrome> {
        while at < end {
            let bytes: [u8; segment::BYTES] = array(&wqe.bytes, at);
            let segment = if segment::INLINE.is_set(&bytes) {
                let data = at + 4..at + 4 + segment::LENGTH.get(&bytes) as usize;
                let limit = end.min((at + 1).next_multiple_of(CHUNK_BYTES));
                if data.end > limit || (wqe.operation.fetches() && !data.is_empty()) {
                    violation!(
                        self,
                        InlineSegment,
                        "a {:?} WQE has inline data at {data:?}, where it must end by {limit}",
                        wqe.operation
                    );
                    return Err(Syndrome::LocalOperation);
                }
                at = data.end.next_multiple_of(segment::BYTES);
                Segment::Inline(data)
            } else {
                at += segment::BYTES;
                Segment::Pointer(Pointer::parse(&bytes))
            };
            wqe.length += segment.length();
            wqe.segments.push(segment);
        }
        Ok(())
    }

    pub(super) fn note_form(&mut self, qp: &Qp, form: SendForm) {
        self.note(Usage::Send {
            service: qp.service.name(),
            form,
        });
    }

    fn note_forms(&mut self, qp: &Qp, wqe: &SendWqe) {
        for (flag, form) in FLAGS {
            if wqe.has(flag) {
                self.note_form(qp, form);
            }
        }
        let is_signalled = wqe.has(control::SIGNALLED);
        self.note_form(
            qp,
            if is_signalled {
                SendForm::Signalled
            } else {
                SendForm::Unsignalled
            },
        );
        let pointers = wqe.pointers().count();
        for (applies, form) in [
            (wqe.segments.len() > pointers, SendForm::Inline),
            (pointers > 0, SendForm::Pointer),
            (pointers > 1, SendForm::Gather),
            (wqe.segments.is_empty(), SendForm::Empty),
        ] {
            if applies {
                self.note_form(qp, form);
            }
        }
    }

    /// Reads `data.len()` bytes of a WQE's message, from `offset` on.
    pub(super) fn gather(
        &mut self,
        domain: Domain,
        wqe: &SendWqe,
        mut offset: u64,
        mut data: &mut [u8],
    ) -> Result<(), Denied> {
        for segment in &wqe.segments {
            let skip = offset.min(segment.length());
            let count = (segment.length() - skip).min(data.len() as u64) as usize;
            let (part, rest) = data.split_at_mut(count);
            match segment {
                _ if count == 0 => {}
                Segment::Inline(range) => {
                    part.copy_from_slice(&wqe.bytes[range.start + skip as usize..][..count])
                }
                Segment::Pointer(Pointer { key, address, .. }) => {
                    let address = address.checked_add(skip).ok_or(Denied)?;
                    let grant =
                        self.grant(domain, Right::LocalRead, *key, address, count as u64)?;
                    self.read_granted(grant, part)?;
                }
            }
            (offset, data) = (offset - skip, rest);
        }
        Ok(())
    }

    pub(super) fn complete_send(&mut self, qp: &mut Qp, wqe: &SendWqe) {
        if wqe.has(control::SIGNALLED) {
            let mut completion = Completion::new(qp.number, wqe.index, true, wqe.operation as u8);
            cqe::LENGTH.set(&mut completion.entry, wqe.length);
            qp.send.retired = wqe.index.wrapping_add(1);
            self.complete(qp.get(qp::SEND_CQ), completion);
        }
    }

    pub(super) fn fail_send(&mut self, qp: &mut Qp, index: u32, syndrome: Syndrome) {
        qp.send.retired = index.wrapping_add(1);
        self.count_failure(syndrome, true);
        self.complete(
            qp.get(qp::SEND_CQ),
            Completion::failed(qp.number, index, true, syndrome),
        );
    }
}
