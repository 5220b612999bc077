//! One connection to the database: logging in, the pool's own queries, and cancelling.

use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::{Budget, End, FarEnd, Permit};
use farspan_logic::postgres::{Mirror, Settings};
use farspan_model::{Clearance, Ending, NodeName, Party, Reason};
use farspan_transport::tls::Originator;
use farspan_transport::{CONNECT_TIMEOUT, Dialing};
use farspan_wire::postgres::request::Login;
use farspan_wire::postgres::startup::{Opening, Startup, is_setting};
use farspan_wire::postgres::{Error, Fields, MAX_GATHERED, put};
use farspan_wire::{Malformed, Parsed};
use tokio::time::timeout;

use super::failure::Failure;
use super::link::Link;
use super::login::{KeyCache, authenticate, next_of_login, rejection};
use crate::Exit;
use crate::kind::Tcp;
use crate::route::{Errand, WayOut};

/// For one of the pool's own queries.
const PATIENCE: Duration = Duration::from_secs(30);
const PING_PATIENCE: Duration = Duration::from_secs(5);
const MAX_ANSWER: usize = 256 << 20;
/// How long what a client has left running may go on, before it is cancelled.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Backend {
    pub link: Link,
    pub mirror: Mirror,
    pub handle: Arc<Handle>,
    /// The settings of its startup packet, which RESET goes back to.
    pub login: Arc<Settings>,
    /// Absent if they are not known.
    pub settings: Option<Arc<Settings>>,
    /// The session that has last used it, and when that ended.
    pub last: Option<(u64, Instant)>,
    /// That session has run code which may have left something unseen.
    pub is_doubtful: bool,
    /// The names of the custom settings that it has ever had. The server cannot forget them.
    pub custom_settings: Vec<Vec<u8>>,
    /// The session that may have left it more such names, and so is the only one that it suits.
    pub owner: Option<u64>,
    /// Alive while a session would rather find its sequences' values here.
    pub claim: Weak<()>,
}

/// What it takes to cancel a backend's query.
pub(super) struct Handle {
    pub address: Option<SocketAddr>,
    /// The signal may arrive at any time after, so the backend serves nobody else.
    pub is_cancelled: AtomicBool,
    approach: Approach,
    key: Vec<u8>,
}

/// How one session reaches the database.
#[derive(Clone)]
pub(super) struct Approach {
    pub server: Arc<Server>,
    pub access: Access,
}

pub(super) struct Server {
    pub login: Login,
    pub budget: Budget,
    originator: Option<Originator>,
    keys: KeyCache,
}

#[derive(Clone)]
pub(super) enum Access {
    Own(WayOut),
    /// By `expose`, for that node.
    Lent(Arc<Exit>, NodeName),
}

/// To one of the pool's own queries.
#[derive(Default)]
pub(super) struct Answer {
    /// The bodies of its DataRows.
    pub rows: Vec<Bytes>,
    pub error: Option<Error>,
    pub notices: Vec<Error>,
    /// Notifications and ParameterStatus messages, which are for the client that has the backend.
    pub strays: Vec<u8>,
}

impl Server {
    pub fn new(login: Login, budget: &Budget) -> Result<Arc<Self>, Ending> {
        let originator = login.tls.as_ref().map(|tls| {
            Originator::trusting(Some(&tls.ca[..]).filter(|ca| !ca.is_empty()), tls.checks_name)
        });
        let originator = originator
            .transpose()
            .map_err(|error| Ending::new(Reason::TlsError, Party::Node).because(error))?;
        Ok(Self { login, budget: budget.clone(), originator, keys: KeyCache::default() }.into())
    }
}

impl Approach {
    /// Notes the address of a backend that a session is to use, which another may have dialled.
    pub fn approve(&self, permit: &Permit, address: Option<SocketAddr>) -> Result<(), Ending> {
        match &self.access {
            _ if permit.record().address == address => Ok(()),
            Access::Own(_) => {
                permit.record().address = address;
                Ok(())
            }
            Access::Lent(exit, _) => exit.approve(permit, address),
        }
    }

