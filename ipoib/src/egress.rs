//! From an IP packet to a send: the next hop, waiting, fragments and checksums.
//!
//! A frame's cookie names its [`Hop`], so it can wait in any queue with no other record.

use core::net::IpAddr;

use ironband_hca::verbs::SendFlags;
use ironband_hca::{
    Arena, Buffer, BufferPool, BufferQueue, Id, OutOfMemory, Platform, RawBuffer, Usage,
};

use crate::Ipoib;
use crate::addresses::NextHop;
use crate::counters::Counters;
use crate::multicast::GroupKind;
use crate::neighbours::NeighbourKind;
use crate::queues::{DATAGRAM_LEN_MAX, INLINE_LEN};
use crate::segments::{self, Cut};
use crate::wire::fragment::Headers;
use crate::wire::ip::{FRAGMENT_UNIT, Ipv4Header, Layout, PACKET_LEN_MAX, UdpHeader};
use crate::wire::{EtherType, FRAME_HEADER_LEN, mld, mss};

/// Frames that may wait for one address to resolve.
const WAITING_MAX: usize = 128;
/// Small buffers that only fragments may take, so that the backlog can always move.
const FRAGMENT_RESERVE: usize = 1;

/// The next hop of a frame.
#[derive(Clone, Copy)]
pub(crate) enum Hop {
    Neighbour(Id<NeighbourKind>),
    Group(Id<GroupKind>),
}

impl Hop {
    /// The top bit of an id's index, which no pool reaches.
    const GROUP: u64 = 1 << 31;

    #[inline]
    pub(crate) fn to_bits(self) -> u64 {
        match self {
            Self::Neighbour(id) => id.to_bits(),
            Self::Group(id) => id.to_bits() | Self::GROUP,
        }
    }

    #[inline]
    pub(crate) fn from_bits(bits: u64) -> Self {
        match bits & Self::GROUP {
            0 => Self::Neighbour(Id::from_bits(bits)),
            _ => Self::Group(Id::from_bits(bits & !Self::GROUP)),
        }
    }
}

/// Who wants a send buffer. Sockets leave one for replies, so that a sender that has used up the
/// buffers cannot stop the node from receiving. The value is how many buffers must be free.
#[derive(Clone, Copy)]
pub(crate) enum BufferPriority {
    Reply = 1,
    Socket = 2,
}

/// The send buffers, and the frames that wait for room in the send queue.
pub(crate) struct Outbox<'m> {
    small: &'m BufferPool<'m>,
    large: &'m BufferPool<'m>,
    backlog: BufferQueue<'m>,
    ident: u16,
}

impl<'m> Outbox<'m> {
    pub(crate) fn new(
        arena: &mut Arena<'m>,
        platform: &'m dyn Platform,
        [small, large]: [usize; 2],
        ident: u16,
    ) -> Result<Self, OutOfMemory> {
        let mut pool = |name, count, len| BufferPool::new(arena, platform, name, count, len);
        let large_len = FRAME_HEADER_LEN + PACKET_LEN_MAX;
        Ok(Self {
            small: pool("IPoIB send buffers", small, DATAGRAM_LEN_MAX)?,
            large: pool("IPoIB large send buffers", large, large_len)?,
            backlog: BufferQueue::new(),
            ident,
        })
    }

    /// Whether there is a buffer for a packet of any size, at this priority.
    pub(crate) fn can_grant(&self, priority: BufferPriority) -> bool {
        self.small.available() >= FRAGMENT_RESERVE + priority as usize
            && self.large.available() >= priority as usize
    }

    fn pool_for(&self, frame_len: usize) -> &'m BufferPool<'m> {
        if frame_len <= DATAGRAM_LEN_MAX {
            self.small
        } else {
            self.large
        }
    }

