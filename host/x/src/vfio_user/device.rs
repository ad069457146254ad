//! Answers QEMU's requests for one card.

use ironband_model::{Bar, CONFIG_SPACE_BYTES, CardId, MSIX_VECTORS};
use rustix::io::Errno;
use serde_json::json;
use zerocopy::{FromBytes, IntoBytes};

use super::World;
use super::connection::Request;
use super::protocol::{
    ACCESS_BYTES_MAX, Access, DeviceInfo, DmaMap, DmaUnmap, FDS_MAX, IrqInfo, RegionInfo, Version,
    command,
};

#[derive(Clone, Copy)]
enum Region {
    Config,
    Bar(Bar),
}

impl Region {
    fn numbered(index: u32) -> Option<Self> {
        match index {
            RegionInfo::BAR0 => Some(Self::Bar(Bar::Registers)),
            RegionInfo::BAR2 => Some(Self::Bar(Bar::Doorbells)),
            RegionInfo::CONFIG => Some(Self::Config),
            _ => None,
        }
    }

    /// The region that holds the whole of `access`.
    fn of(access: &Access) -> Result<Self, Errno> {
        let end = access.offset.saturating_add(access.count.into());
        Self::numbered(access.region)
            .filter(|region| end <= region.size() && access.count as usize <= ACCESS_BYTES_MAX)
            .ok_or(Errno::INVAL)
    }

    fn size(self) -> u64 {
        match self {
            Self::Config => CONFIG_SPACE_BYTES as u64,
            Self::Bar(bar) => bar.size(),
        }
    }
}

fn parse<T: FromBytes>(body: &[u8]) -> Result<(T, &[u8]), Errno> {
    T::read_from_prefix(body).map_err(|_| Errno::INVAL)
}

/// Carries out `request` on `card`, and appends the body of the answer to `reply`.
pub(super) fn handle(
    world: &mut World,
    card: CardId,
    request: Request<'_>,
    reply: &mut Vec<u8>,
) -> Result<(), Errno> {
    let Request { command, body, fds } = request;
    match command {
        command::REGION_WRITE => {
            let (access, data) = parse::<Access>(body)?;
            let data = data.get(..access.count as usize).ok_or(Errno::INVAL)?;
            match Region::of(&access)? {
                Region::Config => world.config_write(card, access.offset as u16, data),
                Region::Bar(bar) => world.mmio_write(card, bar, access.offset, data),
            }
            reply.extend(access.as_bytes());
        }
        command::REGION_READ => {
            let (access, _) = parse::<Access>(body)?;
            let region = Region::of(&access)?;
            reply.extend(access.as_bytes());
            let start = reply.len();
            reply.resize(start + access.count as usize, 0);
            match region {
                Region::Config => {
                    world.config_read(card, access.offset as u16, &mut reply[start..])
                }
                Region::Bar(bar) => world.mmio_read(card, bar, access.offset, &mut reply[start..]),
            }
        }
        command::DMA_MAP => {
            let (map, _) = parse::<DmaMap>(body)?;
            // ROMs come without a file. No driver points a card at one.
            if let Some(file) = fds.first() {
                world.bus_mut(card).memory.map(&map, file)?;
            }
        }
        command::DMA_UNMAP => {
            let (unmap, _) = parse::<DmaUnmap>(body)?;
            let memory = &mut world.bus_mut(card).memory;
            match unmap.flags & DmaUnmap::ALL {
                0 => memory.unmap(unmap.address, unmap.size),
                _ => memory.unmap(0, u64::MAX),
            }
            reply.extend(unmap.as_bytes());
        }
        command::SET_IRQS => world.bus_mut(card).set_irqs(&parse(body)?.0, fds)?,
        command::RESET => world.power_cycle(card),
        command::VERSION => version(&parse(body)?.0, reply)?,
        command::GET_DEVICE_INFO => reply.extend(DEVICE_INFO.as_bytes()),
        command::GET_REGION_INFO => reply.extend(region_info(&parse(body)?.0).as_bytes()),
        command::GET_IRQ_INFO => reply.extend(irq_info(&parse(body)?.0).as_bytes()),
        _ => return Err(Errno::NOTSUP),
    }
    Ok(())
}

const DEVICE_INFO: DeviceInfo = DeviceInfo {
    argsz: size_of::<DeviceInfo>() as u32,
    flags: DeviceInfo::PCI | DeviceInfo::CAN_RESET,
    regions: RegionInfo::COUNT,
    irqs: IrqInfo::COUNT,
};

fn version(offered: &Version, reply: &mut Vec<u8>) -> Result<(), Errno> {
    if offered.major != 0 {
        return Err(Errno::NOTSUP);
    }
    let capabilities = json!({
        "capabilities": { "max_msg_fds": FDS_MAX, "max_data_xfer_size": ACCESS_BYTES_MAX },
    });
    reply.extend(Version { major: 0, minor: 0 }.as_bytes());
    reply.extend(capabilities.to_string().bytes().chain([0]));
    Ok(())
}

/// No region is mappable: one that was would make QEMU wait for every write to the device.
fn region_info(asked: &RegionInfo) -> RegionInfo {
    let region = Region::numbered(asked.index);
    RegionInfo {
        argsz: size_of::<RegionInfo>() as u32,
        flags: region.map_or(0, |_| RegionInfo::READ_WRITE),
        index: asked.index,
        capabilities_offset: 0,
        size: region.map_or(0, Region::size),
        file_offset: 0,
    }
}

fn irq_info(asked: &IrqInfo) -> IrqInfo {
    let (flags, count) = match asked.index {
        IrqInfo::INTX => (
            IrqInfo::EVENTFD | IrqInfo::MASKABLE | IrqInfo::AUTOMASKED,
            1,
        ),
        IrqInfo::MSIX => (IrqInfo::EVENTFD, u32::from(MSIX_VECTORS)),
        _ => (0, 0),
    };
    IrqInfo {
        argsz: size_of::<IrqInfo>() as u32,
        flags,
        index: asked.index,
        count,
    }
}
