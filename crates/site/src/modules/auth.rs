//! `auth`: a user's name and secret by Basic (RFC 7617), or the secret alone as a Bearer token.
//!
//! Checking a password may have to wait, so this is no [`super::Module`]. It has the same filter.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use farspan_http::proto::location::RequestPath;
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_service::login::{LoginAttempt, UserIdentity, UserStore};
use http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue};

use super::{LocalReply, ModuleResult, RequestInfo};
use crate::config::{ModuleConfig, ModuleKind, RequestFilter};

/// All the `auth` modules of a site, in the file's order.
#[derive(Default)]
pub(super) struct AuthModules(Vec<AuthModule>);

struct AuthModule {
    filter: RequestFilter,
    challenge: HeaderValue,
    users: UserStore,
}

impl AuthModules {
    /// Reads the secrets of the `auth` modules among `plans`.
    pub fn load(plans: &[ModuleConfig]) -> Result<Arc<Self>> {
        let mut all = Vec::new();
        for config in plans {
            if let ModuleKind::Auth { challenge, users } = &config.kind {
                all.push(AuthModule {
                    filter: config.filter.clone(),
                    challenge: challenge.clone(),
                    users: UserStore::new(users.iter().map(|(name, secret)| (&**name, secret)))?,
                });
            }
        }
        Ok(Arc::new(Self(all)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The user that the request has proved to each module that applies to it.
    pub async fn authenticate(&self, facts: &RequestInfo<'_>) -> ModuleResult<Vec<UserIdentity>> {
        let mut identities = Vec::new();
        for auth in self.0.iter().filter(|auth| auth.applies_to(facts)) {
            let login = facts.head.headers().get(AUTHORIZATION).and_then(LoginAttempt::from_header);
            let identity = match &login {
                Some(login) => auth.users.authenticate(login, facts.client).await?,
                None => None,
            };
            identities.push(identity.ok_or_else(|| auth.unauthorized())?.clone());
        }
        Ok(identities)
    }

    /// Whether a request that has proved `identities` earlier would still be let in.
    pub fn still_authorize(&self, facts: &RequestInfo<'_>, identities: &[UserIdentity]) -> bool {
        let is_known = |identity| self.0.iter().any(|auth| auth.users.contains(identity));
        let is_satisfied = |auth: &AuthModule| identities.iter().any(|it| auth.users.contains(it));
        identities.iter().all(is_known)
            && self.0.iter().filter(|auth| auth.applies_to(facts)).all(is_satisfied)
    }

    pub fn apply_to(&self, facts: &RequestInfo<'_>) -> bool {
        self.0.iter().any(|auth| auth.applies_to(facts))
    }

    /// Whether some module has a filter that none of `earlier` has.
    pub fn have_new_filter(&self, previous: &Self) -> bool {
        self.0.iter().any(|auth| previous.0.iter().all(|it| it.filter != auth.filter))
    }

    /// Removes each `Authorization` that has a secret of any module, whatever that module's filter.
    /// A browser sends a password to paths that have never asked for it (RFC 7617 §2.2).
    pub async fn strip_credentials(&self, headers: &mut HeaderMap, client: IpAddr) -> ModuleResult {
        if self.is_empty() || !headers.contains_key(AUTHORIZATION) {
            return Ok(());
        }
        let mut foreign = Vec::new();
        let values: Vec<_> = headers.get_all(AUTHORIZATION).iter().cloned().collect();
        for value in &values {
            if !self.owns_credentials(value, client).await? {
                foreign.push(value.clone());
            }
        }
        if foreign.len() < values.len() {
            headers.remove(AUTHORIZATION);
            foreign.into_iter().for_each(|value| _ = headers.try_append(AUTHORIZATION, value));
        }
        Ok(())
    }

    async fn owns_credentials(
        &self,
        value: &HeaderValue,
        client: IpAddr,
    ) -> Result<bool, CloseReason> {
        let Some(login) = LoginAttempt::from_header(value) else { return Ok(false) };
        for auth in &self.0 {
            if auth.users.has_secret_of(&login, client).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl AuthModule {
    /// A change of case must not lead around a login.
    fn applies_to(&self, facts: &RequestInfo<'_>) -> bool {
        facts.matches(&self.filter, RequestPath::is_under_ignore_case)
    }

    fn unauthorized(&self) -> Box<LocalReply> {
        let refusal: Box<LocalReply> =
            CloseReason::new(CloseCode::Unauthorized, Party::Node).into();
        refusal
            .with_header(WWW_AUTHENTICATE, self.challenge.clone())
            .with_header(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
    }
}
