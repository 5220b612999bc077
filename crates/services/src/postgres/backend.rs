//! One connection to the database: logging in, the pool's own queries, and cancelling.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::{Budget, End, FarEnd, Permit};
use farspan_logic::postgres::{Mirror, Settings};
use farspan_model::{Clearance, Ending, NodeName, Party, Reason};
use farspan_transport::tls::Originator;
use farspan_transport::{CONNECT_TIMEOUT, Dialing};
use farspan_wire::postgres::request::Login;
use farspan_wire::postgres::startup::{Opening, Startup};
use farspan_wire::postgres::{Error, Fields, MAX_GATHERED, put};
use farspan_wire::{Malformed, Parsed};
use tokio::time::timeout;

use super::failure::Failure;
use super::link::Link;
use super::login::{authenticate, next_of_login};
use crate::Exit;
use crate::kind::Tcp;
use crate::route::{Errand, WayOut};

/// For one of the pool's own queries.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_ANSWER: usize = 256 << 20;
/// How long what a client has left running may go on, before it is cancelled.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Backend {
    pub link: Link,
    pub mirror: Mirror,
    pub handle: Arc<Handle>,
    /// Absent if they are not known.
    pub settings: Option<Arc<Settings>>,
    /// The session that has last used it, and when that ended.
    pub last: Option<(u64, Instant)>,
    /// That session has run code which may have left something unseen.
    pub is_doubtful: bool,
    /// The session that its sequences have last given values to.
    pub drawer: Option<u64>,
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
    /// Notifications and ParameterStatus messages, which are for the client that has the backend.
    pub strays: Vec<u8>,
}

impl Server {
    pub fn new(login: Login, budget: &Budget) -> Result<Arc<Self>, Ending> {
        let originator = login
            .tls
            .as_ref()
            .map(|tls| Originator::trusting(Some(&tls.ca[..]).filter(|ca| !ca.is_empty())));
        let originator = originator
            .transpose()
            .map_err(|error| Ending::new(Reason::TlsError, Party::Node).because(error))?;
        Ok(Self { login, budget: budget.clone(), originator }.into())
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
        let (Server { login, budget, originator }, known) =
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
    pub async fn connect(approach: &Approach) -> Result<Box<Self>, Failure> {
        let login = &approach.server.login;
        let steps = async {
            let ((mut link, address), mut mirror, mut key) =
                (approach.dial(None).await?, Mirror::default(), Vec::new());
            let parameters = [("user", &login.user), ("database", &login.database)]
                .map(|(name, value)| (name.into(), value.as_bytes().into()))
                .into();
            link.output = Opening::Startup(Startup { minor: 0, parameters }).encode();
            authenticate(&mut link, login).await?;
            loop {
                match next_of_login(&mut link, login).await? {
                    (b'S', body) => mirror.on_parameter(&body).map_err(malformed)?,
                    (b'K', body) => key = body.into(),
                    (b'Z', _) => break,
                    _ => {
                        return Err(malformed(Malformed(
                            "it has sent a message that is not part of a login",
                        )));
                    }
                }
            }
            let handle =
                Handle { address, is_cancelled: false.into(), approach: approach.clone(), key }
                    .into();
            Ok(Box::new(Self {
                link,
                mirror,
                handle,
                settings: Some(Settings::new([]).into()),
                last: None,
                is_doubtful: false,
                drawer: None,
            }))
        };
        // The dial's own limit comes first, since it says more.
        let (limit, late) =
            (CONNECT_TIMEOUT + GRACE, Ending::new(Reason::HandshakeTimeout, Party::Target));
        timeout(limit, steps).await.unwrap_or_else(|_| {
            Err(late.because(format_args!("no login at {} within {limit:?}", login.target)).into())
        })
    }

    pub async fn ask(&mut self, sql: &str) -> Result<Answer, Failure> {
        put(&mut self.link.output, b'Q', &[sql.as_bytes(), &[0]]);
        self.mirror.on_query();
        let read = async {
            let (mut answer, most) = (Answer::default(), self.link.received + MAX_ANSWER as u64);
            while self.link.received < most {
                match self.link.message(MAX_GATHERED).await? {
                    (b'Z', _) => return Ok(answer),
                    (b'D', row) => answer.rows.push(row),
                    (b'E', body) => answer.error = Some(Error::decode(&body)),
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
                .because(format_args!("the database has not answered the pool within {PATIENCE:?}"))
        };
        timeout(PATIENCE, read).await.unwrap_or_else(|_| Err(late().into()))
    }

    pub fn is_reusable(&self) -> bool {
        !self.mirror.is_spoiled
            && !self.handle.is_cancelled.load(Relaxed)
            && self.link.input.is_empty()
            && !self.link.has_ended
    }

    /// An idle one has nothing to say, unless it is hanging up.
    pub fn is_sound(&mut self) -> bool {
        self.link.exchange(&mut Context::from_waker(Waker::noop()), true) == Ok(false)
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

pub(super) fn malformed(why: Malformed) -> Failure {
    Failure::malformed(why, Party::Target)
}
