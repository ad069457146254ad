//! Mends smoltcp's multicast listener reports (RFC 3810).
//!
//! smoltcp 0.14 reports a join as "include no source" and a leave as "exclude no source". Each
//! means the other, so a router would stop a group's traffic as soon as we joined it.

use super::ip::{ICMPV6, Layout};

const REPORT: u8 = 143;
const CHANGE_TO_INCLUDE: u8 = 3;
const CHANGE_TO_EXCLUDE: u8 = 4;

/// For a packet on its way out, whose checksum is yet to be made. A change has one record.
pub(crate) fn mend(ip: Layout, packet: &mut [u8]) {
    if ip.protocol == ICMPV6
        && let [REPORT, _, _, _, _, _, 0, 1, record, ..] = &mut packet[ip.payload()]
    {
        *record = match *record {
            CHANGE_TO_INCLUDE => CHANGE_TO_EXCLUDE,
            CHANGE_TO_EXCLUDE => CHANGE_TO_INCLUDE,
            other => other,
        };
    }
}
