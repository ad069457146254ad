//! The device's tables. Each has a type of its own and knows no other; [`Tables`] holds them all,
//! and makes the changes that span several.

pub mod domains;
mod events;
pub mod groups;
pub mod mads;
mod numbers;
pub mod objects;
pub mod ports;
pub mod qp;
pub mod qps;
pub mod queues;
pub mod regions;

use core::cell::RefCell;

use super::shortcuts::{CqQueue, QpQueues};
use crate::dma::PAGE;
use crate::family::{DriverWaker, Family, Outcome};
use crate::memory::Seats;
use crate::queue::Pages;
use crate::types::{Cq, Event, Mr, Qp, QpKind, QpState, Transition};
use crate::{Arena, Buffer, BufferQueue, Fifo, Id, Limits, OutOfMemory, Platform, Pool, Usage};
use domains::{AddressTable, DomainTable};
use events::EventQueue;
use groups::GroupTable;
use mads::MadQueues;
use objects::{Object, ObjectState, ObjectTable, Stage};
use ports::PortTable;
use qps::QpTable;
use queues::{CqTable, SrqTable};
use regions::RegionTable;

/// Something that a worker is to bring into line with what is asked of it.
#[derive(Clone, Copy)]
pub enum Job {
    Object(Object),
    Qp(Id<Qp>),
}

#[derive(Clone, Copy, Default)]
pub struct CompletionCounts {
    pub unexpected: u64,
    pub failed: u64,
}

pub struct Tables<'m, F: Family<'m>> {
    waker: &'m DriverWaker<'m>,
    pub pages: Pages<'m>,
    pub domains: DomainTable<'m>,
    /// Each QP's short cut reads them too.
    pub addresses: &'m RefCell<AddressTable<'m, F::Address>>,
    pub regions: RegionTable<'m>,
    pub cqs: CqTable<'m, F>,
    pub srqs: SrqTable<'m, F::SharedRing>,
    pub qps: QpTable<'m, F>,
    /// One for each slot of `cqs`, and of `qps`.
    pub cq_seats: Seats<'m, CqQueue<'m, F>>,
    pub qp_seats: Seats<'m, QpQueues<'m, F>>,
    pub ports: PortTable<'m>,
    pub groups: GroupTable<'m>,
    pub mads: MadQueues<'m>,
    pub jobs: Fifo<'m, Job>,
    pub events: EventQueue<'m>,
    pub completions: CompletionCounts,
    /// Buffers that a failed card may still reach. Only a successful reset frees them.
    quarantine: BufferQueue<'m>,
}

