//! `auth`: a user's name and secret by Basic (RFC 7617), or the secret alone as a Bearer token.
//!
//! Checking a password may have to wait, so this is no [`super::Module`]. It has the same filter.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use farspan_config::{Filter, ModuleKind};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::location::Path;
use http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue};

use super::{Answer, Facts, Verdict};
use crate::login::{Identity, Keyring, LoginAttempt};

/// All the `auth` modules of a site, in the file's order.
#[derive(Default)]
pub(super) struct Logins(Vec<Auth>);

struct Auth {
    filter: Filter,
    challenge: HeaderValue,
    users: Keyring,
}

impl Logins {
    /// Reads the secrets of the `auth` modules among `plans`.
    pub fn load(plans: &[farspan_config::Module]) -> Result<Arc<Self>> {
        let mut all = Vec::new();
        for plan in plans {
            if let ModuleKind::Auth { challenge, users } = &plan.kind {
                all.push(Auth {
                    filter: plan.filter.clone(),
                    challenge: challenge.clone(),
                    users: Keyring::new(users.iter().map(|(name, secret)| (&**name, secret)))?,
                });
            }
        }
        Ok(Arc::new(Self(all)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The user that the request has proved to each module that applies to it.
    pub async fn authenticate(&self, facts: &Facts<'_>) -> Verdict<Vec<Identity>> {
        let mut identities = Vec::new();
        for auth in self.0.iter().filter(|auth| auth.applies_to(facts)) {
            let login = facts.head.headers().get(AUTHORIZATION).and_then(LoginAttempt::from_header);
            let identity = match &login {
                Some(login) => auth.users.identify(login, facts.client).await?,
                None => None,
            };
            identities.push(identity.ok_or_else(|| auth.refusal())?.clone());
        }
        Ok(identities)
    }

    /// Whether a request that has proved `identities` earlier would still be let in.
    pub fn still_admit(&self, facts: &Facts<'_>, identities: &[Identity]) -> bool {
        let is_known = |identity| self.0.iter().any(|auth| auth.users.contains(identity));
        let is_satisfied = |auth: &Auth| identities.iter().any(|it| auth.users.contains(it));
        identities.iter().all(is_known)
            && self.0.iter().filter(|auth| auth.applies_to(facts)).all(is_satisfied)
    }

    pub fn apply_to(&self, facts: &Facts<'_>) -> bool {
        self.0.iter().any(|auth| auth.applies_to(facts))
    }

    /// Whether some module has a filter that none of `earlier` has.
    pub fn have_new_filter(&self, earlier: &Self) -> bool {
        self.0.iter().any(|auth| earlier.0.iter().all(|it| it.filter != auth.filter))
    }

    /// Removes each `Authorization` that has a secret of any module, whatever that module's filter.
    /// A browser sends a password to paths that have never asked for it (RFC 7617 §2.2).
    pub async fn remove_secrets(&self, headers: &mut HeaderMap, client: IpAddr) -> Verdict {
        if self.is_empty() || !headers.contains_key(AUTHORIZATION) {
            return Ok(());
        }
        let mut foreign = Vec::new();
        let values: Vec<_> = headers.get_all(AUTHORIZATION).iter().cloned().collect();
        for value in &values {
            if !self.have_secret_in(value, client).await? {
                foreign.push(value.clone());
            }
        }
        if foreign.len() < values.len() {
            headers.remove(AUTHORIZATION);
            foreign.into_iter().for_each(|value| _ = headers.try_append(AUTHORIZATION, value));
        }
        Ok(())
    }

    async fn have_secret_in(&self, value: &HeaderValue, client: IpAddr) -> Result<bool, Ending> {
        let Some(login) = LoginAttempt::from_header(value) else { return Ok(false) };
        for auth in &self.0 {
            if auth.users.has_secret_of(&login, client).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Auth {
    /// A change of case must not lead around a login.
    fn applies_to(&self, facts: &Facts<'_>) -> bool {
        facts.pass(&self.filter, Path::is_under_in_any_case)
    }

    fn refusal(&self) -> Box<Answer> {
        let refusal: Box<Answer> = Ending::new(Reason::Unauthorized, Party::Node).into();
        refusal
            .with(WWW_AUTHENTICATE, self.challenge.clone())
            .with(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
    }
}
