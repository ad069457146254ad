//! Asking the firmware for what the driver needs, and learning what it has got.

use super::command::{Channel, Command};
use super::layout::capability::{self, atomic, general};
use super::layout::command::{self, OPTIONAL, header, issi, special};
use super::message::Message;
use super::send_ring::{HEADERS_END_MAX, WQE_BYTES_MAX};
use crate::Limits;
use crate::common::region::REGION_BYTES_MAX;
use crate::common::wqe::{QPN_MASK, SEGMENT, data};
use crate::family::Capabilities;
use crate::log::log;
use crate::types::{Fault, Refusal};

/// The firmware's pages grow with its table of QPs, and this is the size that cards start with.
const LOG_QPS_MIN: u32 = 14;
/// A completion names a WQE in sixteen bits.
const LOG_DEPTH_MAX: u32 = 15;
const LOG_CQ_DEPTH_MAX: u32 = 22;
const LOG_READS_MAX: u32 = 7;
/// A read's WQE may not be longer than 512 bytes, as in Linux's `MLX5_MAX_SGE_RD`.
const SEND_SEGMENTS_MAX: u32 = 30;

/// What a start settles.
#[derive(Clone, Copy, Default)]
pub struct Config {
    pub uars: [u32; 2],
    pub is_virtual: bool,
    /// The interface step (ISSI) is 1, whose shared receive queues are "receive memory pools".
    pub has_rmps: bool,
    /// The port is read and changed through its virtual port, and not by SMPs.
    pub has_vport: bool,
    pub has_smi: bool,
    pub pkey_count: u32,
    /// Ends a scatter list early.
    pub end_lkey: u32,
    /// For a QP's context, if peers may use atomics.
    pub atomic_mode: Option<u8>,
    pub log_message_bytes: u8,
    pub send_blocks_max: u32,
    pub send_wqe_bytes_max: u32,
    /// The size of a send register, both halves together.
    pub register_bytes: usize,
    pub has_blueflame: bool,
    pub has_checksums: bool,
    pub can_block_loopback: bool,
    /// A datagram QP can give QP1 as its packets' source.
    pub can_pose_as_qp1: bool,
    pub has_data_in_cqes: bool,
    pub has_user_index: bool,
    pub has_timestamp_formats: bool,
}

/// Moves to interface step 1 if the firmware has it, as Linux does. True if it has.
pub async fn choose_step(channel: Channel<'_, '_>) -> Result<bool, Refusal> {
    let query = channel.short(command::QUERY_ISSI).expecting(OPTIONAL);
    let reply = query.query(issi::REPLY_BYTES).await;
    if !reply.is_ok_and(|reply| reply.get(issi::SUPPORTED) & 1 << 1 != 0) {
        return Ok(false);
    }
    let command = channel.short(command::SET_ISSI);
    command.set(issi::CURRENT, 1u8);
    command.run().await.map(|()| true)
}

/// Between the boot pages and those for INIT_HCA, whose number follows from this.
pub async fn request(channel: Channel<'_, '_>, limits: &Limits) -> Result<(), Fault> {
    let most = query(channel, general::KIND, false).await?;
    let log_qps_max = most.get(general::LOG_MAX_QP);
    let current = query(channel, general::KIND, true).await?;
    if current.get(general::PORT_TYPE) != general::INFINIBAND {
        return Err(Fault::Unsupported(
            "its port is set to Ethernet; run `mstconfig -d ADDRESS set LINK_TYPE_P1=IB` (P2 for \
             function 1), and power the machine off and on",
        ));
    }
    let has_atomics = current.has(general::ATOMIC);
    let change = begin_change(channel, general::KIND);
    for at in (capability::DATA..capability::MESSAGE_BYTES).step_by(4) {
        change.put32(at, current.get32(at));
    }
    // The firmware takes some numbers for itself.
    let log_qps = limits.qps.max(1).ilog2() + 2;
    change.set(
        general::LOG_MAX_QP,
        log_qps.max(LOG_QPS_MIN).min(log_qps_max),
    );
    // 128 P_Keys, no signatures, doorbell pages of 4 KiB, and pages that come back one by one.
    for field in [
        general::PKEY_TABLE_SIZE,
        general::CMDIF_CHECKSUM,
        general::LOG_UAR_PAGE_SZ,
        general::RELEASE_ALL_PAGES,
    ] {
        change.set(field, 0u8);
    }
    change.run().await?;

    if has_atomics && (query(channel, atomic::KIND, true).await?).has(atomic::HAS_HOST_ORDER) {
        let change = begin_change(channel, atomic::KIND);
        change.set(atomic::BYTE_ORDER, atomic::HOST_ORDER);
        change.run().await?;
    }
    Ok(())
}

