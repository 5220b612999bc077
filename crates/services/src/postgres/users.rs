//! Who may connect, and what each logs in to the database with.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use farspan_config::{PostgresUser, Secret, TargetTls};
use farspan_logic::postgres::{Greetings, Settings, digest};
use farspan_model::Target;
use farspan_transport::tls::{Originator, read_pem};
use farspan_wire::postgres::Digest;
use farspan_wire::postgres::request::{Login, MAX_CA, Trust};
use parking_lot::Mutex;

use super::scram::Verifier;

const MAX_PASSWORD: usize = 4 << 10;

#[derive(Clone, Default)]
pub(crate) struct Users(HashMap<Vec<u8>, Arc<User>>);

pub(super) struct User {
    pub name: Arc<String>,
    pub verifier: Arc<Verifier>,
    pub login: Arc<SharedLogin>,
}

/// It is shared by the users that have it.
pub(super) struct SharedLogin {
    pub login: Login,
    /// Of its pool.
    pub key: Digest,
    /// What its exit has said.
    pub greetings: Mutex<Greetings>,
}

impl Users {
    /// Reads their secrets, and the database's CA.
    pub fn load(plan: &farspan_config::Postgres) -> Result<Self> {
        let first = &plan.target.to[0].target.first;
        let target = first
            .authority()
            .map_or(first.clone(), |it| Target::Net { authority: it.clone(), exit: None });
        let tls = plan
            .target
            .target_tls
            .as_ref()
            .map(|tls| {
                trust(tls, first, plan.target.to.iter().any(|it| it.target.first.exit().is_some()))
            })
            .transpose()
            .context("`target_tls`")?;
        let mut logins = HashMap::new();
        let user = |PostgresUser { name, secret, target_user, target_secret }: &PostgresUser| {
            let verifier = Verifier::of(name.as_bytes(), &password(secret, "secret", name)?);
            let login = Login {
                target: target.clone(),
                database: plan.database.clone(),
                user: target_user.clone(),
                password: password(target_secret, "target_secret", name)?,
                tls: tls.clone(),
            };
            let key = digest(&[&login.encode()]);
            let login = logins
                .entry(key)
                .or_insert_with(|| {
                    Arc::new(SharedLogin { login, key, greetings: Mutex::default() })
                })
                .clone();
            Ok((
                name.as_bytes().into(),
                User { name: name.to_string().into(), verifier, login }.into(),
            ))
        };
        plan.users.iter().map(user).collect::<Result<_>>().map(Self)
    }

    pub(super) fn get(&self, name: &[u8]) -> Option<&Arc<User>> {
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
    pub(super) fn still_have(&self, user: &User) -> bool {
        self.get(user.name.as_bytes()).is_some_and(|own| {
            own.verifier == user.verifier && own.login.login.user == user.login.login.user
        })
    }

    /// The names of those whose sessions `later` ends.
    pub(super) fn revoked_in(&self, later: &Self) -> HashSet<Arc<String>> {
        let revoked = self.0.values().filter(|user| !later.still_have(user));
        revoked.map(|user| user.name.clone()).collect()
    }
}

impl SharedLogin {
    pub fn remember(&self, settings: &Settings, greeting: &Arc<[u8]>) {
        self.greetings.lock().insert(settings, greeting);
    }
}

fn password(secret: &Secret, key: &str, user: &str) -> Result<String> {
    let check = |text: &str| match text.len() > MAX_PASSWORD || text.contains('\0') {
        true => Err("it is longer than 4 KiB or has a zero byte"),
        false => Ok(text.into()),
    };
    Ok(secret.reveal(&format!("`{key}` of user {user}"), check)?)
}

fn trust(TargetTls { ca, name }: &TargetTls, target: &Target, has_exit: bool) -> Result<Trust> {
    let pem = ca.as_ref().map(|ca| read_pem(&ca.path)).transpose()?;
    let checks_name = ca.as_ref().is_none_or(|ca| ca.checks_name);
    if pem.is_some() || target.exit().is_none() {
        Originator::trusting(pem.as_deref(), checks_name)?;
    }
    let ca = pem.unwrap_or_default();
    ensure!(
        ca.len() <= MAX_CA || !has_exit,
        "`ca` goes to the exit node with each session, and may have at most 32 KiB; keep only the CA that has signed the database's certificate"
    );
    Ok(Trust {
        name: name
            .as_ref()
            .or(target.authority().map(|it| &it.host))
            .context("it needs a `name`")?
            .clone(),
        ca: ca.into(),
        checks_name,
    })
}
