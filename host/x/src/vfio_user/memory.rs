//! A guest's memory as its card sees it: windows of bus addresses onto files that QEMU shares.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::ptr;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use ironband_model::DmaFault;
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::protocol::DmaMap;

/// One shared file, mapped whole. With an IOMMU each page is a window of its own, and a mapping
/// for each would run into the kernel's limit.
struct Mapping {
    base: *mut u8,
    bytes: usize,
    /// Device and inode.
    file: (u64, u64),
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `mmap` returned, and no window refers to it any more.
        let _ = unsafe { munmap(self.base.cast(), self.bytes) };
    }
}

struct Window {
    mapping: Rc<Mapping>,
    /// `offset + bytes` lies within the mapping.
    offset: usize,
    bytes: usize,
    rights: u32,
}

#[derive(Default)]
pub(super) struct Memory {
    mappings: Vec<Rc<Mapping>>,
    /// By first bus address.
    windows: BTreeMap<u64, Window>,
}

impl Memory {
    pub(super) fn map(&mut self, request: &DmaMap, file: &OwnedFd) -> Result<(), Errno> {
        let mapping = self.mapping_of(file)?;
        let end = request.file_offset.checked_add(request.size);
        if end.is_none_or(|end| end > mapping.bytes as u64) || request.size == 0 {
            return Err(Errno::INVAL);
        }
        let window = Window {
            mapping,
            offset: request.file_offset as usize,
            bytes: request.size as usize,
            rights: request.flags,
        };
        self.windows.insert(request.address, window);
        Ok(())
    }

    /// Removes the windows that start in the range.
    pub(super) fn unmap(&mut self, address: u64, bytes: u64) {
        let range = address..address.saturating_add(bytes);
        self.windows.extract_if(range, |_, _| true).for_each(drop);
    }

    fn mapping_of(&mut self, file: &OwnedFd) -> Result<Rc<Mapping>, Errno> {
        let about = rustix::fs::fstat(file)?;
        let identity = (about.st_dev, about.st_ino);
        if let Some(known) = self.mappings.iter().find(|known| known.file == identity) {
            return Ok(known.clone());
        }
        let bytes = usize::try_from(about.st_size).map_err(|_| Errno::INVAL)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no memory of ours is replaced.
        let base = unsafe { mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, file, 0)? };
        let mapping = Rc::new(Mapping {
            base: base.cast(),
            bytes,
            file: identity,
        });
        self.mappings.retain(|known| Rc::strong_count(known) > 1);
        self.mappings.push(mapping.clone());
        Ok(mapping)
    }

    /// Where `address` is in this process, and how many of `bytes` follow it there.
    fn locate(&self, address: u64, bytes: usize, right: u32) -> Result<(*mut u8, usize), DmaFault> {
        let (start, window) = self.windows.range(..=address).next_back().ok_or(DmaFault)?;
        let inside = usize::try_from(address - start).map_err(|_| DmaFault)?;
        if inside >= window.bytes || window.rights & right == 0 {
            return Err(DmaFault);
        }
        let at = window.mapping.base.wrapping_add(window.offset + inside);
        Ok((at, bytes.min(window.bytes - inside)))
    }

    pub(super) fn read(&self, mut address: u64, mut data: &mut [u8]) -> Result<(), DmaFault> {
        while !data.is_empty() {
            let (at, bytes) = self.locate(address, data.len(), DmaMap::READ)?;
            let (piece, rest) = data.split_at_mut(bytes);
            if let Some(word) = Self::word(at, bytes) {
                piece.copy_from_slice(&word.load(Ordering::Relaxed).to_ne_bytes());
            } else {
                // SAFETY: `locate` vouches for `bytes` at `at`. No reference to guest memory
                // exists, and whatever the guest does meanwhile, any bytes are valid.
                unsafe { ptr::copy_nonoverlapping(at, piece.as_mut_ptr(), bytes) };
            }
            (address, data) = (address.wrapping_add(bytes as u64), rest);
        }
        // The model reads an owner bit first, and then what it guards.
        fence(Ordering::Acquire);
        Ok(())
    }

    pub(super) fn write(&self, mut address: u64, mut data: &[u8]) -> Result<(), DmaFault> {
        // The model writes an owner bit last, after what it guards.
        fence(Ordering::Release);
        while !data.is_empty() {
            let (at, bytes) = self.locate(address, data.len(), DmaMap::WRITE)?;
            let (piece, rest) = data.split_at(bytes);
            if let (Some(word), Ok(value)) = (Self::word(at, bytes), piece.try_into()) {
                word.store(u32::from_ne_bytes(value), Ordering::Relaxed);
            } else {
                // SAFETY: as in `read`.
                unsafe { ptr::copy_nonoverlapping(piece.as_ptr(), at, bytes) };
            }
            (address, data) = (address.wrapping_add(bytes as u64), rest);
        }
        Ok(())
    }

    /// An aligned word that `locate` returned. PCI moves one whole and once, while `memcpy` may
    /// store it twice, the second time over the guest's answer.
    fn word<'a>(at: *mut u8, bytes: usize) -> Option<&'a AtomicU32> {
        let word = at.cast::<u32>();
        // SAFETY: aligned, and mapped for as long as the caller borrows `self`.
        (bytes == size_of::<u32>() && word.is_aligned())
            .then(|| unsafe { AtomicU32::from_ptr(word) })
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

    use super::*;

    const PAGE: u64 = 4096;

    fn map(memory: &mut Memory, file: &OwnedFd, page: u64, address: u64, flags: u32) -> bool {
        let request = DmaMap {
            argsz: 0,
            flags,
            file_offset: page * PAGE,
            address,
            size: PAGE,
        };
        memory.map(&request, file).is_ok()
    }

    fn two_pages() -> OwnedFd {
        let file = memfd_create("guest", MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&file, 2 * PAGE).unwrap();
        file
    }

    #[test]
    fn access_follows_windows_and_maps_the_file_once() {
        let (mut memory, file) = (Memory::default(), two_pages());
        assert!(map(
            &mut memory,
            &file,
            1,
            0x1_0000,
            DmaMap::READ | DmaMap::WRITE
        ));
        assert!(map(
            &mut memory,
            &file,
            0,
            0x1_1000,
            DmaMap::READ | DmaMap::WRITE
        ));
        memory.write(0x1_0ffc, b"abcdefghi").unwrap();
        let mut start = [0; 5];
        rustix::io::pread(&file, &mut start, 0).unwrap();
        assert_eq!(&start, b"efghi");
        let mut whole = [0; 9];
        memory.read(0x1_0ffc, &mut whole).unwrap();
        assert_eq!(&whole, b"abcdefghi");
        assert_eq!(memory.mappings.len(), 1);
    }

    #[test]
    fn access_outside_a_window_or_its_rights_faults() {
        let (mut memory, file) = (Memory::default(), two_pages());
        assert!(!map(&mut memory, &file, 2, 0, DmaMap::READ));
        assert!(map(&mut memory, &file, 0, PAGE, DmaMap::READ));
        assert!(memory.read(PAGE, &mut [0; 8]).is_ok());
        assert!(memory.write(PAGE, &[0]).is_err());
        for address in [PAGE - 1, 2 * PAGE - 7, u64::MAX] {
            assert!(memory.read(address, &mut [0; 8]).is_err());
        }
        memory.unmap(0, u64::MAX);
        assert!(memory.read(PAGE, &mut [0; 8]).is_err());
    }
}
