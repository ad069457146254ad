//! What connected mode adds to the connection manager's messages (RFC 4755, section 3).

use ironband_cm::ServiceId;
use ironband_hca::ib::Qpn;

use super::FRAME_HEADER_LEN;

/// The prefix that Linux has always used, and the RFC's. They are tried in this order.
const SERVICE_PREFIXES: [u64; 2] = [0x1000_0000_0000_0000, 0x0100_0000_0000_0000];

/// The service ids of the interface whose datagram QP is `qpn`.
pub(crate) fn service_ids(qpn: Qpn) -> [ServiceId; 2] {
    SERVICE_PREFIXES.map(|prefix| ServiceId(prefix | u64::from(qpn.0)))
}

/// The private data of a REQ or REP: the sender's datagram QP, and the longest frame it takes.
pub(crate) fn private_data(qpn: Qpn, mtu: usize) -> [u8; 8] {
    (u64::from(qpn.0) << 32 | (mtu + FRAME_HEADER_LEN) as u64).to_be_bytes()
}

/// The datagram QP that a peer's private data names.
pub(crate) fn offered_qpn(private_data: &[u8]) -> Option<Qpn> {
    let [_, high, middle, low] = *private_data.first_chunk()?;
    Some(Qpn(u32::from_be_bytes([0, high, middle, low])))
}

/// The MTU that a peer's private data offers.
pub(crate) fn offered_mtu(private_data: &[u8]) -> Option<usize> {
    let [_, _, _, _, frame_len @ ..] = *private_data.first_chunk::<8>()?;
    (u32::from_be_bytes(frame_len) as usize).checked_sub(FRAME_HEADER_LEN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_counts_the_frame_header() {
        let data = private_data(Qpn(0x404), 65520);
        assert_eq!(data, [0, 0, 4, 4, 0, 0, 0xff, 0xf4]);
        assert_eq!(offered_qpn(&data), Some(Qpn(0x404)));
        assert_eq!(offered_mtu(&data), Some(65520));
        assert_eq!(offered_mtu(&[0, 0, 4, 4, 0, 0, 0, 3]), None);
    }
}
