//! QP0 and QP1 of every port: opens them, keeps them running, and tracks the sends that they hold.
//!
//! Each has its own completion queue, and QP0 its own buffers, so a flood on QP1 takes nothing from
//! subnet management. A QP that fails is closed and built again.
//!
//! Where QP1 sends only under the P_Key in slot 0, a MAD for another slot leaves by a sender: a QP that
//! is opened for that slot when it is first needed, and kept until a further slot needs its place.

use heapless::vec::VecView;
use ironband_hca::ib::{AddressVector, GRH_LEN, MAD_LEN, Mtu, Port, Qpn, Rate};
use ironband_hca::verbs::{
    self, Ah, Completion, Done, Event, MadOrigin, Operation, Pd, PortState, QpEvent, Source,
    Status, Verbs,
};
use ironband_hca::{
    Arena, Buffer, BufferPool, BufferQueue, Handle, Id, Instant, OutOfMemory, Platform, Pool,
    PoolFull, Usage,
};

use super::address::{MadAddress, find_pkey};
use super::qp::{MadQp, MadQpId};
use crate::counters::Counters;
use crate::error::Error;
use crate::limits::{
    GSI_REQUESTS_MAX, Limits, QPS_PER_PORT, SENDER_RECEIVE_DEPTH, SENDERS, SENDS_PER_PORT,
    SMI_RECEIVE_DEPTH, SMI_REQUESTS_MAX,
};
use crate::wire::mad::{Mad, capability, padded};

/// Anyone can send a datagram this long, and the card stops a QP whose receive is too short.
const RECEIVE_LEN: usize = GRH_LEN + Mtu::B4096.bytes();

/// What has arrived, which may be anything but a MAD.
pub(crate) struct Datagram<'m> {
    pub origin: MadOrigin,
    pub buffer: Buffer<'m>,
}

/// What a completion means to the layer above. `T` is its ticket for a send.
pub(crate) enum Outcome<'m, T> {
    Received(Datagram<'m>),
    Sent(T),
    /// The card gave the MAD back unsent, and it can be posted again.
    Flushed(T),
    Failed(T),
}

/// A MAD that the card holds.
struct Posted<T> {
    qp: MadQpId,
    ah: Handle<Ah>,
    operation: Operation,
    ticket: T,
}

pub(crate) struct Transport<'m, T> {
    verbs: &'m dyn Verbs<'m>,
    pd: Option<Handle<Pd>>,
    qps: &'m mut [MadQp<'m>],
    posted: Pool<'m, Posted<T>>,
    send_buffers: &'m BufferPool<'m>,
    smi_buffers: &'m BufferPool<'m>,
    gsi_buffers: &'m BufferPool<'m>,
    /// Only on a card that has senders.
    sender_buffers: Option<&'m BufferPool<'m>>,
    stopped: bool,
}

impl<'m, T> Transport<'m, T> {
    pub fn new(
        arena: &mut Arena<'m>,
        platform: &'m dyn Platform,
        verbs: &'m dyn Verbs<'m>,
        limits: &Limits,
    ) -> Result<Self, OutOfMemory> {
        let (ports, gsi_depth) = (usize::from(verbs.ports_max()), limits.mad_receives());
        let posted = Pool::new(arena, "posted MADs", ports * SENDS_PER_PORT)?;
        let mut buffers = |name, count, len| BufferPool::new(arena, platform, name, count, len);
        // A request keeps its buffer while the card's own agent works on it.
        let smi_count = ports * SMI_RECEIVE_DEPTH + SMI_REQUESTS_MAX;
        let gsi_count = ports * gsi_depth + GSI_REQUESTS_MAX;
        let send_buffers = buffers("MAD send buffers", posted.capacity(), MAD_LEN)?;
        let smi_buffers = buffers("QP0 receive buffers", smi_count, RECEIVE_LEN)?;
        let gsi_buffers = buffers("QP1 receive buffers", gsi_count, RECEIVE_LEN)?;
        let senders = if verbs.has_pkey_per_qp() { SENDERS } else { 0 };
        let sender_count = senders * SENDER_RECEIVE_DEPTH;
        let sender_buffers = (senders != 0)
            .then(|| buffers("MAD sender receive buffers", sender_count, RECEIVE_LEN))
            .transpose()?;
        let first_sender = ports * QPS_PER_PORT;
        let qps = arena.slice("MAD queue pairs", first_sender + senders, |index| {
            match (sender_buffers, MadQpId::at(index)) {
                (Some(buffers), _) if index >= first_sender => {
                    MadQp::new(MadQpId::sender(index), verbs, buffers, SENDER_RECEIVE_DEPTH)
                }
                (_, id) if id.is_smi() => MadQp::new(id, verbs, smi_buffers, SMI_RECEIVE_DEPTH),
                (_, id) => MadQp::new(id, verbs, gsi_buffers, gsi_depth),
            }
        })?;
        Ok(Self {
            verbs,
            pd: None,
            qps,
            posted,
            send_buffers,
            smi_buffers,
            gsi_buffers,
            sender_buffers,
            stopped: false,
        })
    }

