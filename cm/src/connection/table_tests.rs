//! Pins every state against every input, and checks what must hold of the table as a whole.

use std::string::{String, ToString};
use std::vec::Vec;
use std::{format, vec};

use super::cep::{Action, Input, State, Wait, step};

/// By state, and written apart from the table. An input that a state does not list is ignored.
/// `REJ-n` has reason n, and plain `REJ` the owner's.
const OUTCOMES: &str = "
Idle         Connect ReqSent REQ, Req ReqRcvd, LookUp SidrReqSent SIDR-REQ, SidrReq SidrReqRcvd
ReqSent      MraReq MraReqRcvd wait, Rep RepRcvd rtr+rts, Rej Idle, Stale Idle REJ-10
ReqSent      Close Idle REJ-4, Timeout Idle REJ-4, Fault Idle REJ-4
MraReqRcvd   MraReq MraReqRcvd wait, Rep RepRcvd rtr+rts, Rej Idle, Stale Idle REJ-10
MraReqRcvd   Close Idle REJ-4, Timeout Idle REJ-4, Fault Idle REJ-4
ReqRcvd      Req MraReqSent MRA, Accept ReqRcvd rtr, QpReady RepSent REP, Rej Idle
ReqRcvd      Close Idle REJ, Timeout Idle REJ-3, Fault Idle REJ-3, Stale Idle REJ-10
MraReqSent   Req MraReqSent MRA, Accept MraReqSent rtr, QpReady RepSent REP, Rej Idle
MraReqSent   Close Idle REJ, Timeout Idle REJ-3, Fault Idle REJ-3, Stale Idle REJ-10
RepSent      Req RepSent REP-again, MraRep MraRepRcvd wait, Rtu Established rts, Data Established rts
RepSent      Dreq DreqRcvd, Rej TimeWait, Close TimeWait REJ, Timeout TimeWait REJ-4
RepSent      Fault TimeWait REJ-1, Stale TimeWait REJ-10
MraRepRcvd   MraRep MraRepRcvd wait, Rtu Established rts, Data Established rts
MraRepRcvd   Dreq DreqRcvd, Rej TimeWait, Close TimeWait REJ, Timeout TimeWait REJ-4
MraRepRcvd   Fault TimeWait REJ-1, Stale TimeWait REJ-10
RepRcvd      Rep MraRepSent MRA, QpReady Established RTU, Rej TimeWait, Close TimeWait REJ
RepRcvd      Timeout TimeWait REJ-4, Fault TimeWait REJ-1, Stale TimeWait REJ-10
MraRepSent   Rep MraRepSent MRA, QpReady Established RTU, Rej TimeWait, Close TimeWait REJ
MraRepSent   Timeout TimeWait REJ-4, Fault TimeWait REJ-1, Stale TimeWait REJ-10
Established  Rep Established RTU, Lap Established APR, ProposePath LapSent LAP, Rej TimeWait
Established  Dreq DreqRcvd, Close DreqSent DREQ, Fault DreqSent DREQ, Stale DreqSent DREQ
LapSent      Rep LapSent RTU, Lap LapSent APR, MraLap MraLapRcvd wait, Rej TimeWait
LapSent      Apr Established, Timeout Established
LapSent      Dreq DreqRcvd, Close DreqSent DREQ, Fault DreqSent DREQ, Stale DreqSent DREQ
MraLapRcvd   Rep MraLapRcvd RTU, Lap MraLapRcvd APR, MraLap MraLapRcvd wait, Rej TimeWait
MraLapRcvd   Apr Established, Timeout Established
MraLapRcvd   Dreq DreqRcvd, Close DreqSent DREQ, Fault DreqSent DREQ, Stale DreqSent DREQ
DreqSent     Drep TimeWait, Rej TimeWait, Timeout TimeWait, Dreq TimeWait DREP
DreqRcvd     QpReady TimeWait DREP, Close TimeWait DREP, Timeout TimeWait DREP, Fault TimeWait DREP
TimeWait     Dreq TimeWait DREP, Req TimeWait REJ-10, Rep TimeWait REJ-10, Timeout Idle
SidrReqSent  SidrRep Idle, Close Idle, Timeout Idle, Fault Idle
SidrReqRcvd  Accept Idle SIDR-REP, Close Idle SIDR-NO, Timeout Idle SIDR-NO, Fault Idle SIDR-NO
";

