//! The life of a connection's or a datagram endpoint's QP, as a task sees it: its number, its
//! state, why it has ended, and its close.

use core::cell::Cell;

use ironband_cm::LocalQp;
use ironband_hca::ib::{Port, Qpn};
use ironband_hca::verbs::{self, Access, Event, Qp, QpEvent, QpState, Status, Transition};
use ironband_hca::{Duration, Id, Instant};

use super::table::{EndpointSlot, Kind};
use super::waiters::EndpointWaiters;
use super::{Error, Scope};

/// Owns an endpoint's slot, and marks it as closing when dropped.
pub(super) struct Endpoint<'m> {
    pub scope: Scope<'m>,
    pub id: Id<EndpointSlot>,
    pub port: Port,
    pub waiters: &'m EndpointWaiters,
    qp: Id<Qp>,
    /// From then on, a completion is news to the keepalive.
    note_traffic_at: Cell<Instant>,
}

impl<'m> Endpoint<'m> {
    pub fn new(scope: Scope<'m>, id: Id<EndpointSlot>, qp: Id<Qp>, port: Port) -> Self {
        Self {
            scope,
            id,
            port,
            waiters: scope.waiters().endpoints.of(id),
            qp,
            note_traffic_at: Cell::new(Instant::NEVER),
        }
    }

    /// Reads or changes the slot, unless it is closed or its card was lost.
    pub fn with<T>(&self, use_slot: impl FnOnce(&mut EndpointSlot) -> T) -> Result<T, Error> {
        self.scope.table().endpoints.get(self.id).map(use_slot)
    }

    /// Fails if it is closed or its card was lost.
    pub fn check_open(&self) -> Result<(), Error> {
        self.with(|_| ())
    }

    /// Waits until the card has created the QP, or has refused to.
    pub async fn number(&self) -> Result<Qpn, Error> {
        let created = || {
            self.with(|slot| slot.qpn)
                .unwrap_or_else(|gone| Some(Err(gone)))
        };
        self.scope.task.wait(&self.waiters.state, created).await
    }

    /// The QP as the connection manager needs it, once it has its number.
    pub async fn local_qp(&self, access: Access) -> Result<LocalQp, Error> {
        Ok(LocalQp {
            id: self.qp,
            qpn: self.number().await?,
            tag: Kind::Qp.tag(self.id),
            access,
            shared_receives: false,
        })
    }

    pub fn qp_state(&self) -> Result<QpState, verbs::Error> {
        self.scope.link.card.verbs.qp_state(self.qp)
    }

    pub fn modify_qp(&self, transition: &Transition) -> Result<(), verbs::Error> {
        self.scope.link.card.verbs.modify_qp(self.qp, transition)
    }

    /// For a QP whose transitions to that state have been queued.
    pub async fn until_ready_to_send(&self) -> Result<(), Error> {
        let ready = || match (self.ended(), self.qp_state()) {
            (Some(error), _) => Some(Err(error)),
            (None, Err(error)) => Some(Err(error.into())),
            (None, Ok(QpState::Error)) => Some(Err(Error::Broken)),
            (None, Ok(state)) => (state == QpState::ReadyToSend).then_some(Ok(())),
        };
        self.scope.task.wait(&self.waiters.state, ready).await
    }

    /// Disconnects a QP that no connection manager watches, and waits until the card has stopped it.
    pub async fn stop(&self) -> Result<(), Error> {
        self.notice_failure();
        self.with(|slot| _ = slot.broken.get_or_insert(Error::Disconnected))?;
        if self.qp_state() != Ok(QpState::Error) {
            self.modify_qp(&Transition::Error)?;
        }
        let is_running = || self.qp_state().is_ok_and(|state| state != QpState::Error);
        let stopped = || (self.check_open().is_err() || !is_running()).then_some(Ok(()));
        self.scope.task.wait(&self.waiters.state, stopped).await
    }

    /// Waits for a state of the connection that it is tied to, or of its own: a lost card ends the
    /// endpoint at once, while a disconnect goes on with no notice.
    pub fn until<T>(
        &self,
        status: impl FnMut(&mut ironband_cm::Management<'m>) -> Result<Option<T>, Error>,
    ) -> impl Future<Output = Result<T, Error>> {
        self.scope.until_in(&self.waiters.state, status)
    }

    /// Ties it to a connection that has just been started or accepted.
    pub fn bind(
        &self,
        cep: Id<ironband_cm::Connection>,
        peer_timeout: Option<Duration>,
    ) -> Result<(), Error> {
        self.scope.table().endpoints.bind(self.id, cep)?;
        if let Some(timeout) = peer_timeout {
            self.scope.management().keep_alive(cep, timeout)?;
            self.note_traffic_at.set(Instant::ZERO);
        }
        Ok(())
    }

    /// A completion shows that the peer is there.
    #[inline]
    pub fn note_traffic(&self) {
        if self.scope.task.now() >= self.note_traffic_at.get() {
            self.tell_keepalive();
        }
    }

    #[cold]
    fn tell_keepalive(&self) {
        if let Ok(Some(cep)) = self.with(|slot| slot.cep) {
            self.note_traffic_at
                .set(self.scope.management().note_traffic(cep));
        }
    }

    /// Why no more messages will pass, if none will.
    pub fn ended(&self) -> Option<Error> {
        self.notice_failure();
        let (cep, broken) = match self.with(|slot| (slot.cep, slot.broken)) {
            Ok(state) => state,
            Err(gone) => return Some(gone),
        };
        let status = cep.map(|cep| self.scope.management().connection_status(cep));
        match status {
            Some(Ok(status)) => status.end().map(Error::from).or(broken),
            Some(Err(error)) => Some(error.into()),
            None => broken,
        }
    }

    /// A request that fails on a connection stops its QP, and the card says so only in completions.
    /// The connection manager has to hear of it, to end the connection and tell the peer.
    pub fn notice_failure(&self) {
        if self.qp_state() == Ok(QpState::Error)
            && self.with(|slot| slot.broken.is_none()) == Ok(true)
        {
            self.report_failure();
        }
    }

    pub fn report_failure(&self) {
        let event = Event::Qp(Kind::Qp.tag(self.id), QpEvent::Failed);
        self.scope.table().on_event(&event);
        self.scope
            .manage(|management| management.on_event(&event, self.scope.task.now()));
    }

    /// Prefers the endpoint's own account of a failure to the driver's.
    #[cold]
    pub fn explain(&self, error: impl Into<Error>) -> Error {
        self.ended().unwrap_or(error.into())
    }

    /// The error for a request that has failed.
    pub fn explain_status(&self, status: Status) -> Error {
        match status {
            Status::Flushed => self.explain(Error::Broken),
            _ => Error::Completion(status),
        }
    }

    /// Waits until the card holds nothing of it.
    pub async fn close(self) {
        let (scope, id, waiters) = (self.scope, self.id, self.waiters);
        drop(self);
        let freed = || (!scope.table().endpoints.contains(id)).then_some(());
        scope.task.wait(&waiters.state, freed).await;
    }
}

impl Drop for Endpoint<'_> {
    fn drop(&mut self) {
        self.scope.table().close_endpoint(self.id);
    }
}
