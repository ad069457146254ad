//! `bench`: what the firmware costs beside Linux, as docs/benchmarks.md describes it.

mod boot;
mod connect;
mod counter;
mod memory;
mod pair;
mod ping;
mod publish;
mod report;
mod rig;
mod rpc;
mod scale;
mod sm;
mod tcp;
mod ucx;
mod udp;
mod verbs;

use std::path::PathBuf;
use std::time::Instant;
use std::{fs, thread};

use anyhow::Result;
use clap::ValueEnum;

use crate::terminal::progress;
use crate::tools::qemu::Accel;
use crate::{Failure, Verdict, say};
use report::{Report, Row};
use rig::Rig;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Name {
    Verbs,
    VerbsMlx5,
    Bus,
    Rpc,
    UdpEcho,
    PingRtt,
    TcpStream,
    TcpLoss,
    Connect,
    Boot,
    Scale,
    Sm,
    Memory,
}

type Run = fn(&Rig<'_>) -> Result<Vec<Row>>;

/// Each run, after the benchmarks that it has rows for.
const RUNS: &[(&[Name], Run)] = &[
    (&[Name::Verbs, Name::Bus], verbs::mlx4),
    (&[Name::VerbsMlx5, Name::Bus], verbs::mlx5),
    (&[Name::Bus], verbs::mthca),
    (&[Name::Rpc], rpc::rpc),
    (&[Name::UdpEcho], udp::udp_echo),
    (&[Name::PingRtt], ping::ping_rtt),
    (&[Name::TcpStream], tcp::tcp_stream),
    (&[Name::TcpLoss], tcp::tcp_loss),
    (&[Name::Connect], connect::connect),
    (&[Name::Boot], boot::boot),
    (&[Name::Scale], scale::scale),
    (&[Name::Sm], sm::sm),
];

#[derive(Default, clap::Args)]
pub(crate) struct Args {
    /// Which benchmarks to run [default: all]
    #[arg(value_enum, value_name = "NAME")]
    names: Vec<Name>,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
    /// One short pass, whose times mean little
    #[arg(long)]
    quick: bool,
    /// How many times each side runs [default: 5]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    runs: Option<u8>,
    /// Write profiles of the firmware to FOLDER; this slows its timed runs
    #[arg(long, value_name = "FOLDER")]
    profile: Option<PathBuf>,
    /// Put the figures in docs/benchmarks.md, its chart and the README
    #[arg(long, conflicts_with_all = ["names", "quick", "profile"])]
    publish: bool,
    /// How QEMU runs the timed guests; counted ones are always emulated
    #[arg(long, value_enum, default_value_t)]
    accel: Accel,
    /// Copy every node's console to standard error
    #[arg(short, long)]
    verbose: bool,
}

pub(crate) fn run(args: &Args) -> Result<Verdict> {
    let (rig, started, mut report) = (Rig::new(args)?, Instant::now(), Report::default());
    let failure = super::failure_of(measure(&rig, &mut report))?;
    if args.json {
        let mut json = report.json();
        json["passed"] = failure.is_none().into();
        json["error"] = failure.clone().into();
        say!("{json}");
    } else {
        let tables = [
            report.case_table(),
            report.memory_table(),
            report.summary_table(),
        ];
        tables
            .iter()
            .filter(|table| !table.is_empty())
            .for_each(|table| say!("{table}"));
    }
    if let Some(failure) = failure {
        return Err(Failure(failure).into());
    }
    if args.publish {
        publish::publish(&report, &conditions(&rig, started))?;
    }
    Ok(Verdict::Passed)
}

/// The short pass of the tests. It checks that everything runs and that the data arrives.
pub(crate) fn check() -> Result<()> {
    let args = Args {
        quick: true,
        ..Args::default()
    };
    let mut report = Report::default();
    measure(&Rig::new(&args)?, &mut report)?;
    say!("{}", report.memory_table());
    let measured = report
        .headlines()
        .filter(|line| line.row.ratio().is_normal());
    rig::require(
        measured.count() == report::TARGETS.len(),
        format_args!("a ratio is missing:\n{}", report.case_table()),
    )
}

fn measure(rig: &Rig<'_>, report: &mut Report) -> Result<()> {
    let wanted = |name| rig.args.names.is_empty() || rig.args.names.contains(&name);
    let begin = |name: Name| {
        let label = name.to_possible_value()?;
        wanted(name).then(|| progress(format!("Measuring {}", label.get_name())))
    };
    for (names, run) in RUNS {
        if let Some(_progress) = names.iter().copied().find_map(begin) {
            let mut rows = run(rig)?;
            rows.retain(|row| Name::from_str(row.name, false).is_ok_and(wanted));
            report.rows.append(&mut rows);
        }
    }
    if let Some(_progress) = begin(Name::Memory) {
        report.memory = memory::memory(rig)?;
    }
    Ok(())
}

fn conditions(rig: &Rig<'_>, started: Instant) -> String {
    let about = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = about
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    format!(
        "Measured under {} on {} cores of {}, with {} runs of each side, in {:.0} minutes.",
        rig.args.accel.flags()[1].to_uppercase(),
        thread::available_parallelism().map_or(1, usize::from),
        model.map_or("an unknown processor", |(_, name)| name),
        rig.runs(),
        (started.elapsed().as_secs_f64() / 60.0).ceil(),
    )
}
