//! Unreliable datagram endpoints, and finding them by SIDR.

use core::net::SocketAddr;

use ironband_cm::{ConnectionStatus, Listen, Management, Offer, RDMA_UDP_QKEY, ServiceId, Subject};
use ironband_hca::ib::{AddressVector, GRH_LEN, GlobalRoute, Guid, Pkey, Qkey, Qpn, Rate};
use ironband_hca::verbs::{Access, Done, Operation, QpKind, QpState, Transition};
use ironband_hca::{Buffer, Id, RawBuffer, verbs};

use super::queues::Queues;
use super::turns::Turns;
use super::{Client, Error, Failed, Options, Owned};

/// Where a datagram goes, from the port at which it was learnt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    pub vector: AddressVector,
    pub qpn: Qpn,
    pub qkey: Qkey,
}

/// What a receive brought.
#[derive(Debug)]
#[non_exhaustive]
pub struct Datagram<'m> {
    /// The buffer that was posted, holding the payload. The [`DatagramEndpoint::HEADROOM`] before
    /// it holds the global route header, or zeros if none came.
    pub buffer: Buffer<'m>,
    /// For a reply, if the sender uses the same Q_Key.
    pub sender: Destination,
}

/// A UD queue pair in the interface's partition. From [`Client::datagram_endpoint`].
///
/// A datagram holds at most one MTU of the path, and may be lost.
pub struct DatagramEndpoint<'m> {
    published: Option<(u16, Owned<'m, ironband_cm::Listener>)>,
    queues: Queues<'m>,
    turns: Turns,
    owner: Id<ironband_cm::Client>,
    qpn: Qpn,
    qkey: Qkey,
    pkey: Pkey,
    port_guid: Guid,
    /// For the longest datagram that the port can take.
    room_min: usize,
}

impl<'m> Client<'m> {
    /// An endpoint with the Q_Key that RDMA-CM's UDP port space uses.
    ///
    /// # Errors
    /// [`Error::NotReady`], a full pool, options beyond the card's limits, or a refusal by the card.
    pub async fn datagram_endpoint(
        &self,
        options: &Options,
    ) -> Result<DatagramEndpoint<'m>, Error> {
        self.datagram_endpoint_with(RDMA_UDP_QKEY, options).await
    }

    /// Like [`Self::datagram_endpoint`], with another Q_Key.
    pub async fn datagram_endpoint_with(
        &self,
        qkey: Qkey,
        options: &Options,
    ) -> Result<DatagramEndpoint<'m>, Error> {
        let (scope, client) = self.on_card();
        let link = scope.link()?;
        let slot = scope.management().find_pkey(link.port, link.pkey);
        let (pkey_index, _) = slot.ok_or(ironband_cm::Error::NoPartition(link.pkey))?;
        let port = scope
            .link
            .card
            .verbs
            .port(link.port)
            .ok_or(Error::NotReady)?;
        let queues = Queues::open(self, QpKind::Datagram, options, None)?;
        queues
            .endpoint
            .with(|slot| slot.partition = Some((link.port, pkey_index, link.pkey)))?;
        let init = Transition::Init {
            pkey_index,
            qkey,
            access: Access::NONE,
        };
        for step in [
            init,
            Transition::ReadyToReceive(None),
            Transition::ReadyToSend(None),
        ] {
            queues.endpoint.modify_qp(&step)?;
        }
        let qpn = queues.endpoint.number().await?;
        queues.endpoint.until_ready_to_send().await?;
        Ok(DatagramEndpoint {
            published: None,
            queues,
            turns: Turns::default(),
            owner: client.owner,
            qpn,
            qkey,
            pkey: link.pkey,
            port_guid: port.gid.guid(),
            room_min: GRH_LEN + port.mtu_max.bytes(),
        })
    }

    /// Asks the node at `service` for the endpoint on that port of RDMA-CM's UDP space (SIDR), with
    /// up to 180 bytes of private data.
    ///
    /// # Errors
    /// [`Error::Unreachable`], [`Error::LookupRefused`] or [`Error::TimedOut`], among others.
    pub async fn look_up(
        &self,
        service: SocketAddr,
        private_data: &[u8],
    ) -> Result<Destination, Error> {
        let (scope, client) = self.on_card();
        let data = scope
            .ip_header(service.ip(), client.slot.index())?
            .emit(private_data)?;
        let id = ServiceId::udp(service.port());
        let path = scope.route(client.owner, service.ip(), id).await?;
        let lookup = scope.manage(|m| m.look_up_service(client.owner, &path, id, &data, 0))?;
        let lookup = scope.own(lookup, Management::close_connection);
        let answer = |management: &mut Management| match management.connection_status(lookup.id)? {
            ConnectionStatus::Resolved { qpn, qkey } => Ok(Some(Destination {
                vector: path.vector(),
                qpn,
                qkey,
            })),
            status => status.end().map_or(Ok(None), |end| Err(end.into())),
        };
        scope.until(Subject::Connection(lookup.id), answer).await
    }
}

