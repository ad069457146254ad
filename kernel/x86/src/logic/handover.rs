//! What the boot loader hands over, by multiboot2 or by PVH, read into one form.

use core::ops::Range;

use zerocopy::FromBytes;

use super::regions::Regions;

const MULTIBOOT2_MAGIC: u32 = 0x36d7_6289;
const PVH_MAGIC: u32 = 0x336e_c578;
/// The one memory type that is ours to use, in both protocols.
const MEMORY_USABLE: u32 = 1;
/// Far more than the settings parser accepts, so that it is the one to refuse a long line.
const COMMAND_LINE_BYTES_MAX: u64 = 1 << 16;

/// Physical memory, as far as it can be read during boot.
pub trait Physical {
    fn bytes(&self, range: Range<u64>) -> Option<&[u8]>;

    fn read<T: FromBytes>(&self, address: u64) -> Option<T> {
        T::read_from_bytes(self.bytes(span(address, size_of::<T>() as u64))?).ok()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Pvh,
    Multiboot2Bios,
    Multiboot2Uefi,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pvh => "PVH",
            Self::Multiboot2Bios => "BIOS",
            Self::Multiboot2Uefi => "UEFI",
        }
    }
}

/// The screen that the loader left set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes)]
#[repr(C, packed)]
pub struct Framebuffer {
    pub address: u64,
    pub row_bytes: u32,
    /// In pixels, or in characters on a text screen; likewise `height`.
    pub width: u32,
    pub height: u32,
    pub bits_per_pixel: u8,
    pub kind: u8,
}

impl Framebuffer {
    pub const KIND_RGB: u8 = 1;
    pub const KIND_TEXT: u8 = 2;
}

#[derive(Debug)]
pub struct Handover {
    pub protocol: Protocol,
    /// RAM that the memory map calls usable and nothing else.
    pub ram: Regions,
    pub command_line: Range<u64>,
    /// `node.cfg`, which is the first module.
    pub config: Range<u64>,
    /// The loader's own structure, if `rsdp` points into it.
    pub retained: Range<u64>,
    pub rsdp: Option<u64>,
    pub framebuffer: Option<Framebuffer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the boot loader speaks neither multiboot2 nor PVH")]
    UnknownLoader,
    #[error("the boot loader's information is malformed")]
    Malformed,
    #[error("the boot loader gave no memory map")]
    NoMemoryMap,
}

#[derive(FromBytes)]
#[repr(C)]
struct MapEntry {
    address: u64,
    bytes: u64,
    kind: u32,
    _reserved: u32,
}

#[derive(FromBytes)]
#[repr(C)]
struct PvhStart {
    magic: u32,
    version: u32,
    _flags: u32,
    module_count: u32,
    modules: u64,
    command_line: u64,
    rsdp: u64,
    memory_map: u64,
    memory_map_count: u32,
}

mod tag {
    pub const END: u32 = 0;
    pub const COMMAND_LINE: u32 = 1;
    pub const MODULE: u32 = 3;
    pub const MEMORY_MAP: u32 = 6;
    pub const FRAMEBUFFER: u32 = 8;
    pub const EFI32_SYSTEM_TABLE: u32 = 11;
    pub const EFI64_SYSTEM_TABLE: u32 = 12;
    pub const RSDP_V1: u32 = 14;
    pub const RSDP_V2: u32 = 15;
    pub const HEADER_BYTES: u64 = 8;
}

fn span(start: u64, bytes: u64) -> Range<u64> {
    start..start.saturating_add(bytes)
}

