//! The export to ClickHouse and `query --fleet`, on the real engine.

use std::fs;

use farspan_lab::load::Load;
use farspan_lab::{Node, eventually, peers, sandbox};

use crate::store::*;
use crate::traffic::*;

const EXPORT: &str = "[records]\nclickhouse = { url = 'http://127.0.0.1:8123', secret = 's3cret' }";
const USER: &str = "o'hara\\'); DROP TABLE flows; --";

#[test]
fn records_arrive_once_after_an_outage_and_a_lost_reply_and_give_the_same_answers() {
    sandbox::test(|| {
        let load = Load::start();
        let node = Node::running("ams", &format!("{EXPORT}\n{}", services(&load, USER)));
        visit("127.0.0.2", address(WEB), 30, 1000);
        visit("127.0.0.3", address(WEB), 4, 9000);
        visit_as_user();
        node.process().says("still trying to export");
        node.cli("query --fleet").fails(1, &["ClickHouse at http://127.0.0.1:8123"]);
        fs::write("lose-reply", "").unwrap();
        let _server = peers::clickhouse(8123);
        eventually("the first insert", || (!fs::exists("lose-reply").unwrap()).then_some(()));
        eventually("its repetition", || node.status()["records"]["error"].as_null());
        eventually("every record", || (rows(&node, "--fleet").len() >= 35).then_some(()));

        for question in [
            "--count",
            "--by client --sum bytes_down",
            "--by user,end",
            "--every 1s --mean bytes_up",
            "--where bytes_up>1000 --by service",
            "--where user!='ci' --count",
            "--where user\tcontains\t\"o'hara\" --by user",
            "--where client==127.0.0.0/30 --count",
            "--where service=='out'",
            "--until 10m --count",
        ] {
            assert_eq!(
                rows(&node, &format!("{question} --fleet")),
                rows(&node, question),
                "{question}"
            );
        }
        assert!(!node.process().log().contains("s3cret"));
    });
}

#[test]
fn check_proves_the_login() {
    sandbox::test(|| {
        let node =
            Node::new("ams", &format!("{EXPORT}\n[[proxy]]\nname = 'out'\nlisten = '127.0.0.1:0'"));
        node.cli("check --connect").fails(1, &["ClickHouse at http://127.0.0.1:8123", "refused"]);
        let _servers = (peers::clickhouse(8123), peers::app(8124, None));
        node.cli("check --connect").success();
        node.edit("s3cret", "wrong");
        node.cli("check --connect").fails(1, &["AUTHENTICATION_FAILED"]);
        node.edit("8123", "8124");
        node.cli("check --connect").fails(1, &["did not answer as ClickHouse does"]);
    });
}
