//! `rpc`: the instructions of a server for one request and its reply.

use anyhow::Result;

use super::counter::Counter;
use super::report::{INSTRUCTIONS, Row};
use super::rig::{Guest, Rig};

const CONNECTIONS: usize = 100;
/// Those of a run.
pub(super) const REQUESTS: usize = 4000;
/// The phase marks of a run: the start, and the end of connecting, of the requests and of closing.
pub(super) const MARKS: usize = 4;
const REQUEST_PHASE: usize = 1;
/// The job of each of our servers, and its case.
const SERVERS: [(&str, &str); 2] = [
    ("answer", "two CQs for each connection"),
    ("share", "one CQ for all"),
];
const LINUX: &str = "linux";

/// Each server has a client of its own, at the address before. They are all the same firmware.
pub(super) fn rpc(rig: &Rig<'_>) -> Result<Vec<Row>> {
    let names = [SERVERS[0].0, SERVERS[1].0, LINUX];
    let sides = names.map(|name| (name, format!("to-{name}")));
    let counters = [rig.counter()?, rig.counter()?, rig.counter()?];
    let hosts = || (1..).step_by(2).zip(&sides);
    let mut guests = vec![rig.console("starter", 8)?];
    for ((host, (server, client)), counter) in hosts().zip(&counters) {
        let job =
            |name, host, job| rig.job(name, host, &format!("{job}-{CONNECTIONS}"), "datagram");
        guests.push(job(client, host, "ask")?);
        let server = match *server {
            LINUX => Guest::linux(LINUX, "rpc"),
            _ => job(server, host + 1, server)?,
        };
        guests.push(server.counted_by(counter));
    }
    let mut lab = rig.counted_lab(guests)?;
    for (host, (server, client)) in hosts() {
        if *server == LINUX {
            lab.link_up(LINUX, host + 1, "datagram")?;
            lab.run(LINUX, &format!("bench-rpc {CONNECTIONS} &"))?;
        }
        lab.await_ready(&[server, client])?;
    }
    lab.await_addresses(&["starter"])?;
    let runs = rig.runs().min(3);
    for (host, (server, client)) in (0..runs).flat_map(|_| hosts()) {
        lab.run_job("starter", host, &[client, server])?;
    }
    lab.finish()?;

    // The marks are at the first request and at the last.
    let costs = |counter: &Counter| counter.costs(runs, MARKS, REQUEST_PHASE, REQUESTS - 1);
    let rows = SERVERS.into_iter().zip(&counters);
    let rows = rows.map(|((job, case), counter)| {
        rig.profile(&format!("rpc {job}"), rig.example()?, REQUESTS, || {
            counter.profile(REQUEST_PHASE + 1)
        })?;
        let (ours, theirs) = (costs(counter)?, costs(&counters[2])?);
        Ok(Row::new("rpc", case, INSTRUCTIONS, ours, theirs))
    });
    rows.collect()
}
