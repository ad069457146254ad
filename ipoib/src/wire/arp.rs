//! ARP with 20-byte hardware addresses (RFC 4391, section 9.2).

use core::net::Ipv4Addr;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::address::{HARDWARE_TYPE, LinkAddress};

/// Hardware type, protocol type (IPv4) and the lengths of their addresses.
const FORMAT: [u8; 6] = [0, HARDWARE_TYPE, 0x08, 0x00, 20, 4];
const REQUEST: [u8; 2] = [0, 1];
const REPLY: [u8; 2] = [0, 2];

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Arp {
    format: [u8; 6],
    operation: [u8; 2],
    pub(crate) sender: LinkAddress,
    sender_ip: [u8; 4],
    /// Real hosts leave anything here in a request.
    target: LinkAddress,
    target_ip: [u8; 4],
}
const _: () = assert!(size_of::<Arp>() == 56);

impl Arp {
    pub(crate) fn parse(packet: &[u8]) -> Option<Self> {
        let (arp, _) = Self::read_from_prefix(packet).ok()?;
        let known = arp.format == FORMAT && matches!(arp.operation, REQUEST | REPLY);
        (known && arp.sender.is_unicast()).then_some(arp)
    }

    pub(crate) fn request(sender: LinkAddress, sender_ip: Ipv4Addr, target_ip: Ipv4Addr) -> Self {
        Self {
            format: FORMAT,
            operation: REQUEST,
            sender,
            sender_ip: sender_ip.octets(),
            target: LinkAddress::new_zeroed(),
            target_ip: target_ip.octets(),
        }
    }

    /// The answer to this request from `owner`.
    pub(crate) fn reply(&self, owner: LinkAddress) -> Self {
        Self {
            operation: REPLY,
            target: self.sender,
            ..Self::request(owner, self.target_ip(), self.sender_ip())
        }
    }

    pub(crate) fn is_request(&self) -> bool {
        self.operation == REQUEST
    }

    pub(crate) fn sender_ip(&self) -> Ipv4Addr {
        self.sender_ip.into()
    }

    pub(crate) fn target_ip(&self) -> Ipv4Addr {
        self.target_ip.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{OURS, PEER, link_address};

    #[test]
    fn a_reply_swaps_the_ends() {
        let (peer, ours) = (link_address(0x48), link_address(0x49));
        let expected = [
            &[0, 32, 8, 0, 20, 4, 0, 2],
            ours.as_bytes(),
            &OURS.octets(),
            peer.as_bytes(),
            &PEER.octets(),
        ];
        assert_eq!(
            Arp::request(peer, PEER, OURS).reply(ours).as_bytes(),
            expected.concat()
        );
    }

    #[test]
    fn short_packets_and_senders_on_management_qps_are_refused() {
        let request = |qpn| Arp::request(link_address(qpn), PEER, OURS);
        assert!(Arp::parse(request(0x48).as_bytes()).is_some());
        assert!(Arp::parse(&request(0x48).as_bytes()[..55]).is_none());
        for qpn in [0, 1, 0xff_ffff] {
            assert!(Arp::parse(request(qpn).as_bytes()).is_none());
        }
    }
}
