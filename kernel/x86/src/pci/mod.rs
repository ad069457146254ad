//! Finds the Mellanox cards, and opens the way to those that the settings ask for. Runs at boot.

mod card;
mod config;

use heapless::Vec;
use ironband_hca::{Model, identify, verbs::Fault};
use ironband_settings::{CARDS_MAX, Settings};
use pci_types::{CommandRegister, HeaderType, PciAddress, PciPciBridgeHeader};
use spin::Once;

use crate::{
    acpi::{Acpi, SEGMENT_COUNT_MAX},
    console::println,
    memory,
};
pub use card::{Card, dma_bytes};
use config::{Function, Segment};

const MELLANOX: u16 = 0x15b3;
/// A PCI class and subclass.
const ETHERNET: (u8, u8) = (0x02, 0x00);
const NOTHING: CommandRegister = CommandRegister::empty();
const MEMORY: CommandRegister = CommandRegister::MEMORY_ENABLE;
const BUS_MASTER: CommandRegister = CommandRegister::BUS_MASTER_ENABLE;

static OPENED: [Once<Function>; CARDS_MAX] = [const { Once::new() }; CARDS_MAX];

/// The cards that the settings ask for, in their order. One with no address is the first that is
/// supported.
pub type Cards<T = Card, E = NoCard> =
    Vec<(Option<ironband_settings::PciAddress>, Result<T, E>), CARDS_MAX>;

/// Why there is no card to drive.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum NoCard {
    #[error("no Mellanox device is on the PCI bus")]
    Absent,
    #[error("the settings allow no card")]
    Unwanted,
    #[error("no Mellanox device is at {0}, where the card setting points")]
    NotThere(PciAddress),
    #[error("{0} (15b3:{1:04x}): {2}")]
    Unsupported(PciAddress, u16, Fault),
    #[error(
        "the machine's firmware gave BAR{1} of {0} no address; turn on \"Above 4G decoding\" in its set-up"
    )]
    Unassigned(PciAddress, u8),
    #[error("BAR{1} of {0} cannot be mapped: {2}")]
    Unmapped(PciAddress, u8, memory::Error),
}

pub struct Bus {
    segments: Vec<Segment, { SEGMENT_COUNT_MAX + 1 }>,
}

impl Bus {
    /// The ports are preferred, as in Linux: boards ship with a wrong or short MCFG, and some AMD
    /// processors take mapped accesses only from `eax`. They reach the first 256 bytes of each
    /// function, which hold all that the driver uses.
    pub fn new(acpi: &Acpi) -> Self {
        let by_port = Segment::by_port();
        let has_ports = by_port.is_some();
        let others = acpi.pci_segments.iter();
        let others = others.filter(|entry| entry.segment != 0 || !has_ports);
        let segments = by_port.into_iter().chain(others.filter_map(Segment::map));
        Self {
            segments: segments.collect(),
        }
    }

    fn functions(&self) -> impl Iterator<Item = Function> {
        self.segments.iter().flat_map(Segment::functions)
    }

    /// The supported functions, but for those whose one port is Ethernet.
    fn candidates(&self) -> impl Iterator<Item = (PciAddress, Model)> {
        self.functions().filter_map(|function| {
            let (vendor, id) = function.header().id(function);
            let model = identify(id).ok().filter(|_| vendor == MELLANOX)?;
            let (_, class, subclass, _) = function.header().revision_and_class(function);
            let is_ethernet = model.has_function_per_port && (class, subclass) == ETHERNET;
            (!is_ethernet).then_some((function.address, model))
        })
    }

    /// The first card's functions, if it has one for each of two InfiniBand ports.
    pub fn default_functions(&self) -> Option<[ironband_settings::PciAddress; 2]> {
        let mut candidates = self.candidates();
        let (first, model) = candidates.next()?;
        let second = PciAddress::new(first.segment(), first.bus(), first.device(), 1);
        let is_pair = model.has_function_per_port
            && !model.is_virtual
            && first.function() == 0
            && candidates.next() == Some((second, model));
        is_pair.then_some([first, second].map(|at| ironband_settings::PciAddress {
            segment: at.segment(),
            bus: at.bus(),
            device: at.device(),
            function: at.function(),
        }))
    }