    async fn dial(&self, known: Option<SocketAddr>) -> Result<(Link, Option<SocketAddr>), Failure> {
        let (Server { login, budget, originator, .. }, known) =
            (&*self.server, known.map(|address| address.ip()));
        let dialing = Dialing { known: known.as_slice(), ..Dialing::default() };
        let (stream, address) = match (&self.access, login.target.authority()) {
            (Access::Own(way_out), _) => {
                way_out.reach::<Tcp>(Errand::own(""), &login.target, dialing).await?
            }
            (Access::Lent(exit, entry), Some(target)) => exit
                .reach::<Tcp>(entry, target, &Clearance::default(), dialing)
                .await
                .map(|(socket, address)| (End::Socket(socket), Some(address)))?,
            (Access::Lent(..), None) => {
                return Err(Ending::new(Reason::NotExposed, Party::Node).into());
            }
        };
        stream.carrier().inspect(|socket| farspan_sys::tcp::keep_alive(socket.raw()));
        let mut link = Link::new(stream, Party::Target, budget);
        if let (Some(originator), Some(tls)) = (originator, &login.tls) {
            link.output = Opening::Tls.encode();
            let (_, answer) = link
                .read(|input| {
                    Ok(if input.is_empty() {
                        Parsed::Needs(1)
                    } else {
                        Parsed::Complete(((), input.len()))
                    })
                })
                .await?;
            if answer != "S" {
                let why = format!(
                    "{} does not offer TLS; turn `ssl` on there, or set target_tls = false",
                    login.target
                );
                return Err(Ending::new(Reason::TlsError, Party::Target).because(why).into());
            }
            link = Link::new(
                originator.connect(link.stream, &tls.name, budget).await?.stream,
                Party::Target,
                budget,
            );
        }
        Ok((link, address))
    }
}

impl Backend {
    /// Logs in for a client that has `startup` in its own startup packet.
    pub async fn connect(approach: &Approach, startup: &Settings) -> Result<Box<Self>, Failure> {
        let login = &approach.server.login;
        let settings = Arc::new(startup.for_login());
        let mut parameters = settings.parameters();
        let has_settings = !parameters.is_empty();
        if !parameters.iter().all(is_setting) {
            let error = Error::fatal("42704", "a startup parameter is not the name of a setting");
            return Err(Failure::of_settings(error));
        }
        parameters.push((b"user".into(), login.user.as_bytes().into()));
        parameters.push((b"database".into(), login.database.as_bytes().into()));
        let steps = async {
            let (mut link, address) = approach.dial(None).await?;
            let mut mirror = Mirror::default();
            let mut key = Vec::new();
            link.output = Opening::Startup(Startup { minor: 0, parameters }).encode();
            authenticate(&mut link, login, &approach.server.keys).await?;
            loop {
                match next_of_login(&mut link).await? {
                    Ok((b'S', body)) => mirror.on_parameter(&body).map_err(malformed)?,
                    Ok((b'K', body)) => key = body.into(),
                    Ok((b'Z', _)) => break,
                    Ok(_) => {
                        return Err(malformed(Malformed(
                            "it has sent a message that is not part of a login",
                        )));
                    }
                    Err(error) if has_settings && is_about_a_setting(&error) => {
                        return Err(Failure::of_settings(error));
                    }
                    Err(error) => return Err(rejection(login, &error)),
                }
            }
            mirror.process_id = Fields(&key).int().unwrap_or_default();
            let handle =
                Handle { address, is_cancelled: false.into(), approach: approach.clone(), key }
                    .into();
            Ok(Box::new(Self {
                link,
                mirror,
                handle,
                settings: Some(settings.clone()),
                login: settings,
                last: None,
                is_doubtful: false,
                custom_settings: Vec::new(),
                owner: None,
                claim: Weak::new(),
            }))
        };
        // The dial's own limit comes first, since it says more.
        let (limit, late) =
            (CONNECT_TIMEOUT + GRACE, Ending::new(Reason::HandshakeTimeout, Party::Target));
        timeout(limit, steps).await.unwrap_or_else(|_| {
            Err(late.because(format_args!("no login at {} within {limit:?}", login.target)).into())
        })
    }

