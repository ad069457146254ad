//! The first half of a sweep: finding every node and port by directed routes.

use super::requests::{Purpose, Request, Requests};
use super::subnet::{Node, Place, Port, Subnet};
use crate::agent::PortState;
use crate::mad;
use crate::mad::smp::{self, Data, attribute, node_info, switch_info, tables};

/// P_Key tables are programmed as far as 128 slots.
const PKEY_BLOCKS_MAX: usize = 4;
/// A host that made up a new GUID for each answer could otherwise keep a sweep going.
const NODES_MAX: usize = 1 << 14;

pub(super) fn start(requests: &mut Requests) {
    requests.queue(Request::get(
        Purpose::Explore(None),
        &[],
        attribute::NODE_INFO,
        0,
    ));
}

/// Records an answer, and asks what it leads to.
pub(super) fn record(
    subnet: &mut Subnet,
    requests: &mut Requests,
    request: &Request,
    data: Data,
) -> Option<()> {
    let route = request.route();
    match request.purpose {
        Purpose::Explore(from) => found_node(subnet, requests, from, route, data)?,
        Purpose::Describe(node) => subnet.nodes.get_mut(node)?.description = data,
        // The change flag is cleared before the ports are read, so that no change is missed.
        Purpose::ReadSwitch(node) => {
            let mut data = data;
            switch_info::PORT_STATE_CHANGE.set(&mut data, true);
            requests.queue(Request::set(
                Purpose::ClearSwitch(node),
                &route,
                attribute::SWITCH_INFO,
                0,
                &data,
            ));
        }
        Purpose::ClearSwitch(index) => {
            let node = subnet.nodes.get_mut(index)?;
            node.switch_info = Some(data);
            for &number in node.ports.keys() {
                let purpose = Purpose::ReadPort((index, number));
                requests.queue(Request::get(
                    purpose,
                    &route,
                    attribute::PORT_INFO,
                    number.into(),
                ));
            }
        }
        Purpose::ReadPort(place) => found_port(subnet, requests, place, data)?,
        Purpose::ReadPkeys(place) => {
            subnet
                .port_mut(place)?
                .pkey_blocks
                .insert(mad::MODIFIER.get(&request.smp) as u16, data);
        }
        Purpose::RecheckSwitch | Purpose::SetPort(_) | Purpose::Program => {}
    }
    Some(())
}

fn found_node(
    subnet: &mut Subnet,
    requests: &mut Requests,
    from: Option<Place>,
    route: Vec<u8>,
    info: Data,
) -> Option<()> {
    let is_switch = node_info::NODE_TYPE.get(&info) == node_info::SWITCH;
    let guid = node_info::NODE_GUID.get(&info);
    let index = *subnet
        .by_node_guid
        .get(&guid)
        .unwrap_or(&subnet.nodes.len());
    if index == NODES_MAX {
        return None;
    }
    if index == subnet.nodes.len() {
        let mut node = Node::new(is_switch);
        requests.queue(Request::get(
            Purpose::Describe(index),
            &route,
            attribute::NODE_DESCRIPTION,
            0,
        ));
        if is_switch {
            let numbers = 0..=node_info::PORTS.get(&info);
            node.ports
                .extend(numbers.map(|number| (number, Port::new(route.clone(), info))));
            requests.queue(Request::get(
                Purpose::ReadSwitch(index),
                &route,
                attribute::SWITCH_INFO,
                0,
            ));
        }
        subnet.nodes.push(node);
        subnet.by_node_guid.insert(guid, index);
    }

    let here = (index, node_info::LOCAL_PORT.get(&info));
    if !subnet.nodes[index].is_switch && subnet.port(here).is_none() {
        requests.queue(Request::get(
            Purpose::ReadPort(here),
            &route,
            attribute::PORT_INFO,
            here.1.into(),
        ));
        subnet.nodes[index]
            .ports
            .insert(here.1, Port::new(route, info));
    }
    let Some(from) = from else {
        subnet.home = node_info::PORT_GUID.get(&info);
        return Some(());
    };
    // A port that already has another neighbour is a second node with the same GUID.
    let port = subnet
        .port_mut(here)
        .filter(|port| port.peer.is_none_or(|peer| peer == from))?;
    port.peer = Some(from);
    subnet.port_mut(from)?.peer = Some(here);
    Some(())
}

fn found_port(
    subnet: &mut Subnet,
    requests: &mut Requests,
    place: Place,
    info: Data,
) -> Option<()> {
    let is_end = subnet.is_end_port(place);
    let port = subnet.port_mut(place)?;
    port.info = Some(info);
    let leads_on = place.1 != 0 && (!is_end || port.route.is_empty());
    if leads_on
        && port.peer.is_none()
        && port.state() > PortState::Down
        && port.route.len() < smp::HOPS_MAX.into()
    {
        let route = [&port.route[..], &[place.1]].concat();
        requests.queue(Request::get(
            Purpose::Explore(Some(place)),
            &route,
            attribute::NODE_INFO,
            0,
        ));
    }
    if is_end {
        let slots = usize::from(node_info::PARTITION_CAP.get(&port.node_info));
        for block in 0..slots.div_ceil(tables::PKEYS_PER_BLOCK).min(PKEY_BLOCKS_MAX) {
            requests.queue(Request::get(
                Purpose::ReadPkeys(place),
                &port.route,
                attribute::PKEY_TABLE,
                block as u32,
            ));
        }
        let guid = port.guid();
        subnet.end_ports.entry(guid).or_insert(place);
    }
    Some(())
}
