//! The thread that runs the model and serves the cards' sockets.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind};
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result};
use ironband_fabric::{Fabric, MICROSECOND, Nanos, pcap};
use ironband_model::CardId;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit, setrlimit};

use super::connection::Connection;
use super::work_clock::{Timekeeper, WorkClock};
use super::{GuestBus, device};
use crate::Failure;

pub(crate) type World = ironband_model::World<GuestBus>;
type Job = Box<dyn FnOnce(&mut Serving) + Send>;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// Going to sleep and waking takes longer than this, and a command has two such waits.
const SLEEP_MIN: Nanos = 10 * MICROSECOND;
/// A card does not sleep. After a register access this thread stays awake for about as long as an
/// emulated guest takes to answer a packet, since waking it would slow the guest.
const LINGER: Nanos = 100 * MICROSECOND;

/// A handle on the thread, which ends when this is dropped.
pub(crate) struct Server {
    jobs: Sender<Job>,
    wake: OwnedFd,
    work_clock: WorkClock,
}

impl Server {
    /// Starts `fabric`'s clock. With `capture`, every packet is written to that file.
    pub(crate) fn start(mut fabric: Fabric, capture: Option<&Path>) -> Result<Self> {
        // Each card takes a descriptor for each interrupt vector.
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        let _ = setrlimit(Resource::Nofile, files);

        let today = UNIX_EPOCH.elapsed().unwrap_or_default();
        let capture = capture.map(|path| {
            File::create(path)
                .and_then(|file| pcap::Writer::with_epoch(BufWriter::new(file), today))
                .with_context(|| format!("cannot write the capture {}", path.display()))
        });
        let capture = capture.transpose()?;
        fabric.set_capture(capture.is_some());
        let (jobs, inbox) = mpsc::channel();
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let woken = wake.try_clone()?;
        let timekeeper = Timekeeper::default();
        let work_clock = timekeeper.clock.clone();
        thread::Builder::new().name("model".into()).spawn(move || {
            // The default slack of 50 µs would be added to each of the model's short delays.
            let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1));
            let serving = Serving {
                world: World::new(fabric),
                sockets: Vec::new(),
                capture,
                epoch: Instant::now(),
            };
            if let Err(error) = serving.run(&inbox, &woken, timekeeper) {
                eprintln!("error: the model cannot go on: {error}");
            }
        })?;
        Ok(Self {
            jobs,
            wake,
            work_clock,
        })
    }

    pub(crate) fn work_clock(&self) -> WorkClock {
        self.work_clock.clone()
    }

    /// Serves `card` at a new socket `path`, to one QEMU at a time.
    pub(crate) fn listen(&self, card: CardId, path: &Path) -> Result<()> {
        let listener = UnixListener::bind(path)
            .with_context(|| format!("cannot make the socket {}", path.display()))?;
        listener.set_nonblocking(true)?;
        self.call(move |serving| {
            serving.sockets.push(Socket {
                card,
                listener,
                connection: None,
            });
        })
    }

    /// Runs `job` on the model, between two register accesses.
    pub(crate) fn with<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut World) -> T + Send + 'static,
    ) -> Result<T> {
        self.call(|serving| job(&mut serving.world))
    }

    fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Serving) -> T + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = mpsc::channel();
        let _ = self
            .jobs
            .send(Box::new(move |serving| drop(answer.send(job(serving)))));
        rustix::io::write(&self.wake, &1u64.to_ne_bytes())?;
        let answer = answered.recv_timeout(ANSWER_TIMEOUT);
        answer.map_err(|_| Failure("the model has stopped".into()).into())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Once this is answered, the capture is whole.
        let _ = self.call(|serving| serving.capture = None);
        self.jobs = mpsc::channel().0;
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }
}

struct Socket {
    card: CardId,
    listener: UnixListener,
    connection: Option<Connection>,
}

