//! What the firmware offers, and the little of it that a driver can set.

use super::{Command, Outcome, Status};
use crate::field::Field;
use crate::mlx5::identity::is_ethernet;
use crate::mlx5::layout::command::{atomics, general, header};
use crate::mlx5::profile::Traits;
use crate::mlx5::uar::HALF_BYTES;
use crate::mlx5::{Device, LOG_PAGE_BYTES, Rule};

pub(in crate::mlx5) mod limit {
    pub const LOG_WQES: u32 = 15;
    pub const LOG_RING_ENTRIES: u32 = 22;
    pub const LOG_EQS: u32 = 8;
    /// The entries of an indirect key.
    pub const LOG_POINTERS: u32 = 16;
    pub const LOG_READS: u32 = 4;
    pub const LOG_MESSAGE_BYTES: u32 = 30;
    pub const SEND_WQE_BYTES: u32 = 1024;
    pub const RECEIVE_WQE_BYTES: u32 = 512;
    pub const QPS_PER_GROUP: u32 = 240;
}

/// The kinds of capability. The others read as zeros.
const GENERAL: u32 = 0;
const ATOMICS: u32 = 3;
const BLOCK_BYTES: usize = 0x1000;
const LOG_UAR_PAGES_MAX: u32 = 4;

/// The bits of [`CardConfig::missing_flags`](crate::CardConfig::missing_flags) that apply here.
const LACKS_RC: u64 = 1 << 0;
const LACKS_UC: u64 = 1 << 1;
const LACKS_UD: u64 = 1 << 2;
const LACKS_SRQS: u64 = 1 << 6;
const LACKS_ATOMICS: u64 = 1 << 18;

const FIXED: &[(Field, u32)] = &[
    (general::LOG_SRQ_WQES, limit::LOG_WQES),
    (general::LOG_QP_WQES, limit::LOG_WQES),
    (general::LOG_CQES, limit::LOG_RING_ENTRIES),
    (general::LOG_CQS, 24),
    (general::LOG_EQES, limit::LOG_RING_ENTRIES),
    (general::LOG_KEYS, 24),
    (general::LOG_EQS, limit::LOG_EQS),
    (general::LOG_REGION_BYTES, 64),
    (general::LOG_UMR_LIST, limit::LOG_POINTERS),
    (general::LOG_INITIATOR_DEPTH, limit::LOG_READS),
    (general::LOG_RESPONDER_DEPTH, limit::LOG_READS),
    (general::ACK_DELAY, 16),
    (general::PORTS, 1),
    (general::LOG_MESSAGE_BYTES, limit::LOG_MESSAGE_BYTES),
    (general::STATIC_RATES, 1),
    (general::INDIRECT_KEYS, 1),
    (general::INDIRECTION, 1),
    (general::RESIZES_CQS, 1),
    (general::CQ_IGNORES_OVERRUN, 1),
    (general::BLOCKS_LOOPBACK, 1),
    (general::QKEY_COUNTER, 1),
    (general::PKEY_COUNTER, 1),
    (general::XRC, 1),
    (general::LOG_PAGE_BYTES, LOG_PAGE_BYTES),
    (general::LOG_BLUEFLAME_BYTES, (2 * HALF_BYTES).ilog2()),
    (general::SEND_WQE_BYTES, limit::SEND_WQE_BYTES),
    (general::RECEIVE_WQE_BYTES, limit::RECEIVE_WQE_BYTES),
    (general::QPS_PER_GROUP, limit::QPS_PER_GROUP),
    (general::LOG_GROUPS, 21),
    (general::LOG_PDS, 24),
    (general::LOG_XRC_DOMAINS, 24),
];

#[derive(Clone, Copy, Default)]
pub(in crate::mlx5) struct Settings {
    pub log_qps: u32,
    /// A UAR is this many doublings larger than a page.
    pub log_uar_pages: u32,
    pub swaps_atomics: bool,
}

impl Settings {
    pub fn new(traits: &Traits) -> Self {
        Self {
            log_qps: traits.log_qps[1],
            log_uar_pages: 0,
            swaps_atomics: traits.swaps_atomics,
        }
    }
}

