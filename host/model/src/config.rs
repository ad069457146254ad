//! Which card to be: its firmware's limits, its speed and its defects.

use ironband_fabric::{Link, Mtu};

use crate::{Family, Faults, Nanos};

/// One of a family's two cards, which differ wherever a driver must cope with both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Profile {
    /// A ConnectX-3 with firmware 2.11.500, a ConnectX-5, or a two-port InfiniHost III Ex (Arbel).
    #[default]
    A,
    /// A ConnectX-3 with firmware 2.42.5000, a ConnectX-6, or a one-port InfiniHost III Lx (Sinai).
    B,
}

/// How long the card takes over things.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timing {
    /// Milliseconds at most, but still asynchronous.
    #[default]
    Fast,
    /// The delays seen in the logs of real cards.
    Silicon,
}

/// The protocols that the firmware's configuration allows on a port. Ethernet carries no traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortKind {
    /// InfiniBand only.
    #[default]
    InfiniBand,
    /// Either, found by sensing the cable.
    Either,
    /// Ethernet only.
    Ethernet,
}

/// What a port of [`PortKind::Either`] finds at the other end of its cable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sensed {
    /// Nothing, or nothing yet.
    Unknown,
    /// An InfiniBand port.
    #[default]
    InfiniBand,
    /// An Ethernet port, with which no link comes up.
    Ethernet,
}

/// How the legacy interrupt line behaves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Intx {
    /// It rises on an event and falls when cleared.
    #[default]
    Working,
    /// It never rises.
    Dead,
    /// It never falls.
    Stuck,
}

/// Everything that distinguishes one card from another. Start from [`CardConfig::new`],
/// [`CardConfig::of`] or [`CardConfig::virtual_function`].
///
/// A family ignores the fields about things that its cards lack.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CardConfig {
    /// The card's family. The constructor chooses the other fields to suit it.
    pub family: Family,
    /// The card is a lone virtual function, as a VM sees one.
    pub vf: bool,
    /// Its number among the PCI functions of its card. [`World`](crate::World) sets this.
    pub(crate) function: u8,
    /// How many functions that card has.
    pub(crate) function_count: u8,
    /// The node GUID. Port `n` has this plus `n`; an mlx5 function's port has the same. A virtual
    /// function with 0 has not been given one by its host, and its port stays down.
    pub node_guid: u64,
    /// How many ports it has: 1 or 2.
    pub port_count: u8,
    /// The best link that its ports can train. Give it to the fabric with each cable.
    pub link: Link,
    /// How fast it sends, over all its ports.
    pub bytes_per_nanosecond: u64,
    /// The largest MTU of its ports.
    pub mtu: Mtu,
    /// How many data VLs each port has.
    pub vls: u8,
    /// The PCI device id.
    pub device_id: u16,
    /// The board id (PSID), of up to 16 bytes.
    pub board_id: String,
    /// The firmware's limits.
    pub profile: Profile,
    /// The firmware's speed.
    pub timing: Timing,
    /// What each port may run. On mlx5, function `n` has the entry at index `n`.
    pub ports: [PortKind; 2],
    /// What each port that may run either protocol senses.
    pub sensed: [Sensed; 2],
    /// What a program or a vendor's tool can do through a correct driver, such as overrunning a
    /// CQ, is a violation too. On by default. The card behaves the same either way.
    pub strict: bool,
    /// Seeds every random choice that the card makes.
    pub seed: u64,
    /// The rates of random faults at power-on.
    pub faults: Faults,
    /// An earlier owner left the firmware running, so the card needs a reset. On by default. Turn
    /// it off for Linux or iPXE on mlx5, which start with no reset.
    pub dirty_start: bool,
    /// An earlier owner died holding the ownership semaphore. A reset does not free it.
    pub ownership_held: bool,
    /// The error buffer holds junk from a reset until RUN_FW.
    pub stale_error_buffer: bool,
    /// After a fatal error an InfiniHost's firmware still answers, which Linux's recovery needs.
    pub mild_fatal_error: bool,
    /// The card prefetches send queues, so they need stamping. On by default; off for iPXE.
    pub stale_prefetch: bool,
    /// The firmware writes over all the memory that it is lent, not just a part of each block.
    pub scribble: bool,
    /// A hypervisor keeps the BARs and the MSI-X table, so the card does not see them set.
    pub host_emulates_config: bool,
    /// The card has an MSI-X capability. On by default.
    pub msix: bool,
    /// The legacy interrupt line.
    pub intx: Intx,
    /// For how long the card still answers after a write to the reset register.
    pub reset_lag: Nanos,
    /// For how long it is then gone, in place of what `timing` says.
    pub reset_time: Option<Nanos>,
    /// The least time that any command takes, in place of what `timing` says.
    pub command_time: Option<Nanos>,
    /// How long a link takes to come up once a driver opens its port, in place of what `timing` says.
    pub link_training: Option<Nanos>,
    /// No command ever completes.
    pub never_answers: bool,
    /// An IOMMU silently blocks all DMA.
    pub dma_blocked: bool,
    /// The major, minor and subminor version, in place of the profile's.
    pub firmware_version: Option<[u16; 3]>,
    /// The revision of the command interface that the firmware reports.
    pub command_revision: u16,
    /// Commands that the firmware answers with "bad opcode".
    pub refused_opcodes: Vec<u16>,
    /// Capability flags, as QUERY_DEV_CAP numbers them, that the firmware lacks.
    pub missing_flags: u64,
    /// How many EQs the firmware keeps whatever INIT_HCA says. On mlx4 only QUERY_FUNC tells of them.
    pub reserved_eqs: Option<u32>,
    /// The firmware offers the reserved local key. On by default.
    pub reserved_lkey: bool,
    /// The firmware offers BlueFlame. On by default.
    pub blueflame: bool,
}

impl CardConfig {
    /// For [`Self::missing_flags`] on mlx5: short messages inside completions.
    pub const DATA_IN_CQES: u64 = 1 << 63;

    /// A healthy two-port ConnectX-3.
    pub fn new(node_guid: u64) -> Self {
        Self {
            family: Family::Mlx4,
            vf: false,
            function: 0,
            function_count: 1,
            node_guid,
            port_count: 2,
            link: Link::default(),
            bytes_per_nanosecond: 6,
            mtu: Mtu::Bytes4096,
            vls: 8,
            device_id: 0x1003,
            board_id: "MT_1090120019".into(),
            profile: Profile::default(),
            timing: Timing::default(),
            ports: [PortKind::default(); 2],
            sensed: [Sensed::default(); 2],
            strict: true,
            seed: node_guid,
            faults: Faults::default(),
            dirty_start: true,
            ownership_held: false,
            stale_error_buffer: false,
            mild_fatal_error: false,
            stale_prefetch: true,
            scribble: false,
            host_emulates_config: false,
            msix: true,
            intx: Intx::default(),
            reset_lag: 0,
            reset_time: None,
            command_time: None,
            link_training: None,
            never_answers: false,
            dma_blocked: false,
            firmware_version: None,
            command_revision: 3,
            refused_opcodes: Vec::new(),
            missing_flags: 0,
            reserved_eqs: None,
            reserved_lkey: true,
            blueflame: true,
        }
    }
}
