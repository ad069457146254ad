//! What the world and the engine ask of an mlx5 function.

use ironband_fabric::Gid;

use super::command::Phase;
use super::layout::context::qp;
use super::object::{Kind, Qp, QpPrivate, Receiver};
use super::segment::SEGMENT_BYTES;
use super::{Device, Mlx5};
use crate::chip::Timer;
use crate::common::codes::event_kind;
use crate::engine::{
    Completion, Counter, Denied, Event, Hca, Member, Pages, Pointer, ReceiveWqe, Region, SendWqe,
    Service, Syndrome,
};
use crate::model::Silicon;
use crate::trace::Usage;
use crate::{Bar, Nanos};

impl Hca for Mlx5 {
    type QpPrivate = QpPrivate;

    // Linux's `mlx5_ib_drain_sq` waits for a flush, whatever state the QP had reached.
    const FLUSHES_BEFORE_RTS: bool = true;

    fn is_open(&self) -> bool {
        self.firmware.phase == Phase::Open
    }

    fn qp_slot(&self, number: u32) -> u32 {
        number
    }

    fn special_qp(device: &mut Device<'_>, _: u8, wire_number: u32) -> Option<u32> {
        device.hca.objects.special[wire_number as usize]
    }

    fn group_members(device: &mut Device<'_>, gid: &Gid) -> Vec<Member> {
        device.hca.objects.members(gid)
    }

    fn region(&self, key: u32) -> Option<Region> {
        self.objects.region(key)
    }

    fn bound_qp(&self, key: u32) -> Option<u32> {
        self.objects.bound_qp(key)
    }

    fn translate(device: &mut Device<'_>, pages: Pages, offset: u64) -> Option<u64> {
        device.hca.objects.translate(pages, offset)
    }

    fn pointers(&self, list: Pages) -> Option<impl Iterator<Item = Pointer>> {
        self.objects.pointers(list)
    }

    fn next_send(device: &mut Device<'_>, qp: &mut Qp) -> Option<SendWqe> {
        device.read_send_wqe(qp)
    }

    fn skip_send(device: &mut Device<'_>, qp: &mut Qp) -> Option<u32> {
        let fetched = device.fetch_send_wqe(qp.private.send.as_mut()?)?;
        Some(fetched.tag.into())
    }

    fn next_receive(device: &mut Device<'_>, qp: &mut Qp) -> Option<ReceiveWqe> {
        device.read_receive_wqe(qp)
    }

    fn skip_receives(device: &mut Device<'_>, qp: &mut Qp) -> Vec<u32> {
        match &mut qp.private.receiver {
            Receiver::Own(queue) => device.skip_receive_wqes(queue),
            Receiver::Shared(_) | Receiver::Domain(_) | Receiver::None => Vec::new(),
        }
    }

    fn can_answer_reads(_: &mut Device<'_>, _: &Qp) -> bool {
        true
    }

    fn complete(device: &mut Device<'_>, qp: &mut Qp, index: u32, how: Completion) {
        device.complete_wqe(qp, index, how);
    }

    fn carries_messages(qp: &Qp) -> bool {
        qp.private.receives_in_cqes()
    }

    fn has_failed_cq(&self, qp: &Qp) -> bool {
        let has_overrun = |cq| self.objects.has_overrun(cq);
        let target = qp
            .xrc_srq()
            .and_then(|srq| self.objects.xrc_target(qp, srq));
        has_overrun(qp.private.send_cq)
            || has_overrun(target.map_or(qp.private.receive_cq, |to| to.cq))
    }

    fn raise(device: &mut Device<'_>, qp: &Qp, event: Event) {
        device.raise_about(event_kind(event), qp.number);
    }

    /// Neither profile offers counter sets. The port counts its own traffic.
    fn count(&mut self, _: &Qp, _: Counter) {}

    fn source_qp(qp: &Qp) -> u32 {
        match (qp.service, qp::SOURCE_QP.get(&qp.private.context)) {
            (Service::Smi, _) => 0,
            (Service::Gsi, _) => 1,
            (_, 0) => qp.number,
            (_, chosen) => chosen,
        }
    }

    fn run_local(device: &mut Device<'_>, qp: &Qp, work: &[u8]) -> Result<(), Syndrome> {
        device.run_umr(qp, work)
    }

    fn invalidate(&mut self, qp: &Qp, key: u32) -> Result<(), Denied> {
        let pd = match qp.xrc_srq() {
            Some(srq) => self.xrc_pd(qp, srq).ok_or(Denied)?,
            None => qp.attributes().pd,
        };
        self.objects.invalidate_for_peer(pd, qp.number, key)
    }

    fn xrc_pd(&self, qp: &Qp, srq: u32) -> Option<u32> {
        Some(self.objects.xrc_target(qp, srq)?.pd)
    }

    fn atomic_result(&self, original: u64) -> [u8; 8] {
        if self.firmware.settings.swaps_atomics {
            original.to_be_bytes()
        } else {
            original.to_le_bytes()
        }
    }
}

impl Silicon for Mlx5 {
    fn power_on(device: &mut Device<'_>) {
        *device.hca = Self::default();
        device.hca.firmware.left_running = device.chip.config.dirty_start;
        device.keep_unusable_link_down();
    }

    fn reset(device: &mut Device<'_>) {
        *device.hca = Self::default();
        device.chip.note(Usage::Other("reset by FLR"));
        let time = device.chip.config.reset_time;
        device.boot_after(time.unwrap_or(Self::reset_time(device)));
    }

    fn reset_time(device: &Device<'_>) -> Nanos {
        device.delays().reset
    }

    fn read(device: &mut Device<'_>, _: Bar, offset: u64, data: &mut [u8]) {
        device.read_segment(offset, data);
    }

    fn write(device: &mut Device<'_>, _: Bar, offset: u64, data: &[u8]) {
        if offset < SEGMENT_BYTES {
            device.write_segment(offset, data);
        } else {
            device.write_uar(offset, data);
        }
    }

    fn read_vendor(device: &mut Device<'_>, offset: usize) -> u32 {
        device.hca.gateway.read(offset)
    }

    fn write_vendor(device: &mut Device<'_>, offset: usize, value: u32) {
        device.write_gateway(offset, value);
    }

    fn is_ringing(&self) -> bool {
        self.doorbells.is_ringing()
    }

    fn answer_doorbells(device: &mut Device<'_>) -> bool {
        device.answer_doorbells()
    }

    fn expire(device: &mut Device<'_>, timer: Timer) {
        match timer {
            Timer::AcceptCommand => device.accept_slots(),
            Timer::RunCommand { serial } => device.run_slot(serial as usize),
            Timer::InjectedEvent { kind } => device.raise_stray(kind),
            Timer::LateCompletions => device.release_reports(),
            Timer::Own { kind, .. } => device.expire_own_timer(kind),
            _ => {}
        }
    }

    fn report_port_events(device: &mut Device<'_>) -> bool {
        device.report_port_changes()
    }

    fn halt(device: &mut Device<'_>) {
        device.halt_firmware();
    }

    fn suffer_card_reset(device: &mut Device<'_>) {
        device.restart_firmware();
    }

    fn is_quiet(&self) -> bool {
        self.firmware.holds_nothing() && self.slots.is_idle()
    }

    fn object_count(&self) -> usize {
        self.objects.count(&Kind::COUNTED) as usize
    }
}
