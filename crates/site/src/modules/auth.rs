//! `auth`: a user's name and secret by Basic authentication (RFC 7617), or the secret alone as a
//! Bearer token.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use farspan_http::{Body, Handler, HandlerResult, Layer};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_service::login::{LoginAttempt, UserIdentity, UserStore};
use http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, Request, Response};

use super::sessions::AuthRegistry;
use super::{Module, RequestInfo};
use crate::config::{ModuleConfig, ModuleKind};
use crate::local_reply;
use crate::request::{Context, RequestMeta};

/// A request must log in to every module that applies to it.
#[derive(Default)]
pub(crate) struct Auth {
    pub(super) modules: Arc<AuthModules>,
    pub(super) registry: Arc<AuthRegistry>,
}

/// The `auth` modules of one version of a site's configuration.
#[derive(Default)]
pub(super) struct AuthModules(Vec<Module<Realm>>);

struct Realm {
    challenge: HeaderValue,
    users: UserStore,
}

impl Layer<RequestMeta> for Auth {
    async fn handle(
        &self,
        request: Request<Body>,
        context: &mut Context,
        next: &impl Handler<RequestMeta>,
    ) -> HandlerResult {
        if self.is_enabled() {
            match self.authenticate(context.meta.info(), request.headers(), context).await {
                Ok(user) => context.meta.user = user,
                Err(refusal) => return Ok(*refusal),
            }
        }
        next.handle(request, context).await
    }
}

impl Auth {
    pub(super) fn new(modules: Arc<AuthModules>) -> Self {
        Self { registry: AuthRegistry::new(modules.clone()), modules }
    }

    pub fn is_enabled(&self) -> bool {
        !self.modules.0.is_empty()
    }

    /// Returns the user, if a module asks for one, and notes it in the record. From then on, a
    /// reload that withdraws the login ends the request.
    pub async fn authenticate(
        &self,
        request: RequestInfo<'_>,
        headers: &HeaderMap,
        context: &Context,
    ) -> Result<Option<Arc<String>>, Box<Response<Body>>> {
        let mut identities = Vec::new();
        for module in &self.modules.0 {
            if module.guards(request) {
                identities.push(module.action.log_in(headers, context.meta.client.ip()).await?);
            }
        }
        let Some(user) = identities.last().map(|identity| identity.name.clone()) else {
            return Ok(None);
        };
        context.permit.record().user = Some(user.clone());
        self.registry
            .register(context, request, &self.modules, identities)
            .map_err(local_reply::failure)?;
        Ok(Some(user))
    }

    /// Removes each `Authorization` that holds a secret of any module, whatever its filter. A
    /// browser sends a password to paths that never asked for it (RFC 7617 §2.2).
    pub async fn strip_credentials(
        &self,
        headers: &mut HeaderMap,
        client: IpAddr,
    ) -> Result<(), CloseReason> {
        if !self.is_enabled() || !headers.contains_key(AUTHORIZATION) {
            return Ok(());
        }
        let values: Vec<_> = headers.get_all(AUTHORIZATION).iter().cloned().collect();
        let mut foreign = Vec::new();
        for value in &values {
            if !self.modules.have_secret_of(value, client).await? {
                foreign.push(value.clone());
            }
        }
        if foreign.len() < values.len() {
            headers.remove(AUTHORIZATION);
            for value in foreign {
                let _ = headers.try_append(AUTHORIZATION, value);
            }
        }
        Ok(())
    }
}

impl AuthModules {
    /// Reads the secrets of the `auth` modules among `configs`.
    pub fn load(configs: &[ModuleConfig]) -> Result<Arc<Self>> {
        let mut modules = Vec::new();
        for config in configs {
            if let ModuleKind::Auth { challenge, users } = &config.kind {
                let users = UserStore::new(users.iter().map(|(name, secret)| (&**name, secret)))?;
                modules.push(Module::new(
                    &config.filter,
                    Realm { challenge: challenge.clone(), users },
                ));
            }
        }
        Ok(Arc::new(Self(modules)))
    }

    /// Whether a request that logged in earlier as `identities` would still be let in.
    pub fn still_authorize(&self, request: RequestInfo<'_>, identities: &[UserIdentity]) -> bool {
        let has = |module: &Module<Realm>, identity| module.action.users.contains(identity);
        let mut required = self.0.iter().filter(|module| module.guards(request));
        identities.iter().all(|identity| self.0.iter().any(|module| has(module, identity)))
            && required.all(|module| identities.iter().any(|identity| has(module, identity)))
    }

    pub fn apply_to(&self, request: RequestInfo<'_>) -> bool {
        self.0.iter().any(|module| module.guards(request))
    }

    /// Whether some module has a filter that no module of `previous` has.
    pub fn have_new_filter(&self, previous: &Self) -> bool {
        self.0.iter().any(|module| previous.0.iter().all(|old| old.filter != module.filter))
    }

    async fn have_secret_of(
        &self,
        value: &HeaderValue,
        client: IpAddr,
    ) -> Result<bool, CloseReason> {
        let Some(login) = LoginAttempt::from_header(value) else { return Ok(false) };
        for module in &self.0 {
            if module.action.users.has_secret_of(&login, client).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Realm {
    async fn log_in(
        &self,
        headers: &HeaderMap,
        client: IpAddr,
    ) -> Result<UserIdentity, Box<Response<Body>>> {
        if let Some(login) = headers.get(AUTHORIZATION).and_then(LoginAttempt::from_header) {
            match self.users.authenticate(&login, client).await {
                Ok(Some(identity)) => return Ok(identity.clone()),
                Ok(None) => {}
                Err(close_reason) => return Err(local_reply::failure(close_reason).into()),
            }
        }
        let mut refusal = local_reply::failure(CloseCode::Unauthorized.by(Party::Node));
        refusal.headers_mut().append(WWW_AUTHENTICATE, self.challenge.clone());
        refusal.headers_mut().append(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        Err(refusal.into())
    }
}
