//! Adds and lifts bans. A ban is checked by `match_list_or_ban` in `snapshot.rs`.

use std::time::Duration;

use anyhow::{Result, ensure};
use farspan_model::{AddressRule, ParseError, Signature};
use ipnet::IpNet;
use tracing::info;

use crate::Shield;
use crate::rule::{self, ShieldRule};
use crate::rule_table::MAX_BANS;

pub fn parse_ban(text: &str) -> Result<IpNet, ParseError> {
    let prefix = AddressRule::parse_prefix(text)?;
    is_bannable(prefix).then_some(prefix).ok_or_else(|| {
        ParseError::new(
            format!("{prefix} is too wide to ban"),
            "the widest are /8 and, for IPv6, /16; a service's `allow` can shut out more",
        )
    })
}

pub(crate) fn is_bannable(prefix: IpNet) -> bool {
    prefix.prefix_len() >= if prefix.addr().is_ipv4() { 8 } else { 16 }
}

impl Shield {
    /// Bans `prefix`, replacing this node's earlier ban of the same prefix.
    pub async fn ban(&self, prefix: IpNet, duration: Duration) -> Result<ShieldRule> {
        if let Some(exempt) =
            self.config().never_block.iter().find(|exempt| exempt.contains(&prefix))
        {
            anyhow::bail!(
                "`never_block` in [shield] has {exempt}, so a ban of {prefix} would do nothing"
            );
        }
        let created = rule::now();
        let ban = ShieldRule {
            id: fastrand::u32(..),
            node: self.node.clone(),
            service: None,
            stage: None,
            signature: Signature::from_prefix(prefix),
            why: format!("banned by command on {}", self.node),
            enforced: true,
            matched: 0,
            created,
            expires: created + duration,
        };
        self.update_bans(|bans| {
            bans.retain(|other| other.node != ban.node || other.signature != ban.signature);
            ensure!(
                bans.iter().filter(|other| other.node == ban.node).count() < MAX_BANS,
                "a node has at most {MAX_BANS} bans; put the rest in one of the `deny_files`"
            );
            bans.push(ban.clone());
            Ok(())
        })
        .await?;
        info!("ban {:08x} shuts {prefix} out for {}", ban.id, humantime::format_duration(duration));
        Ok(ban)
    }

    /// Lifts the bans of exactly `prefix`, and returns them. Another node's ban comes back when
    /// that node next publishes its bans.
    pub async fn unban(&self, prefix: IpNet) -> Result<Vec<ShieldRule>> {
        let mut lifted = Vec::new();
        self.update_bans(|bans| {
            lifted.extend(bans.extract_if(.., |ban| ban.signature.client == Some(prefix)));
            ensure!(!lifted.is_empty(), "there is no ban of exactly {prefix}; `farspan shield rules` lists them, and `never_block` overrides lists and rules");
            Ok(())
        })
        .await?;
        info!("the ban of {prefix} is lifted");
        Ok(lifted)
    }
}
