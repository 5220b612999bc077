//! The users of one proxy or one `auth` module, and the check of a login against them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use farspan_config::Secret;
use farspan_model::CloseReason;

use super::hashed_secret::HashedSecret;
use super::{LoginAttempt, SecretTag};

#[derive(Default)]
pub struct UserStore {
    by_name: HashMap<Box<[u8]>, UserEntry>,
    /// The users with plain secrets, by password and by token. A token that several users share
    /// authenticates none of them.
    plain: HashMap<SecretTag, Option<UserIdentity>>,
    /// A wrong login whose name has no hash is checked against this one, so that it takes as long.
    dummy_hash: Option<Arc<HashedSecret>>,
}

/// A user with one particular secret. It compares equal across reloads until the secret changes.
#[derive(Clone, PartialEq, Eq)]
pub struct UserIdentity {
    pub name: Arc<String>,
    secret: SecretTag,
}

struct UserEntry {
    identity: UserIdentity,
    hashed: Option<Arc<HashedSecret>>,
}

enum StoredSecret {
    Plain(String),
    Hashed(Arc<HashedSecret>),
}

impl UserStore {
    /// Reads each user's secret.
    pub fn new<'a>(users: impl IntoIterator<Item = (&'a str, &'a Secret)>) -> Result<Self> {
        let mut store = Self::default();
        for (name, secret) in users {
            let secret = secret.reveal_for_user(
                name,
                |password| StoredSecret::Plain(password.into()),
                |hash| HashedSecret::shared(name, hash).map(StoredSecret::Hashed),
            )?;
            store.add(name, secret);
        }
        Ok(store)
    }

    /// The current identity of the user called `name`.
    pub fn get(&self, name: &str) -> Option<&UserIdentity> {
        self.by_name.get(name.as_bytes()).map(|user| &user.identity)
    }

    pub fn contains(&self, identity: &UserIdentity) -> bool {
        self.get(&identity.name) == Some(identity)
    }

    /// Returns the user that `login` authenticates, if any. Fails if a hash could not be checked in
    /// time.
    pub async fn authenticate(
        &self,
        login: &LoginAttempt,
        client: IpAddr,
    ) -> Result<Option<&UserIdentity>, CloseReason> {
        if let Some(identity) = self.plain.get(&login.tag) {
            return Ok(identity.as_ref());
        }
        if let Some((identity, secret)) = self.hashed_user(login) {
            return Ok(secret.verify(login, client).await?.then_some(identity));
        }
        if let Some(dummy_hash) = &self.dummy_hash {
            dummy_hash.verify(login, client).await?;
        }
        Ok(None)
    }

    /// Whether `login` holds the secret of any user here. An unknown name costs no hash.
    pub async fn has_secret_of(
        &self,
        login: &LoginAttempt,
        client: IpAddr,
    ) -> Result<bool, CloseReason> {
        match self.hashed_user(login) {
            Some((_, secret)) => secret.verify(login, client).await,
            None => Ok(self.plain.contains_key(&login.tag)),
        }
    }

    fn hashed_user(&self, login: &LoginAttempt) -> Option<(&UserIdentity, &Arc<HashedSecret>)> {
        let user = self.by_name.get(&login.basic.as_ref()?.user[..])?;
        Some((&user.identity, user.hashed.as_ref()?))
    }

    fn add(&mut self, name: &str, secret: StoredSecret) {
        let identity = |secret| UserIdentity { name: Arc::new(name.into()), secret };
        let user = match secret {
            StoredSecret::Plain(secret) => {
                let identity = identity(SecretTag::password(name.as_bytes(), secret.as_bytes()));
                for tag in [identity.secret, SecretTag::token(&secret)] {
                    self.plain
                        .entry(tag)
                        .and_modify(|shared| *shared = None)
                        .or_insert(Some(identity.clone()));
                }
                UserEntry { identity, hashed: None }
            }
            StoredSecret::Hashed(secret) => {
                self.dummy_hash.get_or_insert_with(|| secret.clone());
                UserEntry { identity: identity(secret.tag), hashed: Some(secret) }
            }
        };
        self.by_name.insert(name.as_bytes().into(), user);
    }
}
