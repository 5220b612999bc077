//! Who a client is. Only keyed hashes of the secrets are kept and compared, so the time that a
//! wrong guess takes tells nothing of a name, a secret or its length.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use aws_lc_rs::hmac;
use base64::prelude::*;
use farspan_flow::Quota;
use farspan_model::{Clients, Ending, Limits, Party, Reason, TargetPolicy};
use http::HeaderValue;

type Tag = [u8; 32];

/// What a client has offered.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Login(Tag);

/// The password and the token of each user of a plan, in its order.
#[derive(Default)]
pub(crate) struct Keyring(Vec<[Login; 2]>);

pub(super) struct Users {
    by_name: HashMap<Arc<str>, Arc<User>>,
    /// Nobody has a token that several share.
    by_login: HashMap<Login, Option<Arc<User>>>,
}

pub(super) struct User {
    pub name: Arc<String>,
    pub password: Login,
    pub clients: Arc<Clients>,
    pub policy: Arc<TargetPolicy>,
    limits: Limits,
    /// It lasts through reloads.
    pub quota: Arc<Quota>,
}

impl Login {
    pub fn password(user: &[u8], password: &[u8]) -> Self {
        Self::of(&[b"Basic", &user.len().to_be_bytes(), user, password])
    }

    /// From `Proxy-Authorization`.
    pub fn from_header(value: &HeaderValue) -> Option<Self> {
        let (scheme, credentials) = str::from_utf8(value.as_bytes()).ok()?.split_once(' ')?;
        if scheme.eq_ignore_ascii_case("bearer") {
            return Some(Self::token(credentials.trim().as_bytes()));
        }
        let pair = BASE64_STANDARD_NO_PAD.decode(credentials.trim().trim_end_matches('=')).ok()?;
        let colon = pair
            .iter()
            .position(|&byte| byte == b':')
            .filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
        Some(Self::password(&pair[..colon], &pair[colon + 1..]))
    }

    fn token(token: &[u8]) -> Self {
        Self::of(&[b"Bearer", token])
    }

    fn of(pieces: &[&[u8]]) -> Self {
        static KEY: LazyLock<hmac::Key> = LazyLock::new(|| {
            let mut key = [0; 32];
            // `fill` fails only where nothing could be secure.
            aws_lc_rs::rand::fill(&mut key).unwrap_or_else(|_| fastrand::fill(&mut key));
            hmac::Key::new(hmac::HMAC_SHA256, &key)
        });
        let mut tag = Tag::default();
        tag.copy_from_slice(hmac::sign(&KEY, &pieces.concat()).as_ref());
        Self(tag)
    }
}

impl Keyring {
    pub fn load(users: &[farspan_config::User]) -> Result<Self> {
        let logins = users.iter().map(|user| {
            let secret: String =
                user.secret.reveal(&format!("the `secret` of user {}", user.name), str::parse)?;
            Ok([
                Login::password(user.name.as_bytes(), secret.as_bytes()),
                Login::token(secret.as_bytes()),
            ])
        });
        logins.collect::<Result<_>>().map(Self)
    }
}

impl Users {
    pub fn new(plans: &[farspan_config::User], keyring: Keyring, earlier: Option<&Self>) -> Self {
        let mut users = Self { by_name: HashMap::new(), by_login: HashMap::new() };
        for (plan, logins) in plans.iter().zip(keyring.0) {
            let quota = earlier
                .and_then(|it| it.get(&plan.name))
                .map(|it| it.quota.clone())
                .unwrap_or_default();
            let (name, clients, policy) =
                (plan.name.to_string().into(), plan.clients.clone(), plan.policy.clone());
            let user = Arc::new(User {
                name,
                password: logins[0],
                clients,
                policy,
                limits: plan.limits,
                quota,
            });
            for login in logins {
                users
                    .by_login
                    .entry(login)
                    .and_modify(|shared| *shared = None)
                    .or_insert(Some(user.clone()));
            }
            users.by_name.insert(plan.name.clone(), user);
        }
        users
    }

    pub fn set_quotas(&self) {
        self.by_name
            .values()
            .for_each(|user| user.quota.set_rules(user.clients.clone(), user.limits));
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&User> {
        self.by_name.get(name).map(|user| &**user)
    }

    /// Nobody in particular, if the proxy has no users.
    pub fn identify(&self, login: Option<Login>) -> Result<Option<&User>, Ending> {
        let refusal = |why| Err(Ending::new(Reason::Unauthorized, Party::Node).because(why));
        match login.map(|login| self.by_login.get(&login)) {
            _ if self.is_empty() => Ok(None),
            Some(Some(Some(user))) => Ok(Some(user)),
            Some(_) => refusal("the user or the secret is wrong"),
            None => refusal("this proxy needs a user and a secret"),
        }
    }
}
