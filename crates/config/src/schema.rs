//! What the file may say. `docs/configuration.md` is its reference.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use farspan_model::units::{parse_duration, parse_size};
use farspan_model::{
    AddressRule, Expose, ExposeRule, Host, ParseError, Protocol, Target, parse_advertised,
    parse_listen,
};

use crate::plan::{Forward, MAX_THREADS, Mesh, Node, Plan, Secret};
use crate::reader::{Result, Table, Value, document};

/// Below this, the fixed buffers of a trunk would not fit.
const MIN_MEMORY: u64 = 8 << 20;
const MAX_SERVICE_NAME: usize = 64;

pub(crate) fn compile(text: &str, folder: &Path) -> Result<Plan> {
    let document = document(text)?;
    let root = Table::new(document.get_ref(), "the file", 0..0, &["node", "mesh", "forward"])?;
    let mut taken = Taken::default();
    Ok(Plan {
        node: root.optional("node", |value| node(value, folder))?.unwrap_or_default(),
        mesh: root.optional("mesh", |value| mesh(value, folder, &mut taken))?.unwrap_or_default(),
        forwards: root
            .optional("forward", |all| all.list(|value| forward(value, &mut taken)))?
            .unwrap_or_default(),
    })
}

fn node(value: Value<'_>, folder: &Path) -> Result<Node> {
    let table = value
        .table("[node]", &["name", "state_dir", "threads", "drain_timeout", "memory_limit"])?;
    let default = Node::default();
    Ok(Node {
        name: table.optional("name", Value::parse)?,
        state_dir: table
            .optional("state_dir", |value| path(value, folder))?
            .unwrap_or(default.state_dir),
        threads: table
            .optional("threads", |value| value.count(MAX_THREADS))?
            .unwrap_or(default.threads),
        drain_timeout: table
            .optional("drain_timeout", |value| value.parse_with(parse_duration))?
            .unwrap_or(default.drain_timeout),
        memory_limit: table.optional("memory_limit", memory_limit)?.unwrap_or(default.memory_limit),
    })
}

fn memory_limit(value: Value<'_>) -> Result<usize> {
    match value.parse_with(parse_size)? {
        ..MIN_MEMORY => Err(value.problem("`memory_limit` is too small", "8MiB is the least")),
        bytes => Ok(usize::try_from(bytes).unwrap_or(usize::MAX)),
    }
}

fn mesh(value: Value<'_>, folder: &Path, taken: &mut Taken) -> Result<Mesh> {
    let table = value.table("[mesh]", &["listen", "advertise", "expose", "join"])?;
    Ok(Mesh {
        listen: table
            .optional("listen", |value| taken.listen(value, &[Protocol::Udp], "the mesh".into()))?,
        advertise: table
            .optional("advertise", |all| all.list(|value| value.parse_with(parse_advertised)))?
            .unwrap_or_default(),
        expose: Expose(table.optional("expose", |all| all.list(expose_rule))?.unwrap_or_default()),
        join: table.optional("join", |value| secret(value, folder))?,
    })
}

fn expose_rule(value: Value<'_>) -> Result<ExposeRule> {
    if !value.is_table() {
        return Ok(ExposeRule { target: value.parse()?, nodes: None, within: None });
    }
    let table = value.table("an `expose` rule", &["target", "nodes", "within"])?;
    let target: AddressRule = table.require("target", "127.0.0.1:22")?.parse()?;
    let within = table.optional("within", |all| match target.is_for_names() {
        true => all.nonempty_list(|value| value.parse_with(AddressRule::parse_prefix)),
        false => Err(all.problem(
            "`within` is for rules that name a host",
            "remove it; the target already says where",
        )),
    })?;
    Ok(ExposeRule {
        target,
        nodes: table.optional("nodes", |all| all.nonempty_list(Value::parse))?,
        within,
    })
}

fn secret(value: Value<'_>, folder: &Path) -> Result<Secret> {
    if !value.is_table() {
        return Ok(Secret::Given(Box::new(value.parse()?)));
    }
    let table = value.table("a secret", &["file", "env"])?;
    match (table.get("file"), table.get("env")) {
        (Some(file), None) => path(file, folder).map(Secret::File),
        (None, Some(name)) => name.parse_with(|name| Ok(Secret::Env(name.into()))),
        _ => Err(value.problem(
            "a secret needs exactly one source",
            "write { file = \"path\" } or { env = \"NAME\" }",
        )),
    }
}

