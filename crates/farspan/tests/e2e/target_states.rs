//! What `status` and `probe` say of each target, and what becomes of the UDP flows of a dead one.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use farspan_lab::peers::app;
use farspan_lab::{Node, eventually, form_mesh, sandbox};
use serde_json::{Value, json};

use crate::crowd::{call, named};
use crate::rig::{HUB, Rig, TCP, UDP, Way};
use crate::sites::Site;
use crate::traffic::*;

const TWO: &str = "['127.0.0.1:81@exit', { target = '127.0.0.1:82@exit', backup = true }]";

on_every_path!(
    a_target_without_checks_stays_down_until_a_flow_reaches_it,
    a_udp_client_that_keeps_sending_leaves_a_target_that_fails_its_checks,
);

/// Waits until the first target of `service` is in `state`, and returns the service.
#[track_caller]
fn await_state(node: &Node, service: &str, state: &str) -> Value {
    eventually(&format!("the target to be {state}"), || {
        Some(node.service(service)).filter(|it| it["targets"][0]["state"] == state)
    })
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

#[track_caller]
fn assert_says(text: &Value, words: &str) {
    assert!(text.as_str().is_some_and(|text| text.contains(words)), "{text}");
}

fn a_target_without_checks_stays_down_until_a_flow_reaches_it(way: Way) {
    let _backup = named("127.0.0.1:82", 'b');
    let rig = Rig::pool(way, TCP, TWO);
    await_state(rig.entry(), "test", "unknown");
    let start = now();
    assert_eq!(call(rig.address).unwrap(), 'b');
    // The target is passed over for a second, and the end of that shows nothing.
    eventually("its pause to end", || (now() > start + 2).then_some(()));
    let service = rig.entry().service("test");
    let [dead, backup] = [0, 1].map(|index| &service["targets"][index]);
    assert_eq!([&dead["up"], &dead["state"]], [&json!(false), &json!("down")]);
    assert_says(&dead["error"], "refused");
    assert!((start..=now()).contains(&dead["since"].as_u64().unwrap()), "{dead}");
    assert_eq!([&backup["state"], &backup["error"]], [&json!("up"), &Value::Null]);
    assert_eq!([&service["state"], &service["error"]], [&json!("degraded"), &dead["error"]]);
    assert!(rig.entry().cli("status").success().contains(" is down since "));

    let _main = named("127.0.0.1:81", 'a');
    eventually("a flow to reach it", || (call(rig.address).unwrap() == 'a').then_some(()));
    assert_eq!(await_state(rig.entry(), "test", "up")["state"], "up");
}

#[test]
fn checks_give_a_routes_target_its_reason_and_clear_the_error_with_no_client() {
    sandbox::test(|| {
        let health = r#"{ interval = '50ms', timeout = '20s', send = "GET / HTTP/1.0\r\n\r\n", expect = ' 200 ' }"#;
        let site =
            Site::plain(&format!("routes = [{{ to = '127.0.0.1:8001', health = {health} }}]"));
        assert_eq!(site.get("/").status(), 502);
        assert_says(&await_state(&site.node, "shop", "down")["targets"][0]["error"], "refused");

        let ill = Origin::on("127.0.0.1:8001");
        eventually("the reason to change", || {
            let check = ill.accept();
            crate::proxies::head(&check);
            drop(check);
            let target = site.node.service("shop")["targets"][0].take();
            target["error"].as_str()?.contains("`expect`").then_some(())
        });
        drop(ill);
        let _app = app(8001, None);
        let service = await_state(&site.node, "shop", "up");
        assert_eq!([&service["state"], &service["error"]], [&json!("up"), &Value::Null]);
    });
}

#[test]
fn a_target_is_down_while_its_exit_is_and_unknown_when_that_returns() {
    sandbox::test(|| {
        let _origin = named("127.0.0.1:81", 'a');
        let mut rig = Rig::new(Way::ToSpoke, TCP, "127.0.0.1:81");
        assert_eq!(call(rig.address).unwrap(), 'a');
        rig.nodes[1].kill();
        let service = await_state(rig.entry(), "test", "down");
        assert_says(&service["targets"][0]["error"], "no way to exit");
        rig.nodes[1].start();
        assert_eq!(await_state(rig.entry(), "test", "unknown")["state"], "up");
    });
}

fn a_udp_client_that_keeps_sending_leaves_a_target_that_fails_its_checks(way: Way) {
    let main = udp("127.0.0.1:81");
    let _backup = named("127.0.0.1:82", 'b');
    let rig = Rig::pool(way, UDP, TWO);
    let client = udp("127.0.0.1:0");
    client.send_to(b"hello", rig.address).unwrap();
    assert_eq!(datagram(&main).0, b"hello");

    // It keeps its port and answers nothing, so only checks can tell.
    let health = "health = { interval = '50ms', timeout = '1s', send = 'ping', expect = 'b' }";
    rig.entry().edit("to = [", &format!("{health}\nto = ["));
    rig.entry().cli("reload").success();
    client.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    eventually("an answer from the backup", || {
        client.send_to(b"hello", rig.address).unwrap();
        client.recv(&mut [0]).ok()
    });
    assert_says(&rig.entry().record("closed")["error"], "health checks");
}

#[test]
fn probe_takes_the_names_that_status_shows_and_says_why_a_published_application_is_down() {
    sandbox::test(|| {
        let mut ams = Node::new("ams", &format!("[mesh]\n{HUB}\naccept_publish = '20022'"));
        let mut home = Node::new(
            "home",
            "[[publish]]\nname = 'app'\non = 'ams:20022'\nto = '127.0.0.1:81'\n\
             [[forward]]\nname = 'private'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:82'",
        );
        form_mesh(&mut ams, &mut home);
        home.process().says("is published at");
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
        let _origin = named("127.0.0.1:81", 'a');
        for (node, name) in names {
            assert_eq!(node.cli(&format!("probe {name} --json")).json()["ok"], true);
        }
        ams.cli("probe 127.0.0.1:82@home").fails(1, &["expose step"]);
        ams.cli("probe private@home").fails(1, &["no service or target"]);
    });
}
