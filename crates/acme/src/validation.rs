//! Validation of one order's names, each by a challenge that the CA offers for it. The result of
//! every authorization is collected, so that a name which fails can be left out of the next order.

use std::time::Duration;

use anyhow::Result;
use instant_acme::{
    AuthorizationHandle, AuthorizationState, AuthorizationStatus, ChallengeType, Order,
};
use tokio::time::{Instant, sleep};

use super::challenges::OrderOwner;
use super::client::AcmeHttpClient;
use super::order::CertOrder;
use crate::proto::ChallengeResponse;

/// The limit for all authorizations of an order together.
const VALIDATION_TIMEOUT: Duration = Duration::from_secs(90);
const FIRST_POLL: Duration = Duration::from_millis(250);
const MAX_POLL: Duration = Duration::from_secs(5);

/// A name that the CA has not accepted.
pub(super) struct FailedAuthorization {
    pub name: String,
    pub reason: String,
    challenge: Option<ChallengeType>,
    /// The CA offers another challenge that this node could try.
    pub has_alternative: bool,
}

pub(super) struct OrderValidation<'a> {
    pub order: CertOrder<'a>,
    pub client: &'a AcmeHttpClient,
    /// The failures of the previous order, whose challenge types are avoided.
    pub previous: &'a [FailedAuthorization],
}

impl OrderValidation<'_> {
    /// Returns the names that have failed.
    pub async fn run(&self, order: &mut Order) -> Result<Vec<FailedAuthorization>> {
        let shared = self.order.shared;
        // A node serves one response for each name, so a peer's order must finish first.
        for name in self.order.names.iter() {
            while (shared.peer_lookup)(name).await.is_some() {
                sleep(Duration::from_millis(fastrand::u64(500..3000))).await;
            }
        }
        let responses = self.responses(order).await?;
        let _published = shared.challenges.publish(responses.clone(), OrderOwner::Local);
        let setup = match shared.challenge_hook.get().filter(|_| !responses.is_empty()) {
            Some(hook) => Some(hook(responses).await),
            None => None,
        };
        self.set_ready(order).await?;
        let mut failed = self.collect_failures(order).await?;
        if let Some(error) = setup.and_then(|setup| setup.error)
            && let Some(last) = failed.last_mut()
        {
            last.reason += &format!(" ({error})");
        }
        Ok(failed)
    }

    async fn responses(&self, order: &mut Order) -> Result<Vec<ChallengeResponse>> {
        let mut responses = Vec::new();
        let mut authorizations = order.authorizations();
        while let Some(mut authorization) = authorizations.next().await.transpose()? {
            if let Some(kind) = self.pending_challenge(&authorization)
                && let Some(challenge) = authorization.challenge(kind)
            {
                responses.push(ChallengeResponse {
                    name: challenge.identifier().to_string(),
                    key_authorization: challenge.key_authorization().as_str().into(),
                    is_http: challenge.r#type == ChallengeType::Http01,
                });
            }
        }
        Ok(responses)
    }

    /// Tells the CA that each challenge is ready to be validated.
    async fn set_ready(&self, order: &mut Order) -> Result<()> {
        let mut authorizations = order.authorizations();
        while let Some(mut authorization) = authorizations.next().await.transpose()? {
            // Some CAs validate at once. An error in a successful response concerns only one name.
            if let Some(kind) = self.pending_challenge(&authorization)
                && let Some(mut challenge) = authorization.challenge(kind)
                && let Err(error) = challenge.set_ready().await
                && !self.client.last_response().is_success
            {
                return Err(error.into());
            }
        }
        Ok(())
    }

    async fn collect_failures(&self, order: &mut Order) -> Result<Vec<FailedAuthorization>> {
        let deadline = Instant::now() + VALIDATION_TIMEOUT;
        let mut failed = Vec::new();
        let mut authorizations = order.authorizations();
        while let Some(mut authorization) = authorizations.next().await.transpose()? {
            let challenges = self.challenges(&authorization);
            if self.pending_challenge(&authorization).is_some() {
                self.poll_authorization(&mut authorization, deadline).await?;
            }
            if authorization.status != AuthorizationStatus::Valid {
                failed.push(FailedAuthorization::new(&authorization, &challenges));
            }
        }
        Ok(failed)
    }

    /// Polls until the authorization is decided. It stays pending if `deadline` comes first.
    async fn poll_authorization(
        &self,
        authorization: &mut AuthorizationHandle<'_>,
        deadline: Instant,
    ) -> Result<()> {
        let mut pause = FIRST_POLL;
        while authorization.refresh().await?.status == AuthorizationStatus::Pending {
            let wait = self.client.last_response().retry_after.unwrap_or_default().max(pause);
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                break;
            }
            sleep(wait.min(left)).await;
            pause = (2 * pause).min(MAX_POLL);
        }
        Ok(())
    }

    fn pending_challenge(&self, authorization: &AuthorizationState) -> Option<ChallengeType> {
        let is_pending = authorization.status == AuthorizationStatus::Pending;
        self.challenges(authorization).into_iter().next().filter(|_| is_pending)
    }

    /// The challenge types that the CA offers and this node would answer, the best first.
    fn challenges(&self, authorization: &AuthorizationState) -> Vec<ChallengeType> {
        let offered = [ChallengeType::TlsAlpn01, ChallengeType::Http01].into_iter();
        let mut offered: Vec<_> = offered
            .filter(|kind| {
                authorization.challenges.iter().any(|challenge| challenge.r#type == *kind)
            })
            .collect();
        if self.order.prefers_http {
            offered.reverse();
        } else {
            offered.truncate(1);
        }
        let name = authorization.identifier().to_string();
        offered.sort_by_key(|kind| {
            self.previous
                .iter()
                .any(|failed| failed.name == name && failed.challenge.as_ref() == Some(kind))
        });
        offered
    }
}

impl FailedAuthorization {
    /// The first of `challenges` is the one that was tried.
    fn new(authorization: &AuthorizationState, challenges: &[ChallengeType]) -> Self {
        let name = authorization.identifier().to_string();
        let challenge = challenges.first().cloned();
        let problem =
            authorization.challenges.iter().find_map(|challenge| challenge.error.as_ref());
        let detail =
            problem.and_then(|problem| problem.detail.as_deref().or(problem.r#type.as_deref()));
        let reason = match &challenge {
            Some(kind) => format!(
                "the CA could not validate {name}, for which it must reach this node on port {}: {}",
                if *kind == ChallengeType::Http01 { 80 } else { 443 },
                detail.unwrap_or("it gave no reason"),
            ),
            None => format!("the CA offers neither TLS-ALPN-01 nor HTTP-01 for {name}"),
        };
        Self { name, reason, challenge, has_alternative: challenges.len() > 1 }
    }
}
