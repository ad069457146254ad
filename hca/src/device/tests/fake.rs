//! A family as unlike mlx4 as the traits allow: its firmware numbers every object, has a command
//! for each QP, names WQEs in its own way, has no QP0, and wants a GRH on every packet.

use core::cell::{Cell, RefCell};
use core::convert::Infallible;
use std::collections::VecDeque;
use std::format;
use std::string::String;
use std::vec::Vec;

use crate::dma::{PAGE, Region};
use crate::family::*;
use crate::ib::{AddressVector, Gid, Port, Rkey};
use crate::smp::Smp;
use crate::types::{
    Error, Fault, FaultReport, FirmwareCommand, MadOrigin, QpKind, Refusal, RegionKey, StatusText,
};
use crate::{Limits, Task};

pub const REFUSAL: Refusal = Refusal {
    command: &FirmwareCommand {
        opcode: 1,
        name: "ANY",
    },
    status: 1,
    syndrome: 0xabc,
    text: &StatusText {
        meaning: "no",
        advice: None,
    },
};

/// What a test sets, and what it sees.
#[derive(Default)]
pub struct Firmware {
    /// For the next objects that it creates. With none left, it refuses.
    pub numbers: RefCell<VecDeque<u32>>,
    pub commands: RefCell<Vec<String>>,
    pub events: RefCell<VecDeque<CardEvent>>,
    pub unexpected_events: Cell<u64>,
    /// An event that the core is not shown.
    pub asks_for_pages: Cell<bool>,
    owes_pages: Cell<bool>,
    /// Of its one CQ.
    pub completions: RefCell<Vec<CompletionEntry>>,
    /// The QP and the name of each send.
    pub sends: RefCell<Vec<(u32, u16)>>,
}

impl Firmware {
    async fn run(&self, worker: Worker<'_>, command: String) -> Result<(), Refusal> {
        self.commands.borrow_mut().push(command);
        worker.yield_now().await;
        Ok(())
    }

    async fn create(&self, worker: Worker<'_>, command: String) -> Result<u32, Refusal> {
        let number = self.numbers.borrow_mut().pop_front();
        self.run(worker, command).await?;
        number.ok_or(REFUSAL)
    }
}

impl<'m> Card<'m> for &'m Firmware {
    type Function = ();

    const PORTS_MAX: u8 = 1;
    const PKEY_PER_QP: bool = true;

    fn own_ring_bytes(_: &Limits) -> usize {
        0
    }

    fn open(&self) -> Result<(), Fault> {
        Ok(())
    }

    async fn reset(&self, (): &mut (), _: Task<'_>) -> Result<(), Fault> {
        self.commands.borrow_mut().push("reset".into());
        Ok(())
    }

    async fn start(
        &self,
        (): &mut (),
        _: Worker<'_>,
        _: Region<'m>,
        _: RingMemory<'m>,
    ) -> Result<Started, Fault> {
        Ok(Started {
            capabilities: Capabilities {
                self_managed: true,
                grh_required: true,
                qp_number_mask: 0x00ff_ffff,
                cq_entries_max: 64,
                send_segments_max: 1,
                receive_depth_max: 64,
                receive_segments_max: 1,
                region_bytes_max: 64,
                ..Capabilities::default()
            },
            ports: [FoundPort::InfiniBand { pkey_count: 3 }, FoundPort::Other],
            model: "fake",
            firmware: [0; 3],
            board_id: [0; 16],
            port_count: 1,
            interrupts: true,
            firmware_memory_bytes: 0,
        })
    }

    fn started(&self) {}

    async fn serve_firmware(&self, worker: Worker<'_>) -> Infallible {
        loop {
            worker.until(|| self.owes_pages.take().then_some(())).await;
            self.run(worker, "give pages".into()).await.unwrap();
        }
    }

    fn has_commands_in_flight(&self) -> bool {
        self.owes_pages.get()
    }

    async fn stop(&self, (): &(), worker: Worker<'_>) -> Result<(), Refusal> {
        self.run(worker, "stop".into()).await
    }

    fn abandon(&self) {}

    fn release(&self, (): ()) {}

    fn check_health(&self) -> Result<(), Fault> {
        Ok(())
    }

    fn fault_report(&self) -> FaultReport {
        FaultReport::default()
    }

    fn command_counts(&self) -> CommandCounts {
        CommandCounts::default()
    }
}

