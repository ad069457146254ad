//! The inputs that create objects, and that move a QP between states.

use super::Field;

/// Where each lists its pages. A transition's input ends there.
pub const PAGE_LIST: usize = 0x880 / 8;

/// CREATE_EQ, with its `eqc`.
pub mod eq {
    use super::Field;

    const BASE: usize = 0x80;
    pub const LOG_EQ_SIZE: Field = Field::new(BASE + 0x63, 5);
    pub const UAR_PAGE: Field = Field::new(BASE + 0x68, 24);
    pub const EVENT_BITMASK: usize = 0x2c0 / 8;
}

/// CREATE_CQ, with its `cqc`.
pub mod cq {
    use super::Field;

    const BASE: usize = 0x80;
    pub const LOG_CQ_SIZE: Field = Field::new(BASE + 0x63, 5);
    pub const UAR_PAGE: Field = Field::new(BASE + 0x68, 24);
    pub const EQN: Field = Field::new(BASE + 0xa0, 32);
    pub const DBR_ADDR: usize = (BASE + 0x1c0) / 8;
}

/// CREATE_SRQ, with its `srqc`.
pub mod srq {
    use super::Field;

    const BASE: usize = 0x80;
    pub const LOG_SRQ_SIZE: Field = Field::new(BASE + 0x4, 4);
    pub const LOG_RQ_STRIDE: Field = Field::new(BASE + 0x25, 3);
    pub const PD: Field = Field::new(BASE + 0xc8, 24);
    pub const DBR_ADDR: usize = (BASE + 0x140) / 8;
}

/// CREATE_RMP, with its `rmpc` and the `wq` in that. Type 0 is a linked list.
pub mod rmp {
    use super::Field;

    const BASE: usize = 0x100;
    const WQ: usize = BASE + 0x180;
    pub const STATE: Field = Field::new(BASE + 0x8, 4);
    pub const PD: Field = Field::new(WQ + 0x48, 24);
    pub const DBR_ADDR: usize = (WQ + 0x80) / 8;
    pub const LOG_WQ_STRIDE: Field = Field::new(WQ + 0x10c, 4);
    pub const LOG_WQ_SZ: Field = Field::new(WQ + 0x11b, 5);

    pub const READY: u8 = 1;
}

/// CREATE_MKEY, with its `mkc`. Mode 0 takes bus addresses as they are.
pub mod key {
    use super::Field;

    const BASE: usize = 0x80;
    pub const A: Field = Field::new(BASE + 0x11, 1);
    pub const RW: Field = Field::new(BASE + 0x12, 1);
    pub const RR: Field = Field::new(BASE + 0x13, 1);
    pub const LW: Field = Field::new(BASE + 0x14, 1);
    pub const LR: Field = Field::new(BASE + 0x15, 1);
    pub const ACCESS_MODE: Field = Field::new(BASE + 0x16, 2);
    pub const QPN: Field = Field::new(BASE + 0x20, 24);
    pub const MKEY_7_0: Field = Field::new(BASE + 0x38, 8);
    pub const LENGTH64: Field = Field::new(BASE + 0x60, 1);
    pub const PD: Field = Field::new(BASE + 0x68, 24);
    pub const START_ADDR: usize = (BASE + 0x80) / 8;
    pub const LEN: usize = (BASE + 0xc0) / 8;
    pub const TRANSLATIONS_OCTWORD_SIZE: Field = Field::new(BASE + 0x1a0, 32);
    pub const LOG_PAGE_SIZE: Field = Field::new(BASE + 0x1da, 6);
    pub const TRANSLATIONS_OCTWORD_ACTUAL_SIZE: Field = Field::new(0x300, 32);

    pub const BY_PAGE_LIST: u8 = 1;
}

/// CREATE_QP and the transitions, with their `qpc`.
pub mod qp {
    use super::Field;

