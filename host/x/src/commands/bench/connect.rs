//! `connect`: the time to make and close many connections.

use anyhow::Result;

use super::pair::{CLIENT, Linux, Pair, SERVER, Sample, Stopwatch};
use super::report::Row;
use super::rig::{Bench, Rig, address, number};

/// The rows of cmtime's table that follow one another, and together are its whole run.
const CMTIME_STEPS: [&str; 4] = ["full connect", "disconnect", "destroy qp", "destroy id"];

pub(super) fn connect(rig: &Rig<'_>) -> Result<Vec<Row>> {
    let count = rig.size(1000, 20);
    let mut linux = Linux::boot(rig)?;
    linux.set_mode("datagram")?;
    let client = rig.job(CLIENT, 1, &format!("connect-{count}"), "datagram")?;
    let server = rig.job(SERVER, 2, &format!("accept-{count}"), "datagram")?;
    let mut pair = Pair::boot(rig, [client, server])?;
    pair.lab.await_ready(&[CLIENT, SERVER])?;
    let ours = |lab: &mut Bench| {
        let watch = Stopwatch::start(&lab.0.model_clock());
        lab.start_job(SERVER, 1)?;
        let micros = number(&lab.line(CLIENT, "bench: connected")?, "time_us=")?;
        let share = watch.model_share();
        lab.line(CLIENT, "bench: done")?;
        lab.line(SERVER, "bench: done")?;
        Ok((micros / 1000.0, share))
    };
    let mut port = 7470;
    let theirs = || {
        port += 1;
        cmtime(&mut linux.0, count, port)
    };
    let row = Row::new(
        "connect",
        format!("{count} connections"),
        "ms",
        vec![],
        vec![],
    );
    let row = pair.compare(rig, row, (rig.example()?, count), ours, theirs)?;
    linux.finish()?;
    Ok(vec![row])
}

/// cmtime goes on to a second test, without QPs, which is left out.
fn cmtime(lab: &mut Bench, count: usize, port: u16) -> Result<Sample> {
    let (flags, server) = (format!("-c {count} -p {port} -t 60000"), address(2));
    let script = format!(
        "cmtime {flags} -b {server} > /dev/null &
        until ss -Hltn | grep -q :{port}; do sleep 0.1; done"
    );
    lab.run(SERVER, &script)?;
    let clock = lab.0.model_clock();
    let (mut watch, mut share) = (Stopwatch::start(&clock), 0.0);
    let output = lab.run_showing(CLIENT, &format!("cmtime {flags} -s {server}"), |line| {
        if line.ends_with("QPs test") {
            watch = Stopwatch::start(&clock);
        } else if line.starts_with("qp_conn") {
            share = watch.model_share();
        }
    })?;
    lab.run(SERVER, "while pidof cmtime; do sleep 0.1; done")?;
    Ok((cmtime_micros(&output)? / 1000.0, share))
}

fn cmtime_micros(output: &str) -> Result<f64> {
    let total = |step: &str| {
        let row = output.lines().find_map(|line| line.strip_prefix(step));
        // The average for one connection comes first.
        let columns = row.unwrap_or_default().trim_start();
        number(columns, " ")
    };
    CMTIME_STEPS.into_iter().map(total).sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn cmtimes_total_is_that_of_its_first_table() {
        let table = |scale: u32| {
            let steps = [
                "full connect",
                "resolve route",
                "disconnect",
                "destroy id",
                "destroy qp",
            ];
            let row = |(step, total)| format!("{step:13} {:10} {:10} {:10}\n", 7, total * scale, 9);
            steps
                .into_iter()
                .zip([1000, 77, 200, 30, 4])
                .map(row)
                .collect::<String>()
        };
        assert_eq!(
            super::cmtime_micros(&(table(1) + &table(2))).unwrap(),
            1234.0
        );
        assert!(super::cmtime_micros("full connect 1 2").is_err());
    }
}
