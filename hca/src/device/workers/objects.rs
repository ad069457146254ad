//! Hands a CQ, an SRQ or a region to the card, and takes it back.

use crate::device::Device;
use crate::device::tables::Tables;
use crate::device::tables::objects::{Object, Stage, Step};
use crate::family::{Family, Worker};
use crate::ib::Rkey;
use crate::types::{Event, Refusal, Tag};

/// Carries out all that is asked of the object, until nothing is.
pub async fn reconcile<'m, F: Family<'m>>(
    device: &Device<'m, F>,
    worker: Worker<'_>,
    object: Object,
) {
    loop {
        device.room_for_events(worker).await;
        let Some((step, tag)) = begin_step(&mut device.tables(), object) else {
            return;
        };
        match step {
            Step::Create => _ = create(device, worker, object).await,
            Step::Destroy(number) => {
                let command = destroy(device, worker, object, number);
                worker.run_or_reset(command).await;
                device.tables().set_stage(object, Stage::Gone);
            }
            Step::ReportRevoked => {
                let tables = &mut *device.tables();
                tables.change(object, |state| state.revoking = false);
                tables.events.emit(Event::MrRevoked(tag));
            }
            Step::Free => {
                let tables = &mut *device.tables();
                tables.free(object);
                tables.events.emit(Event::Closed(tag));
            }
        }
    }
}

fn begin_step<'m, F: Family<'m>>(
    tables: &mut Tables<'m, F>,
    object: Object,
) -> Option<(Step, Tag)> {
    let state = tables.state(object)?;
    let step = state.next_step();
    state.scheduled = step.is_some();
    Some((step?, state.tag))
}

async fn create<'m, F: Family<'m>>(
    device: &Device<'m, F>,
    worker: Worker<'_>,
    object: Object,
) -> Option<()> {
    let family = &device.family;
    match object {
        Object::Cq(id) => {
            let setup = device.tables().cqs.get(id)?.setup;
            let result = family.create_cq(worker, &setup).await;
            let tables = &mut *device.tables();
            let tag = end_creation(tables, object, result)?;
            match result {
                Ok(number) => tables.cqs.get(id)?.seat.queue.start(number),
                Err(_) => tables.events.emit(Event::QueueFailed(tag)),
            }
        }
        Object::Srq(id) => {
            let setup = device.tables().srqs.get(id)?.setup;
            let result = family.create_srq(worker, &setup).await;
            let tables = &mut *device.tables();
            let tag = end_creation(tables, object, result);
            match result {
                // Its QPs draw on it even after its owner has closed it.
                Ok(_) => tables.srqs.get(id)?.queue.start(),
                Err(_) => tables.events.emit(Event::QueueFailed(tag?)),
            }
        }
        Object::Mr(id) => {
            let setup = device.tables().regions.get(id)?.setup;
            let result = family.create_mr(worker, &setup).await;
            let tables = &mut *device.tables();
            let tag = end_creation(tables, object, result.map(|key| key.rkey.0))?;
            tables
                .events
                .emit(Event::MrReady(tag, result.map_err(Into::into)));
        }
    }
    Some(())
}

/// Records the card's number or key. Gives the object's tag, unless its owner has closed it.
fn end_creation<'m, F: Family<'m>>(
    tables: &mut Tables<'m, F>,
    object: Object,
    result: Result<u32, Refusal>,
) -> Option<Tag> {
    tables.set_stage(object, result.map_or(Stage::Gone, Stage::Live));
    let state = tables.state(object)?;
    (!state.closing).then_some(state.tag)
}

async fn destroy<'m, F: Family<'m>>(
    device: &Device<'m, F>,
    worker: Worker<'_>,
    object: Object,
    number: u32,
) -> Result<(), Refusal> {
    match object {
        Object::Cq(_) => device.family.destroy_cq(worker, number).await,
        Object::Srq(_) => device.family.destroy_srq(worker, number).await,
        Object::Mr(_) => device.family.destroy_mr(worker, Rkey(number)).await,
    }
}
