//! The contexts of objects. Offsets count from the start of each, but for a QP's and a work
//! queue's, which count from the start of the command.

use crate::field::layout;

layout! {
    eq, 0x40:
    IGNORE_OVERRUN = 0x00[17:17],
    PAGE_OFFSET = 0x08[11:6],
    LOG_SIZE = 0x0c[28:24],
    UAR = 0x0c[23:0],
    VECTOR = 0x14[11:0],
    LOG_PAGE_SIZE = 0x18[28:24],
}

layout! {
    cq, 0x40:
    LARGE_ENTRIES = 0x00[23:21],
    IGNORE_OVERRUN = 0x00[17:17],
    PAGE_OFFSET = 0x08[11:6],
    LOG_SIZE = 0x0c[28:24],
    UAR = 0x0c[23:0],
    EQ = 0x14[31:0],
    LOG_PAGE_SIZE = 0x18[28:24],
    RECORD = 0x38[63:0],
}

layout! {
    key, 0x40:
    FREE = 0x00[30:30],
    MODE_HIGH = 0x00[28:26],
    UMR = 0x00[15:15],
    ATOMIC = 0x00[14:14],
    REMOTE_WRITE = 0x00[13:13],
    REMOTE_READ = 0x00[12:12],
    LOCAL_WRITE = 0x00[11:11],
    LOCAL_READ = 0x00[10:10],
    MODE = 0x00[9:8],
    QP = 0x04[31:8],
    BYTE = 0x04[7:0],
    WHOLE_MEMORY = 0x0c[31:31],
    REMOTE_INVALIDATION = 0x0c[24:24],
    PD = 0x0c[23:0],
    START = 0x10[63:0],
    LENGTH = 0x18[63:0],
    PAIRS = 0x34[31:0],
    LOG_PAGE_SIZE = 0x38[5:0],
}

layout! {
    /// The rest of CREATE_MKEY's input.
    new_key, 0x110:
    PAIRS_GIVEN = 0x60[31:0],
}

layout! {
    /// An SRQ's context, and an XRC SRQ's.
    srq, 0x40:
    LOG_SIZE = 0x00[27:24],
    LOG_STRIDE = 0x04[26:24],
    XRC_DOMAIN = 0x04[23:0],
    PAGE_OFFSET = 0x08[31:26],
    CQ = 0x08[23:0],
    LOG_PAGE_SIZE = 0x10[29:24],
    USER_INDEX = 0x10[23:0],
    PD = 0x18[23:0],
    LIMIT = 0x1c[31:16],
    RECORD = 0x28[63:0],
}

layout! {
    /// The commands on an RMP or an SQ. The stride is the plain logarithm.
    work_queue, 0x110:
    SETS_LIMIT = 0x14[0:0],
    STATE = 0x20[23:20],
    CQ = 0x28[23:0],
    KIND = 0x50[31:28],
    PAGE_OFFSET = 0x54[20:16],
    LIMIT = 0x54[15:0],
    PD = 0x58[23:0],
    UAR = 0x5c[23:0],
    RECORD = 0x60[63:0],
    LOG_STRIDE = 0x70[19:16],
    LOG_PAGE_SIZE = 0x70[12:8],
    LOG_SIZE = 0x70[4:0],
}

layout! {
    /// CREATE_QP, a transition or QUERY_QP. The mask of optional fields is at 0x10.
    qp, 0x100:
    SET_REMOTE_READ = 0x10[1:1],
    SET_REMOTE_ATOMIC = 0x10[2:2],
    SET_REMOTE_WRITE = 0x10[3:3],
    SET_PKEY_INDEX = 0x10[4:4],
    SET_QKEY = 0x10[5:5],
    SET_RNR_TIMER = 0x10[6:6],
    SET_MIGRATION = 0x10[10:10],
    SET_PORT = 0x10[16:16],
    STATE = 0x18[31:28],
    SERVICE = 0x18[23:16],
    MIGRATION = 0x18[12:11],
    SIGNATURES = 0x1c[31:31],
    BLOCK_LOOPBACK = 0x1c[30:30],
    LATENCY_SENSITIVE = 0x1c[28:28],
    PD = 0x1c[23:0],
    MTU = 0x20[31:29],
    LOG_MESSAGE_MAX = 0x20[28:24],
    LOG_RQ_SIZE = 0x20[22:19],
    LOG_RQ_STRIDE = 0x20[18:16],
    NO_SQ = 0x20[15:15],
    LOG_SQ_SIZE = 0x20[14:11],
    TIME_FORMAT = 0x20[7:6],
    RESERVED_LKEY = 0x20[4:4],
    UAR = 0x24[23:0],
    USER_INDEX = 0x28[23:0],
    LOG_PAGE_SIZE = 0x2c[28:24],
    REMOTE_QP = 0x2c[23:0],
    PKEY_INDEX = 0x30[15:0],
    GLOBAL = 0x34[23:23],
    PATH_BITS = 0x34[22:16],
    REMOTE_LID = 0x34[15:0],
    ACK_TIMEOUT = 0x38[31:27],
    GID_INDEX = 0x38[23:16],
    STATIC_RATE = 0x38[11:8],
    HOP_LIMIT = 0x38[7:0],
    TRAFFIC_CLASS = 0x3c[27:20],
    FLOW_LABEL = 0x3c[19:0],
    REMOTE_GID_PREFIX = 0x40[63:0],
    REMOTE_GUID = 0x48[63:0],
    SL = 0x54[27:24],
    PORT = 0x54[23:16],
    LOG_ACK_FREQUENCY = 0x88[31:28],
    LOG_INITIATOR_DEPTH = 0x88[23:21],
    RETRIES = 0x88[18:16],
    RNR_RETRIES = 0x88[15:13],
    FAST_REGISTRATION = 0x88[11:11],
    SEND_PSN = 0x90[23:0],
    SEND_CQ = 0x94[23:0],
    SOURCE_QP = 0x98[23:0],
    LOG_RESPONDER_DEPTH = 0xa8[23:21],
    ATOMIC_MODE = 0xa8[19:16],
    REMOTE_READ = 0xa8[15:15],
    REMOTE_WRITE = 0xa8[14:14],
    REMOTE_ATOMIC = 0xa8[13:13],
    PAGE_OFFSET = 0xa8[11:6],
    RNR_TIMER = 0xac[28:24],
    RECEIVE_PSN = 0xac[23:0],
    XRC_DOMAIN = 0xb0[23:0],
    RECEIVE_CQ = 0xb4[23:0],
    RECORD = 0xb8[63:0],
    QKEY = 0xc0[31:0],
    RQ_KIND = 0xc4[26:24],
    SRQ = 0xc4[23:0],
    RECEIVE_IN_CQE = 0xdc[7:0],
}