fn word(action: Action) -> String {
    match action {
        Action::SendRej(reason) => return format!("REJ-{}", reason.0),
        Action::Nothing => "",
        Action::SendReq => "REQ",
        Action::SendMra => "MRA",
        Action::SendOwnersRej => "REJ",
        Action::SendRep => "REP",
        Action::RepeatRep => "REP-again",
        Action::SendRtu => "RTU",
        Action::SendDreq => "DREQ",
        Action::SendDrep => "DREP",
        Action::SendLap => "LAP",
        Action::SendApr => "APR",
        Action::SendSidrReq => "SIDR-REQ",
        Action::SendSidrRep => "SIDR-REP",
        Action::SendSidrRefusal => "SIDR-NO",
        Action::WaitLonger => "wait",
        Action::QpToReceive => "rtr",
        Action::QpToSend => "rts",
        Action::QpToReceiveAndSend => "rtr+rts",
    }
    .to_string()
}

fn pinned(state: State, input: Input) -> Option<&'static str> {
    let rows = OUTCOMES.lines().filter_map(|line| line.split_once(' '));
    let cells = rows
        .filter(|row| row.0 == state.name())
        .flat_map(|row| row.1.split(','));
    let mut cells = cells.filter_map(|cell| cell.trim().split_once(' '));
    cells.find(|cell| cell.0 == input.name()).map(|cell| cell.1)
}

#[test]
fn every_state_and_input_has_its_pinned_outcome() {
    for &state in State::ALL {
        for &input in Input::ALL {
            let outcome = step(state, input)
                .map(|(next, action)| format!("{} {}", next.name(), word(action)));
            assert_eq!(
                outcome.as_deref().map(str::trim),
                pinned(state, input),
                "{input:?} in {state:?}"
            );
        }
    }
}

#[test]
fn every_state_is_reachable_from_idle() {
    let mut reached = vec![State::Idle];
    for _ in State::ALL {
        let next = reached.iter().flat_map(|&state| {
            Input::ALL
                .iter()
                .filter_map(move |&input| step(state, input))
        });
        for state in next.map(|(state, _)| state).collect::<Vec<_>>() {
            if !reached.contains(&state) {
                reached.push(state);
            }
        }
    }
    assert_eq!(reached.len(), State::ALL.len());
}

#[test]
fn every_state_that_waits_acts_on_its_timeout() {
    for &state in State::ALL {
        assert_eq!(
            step(state, Input::Timeout).is_some(),
            state.wait() != Wait::Nothing,
            "{state:?}"
        );
    }
}

#[test]
fn a_close_or_a_fault_and_two_timeouts_end_any_state_with_no_help_from_the_peer() {
    for &start in State::ALL {
        for first in [Input::Close, Input::Fault] {
            let after = |state, input| step(state, input).map_or(state, |(next, _)| next);
            let closed = after(start, first);
            assert!(closed.is_over(), "{first:?} in {start:?}");
            assert_eq!(
                after(after(closed, Input::Timeout), Input::Timeout),
                State::Idle
            );
        }
    }
}

#[test]
fn no_input_revives_a_connection_that_is_over() {
    for &state in State::ALL
        .iter()
        .filter(|state| state.is_over() && **state != State::Idle)
    {
        for (next, _) in Input::ALL.iter().filter_map(|&input| step(state, input)) {
            assert!(next.is_over(), "{state:?} leads to {next:?}");
        }
    }
}
