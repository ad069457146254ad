//! The verbs that make objects. Each takes a slot and rings at once, and leaves the card's part to
//! a worker.

use super::shortcuts::{CqQueue, QpQueues};
use super::tables::domains::AddressHandle;
use super::tables::objects::Object;
use super::tables::qp::QueuePair;
use super::tables::queues::{CqObject, SrqObject};
use super::tables::regions::MemoryRegion;
use super::{Device, checks};
use crate::family::{CqSetup, Family, MrSetup, QpSetup, SrqSetup};
use crate::ib::AddressVector;
use crate::memory::Seat;
use crate::queue::{ReceiveQueue, RequestRules, SendQueue, SharedQueue};
use crate::types::{Access, Ah, Cq, Error, Mr, Pd, QpSpec, ReceiveSide, Srq, Tag, check_limit};
use crate::{Buffer, Id, RawBuffer};

pub fn ah<'m, F: Family<'m>>(
    device: &Device<'m, F>,
    pd: Id<Pd>,
    vector: &AddressVector,
) -> Result<Id<Ah>, Error> {
    let tables = &mut *device.tables();
    device.check_up()?;
    tables.domains.check_open(pd)?;
    checks::vector(&tables.ports, vector)?;
    let id = tables.addresses.borrow_mut().insert(AddressHandle {
        pd,
        vector: *vector,
        address: device.family.address(pd.index(), vector),
    })?;
    tables.domains.hold(pd);
    Ok(id)
}

pub fn region<'m, F: Family<'m>>(
    device: &Device<'m, F>,
    pd: Id<Pd>,
    buffer: Buffer<'m>,
    access: Access,
    tag: Tag,
) -> Result<Id<Mr>, (Error, Buffer<'m>)> {
    let tables = &mut *device.tables();
    let vacant = device.check_up().and_then(|()| {
        tables.domains.check_open(pd)?;
        checks::region(&device.capabilities.get(), &buffer, access)?;
        Ok(tables.regions.vacant()?)
    });
    let id = match vacant {
        Ok(id) => id,
        Err(error) => return Err((error, buffer)),
    };
    let setup = MrSetup {
        slot: id.index(),
        pd: pd.index(),
        bus_address: buffer.bus_address(),
        len: buffer.len() as u32,
        access,
    };
    tables
        .regions
        .insert(tag, MemoryRegion { buffer, setup, pd });
    tables.domains.hold(pd);
    tables.start(Object::Mr(id));
    Ok(id)
}

pub fn cq<'m, F: Family<'m>>(
    device: &Device<'m, F>,
    entries: u32,
    tag: Tag,
) -> Result<(Id<Cq>, &'m Seat<CqQueue<'m, F>>), Error> {
    let tables = &mut *device.tables();
    device.check_up()?;
    let entries_max = device.capabilities.get().cq_entries_max;
    check_limit("a completion queue's size", entries, entries_max)?;
    let id = tables.cqs.vacant()?;
    let run = tables.pages.take(F::cq_bytes(entries))?;
    let setup = CqSetup {
        slot: id.index(),
        entries,
        memory: run.memory,
    };
    let queue = CqQueue::new(device.family.cq_ring(&setup));
    queue.gate.set(id, true);
    // SAFETY: what is in a seat is borrowed only within a call, and none of those makes an object.
    let seat = unsafe { tables.cq_seats.fill(id.index(), queue) };
    tables.cqs.insert(tag, CqObject { seat, setup, run });
    tables.start(Object::Cq(id));
    Ok((id, seat))
}

pub fn srq<'m, F: Family<'m>>(
    device: &Device<'m, F>,
    pd: Id<Pd>,
    depth: u32,
    segments: u8,
    tag: Tag,
) -> Result<Id<Srq>, Error> {
    let tables = &mut *device.tables();
    device.check_up()?;
    tables.domains.check_open(pd)?;
    checks::srq(&device.capabilities.get(), depth, segments)?;
    let id = tables.srqs.vacant()?;
    let run = tables.pages.take(F::srq_bytes(depth, segments))?;
    let setup = SrqSetup {
        slot: id.index(),
        pd: pd.index(),
        depth,
        segments,
        memory: run.memory,
    };
    let srq = SrqObject {
        queue: SharedQueue::new(device.family.srq_ring(&setup), run.slots, depth),
        setup,
        run,
        pd,
    };
    tables.srqs.insert(tag, srq);
    tables.domains.hold(pd);
    tables.start(Object::Srq(id));
    Ok(id)
}

pub fn qp<'m, F: Family<'m>>(
    device: &Device<'m, F>,
    spec: &QpSpec,
) -> Result<&'m Seat<QpQueues<'m, F>>, Error> {
    check_spec(device, spec)?;
    let (tables, family) = (&mut *device.tables(), &device.family);
    let id = tables.qps.vacant()?;
    let run = tables.pages.take(F::qp_bytes(&spec.into()))?;
    let setup = QpSetup {
        slot: id.index(),
        pd: spec.pd.index(),
        spec: *spec,
        memory: run.memory,
    };
    let rules = RequestRules::new(spec, &device.capabilities.get());
    let sends = SendQueue::new(family.send_ring(&setup), run.slots, spec.send_depth, rules);
    let receives = match spec.receive {
        ReceiveSide::Own { depth, .. } => {
            ReceiveQueue::new(Some(family.receive_ring(&setup)), depth)
        }
        ReceiveSide::Shared(_) => ReceiveQueue::new(None, 0),
    };
    let queues = QpQueues::new(id, spec, tables.addresses, sends, receives);
    // SAFETY: what is in a seat is borrowed only within a call, and none of those makes an object.
    let seat = unsafe { tables.qp_seats.fill(id.index(), queues) };
    let qp = QueuePair::new(seat, setup, run);
    for object in qp.needs().into_iter().flatten() {
        tables.change(object, |state| state.users += 1);
    }
    tables.domains.hold(spec.pd);
    tables.qps.insert(qp);
    tables.schedule_qp(id);
    Ok(seat)
}

fn check_spec<'m, F: Family<'m>>(device: &Device<'m, F>, spec: &QpSpec) -> Result<(), Error> {
    let tables = &mut *device.tables();
    device.check_up()?;
    tables.domains.check_open(spec.pd)?;
    tables.ports.get(spec.port).ok_or(Error::Invalid("port"))?;
    tables.cqs.open(spec.send_cq)?;
    tables.cqs.open(spec.receive_cq)?;
    if let ReceiveSide::Shared(srq) = spec.receive {
        tables.srqs.open(srq)?;
    }
    if spec.kind.is_special() && tables.qps.has_like(spec) {
        return Err(Error::Invalid(
            "queue pair: the port's QP0 or QP1 is open already",
        ));
    }
    checks::qp(&device.capabilities.get(), spec)?;
    device.family.check_send_queue(&spec.into())
}
