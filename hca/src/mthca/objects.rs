//! Queues and regions. The driver numbers them, by their slots in the core's pools.

use zerocopy::FromZeros;

use super::Mthca;
use super::cq_ring::CqRing;
use super::keys::{self, Keys};
use super::layout::{SrqContext, command};
use super::qp_context::{self, FROM_ANY_STATE};
use super::receive_ring::ReceiveRing;
use super::records::Record;
use super::send_ring::{Route, SendRing};
use super::sizes::{QpRings, RING_BYTES_MAX, SPECIAL_SEGMENTS, send_wqe_bytes};
use crate::common::receive_ring::shared_size;
use crate::common::region::Pages;
use crate::common::wqe::{Lkey, SEGMENT};
use crate::dma::{LOG_PAGE, PAGE};
use crate::family::{
    CqSetup, MrSetup, Objects, QpChange, QpSetup, QpSize, QueueNumbers, SrqSetup, Worker,
};
use crate::hcr::layout::event::InboundRing;
use crate::hcr::path::Address;
use crate::hcr::wqe::completions;
use crate::hcr::{qp, region};
use crate::ib::{AddressVector, Rkey};
use crate::types::{Error, Refusal, RegionKey, check_limit};

impl<'m> Mthca<'m> {
    pub(super) fn keys(&self) -> Keys<'_, 'm> {
        Keys::new(&self.hca, self.config.get())
    }

    /// Those of the QP with this number, or with this index in the card's table.
    fn qp_records(&self, number: u32) -> [Record<'m>; 2] {
        let numbers = self.config.get().numbers;
        (self.records).qp((number & numbers.qp_mask) - numbers.special_qp)
    }

    /// For a QP that has no number yet.
    fn records_of(&self, qp: &QpSetup<'m>) -> [Record<'m>; 2] {
        self.qp_records(qp::table_index(&self.config.get().numbers, qp))
    }

    async fn free_srq_parts(&self, worker: Worker<'_>, slot: usize) -> Result<(), Refusal> {
        self.records.srq(slot).free();
        self.destroy_mr(worker, Rkey(self.keys().srq(slot))).await
    }
}