    const BASE: usize = 0xc0;
    pub const OPT_PARAM_MASK: Field = Field::new(0x80, 32);
    pub const ST: Field = Field::new(BASE + 0x8, 8);
    pub const PM_STATE: Field = Field::new(BASE + 0x13, 2);
    pub const BLOCK_LB_MC: Field = Field::new(BASE + 0x21, 1);
    pub const PD: Field = Field::new(BASE + 0x28, 24);
    pub const MTU: Field = Field::new(BASE + 0x40, 3);
    pub const LOG_MSG_MAX: Field = Field::new(BASE + 0x43, 5);
    pub const LOG_RQ_SIZE: Field = Field::new(BASE + 0x49, 4);
    pub const LOG_RQ_STRIDE: Field = Field::new(BASE + 0x4d, 3);
    pub const LOG_SQ_SIZE: Field = Field::new(BASE + 0x51, 4);
    pub const TS_FORMAT: Field = Field::new(BASE + 0x58, 2);
    pub const ULP_STATELESS_OFFLOAD_MODE: Field = Field::new(BASE + 0x5c, 4);
    pub const UAR_PAGE: Field = Field::new(BASE + 0x68, 24);
    pub const USER_INDEX: Field = Field::new(BASE + 0x88, 24);
    pub const REMOTE_QPN: Field = Field::new(BASE + 0xa8, 24);
    pub const LOG_ACK_REQ_FREQ: Field = Field::new(BASE + 0x380, 4);
    pub const LOG_SRA_MAX: Field = Field::new(BASE + 0x388, 3);
    pub const RETRY_COUNT: Field = Field::new(BASE + 0x38d, 3);
    pub const RNR_RETRY: Field = Field::new(BASE + 0x390, 3);
    pub const NEXT_SEND_PSN: Field = Field::new(BASE + 0x3c8, 24);
    pub const CQN_SND: Field = Field::new(BASE + 0x3e8, 24);
    pub const DETH_SQPN: Field = Field::new(BASE + 0x408, 24);
    pub const LOG_RRA_MAX: Field = Field::new(BASE + 0x488, 3);
    pub const ATOMIC_MODE: Field = Field::new(BASE + 0x48c, 4);
    pub const RRE: Field = Field::new(BASE + 0x490, 1);
    pub const RWE: Field = Field::new(BASE + 0x491, 1);
    pub const RAE: Field = Field::new(BASE + 0x492, 1);
    pub const MIN_RNR_NAK: Field = Field::new(BASE + 0x4a3, 5);
    pub const NEXT_RCV_PSN: Field = Field::new(BASE + 0x4a8, 24);
    pub const CQN_RCV: Field = Field::new(BASE + 0x4e8, 24);
    pub const DBR_ADDR: usize = (BASE + 0x500) / 8;
    pub const Q_KEY: Field = Field::new(BASE + 0x540, 32);
    pub const RQ_TYPE: Field = Field::new(BASE + 0x565, 3);
    pub const SRQN: Field = Field::new(BASE + 0x568, 24);
    pub const CS_RES: Field = Field::new(BASE + 0x638, 8);

    pub const SERVICE_RC: u8 = 0;
    pub const SERVICE_UD: u8 = 2;
    pub const SERVICE_QP0: u8 = 7;
    pub const SERVICE_QP1: u8 = 8;
    pub const MIGRATED: u8 = 3;
    pub const SHARED_RECEIVES: u8 = 1;
    pub const UP_TO_32_BYTES_IN_CQE: u8 = 1;
}

/// A QP's primary path (`ads`).
pub mod path {
    use super::Field;

    const BASE: usize = 0xc0 + 0xc0;
    pub const PKEY_INDEX: Field = Field::new(BASE + 0x10, 16);
    pub const GRH: Field = Field::new(BASE + 0x28, 1);
    pub const MLID: Field = Field::new(BASE + 0x29, 7);
    pub const RLID: Field = Field::new(BASE + 0x30, 16);
    pub const ACK_TIMEOUT: Field = Field::new(BASE + 0x40, 5);
    pub const HOP_LIMIT: Field = Field::new(BASE + 0x58, 8);
    pub const TCLASS: Field = Field::new(BASE + 0x64, 8);
    pub const FLOW_LABEL: Field = Field::new(BASE + 0x6c, 20);
    pub const RGID: usize = (BASE + 0x80) / 8;
    pub const SL: Field = Field::new(BASE + 0x124, 4);
    pub const VHCA_PORT_NUM: Field = Field::new(BASE + 0x128, 8);
}

/// Bits of [`qp::OPT_PARAM_MASK`].
pub mod optional {
    /// Remote reads, atomics and writes.
    pub const ACCESS: u32 = 0b111 << 1;
    pub const PKEY_INDEX: u32 = 1 << 4;
    pub const QKEY: u32 = 1 << 5;
}