/// The way back, from the header before `buffer`'s window. Without a header the card leaves anything
/// there, such as an earlier holder's bytes, which [`Buffer::retreat`] would show.
fn take_route(buffer: &mut Buffer<'_>, has_grh: bool) -> Option<GlobalRoute> {
    buffer.retreat(GRH_LEN);
    if !has_grh {
        buffer.iter_mut().take(GRH_LEN).for_each(|byte| *byte = 0);
    }
    let grh = buffer.first_chunk().filter(|_| has_grh);
    let route = grh.map(ironband_cm::route_back);
    buffer.advance(GRH_LEN);
    route
}

impl<'m> DatagramEndpoint<'m> {
    /// The bytes of a receive buffer that the card keeps for a route header.
    pub const HEADROOM: usize = GRH_LEN;

    /// The number that peers send to.
    pub fn qpn(&self) -> Qpn {
        self.qpn
    }

    /// Answers [`Client::look_up`] and `rdma_connect` on `port` with this endpoint, in place of any
    /// port published before. A request for another address than the node's is refused.
    ///
    /// # Errors
    /// The port is in use, or a pool is full. The earlier port then stays published.
    pub fn publish(&mut self, port: u16) -> Result<(), Error> {
        let scope = self.queues.endpoint.scope;
        self.queues.endpoint.check_open()?;
        if self.published.as_ref().is_some_and(|(old, _)| *old == port) {
            return Ok(());
        }
        let offer = Offer::Datagrams {
            qpn: self.qpn(),
            qkey: self.qkey,
            pkey: self.pkey,
        };
        let listen = Listen {
            service: ServiceId::udp(port),
            port: Some(self.queues.endpoint.port),
            offer,
        };
        let listener = scope.management().listen(self.owner, &listen, 0)?;
        (self.queues.endpoint).with(|slot| slot.published = Some(listener.id()))?;
        self.published = Some((port, scope.own(listener, Management::close_listener)));
        Ok(())
    }

    /// Gives the card a buffer for one datagram.
    ///
    /// # Errors
    /// [`Error::BufferTooSmall`] unless it has room for [`Self::HEADROOM`] and the port's largest
    /// MTU. With the default limits, `client.buffer(4096)` has.
    pub fn post_receive(&self, mut buffer: Buffer<'m>) -> Result<(), Failed<'m>> {
        buffer.clear();
        let room: usize = buffer.segments().map(|(_, _, room)| room as usize).sum();
        if room < self.room_min || buffer.room() < GRH_LEN {
            return Err(Failed {
                error: Error::BufferTooSmall(self.room_min),
                buffer: Some(buffer),
            });
        }
        self.queues.post_receive(buffer)
    }

    /// The next datagram. Dropping the future loses none.
    pub async fn receive(&self) -> Result<Datagram<'m>, Failed<'m>> {
        let (done, mut buffer) = self
            .queues
            .receive(|done, buffer| Ok((done, buffer)))
            .await?;
        let Done::Datagram { source, .. } = done else {
            return Err(Failed {
                error: Error::Broken,
                buffer: Some(buffer),
            });
        };
        let vector = AddressVector {
            port: self.queues.endpoint.port,
            port_guid: Some(self.port_guid),
            dlid: source.lid,
            sl: source.sl,
            source_path_bits: source.path_bits,
            rate: Rate::default(),
            global: take_route(&mut buffer, source.has_grh),
        };
        Ok(Datagram {
            buffer,
            sender: Destination {
                vector,
                qpn: source.qpn,
                qkey: self.qkey,
            },
        })
    }

    /// Sends one datagram, and gives the buffer back once it has left. A send that fails does not
    /// affect the next.
    ///
    /// # Errors
    /// A destination from another port is refused, as one from before a failover is.
    pub async fn send_to(
        &self,
        buffer: Buffer<'m>,
        to: &Destination,
    ) -> Result<Buffer<'m>, Failed<'m>> {
        let mut turn = self.turns.next(&self.queues);
        let prepare = async {
            turn.take().await?;
            self.mend().await?;
            let endpoint = &self.queues.endpoint;
            if (endpoint.scope).is_another_port(endpoint.port, to.vector.port_guid) {
                return Err(
                    ironband_cm::Error::Invalid("destination: it is from another port").into(),
                );
            }
            endpoint.scope.table().address(endpoint.id, &to.vector)
        };
        match prepare.await {
            Ok(ah) => {
                let operation = Operation::Datagram {
                    ah,
                    qpn: to.qpn,
                    qkey: to.qkey,
                    pkey_index: 0,
                };
                turn.run(operation, buffer).await
            }
            Err(error) => Err(Failed {
                error,
                buffer: Some(buffer),
            }),
        }
    }

    /// A failed send stops the send queue.
    async fn mend(&self) -> Result<(), Error> {
        let endpoint = &self.queues.endpoint;
        endpoint.check_open()?;
        if endpoint.qp_state()? == QpState::SendError {
            match endpoint.modify_qp(&Transition::Resume) {
                // A call that was dropped has asked already.
                Ok(()) | Err(verbs::Error::WrongState) => {}
                Err(error) => return Err(error.into()),
            }
        }
        endpoint.until_ready_to_send().await
    }

    /// Waits until the card holds nothing of this endpoint.
    pub async fn close(self) {
        drop(self.published);
        self.queues.endpoint.close().await;
    }
}
