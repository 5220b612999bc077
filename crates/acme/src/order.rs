//! One order from one CA, from the account to the chain. A failure names the identifiers that
//! caused it, if any did.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farspan_net::tls::read_chain;
use instant_acme::{
    Account, AccountCredentials, Error, ExternalAccountKey, Identifier, NewAccount, NewOrder,
    Order, OrderStatus, Problem, RetryPolicy,
};
use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::backoff::OrderFailure;
use super::client::AcmeHttpClient;
use super::storage::StoredCert;
use super::validation::{FailedAuthorization, OrderValidation};
use super::{AcmeDirectory, AcmeSettings, DomainSet, Shared};

/// The limit for a whole order, from the directory request to the certificate.
const ORDER_TIMEOUT: Duration = Duration::from_secs(180);
const POLLING: RetryPolicy = RetryPolicy::new().backoff(1.5).timeout(Duration::from_secs(90));
/// An attempt places at most one order for each type of challenge.
const MAX_ORDERS: u32 = 2;
/// The most orders that are placed to find a rejected name. Finding one among 100 takes 14.
const MAX_PROBES: usize = 32;
const MAX_ALTERNATES: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct CertOrder<'a> {
    pub shared: &'a Shared,
    pub names: &'a DomainSet,
    pub directory: &'a AcmeDirectory,
    pub settings: &'a AcmeSettings,
    /// HTTP-01 is tried first, and TLS-ALPN-01 if that fails. Otherwise HTTP-01 is only for a CA
    /// that does not offer the other.
    pub prefers_http: bool,
}

#[derive(Serialize, Deserialize)]
struct StoredAccount {
    account: AccountCredentials,
}

enum OrderOutcome {
    Issued(StoredCert),
    Invalid(Vec<FailedAuthorization>),
}

impl CertOrder<'_> {
    pub async fn obtain(self) -> Result<StoredCert, OrderFailure> {
        let client = AcmeHttpClient::new(self.settings.ca.as_ref())?;
        let mut failure = OrderFailure::default();
        let mut previous = Vec::new();
        let error = loop {
            let order = timeout(ORDER_TIMEOUT, self.order(&client, &previous)).await;
            let failed = match order.context("the CA took too long").flatten() {
                Ok(OrderOutcome::Issued(stored)) => return Ok(stored),
                Ok(OrderOutcome::Invalid(failed)) => failed,
                Err(error) => break Some(error),
            };
            failure.validations += 1;
            failure.refused =
                failed.iter().map(|authorization| authorization.name.clone()).collect();
            let has_alternative = failed.iter().any(|authorization| authorization.has_alternative);
            previous.extend(failed);
            if !has_alternative || failure.validations == MAX_ORDERS {
                break None;
            }
        };
        previous.retain(|authorization| failure.refused.contains(&authorization.name));
        let mut reasons: Vec<_> =
            previous.into_iter().map(|authorization| authorization.reason).collect();
        if let Some(error) = error {
            reasons.push(format!("{error:#}"));
            failure.retry_after = client.last_response().retry_after;
            if let Some(Error::Api(problem)) = error.downcast_ref() {
                failure.refused.extend(self.rejected_names(problem, &client).await);
            }
        }
        Err(OrderFailure { reason: reasons.join("; "), ..failure })
    }

    async fn order(
        self,
        client: &AcmeHttpClient,
        previous: &[FailedAuthorization],
    ) -> Result<OrderOutcome> {
        let (account, mut order) = self.new_order(client, self.names).await?;
        // `email` may have changed, but that is no reason to go without a certificate.
        let _ = account.update_contacts(Option::as_slice(&self.contact().as_deref())).await;
        let failed = OrderValidation { order: self, client, previous }.run(&mut order).await?;
        if !failed.is_empty() {
            return Ok(OrderOutcome::Invalid(failed));
        }
        let status = order.poll_ready(&POLLING).await?;
        ensure!(status == OrderStatus::Ready, "the CA has given up the order, with no reason");

        let key = new_key()?;
        order
            .finalize_csr(certificate_params(self.names.iter())?.serialize_request(&key)?.der())
            .await?;
        let mut chain = order.poll_certificate(&POLLING).await?;
        if let Some(root) = &self.settings.preferred_chain
            && !has_root(&chain, root)
        {
            chain = alternate_chain(client, &account, root).await.unwrap_or(chain);
        }
        let directory = self.directory.url.clone();
        Ok(OrderOutcome::Issued(StoredCert { directory, chain, key: key.serialize_pem() }))
    }

    /// Places an order with the stored account, or with a new one if the CA does not know that.
    async fn new_order(
        self,
        client: &AcmeHttpClient,
        names: &[Arc<str>],
    ) -> Result<(Account, Order)> {
        let identifiers: Vec<_> =
            names.iter().map(|name| Identifier::Dns(name.to_string())).collect();
        let wanted = NewOrder::new(&identifiers);
        let path = self.shared.store.path("account", &self.directory.url);
        let builder = || Account::builder_with_http(Box::new(client.clone()));
        if let Some(StoredAccount { account }) = farspan_state::read_json(&path)? {
            let account = builder().from_credentials(account).await?;
            match account.new_order(&wanted).await {
                Err(Error::Api(problem)) if is_type(&problem, "accountDoesNotExist") => {}
                order => return Ok((account, order?)),
            }
        }
        let binding = self.directory.external_account.as_ref();
        let binding = binding.map(|(id, key)| ExternalAccountKey::new(id.clone(), key));
        let contact = self.contact();
        let contact = contact.as_deref();
        let new = NewAccount {
            contact: contact.as_slice(),
            terms_of_service_agreed: true,
            only_return_existing: false,
        };
        let (account, credentials) =
            builder().create(&new, self.directory.url.clone(), binding.as_ref()).await?;
        farspan_state::write_json(&path, &StoredAccount { account: credentials })?;
        let order = account.new_order(&wanted).await?;
        Ok((account, order))
    }

    fn contact(self) -> Option<String> {
        self.settings.email.as_ref().map(|email| format!("mailto:{email}"))
    }

    /// Returns the names that caused `problem`. A CA need not list them (RFC 8555 §6.7.1).
    async fn rejected_names(self, problem: &Problem, client: &AcmeHttpClient) -> Vec<String> {
        let listed =
            problem.subproblems.iter().filter_map(|subproblem| match &subproblem.identifier {
                Some(Identifier::Dns(name)) => Some(name.clone()),
                _ => None,
            });
        let listed: Vec<_> = listed.collect();
        if !listed.is_empty() || !is_type(problem, "rejectedIdentifier") {
            return listed;
        }
        timeout(ORDER_TIMEOUT, self.find_rejected(client)).await.unwrap_or_default()
    }

    /// Bisects each group of names that the CA rejects, until single names are left.
    async fn find_rejected(self, client: &AcmeHttpClient) -> Vec<String> {
        let mut rejected = Vec::new();
        let mut groups = vec![&self.names[..]];
        let mut probes = 0;
        while let Some(group) = groups.pop() {
            if let [name] = group {
                rejected.push(name.to_string());
            } else if probes < MAX_PROBES {
                for half in <[_; 2]>::from(group.split_at(group.len() / 2)) {
                    probes += 1;
                    let Err(error) = self.new_order(client, half).await else { continue };
                    match error.downcast_ref() {
                        Some(Error::Api(problem)) if is_type(problem, "rejectedIdentifier") => {
                            groups.push(half)
                        }
                        _ => return rejected,
                    }
                }
            }
        }
        rejected
    }
}