    fn first_sender(&self) -> usize {
        self.qps.len() - self.sender_buffers.map_or(0, |_| SENDERS)
    }

    /// The QPs that have a queue of MADs: all but the senders.
    pub fn queues(&self) -> impl Iterator<Item = MadQpId> + use<T> {
        (0..self.first_sender()).map(MadQpId::at)
    }

    fn qps(&self) -> impl Iterator<Item = MadQpId> + use<T> {
        (self.queues()).chain((self.first_sender()..self.qps.len()).map(MadQpId::sender))
    }

    /// `flushed` gets the tickets of sends whose QP has gone, and which will never complete.
    pub fn on_event(
        &mut self,
        event: &Event,
        now: Instant,
        counters: &mut Counters,
        mut flushed: impl FnMut(T),
    ) {
        match *event {
            Event::DeviceUp if !self.stopped => {
                let has_qp0 = self.verbs.info().is_some_and(|card| card.has_qp0);
                for id in self.queues().filter(|id| has_qp0 || !id.is_smi()) {
                    if self.verbs.port(id.port()).is_some() {
                        self.qps[id.index()].open_at = Some(now);
                    }
                }
            }
            Event::DeviceLost(_) => {
                for id in self.qps() {
                    self.qps[id.index()].on_device_lost();
                    self.forget_posted(id, &mut flushed);
                }
                self.close_pd();
            }
            Event::Completions(tag)
            | Event::QueueFailed(tag)
            | Event::Qp(tag, _)
            | Event::Closed(tag) => {
                let Some(qp) = MadQpId::index_in(tag).and_then(|index| self.qps.get_mut(index))
                else {
                    return;
                };
                let id = qp.id;
                match event {
                    Event::Closed(_) => {
                        qp.closing = qp.closing.saturating_sub(1);
                        if qp.closing == 0 {
                            self.forget_posted(id, &mut flushed);
                        }
                    }
                    _ if !qp.is_open() => {}
                    Event::Completions(_) => qp.must_poll = true,
                    Event::Qp(_, QpEvent::Settled(Ok(()))) => {
                        qp.on_settled();
                        self.post_held(id, &mut flushed);
                    }
                    Event::Qp(
                        _,
                        QpEvent::Created(Err(_)) | QpEvent::Settled(Err(_)) | QpEvent::Failed,
                    )
                    | Event::QueueFailed(_) => self.rebuild(id, now, counters),
                    _ => {}
                }
            }
            _ => {}
        }
    }

    /// Opens the QPs whose time has come.
    pub fn open_due(&mut self, now: Instant, counters: &mut Counters) {
        for index in 0..self.qps.len() {
            let qp = &self.qps[index];
            let (id, is_due) = (qp.id, qp.opens_at().is_some_and(|due| due <= now));
            if is_due && self.open(id).is_err() {
                self.rebuild(id, now, counters);
            }
        }
    }

    fn open(&mut self, id: MadQpId) -> Result<(), verbs::Error> {
        let qp = &mut self.qps[id.index()];
        qp.open_at = None;
        let pd = match &self.pd {
            Some(pd) => pd.id(),
            None => self.pd.insert(self.verbs.create_pd()?).id(),
        };
        qp.open(pd)?;
        if !id.is_smi() {
            self.verbs.add_port_capabilities(id.port(), capability::CM);
        }
        Ok(())
    }

    fn rebuild(&mut self, id: MadQpId, now: Instant, counters: &mut Counters) {
        counters.mad_queue_restarts += 1;
        self.qps[id.index()].rebuild(now);
    }

