//! The suites of tests that are not labs.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::tally::Tally;
use crate::commands::{bench, sim};
use crate::project::{self, cargo};
use crate::terminal::progress;
use crate::tools::cache;
use crate::{firmware, process};

/// The simulator's flags, for each of its runs.
const SIMULATIONS: &[&str] = &["--seeds 0..500 --coverage 85"];
const SIMULATIONS_LONG: &[&str] = &[
    "--family mlx5 --seeds 0..20000 --coverage 100",
    "--family mthca --seeds 0..10000",
    "--seeds 0..10000",
];
const SM_SEEDS: &str = "0..500";
const SM_SEEDS_LONG: &str = "0..10000";
const CARGO_FUZZ: &str = "cargo-fuzz@^0.13";
const FUZZ_SECONDS: u32 = 300;

pub(super) struct Suite {
    pub name: &'static str,
    /// Only `--long` runs it.
    pub long: bool,
    /// Told whether `--long` was given.
    pub run: fn(&mut Tally, bool) -> Result<()>,
}

pub(super) const ALL: &[Suite] = &[
    Suite {
        name: "examples",
        long: false,
        run: |tally, _| build_examples(tally),
    },
    Suite {
        name: "rust",
        long: false,
        run: |tally, _| rust_tests_matching("", tally),
    },
    Suite {
        name: "simulator",
        long: false,
        run: simulate,
    },
    Suite {
        name: "sm-simulator",
        long: false,
        run: simulate_subnets,
    },
    Suite {
        name: "loom",
        long: false,
        run: |tally, _| tally.rust("loom", &mut cargo("test --test loom")),
    },
    Suite {
        name: "miri",
        long: false,
        run: |tally, _| miri(tally),
    },
    Suite {
        name: "bench",
        long: true,
        run: |tally, _| {
            tally.test("bench, one short pass", bench::check);
            Ok(())
        },
    },
    Suite {
        name: "cards",
        long: true,
        run: |tally, _| on_each_card(tally),
    },
    Suite {
        name: "reproducible",
        long: true,
        run: |tally, _| {
            tally.test("reproducible", super::reproducible::check);
            Ok(())
        },
    },
    Suite {
        name: "install",
        long: true,
        run: |tally, _| super::install::run(tally),
    },
    Suite {
        name: "fuzz",
        long: true,
        run: |tally, _| fuzz(tally),
    },
];

/// A link keeps one core busy, so this is quicker than leaving each to the test that boots it.
fn build_examples(tally: &mut Tally) -> Result<()> {
    let mut build = firmware::cargo("build --release --package ironband-x86 --examples")?;
    tally.test("examples", || succeeds(&mut build));
    Ok(())
}

pub(super) fn rust_tests_matching(filter: &str, tally: &mut Tally) -> Result<()> {
    // Only tests that read real captures and topologies from there are marked `#[ignore]`.
    let has_shared = project::root().join("../shared").is_dir();
    let ignored = has_shared.then_some("--include-ignored");
    for mut command in [
        cargo("test --no-fail-fast"),
        cargo("test --package ironband-x86 --lib"),
        firmware::decoder_cargo("test")?,
    ] {
        tally.rust("rust", command.arg("--").args(ignored).arg(filter))?;
    }
    Ok(())
}

/// All host tests of the layers above the driver, on each kind of card but the default.
fn on_each_card(tally: &mut Tally) -> Result<()> {
    let kinds = process::output(&mut cargo("run --package ironband-tests --example cards"))?;
    for kind in kinds.lines().skip(1) {
        let mut tests = cargo(
            "test --no-fail-fast --test client --test cm --test ipoib --test interfaces \
             -- --skip ::on_all:: --skip ::on_physical::",
        );
        tally.rust(kind, tests.env("IRONBAND_CARD", kind))?;
    }
    Ok(())
}

fn succeeds(command: &mut Command) -> Result<()> {
    let status = process::status(command)?;
    ensure!(status.success(), "it ended with {status}");
    Ok(())
}

fn simulate(tally: &mut Tally, long: bool) -> Result<()> {
    for flags in if long { SIMULATIONS_LONG } else { SIMULATIONS } {
        let mut simulator = sim::simulator()?;
        tally.test(&format!("simulator {flags}"), || {
            succeeds(simulator.args(flags.split(' ')))
        });
    }
    Ok(())
}

fn simulate_subnets(tally: &mut Tally, long: bool) -> Result<()> {
    let seeds = if long { SM_SEEDS_LONG } else { SM_SEEDS };
    let mut simulator = sim::simulator()?;
    tally.test(&format!("sm-simulator, seeds {seeds}"), || {
        succeeds(simulator.args(["--sm", "--seeds", seeds]))
    });
    Ok(())
}

/// Pools, buffers and rings. Miri comes only with nightly compilers, and is never installed here.
fn miri(tally: &mut Tally) -> Result<()> {
    let nightly = |words: &str| {
        let mut command = Command::new("rustup");
        command
            .current_dir(project::root())
            .env("RUSTUP_AUTO_INSTALL", "0");
        command.args(["run", "nightly"]).args(words.split(' '));
        command
    };
    let sysroot = process::output(&mut nightly("rustc --print sysroot"));
    let has = |part| {
        sysroot
            .as_ref()
            .is_ok_and(|root| Path::new(root.trim()).join(part).exists())
    };
    if has("bin/cargo-miri") && has("lib/rustlib/src") {
        tally.rust(
            "miri",
            &mut nightly("cargo miri test --package ironband-hca --lib"),
        )
    } else {
        tally.skip(
            "miri",
            "it needs `rustup toolchain install nightly --component miri,rust-src`",
        );
        Ok(())
    }
}

fn fuzz(tally: &mut Tally) -> Result<()> {
    let tool = cache::entry("cargo-fuzz", CARGO_FUZZ, |folder| {
        let _progress = progress(format!("Building {CARGO_FUZZ}"));
        let mut install = cargo(&format!("install --debug --locked {CARGO_FUZZ}"));
        process::output(install.arg("--root").arg(folder)).map(drop)
    })?;
    let cargo_fuzz = |action| {
        let mut command = Command::new(tool.join("bin/cargo-fuzz"));
        command
            .current_dir(project::root())
            .args([action, "--fuzz-dir", "tests/fuzz"]);
        command
    };
    for target in process::output(&mut cargo_fuzz("list"))?.lines() {
        // Sanitizers need a nightly compiler.
        let mut run = cargo_fuzz("run");
        run.args([
            "--sanitizer",
            "none",
            target,
            "--",
            "-verbosity=0",
            "-print_final_stats=1",
            "-dict=tests/fuzz/words.dict",
        ]);
        run.arg(format!("-max_total_time={FUZZ_SECONDS}"));
        tally.test(&format!("fuzz/{target}"), || succeeds(&mut run));
    }
    Ok(())
}