impl<'m, F: Family<'m>> Tables<'m, F> {
    pub fn new(
        arena: &mut Arena<'m>,
        platform: &'m dyn Platform,
        waker: &'m DriverWaker<'m>,
        limits: &Limits,
    ) -> Result<Self, OutOfMemory> {
        let ring_bytes = limits.queue_bytes.saturating_add(F::own_ring_bytes(limits));
        // An object is in the queue at most once, but a region may be freed while it is.
        let jobs = limits.qps + limits.cqs + limits.srqs + 2 * limits.mrs;
        let addresses = RefCell::new(Pool::new(arena, "address handles", limits.ahs)?);
        Ok(Self {
            waker,
            domains: DomainTable::new(arena, limits.pds)?,
            addresses: arena.place("address handles", addresses)?,
            regions: ObjectTable::new(arena, "memory regions", limits.mrs)?,
            cqs: ObjectTable::new(arena, "completion queues", limits.cqs)?,
            srqs: ObjectTable::new(arena, "shared receive queues", limits.srqs)?,
            qps: QpTable::new(arena, limits.qps)?,
            cq_seats: Seats::new(arena, "completion queues", limits.cqs)?,
            qp_seats: Seats::new(arena, "queue pairs", limits.qps)?,
            ports: PortTable::new(waker),
            groups: GroupTable::new(arena, waker, limits)?,
            mads: MadQueues::new(arena, waker, limits.mads)?,
            jobs: Fifo::new(arena, "driver jobs", jobs)?,
            events: EventQueue::new(arena, waker)?,
            completions: CompletionCounts::default(),
            quarantine: BufferQueue::new(),
            pages: Pages::new(arena, platform, ring_bytes)?,
        })
    }

    pub fn state(&mut self, object: Object) -> Option<&mut ObjectState> {
        match object {
            Object::Cq(id) => self.cqs.state(id),
            Object::Srq(id) => self.srqs.state(id),
            Object::Mr(id) => self.regions.state(id),
        }
    }

    pub fn set_stage(&mut self, object: Object, stage: Stage) {
        match object {
            Object::Cq(id) => self.cqs.set_stage(id, stage),
            Object::Srq(id) => self.srqs.set_stage(id, stage),
            Object::Mr(id) => self.regions.set_stage(id, stage),
        }
    }

    /// Changes what is wanted of `object`, and queues its job if that leaves something to do.
    pub fn change(&mut self, object: Object, change: impl FnOnce(&mut ObjectState)) {
        let Some(state) = self.state(object) else {
            return;
        };
        change(state);
        if !state.scheduled && state.next_step().is_some() {
            state.scheduled = true;
            self.queue(Job::Object(object));
        }
    }

    /// Queues the job that creates a new `object` in the card.
    pub fn start(&mut self, object: Object) {
        self.change(object, |_| {});
    }

    pub fn close(&mut self, object: Object) {
        if let Object::Cq(id) = object
            && let Some(cq) = self.cqs.get(id)
        {
            cq.seat.gate.shut();
        }
        self.change(object, |state| state.closing = true);
    }

    /// For an object that the card does not have.
    pub fn free(&mut self, object: Object) {
        match object {
            Object::Cq(id) => {
                if let Some(cq) = self.cqs.remove(id) {
                    self.pages.give_back(cq.run);
                }
            }
            Object::Srq(id) => {
                if let Some(srq) = self.srqs.remove(id) {
                    self.pages.give_back(srq.run);
                    self.domains.release(srq.pd);
                }
            }
            Object::Mr(id) => drop(self.free_region(id)),
        }
    }

    pub fn free_region(&mut self, id: Id<Mr>) -> Option<Buffer<'m>> {
        let region = self.regions.remove(id)?;
        self.domains.release(region.pd);
        // A stop may be waiting for the last object.
        self.waker.wake();
        Some(region.buffer)
    }

    /// Queues the QP's job, unless it is queued or under way.
    pub fn schedule_qp(&mut self, id: Id<Qp>) {
        let qp = self.qps.get(id);
        if qp.is_some_and(|qp| !core::mem::replace(&mut qp.scheduled, true)) {
            self.queue(Job::Qp(id));
        }
    }

    /// Records that the card has made `transition`.
    pub fn confirm(&mut self, id: Id<Qp>, transition: &Transition) {
        let Some(qp) = self.qps.get(id) else {
            return;
        };
        let (state, spec) = (qp.confirm(transition), qp.setup.spec);
        if state == QpState::Reset {
            self.purge(spec.receive_cq, id);
            if spec.send_cq != spec.receive_cq {
                self.purge(spec.send_cq, id);
            }
        }
        if spec.kind == QpKind::Smi {
            let ready = !matches!(state, QpState::Reset | QpState::Init | QpState::Error);
            (self.ports).change(spec.port, |port| port.answers_smps = ready);
        }
    }

    pub fn close_qp(&mut self, id: Id<Qp>) {
        if let Ok(qp) = self.qps.open(id) {
            qp.close();
            self.groups.detach(id, None);
            self.schedule_qp(id);
            // A job that is under way may be waiting for the QP's queues.
            self.waker.wake();
        }
    }

    /// The card has let go of it, and its entries are out of its CQs.
    pub fn free_qp(&mut self, id: Id<Qp>) {
        let Some(qp) = self.qps.remove(id) else {
            return;
        };
        for object in qp.needs().into_iter().flatten() {
            self.change(object, |state| state.users -= 1);
        }
        self.domains.release(qp.setup.spec.pd);
        drop(qp.queues.receives.clear());
        self.pages.give_back(qp.run);
        self.events.emit(Event::Closed(qp.setup.spec.tag));
    }

    /// For shutdown. A scan of every pool.
    pub fn close_everything(&mut self, limits: &Limits) {
        for slot in 0..limits.qps {
            if let Some(id) = self.qps.id_at(slot) {
                self.close_qp(id);
            }
        }
        for slot in 0..limits.cqs.max(limits.srqs).max(limits.mrs) {
            let objects = [
                self.cqs.id_at(slot).map(Object::Cq),
                self.srqs.id_at(slot).map(Object::Srq),
                self.regions.id_at(slot).map(Object::Mr),
            ];
            for object in objects.into_iter().flatten() {
                self.close(object);
            }
        }
    }

    pub fn card_holds_nothing(&self) -> bool {
        let pools = [
            self.qps.usage(),
            self.cqs.usage(),
            self.srqs.usage(),
            self.regions.usage(),
        ];
        pools.iter().all(|pool| pool.used == 0)
    }

    /// Forgets all that the card had, as it is about to be reset. Every id goes stale now,
    /// and rings and buffers stay taken until [`Self::reclaim`].
    pub fn abandon(&mut self) {
        let quarantine = &mut self.quarantine;
        self.qps.drain(|qp| {
            qp.queues.shut();
            quarantine.append(&mut qp.queues.receives.clear());
        });
        self.regions.drain(|region| quarantine.push(region.buffer));
        self.cqs.drain(|cq| cq.seat.gate.shut());
        self.srqs.drain(drop);
        self.addresses.borrow_mut().drain(drop);
        self.domains.clear();
        self.groups.clear();
        self.ports.clear();
        self.mads.fail_all();
        self.jobs.clear();
    }

    /// The card has been reset, so what it could reach may be used again.
    pub fn reclaim(&mut self) {
        self.quarantine = BufferQueue::new();
        self.pages.clear();
    }

    pub fn census(&self, limits: &Limits) -> [Usage; 10] {
        // The family's own rings are not part of what the limits give to users.
        let (mut pages, own) = (self.pages.usage(), F::own_ring_bytes(limits) / PAGE);
        pages.capacity -= own;
        pages.used = pages.used.saturating_sub(own);
        let held = self.quarantine.len();
        [
            self.domains.usage(),
            self.addresses.borrow().usage(),
            self.regions.usage(),
            self.cqs.usage(),
            self.srqs.usage(),
            self.qps.usage(),
            self.groups.usage(),
            self.mads.usage(),
            pages,
            Usage {
                name: "buffers awaiting a card reset",
                used: held,
                capacity: held,
            },
        ]
    }

    fn queue(&mut self, job: Job) {
        assert!(self.jobs.push(job).is_ok(), "an object was queued twice");
        self.waker.wake();
    }

    /// Takes a QP's entries out of a CQ, since resetting the QP leaves them in place.
    fn purge(&mut self, cq: Id<Cq>, id: Id<Qp>) {
        let Some(cq) = self.cqs.get(cq) else {
            return;
        };
        cq.seat.queue.purge(|entry| {
            let Some((_, qp)) = self.qps.find(entry.qp).filter(|&(found, _)| found == id) else {
                return false;
            };
            if let Outcome::Receive(_) = entry.outcome
                && let Some(srq) = qp.srq().and_then(|srq| self.srqs.get(srq))
            {
                srq.queue.retire(entry.wqe);
            }
            true
        });
    }
}
