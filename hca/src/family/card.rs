//! Resetting, starting, watching and stopping a card.

use core::convert::Infallible;

use super::objects::RingMemory;
use super::worker::Worker;
use crate::dma::Region;
use crate::types::{Fault, FaultReport, PORTS_MAX, Refusal};
use crate::{Limits, Task};

/// What the core needs to know of a running card.
#[derive(Clone, Copy, Default)]
pub struct Capabilities {
    /// A card without one is `self_managed`.
    pub qp0: bool,
    /// The firmware trains the link and answers the subnet manager, whether or not there is a
    /// driver. A port is then tied to no QP0, and is left as it is at a stop.
    pub self_managed: bool,
    /// Every address needs a global route.
    pub grh_required: bool,
    pub srqs: bool,
    pub atomics: bool,
    pub checksums: bool,
    /// The card reports what the subnet manager changes.
    pub management_events: bool,
    /// The bits of a QP's number that identify it in events and completions.
    pub qp_number_mask: u32,
    pub ack_delay: u8,
    pub initiator_depth_max: u8,
    pub responder_depth_max: u8,
    pub cq_entries_max: u32,
    pub send_segments_max: u32,
    pub receive_depth_max: u32,
    pub receive_segments_max: u32,
    pub srq_depth_max: u32,
    pub srq_segments_max: u32,
    pub region_bytes_max: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FoundPort {
    InfiniBand { pkey_count: u32 },
    CabledToEthernet,
    Other,
}

/// What a start found. The fields after `ports` are those of `DeviceInfo`.
pub struct Started {
    pub capabilities: Capabilities,
    pub ports: [FoundPort; PORTS_MAX as usize],
    pub model: &'static str,
    pub firmware: [u16; 3],
    pub board_id: [u8; 16],
    pub port_count: u8,
    pub interrupts: bool,
    pub firmware_memory_bytes: usize,
}

#[derive(Clone, Copy, Default)]
pub struct CommandCounts {
    pub posted: u64,
    /// Without those by which a healthy card says no.
    pub refused: u64,
}

/// The core calls `open` once, and then goes round: `reset`, `start`, `started`, `stop`, `abandon`.
/// A fault skips to `abandon`. `release` follows the last reset.
pub trait Card<'m> {
    /// What only the driver's task uses, and keeps from one start to the next.
    type Function;

    /// The most ports that a function of this family has.
    const PORTS_MAX: u8;
    /// QP1 sends only with the P_Key index that it was started with, like any other QP. In place of
    /// an index, its completions give the packet's P_Key itself, and other QPs' give anything.
    const PKEY_PER_QP: bool = false;

    /// The whole pages that the family's own rings take from the pool.
    fn own_ring_bytes(limits: &Limits) -> usize;

    /// Takes the PCI function, or says why the family cannot run it. It begins the first
    /// `reset` if it can, so that the card's wait passes while the node is built.
    fn open(&self) -> Result<Self::Function, Fault>;
    /// After `Ok` the card has forgotten all memory and does no DMA. It is never dropped midway.
    async fn reset(&self, function: &mut Self::Function, task: Task<'_>) -> Result<(), Fault>;
    /// Brings the card up as far as its events and its commands for ports work. `pool` holds every
    /// ring, `own` included.
    ///
    /// It also provides all that creating an object must not fail for: the firmware's memory, and a
    /// protection domain with a local key for each of [`Limits::pds`].
    async fn start(
        &self,
        function: &mut Self::Function,
        worker: Worker<'_>,
        pool: Region<'m>,
        own: RingMemory<'m>,
    ) -> Result<Started, Fault>;
    /// The ports have been read, and the card is up.
    fn started(&self);
    /// Answers what the firmware asks of the driver, such as pages, from a reset to the next. It
    /// runs beside all other calls, and is given the worker for groups: take turns with `attach` and
    /// `detach`, or use a command slot of the family's own.
    async fn serve_firmware(&self, worker: Worker<'_>) -> Infallible;
    fn has_commands_in_flight(&self) -> bool;
    /// For a card that holds no object and has no command in flight.
    async fn stop(&self, function: &Self::Function, worker: Worker<'_>) -> Result<(), Refusal>;
    /// Forgets all that the card had, as it is about to be reset.
    fn abandon(&self);
    fn release(&self, function: Self::Function);

    /// Looks for a fatal error. Called once a second, but not during a reset.
    fn check_health(&self) -> Result<(), Fault>;
    /// After a fault, and before the reset.
    fn fault_report(&self) -> FaultReport;
    fn command_counts(&self) -> CommandCounts;
}
