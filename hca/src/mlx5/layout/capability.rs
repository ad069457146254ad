//! The data of QUERY_HCA_CAP and SET_HCA_CAP.

use super::Field;

pub const MESSAGE_BYTES: usize = 0x1010;
pub const DATA: usize = 0x80 / 8;

/// `cmd_hca_cap`.
pub mod general {
    use super::Field;

    const BASE: usize = 0x80;
    pub const LOG_MAX_SRQ_SZ: Field = Field::new(BASE + 0x80, 8);
    pub const LOG_MAX_QP_SZ: Field = Field::new(BASE + 0x88, 8);
    pub const LOG_MAX_QP: Field = Field::new(BASE + 0x9b, 5);
    pub const LOG_MAX_CQ_SZ: Field = Field::new(BASE + 0xc8, 8);
    pub const TERMINATE_SCATTER_LIST_MKEY: Field = Field::new(BASE + 0xf6, 1);
    pub const RELEASE_ALL_PAGES: Field = Field::new(BASE + 0x145, 1);
    pub const LOG_MAX_RA_REQ_QP: Field = Field::new(BASE + 0x14a, 6);
    pub const LOG_MAX_RA_RES_QP: Field = Field::new(BASE + 0x15a, 6);
    pub const PKEY_TABLE_SIZE: Field = Field::new(BASE + 0x190, 16);
    pub const IB_VIRT: Field = Field::new(BASE + 0x1a2, 1);
    pub const LOCAL_CA_ACK_DELAY: Field = Field::new(BASE + 0x1ab, 5);
    pub const PORT_TYPE: Field = Field::new(BASE + 0x1b6, 2);
    pub const LOG_MAX_MSG: Field = Field::new(BASE + 0x1c3, 5);
    pub const CQE_VERSION: Field = Field::new(BASE + 0x1fc, 4);
    pub const IPOIB_BASIC_OFFLOADS: Field = Field::new(BASE + 0x204, 1);
    pub const CMDIF_CHECKSUM: Field = Field::new(BASE + 0x210, 2);
    pub const SCTR_DATA_CQE: Field = Field::new(BASE + 0x215, 1);
    pub const ATOMIC: Field = Field::new(BASE + 0x21e, 1);
    pub const BLOCK_LB_MC: Field = Field::new(BASE + 0x228, 1);
    pub const SET_DETH_SQPN: Field = Field::new(BASE + 0x238, 1);
    pub const UD: Field = Field::new(BASE + 0x23d, 1);
    pub const RC: Field = Field::new(BASE + 0x23f, 1);
    pub const BF: Field = Field::new(BASE + 0x260, 1);
    pub const LOG_BF_REG_SIZE: Field = Field::new(BASE + 0x26b, 5);
    pub const MAX_WQE_SZ_SQ: Field = Field::new(BASE + 0x290, 16);
    pub const MAX_WQE_SZ_RQ: Field = Field::new(BASE + 0x2b0, 16);
    pub const SQ_TS_FORMAT: Field = Field::new(BASE + 0x440, 2);
    pub const LOG_UAR_PAGE_SZ: Field = Field::new(BASE + 0x490, 16);

    pub const KIND: u16 = 0;
    pub const INFINIBAND: u32 = 0;
}

/// `atomic_caps`.
pub mod atomic {
    use super::Field;

    const BASE: usize = 0x80;
    pub const BYTE_ORDER: Field = Field::new(BASE + 0x40, 2);
    pub const HAS_HOST_ORDER: Field = Field::new(BASE + 0x46, 1);
    pub const OPERATIONS: Field = Field::new(BASE + 0x90, 16);
    pub const SIZES: Field = Field::new(BASE + 0xb0, 16);

    pub const KIND: u16 = 3;
    pub const HOST_ORDER: u32 = 1;
}
