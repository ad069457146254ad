//! Access to host memory by key, and the gathering and scattering of messages.

use std::ops::Range;

use super::device::{Device, Hca, QpOf};
use super::keys::{Denied, Domain, Grant, Right};
use super::work::{Pointer, ReceiveWqe, Segment, SendWqe, Syndrome};
use crate::chip::dma::pieces;
use crate::trace::Usage;

impl<F: Hca> Device<'_, F> {
    /// Checks an access of `length` bytes at `address` under `key`.
    pub(super) fn grant(
        &mut self,
        domain: Domain,
        right: Right,
        key: u32,
        address: u64,
        length: u64,
    ) -> Result<Grant, Denied> {
        if let Some(reserved) = F::RESERVED_LKEY
            && reserved.key == key
            && matches!(right, Right::LocalRead | Right::LocalWrite)
        {
            if domain.allows_reserved_lkey && self.chip.config.reserved_lkey {
                return Ok(Grant {
                    pages: None,
                    offset: address,
                });
            }
            let detail = "the reserved lkey was used on a QP that may not";
            self.chip.record_misuse(reserved.rule, detail.into());
            return Err(Denied);
        }
        let region = self.hca.region(key).ok_or(Denied)?;
        if region.key != key || region.pd != domain.pd || !region.access.allows(right) {
            return Err(Denied);
        }
        let grant = region.locate(address, length)?;
        self.check_parts(domain, right, grant, length)?;
        if grant.pages.is_none() {
            self.chip.note(Usage::Other("access to a physical region"));
        }
        Ok(grant)
    }

    pub(super) fn read_granted(&mut self, grant: Grant, data: &mut [u8]) -> Result<(), Denied> {
        self.transfer(grant, data.len(), |device, at, range| {
            device.chip.dma_read(at, &mut data[range])
        })
    }

    pub(super) fn write_granted(&mut self, grant: Grant, data: &[u8]) -> Result<(), Denied> {
        self.transfer(grant, data.len(), |device, at, range| {
            device.chip.dma_write(at, &data[range])
        })
    }

    /// Calls `dma` with the bus address of each contiguous piece and its place in the whole.
    pub(super) fn transfer(
        &mut self,
        grant: Grant,
        length: usize,
        mut dma: impl FnMut(&mut Self, u64, Range<usize>),
    ) -> Result<(), Denied> {
        let Some(parts) = self.parts(grant, length as u64)? else {
            return self.transfer_directly(grant, 0..length, &mut dma);
        };
        let mut done = 0;
        for part in parts {
            self.transfer_directly(part.grant, done..done + part.length, &mut dma)?;
            done += part.length;
        }
        Ok(())
    }

    fn transfer_directly(
        &mut self,
        grant: Grant,
        place: Range<usize>,
        dma: &mut impl FnMut(&mut Self, u64, Range<usize>),
    ) -> Result<(), Denied> {
        let Some(pages) = grant.pages else {
            dma(self, grant.offset, place);
            return Ok(());
        };
        for (offset, range) in pieces(grant.offset, place.len(), 1 << pages.log_bytes) {
            let address = F::translate(self, pages, offset).ok_or(Denied)?;
            dma(
                self,
                address,
                place.start + range.start..place.start + range.end,
            );
        }
        Ok(())
    }

    /// Reads `data.len()` bytes of a WQE's message, from `offset` on.
    pub(super) fn gather(
        &mut self,
        domain: Domain,
        wqe: &SendWqe,
        mut offset: u64,
        mut data: &mut [u8],
    ) -> Result<(), Denied> {
        for segment in &wqe.segments {
            let skip = offset.min(segment.length());
            let count = (segment.length() - skip).min(data.len() as u64) as usize;
            let (part, rest) = data.split_at_mut(count);
            match segment {
                _ if count == 0 => {}
                Segment::Inline(bytes) => part.copy_from_slice(&bytes[skip as usize..][..count]),
                Segment::Pointer(Pointer { key, address, .. }) => {
                    let address = address.checked_add(skip).ok_or(Denied)?;
                    let grant =
                        self.grant(domain, Right::LocalRead, *key, address, count as u64)?;
                    self.read_granted(grant, part)?;
                }
            }
            (offset, data) = (offset - skip, rest);
        }
        Ok(())
    }

    /// Reads memory that one of a QP's WQEs points to, for the card's own use.
    pub fn read_local(
        &mut self,
        qp: &QpOf<F>,
        key: u32,
        address: u64,
        data: &mut [u8],
    ) -> Result<(), Denied> {
        let (domain, length) = (qp.attributes.domain(), data.len() as u64);
        let grant = self.grant(domain, Right::LocalRead, key, address, length)?;
        self.read_granted(grant, data)
    }

    /// Reads all of a message that must fit one packet, with up to `header_bytes` besides.
    pub fn gather_datagram(
        &mut self,
        qp: &QpOf<F>,
        wqe: &SendWqe,
        header_bytes: usize,
    ) -> Result<Vec<u8>, Syndrome> {
        let attributes = &qp.attributes;
        let payload_max = attributes.message_bytes_max.min(attributes.mtu as u64);
        if wqe.length > payload_max + header_bytes as u64 {
            return Err(Syndrome::LocalLength);
        }
        let mut bytes = vec![0; wqe.length as usize];
        self.gather(attributes.domain(), wqe, 0, &mut bytes)
            .map_err(|Denied| Syndrome::LocalProtection)?;
        Ok(bytes)
    }

    /// Writes `data` to the memory that `pointers` name, from `offset` on.
    pub(super) fn scatter(
        &mut self,
        domain: Domain,
        pointers: impl Iterator<Item = Pointer>,
        mut offset: u64,
        mut data: &[u8],
    ) -> Result<(), Denied> {
        for pointer in pointers {
            let skip = offset.min(pointer.length.into());
            let count = data.len().min(pointer.length as usize - skip as usize);
            let (part, rest) = data.split_at(count);
            if count > 0 {
                let address = pointer.address.checked_add(skip).ok_or(Denied)?;
                let grant = self.grant(
                    domain,
                    Right::LocalWrite,
                    pointer.key,
                    address,
                    count as u64,
                )?;
                self.write_granted(grant, part)?;
            }
            (offset, data) = (offset - skip, rest);
        }
        Ok(())
    }

    /// Stores part of a message in a receive WQE's buffers.
    pub(super) fn fill(
        &mut self,
        qp: &QpOf<F>,
        wqe: &ReceiveWqe,
        offset: u64,
        data: &[u8],
    ) -> Result<(), Syndrome> {
        wqe.check_room(offset + data.len() as u64)?;
        let domain = Domain {
            pd: wqe.pd,
            ..qp.attributes.domain()
        };
        self.scatter(domain, wqe.pointers.iter().copied(), offset, data)
            .map_err(|Denied| Syndrome::LocalProtection)
    }
}
