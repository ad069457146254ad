//! `ping_rtt`: the time of a round trip.

use anyhow::Result;

use super::pair::{CLIENT, Linux, Pair, timed};
use super::report::Row;
use super::rig::{Bench, Rig, address, number};
use crate::firmware;

pub(super) fn ping_rtt(rig: &Rig<'_>) -> Result<Vec<Row>> {
    let mut linux = Linux::boot(rig)?;
    linux.set_mode("datagram")?;
    let rows = vec![
        ping(rig, &mut linux, 56, "56 bytes")?,
        ping(rig, &mut linux, 100, "100 bytes")?,
    ];
    linux.finish()?;
    Ok(rows)
}

fn ping(rig: &Rig<'_>, linux: &mut Linux, size: usize, case: &str) -> Result<Row> {
    let (count, server) = (rig.size(3000, 100), address(2));
    let ours = |lab: &mut Bench| {
        let (output, share) = timed(
            lab,
            &format!("ping {server} -s {size} -c {count} -i 0 -W 60 -q"),
        )?;
        Ok((number(&output, "p50_us=")?, share))
    };
    let theirs = || {
        // To a file, since a console would slow it. -A sends each request when the last is answered.
        let (_, share) = timed(
            &mut linux.0,
            &format!("ping -n -A -s {size} -c {count} -W 60 {server} > /tmp/ping"),
        )?;
        let script = format!(
            "! grep -e wrong -e BAD -e DUP /tmp/ping && grep ' {count} received' /tmp/ping &&
            echo median $(sed -n 's/.*time=//p' /tmp/ping | sort -g | sed -n {}p)",
            count / 2
        );
        Ok((
            number(&linux.0.run(CLIENT, &script)?, "median")? * 1000.0,
            share,
        ))
    };
    let row = Row::new("ping_rtt", case, "µs", vec![], vec![]);
    let pair = Pair::stock(rig)?;
    pair.compare(rig, row, (&firmware::build()?, count), ours, theirs)
}
