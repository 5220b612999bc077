//! Dialling for other nodes. A target is resolved here, each address is judged against `expose`,
//! and only an address that passed is dialled.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::{Account, Datagrams, FarEnd, Permit, Stream};
use farspan_mesh::{Channel, Handler, Incoming};
use farspan_model::{
    Authority, Ending, Expose, NodeName, Party, Protocol, Reason, Target, is_public,
};
use farspan_transport::Dialer;
use farspan_wire::trunk::Dial;
use parking_lot::Mutex;

use crate::route::Carried;

/// How long the list of this machine's addresses is used before it is read again.
const ADDRESSES_LIFE: Duration = Duration::from_secs(1);

struct Exit {
    expose: Expose,
    dialer: Arc<Dialer>,
    own_addresses: Mutex<Option<(Instant, Vec<IpAddr>)>>,
}

/// The handler for flows of [`Dial::KIND`].
pub fn handler(expose: Expose, dialer: Arc<Dialer>, account: Arc<Account>) -> Handler {
    let exit = Arc::new(Exit { expose, dialer, own_addresses: Mutex::default() });
    Box::new(move |Incoming { entry, protocol, request, channel }| {
        let Dial { id, service, client, target } = match Dial::decode(request) {
            Ok(dial) => dial,
            Err(error) => {
                return channel
                    .close(&Ending::new(Reason::Unsupported, Party::Node).because(error));
            }
        };
        let mut permit = account.open(protocol, client);
        let record = &mut permit.record;
        (record.id, record.service, record.entry) = (id, service.into(), Some(entry.clone()));
        record.target =
            Some(Arc::new(Target { authority: target.clone(), exit: Some(record.node.clone()) }));
        match protocol {
            Protocol::Tcp => {
                tokio::spawn(exit.clone().serve::<Stream>(permit, channel, entry, target))
            }
            Protocol::Udp => {
                tokio::spawn(exit.clone().serve::<Datagrams>(permit, channel, entry, target))
            }
        };
    })
}

impl Exit {
    async fn serve<E: Carried>(
        self: Arc<Self>,
        mut permit: Permit,
        channel: Channel,
        entry: NodeName,
        target: Authority,
    ) {
        match self.dial::<E>(&permit, &entry, &target).await {
            Ok(target) => {
                channel.confirm();
                // The entry node keeps the idle timer, and resets the flow when it runs out.
                E::carry(&mut permit, &E::on_trunk(channel), &target, None).await;
            }
            Err(ending) => E::on_trunk(channel).refuse(&mut permit, ending),
        }
    }

    async fn dial<E: Carried>(
        &self,
        permit: &Permit,
        entry: &NodeName,
        target: &Authority,
    ) -> Result<E, Ending> {
        let not_exposed = || {
            let node = &permit.record.node;
            Ending::new(Reason::NotExposed, Party::Node).because(format_args!(
                "{node} does not expose {target} to {entry}; add it to `expose` in [mesh] on {node}"
            ))
        };
        let grant = self.expose.grant(entry, target).ok_or_else(not_exposed)?;
        permit.admit()?;
        let policy =
            |ip| grant.permits(ip, |ip| self.is_public(ip)).then_some(()).ok_or_else(not_exposed);
        E::dial(&self.dialer, target, &policy).await.map_err(|ending| match ending.reason {
            Reason::DnsError | Reason::DnsTimeout if !grant.covers_name() => not_exposed(),
            _ => ending,
        })
    }

    /// The node's own addresses do not count, since its services may trust what comes from itself.
    fn is_public(&self, ip: IpAddr) -> bool {
        let mut cached = self.own_addresses.lock();
        if cached.as_ref().is_none_or(|(read_at, _)| read_at.elapsed() > ADDRESSES_LIFE) {
            *cached =
                farspan_sys::host::addresses().ok().map(|addresses| (Instant::now(), addresses));
        }
        is_public(ip) && cached.as_ref().is_some_and(|(_, own)| !own.contains(&ip))
    }
}