    /// A port is up only while it has its QP0, so building that again has the link train afresh.
    /// Unlike disabling and enabling the port, this cannot undo an operator's "link down".
    pub fn restart_link(&mut self, port: Port, now: Instant) {
        let qp = &mut self.qps[MadQpId::towards(port, Qpn::SMI).index()];
        if qp.is_open() {
            qp.close();
            qp.open_at = Some(now);
        }
    }

    fn close_pd(&mut self) {
        if let Some(pd) = self.pd.take() {
            self.verbs.close_pd(pd);
        }
    }

    fn post_held(&mut self, sender: MadQpId, flushed: &mut impl FnMut(T)) {
        while let qp = &mut self.qps[sender.index()]
            && qp.is_ready()
            && let Some(mad) = qp.held.pop()
        {
            let id = Id::from_bits(mad.cookie());
            if let Some(posted) = self.posted.get(id)
                && qp.post_send(id.to_bits(), posted.operation, mad).is_err()
                && let Some(ticket) = self.retire(id)
            {
                flushed(ticket);
            }
        }
    }

    /// The QP that sends `queue`'s MADs under the P_Key in slot `pkey_index`. It may not be open yet.
    fn find_sender(&mut self, queue: MadQpId, pkey_index: u16) -> Result<MadQpId, PoolFull> {
        let first = self.first_sender();
        let senders = &mut self.qps[first..];
        if senders.is_empty() || pkey_index == 0 {
            return Ok(queue);
        }
        if let Some(sender) = senders.iter().find(|qp| qp.pkey_index == pkey_index) {
            return Ok(sender.id);
        }
        let idle = senders.iter_mut().filter(|qp| qp.posted == 0);
        let sender = (idle.min_by_key(|qp| qp.pkey_index != 0)).ok_or(PoolFull("MAD senders"))?;
        sender.close();
        (sender.pkey_index, sender.open_at) = (pkey_index, Some(Instant::ZERO));
        Ok(sender.id)
    }

    fn forget_posted(&mut self, qp: MadQpId, flushed: &mut impl FnMut(T)) {
        self.qps[qp.index()].held = BufferQueue::new();
        for index in 0..self.posted.capacity() {
            if let Some(id) = self.posted.id_at(index)
                && self.posted.get(id).is_some_and(|posted| posted.qp == qp)
                && let Some(ticket) = self.retire(id)
            {
                flushed(ticket);
            }
        }
    }

    fn retire(&mut self, id: Id<Posted<T>>) -> Option<T> {
        let Posted { qp, ah, ticket, .. } = self.posted.remove(id)?;
        self.verbs.close_ah(ah);
        self.qps[qp.index()].posted -= 1;
        Some(ticket)
    }

    /// The first QP after `last` that may have completions.
    pub fn next_to_poll(&self, last: Option<MadQpId>) -> Option<MadQpId> {
        let mut rest = self.qps.iter().skip(last.map_or(0, |id| id.index() + 1));
        rest.find(|qp| qp.must_poll).map(|qp| qp.id)
    }

    /// Fetches a batch of completions. Give each to [`Self::complete`], and then call
    /// [`Self::post_receives`].
    pub fn poll(&mut self, id: MadQpId, into: &mut VecView<Completion<'m>>) {
        self.qps[id.index()].poll(into);
    }

    pub fn post_receives(&mut self, id: MadQpId) {
        self.qps[id.index()].post_receives();
    }

