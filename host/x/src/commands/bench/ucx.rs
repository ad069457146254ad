//! What a short message costs in UCX, which stands beside `verbs_mlx5`.

use anyhow::Result;
use ironband_model::Family;

use super::report::median;
use super::rig::{Guest, Rig, require};

/// Debian's UCX brings LLVM with it.
const MEMORY_MIB: u32 = 1536;

/// The instructions of a send and of the poll that finds its echo. The median leaves out the polls
/// that also refill the receive queue, and sends' completions are not counted.
pub(super) fn short_message(rig: &Rig<'_>) -> Result<f64> {
    let counter = rig.counter()?;
    let mut lab = rig.counted_lab([Guest::linux("linux", "ucx")
        .on(Family::Mlx5)
        .with("memory", MEMORY_MIB)
        .with("packages", ["libucx0"])
        .counted_by(&counter)])?;
    lab.run("linux", "settle; bench-ucx")?;
    lab.finish()?;
    let rounds = counter.phases()?.pop().unwrap_or_default().rounds;
    require(!rounds.is_empty(), "UCX's marks are missing")?;
    let totals = rounds.iter().map(|round| round.iter().sum::<u64>() as f64);
    Ok(median(totals))
}
