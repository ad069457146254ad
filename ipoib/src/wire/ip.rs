//! IPv4 and IPv6 headers, and the checksums of what they carry.
//!
//! smoltcp leaves every checksum to this crate, because whether the card covers one is decided per
//! packet.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use core::ops::Range;

use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::EtherType;
use super::checksum::Sum;
use super::fragment::FRAGMENT_HEADER_LEN;

pub(crate) const ICMP: u8 = 1;
pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;
pub(crate) const ICMPV6: u8 = 58;
pub(super) const HOP_BY_HOP: u8 = 0;
pub(super) const FRAGMENT: u8 = 44;

pub(crate) const IPV4_HEADER_LEN: usize = size_of::<Ipv4Header>();
pub(crate) const IPV6_HEADER_LEN: usize = size_of::<Ipv6Header>();
pub(crate) const UDP_HEADER_LEN: usize = size_of::<UdpHeader>();
/// What every IPv6 link carries.
pub(crate) const IPV6_MTU_MIN: usize = 1280;
/// The largest packet that crosses the device boundary.
pub(crate) const PACKET_LEN_MAX: usize = 65535;

const TCP_CHECKSUM_AT: usize = 16;
const UDP_CHECKSUM_AT: usize = 6;
const ICMP_CHECKSUM_AT: usize = 2;
const DONT_FRAGMENT: u16 = 0x4000;
const MORE_FRAGMENTS: u16 = 0x2000;
const FRAGMENT_OFFSET: u16 = 0x1fff;
/// Fragment offsets count in this many bytes.
pub(crate) const FRAGMENT_UNIT: usize = 8;
pub(super) const TIME_TO_LIVE: u8 = 64;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Ipv4Header {
    version_and_words: u8,
    service: u8,
    pub(crate) total_len: U16,
    pub(crate) ident: U16,
    fragment: U16,
    time_to_live: u8,
    pub(crate) protocol: u8,
    checksum: [u8; 2],
    pub(crate) source: [u8; 4],
    pub(crate) destination: [u8; 4],
}

impl Ipv4Header {
    const VERSION_4_NO_OPTIONS: u8 = 0x45;
    const ADDRESSES: Range<usize> = 12..20;

    pub(crate) fn new(source: Ipv4Addr, destination: Ipv4Addr, protocol: u8, len: u16) -> Self {
        Self {
            version_and_words: Self::VERSION_4_NO_OPTIONS,
            service: 0,
            total_len: len.into(),
            ident: U16::ZERO,
            fragment: U16::ZERO,
            time_to_live: TIME_TO_LIVE,
            protocol,
            checksum: [0; 2],
            source: source.octets(),
            destination: destination.octets(),
        }
    }

    pub(crate) fn of(packet: &[u8]) -> Option<&Self> {
        Some(Self::ref_from_prefix(packet).ok()?.0)
    }

    pub(crate) fn of_mut(packet: &mut [u8]) -> Option<&mut Self> {
        Some(Self::mut_from_prefix(packet).ok()?.0)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        usize::from(self.version_and_words & 0xf) * 4
    }

    pub(crate) fn offset(&self) -> usize {
        usize::from(self.fragment.get() & FRAGMENT_OFFSET) * FRAGMENT_UNIT
    }

    pub(crate) fn has_more_fragments(&self) -> bool {
        self.fragment.get() & MORE_FRAGMENTS != 0
    }

    pub(crate) fn is_fragment(&self) -> bool {
        self.fragment.get() & (MORE_FRAGMENTS | FRAGMENT_OFFSET) != 0
    }

    /// Whether this is the header of a whole IPv4 packet, and has no options.
    pub(crate) fn is_plain(&self) -> bool {
        self.version_and_words == Self::VERSION_4_NO_OPTIONS && !self.is_fragment()
    }

    pub(crate) fn allows_fragmenting(&self) -> bool {
        self.fragment.get() & DONT_FRAGMENT == 0
    }

    /// This header, without options or "don't fragment", for `len` payload bytes at `offset`.
    pub(crate) fn for_part(mut self, offset: usize, len: usize, more: bool) -> Self {
        let more = if more { MORE_FRAGMENTS } else { 0 };
        self.version_and_words = Self::VERSION_4_NO_OPTIONS;
        self.total_len = ((IPV4_HEADER_LEN + len) as u16).into();
        self.fragment = (more | (offset / FRAGMENT_UNIT) as u16).into();
        self.fill_checksum();
        self
    }

    /// Lets routers fragment the packet, so that nothing depends on their ICMP reaching us.
    pub(crate) fn allow_fragmenting(&mut self, ident: u16) {
        self.ident = ident.into();
        self.fragment = U16::ZERO;
    }

