//! Firmware commands and the statuses that they end with.

/// A firmware command. None of these writes the card's flash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opcode {
    QueryDevCap = 0x003,
    QueryFw = 0x004,
    QueryAdapter = 0x006,
    InitHca = 0x007,
    CloseHca = 0x008,
    InitPort = 0x009,
    ClosePort = 0x00a,
    SetPort = 0x00c,
    Sw2HwMpt = 0x00d,
    Hw2SwMpt = 0x00f,
    MapEq = 0x012,
    Sw2HwEq = 0x013,
    Hw2SwEq = 0x014,
    Sw2HwCq = 0x016,
    Hw2SwCq = 0x017,
    Rst2InitQp = 0x019,
    Init2RtrQp = 0x01a,
    Rtr2RtsQp = 0x01b,
    Rts2RtsQp = 0x01c,
    SqErr2RtsQp = 0x01d,
    ToErrQp = 0x01e,
    ToRstQp = 0x021,
    ConfSpecialQp = 0x023,
    MadIfc = 0x024,
    WriteMcg = 0x026,
    MgidHash = 0x027,
    Nop = 0x031,
    Sw2HwSrq = 0x035,
    Hw2SwSrq = 0x036,
    QueryPort = 0x043,
    SensePort = 0x04d,
    GetOpReq = 0x059,
    SetNode = 0x05a,
    RunFw = 0xff6,
    UnmapIcm = 0xff9,
    MapIcm = 0xffa,
    UnmapIcmAux = 0xffb,
    MapIcmAux = 0xffc,
    SetIcmSize = 0xffd,
    UnmapFa = 0xffe,
    MapFa = 0xfff,
}

/// The status byte of a finished command.
pub mod status {
    pub const OK: u8 = 0x00;
    pub const UNKNOWN_COMMAND: u8 = 0x02;
    pub const OVER_LIMIT: u8 = 0x08;
    pub const BAD_MAD: u8 = 0x30;
    pub const BAD_SIZE: u8 = 0x40;
}