    pub fn complete(
        &mut self,
        id: MadQpId,
        completion: Completion<'m>,
        now: Instant,
        counters: &mut Counters,
    ) -> Option<Outcome<'m, T>> {
        let posted = Id::from_bits(completion.id);
        match completion.done {
            Done::Datagram { source, .. } => {
                Some(Outcome::Received(datagram(id, source, completion.buffer?)))
            }
            // A receive that fails may leave the QP running; a flush shows that it has not.
            Done::ReceiveFailed(status) => {
                if status != Status::Flushed {
                    counters.mad_dropped_malformed += 1;
                } else if self.qps[id.index()].is_open() {
                    self.rebuild(id, now, counters);
                }
                None
            }
            Done::SendFailed(Status::Flushed) => self.retire(posted).map(Outcome::Flushed),
            Done::SendFailed(_) => {
                let ticket = self.retire(posted)?;
                if self.qps[id.index()].resume().is_err() {
                    self.rebuild(id, now, counters);
                }
                Some(Outcome::Failed(ticket))
            }
            _ => self.retire(posted).map(Outcome::Sent),
        }
    }

    pub fn has_room(&self, id: MadQpId) -> bool {
        let senders = self.qps[self.first_sender()..].iter();
        let elsewhere = senders.filter(|_| !id.is_smi()).map(|qp| qp.posted);
        // The next MAD may be for a further partition, which takes an idle sender's place.
        let all_busy = elsewhere.clone().min().is_some_and(|least| least != 0);
        !all_busy && self.qps[id.index()].has_room(elsewhere.sum())
    }

    /// Unless this fails, `ticket` comes back once: in an [`Outcome`], or from [`Self::on_event`].
    pub fn post(&mut self, port: Port, to: &MadAddress, mad: &Mad, ticket: T) -> Result<(), Error> {
        let qp = MadQpId::towards(port, to.qpn);
        let (pkey_index, global) = if qp.is_smi() {
            (0, to.global)
        } else {
            // A port that the subnet manager has not reached may sit on a send until it has.
            let info = self
                .verbs
                .port(port)
                .filter(|info| info.state >= PortState::Armed)
                .ok_or(Error::PortDown(port))?;
            let (index, _) =
                find_pkey(self.verbs, port, to.pkey).ok_or(Error::NoPartition(to.pkey))?;
            (index, to.route_from(&info)?)
        };
        let pd = self.pd.as_ref().ok_or(Error::Closed)?;
        let (pd, qp) = (pd.id(), self.find_sender(qp, pkey_index)?);
        let id = self.posted.vacant()?;
        let mut buffer = self.send_buffers.take()?;
        buffer.set_len(MAD_LEN);
        buffer.copy_from_slice(mad);
        let vector = AddressVector {
            port,
            port_guid: None,
            dlid: to.lid,
            sl: to.sl,
            source_path_bits: to.source_path_bits,
            rate: Rate::default(),
            global,
        };
        let ah = self.verbs.create_ah(pd, &vector)?;
        let operation = Operation::Datagram {
            ah: ah.id(),
            qpn: to.qpn,
            qkey: to.qkey,
            pkey_index,
        };
        self.posted.insert(Posted {
            qp,
            ah,
            operation,
            ticket,
        })?;
        let qp = &mut self.qps[qp.index()];
        qp.posted += 1;
        if qp.id.is_sender() && !qp.is_ready() {
            buffer.set_cookie(id.to_bits());
            qp.held.push(buffer);
            return Ok(());
        }
        qp.post_send(id.to_bits(), operation, buffer)
            .map_err(|error| {
                self.retire(id);
                error.into()
            })
    }

    /// One of the buffers that QP0 sets aside for requests at the card's agent, a MAD long.
    pub fn take_smp_buffer(&self) -> Option<Buffer<'m>> {
        let mut buffer = self.smi_buffers.take().ok()?;
        buffer.set_len(MAD_LEN);
        Some(buffer)
    }

    /// When there is next a QP to poll or to open.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let due = |qp: &MadQp| qp.must_poll.then_some(now).or(qp.opens_at());
        self.qps.iter().filter_map(due).min()
    }

    pub fn holds_sends(&self) -> bool {
        !self.posted.is_empty()
    }

    /// Closes every QP for good.
    pub fn stop(&mut self) {
        self.stopped = true;
        self.qps.iter_mut().for_each(MadQp::close);
        for id in self.qps() {
            if self.qps[id.index()].closing == 0 {
                self.forget_posted(id, &mut drop);
            }
        }
        self.close_pd();
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped && self.qps.iter().all(|qp| qp.closing == 0)
    }

    pub fn census(&self, each: &mut dyn FnMut(Usage)) {
        each(self.posted.usage());
        let pools = [self.send_buffers, self.smi_buffers, self.gsi_buffers];
        for pool in pools.into_iter().chain(self.sender_buffers) {
            each(pool.usage());
        }
    }
}

/// A global route header lies just before the buffer's window.
fn datagram(qp: MadQpId, source: Source, mut buffer: Buffer<'_>) -> Datagram<'_> {
    let grh = source.has_grh.then(|| {
        buffer.retreat(GRH_LEN);
        let grh = padded(&buffer);
        buffer.advance(GRH_LEN);
        grh
    });
    let origin = MadOrigin {
        source,
        smi: qp.is_smi(),
        grh,
    };
    Datagram { origin, buffer }
}
