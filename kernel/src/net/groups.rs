//! IP multicast groups: the node is in one for as long as any owner of sockets is.

use core::net::IpAddr;

use ironband_hca::PoolFull;
use ironband_ipoib::{GroupError, Ipoib};
use smoltcp::iface::MulticastError;

use super::{Error, Net};

const FULL: Error = Error::Full(PoolFull("IP multicast groups"));

/// Each owner's token, with a group that it has joined.
pub(super) type Memberships =
    heapless::Vec<(u64, IpAddr), { smoltcp::config::IFACE_MAX_MULTICAST_GROUP_COUNT }>;

impl<'m> Net<'m> {
    /// Joining twice is the same as joining once.
    pub(super) fn join(
        &mut self,
        owner: u64,
        group: IpAddr,
        link: &mut Ipoib<'m>,
    ) -> Result<(), Error> {
        if self.stopped {
            return Err(Error::Closed);
        }
        if self.memberships.contains(&(owner, group)) {
            return Ok(());
        }
        self.memberships.push((owner, group)).or(Err(FULL))?;
        let joined = link.join(group).map_err(|error| match error {
            GroupError::Full(_) => PoolFull("IPoIB groups").into(),
            _ => Error::InvalidAddress,
        });
        let outcome = joined.and_then(|()| self.set_membership(group, true));
        outcome.inspect_err(|_| _ = self.leave(owner, group, link))
    }

    pub(super) fn leave(
        &mut self,
        owner: u64,
        group: IpAddr,
        link: &mut Ipoib<'m>,
    ) -> Result<(), Error> {
        let place = self
            .memberships
            .iter()
            .position(|&held| held == (owner, group));
        self.memberships.swap_remove(place.ok_or(Error::NotJoined)?);
        if !self.memberships.iter().any(|&(_, other)| other == group) {
            // Either fails only for a join that did not get that far.
            let _ = (link.leave(group), self.set_membership(group, false));
        }
        Ok(())
    }

    pub(super) fn leave_all(&mut self, owner: u64, link: &mut Ipoib<'m>) {
        while let Some(&(_, group)) = self.memberships.iter().find(|held| held.0 == owner) {
            let _ = self.leave(owner, group, link);
        }
    }

    /// Starts or stops accepting a group's packets, and tells the routers.
    pub(super) fn set_membership(&mut self, group: IpAddr, member: bool) -> Result<(), Error> {
        let outcome = match member {
            true => self.interface.join_multicast_group(group),
            false => self.interface.leave_multicast_group(group),
        };
        self.reports.send_now();
        outcome.map_err(|error| match error {
            MulticastError::GroupTableFull => FULL,
            MulticastError::Unaddressable => Error::InvalidAddress,
        })
    }
}
