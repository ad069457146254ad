//! The command queue, and what commands carry besides the contexts of objects.

use crate::field::layout;

layout! {
    /// One slot of the command queue. The first 16 bytes of the input and the output are in it.
    slot, 0x40:
    KIND = 0x00[31:24],
    RESERVED = 0x00[23:0],
    INPUT_LENGTH = 0x04[31:0],
    INPUT_BLOCKS = 0x08[63:0],
    OPCODE = 0x10[31:16],
    MODIFIER = 0x14[15:0],
    COUNT = 0x1c[31:0],
    STATUS = 0x20[31:24],
    OUTPUT_BLOCKS = 0x30[63:0],
    OUTPUT_LENGTH = 0x38[31:0],
    TOKEN = 0x3c[31:24],
    OWNER = 0x3c[0:0],
}

layout! {
    /// What follows the data in each block of a mailbox.
    trailer, 0x40:
    NEXT = 0x30[63:0],
    NUMBER = 0x38[31:0],
    TOKEN = 0x3c[23:16],
}

layout! {
    /// The first 16 bytes of any input or output.
    header, 0x10:
    USER = 0x00[15:0],
    STATUS = 0x00[31:24],
    SYNDROME = 0x04[31:0],
    OBJECT = 0x08[23:0],
    FUNCTION = 0x08[31:0],
    ISSI = 0x08[15:0],
    REGISTER = 0x08[15:0],
    MAD_PORT = 0x08[7:0],
    OTHER_VPORT = 0x08[31:31],
    VPORT_PORT = 0x08[19:16],
    PAGES_RETURNED = 0x08[31:0],
    PAGES = 0x0c[31:0],
    GIDS = 0x0c[31:16],
    INDEX = 0x0c[15:0],
    SRQ_LIMIT = 0x0c[15:0],
}

layout! {
    /// All of QUERY_ISSI's output.
    issi, 0x70:
    SUPPORTED = 0x6c[31:0],
}

layout! {
    /// QUERY_ADAPTER's output.
    adapter, 0x100:
    OUI = 0x18[23:0],
    PCI_VENDOR = 0x1c[15:0],
    BOARD_ID = 0xf0[31:0],
}

layout! {
    /// The general capabilities.
    general, 0x100:
    LOG_SRQ_WQES = 0x10[31:24],
    LOG_QP_WQES = 0x10[23:16],
    LOG_QPS = 0x10[4:0],
    LOG_SRQS = 0x14[20:16],
    LOG_CQES = 0x18[23:16],
    LOG_CQS = 0x18[4:0],
    LOG_EQES = 0x1c[31:24],
    LOG_KEYS = 0x1c[21:16],
    LOG_EQS = 0x1c[3:0],
    INDIRECTION = 0x20[31:24],
    LOG_REGION_BYTES = 0x20[22:16],
    UMR_LONG_OFFSETS = 0x20[7:7],
    LOG_UMR_LIST = 0x20[5:0],
    LOG_INITIATOR_DEPTH = 0x28[21:16],
    LOG_RESPONDER_DEPTH = 0x28[5:0],
    PKEY_TABLE = 0x30[15:0],
    IB_VIRT = 0x34[29:29],
    ACK_DELAY = 0x34[20:16],
    ETHERNET = 0x34[9:8],
    PORTS = 0x34[7:0],
    LOG_MESSAGE_BYTES = 0x38[28:24],
    STATIC_RATES = 0x3c[31:16],
    CQE_VERSION = 0x3c[3:0],
    UMR_KEEPS_PAGE_SIZE = 0x40[24:24],
    CHECKSUMS = 0x40[15:14],
    DATA_IN_CQE = 0x40[10:10],
    ATOMICS = 0x40[1:1],
    CQ_IGNORES_OVERRUN = 0x44[31:31],
    RESIZES_CQS = 0x44[30:30],
    BLOCKS_LOOPBACK = 0x44[23:23],
    INDIRECT_KEYS = 0x44[14:14],
    QKEY_COUNTER = 0x44[9:9],
    PKEY_COUNTER = 0x44[8:8],
    SETS_SOURCE_QP = 0x44[7:7],
    XRC = 0x44[3:3],
    SERVICES = 0x44[2:0],
    UAR_MEBIBYTES = 0x48[21:16],
    LOG_PAGE_BYTES = 0x48[7:0],
    BLUEFLAME = 0x4c[31:31],
    LOG_BLUEFLAME_BYTES = 0x4c[20:16],
    SEND_WQE_BYTES = 0x50[15:0],
    RECEIVE_WQE_BYTES = 0x54[15:0],
    QPS_PER_GROUP = 0x5c[24:0],
    LOG_GROUPS = 0x60[7:0],
    LOG_PDS = 0x64[20:16],
    LOG_XRC_DOMAINS = 0x64[4:0],
    LOG_SQS = 0x6c[20:16],
    LOG_RMPS = 0x70[28:24],
    LOG_WQ_ENTRIES = 0x78[4:0],
    LOG_UAR_PAGES = 0x90[15:0],
    CLOCK_MHZ = 0x98[31:0],
    CLOCK_KHZ = 0x9c[31:0],
}

