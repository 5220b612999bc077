//! A real etcd cluster. Each member is on a host of its own behind the current one. Clients need a
//! certificate and a login: `ops` may do anything, and `node` only what a node must.

use crate::{Ca, Host, Issued, Output, Process, eventually, run, tool};

pub const PASSWORD: &str = "etcd-s3cret";

pub struct Etcd {
    members: Vec<Member>,
    ca: Ca,
    client: Issued,
}

struct Member {
    host: Host,
    process: Option<Process>,
}

impl Etcd {
    pub fn start(size: usize) -> Self {
        let router = Host::current();
        let ca = Ca::new("etcd");
        router.sysctl("ipv4/ip_forward", "1");
        let members = (0..size).map(|index| {
            let host = router.add_neighbour(
                [&format!("etcd{index}"), "eth0"],
                [&format!("10.9.{index}."), &format!("fd09:{index}::")],
            );
            host.ip(&format!("route add default via 10.9.{index}.1"));
            Member { host, process: None }
        });
        let mut etcd = Self { members: members.collect(), client: ca.issue("client"), ca };
        (0..size).for_each(|index| etcd.resume(index));
        eventually("etcd to have a leader", || {
            (etcd.control("get /").code == Some(0)).then_some(())
        });
        let users = ["root", "ops", "node"].map(|user| format!("user add {user}:{PASSWORD}"));
        let roles = [
            "role add node",
            "role grant-permission node --prefix read /farspan/",
            "role grant-permission node --prefix write /farspan/nodes/",
            "user grant-role node node",
            "user grant-role ops root",
            "user grant-role root root",
            "auth enable",
        ];
        users
            .iter()
            .map(String::as_str)
            .chain(roles)
            .for_each(|line| _ = etcd.control(line).success());
        (0..size).for_each(|index| etcd.await_member(index));
        etcd
    }

    /// A `[fleet]` for `user` and these members.
    pub fn table(&self, user: &str, members: &[usize]) -> String {
        let urls = members.iter().map(|&index| url(index)).collect::<Vec<_>>();
        let Issued { cert, key } = &self.client;
        format!(
            "[fleet]\netcd = {urls:?}\nuser = '{user}'\nsecret = '{PASSWORD}'\nca = {:?}\ncert = {cert:?}\nkey = {key:?}\n",
            self.ca.file
        )
    }

    /// Runs etcdctl as `ops`.
    pub fn as_ops(&self, line: &str) -> String {
        self.control(&format!("--user ops:{PASSWORD} {line}")).success()
    }

    /// Waits until a member has caught up with a leader.
    pub fn await_member(&self, index: usize) {
        let line = format!("--user ops:{PASSWORD} get /");
        eventually("a member of etcd", || {
            (self.control_at(index, &line).code == Some(0)).then_some(())
        });
    }

    pub fn kill(&mut self, index: usize) {
        self.members[index].process = None;
    }

    pub fn resume(&mut self, index: usize) {
        let peer = |index| format!("http://10.9.{index}.2:2380");
        let cluster = (0..self.members.len())
            .map(|index| format!("m{index}={}", peer(index)))
            .collect::<Vec<_>>()
            .join(",");
        let issued = self.ca.issue(&format!("10.9.{index}.2"));
        let arguments = format!(
            "--name m{index} --initial-cluster {cluster} --listen-peer-urls {0} --initial-advertise-peer-urls {0} \
             --listen-client-urls {1} --advertise-client-urls {1} --bcrypt-cost 4 --client-cert-auth",
            peer(index),
            url(index)
        );
        let mut command = tool("etcd");
        command
            .args(arguments.split(' '))
            .arg("--cert-file")
            .arg(issued.cert)
            .arg("--key-file")
            .arg(issued.key);
        command.arg("--trusted-ca-file").arg(&self.ca.file);
        let Member { host, process } = &mut self.members[index];
        *process = Some(host.within(|| Process::start(&mut command)));
    }

    /// Cuts a member off from the other two, or heals that. Clients still reach it.
    pub fn isolate(&self, index: usize, is_cut: bool) {
        for other in (0..self.members.len()).filter(|&other| other != index) {
            self.members[index].host.ip(&format!(
                "route {} blackhole 10.9.{other}.2",
                if is_cut { "add" } else { "del" }
            ));
        }
    }

    fn control(&self, line: &str) -> Output {
        self.control_at(0, line)
    }

    fn control_at(&self, index: usize, line: &str) -> Output {
        let mut command = tool("etcdctl");
        command
            .args([
                "--dial-timeout",
                "30s",
                "--command-timeout",
                "30s",
                "--endpoints",
                &url(index),
                "--cacert",
            ])
            .arg(&self.ca.file);
        run(command
            .arg("--cert")
            .arg(&self.client.cert)
            .arg("--key")
            .arg(&self.client.key)
            .args(line.split(' ')))
    }
}

fn url(index: usize) -> String {
    format!("https://10.9.{index}.2:2379")
}