impl<'m> Objects<'m> for Mthca<'m> {
    type Address = Address;
    type SendRing = SendRing<'m>;
    type ReceiveRing = ReceiveRing<'m>;
    type SharedRing = ReceiveRing<'m>;
    type CompletionRing = CqRing<'m>;

    fn cq_bytes(entries: u32) -> usize {
        completions(entries).bytes().next_multiple_of(PAGE)
    }

    fn srq_bytes(depth: u32, segments: u8) -> usize {
        shared_size(depth, segments).bytes().next_multiple_of(PAGE)
    }

    fn qp_bytes(size: &QpSize) -> usize {
        QpRings::of(size).bytes().next_multiple_of(PAGE)
    }

    fn check_send_queue(&self, size: &QpSize) -> Result<(), Error> {
        let (config, wqe_bytes) = (self.config.get(), send_wqe_bytes(size));
        let what = "the size of a send with its inline payload";
        check_limit(what, wqe_bytes as u32, config.send_wqe_bytes_max)?;
        if size.kind.is_special() {
            let segments_max = config.send_segments_max.saturating_sub(SPECIAL_SEGMENTS);
            check_limit(
                "the number of send segments",
                size.send_segments.into(),
                segments_max,
            )?;
        }
        let named = (RING_BYTES_MAX / wqe_bytes.next_power_of_two()) as u32;
        check_limit(
            "a send queue's depth",
            size.send_depth,
            config.qp_depth_max.min(named),
        )
    }

    fn address(&self, pd: usize, vector: &AddressVector) -> Address {
        self.encode_address(pd, vector)
    }

    fn cq_ring(&self, cq: &CqSetup<'m>) -> CqRing<'m> {
        let ring = InboundRing::new(cq.memory.region, completions(cq.entries).entries);
        let doorbells = self.config.get().doorbells();
        CqRing::new(ring, self.records.cq(cq.slot), self.hca.platform, doorbells)
    }

    fn srq_ring(&self, srq: &SrqSetup<'m>) -> ReceiveRing<'m> {
        let size = shared_size(srq.depth, srq.segments);
        let (record, lkey) = (self.records.srq(srq.slot), self.keys().buffers(srq.pd));
        ReceiveRing::shared(srq.memory.region, size, srq.segments, record, lkey)
    }

    fn send_ring(&self, qp: &QpSetup<'m>) -> SendRing<'m> {
        let [record, _] = self.records_of(qp);
        let route = Route {
            platform: self.hca.platform,
            doorbells: self.config.get().doorbells(),
            record,
            lkey: Lkey::new(self.keys().buffers(qp.pd)),
        };
        let rings = QpRings::of(&(&qp.spec).into());
        SendRing::new(&qp.memory, &rings, qp.spec.kind, route)
    }

    fn receive_ring(&self, qp: &QpSetup<'m>) -> ReceiveRing<'m> {
        let size = QpSize::from(&qp.spec);
        let (ring, [_, record]) = (QpRings::of(&size).receives, self.records_of(qp));
        let segments = size.receive.map_or(1, |(_, segments)| segments);
        let (memory, lkey) = (
            qp.memory.region.part(0, ring.bytes()),
            self.keys().buffers(qp.pd),
        );
        ReceiveRing::shared(memory, ring, segments, record, lkey)
            .in_circle(keys::address(&qp.memory))
    }

    async fn create_cq(&self, worker: Worker<'_>, cq: &CqSetup<'m>) -> Result<u32, Refusal> {
        let config = self.config.get();
        let number = config.numbers.cq + cq.slot as u32;
        let records @ [consumer, arming] = self.records.cq(cq.slot);
        records.iter().for_each(|record| record.assign(number));
        let log_entries = completions(cq.entries).entries.ilog2() as u8;
        let mut context = self.keys().inbound_context(&cq.memory, log_entries);
        context.log_entries_uar |= config.uar;
        context.target = config.numbers.eq as u8;
        context.number = number.into();
        context.consumer_record = consumer.index.into();
        context.arm_record = arming.index.into();
        let channel = self.hca.channel(worker);
        let result = channel.give(command::SW2HW_CQ, number, &context).await;
        result.inspect_err(|_| records.into_iter().for_each(Record::free))
    }

    async fn create_srq(&self, worker: Worker<'_>, srq: &SrqSetup<'m>) -> Result<u32, Refusal> {
        let (channel, config) = (self.hca.channel(worker), self.config.get());
        let (numbers, size) = (&config.numbers, shared_size(srq.depth, srq.segments));
        let entry = self.keys().describe_srq(srq);
        let key = region::create(channel, numbers, &entry).await?.rkey;

        let (number, record) = (numbers.srq + srq.slot as u32, self.records.srq(srq.slot));
        record.assign(number);
        let mut context = SrqContext::new_zeroed();
        context.log_entries_number = (size.entries.ilog2() << 24 | number).into();
        context.lkey = key.0.into();
        context.record = record.index.into();
        context.log_stride_uar = ((size.stride / SEGMENT as u32).ilog2() << 29 | config.uar).into();
        context.eq_pd = (numbers.eq << 24 | numbers.domain(srq.pd)).into();
        let result = channel.give(command::SW2HW_SRQ, number, &context).await;
        if result.is_err() {
            worker
                .run_or_reset(self.free_srq_parts(worker, srq.slot))
                .await;
        }
        result
    }

    async fn create_mr(&self, worker: Worker<'_>, mr: &MrSetup) -> Result<RegionKey, Refusal> {
        let config = self.config.get();
        let mut entry = self.hca.describe_mr(&config.numbers, mr);
        entry.log_page = (Pages::of(mr).log_bytes - LOG_PAGE).into();
        entry.mtt += config.mtt;
        region::create(self.hca.channel(worker), &config.numbers, &entry).await
    }

    async fn create_qp(
        &self,
        _: Worker<'_>,
        qp: &QpSetup<'m>,
        _: QueueNumbers,
    ) -> Result<u32, Refusal> {
        let number = self.hca.number_qp(&self.config.get().numbers, qp);
        (self.qp_records(number).iter()).for_each(|record| record.assign(number));
        Ok(number)
    }

    async fn modify_qp(&self, worker: Worker<'_>, change: &QpChange<'m>) -> Result<(), Refusal> {
        let number = change.numbers.qp;
        let transition = qp_context::transition(
            &self.config.get(),
            change,
            self.keys().rings(change.setup.pd),
            self.qp_records(number),
            |vector| self.static_rate(vector),
        );
        qp::modify(self.hca.channel(worker), number, transition, FROM_ANY_STATE).await
    }

    async fn destroy_cq(&self, worker: Worker<'_>, number: u32) -> Result<(), Refusal> {
        self.hca
            .take_back(worker, command::HW2SW_CQ, number)
            .await?;
        let slot = (number - self.config.get().numbers.cq) as usize;
        self.records.cq(slot).into_iter().for_each(Record::free);
        Ok(())
    }

    async fn destroy_srq(&self, worker: Worker<'_>, number: u32) -> Result<(), Refusal> {
        self.hca
            .take_back(worker, command::HW2SW_SRQ, number)
            .await?;
        let slot = (number - self.config.get().numbers.srq) as usize;
        self.free_srq_parts(worker, slot).await
    }

    async fn destroy_mr(&self, worker: Worker<'_>, key: Rkey) -> Result<(), Refusal> {
        region::destroy(self.hca.channel(worker), &self.config.get().numbers, key.0).await
    }

    async fn destroy_qp(&self, _: Worker<'_>, number: u32) -> Result<(), Refusal> {
        self.qp_records(number).into_iter().for_each(Record::free);
        Ok(())
    }
}
