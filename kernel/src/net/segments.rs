//! TCP in the DPC: segments to their connections, each connection's turn to send, and its end.

use core::net::SocketAddr;

use ironband_hca::{Id, Instant};
use smoltcp::phy::{ChecksumCapabilities, Device, TxToken};
use smoltcp::socket::tcp::State;
use smoltcp::wire::{TcpControl, TcpPacket, TcpRepr, TcpSeqNumber};

use super::guard::tcp::Guarded;
use super::ingress::{Arrival, Header};
use super::lifetime::Expiry;
use super::services::Service;
use super::table::{Holder, Key, Open};
use super::{Error, Net, smoltcp_time};

impl<'m> Net<'m> {
    fn guarded(&mut self, id: Id<Open>, now: Instant) -> Option<Guarded<'_, 'm>> {
        let entry = self.table.entries.get_mut(id)?;
        Guarded::new(&mut self.interface, self.scratch, entry, now)
    }

    /// `None` for a malformed segment.
    pub(super) fn on_tcp(
        &mut self,
        header: &Header<'_>,
        arrival: &mut Arrival<'_, impl TxToken>,
    ) -> Option<()> {
        let (from, to) = (header.source.into(), header.destination.into());
        let tcp = TcpPacket::new_checked(header.payload).ok()?;
        let segment = TcpRepr::parse(&tcp, &from, &to, &ChecksumCapabilities::ignored()).ok()?;
        let local = SocketAddr::new(header.destination, segment.dst_port);
        let peer = SocketAddr::new(header.source, segment.src_port);
        let is_syn = segment.control == TcpControl::Syn && segment.ack_number.is_none();
        let (found, now) = (self.table.find(&Key::Tcp { local, peer }), arrival.now);
        let Some((id, mut tcp)) = found.and_then(|id| Some((id, self.guarded(id, now)?))) else {
            if is_syn {
                let number = self.secret.choose(local, peer, now);
                return self.admit(local, peer, &segment, number, arrival);
            }
            self.counters.drop_tcp_no_socket += 1;
            self.leave_to_interface(arrival);
            return Some(());
        };
        let before = tcp.state();
        if is_syn
            && before == State::TimeWait
            && let Some(number) = tcp.entry.sequences.successor(&segment)
        {
            self.end(id, None);
            return self.admit(local, peer, &segment, number, arrival);
        }
        let heard = tcp.receive(arrival.packet, &segment, &mut arrival.reply);
        tcp.entry.on_heard(heard, now);
        if tcp.state() != State::Closed {
            self.table.wake(id);
            self.table.schedule(id);
            return Some(());
        }
        let failure = match before {
            _ if segment.control != TcpControl::Rst => None,
            State::TimeWait => None,
            State::SynSent => Some(Error::Refused),
            _ => Some(Error::Reset),
        };
        self.counters.tcp_reset_by_peer += u64::from(failure.is_some());
        self.end(id, failure);
        Some(())
    }

    /// Gives a SYN a socket, if its port is open. `number` is for our own SYN.
    fn admit(
        &mut self,
        local: SocketAddr,
        peer: SocketAddr,
        syn: &TcpRepr<'_>,
        number: TcpSeqNumber,
        arrival: &mut Arrival<'_, impl TxToken>,
    ) -> Option<()> {
        if self.is_broadcast(peer.ip()) {
            return None;
        }
        let (port, now) = (local.port(), arrival.now);
        let service = Service::on_port(port, self.services).filter(|_| !self.stopped);
        let holder = service.map(Holder::Service).or_else(|| {
            let mut listeners = self.table.listeners.iter();
            listeners
                .find(|(_, listener)| listener.port == port)
                .map(|(id, _)| Holder::Listener(id))
        });
        let Some(holder) = holder else {
            self.counters.drop_tcp_no_socket += 1;
            self.leave_to_interface(arrival);
            return Some(());
        };
        // With no answer the peer tries again, by when there may be room.
        if !self.make_room_for_tcp(holder, now, &mut arrival.reply) {
            self.counters.drop_tcp_pool_full += 1;
            return Some(());
        }
        let key = Key::Tcp { local, peer };
        let (id, socket) = self.table.open(key, holder, &self.timeouts, now).ok()?;
        let listening = socket.tcp().listen(port);
        assert!(
            listening.is_ok(),
            "a spare socket is closed, and a listener has a port"
        );
        let mut tcp = self.guarded(id, now)?;
        tcp.accept(arrival.packet, syn, number);
        if tcp.state() != State::SynReceived {
            self.end(id, None);
            return None;
        }
        self.counters.tcp_incoming += 1;
        self.table.schedule(id);
        Some(())
    }

