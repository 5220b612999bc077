//! What `status` and `probe` say of each target, and what becomes of the UDP flows of a dead one.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::support::*;

const TWO: &str = "['127.0.0.1:81@exit', { target = '127.0.0.1:82@exit', backup = true }]";

/// Waits until the first target of `service` is in `state`, and returns the service.
#[track_caller]
fn await_state(node: &Node, service: &str, state: &str) -> Value {
    eventually(&format!("the target to be {state}"), || {
        Some(node.service(service)).filter(|service| service["targets"][0]["state"] == state)
    })
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

#[lab::test(Local, ToSpoke)]
fn a_target_without_checks_stays_down_until_a_flow_reaches_it(topology: Topology) {
    let _backup = named_origin("127.0.0.1:82", 'b');
    let testbed = Testbed::pool(topology, TCP, TWO);
    await_state(testbed.entry(), "test", "unknown");
    let start = now();
    assert_eq!(origin_of_new_flow(testbed.address).unwrap(), 'b');
    // The target is skipped for a second, and must still be shown as down after that.
    wait_until("its pause to end", || now() > start + 2);
    let service = testbed.entry().service("test");
    let [dead, backup] = [0, 1].map(|index| &service["targets"][index]);
    assert_eq!([&dead["up"], &dead["state"]], [&json!(false), &json!("down")]);
    assert_contains(&dead["error"], "refused");
    assert!((start..=now()).contains(&dead["since"].as_u64().unwrap()), "{dead}");
    assert_eq!([&backup["state"], &backup["error"]], [&json!("up"), &Value::Null]);
    assert_eq!([&service["state"], &service["error"]], [&json!("degraded"), &dead["error"]]);
    assert!(testbed.entry().cli("status").success().contains(" is down since "));

    let _main = named_origin("127.0.0.1:81", 'a');
    wait_until("a flow to reach it", || origin_of_new_flow(testbed.address).unwrap() == 'a');
    assert_eq!(await_state(testbed.entry(), "test", "up")["state"], "up");
}

#[lab::test]
fn checks_give_a_routes_target_its_reason_and_clear_the_error_with_no_client() {
    let health = r#"{ interval = '50ms', timeout = '20s', send = "GET / HTTP/1.0\r\n\r\n", expect = ' 200 ' }"#;
    let site = Site::plain(&format!("routes = [{{ to = '127.0.0.1:8001', health = {health} }}]"));
    assert_eq!(site.get("/").status(), 502);
    assert_contains(&await_state(&site.node, "shop", "down")["targets"][0]["error"], "refused");

    let unhealthy = Origin::on("127.0.0.1:8001");
    eventually("the reason to change", || {
        let check = unhealthy.accept();
        read_head(&check);
        drop(check);
        let target = site.node.service("shop")["targets"][0].take();
        target["error"].as_str()?.contains("`expect`").then_some(())
    });
    drop(unhealthy);
    let _app = app(8001, None);
    let service = await_state(&site.node, "shop", "up");
    assert_eq!([&service["state"], &service["error"]], [&json!("up"), &Value::Null]);
}

#[lab::test]
fn a_target_is_down_while_its_exit_is_and_unknown_when_that_returns() {
    let _origin = named_origin("127.0.0.1:81", 'a');
    let mut testbed = Testbed::new(ToSpoke, TCP, "127.0.0.1:81");
    assert_eq!(origin_of_new_flow(testbed.address).unwrap(), 'a');
    testbed.nodes[1].kill();
    let service = await_state(testbed.entry(), "test", "down");
    assert_contains(&service["targets"][0]["error"], "no path to exit");
    testbed.nodes[1].start();
    assert_eq!(await_state(testbed.entry(), "test", "unknown")["state"], "up");
}

#[lab::test(Local, ToSpoke)]
fn a_udp_client_that_keeps_sending_leaves_a_target_that_fails_its_checks(topology: Topology) {
    let main = udp("127.0.0.1:81");
    let _backup = named_origin("127.0.0.1:82", 'b');
    let testbed = Testbed::pool(topology, UDP, TWO);
    let client = udp("127.0.0.1:0");
    client.send_to(b"hello", testbed.address).unwrap();
    assert_eq!(datagram(&main).0, b"hello");

    // The target keeps its port and answers nothing, so only health checks can detect that.
    let health = "health = { interval = '50ms', timeout = '1s', send = 'ping', expect = 'b' }";
    testbed.entry().edit("to = [", &format!("{health}\nto = ["));
    testbed.entry().reload();
    client.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    eventually("an answer from the backup", || {
        client.send_to(b"hello", testbed.address).unwrap();
        client.recv(&mut [0]).ok()
    });
    assert_contains(&testbed.entry().record("closed")["error"], "health checks");
}

#[lab::test]
fn probe_takes_the_names_that_status_shows_and_says_why_a_published_application_is_down() {
    let [ams, home] = start_pair(
        ["ams", "home"],
        &format!("[mesh]\n{HUB}\naccept_publish = '20022'"),
        "[[publish]]\nname = 'app'\non = 'ams:20022'\nto = '127.0.0.1:81'\n\
         [[forward]]\nname = 'private'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:82'",
    );
    home.process().await_log("is published at");
    assert_eq!(ams.service("tcp:20022")["targets"][0]["target"], "app@home");
    let names = [
        (&ams, "app@home"),
        (&ams, "tcp:20022"),
        (&ams, "127.0.0.1:81@home"),
        (&home, "app"),
        (&home, "app@home"),
    ];
    for (node, name) in names {
        node.cli(&format!("probe {name}")).fails(1, &["dial step", "127.0.0.1:81", "refused"]);
    }
    let _origin = named_origin("127.0.0.1:81", 'a');
    for (node, name) in names {
        assert_eq!(node.cli(&format!("probe {name} --json")).json()["ok"], true);
    }
    ams.cli("probe 127.0.0.1:82@home").fails(1, &["expose step"]);
    ams.cli("probe private@home").fails(1, &["no service or target"]);
}
