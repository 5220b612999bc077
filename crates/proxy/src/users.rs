//! Who a proxy's client is.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use farspan_flow::UserQuota;
use farspan_model::{ClientAcl, CloseCode, CloseReason, Limits, Party, TargetPolicy};
use farspan_service::login::{LoginAttempt, UserStore};

use crate::config::ProxyUserConfig;

pub(super) struct ProxyUsers {
    by_name: HashMap<Arc<str>, ProxyUser>,
    keyring: UserStore,
}

pub(super) struct ProxyUser {
    pub name: Arc<String>,
    pub clients: Arc<ClientAcl>,
    pub policy: Arc<TargetPolicy>,
    limits: Limits,
    /// It lasts through reloads.
    pub quota: Arc<UserQuota>,
}

impl ProxyUsers {
    /// `keyring` has the secrets of `plans`.
    pub fn new(plans: &[ProxyUserConfig], keyring: UserStore, previous: Option<&Self>) -> Self {
        let user = |config: &ProxyUserConfig| ProxyUser {
            name: config.name.to_string().into(),
            clients: config.clients.clone(),
            policy: config.policy.clone(),
            limits: config.limits,
            quota: previous
                .and_then(|it| it.get(&config.name))
                .map(|it| it.quota.clone())
                .unwrap_or_default(),
        };
        Self {
            by_name: plans.iter().map(|config| (config.name.clone(), user(config))).collect(),
            keyring,
        }
    }

    pub fn set_quotas(&self) {
        self.by_name
            .values()
            .for_each(|user| user.quota.set_rules(user.clients.clone(), user.limits));
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&ProxyUser> {
        self.by_name.get(name)
    }

    /// The user called `name`, if its secret is the same as in `earlier`.
    pub fn unchanged_since(&self, previous: &Self, name: &str) -> Option<&ProxyUser> {
        self.get(name).filter(|_| self.keyring.get(name) == previous.keyring.get(name))
    }

    /// Nobody in particular, if the proxy has no users.
    pub async fn authenticate(
        &self,
        login: Option<&LoginAttempt>,
        client: IpAddr,
    ) -> Result<Option<&ProxyUser>, CloseReason> {
        if self.is_empty() {
            return Ok(None);
        }
        let identity = self.keyring.authenticate(login.ok_or_else(login_required)?, client).await?;
        identity.and_then(|it| self.get(&it.name)).map(Some).ok_or_else(|| {
            CloseReason::new(CloseCode::Unauthorized, Party::Node)
                .with_detail("the user or the secret is wrong")
        })
    }
}

pub(super) fn login_required() -> CloseReason {
    CloseReason::new(CloseCode::Unauthorized, Party::Node)
        .with_detail("this proxy needs a user and a secret")
}
