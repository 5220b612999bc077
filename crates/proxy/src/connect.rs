//! The one path from a request to a connected target, for HTTP and SOCKS5, TCP and UDP: admit the
//! client, check the target, dial it, and check each address that its name resolves to.

use std::net::SocketAddr;

use farspan_flow::{Permit, PumpOptions};
use farspan_model::{Authority, CloseCode, CloseReason, Party, Record, Target};
use farspan_net::{DialOptions, Family};
use farspan_relay::Via;
use farspan_service::login::LoginAttempt;
use farspan_service::{EndOf, FlowInfo, FlowKind, wait_connected};

use crate::ProxyState;
use crate::rules::ProxyRules;

/// What a client asks for.
pub(crate) struct ProxyRequest<'a> {
    pub login: Option<&'a LoginAttempt>,
    /// An invalid target is reported only to a client that has been admitted.
    pub target: Result<Authority, CloseReason>,
    pub via: Via<'a>,
    /// The proxy's address that the client has connected to.
    pub server: SocketAddr,
    pub dont_fragment: bool,
}

impl ProxyState {
    /// Returns the connected target, and the options to pump the flow with.
    pub async fn connect<K: FlowKind>(
        &self,
        permit: &mut Permit,
        request: ProxyRequest<'_>,
    ) -> Result<(EndOf<K>, PumpOptions), CloseReason> {
        let rules = self.rules_for(permit)?;
        let end = rules.connect::<K>(permit, request).await?;
        Ok((end, self.confirm(permit, &rules)?.pump_options(K::PROTOCOL)))
    }
}

impl ProxyRules {
    async fn connect<K: FlowKind>(
        &self,
        permit: &mut Permit,
        request: ProxyRequest<'_>,
    ) -> Result<EndOf<K>, CloseReason> {
        let via_exit = |authority| Target::Net { authority, exit: self.config.exit.clone() };
        permit.record().target = request.target.clone().ok().map(|target| via_exit(target).into());
        let user = self.admit(permit, request.login).await?;
        let target = &request.target?;
        let check = self.policy(user).for_target(target);
        check.check_request()?;

        let check_address = |ip| {
            check.check_address(ip)?;
            if self.is_this_proxy((ip, target.port).into(), request.server) {
                return Err(CloseCode::LoopDetected
                    .by(Party::Client)
                    .with_detail(format_args!("{target} is this proxy")));
            }
            check.check_own_port(K::PROTOCOL, ip)
        };
        let Record { id, client, .. } = *permit.record();
        let flow_info = FlowInfo {
            id,
            client,
            policy: Some(&check.enforced),
            via: request.via,
            ..FlowInfo::internal(&self.service.name)
        };
        let options = DialOptions {
            policy: &check_address,
            dont_fragment: request.dont_fragment,
            ..DialOptions::default()
        };
        let dial = |authority| async {
            let (end, address) =
                self.connector.connect::<K>(flow_info, &via_exit(authority), options).await?;
            wait_connected(&end).await.map(|()| (end, address))
        };
        // A relay would dial whatever a name resolves to there, so it gets a checked address instead.
        let outcome = if self.connector.relays.is_some() && check.depends_on_address() {
            let dial = &dial;
            let attempt = move |address: SocketAddr| async move {
                dial(address.into()).await.map(|(end, _)| (end, Some(address)))
            };
            // IPv4 goes first, since the relay may have no IPv6.
            Box::pin(self.connector.router.dialer.race(target, Family::V4, options, attempt)).await
        } else {
            dial(target.clone()).await
        };

        let outcome = outcome.map_err(|failure| check.enforced.mask_dns_error(target, failure));
        let mut record = permit.record();
        record.address = outcome.as_ref().ok().and_then(|(_, address)| *address);
        record.would_refuse = check.would_refuse(record.address.map(|address| address.ip()));
        outcome.map(|(end, _)| end)
    }

    /// Whether dialling `address` would reach this proxy again. A listener that is configured with
    /// port 0 has the port of `server`.
    fn is_this_proxy(&self, address: SocketAddr, server: SocketAddr) -> bool {
        let dialer = &self.connector.router.dialer;
        let reaches = |listen: SocketAddr| {
            let port = if listen.port() == 0 { server.port() } else { listen.port() };
            let is_wildcard = listen.ip().is_unspecified() || address.ip().is_unspecified();
            address.port() == port
                && (listen.ip() == address.ip() || is_wildcard && dialer.is_local(address.ip()))
        };
        self.connector.relays.is_none()
            && self.service.listen.iter().any(|range| reaches(range.first))
    }
}
