//! The ICMP and UDP side of `ping` and `echo`, in which many requests can be under way at once.

use core::net::{IpAddr, SocketAddr};

use heapless::{Deque, HistoryBuf};
use ironband_hca::{Instant, TimedOut};

use super::Error;
use super::pattern::Pattern;
use super::probe::{Reply, Run};
use crate::net::{self, IcmpSocket, News, UdpSocket};

/// With this many requests since the oldest unanswered one, sending pauses.
const WINDOW: usize = 512;

pub(super) enum Channel<'m> {
    Icmp(IcmpSocket<'m>, IpAddr),
    Udp(UdpSocket<'m>, SocketAddr),
}

impl Channel<'_> {
    /// False if there is no room yet.
    fn try_send(&self, sequence: u16, size: usize) -> Result<bool, net::Error> {
        let fill = |buffer: &mut [u8]| Pattern::new(sequence).fill(0, buffer);
        let sent = match self {
            Self::Icmp(socket, peer) => socket.try_send_with(*peer, sequence, size, fill),
            Self::Udp(socket, peer) => socket.try_send_with(*peer, size, fill),
        };
        Ok(sent?.is_some())
    }

    /// A UDP reply too short to hold its number is taken to answer `latest`.
    fn try_receive(&self, size: usize, latest: u16) -> Result<Option<Reply>, net::Error> {
        let judge = |data: &[u8], from, sequence| {
            let intact = data.len() == size && Pattern::new(sequence).matches(0, data);
            Reply {
                from,
                bytes: data.len(),
                sequence,
                intact,
            }
        };
        match self {
            Self::Icmp(socket, _) => socket.try_receive_with(judge),
            Self::Udp(socket, _) => socket.try_receive_with(|data, from| {
                Ok(judge(
                    data,
                    from.ip(),
                    Pattern::sequence_of(data).unwrap_or(latest),
                ))
            }),
        }
    }

    /// The next bad news, and the request that it names, if any.
    fn try_notice(&self) -> Result<Option<(News, Option<u16>)>, net::Error> {
        match self {
            Self::Icmp(socket, _) => socket.try_notice(),
            Self::Udp(socket, _) => Ok(socket.try_notice()?.map(|notice| {
                let sequence = notice.mark.and_then(|start| Pattern::sequence_of(&start));
                (notice.news, sequence)
            })),
        }
    }

    async fn changed(&self) {
        match self {
            Self::Icmp(socket, _) => socket.changed().await,
            Self::Udp(socket, _) => socket.changed().await,
        }
    }

    fn numbers_replies_of(&self, size: usize) -> bool {
        matches!(self, Self::Icmp(..)) || size >= size_of::<u16>()
    }
}

/// The requests of one size.
struct Exchange<'a, 'r, 'm> {
    run: &'a mut Run<'r, 'm>,
    channel: &'a Channel<'m>,
    size: usize,
    unsent: u32,
    /// When each request left, up to the latest; `None` once it has been answered. The first is
    /// always unanswered.
    window: Deque<Option<Instant>, WINDOW>,
    /// When the latest requests to a group left. Others may answer each after the first reply.
    group_sends: HistoryBuf<Instant, WINDOW>,
    /// Bad news that named no open request. Each explains one of those that get no reply, and
    /// which one is only known once the others have been answered.
    unplaced: Deque<News, WINDOW>,
    /// Whether each request waits for the end of the one before.
    lock_step: bool,
    /// Since when the socket has had no room.
    blocked_since: Option<Instant>,
}

/// Sends the requests of one size, and waits until each has been answered or given up.
pub(super) async fn exchange<'m>(
    run: &mut Run<'_, 'm>,
    channel: &Channel<'m>,
    size: u32,
) -> Result<(), Error> {
    let (task, size) = (run.node.task(), size as usize);
    let lock_step = run.probe.interval.is_zero() || !channel.numbers_replies_of(size);
    let unsent = run.probe.count;
    let mut exchange = Exchange {
        run,
        channel,
        size,
        unsent,
        window: Deque::new(),
        group_sends: HistoryBuf::new(),
        unplaced: Deque::new(),
        lock_step,
        blocked_since: None,
    };
    while let Some(deadline) = exchange.advance(task.now())? {
        if deadline <= task.now() {
            task.yield_now().await;
        } else {
            let (Ok(()) | Err(TimedOut)) = task.by(deadline, channel.changed()).await;
        }
    }
    Ok(())
}

