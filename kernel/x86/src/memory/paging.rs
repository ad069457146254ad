//! The page tables. A mapping is never changed or removed, and none is both writable and executable.

use core::{ops::Range, slice::IterMut};

use x86_64::{
    PhysAddr, VirtAddr,
    registers::{
        control::{Cr3, Cr3Flags, Efer, EferFlags},
        model_specific::Msr,
    },
    structures::paging::{
        FrameAllocator, Mapper, OffsetPageTable, Page, PageSize, PageTable,
        PageTableFlags as Flags, PhysFrame, Size2MiB, Size4KiB, mapper::MapToError,
    },
};

use super::Error;
use crate::cpu;

pub const PAGE_BYTES: u64 = Size4KiB::SIZE;
pub const LARGE_PAGE_BYTES: u64 = Size2MiB::SIZE;

/// A gibibyte of allocated RAM takes one table, and everything else about twenty.
const TABLE_COUNT: usize = 64;
const MSR_PAT: u32 = 0x277;
/// The power-on table, except that the write-through bit alone selects write combining.
const PAT_WITH_WRITE_COMBINING: u64 = 0x0007_0406_0007_0106;

static mut TABLES: [PageTable; TABLE_COUNT] = [const { PageTable::new() }; TABLE_COUNT];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Code,
    ReadOnly,
    Data,
    Uncached,
    WriteCombining,
}

impl Access {
    fn flags(self) -> Flags {
        let no_execute = if cpu::has_no_execute() {
            Flags::NO_EXECUTE
        } else {
            Flags::empty()
        };
        let data = Flags::WRITABLE | no_execute;
        Flags::PRESENT
            | match self {
                Self::Code => Flags::empty(),
                Self::ReadOnly => no_execute,
                Self::Data => data,
                Self::Uncached => data | Flags::NO_CACHE | Flags::WRITE_THROUGH,
                Self::WriteCombining => data | Flags::WRITE_THROUGH,
            }
    }
}

struct Spare(IterMut<'static, PageTable>);

fn frame_of(table: &PageTable) -> PhysFrame {
    PhysFrame::containing_address(PhysAddr::new(core::ptr::from_ref(table) as u64))
}

// SAFETY: the iterator yields each table once, and nothing else uses them.
unsafe impl FrameAllocator<Size4KiB> for Spare {
    fn allocate_frame(&mut self) -> Option<PhysFrame> {
        self.0.next().map(|table| frame_of(table))
    }
}

pub struct PageTables {
    mapper: OffsetPageTable<'static>,
    spare: Spare,
}

impl PageTables {
    /// # Safety
    /// Call once.
    pub unsafe fn new() -> Self {
        let tables = &raw mut TABLES;
        // SAFETY: the one call makes the one reference.
        let [root, spare @ ..] = unsafe { &mut *tables };
        // SAFETY: the tables are part of the kernel, which lies at its physical address.
        let mapper = unsafe { OffsetPageTable::new(root, VirtAddr::zero()) };
        Self {
            mapper,
            spare: Spare(spare.iter_mut()),
        }
    }

    /// Maps whole pages at `base`, with large pages wherever they fit.
    pub fn map(&mut self, base: u64, physical: Range<u64>, access: Access) -> Result<(), Error> {
        let (mut page, mut frame, flags) = (base, physical.start, access.flags());
        while frame < physical.end {
            let aligned = (page | frame).is_multiple_of(LARGE_PAGE_BYTES);
            let bytes = if aligned && physical.end - frame >= LARGE_PAGE_BYTES {
                self.map_page::<Size2MiB>(page, frame, flags)
            } else {
                self.map_page::<Size4KiB>(page, frame, flags)
            }?;
            page += bytes;
            frame += bytes;
        }
        Ok(())
    }

    fn map_page<S: PageSize>(&mut self, page: u64, frame: u64, flags: Flags) -> Result<u64, Error>
    where
        OffsetPageTable<'static>: Mapper<S>,
    {
        let page = Page::<S>::containing_address(VirtAddr::new(page));
        let frame = PhysFrame::containing_address(PhysAddr::new(frame));
        let parents = Flags::PRESENT | Flags::WRITABLE;
        // SAFETY: only an unmapped page is changed, so no existing reference is affected.
        match unsafe {
            self.mapper
                .map_to_with_table_flags(page, frame, flags, parents, &mut self.spare)
        } {
            Ok(flush) => flush.ignore(), // The processor does not cache an absent page.
            Err(MapToError::PageAlreadyMapped(_)) => {} // Allocations share large pages.
            Err(_) => return Err(Error::PageTables),
        }
        Ok(S::SIZE)
    }

    /// # Safety
    /// The tables must map the kernel where it is.
    pub unsafe fn activate(&self) {
        // SAFETY: the boot tables use neither the no-execute bit nor the changed attribute, and
        // the caller vouches for the new ones.
        unsafe {
            if cpu::has_no_execute() {
                Efer::update(|flags| flags.insert(EferFlags::NO_EXECUTE_ENABLE));
            }
            Msr::new(MSR_PAT).write(PAT_WITH_WRITE_COMBINING);
            Cr3::write(frame_of(self.mapper.level_4_table()), Cr3Flags::empty());
        }
    }
}