impl Handover {
    /// Reads the structure at `address`. `magic` is what the loader left in `eax`.
    pub fn read(memory: &impl Physical, magic: u32, address: u64) -> Result<Self, Error> {
        let mut handover = Self {
            protocol: Protocol::Multiboot2Bios,
            ram: Regions::new(),
            command_line: 0..0,
            config: 0..0,
            retained: 0..0,
            rsdp: None,
            framebuffer: None,
        };
        let pvh = memory
            .read::<PvhStart>(address)
            .filter(|start| start.magic == PVH_MAGIC);
        match pvh {
            Some(start) => handover.read_pvh(memory, &start),
            None if magic == MULTIBOOT2_MAGIC => handover.read_multiboot2(memory, address),
            None => return Err(Error::UnknownLoader),
        }
        .ok_or(Error::Malformed)?;
        if handover.ram.total_bytes() == 0 {
            return Err(Error::NoMemoryMap);
        }
        Ok(handover)
    }

    fn read_pvh(&mut self, memory: &impl Physical, start: &PvhStart) -> Option<()> {
        self.protocol = Protocol::Pvh;
        self.rsdp = Some(start.rsdp).filter(|&address| address != 0);
        if start.command_line != 0 {
            self.command_line = string_at(memory, start.command_line);
        }
        if start.module_count != 0 {
            let [address, bytes] = memory.read::<[u64; 2]>(start.modules)?;
            self.config = span(address, bytes);
        }
        if start.version != 0 {
            let stride = size_of::<MapEntry>();
            let map = span(
                start.memory_map,
                u64::from(start.memory_map_count) * stride as u64,
            );
            self.read_map(memory.bytes(map)?, stride)?;
        }
        Some(())
    }

    fn read_multiboot2(&mut self, memory: &impl Physical, address: u64) -> Option<()> {
        self.retained = span(address, memory.read::<u32>(address)?.into());
        let mut at = address + tag::HEADER_BYTES;
        loop {
            let [kind, bytes] = memory.read::<[u32; 2]>(at)?;
            let body = at + tag::HEADER_BYTES..at + u64::from(bytes);
            if body.end < body.start || body.end > self.retained.end {
                return None;
            }
            if kind == tag::END {
                return Some(());
            }
            at = body.end.next_multiple_of(tag::HEADER_BYTES);
            self.read_tag(memory, kind, body)?;
        }
    }

    fn read_tag(&mut self, memory: &impl Physical, kind: u32, body: Range<u64>) -> Option<()> {
        match kind {
            tag::COMMAND_LINE => self.command_line = string_at(memory, body.start),
            tag::MODULE if self.config.is_empty() => {
                let [start, end] = memory.read::<[u32; 2]>(body.start)?;
                self.config = start.into()..end.max(start).into();
            }
            tag::MEMORY_MAP => {
                let ([stride, _], entries) =
                    <[u32; 2]>::read_from_prefix(memory.bytes(body)?).ok()?;
                self.read_map(entries, stride as usize)?;
            }
            tag::FRAMEBUFFER => self.framebuffer = memory.read(body.start),
            tag::EFI32_SYSTEM_TABLE | tag::EFI64_SYSTEM_TABLE => {
                self.protocol = Protocol::Multiboot2Uefi;
            }
            tag::RSDP_V1 => self.rsdp = self.rsdp.or(Some(body.start)),
            tag::RSDP_V2 => self.rsdp = Some(body.start),
            _ => {}
        }
        Some(())
    }

    fn read_map(&mut self, map: &[u8], stride: usize) -> Option<()> {
        if stride < size_of::<MapEntry>() {
            return None;
        }
        let ranges = |usable: bool| {
            map.chunks_exact(stride)
                .filter_map(|bytes| Some(MapEntry::read_from_prefix(bytes).ok()?.0))
                .filter(move |entry| (entry.kind == MEMORY_USABLE) == usable)
                .map(|entry| span(entry.address, entry.bytes))
        };
        // Where entries overlap, as they do on some boards, the reserved one wins.
        ranges(true).for_each(|range| self.ram.add(range));
        ranges(false).for_each(|range| self.ram.remove(range));
        Some(())
    }
}

