//! A farspan node as its operator sees it: a file, a state folder, commands and a log.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::build_folder;
use crate::{Host, Output, Process, ProcessHandle, TIMEOUT, eventually, run, socket_buffers, tool};

/// The binary of this build, run as an ordinary user with no capability.
pub fn farspan() -> Command {
    unprivileged(&build_folder().join("farspan"))
}

fn unprivileged(binary: &Path) -> Command {
    let mut command = tool("unshare");
    command.args(["--map-user=1000", "--map-group=1000"]).arg(binary);
    command
}

/// The binary of this build, run with every capability that the sandbox has.
pub fn privileged_farspan() -> Command {
    Command::new(build_folder().join("farspan"))
}

pub struct Node {
    pub name: String,
    process: Option<Process>,
    host: Host,
    folder: TempDir,
    /// A library that the node's commands preload.
    preload: Option<PathBuf>,
}

impl Node {
    /// A node on the current host that is not running yet; see [`Self::configure`].
    pub fn new(name: &str, config: &str) -> Self {
        let host = Host::current();
        let folder = TempDir::new().unwrap();
        let node = Self { name: name.into(), process: None, host, folder, preload: None };
        node.configure(config);
        node
    }

    pub fn running(name: &str, config: &str) -> Self {
        let mut node = Self::new(name, config);
        node.start();
        node
    }

    /// Writes the file. `config` follows the node's name and state folder in `[node]`.
    pub fn configure(&self, config: &str) {
        let text = format!("[node]\nname = '{}'\nstate_dir = 'state'\n{config}\n", self.name);
        fs::write(self.path("farspan.toml"), text).unwrap();
    }

    /// Replaces `old`, which must be there, in the file.
    #[track_caller]
    pub fn edit(&self, old: &str, new: &str) {
        let text = fs::read_to_string(self.path("farspan.toml")).unwrap();
        assert!(text.contains(old), "{text}");
        fs::write(self.path("farspan.toml"), text.replace(old, new)).unwrap();
    }

    /// Adds `tables` to the end of the file.
    pub fn append(&self, tables: &str) {
        let text = fs::read_to_string(self.path("farspan.toml")).unwrap();
        fs::write(self.path("farspan.toml"), format!("{text}{tables}\n")).unwrap();
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    /// From its next start, the node gets socket buffers of at most [`socket_buffers::CAP`].
    pub fn cap_socket_buffers(&mut self) {
        self.preload = Some(socket_buffers::library());
    }

    /// A path beside the configuration file.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Has the node's commands, and its next upgrade, use `binary` in place of this build's.
    pub fn install(&self, binary: &Path) {
        std::os::unix::fs::symlink(binary, self.path("installed.new")).unwrap();
        fs::rename(self.path("installed.new"), self.path("installed")).unwrap();
    }

    /// Lets every user through to the node's folder.
    pub fn make_world_readable(&self) {
        for folder in self.folder.path().ancestors().take(2) {
            fs::set_permissions(folder, fs::Permissions::from_mode(0o755)).unwrap();
        }
    }

    /// Runs `farspan` with these arguments to its end.
    pub fn cli(&self, arguments: &str) -> Output {
        self.host.within(|| run(&mut self.command(arguments)))
    }

    /// Starts `farspan` with these arguments.
    pub fn background(&self, arguments: &str) -> Process {
        self.host.within(|| Process::start(&mut self.command(arguments)))
    }

    /// Runs the file, and returns once the listeners are bound.
    pub fn start(&mut self) {
        self.start_by(&mut self.command("run"));
    }

    /// As [`Self::start`], by a command of the caller's.
    pub fn start_by(&mut self, command: &mut Command) {
        self.kill();
        self.process = Some(self.host.within(|| Process::start(command.current_dir(&self.folder))));
        eventually("the node to be ready", || {
            assert!(self.process_mut().is_running(), "{} has exited", self.name);
            self.control(&json!({ "command": "status" })).map(drop)
        });
    }

    /// Reloads the file, which must succeed.
    #[track_caller]
    pub fn reload(&self) {
        self.cli("reload").success();
    }

    /// Replaces the worker, which must succeed.
    #[track_caller]
    pub fn upgrade(&self) {
        self.cli("upgrade").success();
    }

    /// Stops the node with SIGTERM, and checks that it exits cleanly.
    #[track_caller]
    pub fn stop(&mut self) {
        self.process().signal(Signal::TERM);
        assert_eq!(self.process_mut().exit_code(), Some(0));
    }

    /// Sets the soft limit on the worker's descriptors.
    pub fn limit_descriptors(&self, current: Option<u64>) {
        let limit = Rlimit { current, ..getrlimit(Resource::Nofile) };
        prlimit(Some(self.worker().0), Resource::Nofile, limit).unwrap();
    }

    /// Ends the node with SIGKILL, and waits until its workers have released their ports.
    pub fn kill(&mut self) {
        if self.process.take().is_some()
            && let Ok(lock) = fs::File::open(self.path("state/workers.lock"))
        {
            eventually("the workers to end", || lock.try_lock().ok());
        }
    }

    /// The worker that serves. This sends the worker no request, so it works when that is stopped
    /// or overloaded.
    pub fn worker(&self) -> ProcessHandle {
        let socket = fs::read_link(self.path("state/control.sock")).unwrap();
        let pid = socket.to_str().unwrap().trim_matches(|c: char| !c.is_ascii_digit());
        ProcessHandle(Pid::from_raw(pid.parse().unwrap()).unwrap())
    }

    /// The supervisor, whose log is also its workers'.
    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("the node was not started")
    }