impl Events for &Firmware {
    fn is_polled(&self) -> bool {
        false
    }

    fn has_event(&self) -> bool {
        self.asks_for_pages.get() || !self.events.borrow().is_empty()
    }

    fn take_event(&self, handle: impl FnOnce(CardEvent) -> bool) {
        if self.asks_for_pages.take() {
            return self.owes_pages.set(true);
        }
        let is_known = self.events.borrow_mut().pop_front().is_some_and(handle);
        (self.unexpected_events).update(|count| count + u64::from(!is_known));
    }

    fn release_events(&self, _: bool) {}

    fn unexpected_events(&self) -> u64 {
        self.unexpected_events.get()
    }
}

impl Ports for &Firmware {
    async fn query_port(
        &self,
        _: Worker<'_>,
        _: Port,
        attribute: u16,
        _: u32,
    ) -> Result<[u8; 64], Refusal> {
        let mut data = [0; 64];
        match attribute {
            Smp::PKEY_TABLE => data[..6].copy_from_slice(&[0xff, 0xff, 0, 1, 0x80, 1]),
            // Active, with the permissive LID.
            Smp::PORT_INFO => (data[16], data[17], data[32]) = (0xff, 0xff, 4),
            _ => {}
        }
        Ok(data)
    }

    async fn raise_port_limits(&self, _: Worker<'_>, _: Port, _: u32) {}

    async fn set_port_capabilities(&self, _: Worker<'_>, _: Port, _: u32) -> Result<(), Refusal> {
        Ok(())
    }

    async fn set_port_enabled(&self, worker: Worker<'_>, _: Port, on: bool) -> Result<(), Refusal> {
        self.run(worker, format!("port enabled {on}")).await
    }

    async fn senses_infiniband(&self, _: Worker<'_>, _: Port) -> bool {
        false
    }

    async fn set_node_description(&self, _: Worker<'_>, _: &[u8; 64]) {}

    async fn process_mad(
        &self,
        _: Worker<'_>,
        _: Port,
        _: &Smp,
        _: Option<&MadOrigin>,
    ) -> Result<Option<Smp>, Refusal> {
        Ok(None)
    }

    async fn attach(&self, worker: Worker<'_>, _: Gid, qp: u32, _: QpKind) -> Result<(), Error> {
        Ok(self.run(worker, format!("attach {qp}")).await?)
    }

    async fn detach(&self, worker: Worker<'_>, _: Gid, qp: u32, _: QpKind) -> Result<(), Refusal> {
        self.run(worker, format!("detach {qp}")).await
    }
}

impl<'m> Objects<'m> for &'m Firmware {
    type Address = ();
    type SendRing = Sends<'m>;
    type ReceiveRing = Receives;
    type SharedRing = Receives;
    type CompletionRing = Self;

    fn cq_bytes(_: u32) -> usize {
        PAGE
    }

    fn srq_bytes(_: u32, _: u8) -> usize {
        PAGE
    }

    fn qp_bytes(_: &QpSize) -> usize {
        PAGE
    }

    fn check_send_queue(&self, _: &QpSize) -> Result<(), Error> {
        Ok(())
    }

    fn address(&self, _: usize, _: &AddressVector) {}

    fn cq_ring(&self, _: &CqSetup<'m>) -> Self {
        self
    }

    fn srq_ring(&self, _: &SrqSetup<'m>) -> Receives {
        Receives
    }

    fn send_ring(&self, _: &QpSetup<'m>) -> Sends<'m> {
        Sends {
            firmware: self,
            qp: Cell::new(0),
            wqe: Cell::new(0),
        }
    }

    fn receive_ring(&self, _: &QpSetup<'m>) -> Receives {
        Receives
    }

    async fn create_cq(&self, worker: Worker<'_>, _: &CqSetup<'m>) -> Result<u32, Refusal> {
        self.create(worker, "create CQ".into()).await
    }

    async fn create_srq(&self, worker: Worker<'_>, _: &SrqSetup<'m>) -> Result<u32, Refusal> {
        self.create(worker, "create SRQ".into()).await
    }

    async fn create_mr(&self, worker: Worker<'_>, mr: &MrSetup) -> Result<RegionKey, Refusal> {
        let rkey = Rkey(self.create(worker, "create MR".into()).await?);
        Ok(RegionKey {
            address: 0,
            len: mr.len,
            rkey,
        })
    }

    async fn create_qp(
        &self,
        worker: Worker<'_>,
        _: &QpSetup<'m>,
        queues: QueueNumbers,
    ) -> Result<u32, Refusal> {
        let command = format!("create QP on {}", queues.send_cq);
        self.create(worker, command).await
    }

    async fn modify_qp(&self, worker: Worker<'_>, change: &QpChange<'m>) -> Result<(), Refusal> {
        let command = format!("modify {}", change.numbers.qp);
        self.run(worker, command).await
    }

    async fn destroy_cq(&self, worker: Worker<'_>, number: u32) -> Result<(), Refusal> {
        self.run(worker, format!("destroy CQ {number}")).await
    }

    async fn destroy_srq(&self, worker: Worker<'_>, number: u32) -> Result<(), Refusal> {
        self.run(worker, format!("destroy SRQ {number}")).await
    }

    async fn destroy_mr(&self, worker: Worker<'_>, key: Rkey) -> Result<(), Refusal> {
        self.run(worker, format!("destroy MR {}", key.0)).await
    }

    async fn destroy_qp(&self, worker: Worker<'_>, number: u32) -> Result<(), Refusal> {
        self.run(worker, format!("destroy QP {number}")).await
    }
}

pub struct Sends<'m> {
    firmware: &'m Firmware,
    qp: Cell<u32>,
    wqe: Cell<u16>,
}

impl SendRing for Sends<'_> {
    type Address = ();