fn forward(value: Value<'_>, taken: &mut Taken) -> Result<Forward> {
    let table =
        value.table("[[forward]]", &["name", "listen", "protocol", "to", "idle_timeout"])?;
    let name = taken.name(table.require("name", "web")?)?;
    let protocols = table
        .optional("protocol", |value| value.parse_with(protocols))?
        .unwrap_or(&[Protocol::Tcp]);
    let listen = table.require("listen", "127.0.0.1:8080")?;
    let listen = listen
        .nonempty_list(|value| taken.listen(value, protocols, format!("service {name}").into()))?;
    let to = table.require("to", "10.0.0.7:80")?.nonempty_list(|value| match value.parse()? {
        target if leads_back(&target, &listen) => Err(value.problem(
            "this forward would connect to itself",
            "give `listen` and `to` different ports or addresses",
        )),
        target => Ok(Arc::new(target)),
    })?;
    let idle_timeout = table.optional("idle_timeout", |value| value.parse_with(parse_duration))?;
    Ok(Forward { name, listen, protocols, to, idle_timeout })
}

fn protocols(text: &str) -> std::result::Result<&'static [Protocol], ParseError> {
    match text.to_ascii_lowercase().as_str() {
        "tcp" => Ok(&[Protocol::Tcp]),
        "udp" => Ok(&[Protocol::Udp]),
        "both" => Ok(Protocol::ALL),
        _ => Err(ParseError::new(
            format!("{text:?} is not a protocol"),
            "write \"tcp\", \"udp\" or \"both\"",
        )),
    }
}

fn path(value: Value<'_>, folder: &Path) -> Result<PathBuf> {
    value.parse_with(|text| match text {
        "" => Err(ParseError::new("the path is empty", "give a path, or remove the key")),
        _ if text.starts_with('~') => {
            Err(ParseError::new("only a shell expands ~", "write the path in full"))
        }
        _ => Ok(folder.join(text)),
    })
}

fn leads_back(target: &Target, listen: &[SocketAddr]) -> bool {
    let ip = match &target.authority.host {
        Host::Ip(ip) => *ip,
        Host::Name(name) if &**name == "localhost" => [127, 0, 0, 1].into(),
        Host::Name(_) => return false,
    };
    let is_ours =
        |own: IpAddr| own == ip || (ip.is_loopback() || ip.is_unspecified()) && covers(own, ip);
    target.exit.is_none()
        && listen.iter().any(|own| own.port() == target.authority.port && is_ours(own.ip()))
}

/// Whether a socket on `own` also takes what is sent to `other`.
fn covers(own: IpAddr, other: IpAddr) -> bool {
    own == other || own.is_unspecified() && (own.is_ipv6() || other.is_ipv4())
}

/// The names and addresses that earlier services have.
#[derive(Default)]
struct Taken {
    names: HashSet<Arc<str>>,
    ports: HashMap<(u16, Protocol), Vec<Listener>>,
}

struct Listener {
    ip: IpAddr,
    owner: Arc<str>,
}

impl Taken {
    fn name(&mut self, value: Value<'_>) -> Result<Arc<str>> {
        value.parse_with(|name| {
            let is_plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
            if !(1..=MAX_SERVICE_NAME).contains(&name.len()) || !name.chars().all(is_plain) {
                let hint = format!(
                    "use up to {MAX_SERVICE_NAME} letters, digits, dots, hyphens and underscores"
                );
                Err(ParseError::new(format!("{name:?} is not a service name"), hint))
            } else if !self.names.insert(name.into()) {
                Err(ParseError::new(
                    format!("another service is already called {name:?}"),
                    "give each its own name",
                ))
            } else {
                Ok(name.into())
            }
        })
    }

    fn listen(
        &mut self,
        value: Value<'_>,
        protocols: &[Protocol],
        owner: Arc<str>,
    ) -> Result<SocketAddr> {
        let address = value.parse_with(parse_listen)?;
        let ip = address.ip();
        for &protocol in protocols.iter().filter(|_| address.port() != 0) {
            let others = self.ports.entry((address.port(), protocol)).or_default();
            if let Some(other) =
                others.iter().find(|other| covers(other.ip, ip) || covers(ip, other.ip))
            {
                let theirs = SocketAddr::new(other.ip, address.port());
                let problem = format!("{} already listens on {theirs} ({protocol})", other.owner);
                return Err(
                    value.problem(problem, "choose another port; [::] takes IPv4 as well as IPv6")
                );
            }
            others.push(Listener { ip, owner: owner.clone() });
        }
        Ok(address)
    }
}
