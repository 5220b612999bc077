//! One tunnel of the client. No version of HTTP tells soon enough that a path has died, so when
//! the relay falls silent it is asked for the same addresses again, which it must answer.

use std::convert::Infallible;
use std::future::pending;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use farspan_flow::{Permit, Terms};
use farspan_model::{Ending, HttpVersion, Party, Protocol, Reason, Record, Target};
use farspan_transport::CONNECT_TIMEOUT;
use farspan_transport::http::Capsules;
use farspan_transport::relay::Relays;
use farspan_transport::tun::Outlet;
use farspan_wire::ip::notice::{Address, Notice};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::Client;

const TICK: Duration = Duration::from_millis(500);
const SETTLING: Duration = Duration::from_millis(20);
/// The silence after which the relay is asked, while packets leave and while none do. The second
/// also keeps a NAT's mapping alive.
const BUSY_SILENCE: Duration = Duration::from_secs(2);
const IDLE_SILENCE: Duration = Duration::from_secs(25);
/// For the answer.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Session<'a> {
    client: &'a Client,
    relays: &'a Arc<Relays>,
    http: HttpVersion,
    outlet: Outlet,
    permit: Permit,
    talk: Mutex<Talk>,
    noticed: Notify,
}

pub(super) enum Verdict {
    Ended(Ending),
    /// HTTP/3 has become possible.
    Outdone,
}

#[derive(Default)]
struct Talk {
    last_request: u64,
    notices: u64,
    has_addresses: bool,
    /// Some relays answer no request, and are not judged by that.
    answers: bool,
    /// Of this machine, which another tunnel would not mend.
    failure: Option<anyhow::Error>,
}

impl<'a> Session<'a> {
    pub fn new(client: &'a Client, relays: &'a Arc<Relays>, tunnel: Capsules) -> Self {
        let outlet =
            Outlet::new(client.device.clone(), tunnel, Party::Client, client.account.budget());
        let permit =
            client.account.open(Protocol::Ip, SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)));
        permit.record().target = Some(Target::Network(client.options.scope.clone().into()).into());
        *client.outlet.lock() = Some(outlet.clone());
        Self {
            client,
            relays,
            http: relays.version().unwrap_or(HttpVersion::One),
            outlet,
            permit,
            talk: Mutex::default(),
            noticed: Notify::new(),
        }
    }

    pub async fn run(self) -> Result<Verdict> {
        self.request([true, false].map(|is_ipv4| Address::blank(0, is_ipv4).prefix));
        self.outlet.set_sieve(self.client.link.lock().sieve());
        let hear = |notice| {
            if let Err(failure) = self.hear(notice) {
                self.talk.lock().failure = Some(failure);
                self.outlet.end(Ending::new(Reason::IoError, Party::Node));
            }
        };
        let watch = async {
            self.outlet
                .end(Ending::new(Reason::RelayError, Party::Peer).because(self.watch().await));
            pending().await
        };
        let outdone = async {
            if self.http == HttpVersion::Three || self.client.options.relay.http.is_some() {
                pending::<()>().await;
            }
            tokio::select! {
                () = self.relays.clone().keep_warm() => pending().await,
                () = async { while self.relays.version() != Some(HttpVersion::Three) { sleep(TICK).await } } => {}
            }
        };
        tokio::select! {
            biased;
            () = self.outlet.carry(&self.permit, Terms::default(), hear) => {}
            () = watch => {} _ = self.report() => {}
            () = outdone => return Ok(Verdict::Outdone),
        }
        let ending = self
            .permit
            .record()
            .ending
            .clone()
            .unwrap_or(Ending::new(Reason::Finished, Party::Target));
        let ending = if ending.detail.is_some() {
            ending
        } else {
            ending.because("the relay has closed it")
        };
        self.talk.lock().failure.take().map_or(Ok(Verdict::Ended(ending)), Err)
    }

    fn hear(&self, notice: Notice) -> Result<()> {
        let (mut link, mut talk) = (self.client.link.lock(), self.talk.lock());
        talk.notices += 1;
        self.noticed.notify_one();
        match notice {
            Notice::Request(requests) => self.outlet.tell(&Notice::assign(&[], &requests)),
            Notice::Advertise(routes) => link.advertise(routes)?,
            Notice::Assign(all) => {
                link.assign(all.iter().filter(|it| !it.is_blank()).map(|it| it.prefix).collect())?;
                talk.answers |= all.iter().any(|it| it.request != 0);
                talk.has_addresses = !link.addresses().is_empty();
            }
        }
        self.outlet.set_sieve(link.sieve());
        Ok(())
    }

    fn request(&self, prefixes: impl IntoIterator<Item = ipnet::IpNet>) {
        let last = &mut self.talk.lock().last_request;
        let requests = prefixes.into_iter().map(|prefix| {
            *last += 1;
            Address { request: *last, prefix }
        });
        self.outlet.tell(&Notice::Request(requests.collect()));
    }

    /// Tells of a change once no notice has followed it for a moment.
    async fn report(&self) -> Infallible {
        loop {
            self.noticed.notified().await;
            while timeout(SETTLING, self.noticed.notified()).await.is_ok() {}
            if self.talk.lock().has_addresses {
                self.client.link.lock().report(self.http);
            }
        }
    }

    /// Returns why the relay counts as failed.
    async fn watch(&self) -> &'static str {
        let (mut heard, mut served, mut asked) = (Instant::now(), Instant::now(), None::<Instant>);
        let (mut received, mut sent) = ((0, 0), 0);
        loop {
            sleep(TICK).await;
            let Record { bytes_up, bytes_down, .. } = *self.permit.record();
            let Talk { notices, has_addresses, answers, .. } = *self.talk.lock();
            if received != (bytes_down, notices) {
                (received, sent, heard, asked) =
                    ((bytes_down, notices), bytes_up, Instant::now(), None);
            }
            if has_addresses {
                served = Instant::now();
            }
            let silence = if bytes_up > sent { BUSY_SILENCE } else { IDLE_SILENCE };
            if served.elapsed() > CONNECT_TIMEOUT {
                return "the relay has assigned no address that this machine can use; its pool may be full";
            } else if asked.is_some_and(|at| at.elapsed() > PATIENCE) {
                return "the relay has stopped answering";
            } else if asked.is_none() && answers && has_addresses && heard.elapsed() > silence {
                let held = self.client.link.lock().addresses().to_vec();
                self.request(held);
                asked = Some(Instant::now());
            }
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        *self.client.outlet.lock() = None;
    }
}