    pub fn process_mut(&mut self) -> &mut Process {
        self.process.as_mut().expect("the node was not started")
    }

    pub fn status(&self) -> Value {
        self.cli("status --json").json()
    }

    /// The status of the service called `name`.
    pub fn service(&self, name: &str) -> Value {
        find_service(&self.status(), name).clone()
    }

    /// Where the service called `name` listens.
    pub fn address(&self, name: &str) -> SocketAddr {
        let status = eventually("the status", || self.control(&json!({ "command": "status" })));
        find_service(&status, name)["listen"][0].as_str().unwrap().parse().unwrap()
    }

    /// The flow records that the node has logged so far.
    pub fn records(&self) -> Vec<Value> {
        let log = self.process().log();
        let records = log.lines().filter_map(|line| line.split_once(" flow {"));
        records.filter_map(|(_, rest)| serde_json::from_str(&format!("{{{rest}")).ok()).collect()
    }

    /// Waits for the record of a flow that ended for `reason`.
    #[track_caller]
    pub fn record(&self, reason: &str) -> Value {
        eventually(&format!("a flow of {} to end as {reason}", self.name), || {
            self.records().into_iter().find(|record| record["end"] == reason)
        })
    }

    /// Waits for the first record that `matches`.
    #[track_caller]
    pub fn find_record(&self, matches: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("a record of {}", self.name), || {
            self.records().into_iter().find(&matches)
        })
    }

    /// Waits until `count` flows of `service` have ended for `reason`.
    #[track_caller]
    pub fn await_ended(&self, service: &str, reason: &str, count: usize) {
        eventually(&format!("{count} flows to end as {reason}"), || {
            let status = self.control(&json!({ "command": "status" }))?;
            (find_service(&status, service)["ended"][reason] == count).then_some(())
        });
    }

    /// A token from `mesh invite` with these arguments.
    pub fn invite(&self, arguments: &str) -> String {
        self.cli(&format!("mesh invite {arguments} --json")).json()["token"]
            .as_str()
            .unwrap()
            .into()
    }

    /// Waits until flows to the last of `path` take it.
    #[track_caller]
    pub fn await_path(&self, path: &[&str]) {
        eventually(&format!("the path {path:?}"), || {
            let route = self.control(&json!({ "command": "route", "node": path.last() }))?;
            (route["path"] == json!(path)).then_some(())
        });
    }

    /// The row of `mesh nodes` for `peer`, or null.
    pub fn peer(&self, peer: &str) -> Value {
        let nodes = self.cli("mesh nodes --json").json();
        nodes
            .as_array()
            .unwrap()
            .iter()
            .find(|node| node["name"] == peer)
            .cloned()
            .unwrap_or_default()
    }

    /// Joins the mesh of `hub`, and starts.
    pub fn join(&mut self, hub: &Self) {
        self.cli(&format!("mesh join {}", hub.invite(&self.name))).success();
        self.start();
        hub.await_trunk(&self.name);
        self.await_trunk(&hub.name);
    }

    /// Waits until there is a path to `peer`.
    #[track_caller]
    pub fn await_trunk(&self, peer: &str) {
        eventually(&format!("a trunk from {} to {peer}", self.name), || {
            let nodes = self.control(&json!({ "command": "nodes" }))?;
            nodes
                .as_array()?
                .iter()
                .find(|node| node["name"] == peer && node["up"] == true)
                .map(drop)
        });
    }

    /// Sends `request` to the control socket, and returns the reply unless that is an error. The
    /// waits poll this way because a command costs a process each time.
    fn control(&self, request: &Value) -> Option<Value> {
        let mut socket = UnixStream::connect(self.path("state/control.sock")).ok()?;
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.write_all(format!("{request}\n").as_bytes()).ok()?;
        let reply = BufReader::new(socket).lines().next()?.ok()?;
        serde_json::from_str::<Value>(&reply).ok()?.get_mut("Ok").map(Value::take)
    }

    fn command(&self, arguments: &str) -> Command {
        let installed = self.path("installed");
        let mut command = if installed.exists() { unprivileged(&installed) } else { farspan() };
        command.args(arguments.split(' ')).current_dir(&self.folder);
        command.envs(self.preload.iter().map(|library| ("LD_PRELOAD", library)));
        command
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.kill();
        }
    }
}

/// Founds a mesh on `hub`, whose file must say where it listens, has `spoke` join, and starts both.
pub fn form_mesh(hub: &mut Node, spoke: &mut Node) {
    hub.cli("mesh init").success();
    hub.start();
    spoke.join(hub);
}

#[track_caller]
fn find_service<'a>(status: &'a Value, name: &str) -> &'a Value {
    let services = status["services"].as_array().unwrap();
    services.iter().find(|service| service["name"] == name).unwrap()
}
