//! Queues and regions. The driver numbers them, by their slots in the core's pools.

use zerocopy::FromZeros;

use super::cq_ring::CqRing;
use super::doorbell::UAR;
use super::layout::command;
use super::layout::context::{CqContext, SrqContext};
use super::layout::entry::wqe::SEGMENT;
use super::qp_context::{self, FROM_ANY_STATE};
use super::send_ring::SendRing;
use super::sizes::{self, QpRings};
use super::{Mlx4, address};
use crate::common::receive_ring::{LinkedRing, ListKeys, OwnRing, shared_size};
use crate::common::region::Pages;
use crate::dma::PAGE;
use crate::family::{
    CqSetup, MrSetup, Objects, QpChange, QpSetup, QpSize, QueueNumbers, SrqSetup, Worker,
};
use crate::hcr::layout::event::InboundRing;
use crate::hcr::path::Address;
use crate::hcr::wqe::completions;
use crate::hcr::{qp, region};
use crate::ib::{AddressVector, Rkey};
use crate::types::{Error, Refusal, RegionKey, check_limit};

impl<'m> Objects<'m> for Mlx4<'m> {
    type Address = Address;
    type SendRing = SendRing<'m>;
    type ReceiveRing = OwnRing<'m>;
    type SharedRing = LinkedRing<'m>;
    type CompletionRing = CqRing<'m>;

    fn cq_bytes(entries: u32) -> usize {
        completions(entries).bytes().next_multiple_of(PAGE)
    }

    fn srq_bytes(depth: u32, segments: u8) -> usize {
        let size = shared_size(depth, segments);
        size.bytes().next_multiple_of(PAGE)
    }

    fn qp_bytes(size: &QpSize) -> usize {
        QpRings::of(size).bytes().next_multiple_of(PAGE)
    }

    fn check_send_queue(&self, size: &QpSize) -> Result<(), Error> {
        let (config, wqe_bytes) = (self.config.get(), sizes::send_wqe_bytes(size));
        check_limit(
            "the size of a send with its inline payload",
            wqe_bytes as u32,
            config.send_wqe_bytes_max,
        )?;
        let spare = sizes::spare_sends(wqe_bytes.next_power_of_two());
        let depth_max = config.qp_depth_max.saturating_sub(spare);
        check_limit("a send queue's depth", size.send_depth, depth_max)
    }

    fn address(&self, pd: usize, vector: &AddressVector) -> Address {
        address::encode(&self.config.get(), pd, vector)
    }

    fn cq_ring(&self, cq: &CqSetup<'m>) -> CqRing<'m> {
        let ring = InboundRing::new(cq.memory.region, completions(cq.entries).entries);
        CqRing::new(ring, self.records.cq(cq.slot), self.doorbells)
    }

    fn srq_ring(&self, srq: &SrqSetup<'m>) -> LinkedRing<'m> {
        let size = shared_size(srq.depth, srq.segments);
        let record = self.records.srq(srq.slot);
        LinkedRing::shared(
            srq.memory.region,
            size,
            record,
            ListKeys::new(self.config.get().lkey),
        )
    }

    fn send_ring(&self, qp: &QpSetup<'m>) -> SendRing<'m> {
        let rings = QpRings::of(&(&qp.spec).into());
        let memory = (qp.memory.region).part(rings.offsets().0, rings.sends.bytes());
        let lkey = self.config.get().lkey;
        SendRing::new(memory, rings.sends, self.doorbells, qp.spec.kind, lkey)
    }

    fn receive_ring(&self, qp: &QpSetup<'m>) -> OwnRing<'m> {
        let rings = QpRings::of(&(&qp.spec).into());
        let memory = (qp.memory.region).part(rings.offsets().1, rings.receives.bytes());
        let record = self.records.qp(qp.slot);
        OwnRing::new(
            memory,
            rings.receives,
            record,
            ListKeys::new(self.config.get().lkey),
        )
    }

    async fn create_cq(&self, worker: Worker<'_>, cq: &CqSetup<'m>) -> Result<u32, Refusal> {
        let numbers = self.config.get().numbers;
        let mut context = CqContext::new_zeroed();
        context.log_entries = completions(cq.entries).entries.ilog2() as u8;
        context.uar = UAR.into();
        context.eq = numbers.eq as u8;
        context.pages = self.config.get().ring_pages(&cq.memory);
        context.doorbell_record = self.records.cq(cq.slot).bus().into();
        let number = numbers.cq + cq.slot as u32;
        self.channel(worker)
            .give(command::SW2HW_CQ, number, &context)
            .await
    }

    async fn create_srq(&self, worker: Worker<'_>, srq: &SrqSetup<'m>) -> Result<u32, Refusal> {
        let numbers = self.config.get().numbers;
        let size = shared_size(srq.depth, srq.segments);
        let number = numbers.srq + srq.slot as u32;
        let mut context = SrqContext::new_zeroed();
        context.log_entries_number = (size.entries.ilog2() << 24 | number).into();
        context.log_stride = (size.stride / SEGMENT as u32).ilog2() as u8;
        context.pages = self.config.get().ring_pages(&srq.memory);
        context.pd = numbers.domain(srq.pd).into();
        context.doorbell_record = self.records.srq(srq.slot).bus().into();
        self.channel(worker)
            .give(command::SW2HW_SRQ, number, &context)
            .await
    }

    async fn create_mr(&self, worker: Worker<'_>, mr: &MrSetup) -> Result<RegionKey, Refusal> {
        let numbers = self.config.get().numbers;
        let mut entry = self.hca.describe_mr(&numbers, mr);
        entry.log_page_bytes = Pages::of(mr).log_bytes.into();
        region::create(self.channel(worker), &numbers, &entry).await
    }

    async fn create_qp(
        &self,
        _: Worker<'_>,
        qp: &QpSetup<'m>,
        _: QueueNumbers,
    ) -> Result<u32, Refusal> {
        Ok(self.hca.number_qp(&self.config.get().numbers, qp))
    }

    async fn modify_qp(&self, worker: Worker<'_>, change: &QpChange<'m>) -> Result<(), Refusal> {
        let (channel, number) = (self.channel(worker), change.numbers.qp);
        let record = self.records.qp(change.setup.slot).bus();
        let transition = qp_context::transition(&self.config.get(), change, record);
        qp::modify(channel, number, transition, FROM_ANY_STATE).await
    }

    async fn destroy_cq(&self, worker: Worker<'_>, number: u32) -> Result<(), Refusal> {
        self.hca.take_back(worker, command::HW2SW_CQ, number).await
    }

    async fn destroy_srq(&self, worker: Worker<'_>, number: u32) -> Result<(), Refusal> {
        self.hca.take_back(worker, command::HW2SW_SRQ, number).await
    }

    async fn destroy_mr(&self, worker: Worker<'_>, key: Rkey) -> Result<(), Refusal> {
        region::destroy(self.channel(worker), &self.config.get().numbers, key.0).await
    }

    async fn destroy_qp(&self, _: Worker<'_>, _: u32) -> Result<(), Refusal> {
        Ok(())
    }
}