    /// Puts `settings` in force, and removes whatever else a client has left that can be removed.
    pub async fn apply(&mut self, settings: &Arc<Settings>) -> Result<(), Failure> {
        if self.settings.as_ref() != Some(settings) {
            self.learn_names(settings);
            let sql = [Settings::RESET, &settings.sql(&self.login)].concat();
            if let Some(error) = self.ask(&sql).await?.error {
                return Err(Failure::of_settings(error));
            }
            self.settings = Some(settings.clone());
        }
        Ok(())
    }

    pub fn learn_names(&mut self, settings: &Settings) {
        for name in settings.custom_names() {
            if !self.custom_settings.contains(name) {
                self.custom_settings.push(name.clone());
            }
        }
    }

    pub async fn ask(&mut self, sql: &str) -> Result<Answer, Failure> {
        put(&mut self.link.output, b'Q', &[sql.as_bytes(), &[0]]);
        self.mirror.on_query();
        self.read_answer(PATIENCE).await
    }

    /// A Sync runs no statement, but has the server report the settings that have changed.
    pub async fn ping(&mut self) -> Result<Answer, Failure> {
        put(&mut self.link.output, b'S', &[]);
        self.read_answer(PING_PATIENCE).await
    }

    async fn read_answer(&mut self, patience: Duration) -> Result<Answer, Failure> {
        let read = async {
            let (mut answer, most) = (Answer::default(), self.link.received + MAX_ANSWER as u64);
            while self.link.received < most {
                match self.link.message(MAX_GATHERED).await? {
                    (b'Z', _) => return Ok(answer),
                    (b'D', row) => answer.rows.push(row),
                    (b'E', body) => answer.error = Some(Error::decode(&body)),
                    (b'N', body) => answer.notices.push(Error::decode(&body)),
                    (tag @ (b'S' | b'A'), body) => {
                        put(&mut answer.strays, tag, &[&body]);
                        (tag == b'S')
                            .then(|| self.mirror.on_parameter(&body))
                            .transpose()
                            .map_err(malformed)?;
                    }
                    _ => {}
                }
            }
            Err(malformed(Malformed("its answer to the pool is over 256 MiB")))
        };
        let late = || {
            Ending::new(Reason::ResponseTimeout, Party::Target)
                .because(format_args!("the database has not answered the pool within {patience:?}"))
        };
        timeout(patience, read).await.unwrap_or_else(|_| Err(late().into()))
    }

    pub fn is_reusable(&self) -> bool {
        !self.mirror.is_spoiled
            && !self.handle.is_cancelled.load(Relaxed)
            && self.link.input.is_empty()
            && !self.link.has_ended
    }

    /// An idle one has nothing to say, unless it is hanging up. `waker` is woken when it does.
    pub fn is_sound(&mut self, waker: &Waker) -> bool {
        self.link.exchange(&mut Context::from_waker(waker), true) == Ok(false)
    }

    /// Returns when the server has rolled back what was open, or a while after it has been asked to.
    pub async fn close(mut self: Box<Self>, is_between_messages: bool) {
        is_between_messages.then(|| put(&mut self.link.output, b'X', &[]));
        if timeout(GRACE, self.link.finish()).await.is_err() {
            self.handle.cancel().await;
        }
        self.link.hang_up().await;
    }
}

impl Handle {
    /// Returns when the server has passed the request on.
    pub async fn cancel(&self) {
        let steps = async {
            let (mut link, _) = self.approach.dial(self.address).await.ok()?;
            link.output = Opening::Cancel(self.key.clone()).encode();
            link.finish().await.ok()
        };
        let _ = timeout(CONNECT_TIMEOUT, steps).await;
    }
}

impl Answer {
    /// Those rows that have `N` columns.
    pub fn values<const N: usize>(&self) -> impl Iterator<Item = [Option<&[u8]>; N]> {
        self.rows.iter().filter_map(|row| Fields(row).values().ok()?.try_into().ok())
    }
}

/// Whether an error after a login's authentication is of a class that the server has for settings:
/// not supported, a wrong value, an unknown or forbidden name, or one that cannot be changed.
fn is_about_a_setting(error: &Error) -> bool {
    ["0A", "22", "42", "55P02"].iter().any(|class| error.code.starts_with(class))
}

pub(super) fn malformed(why: Malformed) -> Failure {
    Failure::malformed(why, Party::Target)
}
