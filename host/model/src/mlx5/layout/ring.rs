//! The entries of rings, and doorbells.

use crate::field::layout;

layout! {
    eqe, 0x40:
    KIND = 0x00[23:16],
    SUBTYPE = 0x00[7:0],
    SLOTS = 0x20[31:0],
    FAILED_CQ = 0x20[23:0],
    PAGES = 0x24[31:0],
    PORT = 0x28[31:28],
    CQ_SYNDROME = 0x28[7:0],
    OBJECT = 0x38[23:0],
    OWNER = 0x3c[0:0],
}

layout! {
    /// A CQE, or the second half of one of 128 bytes.
    cqe, 0x40:
    PATH_BITS = 0x10[22:16],
    REMOTE_LID = 0x14[15:0],
    GLOBAL = 0x18[29:28],
    SL = 0x18[27:24],
    REMOTE_QP = 0x18[23:0],
    SRQ_OR_USER_INDEX = 0x20[31:0],
    IMMEDIATE = 0x24[31:0],
    LENGTH = 0x2c[31:0],
    TIME = 0x30[63:0],
    SYNDROMES = 0x34[15:0],
    SEND_OPCODE = 0x38[31:24],
    QP = 0x38[23:0],
    WQE = 0x3c[31:16],
    OPCODE = 0x3c[7:4],
    CARRIES_MESSAGE = 0x3c[2:2],
    OWNER = 0x3c[0:0],
}

layout! {
    eq_doorbell, 4:
    EQ = 0[31:24],
    CONSUMER = 0[23:0],
}

layout! {
    /// Its first word is also the second of the CQ's record.
    cq_doorbell, 8:
    SEQUENCE = 0[29:28],
    SOLICITED = 0[27:24],
    CONSUMER = 0[23:0],
    CQ = 4[23:0],
}

layout! {
    /// The start of a send WQE. Its first 8 bytes are also its doorbell.
    control, 0x10:
    INDEX = 0x00[23:8],
    OPCODE = 0x00[7:0],
    QP = 0x04[31:8],
    SIZE = 0x04[7:0],
    FENCE = 0x08[7:6],
    SIGNALLED = 0x08[3:3],
    SOLICITED = 0x08[1:1],
    IMMEDIATE = 0x0c[31:0],
}

layout! {
    /// A datagram's WQE, up to its data.
    datagram, 0x40:
    QKEY = 0x10[31:0],
    EXTENDED = 0x18[31:31],
    REMOTE_QP = 0x18[23:0],
    SL = 0x1c[27:24],
    PATH_BITS = 0x1c[22:16],
    DLID = 0x1c[15:0],
    TRAFFIC_CLASS = 0x28[15:8],
    HOP_LIMIT = 0x28[7:0],
    GLOBAL = 0x2c[30:30],
    GID_INDEX = 0x2c[27:20],
    FLOW_LABEL = 0x2c[19:0],
    GID = 0x30[63:0],
}

layout! {
    /// An XRC WQE, up to where it goes on as RC's does after its control segment.
    xrc, 0x20:
    SRQ = 0x10[23:0],
}

layout! {
    /// A UMR WQE, up to its list. The key's new context is at 0x40.
    umr, 0x80:
    INLINE = 0x10[31:31],
    NEEDS_VALID = 0x10[30:30],
    NEEDS_FREE = 0x10[29:29],
    HAS_OFFSET = 0x10[28:28],
    NEEDS_BOUND_QP = 0x10[27:27],
    PAIRS = 0x14[31:16],
    OFFSET_LOW = 0x14[15:0],
    SET_FREE = 0x1c[29:29],
    SET_ATOMIC = 0x1c[21:21],
    SET_REMOTE_WRITE = 0x1c[20:20],
    SET_REMOTE_READ = 0x1c[19:19],
    SET_LOCAL_WRITE = 0x1c[18:18],
    SET_LOCAL_READ = 0x1c[17:17],
    SET_QP = 0x1c[14:14],
    SET_BYTE = 0x1c[13:13],
    SET_REMOTE_INVALIDATION = 0x1c[8:8],
    SET_PD = 0x1c[7:7],
    SET_START = 0x1c[6:6],
    SET_PAGE_SIZE = 0x1c[1:1],
    SET_LENGTH = 0x1c[0:0],
    OFFSET_HIGH = 0x20[31:0],
}

layout! {
    /// The start of an SRQ's WQE.
    link, 0x10:
    NEXT = 0[15:0],
}
