//! InfiniBand packets as the bytes on a link, from the LRH to the VCRC.

mod checksum;
mod headers;
pub mod opcode;

use std::fmt;
use std::ops::Range;

pub use headers::{Aeth, AtomicEth, Bth, Deth, Grh, Headers, Lrh, Reth};
use headers::{GRH_BYTES, LRH_BYTES};

/// The virtual lane of subnet management packets.
pub const MANAGEMENT_VL: u8 = 15;
/// The LID that every port accepts on [`MANAGEMENT_VL`].
pub const PERMISSIVE_LID: u16 = 0xffff;
/// The lowest multicast LID.
pub const MULTICAST_LID_BASE: u16 = 0xc000;
/// The destination QP of a multicast packet.
pub const MULTICAST_QP: u32 = 0xff_ffff;
/// The largest payload, which is the largest MTU.
pub const PAYLOAD_BYTES_MAX: usize = 4096;

const ICRC_BYTES: usize = 4;
const VCRC_BYTES: usize = 2;
const OVERHEAD_BYTES_MAX: usize = 100;

/// Whether `lid` names a multicast group.
pub const fn is_multicast(lid: u16) -> bool {
    lid >= MULTICAST_LID_BASE && lid != PERMISSIVE_LID
}

/// Why some bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PacketError {
    #[error("the packet ends inside its headers")]
    Truncated,
    #[error("a header states {stated} bytes where there are {actual}")]
    Length { stated: usize, actual: usize },
    #[error("the route headers are not followed by a BTH")]
    NotTransport,
    #[error("the invariant CRC is wrong")]
    InvariantCrc,
    #[error("the variant CRC is wrong")]
    VariantCrc,
}

/// A well-formed packet with correct CRCs. It is one pointer wide.
#[derive(Clone, PartialEq, Eq)]
pub struct Packet(Box<Contents>);

#[derive(Clone, PartialEq, Eq)]
struct Contents {
    bytes: Vec<u8>,
    headers: Headers,
    payload: Range<usize>,
}

impl Packet {
    /// Builds a packet, filling in its lengths, padding and CRCs.
    ///
    /// # Panics
    /// If `payload` is longer than [`PAYLOAD_BYTES_MAX`].
    pub fn new(headers: &Headers, payload: &[u8]) -> Self {
        assert!(
            payload.len() <= PAYLOAD_BYTES_MAX,
            "payload above the largest MTU"
        );
        let mut bytes = Vec::with_capacity(payload.len() + OVERHEAD_BYTES_MAX);
        headers::emit(headers, payload, &mut bytes);
        Self::finish(bytes).expect("emitted headers parse")
    }

    /// Takes a packet that software built, from the LRH to four bytes of room for the ICRC, and
    /// fills in both CRCs. No other byte changes.
    pub fn seal(mut bytes: Vec<u8>) -> Result<Self, PacketError> {
        let body = bytes
            .len()
            .checked_sub(ICRC_BYTES)
            .ok_or(PacketError::Truncated)?;
        bytes.truncate(body);
        Self::finish(bytes)
    }

    /// Parses a whole packet and checks both CRCs.
    pub fn from_wire(wire: &[u8]) -> Result<Self, PacketError> {
        let vcrc = wire
            .len()
            .checked_sub(VCRC_BYTES)
            .ok_or(PacketError::Truncated)?;
        let packet = Self::seal(wire[..vcrc].to_vec())?;
        if packet.bytes()[..vcrc] != wire[..vcrc] {
            Err(PacketError::InvariantCrc)
        } else if packet.bytes()[vcrc..] != wire[vcrc..] {
            Err(PacketError::VariantCrc)
        } else {
            Ok(packet)
        }
    }

    fn finish(mut bytes: Vec<u8>) -> Result<Self, PacketError> {
        let headers::Parsed { headers, payload } = headers::parse(&bytes)?;
        bytes.extend(checksum::invariant(&bytes, headers.grh.is_some()));
        bytes.extend(checksum::variant(&bytes));
        Ok(Self(Box::new(Contents {
            bytes,
            headers,
            payload,
        })))
    }

    pub fn headers(&self) -> &Headers {
        &self.0.headers
    }

    /// The payload, without its padding.
    pub fn payload(&self) -> &[u8] {
        &self.0.bytes[self.0.payload.clone()]
    }

    /// The GRH as a datagram's receiver stores it.
    pub fn grh_bytes(&self) -> Option<&[u8]> {
        self.0
            .headers
            .grh
            .map(|_| &self.0.bytes[LRH_BYTES..][..GRH_BYTES])
    }

    /// The whole packet, CRCs included.
    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// Moves the packet to another virtual lane, as a switch does: only the VCRC follows.
    pub(crate) fn set_vl(&mut self, vl: u8) {
        let Contents { bytes, headers, .. } = &mut *self.0;
        if headers.lrh.vl != vl {
            headers.lrh.vl = vl;
            bytes[0] = vl << 4 | bytes[0] & 0x0f;
            bytes.truncate(bytes.len() - VCRC_BYTES);
            bytes.extend(checksum::variant(bytes));
        }
    }
}

impl fmt::Debug for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Packet");
        fields.field("headers", self.headers());
        fields
            .field("payload_bytes", &self.payload().len())
            .finish()
    }
}