    /// Gives a connection its turn, and says when it needs the next.
    pub(super) fn run_tcp(
        &mut self,
        id: Id<Open>,
        now: Instant,
        device: &mut impl Device,
        budget: &mut usize,
    ) -> Option<Instant> {
        let (entry, time) = (self.table.entries.get_mut(id)?, smoltcp_time(now));
        let mut tcp = Guarded::new(&mut self.interface, self.scratch, entry, now)?;
        if tcp.has_lost_its_address() {
            let failure = (tcp.state() != State::TimeWait).then_some(Error::NoAddress);
            self.end(id, failure);
            return None;
        }
        match tcp.entry.holder {
            Holder::Service(service) => service.serve_tcp(tcp.entry, &mut self.counters),
            // A peer whose data nobody will read is told so (RFC 2525, section 2.17).
            Holder::Closing
                if tcp.entry.socket.tcp().can_recv()
                    || tcp.entry.failure.is_some()
                    || matches!(tcp.state(), State::SynSent | State::SynReceived) =>
            {
                self.reset(id, None, now, &mut device.transmit(time));
                return None;
            }
            _ => {}
        }

        tcp.entry.update_wait(now);
        match tcp.entry.expiry(&self.timeouts) {
            Some((at, Expiry::TimedOut)) if at <= now => {
                let failure = tcp.entry.liveness.soft_error.or(Some(Error::TimedOut));
                self.counters.tcp_timed_out += 1;
                self.reset(id, failure, now, &mut device.transmit(time));
                return None;
            }
            Some((at, Expiry::Quietly)) if at <= now => {
                self.end(id, None);
                return None;
            }
            _ => {}
        }

        if tcp.loss_due().is_some_and(|due| due <= now) {
            tcp.repair_loss(&mut device.transmit(time));
        }
        let mut send = |tcp: &mut Guarded<'_, '_>| {
            while *budget > 0 && tcp.send_one(&mut device.transmit(time)) {
                *budget -= 1;
            }
        };
        send(&mut tcp);
        if tcp.restart_if_stalled() {
            send(&mut tcp);
            // If the link is still full, the retransmission has been forgotten again.
            tcp.restart_if_stalled();
        }
        if tcp.time_wait_is_over() {
            self.end(id, None);
            return None;
        }
        tcp.end_turn();
        tcp.entry.update_wait(now);

        let fin_is_forgotten = tcp.has_forgotten_its_fin();
        let mut probe_due = tcp.entry.probe_due(&self.timeouts, fin_is_forgotten);
        if probe_due.is_some_and(|due| due <= now) {
            tcp.probe(&mut device.transmit(time));
            tcp.entry.liveness.on_probe(now);
            probe_due = tcp.entry.probe_due(&self.timeouts, fin_is_forgotten);
        }
        let expiry = tcp.entry.expiry(&self.timeouts).map(|(at, _)| at);
        let all = [tcp.due(), tcp.loss_due(), probe_due, expiry];
        all.into_iter().fold(None, Instant::earliest)
    }

    /// Ends a connection, and tells the peer if `token` allows.
    pub(super) fn reset(
        &mut self,
        id: Id<Open>,
        failure: Option<Error>,
        now: Instant,
        token: &mut Option<impl TxToken>,
    ) {
        if let Some(mut tcp) = self.guarded(id, now) {
            tcp.reset(token);
        }
        self.end(id, failure);
    }

    /// Ends a connection, and sends nothing. An application that holds it, or has yet to accept
    /// it, can still read what had arrived, and then learns of `failure`.
    pub(super) fn end(&mut self, id: Id<Open>, failure: Option<Error>) {
        let Some(entry) = self.table.entries.get_mut(id) else {
            return;
        };
        let has_news = entry.socket.tcp().can_recv() || entry.sequences.peer_has_finished();
        match entry.holder {
            Holder::Listener(_) if !has_news => {}
            Holder::Client(_) | Holder::Listener(_) => {
                entry.socket.tcp().abort();
                entry.failure = failure;
                self.table.wake(id);
                return self.table.forget_key(id);
            }
            Holder::Closing if entry.failure.is_none() => {
                self.counters.tcp_undelivered_bytes += entry.socket.tcp_send_queue() as u64;
            }
            Holder::Closing | Holder::Service(_) => {}
        }
        self.table.release(id);
    }
}
