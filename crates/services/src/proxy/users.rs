//! Who a proxy's client is.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use farspan_flow::Quota;
use farspan_model::{Clients, Ending, Limits, Party, Reason, TargetPolicy};

use crate::login::Login;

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

impl Keyring {
    pub fn load(users: &[farspan_config::User]) -> Result<Self> {
        users
            .iter()
            .map(|user| Login::of_user(&user.name, &user.secret))
            .collect::<Result<_>>()
            .map(Self)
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