/// The extent of a NUL-terminated string.
fn string_at(memory: &impl Physical, start: u64) -> Range<u64> {
    let text = span(start, COMMAND_LINE_BYTES_MAX)
        .take_while(|&at| memory.read::<u8>(at).is_some_and(|byte| byte != 0));
    span(start, text.count() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{vec, vec::Vec};

    impl Physical for Vec<u8> {
        fn bytes(&self, range: Range<u64>) -> Option<&[u8]> {
            self.get(range.start as usize..range.end as usize)
        }
    }

    fn words(words: &[u32]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    fn multiboot2(tags: &[(u32, Vec<u8>)]) -> Vec<u8> {
        let mut info = vec![0; 8];
        for (kind, body) in tags.iter().chain([&(tag::END, vec![])]) {
            info.extend(words(&[*kind, 8 + body.len() as u32]));
            info.extend(body);
            info.resize(info.len().next_multiple_of(8), 0);
        }
        let total = info.len() as u32;
        info[..4].copy_from_slice(&total.to_le_bytes());
        info
    }

    fn typical() -> Vec<u8> {
        let reserved_inside_usable = [24, 0, 0x2000, 0, 0x1000, 0, 2, 0, 0, 0, 0x8000, 0, 1, 0];
        multiboot2(&[
            (tag::COMMAND_LINE, b"port=2\0".to_vec()),
            (tag::MODULE, words(&[0x5000, 0x5010])),
            (tag::MEMORY_MAP, words(&reserved_inside_usable)),
            (tag::EFI64_SYSTEM_TABLE, words(&[0, 0])),
            (tag::RSDP_V2, b"RSD PTR 2".to_vec()),
            (tag::RSDP_V1, b"RSD PTR 1".to_vec()),
        ])
    }

    #[test]
    fn multiboot2_gives_settings_newest_rsdp_and_unreserved_ram() {
        let info = typical();
        let handover = Handover::read(&info, MULTIBOOT2_MAGIC, 0).unwrap();
        assert_eq!(handover.protocol, Protocol::Multiboot2Uefi);
        assert_eq!(info.bytes(handover.command_line).unwrap(), b"port=2");
        assert_eq!(handover.config, 0x5000..0x5010);
        assert_eq!(
            info.bytes(span(handover.rsdp.unwrap(), 9)).unwrap(),
            b"RSD PTR 2"
        );
        assert_eq!(handover.ram.total_bytes(), 0x7000);
        assert!(!handover.ram.covers(&(0x2000..0x2001)));
    }

    #[test]
    fn pvh_gives_settings_and_ram() {
        let mut info = words(&[PVH_MAGIC, 1, 0, 1, 80, 0, 96, 0, 0, 0, 56, 0, 1, 0]);
        info.extend(words(&[0, 1, 0x1000, 0, 1, 0, 0x7000, 0, 9, 0]));
        info.extend(b"ip=dhcp\0");
        let handover = Handover::read(&info, 0, 0).unwrap();
        assert_eq!(info.bytes(handover.command_line).unwrap(), b"ip=dhcp");
        assert_eq!((handover.config, handover.rsdp), (0x7000..0x7009, None));
        assert!(handover.ram.covers(&(1 << 32..(1 << 32) + 0x1000)));
    }

    #[test]
    fn each_fault_of_the_loader_is_named() {
        let error = |info: Vec<u8>, magic| Handover::read(&info, magic, 0).unwrap_err();
        assert_eq!(error(typical(), 0), Error::UnknownLoader);
        assert_eq!(error(multiboot2(&[]), MULTIBOOT2_MAGIC), Error::NoMemoryMap);
        let zero_stride = multiboot2(&[(tag::MEMORY_MAP, words(&[0, 0]))]);
        assert_eq!(error(zero_stride, MULTIBOOT2_MAGIC), Error::Malformed);
        assert_eq!(
            error(words(&[16, 0, 1, 0]), MULTIBOOT2_MAGIC),
            Error::Malformed
        );
    }

    #[test]
    fn information_cut_short_is_refused() {
        let whole = typical();
        for length in 0..whole.len() {
            let cut = whole[..length].to_vec();
            assert!(
                Handover::read(&cut, MULTIBOOT2_MAGIC, 0).is_err(),
                "{length}"
            );
        }
    }
}
