//! Memory regions, and access to memory by key.

use super::ring::{LOG_PAGE_BYTES_MAX, Pages};
use crate::card::Device;
use crate::card::control::{Command, Kind, Outcome};
use crate::card::limits::{LOG_REGION_PAGE_MIN, RESERVED_LKEY};
use crate::layout::context::mpt;
use crate::trace::Usage;

/// The values of an MPT's status.
const VALID: u32 = 0x0;
const FREE: u32 = 0x3;
const SOFTWARE_OWNS: u32 = 0xf;
const RELEASED_REGIONS_KEPT: usize = 16;

pub(super) type Mpt = [u8; mpt::BYTES];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::card) enum Right {
    LocalRead,
    LocalWrite,
    RemoteRead,
    RemoteWrite,
    Atomic,
}

/// On whose behalf memory is accessed.
#[derive(Clone, Copy)]
pub(in crate::card) struct Domain {
    pub pd: u32,
    pub allows_reserved_lkey: bool,
}

/// The key, the rights or the bounds forbid an access.
pub(in crate::card) struct Denied;

/// Memory to which access has been granted.
#[derive(Clone, Copy)]
pub(in crate::card) struct Grant {
    /// `None` if `offset` is a bus address.
    pages: Option<Pages>,
    offset: u64,
}

fn covers(region: &Mpt, address: u64, length: u64) -> bool {
    let size = u128::from(mpt::LENGTH_BIT_64.get(region)) << 64;
    let size = size | u128::from(mpt::LENGTH.in_place(region));
    let offset = address.checked_sub(mpt::START.in_place(region));
    offset.is_some_and(|offset| u128::from(offset) + u128::from(length) <= size)
        && address.checked_add(length).is_some()
}

fn allows(region: &Mpt, right: Right) -> bool {
    match right {
        Right::LocalRead => mpt::LOCAL_READ.is_set(region),
        Right::LocalWrite => mpt::LOCAL_WRITE.is_set(region),
        Right::RemoteRead => mpt::REMOTE_READ.is_set(region),
        Right::RemoteWrite => mpt::REMOTE_WRITE.is_set(region),
        Right::Atomic => mpt::ATOMIC.is_set(region),
    }
}

