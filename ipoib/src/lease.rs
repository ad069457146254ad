//! Runs the DHCP client on the link, and applies its lease.

use ironband_hca::Instant;
use ironband_hca::ib::Gid;

use crate::dhcp::Client;
use crate::wire::EtherType;
use crate::wire::dhcp::Reply;
use crate::{ClientId, Ipoib};

impl Ipoib<'_> {
    /// The link has come up on the port that has `gid`.
    pub(crate) fn start_dhcp(&mut self, gid: Gid) {
        if self.config.ipv4.is_some() {
            return;
        }
        let id = self
            .config
            .client_id
            .unwrap_or_else(|| ClientId::of_port(gid));
        match &mut self.dhcp {
            Some(client) if *client.id() == id => client.link_returned(self.now),
            _ => self.dhcp = Some(Client::new(id, self.now)),
        }
        self.run_dhcp();
    }

    #[inline]
    pub(crate) fn dhcp_deadline(&self) -> Option<Instant> {
        self.dhcp
            .as_ref()
            .filter(|_| self.carrier.is_some())
            .map(Client::deadline)
    }

    pub(crate) fn run_dhcp(&mut self) {
        let Some(client) = &mut self.dhcp else { return };
        let packet = client
            .poll(self.now, &mut self.random)
            .map(|request| request.emit(client.id()));
        self.apply_lease();
        if let Some(frame) = packet.and_then(|packet| self.frame_of(EtherType::IPV4, &packet)) {
            self.send_ip(frame);
        }
    }

    pub(crate) fn on_dhcp(&mut self, message: &[u8]) {
        let reply = Reply::parse(message).zip(self.dhcp.as_mut());
        match reply.is_some_and(|(reply, client)| client.on_reply(&reply, self.now)) {
            true => self.apply_lease(),
            false => self.counters.rx_drop_dhcp += 1,
        }
    }

    fn apply_lease(&mut self) {
        let (old, lease) = (self.addresses, self.dhcp.as_ref().and_then(Client::lease));
        self.addresses.ipv4 = lease.map(|lease| lease.address);
        self.addresses.gateway = self.config.gateway.or(lease.and_then(|lease| lease.router));
        if self.addresses != old {
            self.shortcut = None;
            self.generation = self.generation.wrapping_add(1);
        }
        if self.addresses.ipv4.is_some() && self.addresses.ipv4 != old.ipv4 {
            self.counters.leases += 1;
            self.announce_twice();
        }
    }
}