impl From<anyhow::Error> for OrderFailure {
    fn from(error: anyhow::Error) -> Self {
        Self { reason: format!("{error:#}"), ..Self::default() }
    }
}

/// Whether `problem` has the error type `name` (RFC 8555 §6.7).
fn is_type(problem: &Problem, name: &str) -> bool {
    problem.r#type.as_deref().and_then(|urn| urn.rsplit(':').next()) == Some(name)
}

/// Returns a chain that leads to `root`, among the alternates in the CA's last response.
async fn alternate_chain(client: &AcmeHttpClient, account: &Account, root: &str) -> Option<String> {
    for url in client.last_response().alternates.into_iter().take(MAX_ALTERNATES) {
        // The library signs a request for any URL as an order's, and then cannot read the reply.
        let _ = account.order(url).await;
        let chain = String::from_utf8_lossy(&client.last_response().body).into_owned();
        if has_root(&chain, root) {
            return Some(chain);
        }
    }
    None
}

/// Whether the last certificate of `chain` was issued under the common name `root`.
fn has_root(chain: &str, root: &str) -> bool {
    let last = read_chain(chain.as_bytes()).ok().and_then(|mut chain| chain.pop());
    let parsed = last.as_ref().and_then(|last| x509_parser::parse_x509_certificate(last).ok());
    parsed.is_some_and(|(_, last)| {
        last.issuer().iter_common_name().any(|name| name.as_str().is_ok_and(|name| name == root))
    })
}

/// Every client takes P-256, and it signs several times faster than the library's default.
pub(super) fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

pub(super) fn certificate_params(
    names: impl Iterator<Item: ToString>,
) -> Result<CertificateParams> {
    let mut params =
        CertificateParams::new(names.map(|name| name.to_string()).collect::<Vec<_>>())?;
    params.distinguished_name = DistinguishedName::new();
    Ok(params)
}
