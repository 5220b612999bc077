//! `auth`: a user's name and secret by Basic (RFC 7617), or the secret alone as a Bearer token.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use farspan_config::Secret;
use farspan_model::{Ending, Party, Reason};
use http::HeaderValue;
use http::header::WWW_AUTHENTICATE;

use super::inputs::Credentials;
use super::{Answer, Module, Verdict};
use crate::login::Login;

pub(super) struct Auth {
    challenge: HeaderValue,
    /// Nobody has a token that several share.
    users: HashMap<Login, Option<Arc<String>>>,
}

impl Auth {
    pub fn load(challenge: &HeaderValue, plans: &[(Arc<str>, Secret)]) -> Result<Self> {
        let mut users = HashMap::new();
        for (name, secret) in plans {
            for login in Login::of_user(name, secret)? {
                users
                    .entry(login)
                    .and_modify(|shared| *shared = None)
                    .or_insert(Some(Arc::new(name.to_string())));
            }
        }
        Ok(Self { challenge: challenge.clone(), users })
    }
}

impl Module for Auth {
    type Input<'a> = Credentials;
    type Output = Verdict<Arc<String>>;

    fn run(&self, Credentials(login): Credentials) -> Self::Output {
        login.and_then(|login| self.users.get(&login)?.clone()).ok_or_else(|| {
            let refusal: Box<Answer> = Ending::new(Reason::Unauthorized, Party::Node).into();
            refusal
                .with(WWW_AUTHENTICATE, self.challenge.clone())
                .with(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
        })
    }
}