    fn prepare(&self, number: u32) {
        self.qp.set(number);
        self.wqe.set(u16::MAX - 4);
    }

    /// As if each WQE took three places in the ring.
    fn write(&self, _: &Work<'_, '_, ()>) -> Result<Written<'_>, Error> {
        let (name, to_push) = (self.wqe.get().wrapping_add(3), None);
        self.wqe.set(name);
        self.firmware.sends.borrow_mut().push((self.qp.get(), name));
        Ok(Written { name, to_push })
    }

    fn ring_doorbell(&self, _: Option<Region<'_>>) {}
}

pub struct Receives;

impl ReceiveRing for Receives {
    fn write(&self, _: u32, _: impl Iterator<Item = (u64, u32)>) -> bool {
        true
    }

    fn publish(&self, _: u32) {}
}

impl SharedRing for Receives {
    fn entries(&self) -> u32 {
        64
    }

    fn link(&self, _: u32, _: u32) {}
}

impl CompletionRing for &Firmware {
    fn entries(&self) -> u32 {
        64
    }

    fn glance(&self) -> Glance<'_> {
        Glance::Other
    }

    fn sender(&self) -> (crate::types::Source, bool) {
        unreachable!("no glance shows a datagram")
    }

    fn advance(&self) {}

    fn get(&self, index: u32) -> Option<CompletionEntry> {
        self.completions.borrow().get(index as usize).copied()
    }

    fn move_entry(&self, from: u32, to: u32) {
        let entries = &mut *self.completions.borrow_mut();
        entries[to as usize] = entries[from as usize];
    }

    fn release(&self, _: u32) {}

    fn arm(&self, number: u32, _: u32, _: u32) {
        self.commands.borrow_mut().push(format!("arm {number}"));
    }
}
