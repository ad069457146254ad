//! The headers of a packet on QP0 or QP1, which software builds.

use core::cell::Cell;

use heapless::Vec;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{Immutable, IntoBytes};

use crate::family::{Destination, SpecialRoute, Work};
use crate::ib::{GlobalRoute, Lid, Qpn};
use crate::types::{Error, QpKind, SendFlags};

pub const HEADERS_MAX: usize = size_of::<Lrh>() + size_of::<Grh>() + size_of::<DatagramHeaders>();
pub const ICRC_LEN: usize = 4;
const MANAGEMENT_VL: u8 = 15;
/// A QPN and a PSN each have 24 bits.
const NUMBER_MASK: u32 = 0x00ff_ffff;

pub struct HeaderBuilder {
    is_smi: bool,
    psn: Cell<u32>,
}

impl HeaderBuilder {
    pub fn new(kind: QpKind) -> Self {
        Self {
            is_smi: kind == QpKind::Smi,
            psn: Cell::new(0),
        }
    }

    /// Before the QP leaves the reset state.
    pub fn restart(&self) {
        self.psn.set(0);
    }

    pub fn build<A>(
        &self,
        to: &Destination<'_, A>,
        route: &SpecialRoute<'_>,
        work: &Work<'_, '_, A>,
    ) -> Result<Vec<u8, HEADERS_MAX>, Error> {
        let (vector, transport) = (route.vector, self.transport_headers(to, route, work.flags)?);
        let vl = match route.port.vl(vector.sl) {
            _ if self.is_smi => MANAGEMENT_VL,
            MANAGEMENT_VL => return Err(Error::Invalid("service level: the port drops it")),
            vl => vl,
        };
        let payload_len: usize = work.data.pointers().map(|(_, len)| len as usize).sum();
        let after_grh = size_of::<DatagramHeaders>() + payload_len + ICRC_LEN;
        let grh = vector.global.map(|global| Grh {
            version_class_flow: (Grh::VERSION | class_flow(&global)).into(),
            payload_len: (after_grh as u16).into(),
            next_header: Grh::NEXT_BTH,
            hop_limit: global.hop_limit,
            sgid: route.port.info.gid.0,
            dgid: global.dgid.0,
        });
        let (next_header, grh_len) = match grh {
            Some(_) => (Lrh::NEXT_GRH, size_of::<Grh>()),
            None => (Lrh::NEXT_BTH, 0),
        };
        // Given only the path bits, the port adds its own LID.
        let slid = match vector.dlid {
            Lid::PERMISSIVE => Lid::PERMISSIVE.0,
            _ => u16::from(vector.source_path_bits & 0x7f),
        };
        let lrh = Lrh {
            vl_version: vl << 4,
            sl_next_header: vector.sl << 4 | next_header,
            dlid: vector.dlid.0.into(),
            words: (((size_of::<Lrh>() + grh_len + after_grh) / 4) as u16).into(),
            slid: slid.into(),
        };
        let mut bytes = Vec::new();
        append(&mut bytes, &lrh);
        if let Some(grh) = &grh {
            append(&mut bytes, grh);
        }
        append(&mut bytes, &transport);
        self.psn.update(|psn| (psn + 1) & NUMBER_MASK);
        Ok(bytes)
    }

    fn transport_headers<A>(
        &self,
        to: &Destination<'_, A>,
        route: &SpecialRoute<'_>,
        flags: SendFlags,
    ) -> Result<DatagramHeaders, Error> {
        let source = if self.is_smi { Qpn::SMI } else { Qpn::GSI };
        let pkey = (route.port.pkey(route.pkey_index)).ok_or(Error::Invalid("P_Key index"))?;
        Ok(DatagramHeaders {
            opcode: DatagramHeaders::SEND_ONLY,
            flags: if flags.contains(SendFlags::SOLICIT) {
                DatagramHeaders::SOLICITED
            } else {
                0
            },
            pkey: pkey.0.into(),
            destination_qpn: (to.qpn.0 & NUMBER_MASK).into(),
            psn: self.psn.get().into(),
            qkey_source_qpn: (u64::from(to.qkey.0) << 32 | u64::from(source.0)).into(),
        })
    }
}

/// The traffic class and the flow label, as a GRH's first word holds them.
pub fn class_flow(global: &GlobalRoute) -> u32 {
    u32::from(global.traffic_class) << 20 | global.flow_label & 0xf_ffff
}

fn append<T: IntoBytes + Immutable>(bytes: &mut Vec<u8, HEADERS_MAX>, header: &T) {
    assert!(
        bytes.extend_from_slice(header.as_bytes()).is_ok(),
        "there is room for every header"
    );
}

/// The local route header of a packet that software builds.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Lrh {
    vl_version: u8,
    sl_next_header: u8,
    dlid: U16,
    /// The packet's length up to and with the ICRC, in units of 4 bytes.
    words: U16,
    slid: U16,
}

impl Lrh {
    const NEXT_BTH: u8 = 2;
    const NEXT_GRH: u8 = 3;
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Grh {
    version_class_flow: U32,
    /// The bytes after this header, up to and with the ICRC.
    payload_len: U16,
    next_header: u8,
    hop_limit: u8,
    sgid: [u8; 16],
    dgid: [u8; 16],
}

impl Grh {
    const VERSION: u32 = 6 << 28;
    const NEXT_BTH: u8 = 0x1b;
}

/// The base and datagram transport headers together.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct DatagramHeaders {
    opcode: u8,
    flags: u8,
    pkey: U16,
    destination_qpn: U32,
    psn: U32,
    qkey_source_qpn: U64,
}

impl DatagramHeaders {
    const SEND_ONLY: u8 = 0x64;
    const SOLICITED: u8 = 1 << 7;
}
