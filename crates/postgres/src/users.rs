//! Who may connect to a service, and what each user logs in to the database with.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use farspan_config::Secret;
use farspan_model::Target;
use farspan_model::codec::Message;
use farspan_net::tls::{TlsOriginator, read_pem};
use farspan_service::config::TargetTlsConfig;
use parking_lot::Mutex;

use crate::config::{PostgresConfig, PostgresUserConfig};
use crate::proto::wire::Digest;
use crate::proto::wire::request::{BackendLogin, BackendTls, MAX_CA};
use crate::proto::{ServerParamsCache, SessionSettings, digest};
use crate::scram::ScramVerifier;

const MAX_PASSWORD: usize = 4 << 10;

#[derive(Clone, Default)]
pub struct PoolUsers(HashMap<Vec<u8>, Arc<PoolUser>>);

pub struct PoolUser {
    pub name: Arc<String>,
    pub verifier: Arc<ScramVerifier>,
    pub login: Arc<SharedLogin>,
}

/// A database login, shared by the users that have it.
pub struct SharedLogin {
    pub login: BackendLogin,
    /// The key of the login's pool.
    pub key: Digest,
    /// The server parameters that the exit has reported, with which the entry completes logins.
    pub server_params: Mutex<ServerParamsCache>,
}

impl PoolUsers {
    /// Reads the users' secrets and the database's CA.
    pub fn load(config: &PostgresConfig) -> Result<Self> {
        let first = &config.target.to[0].target.first;
        let target = first.authority().map_or(first.clone(), |authority| Target::Net {
            authority: authority.clone(),
            exit: None,
        });
        let has_exit = config.target.to.iter().any(|member| member.target.first.exit().is_some());
        let tls = config.target.target_tls.as_ref().map(|tls| backend_tls(tls, first, has_exit));
        let tls = tls.transpose().context("`target_tls`")?;
        let mut logins = HashMap::new();
        let mut users = HashMap::new();
        for PostgresUserConfig { name, secret, target_user, target_secret } in &config.users {
            let verifier =
                ScramVerifier::cached(name.as_bytes(), &password(secret, "secret", name)?);
            let login = BackendLogin {
                target: target.clone(),
                database: config.database.clone(),
                user: target_user.clone(),
                password: password(target_secret, "target_secret", name)?,
                tls: tls.clone(),
            };
            let key = digest(&[&login.encode()]);
            let shared = || Arc::new(SharedLogin { login, key, server_params: Mutex::default() });
            let login = logins.entry(key).or_insert_with(shared).clone();
            let user = PoolUser { name: name.to_string().into(), verifier, login };
            users.insert(name.as_bytes().into(), user.into());
        }
        Ok(Self(users))
    }

    pub fn get(&self, name: &[u8]) -> Option<&Arc<PoolUser>> {
        self.0.get(name)
    }

    /// The distinct logins, in the order of their roles.
    pub fn logins(&self) -> Vec<&Arc<SharedLogin>> {
        let mut logins: Vec<_> = self.0.values().map(|user| &user.login).collect();
        logins.sort_by_key(|shared| (&shared.login.user, shared.key));
        logins.dedup_by_key(|shared| shared.key);
        logins
    }

    /// Whether `user` is still among these, with the same secret and role.
    pub fn is_current(&self, user: &PoolUser) -> bool {
        self.get(user.name.as_bytes()).is_some_and(|current| {
            current.verifier == user.verifier && current.login.login.user == user.login.login.user
        })
    }

    /// The names of the users whose sessions must end under the `later` configuration.
    pub fn revoked_in(&self, later: &Self) -> HashSet<Arc<String>> {
        let revoked = self.0.values().filter(|user| !later.is_current(user));
        revoked.map(|user| user.name.clone()).collect()
    }
}

impl SharedLogin {
    pub fn cache_params(&self, settings: &SessionSettings, server_params: &Arc<[u8]>) {
        self.server_params.lock().insert(settings, server_params);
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
    let name = name.as_ref().or(target.authority().map(|authority| &authority.host));
    Ok(BackendTls { name: name.context("it needs a `name`")?.clone(), ca: ca.into(), verify_name })
}
