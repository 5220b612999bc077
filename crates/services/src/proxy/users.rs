//! Who a proxy's client is.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use farspan_flow::Quota;
use farspan_model::{Clients, Ending, Limits, Party, Reason, TargetPolicy};

use crate::login::{Keyring, LoginAttempt};

pub(super) struct Users {
    by_name: HashMap<Arc<str>, User>,
    keyring: Keyring,
}

pub(super) struct User {
    pub name: Arc<String>,
    pub clients: Arc<Clients>,
    pub policy: Arc<TargetPolicy>,
    limits: Limits,
    /// It lasts through reloads.
    pub quota: Arc<Quota>,
}

impl Users {
    /// `keyring` has the secrets of `plans`.
    pub fn new(plans: &[farspan_config::User], keyring: Keyring, earlier: Option<&Self>) -> Self {
        let user = |plan: &farspan_config::User| User {
            name: plan.name.to_string().into(),
            clients: plan.clients.clone(),
            policy: plan.policy.clone(),
            limits: plan.limits,
            quota: earlier
                .and_then(|it| it.get(&plan.name))
                .map(|it| it.quota.clone())
                .unwrap_or_default(),
        };
        Self {
            by_name: plans.iter().map(|plan| (plan.name.clone(), user(plan))).collect(),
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

    pub fn get(&self, name: &str) -> Option<&User> {
        self.by_name.get(name)
    }

    /// The user called `name`, if its secret is the same as in `earlier`.
    pub fn unchanged_since(&self, earlier: &Self, name: &str) -> Option<&User> {
        self.get(name).filter(|_| self.keyring.get(name) == earlier.keyring.get(name))
    }

    /// Nobody in particular, if the proxy has no users.
    pub async fn identify(
        &self,
        login: Option<&LoginAttempt>,
        client: IpAddr,
    ) -> Result<Option<&User>, Ending> {
        if self.is_empty() {
            return Ok(None);
        }
        let identity = self.keyring.identify(login.ok_or_else(login_required)?, client).await?;
        identity.and_then(|it| self.get(&it.name)).map(Some).ok_or_else(|| {
            Ending::new(Reason::Unauthorized, Party::Node)
                .because("the user or the secret is wrong")
        })
    }
}

pub(super) fn login_required() -> Ending {
    Ending::new(Reason::Unauthorized, Party::Node).because("this proxy needs a user and a secret")
}
