//! The [`Verbs`] trait, mapped onto the device's tables.

use super::api::Verbs;
use super::queues::{CompletionQueue, ReceiveQueue, SendQueue};
use crate::device::data_path::ReceiveQueueId;
use crate::device::shortcuts::NoShortcut;
use crate::device::tables::mads::MadRequest;
use crate::device::tables::objects::{Object, Stage};
use crate::device::{Device, checks, create, dpc};
use crate::families::AnyDevice;
use crate::family::Family;
use crate::ib::{AddressVector, Gid, Lid, Pkey, Port};
use crate::types::{
    Access, Ah, Cq, DeviceInfo, DeviceState, Error, Event, FaultReport, MadOrigin, Mr, Pd,
    PortInfo, ProcessedMad, Qp, QpKind, QpSpec, QpState, Srq, Tag, Transition,
};
use crate::{Buffer, Handle, Id, Instant, Usage};

impl<'m, F: Family<'m>> Verbs<'m> for Device<'m, F>
where
    AnyDevice<'m>: From<&'m Self>,
{
    fn service(&self, now: Instant) -> bool {
        dpc::service(self, now)
    }

    fn next_event(&self) -> Option<Event> {
        self.tables().events.pop()
    }

    fn state(&self) -> DeviceState {
        self.state.get()
    }

    fn ports_max(&self) -> u8 {
        F::PORTS_MAX
    }

    fn has_pkey_per_qp(&self) -> bool {
        F::PKEY_PER_QP
    }

    fn info(&self) -> Option<DeviceInfo> {
        self.info.get()
    }

    fn fault_report(&self) -> Option<FaultReport> {
        self.fault_report.borrow().clone()
    }

    fn shutdown(&self) {
        self.stopping.set(true);
        self.waker.wake();
    }

    fn census(&self, each: &mut dyn FnMut(Usage)) {
        let census = self.tables().census(&self.limits);
        census.into_iter().for_each(each);
    }

    fn counters(&self, each: &mut dyn FnMut(&'static str, u64)) {
        let commands = self.family.command_counts();
        let completions = self.tables().completions;
        each("card_commands", commands.posted);
        each("card_commands_refused", commands.refused);
        each("card_faults", self.faults.get());
        each("card_requests_failed", completions.failed);
        each("card_events_unexpected", self.family.unexpected_events());
        each("card_completions_unexpected", completions.unexpected);
    }

    fn port(&self, port: Port) -> Option<PortInfo> {
        let info = self.tables().ports.get(port)?.info;
        self.is_up().then_some(info)
    }

    fn pkey(&self, port: Port, index: u16) -> Option<Pkey> {
        let pkey = self.tables().ports.get(port)?.pkey(index);
        pkey.filter(|_| self.is_up())
    }

    fn set_port_enabled(&self, port: Port, enabled: bool) {
        let ports = &mut self.tables().ports;
        ports.change_settings(port, |settings| settings.held_down = !enabled);
    }

    fn add_port_capabilities(&self, port: Port, mask: u32) {
        let ports = &mut self.tables().ports;
        ports.change_settings(port, |settings| settings.added |= mask);
    }

    fn remove_port_capabilities(&self, port: Port, mask: u32) {
        self.tables().ports.change_settings(port, |settings| {
            settings.added &= !mask;
            settings.removed |= mask;
        });
    }

    fn set_node_description(&self, text: &str) {
        self.tables().ports.set_description(text);
    }

    fn process_mad(
        &self,
        port: Port,
        mad: Buffer<'m>,
        origin: Option<MadOrigin>,
        token: u64,
    ) -> Result<(), Error> {
        let tables = &mut *self.tables();
        self.check_up()?;
        tables.ports.get(port).ok_or(Error::Invalid("port"))?;
        tables.mads.push(MadRequest {
            port,
            mad,
            origin,
            token,
        })
    }

    fn next_processed_mad(&self) -> Option<ProcessedMad<'m>> {
        self.tables().mads.replies.pop()
    }

    fn create_pd(&self) -> Result<Handle<Pd>, Error> {
        self.check_up()?;
        self.tables().domains.create().map(Handle::new)
    }

    fn close_pd(&self, pd: Handle<Pd>) {
        self.tables().domains.close(pd.id());
    }

    fn create_ah(&self, pd: Id<Pd>, vector: &AddressVector) -> Result<Handle<Ah>, Error> {
        create::ah(self, pd, vector).map(Handle::new)
    }

    fn close_ah(&self, ah: Handle<Ah>) {
        let tables = &mut *self.tables();
        if let Some(handle) = tables.addresses.borrow_mut().remove(ah.id()) {
            tables.domains.release(handle.pd);
        }
    }

    fn register(
        &self,
        pd: Id<Pd>,
        buffer: Buffer<'m>,
        access: Access,
        tag: Tag,
    ) -> Result<Handle<Mr>, (Error, Buffer<'m>)> {
        create::region(self, pd, buffer, access, tag).map(Handle::new)
    }

    fn read_mr(&self, mr: Id<Mr>, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        self.tables().regions.open(mr)?.read(offset, into)
    }

    fn write_mr(&self, mr: Id<Mr>, offset: usize, from: &[u8]) -> Result<(), Error> {
        self.tables().regions.open(mr)?.write(offset, from)
    }

    fn revoke_mr(&self, mr: Id<Mr>) {
        let tables = &mut *self.tables();
        tables.change(Object::Mr(mr), |state| state.revoking = true);
    }

    fn close_mr(&self, mr: Handle<Mr>) -> Option<Buffer<'m>> {
        let tables = &mut *self.tables();
        if tables.regions.state(mr.id())?.stage() == Stage::Gone {
            return tables.free_region(mr.id());
        }
        tables.close(Object::Mr(mr.id()));
        None
    }

    fn create_cq(
        &self,
        entries: u32,
        tag: Tag,
    ) -> Result<(Handle<Cq>, CompletionQueue<'m>), Error> {
        let (device, (cq, shortcut)) = (self.this().into(), create::cq(self, entries, tag)?);
        Ok((
            Handle::new(cq),
            CompletionQueue {
                device,
                cq,
                shortcut,
            },
        ))
    }

    fn close_cq(&self, cq: Handle<Cq>) {
        self.tables().close(Object::Cq(cq.id()));
    }

    fn create_srq(
        &self,
        pd: Id<Pd>,
        depth: u32,
        segments: u8,
        tag: Tag,
    ) -> Result<(Handle<Srq>, ReceiveQueue<'m>), Error> {
        let srq = create::srq(self, pd, depth, segments, tag)?;
        let (device, id) = (self.this().into(), ReceiveQueueId::Shared(srq));
        let (shortcut, generation) = (&NoShortcut, srq.generation());
        Ok((
            Handle::new(srq),
            ReceiveQueue {
                device,
                id,
                shortcut,
                generation,
            },
        ))
    }

    fn close_srq(&self, srq: Handle<Srq>) {
        self.tables().close(Object::Srq(srq.id()));
    }

    fn create_qp(
        &self,
        spec: &QpSpec,
    ) -> Result<(Handle<Qp>, SendQueue<'m>, ReceiveQueue<'m>), Error> {
        let shortcut = create::qp(self, spec)?;
        let (qp, generation) = (shortcut.id(), shortcut.id().generation());
        let (device, id) = (self.this().into(), ReceiveQueueId::Own(qp));
        Ok((
            Handle::new(qp),
            SendQueue {
                device,
                qp,
                shortcut,
            },
            ReceiveQueue {
                device,
                id,
                shortcut,
                generation,
            },
        ))
    }

    fn modify_qp(&self, id: Id<Qp>, transition: &Transition) -> Result<(), Error> {
        let (tables, card) = (&mut *self.tables(), self.capabilities.get());
        let qp = tables.qps.open(id)?;
        let from = qp.planned_state();
        let to = checks::transition(&card, &tables.ports, &qp.setup.spec, from, transition)?;
        qp.queue_transition(transition, to)?;
        tables.schedule_qp(id);
        Ok(())
    }

    fn qp_state(&self, qp: Id<Qp>) -> Result<QpState, Error> {
        Ok(self.tables().qps.open(qp)?.state)
    }

    fn close_qp(&self, qp: Handle<Qp>) {
        self.tables().close_qp(qp.id());
    }

    /// Cards pick a group's packets by their GID alone.
    fn attach(&self, qp: Id<Qp>, group: Gid, _: Lid) -> Result<(), Error> {
        let tables = &mut *self.tables();
        match tables.qps.open(qp)?.setup.spec.kind {
            _ if !group.is_multicast() => Err(Error::Invalid("multicast GID")),
            QpKind::Datagram | QpKind::Ipoib => tables.groups.attach(qp, group),
            _ => Err(Error::Invalid(
                "queue pair: only a datagram one can join a group",
            )),
        }
    }

    fn detach(&self, qp: Id<Qp>, group: Gid, _: Lid) {
        self.tables().groups.detach(qp, Some(group));
    }
}
