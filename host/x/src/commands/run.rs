//! `run`: the firmware's console, beside a peer.

use anyhow::Result;

use super::pair::{NODE, PEER_ADDRESS, Pair};
use crate::Verdict;
use crate::lab::{self, Lab};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    pair: Pair,
}

pub(crate) fn run(args: &Args) -> Result<Verdict> {
    let spec = args.pair.spec()?;
    let mut lab = Lab::switch_on(&spec, &args.pair.options)?;
    lab.play(&spec, 0, drop)?;
    eprintln!("The peer is at {PEER_ADDRESS}.");
    lab::attach(&mut lab, NODE).map_err(|error| lab.with_tails(error))
}
