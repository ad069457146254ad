//! `tcp_stream`: the time of a bulk transfer.

use anyhow::Result;

use super::pair::{CLIENT, Linux, Pair, SERVER, timed};
use super::report::Row;
use super::rig::{Bench, Rig, address, number, require};
use crate::firmware;

const MODES: [&str; 2] = ["datagram", "connected"];

pub(super) fn tcp_stream(rig: &Rig<'_>) -> Result<Vec<Row>> {
    const ECHOED_BYTES: usize = 1 << 20;
    let (bytes, server) = (rig.size(64usize << 20, 2 << 20), address(2));
    let per_byte =
        |output: &str| number(output, "time_us=").map(|micros| micros * 1000.0 / bytes as f64);
    let all_arrived = |arrived: f64| {
        require(
            arrived == bytes as f64,
            format!("{arrived} of {bytes} bytes arrived"),
        )
    };
    let mut linux = Linux::boot(rig)?;
    linux.0.serve(SERVER, "bench-tcp discard")?;
    let rows = MODES.into_iter().map(|mode| {
        linux.set_mode(mode)?;
        let mut pair = Pair::stock(rig, mode)?;
        // The discard service only counts; this compares.
        pair.lab.run(
            CLIENT,
            &format!("echo {server} --tcp -c 1 -s {ECHOED_BYTES} -q"),
        )?;
        let mut discarded = 0.0;
        let ours = |lab: &mut Bench| {
            let (output, share) = timed(lab, &format!("stream {server} -s {bytes}"))?;
            let total = number(&lab.run(SERVER, "counters")?, "tcp_discarded_bytes")?;
            all_arrived(total - std::mem::replace(&mut discarded, total))?;
            Ok((per_byte(&output)?, share))
        };
        let theirs = || {
            let (output, share) =
                timed(&mut linux.0, &format!("bench-tcp stream {server} {bytes}"))?;
            all_arrived(number(
                &linux.0.line(SERVER, "bench: discarded")?,
                "bytes=",
            )?)?;
            Ok((per_byte(&output)?, share))
        };
        let row = Row::new("tcp_stream", mode, "ns a byte", vec![], vec![]);
        pair.compare(rig, row, (&firmware::build()?, bytes >> 10), ours, theirs)
    });
    let rows = rows.collect::<Result<_>>()?;
    linux.finish()?;
    Ok(rows)
}