    /// Fills in the checksum of a header that has no options.
    fn fill_checksum(&mut self) {
        self.checksum = [0; 2];
        self.checksum = Sum::default().add(self.as_bytes()).checksum();
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Ipv6Header {
    version_and_flow: U32,
    payload_len: U16,
    next_header: u8,
    pub(crate) hop_limit: u8,
    pub(crate) source: [u8; 16],
    pub(crate) destination: [u8; 16],
}

impl Ipv6Header {
    const ADDRESSES: Range<usize> = 8..40;

    pub(crate) fn new(ends: (Ipv6Addr, Ipv6Addr), protocol: u8, len: u16, hop_limit: u8) -> Self {
        Self {
            version_and_flow: U32::new(6 << 28),
            payload_len: len.into(),
            next_header: protocol,
            hop_limit,
            source: ends.0.octets(),
            destination: ends.1.octets(),
        }
    }

    pub(crate) fn of(packet: &[u8]) -> Option<&Self> {
        Some(Self::ref_from_prefix(packet).ok()?.0)
    }

    /// This header, for `len` bytes that start with `next_header`.
    pub(super) fn followed_by(self, next_header: u8, len: usize) -> Self {
        Self {
            next_header,
            payload_len: (len as u16).into(),
            ..self
        }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct UdpHeader {
    pub(crate) source_port: U16,
    pub(crate) destination_port: U16,
    pub(crate) len: U16,
    pub(crate) checksum: [u8; 2],
}

/// Where the parts of an IP packet lie, checked against its length.
///
/// Every method takes the packet that the layout was parsed from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(crate) is_ipv4: bool,
    pub(crate) is_fragment: bool,
    pub(crate) protocol: u8,
    header_len: u16,
    len: u16,
}

impl Layout {
    pub(crate) fn parse(packet: &[u8]) -> Option<Self> {
        let layout = match packet.first()? >> 4 {
            4 => Self::parse_ipv4(packet)?,
            6 => Self::parse_ipv6(packet)?,
            _ => return None,
        };
        (layout.header_len <= layout.len && layout.len() <= packet.len()).then_some(layout)
    }

    fn parse_ipv4(packet: &[u8]) -> Option<Self> {
        let header = Ipv4Header::of(packet)?;
        (header.len() >= IPV4_HEADER_LEN).then(|| Self {
            is_ipv4: true,
            is_fragment: header.is_fragment(),
            protocol: header.protocol,
            header_len: header.len() as u16,
            len: header.total_len.get(),
        })
    }

    /// Looks past one header: the hop-by-hop header of smoltcp's multicast reports, or a fragment
    /// header. Packets from the link lose all others before they are read.
    fn parse_ipv6(packet: &[u8]) -> Option<Self> {
        let header = Ipv6Header::of(packet)?;
        let (protocol, extension_len) = match (header.next_header, &packet[IPV6_HEADER_LEN..]) {
            (HOP_BY_HOP, &[next, units, ..]) => (next, (usize::from(units) + 1) * 8),
            (FRAGMENT, &[next, ..]) => (next, FRAGMENT_HEADER_LEN),
            (FRAGMENT, []) => return None,
            (protocol, _) => (protocol, 0),
        };
        Some(Self {
            is_ipv4: false,
            is_fragment: header.next_header == FRAGMENT,
            protocol,
            header_len: (IPV6_HEADER_LEN + extension_len) as u16,
            len: header
                .payload_len
                .get()
                .checked_add(IPV6_HEADER_LEN as u16)?,
        })
    }

    /// The packet's length by its own header.
    #[inline]
    pub(crate) fn len(self) -> usize {
        self.len.into()
    }

    #[inline]
    pub(crate) fn payload(self) -> Range<usize> {
        self.header_len.into()..self.len()
    }

    #[inline]
    pub(crate) fn ether_type(self) -> EtherType {
        if self.is_ipv4 {
            EtherType::IPV4
        } else {
            EtherType::IPV6
        }
    }

    pub(crate) fn source(self, packet: &[u8]) -> Option<IpAddr> {
        Some(match self.is_ipv4 {
            true => Ipv4Header::of(packet)?.source.into(),
            false => Ipv6Header::of(packet)?.source.into(),
        })
    }

    pub(crate) fn destination(self, packet: &[u8]) -> Option<IpAddr> {
        Some(match self.is_ipv4 {
            true => Ipv4Header::of(packet)?.destination.into(),
            false => Ipv6Header::of(packet)?.destination.into(),
        })
    }

    /// The UDP header and what follows it.
    pub(crate) fn udp(self, packet: &[u8]) -> Option<(&UdpHeader, &[u8])> {
        if self.protocol != UDP {
            return None;
        }
        UdpHeader::ref_from_prefix(packet.get(self.payload())?).ok()
    }

    /// Whether the card's checksum engine covers this packet, as far as Linux relies on it.
    pub(crate) fn suits_offload(self) -> bool {
        self.is_ipv4 && !self.is_fragment && matches!(self.protocol, TCP | UDP)
    }

    fn pseudo_header(self, packet: &[u8], len: usize) -> Sum {
        match self.is_ipv4 {
            true if self.protocol == ICMP => Sum::default(),
            true => Sum::pseudo_header(&packet[Ipv4Header::ADDRESSES], self.protocol, len as u16),
            false => Sum::pseudo_header(&packet[Ipv6Header::ADDRESSES], self.protocol, len as u16),
        }
    }

    pub(crate) fn header_is_intact(self, packet: &[u8]) -> bool {
        !self.is_ipv4
            || Sum::default()
                .add(&packet[..self.header_len.into()])
                .is_valid()
    }

    /// Whether the transport checksum is right, for a protocol that has one.
    pub(crate) fn payload_sums(self, packet: &[u8]) -> bool {
        let mut payload = &packet[self.payload()];
        if let Some((udp, _)) = self.udp(packet) {
            if udp.checksum == [0; 2] {
                return self.is_ipv4;
            }
            payload = payload.get(..udp.len.get().into()).unwrap_or(payload);
        }
        self.pseudo_header(packet, payload.len())
            .add(payload)
            .is_valid()
    }

    fn has_payload_checksum(self) -> bool {
        matches!(
            (self.protocol, self.is_ipv4),
            (TCP | UDP, _) | (ICMP, true) | (ICMPV6, false)
        )
    }

    /// Checks TCP, UDP and ICMP.
    pub(crate) fn payload_is_intact(self, packet: &[u8]) -> bool {
        !self.has_payload_checksum() || self.payload_sums(packet)
    }

    /// Fills in the IPv4, TCP, UDP and ICMP checksums.
    pub(crate) fn fill_checksums(self, packet: &mut [u8]) {
        self.fill_header_checksum(packet);
        if self.has_payload_checksum() {
            self.fill_payload_checksum(packet);
        }
    }

    pub(crate) fn fill_payload_checksum(self, packet: &mut [u8]) {
        let pseudo_header = self.pseudo_header(packet, self.payload().len());
        let (payload, at) = (&mut packet[self.payload()], self.checksum_at());
        let Some(field) = payload.get_mut(at..at + 2) else {
            return;
        };
        field.fill(0);
        let checksum = match pseudo_header.add(payload).checksum() {
            // Zero would mean that there is none.
            [0, 0] if self.protocol == UDP => [0xff, 0xff],
            checksum => checksum,
        };
        payload[at..at + 2].copy_from_slice(&checksum);
    }

    /// Leaves the packet as Linux hands one to the card: the header summed, and the
    /// pseudo-header's sum in the transport checksum.
    pub(crate) fn fill_checksums_for_offload(self, packet: &mut [u8]) {
        self.fill_header_checksum(packet);
        let seed = self.pseudo_header(packet, self.payload().len()).folded();
        let at = self.checksum_at();
        if let Some(field) = packet[self.payload()].get_mut(at..at + 2) {
            field.copy_from_slice(&seed);
        }
    }

    fn fill_header_checksum(self, packet: &mut [u8]) {
        if self.is_ipv4
            && let Some(header) = Ipv4Header::of_mut(packet)
        {
            header.fill_checksum();
        }
    }

    fn checksum_at(self) -> usize {
        match self.protocol {
            TCP => TCP_CHECKSUM_AT,
            UDP => UDP_CHECKSUM_AT,
            _ => ICMP_CHECKSUM_AT,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::udp_packet;
    use smoltcp::wire::{Ipv4Packet, UdpPacket};

    #[test]
    fn filled_checksums_satisfy_smoltcp() {
        for len in 0..200 {
            let packet = udp_packet(len);
            let ip = Ipv4Packet::new_checked(&packet[..]).unwrap();
            let udp = UdpPacket::new_checked(ip.payload()).unwrap();
            assert!(ip.verify_checksum());
            assert_ne!(udp.checksum(), 0);
            assert!(udp.verify_checksum(&ip.src_addr().into(), &ip.dst_addr().into()));
        }
    }

    #[test]
    fn every_flipped_bit_is_caught() {
        let sound = udp_packet(33);
        for bit in 0..sound.len() * 8 {
            let mut packet = sound.clone();
            packet[bit / 8] ^= 1 << (bit % 8);
            let passes = |ip: Layout| ip.header_is_intact(&packet) && ip.payload_is_intact(&packet);
            assert!(!Layout::parse(&packet).is_some_and(passes), "bit {bit}");
        }
    }

    #[test]
    fn a_hop_by_hop_header_does_not_hide_the_transport() {
        let ends = (Ipv6Addr::LOCALHOST, Ipv6Addr::LOCALHOST);
        let mut packet = Ipv6Header::new(ends, HOP_BY_HOP, 16, 1).as_bytes().to_vec();
        packet.extend([UDP, 0, 1, 4, 0, 0, 0, 0, 0, 7, 0, 7, 0, 8, 0, 0]);
        let ip = Layout::parse(&packet).unwrap();
        assert!(!ip.payload_is_intact(&packet), "IPv6 has no unchecked UDP");
        ip.fill_checksums(&mut packet);
        assert!(ip.payload_is_intact(&packet));
    }
}