    /// A frame with room for a packet of `len` bytes.
    pub(crate) fn take(&self, len: usize) -> Option<Buffer<'m>> {
        let mut frame = self.pool_for(FRAME_HEADER_LEN + len).take().ok()?;
        frame.uncover(FRAME_HEADER_LEN + len);
        Some(frame)
    }

    /// An empty large buffer, if that leaves sockets able to send.
    pub(crate) fn take_spare_large(&self) -> Option<Buffer<'m>> {
        let is_spare = self.large.available() > BufferPriority::Socket as usize;
        is_spare.then(|| self.large.take().ok())?
    }

    /// Lets a frame wait for its hop. Waiting frames get half of a pool at most, so that
    /// addresses that never answer cannot stop traffic to those that do.
    pub(crate) fn park(
        &self,
        waiting: &mut BufferQueue<'m>,
        frame: Buffer<'m>,
        counters: &mut Counters,
    ) {
        let Usage { used, capacity, .. } = self.pool_for(frame.room()).usage();
        if waiting.len() < WAITING_MAX && (used <= capacity / 2 || self.is_spare(waiting, &frame)) {
            waiting.push(frame);
        } else {
            counters.tx_drop_queue_full += 1;
        }
    }

    /// Whether this is a hop's only frame, and keeping it leaves sockets able to send. Sends in
    /// flight may hold most of a pool, and must not keep a new neighbour out.
    fn is_spare(&self, waiting: &BufferQueue<'m>, frame: &Buffer<'m>) -> bool {
        waiting.is_empty()
            && frame.room() <= DATAGRAM_LEN_MAX
            && self.can_grant(BufferPriority::Socket)
    }

    /// Frames that have waited go first.
    pub(crate) fn release(&mut self, waiting: &mut BufferQueue<'m>) {
        if !waiting.is_empty() {
            while let Some(frame) = self.backlog.pop() {
                waiting.push(frame);
            }
            core::mem::swap(&mut self.backlog, waiting);
        }
    }

    pub(crate) fn is_backlogged(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub(crate) fn discard_backlog(&mut self) -> u64 {
        discard(&mut self.backlog)
    }

    pub(crate) fn next_ident(&mut self) -> u16 {
        self.ident = self.ident.wrapping_add(1);
        self.ident
    }

    /// Copies the front of a frame into a fragment that fits `mtu`, and leaves the rest as a
    /// fragment too. `None` if there is no buffer yet.
    fn split(
        &mut self,
        frame: &mut Buffer<'m>,
        ip: Layout,
        headers: Headers,
        mtu: usize,
    ) -> Option<Buffer<'m>> {
        let spare_large = self.large.available() > BufferPriority::Reply as usize;
        let mtu = if spare_large {
            mtu
        } else {
            mtu.min(DATAGRAM_LEN_MAX - FRAME_HEADER_LEN)
        };
        let (old_len, new_len) = (ip.payload().start, headers.part_len());
        let len = (mtu - new_len) / FRAGMENT_UNIT * FRAGMENT_UNIT;
        let mut piece = self.take(new_len + len)?;
        let packet = &mut frame[FRAME_HEADER_LEN..];
        if !ip.is_fragment {
            ip.fill_checksums(packet);
        }
        let set_headers = |frame: &mut [u8], offset, more| {
            frame[..FRAME_HEADER_LEN].copy_from_slice(&ip.ether_type().header());
            headers.write_part(&mut frame[FRAME_HEADER_LEN..], offset, more);
        };
        piece[FRAME_HEADER_LEN + new_len..].copy_from_slice(&packet[old_len..][..len]);
        set_headers(&mut piece, headers.offset(), true);
        frame.advance(old_len + len - new_len);
        set_headers(frame, headers.offset() + len, false);
        Some(piece)
    }

    pub(crate) fn census(&self, each: &mut dyn FnMut(Usage)) {
        each(self.small.usage());
        each(self.large.usage());
    }
}

/// Empties a queue, and says how many frames that dropped.
pub(crate) fn discard(queue: &mut BufferQueue<'_>) -> u64 {
    core::mem::take(queue).len() as u64
}

/// How a frame leaves.
#[derive(Clone, Copy)]
pub(crate) enum TxPath {
    Datagram {
        mtu: usize,
    },
    Connection {
        id: Id<crate::connected::ConnectionKind>,
        mtu: usize,
    },
    /// The hop is not ready.
    Wait,
    /// The hop's connection has no room.
    Congested,
    /// The datagram QP has no room.
    Blocked,
    /// The hop has been forgotten.
    Gone,
}