impl Device<'_> {
    pub(in crate::card) fn create_region(&mut self, command: &mut Command) -> Outcome {
        let region: Mpt = self.read_structure(command, mpt::FIELDS)?;
        self.adopt_region(command.modifier, region)
    }

    fn adopt_region(&mut self, slot: u32, mut region: Mpt) -> Outcome {
        let (index, table) = (mpt::INDEX.get(&region), self.hca.tables.of(Kind::Region));
        require!(
            self,
            index & (table.entries - 1) == slot,
            MemoryKey,
            BadParameter,
            "MPT {slot} holds {index:#x}, which is not its own unrotated index"
        );
        self.check_pd(Kind::Region, mpt::PD.get(&region));
        if mpt::STATUS.get(&region) != FREE {
            self.check_region(slot, &region)?;
            mpt::STATUS.set(&mut region, VALID);
        }
        self.claim_entries(Kind::Region, slot)?;
        self.hca
            .objects
            .released_regions
            .retain(|&released| released != slot);
        self.hca.objects.regions.insert(slot, region);
        self.write_icm(table.address(slot), &region)
    }

    fn check_region(&mut self, slot: u32, region: &Mpt) -> Outcome {
        require!(
            self,
            mpt::REGION.is_set(region) && mpt::LOCAL_READ.is_set(region),
            MemoryKey,
            BadParameter,
            "MPT {slot} lacks the region bit or local read access"
        );
        if mpt::PHYSICAL.is_set(region) {
            return Ok(());
        }
        require!(
            self,
            !mpt::LENGTH_BIT_64.is_set(region),
            MemoryKey,
            BadParameter,
            "MPT {slot} covers all of memory, but is not physical"
        );
        let (log_page, offset) = (
            mpt::LOG_PAGE_SIZE.get(region),
            mpt::MTT_OFFSET.in_place(region),
        );
        require!(
            self,
            (LOG_REGION_PAGE_MIN..=LOG_PAGE_BYTES_MAX).contains(&log_page)
                && offset.is_multiple_of(8),
            MttEntry,
            BadParameter,
            "MPT {slot} has pages of 2^{log_page} bytes from MTT byte offset {offset:#x}"
        );
        Ok(())
    }

    pub(in crate::card) fn destroy_region(&mut self, command: &mut Command) -> Outcome {
        let slot = command.modifier;
        let Some(mut region) = self.hca.objects.regions.remove(&slot) else {
            return self.missing(command, Kind::Region, slot);
        };
        mpt::STATUS.set(&mut region, SOFTWARE_OWNS);
        self.write_icm(self.hca.tables.of(Kind::Region).address(slot), &region)?;
        self.release_entries(Kind::Region, slot);
        let released = &mut self.hca.objects.released_regions;
        released.truncate(RELEASED_REGIONS_KEPT - 1);
        released.push_front(slot);
        self.return_context(command, &region)
    }

    pub(in crate::card) fn query_region(&mut self, command: &mut Command) -> Outcome {
        match self.hca.objects.regions.get(&command.modifier) {
            Some(&region) => self.write_mailbox(command, &region),
            None => self.missing(command, Kind::Region, command.modifier),
        }
    }

    /// To change a region Linux takes its MPT back, edits it in ICM, marks it valid and syncs.
    pub(in crate::card) fn reload_regions(&mut self, _: &mut Command) -> Outcome {
        let table = self.hca.tables.of(Kind::Region);
        for slot in self.hca.objects.released_regions.clone() {
            let mut region = [0; mpt::BYTES];
            if self.icm_is_mapped(&table.span(slot..slot + 1)) {
                self.read_icm(table.address(slot), &mut region)?;
            }
            if mpt::STATUS.get(&region) == VALID && mpt::REGION.is_set(&region) {
                self.adopt_region(slot, region)?;
            }
        }
        Ok(())
    }

    /// Checks an access of `length` bytes at `address` under `key`.
    pub(in crate::card) fn grant(
        &mut self,
        domain: Domain,
        right: Right,
        key: u32,
        address: u64,
        length: u64,
    ) -> Result<Grant, Denied> {
        let physical = Grant {
            pages: None,
            offset: address,
        };
        if key == RESERVED_LKEY && matches!(right, Right::LocalRead | Right::LocalWrite) {
            if domain.allows_reserved_lkey && self.config.reserved_lkey {
                return Ok(physical);
            }
            violation!(
                self,
                ReservedKey,
                "the reserved lkey was used on a QP that may not"
            );
            return Err(Denied);
        }
        let index = key.rotate_right(8);
        let slot = index & (self.hca.tables.of(Kind::Region).entries - 1);
        let region = self.hca.objects.regions.get(&slot).filter(|&region| {
            mpt::STATUS.get(region) == VALID
                && mpt::INDEX.get(region) == index
                && mpt::PD.get(region) == domain.pd
                && allows(region, right)
                && covers(region, address, length)
        });
        let region = region.ok_or(Denied)?;
        if mpt::PHYSICAL.is_set(region) {
            self.note(Usage::Other("access to a physical region"));
            return Ok(physical);
        }
        let log_bytes = mpt::LOG_PAGE_SIZE.get(region);
        let pages = Some(Pages {
            mtt_offset: mpt::MTT_OFFSET.in_place(region),
            log_bytes,
        });
        Ok(Grant {
            pages,
            offset: address - (mpt::START.in_place(region) >> log_bytes << log_bytes),
        })
    }

    pub(in crate::card) fn read_granted(
        &mut self,
        grant: Grant,
        data: &mut [u8],
    ) -> Result<(), Denied> {
        self.transfer(grant, data.len(), |device, at, range| {
            device.dma_read(at, &mut data[range])
        })
    }

    pub(in crate::card) fn write_granted(
        &mut self,
        grant: Grant,
        data: &[u8],
    ) -> Result<(), Denied> {
        self.transfer(grant, data.len(), |device, at, range| {
            device.dma_write(at, &data[range])
        })
    }

    fn transfer(
        &mut self,
        grant: Grant,
        length: usize,
        mut dma: impl FnMut(&mut Self, u64, std::ops::Range<usize>),
    ) -> Result<(), Denied> {
        match grant.pages {
            Some(pages) => self
                .for_each_piece(pages, grant.offset, length, dma)
                .map_err(|_| Denied),
            None => {
                dma(self, grant.offset, 0..length);
                Ok(())
            }
        }
    }
}