    /// Lists the Mellanox devices on the console, and opens those that `settings` ask for, if there
    /// are settings to trust. Call it before allocating: a card that a network boot left running
    /// still writes to what is now our RAM.
    pub fn open_cards(&self, settings: Option<&Settings>) -> Cards {
        let wants_any = settings.is_some();
        let named = settings.into_iter().flat_map(Settings::cards);
        let mut chosen: Cards<Function> = named
            .map(|at| (Some(at), Err(NoCard::NotThere(pci_address(at)))))
            .collect();
        if chosen.is_empty() {
            let why = if wants_any {
                NoCard::Absent
            } else {
                NoCard::Unwanted
            };
            chosen.extend([(None, Err(why))]);
        }
        let preferred = self.candidates().next().map(|(address, _)| address);
        for function in self.functions() {
            let (address, (MELLANOX, id)) = (function.address, function.header().id(function))
            else {
                continue;
            };
            if function.header().header_type(function) != HeaderType::Endpoint {
                continue; // Newer cards hold a PCI switch.
            }
            let wanted = chosen.iter_mut().find(|(at, found)| {
                let at = at.map(pci_address).or(preferred);
                wants_any && found.is_err() && at.is_none_or(|at| at == address)
            });
            let outcome = match identify(id) {
                Ok(name) => {
                    function.change_command(NOTHING, BUS_MASTER);
                    let hint = match (wanted.is_some(), wants_any) {
                        (true, _) => "",
                        (false, true) => ", not used (see the card setting)",
                        (false, false) => ", not used",
                    };
                    println!("pci: {address} (15b3:{id:04x}) is a {name}{hint}");
                    Ok(function)
                }
                Err(why) => {
                    let refusal = NoCard::Unsupported(address, id, why);
                    println!("pci: {refusal}");
                    Err(refusal)
                }
            };
            if let Some((_, found)) = wanted {
                *found = outcome;
            }
        }
        let open = |(index, (at, found)): (usize, (_, Result<Function, _>))| {
            (at, found.and_then(|function| self.open(function, index)))
        };
        chosen.into_iter().enumerate().map(open).collect()
    }

    fn open(&self, function: Function, index: usize) -> Result<Card, NoCard> {
        self.open_bridges_above(function.address);
        OPENED[index].call_once(|| function);
        Card::open(function, index)
    }

    /// A BIOS may leave bus mastering off on a bridge, which then drops the card's DMA.
    fn open_bridges_above(&self, card: PciAddress) {
        let is_above = |function: &Function| {
            let at = function.address;
            (at.segment() == card.segment() && at.bus() < card.bus())
                && PciPciBridgeHeader::from_header(function.header(), function).is_some_and(
                    |bridge| {
                        let first = bridge.secondary_bus_number(function);
                        (first..=bridge.subordinate_bus_number(function)).contains(&card.bus())
                    },
                )
        };
        for bridge in self.functions().filter(is_above) {
            bridge.change_command(MEMORY | BUS_MASTER, NOTHING);
            let is_master = bridge.header().command(bridge).contains(BUS_MASTER);
            let state = if is_master { "on" } else { "stuck off" };
            println!(
                "pci: bridge {} above it has bus mastering {state}",
                bridge.address
            );
        }
    }
}

fn pci_address(named: ironband_settings::PciAddress) -> PciAddress {
    PciAddress::new(named.segment, named.bus, named.device, named.function)
}

/// Cuts every card off from memory, whatever state it and its driver are in.
pub fn stop_dma() {
    // One that does not answer is in a reset, and its command register would read as all ones.
    let opened = OPENED.iter().filter_map(Once::get);
    for function in opened.filter(|function| function.is_present()) {
        function.change_command(NOTHING, BUS_MASTER);
    }
}
