//! Link-layer addresses, and how IP addresses map to multicast GIDs (RFC 4391, sections 4 and 9).

use core::fmt;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ironband_hca::ib::{Gid, Pkey, Qpn};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The hardware type of InfiniBand, in ARP and DHCP.
pub(crate) const HARDWARE_TYPE: u8 = 32;
pub(crate) const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

const ACCEPTS_RC: u8 = 0x80;
/// A transient group of link-local scope.
const MGID_PREFIX: u128 = 0xff12 << 112;
const IPV4_SIGNATURE: u128 = 0x401b << 96;
const IPV6_SIGNATURE: u128 = 0x601b << 96;

/// An interface's 20-byte address: flags, its datagram QP and its port's GID.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct LinkAddress {
    flags: u8,
    qpn: [u8; 3],
    gid: [u8; 16],
}

impl LinkAddress {
    pub(crate) fn new(qpn: Qpn, gid: Gid, accepts_connections: bool) -> Self {
        let [_, qpn @ ..] = qpn.0.to_be_bytes();
        let flags = if accepts_connections { ACCEPTS_RC } else { 0 };
        Self {
            flags,
            qpn,
            gid: gid.0,
        }
    }

    /// The interface's datagram QP.
    pub fn qpn(self) -> Qpn {
        let [high, middle, low] = self.qpn;
        Qpn(u32::from_be_bytes([0, high, middle, low]))
    }

    /// The GID of the interface's port.
    pub fn gid(self) -> Gid {
        Gid(self.gid)
    }

    /// Whether the interface is in connected mode.
    pub fn accepts_connections(self) -> bool {
        self.flags & ACCEPTS_RC != 0
    }

    /// Whether this can be one interface: not a group, and not a management QP.
    pub(crate) fn is_unicast(self) -> bool {
        !self.gid().is_multicast() && !matches!(self.qpn(), Qpn::SMI | Qpn::GSI | Qpn::MULTICAST)
    }
}

/// Colon-separated bytes, as `ip link` prints them.
impl fmt::Display for LinkAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:02x}", self.flags)?;
        self.as_bytes()[1..]
            .iter()
            .try_for_each(|byte| write!(f, ":{byte:02x}"))
    }
}

/// The group that carries `address`. It names the partition by its full-member key even on a
/// limited member, because that is the name under which the subnet manager made it.
pub(crate) fn mgid(address: IpAddr, pkey: Pkey) -> Gid {
    let group = match address {
        IpAddr::V4(Ipv4Addr::BROADCAST) => IPV4_SIGNATURE | u128::from(u32::MAX),
        IpAddr::V4(address) => IPV4_SIGNATURE | u128::from(address.to_bits() & 0x0fff_ffff),
        IpAddr::V6(address) => IPV6_SIGNATURE | address.to_bits() & ((1 << 80) - 1),
    };
    Gid((MGID_PREFIX | u128::from(pkey.as_full_member().0) << 80 | group).to_be_bytes())
}

/// The link-local address of a port. As in Linux, the "universal" bit is set and never cleared.
pub(crate) fn link_local(gid: Gid) -> Ipv6Addr {
    let guid = gid.guid().0;
    Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(guid | 0x02 << 56))
}

/// The group on which the owner of `address` hears neighbour solicitations.
pub(crate) fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    let prefix = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    Ipv6Addr::from_bits(prefix.to_bits() | address.to_bits() & 0xff_ffff)
}

pub(crate) fn is_solicited_node(group: IpAddr) -> bool {
    matches!(group, IpAddr::V6(group) if solicited_node(group) == group)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gid(text: &str) -> Gid {
        Gid(text.parse::<Ipv6Addr>().unwrap().octets())
    }

    #[test]
    fn groups_map_as_the_rfc_says() {
        for (address, pkey, expected) in [
            ("255.255.255.255", 0xffff, "ff12:401b:ffff::ffff:ffff"),
            ("255.255.255.255", 0x0001, "ff12:401b:8001::ffff:ffff"),
            ("239.1.2.3", 0x8000, "ff12:401b:8000::f01:203"),
            ("ff05::2", 0x8000, "ff12:601b:8000::2"),
            ("ff02::1:ff00:1234", 0x7fff, "ff12:601b:ffff::1:ff00:1234"),
        ] {
            assert_eq!(mgid(address.parse().unwrap(), Pkey(pkey)), gid(expected));
        }
    }

    #[test]
    fn a_port_has_the_link_local_address_that_linux_would_give_it() {
        let address = link_local(gid("fec0::2:c903:1:2345"));
        assert_eq!(address.to_string(), "fe80::202:c903:1:2345");
        assert_eq!(solicited_node(address).to_string(), "ff02::1:ff01:2345");
    }

    #[test]
    fn an_address_prints_as_twenty_bytes() {
        assert_eq!(
            LinkAddress::new(Qpn(0x248), gid("fe80::2:c903:1:2345"), true).to_string(),
            "80:00:02:48:fe:80:00:00:00:00:00:00:00:02:c9:03:00:01:23:45"
        );
    }
}
