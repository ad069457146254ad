//! The sockets and their buffers, which are made once and then reused.

use ironband_hca::{Arena, Fifo, OutOfMemory, PoolFull, Usage};
use smoltcp::iface::{SocketHandle, SocketSet, SocketStorage};
use smoltcp::socket::tcp;

use super::datagram::Datagrams;

/// Enough for a DNS-sized datagram, and far below the window that makes smoltcp panic.
const BUFFER_BYTES: core::ops::RangeInclusive<usize> = 512..=1 << 29;

/// A TCP socket of smoltcp's, alone in its set, or else queues of datagrams.
pub(super) struct Socket<'m> {
    pub(super) set: SocketSet<'m>,
    handle: SocketHandle,
    pub(super) datagrams: Datagrams<'m>,
}

impl<'m> Socket<'m> {
    fn for_tcp(arena: &mut Arena<'m>, socket: tcp::Socket<'m>) -> Result<Self, OutOfMemory> {
        let mut set = SocketSet::new(arena.slice("sockets", 1, |_| SocketStorage::EMPTY)?);
        Ok(Self {
            handle: set.add(socket),
            set,
            datagrams: Datagrams::new(arena, None)?,
        })
    }

    fn for_datagrams(arena: &mut Arena<'m>, bytes: usize) -> Result<Self, OutOfMemory> {
        Ok(Self {
            set: SocketSet::new(&mut [][..]),
            handle: SocketHandle::default(),
            datagrams: Datagrams::new(arena, Some(within_bounds(bytes)))?,
        })
    }

    pub(super) fn tcp(&mut self) -> &mut tcp::Socket<'m> {
        self.set.get_mut(self.handle)
    }

    pub(super) fn tcp_state(&self) -> tcp::State {
        self.set.get::<tcp::Socket>(self.handle).state()
    }

    pub(super) fn tcp_send_queue(&self) -> usize {
        self.set.get::<tcp::Socket>(self.handle).send_queue()
    }
}

/// Sockets of one protocol that are not in use.
pub(super) struct Spares<'m> {
    name: &'static str,
    free: Fifo<'m, Socket<'m>>,
    capacity: usize,
}

impl<'m> Spares<'m> {
    fn new(
        arena: &mut Arena<'m>,
        name: &'static str,
        capacity: usize,
        make: &dyn Fn(&mut Arena<'m>) -> Result<Socket<'m>, OutOfMemory>,
    ) -> Result<Self, OutOfMemory> {
        let mut spares = Self {
            name,
            free: Fifo::new(arena, name, capacity)?,
            capacity,
        };
        for _ in 0..capacity {
            spares.put(make(arena)?);
        }
        Ok(spares)
    }

    pub(super) fn tcp(
        arena: &mut Arena<'m>,
        count: usize,
        bytes: usize,
    ) -> Result<Self, OutOfMemory> {
        Self::new(arena, "TCP sockets", count, &|arena| {
            let socket = tcp_socket(arena, bytes)?;
            Socket::for_tcp(arena, socket)
        })
    }

    pub(super) fn datagrams(
        arena: &mut Arena<'m>,
        name: &'static str,
        count: usize,
        bytes: usize,
    ) -> Result<Self, OutOfMemory> {
        Self::new(arena, name, count, &|arena| {
            Socket::for_datagrams(arena, bytes)
        })
    }

    pub(super) fn take(&mut self) -> Result<Socket<'m>, PoolFull> {
        self.free.pop().ok_or(PoolFull(self.name))
    }

    pub(super) fn put(&mut self, socket: Socket<'m>) {
        assert!(
            self.free.push(socket).is_ok(),
            "a socket returns to the pool it came from"
        );
    }

    pub(super) fn usage(&self) -> Usage {
        Usage {
            name: self.name,
            used: self.capacity - self.free.len(),
            capacity: self.capacity,
        }
    }
}

fn within_bounds(bytes: usize) -> usize {
    bytes.clamp(*BUFFER_BYTES.start(), *BUFFER_BYTES.end())
}

pub(super) fn buffer<'m>(arena: &mut Arena<'m>, bytes: usize) -> Result<&'m mut [u8], OutOfMemory> {
    const BLOCK_BYTES: usize = 512;
    // In blocks: a lightly optimised build would zero megabytes byte by byte.
    let blocks = arena.slice("socket buffers", bytes.div_ceil(BLOCK_BYTES), |_| {
        [0; BLOCK_BYTES]
    })?;
    Ok(&mut blocks.as_flattened_mut()[..bytes])
}

fn tcp_socket<'m>(arena: &mut Arena<'m>, bytes: usize) -> Result<tcp::Socket<'m>, OutOfMemory> {
    let bytes = within_bounds(bytes);
    let receive = tcp::SocketBuffer::new(buffer(arena, bytes)?);
    let mut socket = tcp::Socket::new(receive, tcp::SocketBuffer::new(buffer(arena, bytes)?));
    // A step sends one acknowledgement for a whole batch, so neither delay would save packets.
    socket.set_ack_delay(None);
    socket.set_nagle_enabled(false);
    Ok(socket)
}