/// After INIT_HCA. What depends on the port, the interface step or the doorbell pages is left out.
pub async fn learn(channel: Channel<'_, '_>) -> Result<(Config, Capabilities), Fault> {
    let caps = query(channel, general::KIND, true).await?;
    log!(
        "capabilities: {=[u8]:02x}",
        &caps.read::<256>(capability::DATA)[..]
    );
    if !caps.has(general::UD) || !caps.has(general::RC) {
        return Err(Fault::Unsupported(
            "its firmware lacks the UD or the RC transport; update it",
        ));
    }
    let power = |field, log_max: u32| 1 << caps.get(field).min(log_max);
    let mut config = Config {
        has_vport: caps.has(general::IB_VIRT),
        pkey_count: 128 * power(general::PKEY_TABLE_SIZE, 3),
        end_lkey: data::END_LKEY,
        log_message_bytes: caps.get(general::LOG_MAX_MSG) as u8,
        send_blocks_max: power(general::LOG_MAX_QP_SZ, LOG_DEPTH_MAX),
        send_wqe_bytes_max: caps.get(general::MAX_WQE_SZ_SQ).min(WQE_BYTES_MAX as u32),
        register_bytes: power(general::LOG_BF_REG_SIZE, 11) as usize,
        has_blueflame: caps.has(general::BF),
        has_checksums: caps.has(general::IPOIB_BASIC_OFFLOADS),
        can_block_loopback: caps.has(general::BLOCK_LB_MC),
        can_pose_as_qp1: caps.has(general::SET_DETH_SQPN),
        has_data_in_cqes: caps.has(general::SCTR_DATA_CQE),
        has_user_index: caps.get(general::CQE_VERSION) == 1,
        has_timestamp_formats: caps.has(general::SQ_TS_FORMAT),
        ..Config::default()
    };
    let list_bytes = config
        .send_wqe_bytes_max
        .saturating_sub(HEADERS_END_MAX as u32);
    let receive_segments_max = caps.get(general::MAX_WQE_SZ_RQ) / SEGMENT as u32;
    let mut capabilities = Capabilities {
        self_managed: true,
        srqs: caps.has(general::LOG_MAX_SRQ_SZ),
        checksums: config.has_checksums,
        management_events: true,
        qp_number_mask: QPN_MASK,
        ack_delay: caps.get(general::LOCAL_CA_ACK_DELAY) as u8,
        initiator_depth_max: power(general::LOG_MAX_RA_REQ_QP, LOG_READS_MAX) as u8,
        responder_depth_max: power(general::LOG_MAX_RA_RES_QP, LOG_READS_MAX) as u8,
        send_segments_max: (list_bytes / SEGMENT as u32).min(SEND_SEGMENTS_MAX),
        receive_depth_max: config.send_blocks_max,
        receive_segments_max,
        // A CQ and an SRQ each keep an entry back, and an SRQ's link takes the place of a segment.
        cq_entries_max: power(general::LOG_MAX_CQ_SZ, LOG_CQ_DEPTH_MAX) - 1,
        srq_depth_max: power(general::LOG_MAX_SRQ_SZ, LOG_DEPTH_MAX) - 1,
        srq_segments_max: receive_segments_max.saturating_sub(1),
        region_bytes_max: REGION_BYTES_MAX,
        ..Capabilities::default()
    };

    let has_atomics = caps.has(general::ATOMIC);
    if caps.has(general::TERMINATE_SCATTER_LIST_MKEY) {
        let query = channel.short(command::QUERY_SPECIAL_CONTEXTS);
        config.end_lkey = query
            .query(special::REPLY_BYTES)
            .await?
            .get(special::END_LKEY);
    }
    if has_atomics {
        config.atomic_mode = atomic_mode(query(channel, atomic::KIND, true).await?);
        capabilities.atomics = config.atomic_mode.is_some();
    }
    Ok((config, capabilities))
}

/// `None` unless InfiniBand's two operations work on 8 bytes, and give the old value in the host's
/// byte order.
fn atomic_mode(caps: Message<'_>) -> Option<u8> {
    const PLAIN: u32 = 0b0011;
    const EXTENDED: u32 = 0b1100;
    const EIGHT_BYTES: u32 = 1 << 3;
    const MODE_INFINIBAND: u8 = 1;
    const MODE_UP_TO_8_BYTES: u8 = 3;
    let operations = caps.get(atomic::OPERATIONS);
    let works = operations & PLAIN == PLAIN
        && caps.get(atomic::SIZES) & EIGHT_BYTES != 0
        && caps.get(atomic::BYTE_ORDER) == atomic::HOST_ORDER;
    works.then_some(match operations & EXTENDED {
        0 => MODE_INFINIBAND,
        _ => MODE_UP_TO_8_BYTES,
    })
}

/// The values in force, or the most that can be asked for.
async fn query<'m>(
    channel: Channel<'_, 'm>,
    kind: u16,
    is_current: bool,
) -> Result<Message<'m>, Refusal> {
    let query = channel.short(command::QUERY_HCA_CAP);
    query.set(header::MODIFIER, kind << 1 | u16::from(is_current));
    query.query(capability::MESSAGE_BYTES).await
}

fn begin_change<'a, 'm>(channel: Channel<'a, 'm>, kind: u16) -> Command<'a, 'm> {
    let command = channel.begin(command::SET_HCA_CAP, capability::MESSAGE_BYTES);
    command.set(header::MODIFIER, kind << 1);
    command
}
