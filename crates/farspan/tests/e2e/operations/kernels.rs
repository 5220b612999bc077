//! Kernels unlike the one that runs the tests. A seccomp filter gives their answers.

use std::fs;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::support::*;

/// Has `call` return `-errno` where its argument number `index` is `value`, in this thread and in
/// all that it starts.
fn response(call: libc::c_long, (index, value): (u8, i32), errno: i32) {
    let condition =
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value as u64);
    let filter = SeccompFilter::new(
        [(call, vec![SeccompRule::new(vec![condition.unwrap()]).unwrap()])].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(errno as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

#[lab::test]
fn without_ipv6_every_wildcard_listener_takes_ipv4() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    response(libc::SYS_socket, (0, libc::AF_INET6), libc::EAFNOSUPPORT);
    let config = "[admin]\nlisten = '[::]:9180'\ntoken = 't0ken'\n[mesh]\nlisten = '[::]:7443'\n\
                  [[forward]]\nname = 'web'\nlisten = '[::]:8080'\nprotocol = 'both'\nto = '127.0.0.1:80'";
    let mut hub = Node::new("hub", config);
    form_mesh(&mut hub, &mut Node::new("spoke", ""));
    let web = address("127.0.0.1:8080");
    hub.upgrade();
    assert_eq!(
        (origin_of_new_flow(web).unwrap(), origin_of_datagram(&udp("127.0.0.1:0"), web)),
        ('a', 'a')
    );
    run(tool("curl").args(["-q", "-sSf", "http://127.0.0.1:9180/live"])).success();

    hub.edit("[::]:8080", "[::1]:8081");
    let refusal = hub.cli("reload");
    assert!(refusal.stderr.contains("IPv6 switched off"), "{refusal}");
}

#[lab::test]
fn a_file_is_served_whole_where_a_read_that_may_not_wait_returns_nothing() {
    response(libc::SYS_preadv2, (5, libc::RWF_NOWAIT), 0);
    let site = "[[site]]\nname = 'shop'\nlisten = '127.0.0.1:8080'\nroutes = [{ files = 'www' }]";
    let mut node = Node::new("edge", site);
    let body = random_bytes(1, 1 << 20);
    fs::create_dir(node.path("www")).unwrap();
    fs::write(node.path("www/file"), &body).unwrap();
    node.start();
    run(tool("curl").args(["-q", "-sSf", "-o", "body", "http://127.0.0.1:8080/file"])).success();
    assert!(fs::read("body").unwrap() == body);
}
