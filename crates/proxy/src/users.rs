//! A proxy's users: authenticating a client, and each user's own rules and quota.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use farspan_flow::UserQuota;
use farspan_model::{ClientAcl, CloseCode, CloseReason, Limits, Party, TargetPolicy};
use farspan_service::login::{LoginAttempt, UserStore};

use crate::config::ProxyUserConfig;

pub(crate) struct ProxyUsers {
    by_name: HashMap<Arc<str>, ProxyUser>,
    secrets: UserStore,
}

pub(crate) struct ProxyUser {
    pub name: Arc<String>,
    pub clients: Arc<ClientAcl>,
    pub policy: Arc<TargetPolicy>,
    limits: Limits,
    /// The quota lasts through reloads.
    pub quota: Arc<UserQuota>,
}

impl ProxyUsers {
    /// `secrets` has the secrets of `configs`. Each user keeps its quota from `previous`.
    pub fn new(configs: &[ProxyUserConfig], secrets: UserStore, previous: Option<&Self>) -> Self {
        let user = |config: &ProxyUserConfig| {
            let before = previous.and_then(|users| users.get(&config.name));
            ProxyUser {
                name: config.name.to_string().into(),
                clients: config.clients.clone(),
                policy: config.policy.clone(),
                limits: config.limits,
                quota: before.map(|user| user.quota.clone()).unwrap_or_default(),
            }
        };
        let by_name = configs.iter().map(|config| (config.name.clone(), user(config))).collect();
        Self { by_name, secrets }
    }

    pub fn set_quotas(&self) {
        for user in self.by_name.values() {
            user.quota.set_rules(user.clients.clone(), user.limits);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&ProxyUser> {
        self.by_name.get(name)
    }

    /// The user called `name`, if its secret is the same as in `previous`.
    pub fn unchanged_since(&self, previous: &Self, name: &str) -> Option<&ProxyUser> {
        self.get(name).filter(|_| self.secrets.get(name) == previous.secrets.get(name))
    }

    /// Returns `None` if the proxy has no users, and so asks for no login.
    pub async fn authenticate(
        &self,
        login: Option<&LoginAttempt>,
        client: IpAddr,
    ) -> Result<Option<&ProxyUser>, CloseReason> {
        if self.is_empty() {
            return Ok(None);
        }
        let identity = self.secrets.authenticate(login.ok_or_else(login_required)?, client).await?;
        identity.and_then(|identity| self.get(&identity.name)).map(Some).ok_or_else(|| {
            CloseCode::Unauthorized.by(Party::Node).with_detail("the user or the secret is wrong")
        })
    }
}

pub(crate) fn login_required() -> CloseReason {
    CloseCode::Unauthorized.by(Party::Node).with_detail("this proxy needs a user and a secret")
}
