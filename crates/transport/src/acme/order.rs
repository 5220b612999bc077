//! One order with one CA, from the account to the chain.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use farspan_wire::hello::ACME_ALPN;
use instant_acme::{
    Account, AccountCredentials, AuthorizationStatus, ChallengeType, ExternalAccountKey,
    Identifier, NewAccount, NewOrder, Order, OrderStatus, RetryPolicy,
};
use rcgen::{CertificateParams, CustomExtension, DistinguishedName, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};

use super::http::Client;
use super::vault::Stored;
use super::{Directory, Names, Settings, Shared};
use crate::tls::{Certificate, Certified, Terminator, read_chain};

const POLLING: RetryPolicy = RetryPolicy::new().backoff(1.5).timeout(Duration::from_secs(90));
const MAX_ALTERNATES: usize = 8;

#[derive(Serialize, Deserialize)]
struct StoredAccount {
    account: AccountCredentials,
}

/// The names, and the port that the CA has called.
#[derive(Debug)]
pub(super) struct Unproven(Names, u16);

/// Takes the answers down, however the order ends.
struct Answers<'a>(&'a Shared);

pub(super) async fn run(
    shared: &Shared,
    names: &Names,
    directory: &Directory,
    settings: &Settings,
    kind: ChallengeType,
) -> Result<Stored> {
    let client = Client::new(settings.ca.as_deref())?;
    let identifiers: Vec<_> = names.iter().map(|name| Identifier::Dns(name.to_string())).collect();
    let (account, mut order) =
        open(shared, &client, directory, settings, &NewOrder::new(&identifiers)).await?;
    let port = if kind == ChallengeType::Http01 { 80 } else { 443 };
    prove(shared, names, &mut order, kind).await.with_context(|| Unproven(names.clone(), port))?;

    let key = new_key()?;
    order.finalize_csr(params(names.iter())?.serialize_request(&key)?.der()).await?;
    let mut chain = order.poll_certificate(&POLLING).await?;
    if let Some(root) = settings.preferred_chain.as_ref().filter(|root| !leads_to(&chain, root)) {
        for url in client.last_reply().alternates.into_iter().take(MAX_ALTERNATES) {
            // The library signs a request for any URL as an order's, and then cannot read the reply.
            let _ = account.order(url).await;
            let other = String::from_utf8_lossy(&client.last_reply().body).into_owned();
            if leads_to(&other, root) {
                chain = other;
                break;
            }
        }
    }
    Ok(Stored { directory: directory.url.clone(), chain, key: key.serialize_pem() })
}

/// Places the order with the stored account, or with a new one if the CA does not know that.
async fn open(
    shared: &Shared,
    client: &Client,
    directory: &Directory,
    settings: &Settings,
    wanted: &NewOrder<'_>,
) -> Result<(Account, Order)> {
    let (path, builder) = (shared.vault.path("account", &directory.url), || {
        Account::builder_with_http(Box::new(client.clone()))
    });
    let contact = settings.email.as_ref().map(|email| format!("mailto:{email}"));
    let contact: Vec<_> = contact.iter().map(String::as_str).collect();
    if let Some(StoredAccount { account }) = farspan_store::read_json(&path)? {
        let account = builder().from_credentials(account).await?;
        match account.new_order(wanted).await {
            Err(instant_acme::Error::Api(problem))
                if problem
                    .r#type
                    .as_ref()
                    .is_some_and(|it| it.ends_with(":accountDoesNotExist")) => {}
            order => {
                // `email` may have changed, but that is no reason to go without a certificate.
                let _ = account.update_contacts(&contact).await;
                return Ok((account, order?));
            }
        }
    }
    let binding =
        directory.binding.as_ref().map(|(id, key)| ExternalAccountKey::new(id.clone(), key));
    let new = NewAccount {
        contact: &contact,
        terms_of_service_agreed: true,
        only_return_existing: false,
    };
    let (account, credentials) =
        builder().create(&new, directory.url.clone(), binding.as_ref()).await?;
    farspan_store::write_json(&path, &StoredAccount { account: credentials })?;
    let order = account.new_order(wanted).await?;
    Ok((account, order))
}

/// Answers each challenge, and waits for the CA's verdict.
async fn prove(
    shared: &Shared,
    names: &Names,
    order: &mut Order,
    kind: ChallengeType,
) -> Result<()> {
    // A node shows one answer for a name, so this one waits while another has an order under way.
    for name in names.iter() {
        while (shared.siblings)(name).await.is_some() {
            tokio::time::sleep(Duration::from_millis(fastrand::u64(500..3000))).await;
        }
    }
    let _answers = Answers(shared);
    let mut authorizations = order.authorizations();
    while let Some(mut authorization) = authorizations.next().await.transpose()? {
        if authorization.status == AuthorizationStatus::Pending {
            let mut challenge = authorization
                .challenge(kind.clone())
                .context("the CA does not offer that challenge")?;
            shared
                .tokens
                .lock()
                .insert(challenge.token.clone(), challenge.key_authorization().as_str().into());
            let name = challenge.identifier().to_string();
            let answer = challenge.key_authorization().digest().as_ref().try_into()?;
            shared.challenges.lock().insert(name.into(), answer);
            challenge.set_ready().await?;
        }
    }
    if let Ok(OrderStatus::Ready) = order.poll_ready(&POLLING).await {
        return Ok(());
    }
    let mut authorizations = order.authorizations();
    while let Some(mut authorization) = authorizations.next().await.transpose()? {
        let state = authorization.refresh().await?;
        if let Some(problem) =
            state.challenges.iter().find_map(|challenge| challenge.error.as_ref())
        {
            bail!("{}: {problem}", state.identifier());
        }
    }
    bail!("it gave no reason")
}

pub(super) fn answer(name: &str, digest: &super::Digest) -> Result<Terminator> {
    let (mut params, key) = (params([name].iter())?, new_key()?);
    params.custom_extensions.push(CustomExtension::new_acme_identifier(digest));
    let chain = vec![params.self_signed(&key)?.into()];
    // Matching it to its key would fail on the critical extension, which only a CA knows.
    let signer = rustls::crypto::aws_lc_rs::sign::any_ecdsa_type(
        &PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
    )?;
    let validity = params.not_before.into()..=params.not_after.into();
    let certified = Certified { key: CertifiedKey::new(chain, signer).into(), validity };
    Terminator::new(Certificate::new(Some(certified)), &[ACME_ALPN])
}

/// Every client takes P-256, and it signs several times faster than the library's default.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

fn params(names: impl Iterator<Item: ToString>) -> Result<CertificateParams> {
    let mut params =
        CertificateParams::new(names.map(|name| name.to_string()).collect::<Vec<_>>())?;
    params.distinguished_name = DistinguishedName::new();
    Ok(params)
}

/// Whether the last certificate of `chain` was issued under the common name `root`.
fn leads_to(chain: &str, root: &str) -> bool {
    let last = read_chain(chain.as_bytes()).ok().and_then(|mut chain| chain.pop());
    let parsed = last.as_ref().and_then(|last| x509_parser::parse_x509_certificate(last).ok());
    parsed.is_some_and(|(_, last)| {
        last.issuer().iter_common_name().any(|name| name.as_str().is_ok_and(|name| name == root))
    })
}

impl std::fmt::Display for Unproven {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "the CA could not validate {}, for which it must reach this node on port {}",
            self.0.join(", "),
            self.1
        )
    }
}

impl Drop for Answers<'_> {
    fn drop(&mut self) {
        self.0.challenges.lock().clear();
        self.0.tokens.lock().clear();
    }
}
