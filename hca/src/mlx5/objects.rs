//! Queues and regions. The firmware numbers them.

use super::command::{Channel, Command};
use super::cq_ring::CqRing;
use super::layout::command;
use super::layout::context::{PAGE_LIST, cq, key, rmp, srq};
use super::layout::entry::Address;
use super::send_ring::{SendRing, SendShape};
use super::sizes::{self, QpRings};
use super::{Mlx5, qp_context};
use crate::common::receive_ring::{LinkedRing, ListKeys, OwnRing, shared_size};
use crate::common::region;
use crate::common::wqe::{Lkey, QPN_MASK, SEGMENT};
use crate::dma::{PAGE, Region};
use crate::family::{
    CqSetup, MrSetup, Objects, QpChange, QpSetup, QpSize, QueueNumbers, SrqSetup, Worker,
};
use crate::ib::{AddressVector, Rkey};
use crate::types::{Error, FirmwareCommand, QpKind, Refusal, RegionKey, check_limit};

impl<'m> Objects<'m> for Mlx5<'m> {
    type Address = Address;
    type SendRing = SendRing<'m>;
    type ReceiveRing = OwnRing<'m>;
    type SharedRing = LinkedRing<'m>;
    type CompletionRing = CqRing<'m>;

    fn cq_bytes(entries: u32) -> usize {
        sizes::completions(entries).bytes()
    }

    fn srq_bytes(depth: u32, segments: u8) -> usize {
        shared_size(depth, segments).bytes().next_multiple_of(PAGE)
    }

    fn qp_bytes(size: &QpSize) -> usize {
        QpRings::of(size).bytes().next_multiple_of(PAGE)
    }

    fn check_send_queue(&self, size: &QpSize) -> Result<(), Error> {
        let config = self.config.get();
        check_limit(
            "the size of a send with its inline payload",
            sizes::send_wqe_bytes(size) as u32,
            config.send_wqe_bytes_max,
        )?;
        let depth_max = config.send_blocks_max / sizes::send_wqe_blocks(size);
        check_limit("a send queue's depth", size.send_depth, depth_max)
    }

    fn address(&self, _: usize, vector: &AddressVector) -> Address {
        Address::new(vector)
    }

    fn cq_ring(&self, cq: &CqSetup<'m>) -> CqRing<'m> {
        let entries = sizes::completions(cq.entries).entries;
        CqRing::new(
            cq.memory.region,
            entries,
            self.records.cq(cq.slot),
            self.doorbells,
        )
    }

    fn srq_ring(&self, srq: &SrqSetup<'m>) -> LinkedRing<'m> {
        let (size, record) = (
            shared_size(srq.depth, srq.segments),
            self.records.srq(srq.slot),
        );
        LinkedRing::shared(srq.memory.region, size, record, self.list_keys(srq.pd))
    }

    fn send_ring(&self, qp: &QpSetup<'m>) -> SendRing<'m> {
        let (rings, kind) = (QpRings::of(&(&qp.spec).into()), qp.spec.kind);
        let memory = (qp.memory.region).part(rings.receives.bytes(), rings.sends.bytes());
        let shape = SendShape {
            kind,
            lkey: Lkey::new(self.domains[qp.pd].get().lkey),
            has_checksums: kind == QpKind::Ipoib && self.config.get().has_checksums,
        };
        SendRing::new(memory, self.records.qp(qp.slot), self.doorbells, shape)
    }

    fn receive_ring(&self, qp: &QpSetup<'m>) -> OwnRing<'m> {
        let (size, record) = (
            QpRings::of(&(&qp.spec).into()).receives,
            self.records.qp(qp.slot),
        );
        OwnRing::new(qp.memory.region, size, record, self.list_keys(qp.pd))
    }

    async fn create_cq(&self, worker: Worker<'_>, setup: &CqSetup<'m>) -> Result<u32, Refusal> {
        let command = begin_queue(
            self.channel(worker),
            command::CREATE_CQ,
            setup.memory.region,
        );
        command.set(
            cq::LOG_CQ_SIZE,
            sizes::completions(setup.entries).entries.ilog2(),
        );
        command.set(cq::UAR_PAGE, self.doorbells.uar());
        command.set(cq::EQN, self.eq.get().map_or(0, |eq| eq.number));
        command.put64(cq::DBR_ADDR, self.records.cq(setup.slot).bus());
        command.create().await
    }

    async fn create_srq(&self, worker: Worker<'_>, setup: &SrqSetup<'m>) -> Result<u32, Refusal> {
        let (channel, memory) = (self.channel(worker), setup.memory.region);
        let size = shared_size(setup.depth, setup.segments);
        let (pd, record) = (
            self.domains[setup.pd].get().number,
            self.records.srq(setup.slot).bus(),
        );
        if self.config.get().has_rmps {
            let command = begin_queue(channel, command::CREATE_RMP, memory);
            command.set(rmp::STATE, rmp::READY);
            command.set(rmp::LOG_WQ_SZ, size.entries.ilog2());
            command.set(rmp::LOG_WQ_STRIDE, size.stride.ilog2());
            command.set(rmp::PD, pd);
            command.put64(rmp::DBR_ADDR, record);
            return command.create().await;
        }
        let command = begin_queue(channel, command::CREATE_SRQ, memory);
        command.set(srq::LOG_SRQ_SIZE, size.entries.ilog2());
        command.set(srq::LOG_RQ_STRIDE, (size.stride / SEGMENT as u32).ilog2());
        command.set(srq::PD, pd);
        command.put64(srq::DBR_ADDR, record);
        command.create().await
    }

    async fn create_mr(&self, worker: Worker<'_>, mr: &MrSetup) -> Result<RegionKey, Refusal> {
        let pages = region::Pages::of(mr).avoiding_zero();
        let (pd, address) = (self.domains[mr.pd].get().number, pages.address());
        let command = begin_key(self.channel(worker), pd, pages.list());
        command.set(key::ACCESS_MODE, key::BY_PAGE_LIST);
        command.set(key::LOG_PAGE_SIZE, pages.log_bytes);
        command.set(key::RR, mr.access.read);
        command.set(key::RW, mr.access.write);
        command.set(key::A, mr.access.atomic);
        command.set(key::LW, mr.access.write || mr.access.atomic);
        command.put64(key::START_ADDR, address);
        command.put64(key::LEN, mr.len.into());
        Ok(RegionKey {
            address,
            len: mr.len,
            rkey: Rkey(end_key(self, &command).await?),
        })
    }

    async fn create_qp(
        &self,
        worker: Worker<'_>,
        qp: &QpSetup<'m>,
        queues: QueueNumbers,
    ) -> Result<u32, Refusal> {
        let command = begin_queue(self.channel(worker), command::CREATE_QP, qp.memory.region);
        qp_context::creation(self, *command, qp, queues);
        command.create().await
    }

    async fn modify_qp(&self, worker: Worker<'_>, change: &QpChange<'m>) -> Result<(), Refusal> {
        (qp_context::transition(self, self.channel(worker), change).run()).await
    }

    async fn destroy_cq(&self, worker: Worker<'_>, number: u32) -> Result<(), Refusal> {
        self.channel(worker).on(command::DESTROY_CQ, number).await
    }

    async fn destroy_srq(&self, worker: Worker<'_>, number: u32) -> Result<(), Refusal> {
        let name = match self.config.get().has_rmps {
            true => command::DESTROY_RMP,
            false => command::DESTROY_SRQ,
        };
        self.channel(worker).on(name, number).await
    }

    async fn destroy_mr(&self, worker: Worker<'_>, key: Rkey) -> Result<(), Refusal> {
        self.channel(worker)
            .on(command::DESTROY_MKEY, key.0 >> 8)
            .await
    }

    async fn destroy_qp(&self, worker: Worker<'_>, number: u32) -> Result<(), Refusal> {
        self.channel(worker).on(command::DESTROY_QP, number).await
    }
}

impl Mlx5<'_> {
    fn list_keys(&self, pd: usize) -> ListKeys {
        ListKeys {
            local: Lkey::new(self.domains[pd].get().lkey),
            end: Lkey::new(self.config.get().end_lkey),
        }
    }
}

/// Starts a command that creates a queue in `memory`, which it lists in pages of 4 KiB.
pub fn begin_queue<'a, 'm>(
    channel: Channel<'a, 'm>,
    name: &'static FirmwareCommand,
    memory: Region<'_>,
) -> Command<'a, 'm> {
    let pages = (0..memory.len() / PAGE).map(|page| memory.bus() + (page * PAGE) as u64);
    begin_listing(channel, name, pages)
}

/// Starts the creation of a memory key that allows local reads. `pages` come in pairs.
pub fn begin_key<'a, 'm>(
    channel: Channel<'a, 'm>,
    pd: u32,
    pages: impl ExactSizeIterator<Item = u64>,
) -> Command<'a, 'm> {
    let pairs = pages.len() as u32 / 2;
    let command = begin_listing(channel, command::CREATE_MKEY, pages);
    command.set(key::TRANSLATIONS_OCTWORD_SIZE, pairs);
    command.set(key::TRANSLATIONS_OCTWORD_ACTUAL_SIZE, pairs);
    command.set(key::PD, pd);
    // Any QP of the domain may use it.
    command.set(key::QPN, QPN_MASK);
    command.set(key::LR, true);
    command
}

/// Runs what [`begin_key`] started, and gives the key.
pub async fn end_key(card: &Mlx5<'_>, command: &Command<'_, '_>) -> Result<u32, Refusal> {
    let byte = card.next_key_byte();
    command.set(key::MKEY_7_0, byte);
    Ok(command.create().await? << 8 | u32::from(byte))
}

fn begin_listing<'a, 'm>(
    channel: Channel<'a, 'm>,
    name: &'static FirmwareCommand,
    pages: impl ExactSizeIterator<Item = u64>,
) -> Command<'a, 'm> {
    let command = channel.begin(name, PAGE_LIST + pages.len() * size_of::<u64>());
    for (at, page) in (PAGE_LIST..).step_by(size_of::<u64>()).zip(pages) {
        command.put64(at, page);
    }
    command
}