layout! {
    /// The capabilities of atomics.
    atomics, 0x100:
    HOST_ORDER = 0x08[31:30],
    OFFERS_HOST_ORDER = 0x08[25:25],
    OPERATIONS = 0x10[15:0],
    SIZES = 0x14[15:0],
}

layout! {
    /// The start of a vport's context.
    vport, 0x80:
    SELECTED = 0x00[31:0],
    HAS_SMI = 0x20[30:30],
    GRH_REQUIRED = 0x20[28:28],
    PHYSICAL_STATE = 0x20[15:12],
    PORT_STATE = 0x20[7:4],
    STATE = 0x20[3:0],
    SYSTEM_GUID = 0x28[63:0],
    PORT_GUID = 0x30[63:0],
    NODE_GUID = 0x38[63:0],
    CAPABILITIES = 0x40[31:0],
    CHANGEABLE = 0x44[31:0],
    CAPABILITIES_2 = 0x48[31:0],
    LID = 0x60[31:16],
    LMC = 0x60[7:5],
    SUBNET_TIMEOUT = 0x60[4:0],
    SM_LID = 0x64[31:16],
    SM_SL = 0x64[15:12],
    QKEY_VIOLATIONS = 0x68[31:16],
    PKEY_VIOLATIONS = 0x68[15:0],
}

layout! {
    /// The fields of several registers, each under that register's name.
    register, 0x40:
    PORT = 0x00[23:16],
    BIG_ENDIAN_HOST = 0x00[31:31],
    PCAP_MASK = 0x04[31:0],
    PMTU_MAX = 0x04[31:16],
    PMTU_ENABLED = 0x08[31:16],
    PMTU_ACTIVE = 0x0c[31:16],
    PVLC_MAX = 0x04[3:0],
    PVLC_ENABLED = 0x08[3:0],
    PVLC_ACTIVE = 0x0c[3:0],
    PAOS_WANTED = 0x00[11:8],
    PAOS_STATE = 0x00[3:0],
    PAOS_SETS_STATE = 0x04[31:31],
    PTYS_SUPPORTED = 0x10[31:0],
    PTYS_ENABLED = 0x1c[31:0],
    PTYS_ACTIVE = 0x28[31:0],
}

layout! {
    /// An SMP, with the fields of NodeInfo and PortInfo that the firmware reads from its own agent.
    smp, 0x100:
    HEADER = 0x00[31:0],
    CLASS = 0x00[23:16],
    METHOD = 0x00[7:0],
    ATTRIBUTE = 0x10[31:16],
    DATA = 0x40[31:0],
    SYSTEM_GUID = 0x44[63:0],
    PHYSICAL_STATE = 0x60[23:20],
    OPERATIONAL_VLS = 0x68[7:4],
    PKEY_VIOLATIONS = 0x6c[15:0],
    QKEY_VIOLATIONS = 0x70[31:16],
}
