//! The subnet manager's policy.

use std::collections::BTreeMap;

use crate::agent::FULL_MEMBER;
use crate::link::{Mtu, Rate};
use crate::mad::DEFAULT_PKEY;
use crate::packet::MULTICAST_LID_BASE;
use crate::{DEFAULT_SUBNET_PREFIX, Gid};

/// `ff12:401b:PKEY::ffff:ffff`, less the P_Key.
const BROADCAST_MGID: u128 = 0xff12_401b_0000_0000_0000_0000_ffff_ffff;

/// An IPoIB broadcast group, which the subnet manager makes and keeps with no members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BroadcastGroup {
    pub pkey: u16,
    pub qkey: u32,
    pub mtu: Mtu,
    pub rate: Rate,
    /// The service level of the group, and of paths in its partition.
    pub sl: u8,
}

impl BroadcastGroup {
    /// The group of a partition, with OpenSM's defaults: Q_Key 0x0b1b, 2048 bytes, 10 Gb/s.
    pub fn new(pkey: u16) -> Self {
        Self {
            pkey: pkey | FULL_MEMBER,
            qkey: 0x0b1b,
            mtu: Mtu::Bytes2048,
            rate: Rate::GBPS_10,
            sl: 0,
        }
    }

    pub fn mgid(&self) -> Gid {
        (BROADCAST_MGID | u128::from(self.pkey | FULL_MEMBER) << 80).to_be_bytes()
    }
}

/// What the subnet manager gives out. The defaults are OpenSM's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SmConfig {
    pub subnet_prefix: u64,
    /// The service level on which ports are to reach the SA.
    pub sm_sl: u8,
    /// A path's packet lifetime, as the exponent in 4.096 µs × 2^n.
    pub lifetime: u8,
    /// LIDs by port GUID. Other ports keep the LID that they have, or get the lowest free one.
    pub lids: BTreeMap<u64, u16>,
    /// P_Key tables by port GUID, slot by slot, with 0 for an empty slot. A port needs 0x7fff or
    /// 0xffff to reach the SA.
    pub pkeys: BTreeMap<u64, Vec<u16>>,
    /// The table of every port that `pkeys` does not list.
    pub default_pkeys: Vec<u16>,
    pub groups: Vec<BroadcastGroup>,
    /// A new group gets the first free MLID from this one.
    pub first_mlid: u16,
    /// Whether join state 8 is accepted, which older subnet managers refuse.
    pub send_only_full_members: bool,
}

impl Default for SmConfig {
    fn default() -> Self {
        Self {
            subnet_prefix: DEFAULT_SUBNET_PREFIX,
            sm_sl: 0,
            lifetime: 18,
            lids: BTreeMap::new(),
            pkeys: BTreeMap::new(),
            default_pkeys: vec![DEFAULT_PKEY],
            groups: vec![BroadcastGroup::new(DEFAULT_PKEY)],
            first_mlid: MULTICAST_LID_BASE,
            send_only_full_members: true,
        }
    }
}

impl SmConfig {
    pub(super) fn pkeys_of(&self, guid: u64) -> &[u16] {
        self.pkeys.get(&guid).unwrap_or(&self.default_pkeys)
    }
}