impl Socket {
    fn awaited(&self) -> BorrowedFd<'_> {
        self.connection
            .as_ref()
            .map_or(self.listener.as_fd(), AsFd::as_fd)
    }

    fn serve(&mut self, world: &mut World, epoch: Instant) -> io::Result<()> {
        let Some(connection) = &mut self.connection else {
            match self.listener.accept() {
                Ok((stream, _)) => self.connection = Some(Connection::new(stream)?),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
            return Ok(());
        };
        let served = connection.serve(|request, reply| {
            if request.is_read() {
                world.advance(since(epoch));
            }
            device::handle(world, self.card, request, reply)
        });
        if served.is_err() {
            // The machine has gone, and the card has lost its power with it.
            self.connection = None;
            world.power_cycle(self.card);
            *world.bus_mut(self.card) = GuestBus::default();
        }
        Ok(())
    }
}

fn since(epoch: Instant) -> Nanos {
    epoch.elapsed().as_nanos() as Nanos
}

struct Serving {
    world: World,
    sockets: Vec<Socket>,
    capture: Option<pcap::Writer<BufWriter<File>>>,
    epoch: Instant,
}

impl Serving {
    fn run(mut self, jobs: &Receiver<Job>, wake: &OwnedFd, mut time: Timekeeper) -> io::Result<()> {
        let mut awake_until = 0;
        loop {
            let ready = if since(self.epoch) < awake_until {
                time.leave_out(|| self.linger(wake, awake_until))?
            } else {
                time.publish();
                self.wait(wake, false)?
            };
            self.world.advance(since(self.epoch));
            for (socket, _) in self
                .sockets
                .iter_mut()
                .zip(&ready[1..])
                .filter(|(_, ready)| **ready)
            {
                socket.serve(&mut self.world, self.epoch)?;
            }
            self.world.advance(since(self.epoch));
            self.write_capture()?;
            if ready[1..].contains(&true) {
                awake_until = since(self.epoch) + LINGER;
            }
            if ready[0] {
                let _ = rustix::io::read(wake, &mut [0; 8]);
                loop {
                    match jobs.try_recv() {
                        Ok(job) => job(&mut self),
                        Err(TryRecvError::Empty) => break,
                        Err(TryRecvError::Disconnected) => return Ok(()),
                    }
                }
            }
        }
    }

    /// The same as [`Self::wait`] without sleeping, until `end` at most.
    fn linger(&mut self, wake: &OwnedFd, end: Nanos) -> io::Result<Vec<bool>> {
        let end = self.world.deadline().map_or(end, |due| due.min(end));
        loop {
            let ready = self.wait(wake, true)?;
            if ready.contains(&true) || since(self.epoch) >= end {
                return Ok(ready);
            }
            thread::yield_now();
        }
    }

    /// Sleeps until the model's next deadline at most. Says whether `wake` is ready, and then
    /// whether each socket is.
    fn wait(&mut self, wake: &OwnedFd, at_once: bool) -> io::Result<Vec<bool>> {
        let left = self
            .world
            .deadline()
            .map(|due| due.saturating_sub(since(self.epoch)))
            .map(|left| if left < SLEEP_MIN { 0 } else { left });
        let left = if at_once { Some(0) } else { left };
        let timeout = left.and_then(|left| Timespec::try_from(Duration::from_nanos(left)).ok());
        let fds = [wake.as_fd()]
            .into_iter()
            .chain(self.sockets.iter().map(Socket::awaited));
        let mut fds: Vec<_> = fds
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        match poll(&mut fds, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(fds.iter().map(|fd| !fd.revents().is_empty()).collect()),
            Err(error) => Err(error.into()),
        }
    }

    fn write_capture(&mut self) -> io::Result<()> {
        let packets = self.world.take_captured();
        let Some(capture) = self.capture.as_mut().filter(|_| !packets.is_empty()) else {
            return Ok(());
        };
        for packet in &packets {
            capture.write(packet)?;
        }
        capture.flush()
    }
}
