//! A member that has been granted nothing costs a node a bounded amount, whatever it asks.

use farspan_mesh::proto::frame::FlowFrame;
use farspan_mesh::proto::requests::{CircuitRequest, ShieldRulesRequest, SpeedtestRequest};
use farspan_model::{CloseCode, Protocol};
use parking_lot::Mutex;

use super::mock_member::*;
use crate::support::*;

const FORWARD: &str = "[[forward]]\nname = 'test'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:80'";

/// Keeps a member connected that takes circuits, and answers none.
fn bystander(name: &str, hub: &Node) -> ClosedLoop {
    keep_reading(MockMember::join(name, hub).trunk())
}

fn keep_reading(trunk: MockTrunk) -> ClosedLoop {
    let trunk = Mutex::new(trunk);
    ClosedLoop::start(1, move || {
        while trunk.lock().poll()?.is_some() {}
        Ok(())
    })
}

fn open_circuit(trunk: &mut MockTrunk, path: &[&str]) -> u64 {
    let remaining = path.iter().map(|name| name.parse().unwrap()).collect();
    trunk.open(
        Layer::Hop,
        Protocol::Tcp,
        &CircuitRequest { traversed: Vec::new(), remaining, generation: None },
    )
}

/// Returns once the node has dealt with all that was sent before.
fn catch_up(trunk: &mut MockTrunk) {
    trunk.ask(&dial("127.0.0.1:1")).unwrap_err();
}

#[lab::test]
fn refusals_of_one_member_are_all_counted_and_leave_few_records() {
    let hub = start_hub("", "expose = '127.0.0.1:22'");
    let mut trunk = MockMember::join("mock", &hub).trunk();
    for target in ["127.0.0.1:80", "127.0.0.2:22"].repeat(250) {
        assert_eq!(trunk.ask(&dial(target)), Err(CloseCode::NotExposed));
    }
    wait_until("all to be counted", || hub.status()["exit"]["ended"]["not_exposed"] == 500);
    catch_up(&mut MockMember::join("other", &hub).trunk());
    let records = eventually("the record of another member", || {
        Some(hub.records()).filter(|all| all.iter().any(|record| record["path"][0] == "other"))
    });
    assert!((100..120).contains(&records.len()), "{}", records.len());
}

#[lab::test]
fn one_member_cannot_take_the_places_that_all_share_by_any_number_of_trunks() {
    let hub = start_hub("", "");
    let member = MockMember::join("mock", &hub);
    let mut other = MockMember::join("other", &hub).trunk();
    let mut trunks = [0, 1, 2, 3].map(|worker| member.connect("hub", 7443, worker).unwrap());
    let test = SpeedtestRequest { is_download: false };
    assert_eq!(trunks.iter_mut().flat_map(|trunk| trunk.ask(&test)).count(), 2);
    assert_eq!((0..40).flat_map(|round| trunks[round % 4].ask(&ShieldRulesRequest)).count(), 8);
    assert!(other.ask(&test).and(other.ask(&ShieldRulesRequest)).is_ok());
}

#[lab::test]
fn transit_leads_a_member_only_to_other_nodes_and_only_while_it_is_offered() {
    let hub = start_hub("", "transit = true");
    let far = bystander("far", &hub);
    let mut trunk = MockMember::join("mock", &hub).trunk();
    for path in [&["mock"][..], &["far", "mock"], &["far", "hub", "far"]] {
        let circuit = open_circuit(&mut trunk, path);
        assert_eq!(trunk.await_reset(Layer::Hop, circuit), CloseCode::Unreachable, "{path:?}");
    }
    let circuit = open_circuit(&mut trunk, &["far"]);
    catch_up(&mut trunk);
    hub.edit("transit = true", "transit = false");
    hub.reload();
    assert_eq!(trunk.await_reset(Layer::Hop, circuit), CloseCode::NotExposed);
    far.assert_no_failures();
}

#[lab::test]
fn a_message_that_would_not_fit_the_next_hop_ends_only_its_senders_trunk() {
    let hub = start_hub("", "");
    let far = bystander("far", &hub);
    let mut trunk = MockMember::join("mock", &hub).trunk();
    let circuit = open_circuit(&mut trunk, &["far"]);
    trunk.send(Layer::Hop, circuit, circuit_message(vec![0; (65 << 10) - 10].into()));
    let why = eventually("the trunk to close", || trunk.poll().err());
    assert!(why.to_string().ends_with("message that is too long"), "{why}");
    far.assert_no_failures();
}

