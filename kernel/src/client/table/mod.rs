//! What each client has opened on the card. The DPC and tasks both use it; nothing here waits.
//! Each change wakes the tasks that wait for its object.
//!
//! A slot is freed only when the driver has said that the card holds nothing of it. Each kind of
//! slot has a table of its own; [`Table`] holds them all, and makes the changes that span several.

mod clients;
mod endpoints;
mod regions;
mod shared;
mod tags;
mod unread;

use ironband_cm::{Management, Subject};
use ironband_hca::ib::AddressVector;
use ironband_hca::verbs::{Access, Ah, Event, Mr, Tag, Verbs};
use ironband_hca::{Arena, Buffer, Id, OutOfMemory, Usage};

use super::error::{Error, Failed};
use super::waiters::{Side, Waiters};
use crate::Limits;
pub(super) use clients::ClientSlot;
use clients::Clients;
use endpoints::Endpoints;
pub(super) use endpoints::{Cqs, EndpointSlot, EndpointSpec, Opened};
pub(super) use regions::RegionSlot;
use regions::Regions;
pub(super) use shared::SharedCq;
pub(super) use tags::Kind;
use tags::id_of;

pub(crate) struct Table<'m> {
    waiters: &'m Waiters<'m>,
    pub(super) clients: Clients<'m>,
    pub(super) endpoints: Endpoints<'m>,
    pub(super) regions: Regions<'m>,
}

impl<'m> Table<'m> {
    pub(crate) fn new(
        arena: &mut Arena<'m>,
        verbs: &'m dyn Verbs<'m>,
        waiters: &'m Waiters<'m>,
        limits: &Limits,
    ) -> Result<Self, OutOfMemory> {
        Ok(Self {
            waiters,
            clients: Clients::new(arena, verbs, waiters, limits.clients)?,
            endpoints: Endpoints::new(arena, verbs, waiters, limits)?,
            regions: Regions::new(arena, verbs, waiters, limits.regions)?,
        })
    }

    pub(crate) fn census(&self, each: &mut dyn FnMut(Usage)) {
        each(self.clients.usage());
        self.endpoints.census(each);
        each(self.regions.usage());
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.clients.usage().used == 0
    }

    pub(crate) fn on_event(&mut self, event: &Event) {
        match *event {
            // The driver has forgotten every object. Open slots stay, to tell their handles why.
            Event::DeviceLost(_) => {
                self.clients.on_card_lost();
                self.endpoints.on_card_lost(&mut self.clients);
                self.regions.on_card_lost(&mut self.clients);
            }
            Event::PortChanged { changes, .. } if changes.pkeys => {
                self.endpoints.check_partitions()
            }
            Event::Completions(tag) => self.on_completions(tag),
            Event::QueueFailed(tag)
            | Event::Qp(tag, _)
            | Event::MrReady(tag, _)
            | Event::MrRevoked(tag)
            | Event::Closed(tag) => self.on_object_event(tag, event),
            _ => {}
        }
    }

    /// An armed CQ has entries.
    #[inline]
    pub(crate) fn on_completions(&mut self, tag: Tag) {
        let endpoints = &mut self.endpoints;
        match Kind::of(tag) {
            Some(Kind::SendCq) => endpoints.on_completions(id_of(tag), Side::Send),
            Some(Kind::ReceiveCq) => endpoints.on_completions(id_of(tag), Side::Receive),
            Some(Kind::SharedCq) => _ = endpoints.shared.on_completions(id_of(tag)),
            _ => {}
        }
    }

    fn on_object_event(&mut self, tag: Tag, event: &Event) {
        let (clients, endpoints) = (&mut self.clients, &mut self.endpoints);
        let Some(kind) = Kind::of(tag) else {
            return;
        };
        match kind {
            Kind::Qp | Kind::SendCq | Kind::ReceiveCq => {
                endpoints.on_event(clients, id_of(tag), event)
            }
            Kind::SharedCq => endpoints.on_shared_event(clients, id_of(tag), event),
            Kind::Region => self.regions.on_event(clients, id_of(tag), event),
        }
    }

    /// Wakes the tasks whose management objects have changed. Call it when that layer has worked.
    pub(crate) fn take_notices(&self, management: &mut Management<'m>) {
        for (_, owner) in self.clients.all_open() {
            while let Some(notice) = management.next_notice(owner) {
                self.waiters.of_subject(notice.subject).wake_all();
                if let Subject::Connection(cep) = notice.subject {
                    self.endpoints.on_notice(cep);
                }
            }
        }
        self.waiters.management_work.wake_all();
    }

    /// Closes a retired client's endpoints and shared CQs, then its regions, then its protection
    /// domain.
    pub(super) fn close_client(&mut self, client: Id<ClientSlot>) {
        self.endpoints.close_all(&mut self.clients, client);
        self.regions.close_all(&mut self.clients, client);
        self.clients.free_if_done(client);
    }

    /// For a move to another card: ends a client's objects as the loss of this one would.
    pub(super) fn abandon(&mut self, client: Id<ClientSlot>, management: &mut Management<'_>) {
        self.endpoints.abandon(client, management);
        self.regions.abandon(client);
    }

    pub(super) fn open_shared(
        &mut self,
        client: Id<ClientSlot>,
        entries: u32,
    ) -> Result<Id<SharedCq>, Error> {
        self.endpoints
            .shared
            .open(&mut self.clients, client, entries)
    }

    pub(super) fn close_shared(&mut self, id: Id<SharedCq>) {
        self.endpoints.shared.close(&mut self.clients, id);
    }

    pub(super) fn open_endpoint(&mut self, spec: &EndpointSpec) -> Result<Opened<'m>, Error> {
        self.endpoints.open(&mut self.clients, spec)
    }

    pub(super) fn address(
        &mut self,
        id: Id<EndpointSlot>,
        vector: &AddressVector,
    ) -> Result<Id<Ah>, Error> {
        self.endpoints.address(&mut self.clients, id, vector)
    }

    pub(super) fn close_endpoint(&mut self, id: Id<EndpointSlot>) {
        self.endpoints.close(&mut self.clients, id);
    }

    pub(super) fn open_region(
        &mut self,
        client: Id<ClientSlot>,
        buffer: Buffer<'m>,
        access: Access,
    ) -> Result<(Id<RegionSlot>, Id<Mr>), Failed<'m>> {
        self.regions.open(&mut self.clients, client, buffer, access)
    }

    pub(super) fn take_revoked(&mut self, id: Id<RegionSlot>) -> Result<Option<Buffer<'m>>, Error> {
        self.regions.take_revoked(&mut self.clients, id)
    }

    pub(super) fn close_region(&mut self, id: Id<RegionSlot>) {
        self.regions.close(&mut self.clients, id);
    }
}
