//! Cuts the byte stream from QEMU into messages, and sends the replies.

use std::io::{self, IoSliceMut, Write};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use zerocopy::{FromBytes, IntoBytes};

use super::protocol::{FDS_MAX, Header, command};

const HEADER_BYTES: usize = size_of::<Header>();
/// Also the limit on one message.
const BUFFER_BYTES: usize = 64 << 10;
/// A client that stops reading must not stall the other cards for ever.
const SEND_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Request<'a> {
    pub command: u16,
    pub body: &'a [u8],
    pub fds: Vec<OwnedFd>,
}

impl Request<'_> {
    pub(super) fn is_read(&self) -> bool {
        self.command == command::REGION_READ
    }
}

pub(super) struct Connection {
    stream: UnixStream,
    input: Box<[u8]>,
    filled: usize,
    /// Descriptors of the message that is still incomplete.
    fds: Vec<OwnedFd>,
    reply: Vec<u8>,
}

impl Connection {
    pub(super) fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_write_timeout(Some(SEND_TIMEOUT))?;
        Ok(Self {
            stream,
            input: vec![0; BUFFER_BYTES].into(),
            filled: 0,
            fds: Vec::new(),
            reply: Vec::new(),
        })
    }

    /// Reads once, and has `handle` answer each whole message by appending to the reply.
    /// An error means that the connection is over.
    pub(super) fn serve(
        &mut self,
        mut handle: impl FnMut(Request<'_>, &mut Vec<u8>) -> Result<(), Errno>,
    ) -> io::Result<()> {
        // A read stops after data that carries descriptors, so they belong to its last message.
        let mut last_fds = self.receive()?;
        let mut start = 0;
        while let Ok((header, _)) = Header::read_from_prefix(&self.input[start..self.filled]) {
            let size = header.size as usize;
            if !(HEADER_BYTES..=BUFFER_BYTES).contains(&size) {
                return Err(io::ErrorKind::InvalidData.into());
            }
            let end = start + size;
            if end > self.filled {
                break;
            }
            let mut fds = mem::take(&mut self.fds);
            if end == self.filled {
                fds.append(&mut last_fds);
            }
            let request = Request {
                command: header.command,
                body: &self.input[start + HEADER_BYTES..end],
                fds,
            };
            self.reply.clear();
            self.reply.resize(HEADER_BYTES, 0);
            let outcome = handle(request, &mut self.reply);
            if header.flags & Header::NO_REPLY == 0 {
                self.send_reply(header, outcome)?;
            }
            start = end;
        }
        self.fds.append(&mut last_fds);
        self.fds.truncate(FDS_MAX);
        self.input.copy_within(start..self.filled, 0);
        self.filled -= start;
        Ok(())
    }

    fn receive(&mut self) -> io::Result<Vec<OwnedFd>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FDS_MAX))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut data = [IoSliceMut::new(&mut self.input[self.filled..])];
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        match recvmsg(&self.stream, &mut data, &mut control, flags) {
            Ok(received) if received.bytes == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(received) => self.filled += received.bytes,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        Ok(fds)
    }

    fn send_reply(&mut self, mut header: Header, outcome: Result<(), Errno>) -> io::Result<()> {
        (header.flags, header.errno) = (Header::REPLY, 0);
        if let Err(errno) = outcome {
            self.reply.truncate(HEADER_BYTES);
            header.flags |= Header::ERROR;
            header.errno = errno.raw_os_error().unsigned_abs();
        }
        header.size = self.reply.len() as u32;
        self.reply[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        self.stream.write_all(&self.reply)
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
