//! Who may connect, and what each logs in to the database with.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use farspan_config::Secret;
use farspan_model::Target;
use farspan_net::tls::{TlsOriginator, read_pem};
use farspan_service::config::TargetTlsConfig;
use parking_lot::Mutex;

use super::scram::ScramVerifier;
use crate::config::{PostgresConfig, PostgresUserConfig};
use crate::proto::wire::Digest;
use crate::proto::wire::request::{BackendLogin, BackendTls, MAX_CA};
use crate::proto::{ServerParamsCache, SessionSettings, digest};

const MAX_PASSWORD: usize = 4 << 10;

#[derive(Clone, Default)]
pub(crate) struct PoolUsers(HashMap<Vec<u8>, Arc<PoolUser>>);

pub(super) struct PoolUser {
    pub name: Arc<String>,
    pub verifier: Arc<ScramVerifier>,
    pub login: Arc<SharedLogin>,
}

/// It is shared by the users that have it.
pub(super) struct SharedLogin {
    pub login: BackendLogin,
    /// Of its pool.
    pub key: Digest,
    /// What its exit has said.
    pub server_params: Mutex<ServerParamsCache>,
}

impl PoolUsers {
    /// Reads their secrets, and the database's CA.
    pub fn load(config: &PostgresConfig) -> Result<Self> {
        let first = &config.target.to[0].target.first;
        let target = first
            .authority()
            .map_or(first.clone(), |it| Target::Net { authority: it.clone(), exit: None });
        let tls = config
            .target
            .target_tls
            .as_ref()
            .map(|tls| {
                backend_tls(
                    tls,
                    first,
                    config.target.to.iter().any(|it| it.target.first.exit().is_some()),
                )
            })
            .transpose()
            .context("`target_tls`")?;
        let mut logins = HashMap::new();
        let user = |PostgresUserConfig { name, secret, target_user, target_secret }: &PostgresUserConfig| {
            let verifier = ScramVerifier::cached(name.as_bytes(), &password(secret, "secret", name)?);
            let login = BackendLogin {
                target: target.clone(),
                database: config.database.clone(),
                user: target_user.clone(),
                password: password(target_secret, "target_secret", name)?,
                tls: tls.clone(),
            };
            let key = digest(&[&login.encode()]);
            let login = logins
                .entry(key)
                .or_insert_with(|| {
                    Arc::new(SharedLogin { login, key, server_params: Mutex::default() })
                })
                .clone();
            Ok((
                name.as_bytes().into(),
                PoolUser { name: name.to_string().into(), verifier, login }.into(),
            ))
        };
        config.users.iter().map(user).collect::<Result<_>>().map(Self)
    }

    pub(super) fn get(&self, name: &[u8]) -> Option<&Arc<PoolUser>> {
        self.0.get(name)
    }

    /// Each once, by the names of their roles.
    pub(super) fn logins(&self) -> Vec<&Arc<SharedLogin>> {
        let mut all: Vec<_> = self.0.values().map(|user| &user.login).collect();
        all.sort_by_key(|it| (&it.login.user, it.key));
        all.dedup_by_key(|it| it.key);
        all
    }

    /// Whether a session of `user` may go on: the user is among these, with the same secret and role.
    pub(super) fn is_current(&self, user: &PoolUser) -> bool {
        self.get(user.name.as_bytes()).is_some_and(|own| {
            own.verifier == user.verifier && own.login.login.user == user.login.login.user
        })
    }

    /// The names of those whose sessions `later` ends.
    pub(super) fn revoked_in(&self, later: &Self) -> HashSet<Arc<String>> {
        let revoked = self.0.values().filter(|user| !later.is_current(user));
        revoked.map(|user| user.name.clone()).collect()
    }
}

impl SharedLogin {
    pub fn cache_params(&self, settings: &SessionSettings, greeting: &Arc<[u8]>) {
        self.server_params.lock().insert(settings, greeting);
    }
}

fn password(secret: &Secret, key: &str, user: &str) -> Result<String> {
    let check = |text: &str| match text.len() > MAX_PASSWORD || text.contains('\0') {
        true => Err("it is longer than 4 KiB or has a zero byte"),
        false => Ok(text.into()),
    };
    Ok(secret.reveal(&format!("`{key}` of user {user}"), check)?)
}

fn backend_tls(
    TargetTlsConfig { ca, name }: &TargetTlsConfig,
    target: &Target,
    has_exit: bool,
) -> Result<BackendTls> {
    let pem = ca.as_ref().map(|ca| read_pem(&ca.path)).transpose()?;
    let verify_name = ca.as_ref().is_none_or(|ca| ca.verify_name);
    if pem.is_some() || target.exit().is_none() {
        TlsOriginator::from_pem(pem.as_deref(), verify_name)?;
    }
    let ca = pem.unwrap_or_default();
    ensure!(
        ca.len() <= MAX_CA || !has_exit,
        "`ca` goes to the exit node with each session, and may have at most 32 KiB; keep only the CA that has signed the database's certificate"
    );
    Ok(BackendTls {
        name: name
            .as_ref()
            .or(target.authority().map(|it| &it.host))
            .context("it needs a `name`")?
            .clone(),
        ca: ca.into(),
        verify_name,
    })
}
