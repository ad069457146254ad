//! The tables of completion queues and of shared receive queues.

use super::objects::ObjectTable;
use crate::Id;
use crate::device::shortcuts::CqQueue;
use crate::family::{CqSetup, Objects, SrqSetup};
use crate::memory::Seat;
use crate::queue::{Run, SharedQueue};
use crate::types::{Cq, Pd, Srq};

pub type CqTable<'m, F> = ObjectTable<'m, CqObject<'m, F>, Cq>;
pub type SrqTable<'m, R> = ObjectTable<'m, SrqObject<'m, R>, Srq>;

pub struct CqObject<'m, F: Objects<'m>> {
    pub seat: &'m Seat<CqQueue<'m, F>>,
    pub setup: CqSetup<'m>,
    pub run: Run<'m>,
}

pub struct SrqObject<'m, R> {
    pub queue: SharedQueue<'m, R>,
    pub setup: SrqSetup<'m>,
    pub run: Run<'m>,
    pub pd: Id<Pd>,
}
