//! Dialing the database, with TLS, for a service of this node or for an entry node.

use std::net::SocketAddr;
use std::sync::Arc;

use farspan_flow::{Budget, Channel, End, Permit};
use farspan_model::codec::Parsed;
use farspan_model::{CloseCode, CloseReason, DialPolicy, NodeName, Party};
use farspan_net::DialOptions;
use farspan_net::tls::TlsOriginator;
use farspan_service::{Connector, Exit, FlowInfo, Tcp};

use super::auth::KeyCache;
use crate::connection::PgConnection;
use crate::error::SessionError;
use crate::proto::wire::request::BackendLogin;
use crate::proto::wire::startup::StartupPacket;

/// How one session dials the database.
#[derive(Clone)]
pub struct BackendConnector {
    pub server: Arc<BackendServer>,
    pub via: DialVia,
}

/// What all backends of one login share.
pub struct BackendServer {
    pub login: BackendLogin,
    pub budget: Budget,
    tls: Option<TlsOriginator>,
    pub(super) keys: KeyCache,
}

#[derive(Clone)]
pub enum DialVia {
    Local(Connector),
    /// The dial is for an entry node, and must be allowed by `expose`.
    Exit(Arc<Exit>, NodeName),
}

impl BackendServer {
    pub fn new(login: BackendLogin, budget: &Budget) -> Result<Arc<Self>, CloseReason> {
        let originator = login.tls.as_ref().map(|tls| {
            TlsOriginator::from_pem(Some(&tls.ca[..]).filter(|ca| !ca.is_empty()), tls.verify_name)
        });
        let originator = originator
            .transpose()
            .map_err(|error| CloseCode::TlsError.by(Party::Node).with_detail(error))?;
        Ok(Self { login, budget: budget.clone(), tls: originator, keys: KeyCache::default() }
            .into())
    }
}

impl BackendConnector {
    /// Checks and records the address of a backend, which another session may have dialed.
    pub fn authorize(
        &self,
        permit: &Permit,
        address: Option<SocketAddr>,
    ) -> Result<(), CloseReason> {
        match &self.via {
            _ if permit.record().address == address => Ok(()),
            DialVia::Local(_) => {
                permit.record().address = address;
                Ok(())
            }
            DialVia::Exit(exit, _) => exit.check_address(permit, address),
        }
    }

    pub(super) async fn dial(
        &self,
        known: Option<SocketAddr>,
    ) -> Result<(PgConnection, Option<SocketAddr>), SessionError> {
        let BackendServer { login, budget, tls: originator, .. } = &*self.server;
        let known = known.map(|address| address.ip());
        let options = DialOptions { resolved: known.as_slice(), ..DialOptions::default() };
        let (stream, address) = match (&self.via, login.target.authority()) {
            (DialVia::Local(connector), _) => {
                connector.connect::<Tcp>(FlowInfo::internal(""), &login.target, options).await?
            }
            (DialVia::Exit(exit, entry), Some(target)) => exit
                .connect::<Tcp>(entry, target, &DialPolicy::default(), options)
                .await
                .map(|(socket, address)| (End::Socket(socket), Some(address)))?,
            (DialVia::Exit(..), None) => {
                return Err(CloseCode::NotExposed.by(Party::Node).into());
            }
        };
        if let Some(socket) = stream.socket() {
            farspan_sys::tcp::keep_alive(socket.raw());
        }
        let mut conn = PgConnection::new(stream, Party::Target, budget);
        if let (Some(originator), Some(tls)) = (originator, &login.tls) {
            conn.output = StartupPacket::SslRequest.encode();
            let all_input = |input: &[u8]| match input.len() {
                0 => Ok(Parsed::Incomplete(1)),
                length => Ok(Parsed::Complete(((), length))),
            };
            let ((), reply) = conn.read(all_input).await?;
            if reply != "S" {
                let why = format!(
                    "{} does not offer TLS; turn `ssl` on there, or set target_tls = false",
                    login.target
                );
                return Err(CloseCode::TlsError.by(Party::Target).with_detail(why).into());
            }
            let secured = originator.connect(conn.stream, &tls.name, budget).await?;
            conn = PgConnection::new(secured.stream, Party::Target, budget);
        }
        Ok((conn, address))
    }
}