impl Exchange<'_, '_, '_> {
    /// Does what can be done now. Returns when to be called next, or `None` at the end.
    fn advance(&mut self, now: Instant) -> Result<Option<Instant>, Error> {
        self.take_replies()?;
        self.take_notices()?;
        let mut give_up_at = self.give_up(now);
        if self.may_send() && now >= self.run.next_send {
            let again_at = self.send(now)?;
            if self.may_send() {
                return Ok(Some(again_at));
            }
            give_up_at = self.give_up(now);
        }
        if !self.may_send() {
            let listen_until = (self.group_sends.recent()).map(|&last| last + self.run.timeout());
            return Ok(give_up_at.or(listen_until.filter(|&until| now < until)));
        }
        Ok(Instant::earliest(give_up_at, Some(self.run.next_send)))
    }

    fn latest(&self) -> u16 {
        self.run.next_sequence().wrapping_sub(1)
    }

    fn take_replies(&mut self) -> Result<(), Error> {
        while let Some(reply) = self.channel.try_receive(self.size, self.latest())? {
            let counted = match self.run.is_to_group() {
                true => self.take_group_reply(&reply),
                false => (self.close(reply.sequence))
                    .map(|sent_at| self.run.on_reply(&reply, self.run.clock() - sent_at)),
            };
            self.run.tally.counts.stray += u64::from(counted.is_none());
        }
        Ok(())
    }

    /// `None` if it is late, or its sender's second.
    fn take_group_reply(&mut self, reply: &Reply) -> Option<()> {
        let age = self.latest().wrapping_sub(reply.sequence);
        let sent_at = *self.group_sends.oldest_ordered().nth_back(age.into())?;
        let round_trip = self.run.clock() - sent_at;
        let is_late = round_trip > self.run.timeout();
        let request = (self.run.tally.counts.sent - u64::from(age)) as u32;
        let responders = self.run.tally.responders.as_mut()?;
        if is_late || !responders.note(reply.from, request, reply.intact) {
            return None;
        }
        match reply.intact && self.close(reply.sequence).is_some() {
            true => self.run.on_reply(reply, round_trip),
            false => self.run.on_further_reply(reply, round_trip),
        }
        Some(())
    }

    fn take_notices(&mut self) -> Result<(), Error> {
        while let Some((news, sequence)) = self.channel.try_notice()? {
            let peer = self.run.probe.address;
            let is_ours = match news {
                News::Undelivered(undelivered) => undelivered.peer.ip() == peer,
                // It says nothing of the other members' replies.
                News::Corrupt(from) if self.run.is_to_group() => {
                    self.run.on_bad_checksum(from);
                    continue;
                }
                News::Corrupt(from) => from == peer || peer.is_multicast(),
            };
            match sequence {
                _ if !is_ours => {}
                Some(sequence) if self.close(sequence).is_some() => self.report(news, sequence),
                // An error's checksum was good, so it is about a request that is over.
                Some(_) if matches!(news, News::Undelivered(_)) => {}
                _ => _ = self.unplaced.push_back(news), // Full, it explains every request.
            }
        }
        Ok(())
    }

    /// When a request left, if it was still open. It no longer is.
    fn close(&mut self, sequence: u16) -> Option<Instant> {
        let age = usize::from(self.latest().wrapping_sub(sequence));
        let place = self.window.len().checked_sub(age + 1)?;
        self.window.get_mut(place)?.take()
    }

    fn report(&mut self, news: News, sequence: u16) {
        match news {
            News::Undelivered(undelivered) => self.run.on_error(sequence, &undelivered),
            News::Corrupt(from) => self.run.on_bad_checksum(from),
        }
    }

    /// Forgets the oldest requests that are answered, overdue or explained. Returns when the next
    /// will be overdue.
    fn give_up(&mut self, now: Instant) -> Option<Instant> {
        let all_explained = !self.unplaced.is_empty()
            && self.unplaced.len() >= self.window.iter().flatten().count();
        while let Some(&oldest) = self.window.front() {
            if let Some(sent_at) = oldest {
                let due = sent_at + self.run.timeout();
                if now < due && !all_explained {
                    return Some(due);
                }
                let sequence = (self.run.next_sequence()).wrapping_sub(self.window.len() as u16);
                match self.unplaced.pop_front() {
                    Some(news) => self.report(news, sequence),
                    None => self.run.on_lost(sequence),
                }
            }
            self.window.pop_front();
        }
        self.unplaced.clear();
        None
    }

    fn may_send(&self) -> bool {
        let room = if self.lock_step {
            self.window.is_empty()
        } else {
            !self.window.is_full()
        };
        room && self.unsent > 0
    }

    fn send(&mut self, now: Instant) -> Result<Instant, Error> {
        let (sent_at, timeout) = (self.run.clock(), self.run.timeout());
        if self.channel.try_send(self.run.next_sequence(), self.size)? {
            _ = self.window.push_back(Some(sent_at)); // `may_send` saw room.
            if self.run.is_to_group() {
                self.group_sends.write(sent_at);
            }
            self.run.on_sent();
            self.unsent -= 1;
            self.blocked_since = None;
            return Ok(now);
        }
        let stalled_at = *self.blocked_since.get_or_insert(now) + timeout;
        if now < stalled_at {
            Ok(stalled_at)
        } else {
            Err(Error::Stalled(timeout.as_secs()))
        }
    }
}
