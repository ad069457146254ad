//! RDMA-CM's way to name a service by IP address and port (IBA volume 1, annex A11).

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ironband_hca::ib::Qkey;
use zerocopy::big_endian::{U16, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cm::{SIDR_REQ_PRIVATE_LEN, ServiceId};
use crate::error::Error;

/// The Q_Key of every datagram QP in RDMA-CM's UDP port space.
pub const RDMA_UDP_QKEY: Qkey = Qkey(0x0123_4567);

const TCP_PORT_SPACE: u64 = 0x0106_0000;
const UDP_PORT_SPACE: u64 = 0x0111_0000;
const IPV4: u8 = 4;
const IPV6: u8 = 6;

impl ServiceId {
    /// A port in RDMA-CM's TCP space, for reliable connections.
    pub const fn tcp(port: u16) -> Self {
        Self(TCP_PORT_SPACE | port as u64)
    }

    /// A port in RDMA-CM's UDP space, for datagram QPs found by SIDR.
    pub const fn udp(port: u16) -> Self {
        Self(UDP_PORT_SPACE | port as u64)
    }

    pub(crate) fn is_udp(self) -> bool {
        self == Self::udp(self.0 as u16)
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Layout {
    /// Major in the high nibble, minor in the low.
    version: u8,
    /// In the high nibble.
    ip_version: u8,
    source_port: U16,
    source: U128,
    destination: U128,
}

/// What RDMA-CM puts at the start of a request's private data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    pub source: SocketAddr,
    pub destination: IpAddr,
}

impl IpHeader {
    pub const LEN: usize = size_of::<Layout>();

    /// The header and the application's data after it; `None` if it is of another version.
    pub fn parse(private_data: &[u8]) -> Option<(Self, &[u8])> {
        let (layout, rest) = Layout::read_from_prefix(private_data).ok()?;
        let address = |bits: U128| match (layout.version >> 4, layout.ip_version >> 4) {
            (0, IPV4) => Some(IpAddr::from(Ipv4Addr::from_bits(bits.get() as u32))),
            (0, IPV6) => Some(IpAddr::from(Ipv6Addr::from_bits(bits.get()))),
            _ => None,
        };
        let source = SocketAddr::new(address(layout.source)?, layout.source_port.get());
        Some((
            Self {
                source,
                destination: address(layout.destination)?,
            },
            rest,
        ))
    }

    /// Private data of this header and `data`.
    ///
    /// # Errors
    /// The addresses are of different families, or `data` would fit no request.
    pub fn emit(&self, data: &[u8]) -> Result<heapless::Vec<u8, SIDR_REQ_PRIVATE_LEN>, Error> {
        let (ip_version, source, destination) = match (self.source.ip(), self.destination) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                (IPV4, from.to_bits().into(), to.to_bits().into())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => (IPV6, from.to_bits(), to.to_bits()),
            _ => return Err(Error::Invalid("mix of IPv4 and IPv6 addresses")),
        };
        Error::check_len("private data", data.len(), SIDR_REQ_PRIVATE_LEN - Self::LEN)?;
        let layout = Layout {
            version: 0,
            ip_version: ip_version << 4,
            source_port: self.source.port().into(),
            source: U128::new(source),
            destination: U128::new(destination),
        };
        let mut bytes = heapless::Vec::new();
        for part in [layout.as_bytes(), data] {
            // The length has been checked.
            _ = bytes.extend_from_slice(part);
        }
        Ok(bytes)
    }
}
