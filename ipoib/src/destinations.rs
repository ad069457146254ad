//! What routers have said of single destinations: a path's MTU (RFC 1191 and 8201), and a better
//! first hop (RFC 1122, section 3.2.2.2; RFC 4861, section 8). Both are forgotten in time.

use core::net::IpAddr;

use ironband_hca::{Arena, Duration, Instant, Map, OutOfMemory};

use crate::addresses::NextHop;
use crate::dhcp::is_host;
use crate::wire::icmp::{Redirect, TooBig};
use crate::wire::ip::IPV6_MTU_MIN;
use crate::{Ipoib, MTU_MIN};

const DESTINATIONS_MAX: usize = 256;
const PATH_MTU_FOR: Duration = Duration::from_secs(600);
const REDIRECT_FOR: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Default)]
struct Entry {
    destination: Option<IpAddr>,
    mtu: usize,
    mtu_until: Instant,
    router: Option<IpAddr>,
    router_until: Instant,
}

pub(crate) struct Destinations<'m> {
    entries: &'m mut [Entry],
    by_ip: Map<'m, IpAddr, usize>,
    /// When the last entry expires. Most nodes never have one, and so never look.
    until: Instant,
}

impl<'m> Destinations<'m> {
    pub(crate) fn new(arena: &mut Arena<'m>) -> Result<Self, OutOfMemory> {
        const NAME: &str = "IPoIB destinations";
        Ok(Self {
            entries: arena.slice(NAME, DESTINATIONS_MAX, |_| Entry::default())?,
            by_ip: Map::new(arena, NAME, DESTINATIONS_MAX)?,
            until: Instant::ZERO,
        })
    }

    #[inline]
    fn find(&self, destination: IpAddr, now: Instant) -> Option<&Entry> {
        if self.until <= now {
            return None;
        }
        core::hint::cold_path();
        self.entries.get(*self.by_ip.get(&destination)?)
    }

    #[inline]
    pub(crate) fn mtu(&self, destination: IpAddr, now: Instant) -> Option<usize> {
        let entry = self.find(destination, now)?;
        (now < entry.mtu_until).then_some(entry.mtu)
    }

    fn router(&self, destination: IpAddr, now: Instant) -> Option<IpAddr> {
        let entry = self.find(destination, now)?;
        entry.router.filter(|_| now < entry.router_until)
    }

    /// The entry in which to note something that holds until `until`. A new one replaces the one
    /// that expires first.
    fn entry(&mut self, destination: IpAddr, until: Instant) -> Option<&mut Entry> {
        self.until = self.until.max(until);
        if let Some(&index) = self.by_ip.get(&destination) {
            return self.entries.get_mut(index);
        }
        let entries = self.entries.iter_mut().enumerate();
        let (index, entry) = entries.min_by_key(|(_, old)| old.mtu_until.max(old.router_until))?;
        if let Some(old) = core::mem::take(entry).destination {
            self.by_ip.remove(&old);
        }
        self.by_ip.insert(destination, index).ok()?;
        entry.destination = Some(destination);
        Some(entry)
    }

    /// Ends the redirects to the routers that `is_gone` picks.
    pub(crate) fn forget_routers(&mut self, is_gone: impl Fn(IpAddr) -> bool) {
        for entry in self.entries.iter_mut() {
            entry.router.take_if(|router| is_gone(*router));
        }
    }
}

impl Ipoib<'_> {
    pub(crate) fn next_hop(&self, destination: IpAddr) -> Option<NextHop> {
        Some(match self.addresses.next_hop(destination)? {
            NextHop::Gateway(gateway) => NextHop::Gateway(
                self.destinations
                    .router(destination, self.now)
                    .unwrap_or(gateway),
            ),
            hop => hop,
        })
    }

    /// `mtu`, or that of the path to `destination` if it is known to be less.
    pub(crate) fn within_path(&self, destination: IpAddr, mtu: usize) -> usize {
        let path = self.destinations.mtu(destination, self.now);
        path.map_or(mtu, |path| path.min(mtu))
    }

    /// A report can only lower the MTU. IPv4 routers can fragment what is left too large, while an
    /// IPv6 link below the minimum cannot exist.
    pub(crate) fn on_too_big(&mut self, report: TooBig) -> Option<()> {
        let mtu = match report.destination {
            IpAddr::V4(_) => report.mtu.max(MTU_MIN.into()),
            IpAddr::V6(_) => Some(report.mtu).filter(|&mtu| mtu >= IPV6_MTU_MIN)?,
        };
        if self.addresses.owns(report.source)
            && mtu < self.within_path(report.destination, self.mtu())
        {
            let until = self.now + PATH_MTU_FOR;
            let entry = self.destinations.entry(report.destination, until)?;
            (entry.mtu, entry.mtu_until) = (mtu, until);
            self.counters.path_mtus_lowered += 1;
        }
        Some(())
    }

    /// `None` unless it comes from the router in use, and names another host on the link.
    pub(crate) fn on_redirect(&mut self, redirect: Redirect) -> Option<()> {
        let Redirect {
            from,
            to,
            destination,
        } = redirect;
        let is_on_link = match to {
            IpAddr::V4(host) => {
                is_host(host) && self.addresses.next_hop(to) == Some(NextHop::Neighbour(to))
            }
            IpAddr::V6(_) => !self.addresses.owns(to),
        };
        if !is_on_link || self.next_hop(destination)? != NextHop::Gateway(from) {
            return None;
        }
        let until = self.now + REDIRECT_FOR;
        let entry = self.destinations.entry(destination, until)?;
        (entry.router, entry.router_until) = (Some(to), until);
        self.counters.redirects += 1;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use core::mem::MaybeUninit;
    use core::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_full_cache_forgets_what_expires_first() {
        let mut memory = vec![MaybeUninit::uninit(); 1 << 20];
        let mut cache = Destinations::new(&mut Arena::new(&mut memory)).unwrap();
        let ip = |index| IpAddr::from(Ipv4Addr::from_bits(index));
        for index in 1..=1000 {
            let until = Instant::from_micros(index.into());
            let entry = cache.entry(ip(index), until).unwrap();
            (entry.mtu, entry.mtu_until) = (index as usize, until);
        }
        let kept = (1..=1000).filter_map(|index| cache.mtu(ip(index), Instant::ZERO));
        assert!(kept.eq(1001 - DESTINATIONS_MAX..=1000));
    }
}