impl<'m> Ipoib<'m> {
    /// Whether any frame is still waiting for its hop or for room.
    pub fn holds_frames(&self) -> bool {
        let (neighbours, groups) = (&self.neighbours.table.pool, &self.groups.table.pool);
        self.outbox.is_backlogged()
            || neighbours.iter().any(|(_, peer)| !peer.waiting.is_empty())
            || groups.iter().any(|(_, group)| !group.waiting.is_empty())
    }

    /// Sends the IP packet that follows the frame's header.
    pub(crate) fn send_ip(&mut self, frame: Buffer<'m>) {
        self.send_in_pieces(frame, 0);
    }

    /// The same. Unless `piece_len` is 0, it is TCP, to be cut into segments with that much data.
    pub(crate) fn send_in_pieces(&mut self, mut frame: Buffer<'m>, piece_len: u16) {
        let packet = &mut frame[FRAME_HEADER_LEN..];
        let route = |ip: Layout| {
            // With no IPv6 address smoltcp offers `::1`, which may not leave a node (RFC 4291,
            // section 2.5.3).
            ip.source(packet).filter(|source| !source.is_loopback())?;
            let destination = ip.destination(packet)?;
            Some((ip, destination, self.next_hop(destination)?))
        };
        let Some((ip, destination, next_hop)) = Layout::parse(packet).and_then(route) else {
            self.counters.tx_drop_no_route += 1;
            return;
        };
        if mss::is_syn(ip, packet) {
            mss::clamp(ip, packet, self.mtu());
        }
        // A router may also hide behind a neighbour's address, by proxy ARP.
        let is_routed = matches!(next_hop, NextHop::Gateway(_))
            || self.destinations.mtu(destination, self.now).is_some();
        if let Some(header) = Ipv4Header::of_mut(packet).filter(|_| ip.is_ipv4 && is_routed) {
            header.allow_fragmenting(self.outbox.next_ident());
        }
        if let NextHop::Group(IpAddr::V6(_)) = next_hop {
            mld::mend(ip, packet);
        }
        frame[..FRAME_HEADER_LEN].copy_from_slice(&ip.ether_type().header());
        segments::set_piece_len(&mut frame, piece_len);
        let is_from_socket =
            |(udp, _): (&UdpHeader, _)| !self.is_dhcp_port(ip, udp.source_port.get());
        if matches!(next_hop, NextHop::Group(group) if self.is_member(group))
            && ip
                .udp(&frame[FRAME_HEADER_LEN..])
                .is_some_and(is_from_socket)
        {
            self.loop_back_copy(&frame);
        }
        let hop = match next_hop {
            NextHop::Ourselves => return self.loop_back(frame),
            _ if self.carrier.is_none() => return self.counters.tx_drop_link_down += 1,
            NextHop::Neighbour(ip) | NextHop::Gateway(ip) => {
                self.use_neighbour(ip, true).map(Hop::Neighbour)
            }
            NextHop::Group(ip) => self.use_group(ip).map(Hop::Group),
        };
        let Some(hop) = hop else {
            return self.counters.tx_drop_table_full += 1;
        };
        self.send_frame(hop, frame, Some(ip));
    }

    /// Gives the node's own members their copy of a frame for a group, in the buffer that sockets
    /// leave for replies.
    fn loop_back_copy(&mut self, frame: &[u8]) {
        let is_spare = self.outbox.can_grant(BufferPriority::Reply);
        match is_spare
            .then(|| self.outbox.take(frame.len() - FRAME_HEADER_LEN))
            .flatten()
        {
            Some(mut copy) => {
                copy.copy_from_slice(frame);
                self.loop_back(copy);
            }
            None => self.counters.tx_drop_no_buffer += 1,
        }
    }

