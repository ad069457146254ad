//! `sm`: the time that a subnet manager takes to bring up a fat tree, as the fabric sees it.

use std::fs;
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ironband_fabric::packet::MANAGEMENT_VL;
use ironband_fabric::{Fabric, Packet, PortState, Topology, Verdict};

use super::report::Row;
use super::rig::{Bench, Guest, Rig, require};
use crate::firmware;

const MANAGER: &str = "manager";
/// With no log, and a wide window. `ftree`, `updn` and a window with no limit are no faster.
const OPENSM: &str = "opensm -B -R minhop --maxsmps 64 -D 0 -f /dev/null";
const TIMEOUT: Duration = Duration::from_secs(300);
/// Each look holds up the model, and none decides a time.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

/// An SMP that the manager has sent.
struct Sent {
    time: Instant,
    activates: bool,
}

/// Each run has a new fabric and a new guest, so neither side remembers anything.
pub(super) fn sm(rig: &Rig<'_>) -> Result<Vec<Row>> {
    // A leaf has as many adapters as there are spines.
    let (leaves, spines) = rig.size((36, 18), (4, 2));
    let topology = rig.scratch.join("fat-tree.topology");
    fs::write(&topology, Topology::fat_tree_file(leaves, spines, spines))?;
    let case = format!("{} adapters", usize::from(leaves) * usize::from(spines));
    let mut time = Row::new("sm", &case, "ms", vec![], vec![]);
    let mut smps = Row::new("sm", format!("{case}: sent"), "SMPs", vec![], vec![]).detail();
    for _ in 0..rig.runs() {
        let profiler = rig.profiler()?;
        let node = Guest::firmware(MANAGER, 1, &["sm=auto"]).counted_by(&profiler);
        let (mut lab, sent) = switch_on(rig, &topology, node)?;
        let ours = bring_up(&mut lab, &sent)?;
        if let Some(counter) = profiler {
            let elf = firmware::build()?;
            rig.profile("sm", &elf, ours.1 as usize, || counter.whole_profile())?;
        }
        lab.finish()?;

        let (mut lab, sent) = switch_on(rig, &topology, Guest::new(MANAGER, "linux"))?;
        let link = "until grep -q INIT /sys/class/infiniband/*/ports/1/state; do sleep 0.1; done";
        lab.0.await_prompts()?;
        lab.run(MANAGER, &format!("{link}; {OPENSM}"))?;
        let theirs = bring_up(&mut lab, &sent)?;
        lab.finish()?;

        time.ours.push(ours.0);
        time.peer.push(theirs.0);
        smps.ours.push(ours.1);
        smps.peer.push(theirs.1);
    }
    Ok(vec![time, smps])
}

fn switch_on(rig: &Rig<'_>, topology: &Path, node: Guest) -> Result<(Bench, Receiver<Sent>)> {
    let fabric = Guest::fabric()
        .with("sm", "none")
        .with("topology", topology);
    let lab = rig.timed_lab([fabric, node.with("adapter", "host1")])?;
    let (log, sent) = mpsc::channel();
    let missed = lab.0.with_card(MANAGER, move |world, card| {
        let manager = world.adapter(card);
        world.fabric_mut().set_filter(move |from, packet| {
            if from == manager && packet.headers().lrh.vl == MANAGEMENT_VL {
                let (time, activates) = (Instant::now(), activates(packet));
                let _ = log.send(Sent { time, activates });
            }
            Verdict::Pass
        });
        world.fabric().statistics().sent
    })?;
    require(missed == 0, "the manager started before the clock")?;
    Ok((lab, sent))
}

/// Whether an SMP is a Set of PortInfo that asks for the state Active.
fn activates(smp: &Packet) -> bool {
    let mad = smp.payload();
    mad.get(3) == Some(&0x02)
        && mad.get(16..18) == Some(&[0x00, 0x15])
        && mad.get(64 + 32).is_some_and(|byte| byte & 0x0f == 4)
}

/// The milliseconds from the manager's first SMP to the one that makes the last port active, and
/// how many it has sent by then.
fn bring_up(lab: &mut Bench, sent: &Receiver<Sent>) -> Result<(f64, f64)> {
    let started = Instant::now();
    while !(lab.0).with_card(MANAGER, |world, _| is_active(world.fabric()))? {
        require(
            started.elapsed() < TIMEOUT,
            "some ports never became active",
        )?;
        lab.0.sleep(LOOK_INTERVAL)?;
    }
    let sent: Vec<_> = sent.try_iter().collect();
    let last = sent.iter().rposition(|smp| smp.activates);
    let last = last.context("no SMP made a port active")?;
    let lost = (lab.0).with_card(MANAGER, |world, _| unrouted_pairs(world.fabric()))?;
    require(
        lost == 0,
        format_args!("{lost} pairs of adapters have no route"),
    )?;
    let time = sent[last].time - sent[0].time;
    Ok((time.as_secs_f64() * 1000.0, (last + 1) as f64))
}

fn is_active(fabric: &Fabric) -> bool {
    let state = |(node, port)| fabric.port(node, port).map(|port| port.state());
    (fabric.cables().flatten()).all(|end| state(end) == Some(PortState::Active))
}

/// A route counts only if it ends at the right adapter, so no two can share a LID.
fn unrouted_pairs(fabric: &Fabric) -> usize {
    let reaches = |from, to| {
        let route = fabric.route((from, 1), fabric.port(to, 1)?.lid())?;
        let &(switch, port) = route.last()?;
        (fabric.peer(switch, port)? == (to, 1)).then_some(())
    };
    let lost_from = |from| {
        let others = fabric.adapters().filter(|&to| to != from);
        others.filter(|&to| reaches(from, to).is_none()).count()
    };
    fabric.adapters().map(lost_from).sum()
}