#[lab::test]
fn more_trunks_give_a_member_no_more_circuits() {
    let hub = start_hub("", "");
    let others = ["far", "near"].map(|name| bystander(name, &hub));
    let member = MockMember::join("mock", &hub);
    let mut first = member.trunk();
    (0..4096).for_each(|_| _ = open_circuit(&mut first, &["far"]));
    catch_up(&mut first);
    let mut second = member.trunk();
    let circuit = open_circuit(&mut second, &["near"]);
    assert_eq!(second.await_reset(Layer::Hop, circuit), CloseCode::FlowLimit);
    others.into_iter().for_each(ClosedLoop::assert_no_failures);
}

#[lab::test]
fn circuits_that_stall_are_closed_before_they_take_the_memory_of_a_transit_node() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let hub = start_hub("memory_limit = '16MiB'", FORWARD);
    let old = connect(hub.address("test"));
    origin_of(&old).unwrap();
    let mut far = MockMember::join("far", &hub).trunk();
    far.acknowledges_data = false;
    let far = keep_reading(far);
    let mut trunk = MockMember::join("mock", &hub).trunk();
    eventually("a circuit to be closed for its memory", || {
        for _ in 0..100 {
            let circuit = open_circuit(&mut trunk, &["far"]);
            trunk.send(Layer::Hop, circuit, circuit_message(vec![0; 16 << 10].into()));
        }
        std::iter::from_fn(|| trunk.poll().unwrap()).find(|arrival| {
            matches!(&arrival.body, FlowFrame::Reset { close_reason, .. } if close_reason.code == CloseCode::Shutdown)
        })
    });
    eventually("a new flow", || origin_of_new_flow(hub.address("test")).ok());
    assert_delivers(&old, &old, b"still open");
    far.assert_no_failures();
}

#[lab::test]
fn data_for_flows_that_are_never_opened_leaves_the_memory_to_others() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let hub = start_hub("memory_limit = '16MiB'", FORWARD);
    let mut trunk = MockMember::join("mock", &hub).trunk();
    for _ in 0..1000 {
        let flow = trunk.number(Layer::EndToEnd);
        trunk.send(Layer::EndToEnd, flow, first_data(vec![0; 16 << 10].into()));
    }
    catch_up(&mut trunk);
    assert!(hub.status()["memory"]["used"].as_u64().unwrap() < 6 << 20);
    assert_eq!(origin_of_new_flow(hub.address("test")).unwrap(), 'a');
}

#[lab::test]
fn a_member_is_cut_off_when_it_connects_or_changes_its_notice_without_pause() {
    let hub = start_hub("", "");
    let member = MockMember::join("mock", &hub);
    let notices: Vec<_> = (1..1000).map(|serial| member.notice(serial, &[], &[])).collect();
    let mut trunk = member.trunk();
    let _ = notices.into_iter().try_for_each(|notice| trunk.send_frame(notice));
    hub.process().await_log("it changes its notice too often");

    let refusal = (0..3000).find_map(|_| member.connect("hub", 7443, 0).err());
    assert_eq!(refusal.unwrap().to_string(), "mock connects too often");
    catch_up(&mut MockMember::join("other", &hub).trunk());
}

#[lab::test]
fn a_member_loses_sessions_whose_history_takes_too_much_memory() {
    let hub = start_hub("", "");
    let member = MockMember::join("mock", &hub);
    let open = |worker| {
        let mut trunk = member.connect("hub", 7443, worker).unwrap();
        // The node must remember which of the numbers below this one it has seen.
        let flow = trunk.number(Layer::EndToEnd) + (1 << 21);
        trunk.send(Layer::EndToEnd, flow, FlowFrame::Connected);
        trunk
    };
    let mut trunks: Vec<_> = (0..70).map(open).collect();
    let why =
        eventually("a trunk to close", || trunks.iter_mut().find_map(|trunk| trunk.poll().err()));
    assert_eq!(why.to_string(), "it makes this node hold too much memory");
}
