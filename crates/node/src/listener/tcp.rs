//! What a TCP connection passes between its listener and its service: the PROXY header, the shield,
//! admission, the ClientHello and TLS, in that order.
//!
//! Admission waits for a ClientHello that may name another service or be a CA's. While a CA validates,
//! the shield waits too. Where nothing has to be read, the service gets the connection at once.

use std::net::SocketAddr;
use std::sync::Arc;

use farspan_flow::{Channel, End, Permit, Socket, Stream};
use farspan_model::{CloseCode, CloseReason, Party, Protocol, Sample, Stage};
use farspan_net::proto::client_hello::{self, ClientHelloInfo};
use farspan_net::proto::proxy_protocol::{self, ProxyAddresses};
use farspan_net::tls::SecuredStream;
use farspan_net::{HANDSHAKE_TIMEOUT, ReadAhead};
use farspan_service::config::Routing;
use farspan_service::{AcceptedTcp, Binding, called_address};
use tokio::time::timeout;

use super::ListenerConfig;
use crate::acme::HTTP_PORT;

/// The connections of one client that may be open before they can be admitted.
const MAX_PENDING_PER_CLIENT: usize = 256;

/// Where a flow has come in, if that was on a port which this node has claimed on another.
#[derive(Clone, Copy)]
pub(crate) struct RemoteIngress {
    pub addresses: ProxyAddresses,
    /// How far that port is from the first of its range.
    pub offset: u16,
}

/// What must be read from a client before its address can be checked.
#[derive(Clone, Copy)]
struct Preread {
    proxy_header: bool,
    /// A CA is validating, and its challenge is answered whatever the rules say of its address.
    acme_challenge: bool,
}

impl ListenerConfig {
    /// Takes a client of this node's own socket, or records why there was no room for it.
    pub fn accept_tcp(self: Arc<Self>, sender: SocketAddr, socket: Result<Socket, CloseReason>) {
        let permit = self.state().open(Protocol::Tcp, sender);
        match socket {
            Ok(socket) => self.accept_stream(permit, End::Socket(socket), None),
            Err(reason) => permit.end(reason),
        }
    }

    pub fn accept_stream(
        self: Arc<Self>,
        permit: Permit,
        client: Stream,
        remote: Option<RemoteIngress>,
    ) {
        let sender = permit.record().client;
        let preread = Preread {
            proxy_header: self.is_trusted_proxy(sender.ip()),
            acme_challenge: self.acme.is_validating()
                && (self.reads_hello
                    || self.default.routes_by_host()
                    || self.address.port() == HTTP_PORT),
        };
        let is_known = !preread.proxy_header && !preread.acme_challenge;
        // Where nothing is left to learn, a refusal costs no task and no read.
        if is_known && let Err(reason) = self.check_address(&permit) {
            return permit.close(&[&client], reason);
        }
        if is_known && !self.reads_hello && !self.defers_admission {
            let sample = Sample::new(sender, self.address.port());
            let accepted = self.accepted(&self.default, client, sample, remote);
            return dispatch(permit, accepted);
        }
        permit.spawn(|mut permit| async move {
            let handshake = self.handshake(&mut permit, client, preread, remote);
            let timed_out = CloseCode::HandshakeTimeout.by(Party::Client);
            match timeout(HANDSHAKE_TIMEOUT, handshake).await.unwrap_or(Err(timed_out)) {
                Ok(accepted) => {
                    accepted.binding.service.handler.clone().accept_tcp(permit, accepted)
                }
                Err(reason) => _ = permit.record().close_reason.get_or_insert(reason),
            }
        });
    }

    /// Decides all that the client's address alone can.
    fn check_address(&self, permit: &Permit) -> Result<(), CloseReason> {
        let client = permit.record().client;
        self.shield().check(Stage::Connection, Sample::new(client, self.address.port()))?;
        if self.defers_admission { Ok(()) } else { self.default.service.admit(permit) }
    }