impl Device<'_> {
    pub(super) fn query_capabilities(&mut self, command: &mut Command) -> Outcome {
        let (kind, is_current) = (command.modifier >> 1, command.modifier & 1 != 0);
        let highest = Settings {
            log_qps: self.traits().log_qps[2],
            log_uar_pages: LOG_UAR_PAGES_MAX,
            swaps_atomics: false,
        };
        let current = is_current.then_some(self.hca.firmware.settings);
        let settings = current.unwrap_or(highest);
        let out = &mut command.reply(header::BYTES + BLOCK_BYTES)[header::BYTES..];
        match kind {
            GENERAL => self.describe_function(settings, out),
            ATOMICS => {
                atomics::HOST_ORDER.set(out, !settings.swaps_atomics);
                atomics::OFFERS_HOST_ORDER.set(out, true);
                // Compare and swap, and fetch and add, of 8 bytes.
                atomics::OPERATIONS.set(out, 0b11u8);
                atomics::SIZES.set(out, 8u8);
            }
            _ => {}
        }
        Ok(())
    }

    fn describe_function(&self, settings: Settings, out: &mut [u8]) {
        let (config, traits) = (self.chip.config, self.traits());
        let has = |flag| config.missing_flags & flag == 0;
        let is_stepped = self.hca.firmware.issi == 1;
        let log_srqs = if has(LACKS_SRQS) { 23u8 } else { 0 };
        for &(field, value) in FIXED {
            field.set(out, value);
        }
        general::LOG_QPS.set(out, settings.log_qps);
        general::LOG_UAR_PAGES.set(out, settings.log_uar_pages);
        general::LOG_SRQS.set(out, log_srqs);
        let services = [LACKS_UD, LACKS_UC, LACKS_RC].map(|flag| u8::from(has(flag)));
        general::SERVICES.set(out, services.iter().fold(0, |bits, bit| bits << 1 | bit));
        general::ATOMICS.set(out, has(LACKS_ATOMICS));
        general::DATA_IN_CQE.set(out, has(crate::CardConfig::DATA_IN_CQES));
        general::IB_VIRT.set(out, self.is_virtualized());
        general::ETHERNET.set(out, is_ethernet(config));
        general::BLUEFLAME.set(out, config.blueflame);
        general::UAR_MEBIBYTES.set(out, (self.bar_bytes() >> 20).ilog2());
        general::SETS_SOURCE_QP.set(out, traits.is_full_featured);
        general::UMR_LONG_OFFSETS.set(out, traits.is_full_featured);
        general::UMR_KEEPS_PAGE_SIZE.set(out, self.restricts_umr());
        general::CQE_VERSION.set(out, self.reports_user_index());
        general::CLOCK_MHZ.set(out, traits.clock_khz / 1000);
        general::CLOCK_KHZ.set(out, traits.clock_khz);
        if is_stepped {
            general::LOG_SQS.set(out, 23u8);
            general::LOG_RMPS.set(out, log_srqs);
            general::LOG_WQ_ENTRIES.set(out, limit::LOG_WQES);
        }
    }

    pub(in crate::mlx5) fn bar_bytes(&self) -> u64 {
        self.chip.state.pci.design.bars[0].bytes
    }

    /// CQE version 1.
    pub(in crate::mlx5) fn reports_user_index(&self) -> bool {
        self.traits().is_full_featured && self.hca.firmware.issi == 1
    }

    /// Drivers write the whole block back, so what cannot be set is ignored.
    pub(super) fn set_capabilities(&mut self, command: &mut Command) -> Outcome {
        self.check_only_boot_pages(command.name)?;
        self.fetch_input(command, header::BYTES + general::BYTES)?;
        let input = &command.input[header::BYTES..];
        match command.modifier >> 1 {
            GENERAL => return self.set_general_capabilities(input),
            ATOMICS => {
                self.hca.firmware.settings.swaps_atomics = !atomics::HOST_ORDER.is_set(input)
            }
            other => refuse!(
                self,
                Capabilities,
                BadParameter,
                "type {other} is not offered"
            ),
        }
        Ok(())
    }

    fn set_general_capabilities(&mut self, input: &[u8]) -> Outcome {
        let [least, _, most] = self.traits().log_qps;
        require!(
            self,
            !general::CHECKSUMS.is_set(input),
            Signature,
            BadParameter,
            "signatures were turned on, but are not offered"
        );
        for (field, highest) in [
            (general::LOG_QPS, most),
            (general::PKEY_TABLE, 0),
            (general::LOG_UAR_PAGES, LOG_UAR_PAGES_MAX),
        ] {
            let (name, value) = (field.name, field.get(input));
            require!(
                self,
                value <= highest,
                Capabilities,
                BadParameter,
                "{name} is {value}, above the maximum of {highest}"
            );
        }
        let settings = &mut self.hca.firmware.settings;
        settings.log_qps = general::LOG_QPS.get(input).max(least);
        settings.log_uar_pages = general::LOG_UAR_PAGES.get(input);
        Ok(())
    }
}