    /// A frame for a short packet that this crate made.
    pub(crate) fn frame_of(&mut self, kind: EtherType, packet: &[u8]) -> Option<Buffer<'m>> {
        let spare = self.outbox.small.available() > FRAGMENT_RESERVE;
        let Some(mut frame) = spare.then(|| self.outbox.take(packet.len())).flatten() else {
            self.counters.tx_drop_no_buffer += 1;
            return None;
        };
        frame[..FRAME_HEADER_LEN].copy_from_slice(&kind.header());
        frame[FRAME_HEADER_LEN..].copy_from_slice(packet);
        Some(frame)
    }

    /// Sends an ARP or neighbour discovery packet.
    pub(crate) fn send_control(&mut self, hop: Option<Hop>, kind: EtherType, packet: &[u8]) {
        let Some(hop) = hop else {
            return self.counters.tx_drop_table_full += 1;
        };
        if let Some(frame) = self.frame_of(kind, packet) {
            self.send_frame(hop, frame, None);
        }
    }

    fn send_frame(&mut self, hop: Hop, mut frame: Buffer<'m>, ip: Option<Layout>) {
        frame.set_cookie(hop.to_bits());
        let blocked = match self.outbox.is_backlogged() {
            true => Some(frame),
            false => self.dispatch(hop, frame, ip),
        };
        if let Some(frame) = blocked {
            self.outbox.backlog.push(frame);
        }
    }

    /// Sends from the backlog until it is empty or the send queue is full.
    pub(crate) fn drain_backlog(&mut self) {
        while let Some(frame) = self.outbox.backlog.pop() {
            let ip = data_layout(&frame);
            if let Some(rest) = self.dispatch(Hop::from_bits(frame.cookie()), frame, ip) {
                return self.outbox.backlog.push_front(rest);
            }
        }
    }

    /// Sends, parks or drops the frame. Returns what is left of it if that has to wait for room.
    /// `ip` is `None` for ARP and neighbour discovery, which are always datagrams.
    fn dispatch(
        &mut self,
        hop: Hop,
        mut frame: Buffer<'m>,
        mut ip: Option<Layout>,
    ) -> Option<Buffer<'m>> {
        loop {
            let tx_path = self.tx_path(hop, ip.is_some());
            let mtu = match tx_path {
                TxPath::Datagram { mtu } | TxPath::Connection { mtu, .. } => mtu,
                TxPath::Blocked => return Some(frame),
                TxPath::Wait | TxPath::Congested | TxPath::Gone => {
                    self.hold(hop, tx_path, frame);
                    return None;
                }
            };
            let destination = ip.and_then(|ip| ip.destination(&frame[FRAME_HEADER_LEN..]));
            let mtu = destination.map_or(mtu, |destination| self.within_path(destination, mtu));
            if let Some(piece_len) = segments::piece_len(&frame) {
                match self.outbox.cut(&mut frame, piece_len, mtu) {
                    Cut::Piece(piece) => {
                        self.counters.tx_segments_cut += 1;
                        let layout = Layout::parse(&piece[FRAME_HEADER_LEN..]);
                        self.emit(hop, tx_path, piece, layout);
                        continue;
                    }
                    Cut::Done => ip = data_layout(&frame),
                    Cut::NoBuffer => return Some(frame),
                }
            }
            let packet = &frame[FRAME_HEADER_LEN..];
            if packet.len() <= mtu {
                self.emit(hop, tx_path, frame, ip.filter(|ip| !ip.is_fragment));
                return None;
            }
            let Some((whole, headers)) =
                ip.and_then(|ip| Some((ip, self.fragment_headers(ip, packet)?)))
            else {
                self.counters.tx_drop_too_large += 1;
                return None;
            };
            let Some(piece) = self.outbox.split(&mut frame, whole, headers, mtu) else {
                return Some(frame);
            };
            self.counters.tx_fragments += 1 + u64::from(!whole.is_fragment);
            self.emit(hop, tx_path, piece, None);
            ip = data_layout(&frame);
        }
    }

    fn fragment_headers(&mut self, ip: Layout, packet: &[u8]) -> Option<Headers> {
        // A counter is slowest to repeat in IPv4's 16 bits. IPv6 has room for RFC 7739's advice.
        let ident = match ip {
            Layout {
                is_fragment: true, ..
            } => return Headers::of_fragment(ip, packet),
            Layout { is_ipv4: true, .. } => self.outbox.next_ident().into(),
            _ => self.random.next_u32(),
        };
        Headers::for_cutting(ip, packet, ident)
    }

    fn tx_path(&mut self, hop: Hop, is_data: bool) -> TxPath {
        let tx_path = match hop {
            Hop::Neighbour(id) => self.neighbour_tx_path(id, is_data),
            Hop::Group(id) => self.group_tx_path(id),
        };
        match tx_path {
            TxPath::Datagram { .. } if !self.queues.sender.has_room() => TxPath::Blocked,
            _ => tx_path,
        }
    }

    fn hold(&mut self, hop: Hop, tx_path: TxPath, frame: Buffer<'m>) {
        let waiting = match hop {
            Hop::Neighbour(id) => self.neighbours.waiting(id),
            Hop::Group(id) => self.groups.waiting(id),
        };
        match (tx_path, waiting) {
            (TxPath::Wait, Some(waiting)) => self.outbox.park(waiting, frame, &mut self.counters),
            // Sockets are refused buffers before this point, so only replies are dropped here.
            (TxPath::Congested, Some(_)) if !self.outbox.can_grant(BufferPriority::Reply) => {
                self.counters.tx_drop_queue_full += 1;
            }
            (TxPath::Congested, Some(waiting)) => waiting.push(frame),
            _ => match hop {
                Hop::Neighbour(_) => self.counters.tx_drop_unresolved += 1,
                Hop::Group(_) => self.counters.tx_drop_no_group += 1,
            },
        }
    }

    /// Posts a frame that fits its path's MTU. `needs_checksums` is its layout if it lacks them.
    fn emit(
        &mut self,
        hop: Hop,
        tx_path: TxPath,
        mut frame: Buffer<'m>,
        needs_checksums: Option<Layout>,
    ) {
        let Some(open) = &self.queues.open else {
            return self.counters.tx_drop_link_down += 1;
        };
        let mut flags = SendFlags::NONE;
        if let Some(ip) = needs_checksums {
            let can_offload = open.checksum_offload && matches!(tx_path, TxPath::Datagram { .. });
            if can_offload && is_worth_offloading(&frame, ip) {
                ip.fill_checksums_for_offload(&mut frame[FRAME_HEADER_LEN..]);
                self.counters.tx_checksums_offloaded += 1;
                flags = SendFlags::CHECKSUM;
            } else {
                ip.fill_checksums(&mut frame[FRAME_HEADER_LEN..]);
            }
        }
        let route = match (tx_path, hop) {
            (TxPath::Connection { id, .. }, _) => return self.send_connected(id, frame),
            (_, Hop::Neighbour(id)) => self.neighbours.route(id),
            (_, Hop::Group(id)) => self.groups.route(id),
        };
        let Some(route) = route else {
            return self.counters.tx_drop_unresolved += 1;
        };
        self.counters.tx_datagrams += 1;
        self.counters.tx_bytes += frame.len() as u64;
        self.queues.sender.push(open, route, frame, flags);
        if self.queues.sender.is_batch_full() {
            self.post_datagrams();
        }
    }

    /// Posts the batch with one doorbell. If that fails, the queues are closed.
    pub(crate) fn post_datagrams(&mut self) {
        if let Err(failure) = self.queues.post_sends() {
            self.counters.tx_drop_error += 1;
            self.fail_queues(failure.error);
        }
    }
}

/// A short frame goes inline, which the card does not sum.
fn is_worth_offloading(frame: &[u8], ip: Layout) -> bool {
    frame.len() > INLINE_LEN && ip.suits_offload()
}

/// The layout of a frame's IP packet, unless it is ARP or neighbour discovery.
fn data_layout(frame: &[u8]) -> Option<Layout> {
    let packet = &frame[FRAME_HEADER_LEN..];
    // An ARP packet starts with a zero byte, so it never parses as IP.
    Layout::parse(packet).filter(|&ip| !crate::wire::nd::is_message(ip, packet))
}