    async fn handshake(
        &self,
        permit: &mut Permit,
        client: Stream,
        preread: Preread,
        remote: Option<RemoteIngress>,
    ) -> Result<AcceptedTcp<'_>, CloseReason> {
        let mut read_ahead = ReadAhead::new(Party::Client, permit.budget());
        let mut proxied = None;
        if preread.proxy_header {
            let header = read_ahead.read(&client, proxy_protocol::parse).await?;
            read_ahead.bytes.drain(..header.length);
            proxied =
                header.addresses.inspect(|addresses| permit.record().client = addresses.client);
            if !preread.acme_challenge {
                self.check_address(permit)?;
            }
        }
        let address = permit.record().client;
        let pending = (self.defers_admission || preread.acme_challenge)
            .then(|| self.pending.acquire(address.ip(), MAX_PENDING_PER_CLIENT))
            .transpose()?;
        if preread.acme_challenge && self.acme.serve_http01(&client, &mut read_ahead).await? {
            return Err(acme_challenge_served());
        }
        let hello = match self.reads_hello {
            true => read_ahead.read(&client, client_hello::parse).await?,
            false => None,
        };
        let name = hello.as_ref().and_then(|hello| hello.server_name.as_deref());
        let sni = name.map(|name| Arc::new(name.into()));
        permit.record().sni.clone_from(&sni);
        if hello.as_ref().is_some_and(ClientHelloInfo::is_acme)
            && let Some(name) = name
            && let Some(acceptor) = self.acme.tls_alpn_acceptor(name).await
        {
            let secured = acceptor.accept(client, &read_ahead.bytes, permit.budget()).await?;
            secured.stream.close(&acme_challenge_served());
            return Err(acme_challenge_served());
        }
        if preread.acme_challenge {
            self.check_address(permit)?;
        }
        let mut sample = Sample { sni, ..Sample::new(address, self.address.port()) };
        let binding = self.route(permit, hello.as_ref(), &mut sample)?;
        drop(pending);

        let service = &binding.service;
        let mut accepted = self.accepted(binding, client, sample, remote);
        accepted.guard = service.handler.reserve_connection(address.ip(), &self.listener)?;
        accepted.proxied = proxied.or(accepted.proxied);
        // TLS hides the socket, which alone knows the address behind a wildcard.
        accepted.local = called_address(self.address, &accepted.stream).unwrap_or(self.address);
        match service.terminator.as_ref().filter(|_| !binding.routes_by_host()) {
            None => {}
            Some(terminator) if hello.is_some() => {
                let early_data = std::mem::take(&mut read_ahead.bytes);
                let SecuredStream { stream, is_http2 } =
                    terminator.accept(accepted.stream, &early_data, permit.budget()).await?;
                accepted.stream = stream;
                accepted.is_http2 = is_http2;
            }
            Some(terminator) if matches!(service.config.routing, Routing::StartTls) => {
                accepted.start_tls = Some(terminator);
            }
            Some(_) => {
                return Err(CloseCode::BadHandshake
                    .by(Party::Client)
                    .with_detail("it does not speak TLS"));
            }
        }
        accepted.read_ahead = Some(read_ahead);
        Ok(accepted)
    }

    /// Finds the service that `hello` names, and has that service admit the connection.
    fn route(
        &self,
        permit: &mut Permit,
        hello: Option<&ClientHelloInfo>,
        sample: &mut Sample,
    ) -> Result<&Binding, CloseReason> {
        let name = hello.and_then(|hello| hello.server_name.as_deref());
        // Without a name, each request says which site it wants, and that site admits it.
        let any_site = Some(&self.default)
            .filter(|default| name.is_none() && default.service.config.virtual_hosts().is_some());
        let unknown = CloseCode::UnknownSni.by(Party::Node);
        let binding = self.routes.get(name).or(any_site).ok_or(unknown)?;
        let service = &binding.service;
        permit.transfer(&service.state);
        if let Some(hello) = hello {
            *sample = service.shield.fingerprint(sample.clone(), hello);
            service.shield.check(Stage::Hello, sample.clone())?;
        }
        if any_site.is_none() {
            service.admit(permit)?;
        }
        Ok(binding)
    }

    /// A connection that nothing has been read from.
    fn accepted<'a>(
        &'a self,
        binding: &'a Binding,
        stream: Stream,
        sample: Sample,
        remote: Option<RemoteIngress>,
    ) -> AcceptedTcp<'a> {
        AcceptedTcp {
            stream,
            is_http2: false,
            start_tls: None,
            read_ahead: None,
            sample,
            local: self.address,
            proxied: remote.map(|remote| remote.addresses),
            offset: remote.map_or(binding.offset, |remote| remote.offset),
            guard: Default::default(),
            binding,
            listener: &self.listener,
        }
    }
}

/// Hands over a connection that has needed no handshake.
fn dispatch(permit: Permit, mut accepted: AcceptedTcp<'_>) {
    let handler = accepted.binding.service.handler.clone();
    match handler.reserve_connection(accepted.sample.client.ip(), accepted.listener) {
        Ok(guard) => {
            accepted.guard = guard;
            handler.accept_tcp(permit, accepted);
        }
        Err(reason) => permit.end(reason),
    }
}

fn acme_challenge_served() -> CloseReason {
    CloseCode::Finished.by(Party::Node).with_detail("it was a CA's challenge")
}
