//! The subnet manager's SMPs on their way: a window, retries and timeouts.

use std::collections::{BTreeMap, VecDeque};

use super::Outgoing;
use super::subnet::Place;
use crate::mad::smp::{self, Data};
use crate::mad::{self, Mad, class, method};
use crate::packet::PERMISSIVE_LID;
use crate::{MILLISECOND, Nanos};

/// As many as OpenSM keeps on the wire.
const WINDOW: usize = 4;
/// Doubled at each try, so that a silent node is given up after 1.55 s.
const FIRST_TIMEOUT: Nanos = 50 * MILLISECOND;
const TRIES: u32 = 5;

/// What the answer is for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// NodeInfo of whatever is behind this port, or of the subnet manager's own node.
    Explore(Option<Place>),
    Describe(usize),
    /// SwitchInfo before its change flag is cleared, and after.
    ReadSwitch(usize),
    ClearSwitch(usize),
    /// SwitchInfo at the end of a sweep, for a change that came during it.
    RecheckSwitch,
    ReadPort(Place),
    ReadPkeys(Place),
    SetPort(Place),
    Program,
}

pub(super) struct Request {
    pub purpose: Purpose,
    pub smp: Mad,
}

impl Request {
    /// A Get along `route`, which has at most 63 hops.
    pub fn get(purpose: Purpose, route: &[u8], attribute: u16, modifier: u32) -> Self {
        let mut smp = mad::request(class::SUBNET_DIRECTED, method::GET, attribute, modifier);
        smp::DR_SLID.set(&mut smp, PERMISSIVE_LID);
        smp::DR_DLID.set(&mut smp, PERMISSIVE_LID);
        smp::HOP_COUNT.set(&mut smp, route.len() as u8);
        for (hop, &port) in route.iter().enumerate() {
            smp::INITIAL_PATH.nth(hop + 1).set(&mut smp, port);
        }
        Self { purpose, smp }
    }

    pub fn set(purpose: Purpose, route: &[u8], attribute: u16, modifier: u32, data: &Data) -> Self {
        let mut request = Self::get(purpose, route, attribute, modifier);
        mad::METHOD.set(&mut request.smp, method::SET);
        smp::set_data(&mut request.smp, data);
        request
    }

    pub fn route(&self) -> Vec<u8> {
        let hops = usize::from(smp::HOP_COUNT.get(&self.smp));
        (1..=hops)
            .map(|hop| smp::INITIAL_PATH.nth(hop).get(&self.smp))
            .collect()
    }
}

struct Pending {
    request: Request,
    due: Nanos,
    tries: u32,
}

pub(super) struct Requests {
    queued: VecDeque<Request>,
    pending: BTreeMap<u64, Pending>,
    last_tid: u64,
}

impl Requests {
    pub fn new(last_tid: u64) -> Self {
        Self {
            queued: VecDeque::new(),
            pending: BTreeMap::new(),
            last_tid,
        }
    }

    pub fn queue(&mut self, request: Request) {
        self.queued.push_back(request);
    }

    /// Sends at the next poll, whatever the window holds.
    pub fn hurry(&mut self, mut request: Request) {
        self.last_tid += 1;
        mad::TID.set(&mut request.smp, self.last_tid);
        self.pending.insert(
            self.last_tid,
            Pending {
                request,
                due: 0,
                tries: 0,
            },
        );
    }

    /// Forgets the requests that a newer one makes wrong.
    pub fn cancel(&mut self, stale: impl Fn(&Request) -> bool) {
        self.pending.retain(|_, pending| !stale(&pending.request));
    }

    pub fn is_idle(&self) -> bool {
        self.queued.is_empty() && self.pending.is_empty()
    }

    pub fn deadline(&self) -> Option<Nanos> {
        let can_send = !self.queued.is_empty() && self.pending.len() < WINDOW;
        if can_send {
            Some(0)
        } else {
            self.pending.values().map(|pending| pending.due).min()
        }
    }

    /// The request that `response` answers.
    pub fn complete(&mut self, response: &Mad) -> Option<Request> {
        self.pending
            .remove(&mad::TID.get(response))
            .map(|pending| pending.request)
    }

    /// Sends what is due, and says whether a request ran out of tries.
    pub fn poll(&mut self, now: Nanos, out: &mut Vec<Outgoing>) -> bool {
        let before = self.pending.len();
        self.pending
            .retain(|_, pending| pending.due > now || pending.tries < TRIES);
        let gave_up = self.pending.len() < before;
        while self.pending.len() < WINDOW
            && let Some(request) = self.queued.pop_front()
        {
            self.hurry(request);
        }
        for pending in self
            .pending
            .values_mut()
            .filter(|pending| pending.due <= now)
        {
            pending.due = now + (FIRST_TIMEOUT << pending.tries);
            pending.tries += 1;
            out.push(Outgoing::Directed(pending.request.smp));
        }
        gave_up
    }
}
