//! Bans, and the file that keeps them. A change is stored before it takes effect, and each worker
//! follows the file, so those that drain obey it too.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farspan_model::{AddressRule, NodeName, ParseError, Signature};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tracing::info;

use crate::Shield;
use crate::book::{self, MAX_BANS, Rule};
use crate::lists::Stamp;

/// For IPv4 and IPv6.
const WIDEST: [u8; 2] = [8, 16];

/// Whoever holds it may change the bans.
#[derive(Default)]
pub(crate) struct BanFile {
    path: Option<PathBuf>,
    /// As this worker last read or wrote it.
    stamp: Option<Stamp>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    /// Whose they were, should the node be renamed.
    node: NodeName,
    bans: Vec<Rule>,
}

pub fn parse_ban(text: &str) -> Result<IpNet, ParseError> {
    let prefix = AddressRule::parse_prefix(text)?;
    is_narrow(prefix).then_some(prefix).ok_or_else(|| {
        ParseError::new(
            format!("{prefix} is too wide to ban"),
            "the widest are /8 and, for IPv6, /16; a service's `allow` can shut out more",
        )
    })
}

pub(crate) fn is_narrow(prefix: IpNet) -> bool {
    prefix.prefix_len() >= WIDEST[usize::from(prefix.addr().is_ipv6())]
}

impl BanFile {
    pub fn at(path: Option<PathBuf>) -> Self {
        Self { path, stamp: None }
    }
}

impl Shield {
    /// It replaces this node's earlier ban of the same prefix.
    pub async fn ban(self: &Arc<Self>, prefix: IpNet, life: Duration) -> Result<Rule> {
        if let Some(exempt) = self.plan().never_block.iter().find(|exempt| exempt.contains(&prefix))
        {
            anyhow::bail!(
                "`never_block` in [shield] has {exempt}, so a ban of {prefix} would do nothing"
            );
        }
        let created = book::now();
        let ban = Rule {
            id: fastrand::u32(..),
            node: self.node.clone(),
            service: None,
            stage: None,
            signature: Signature::of_client(prefix),
            why: format!("banned by command on {}", self.node),
            enforced: true,
            matched: 0,
            created,
            expires: created + life,
        };
        self.change_bans(|bans| {
            bans.retain(|it| it.node != ban.node || it.signature != ban.signature);
            ensure!(
                bans.iter().filter(|it| it.node == ban.node).count() < MAX_BANS,
                "a node has at most {MAX_BANS} bans; put the rest in one of the `deny_files`"
            );
            bans.push(ban.clone());
            Ok(())
        })
        .await?;
        info!("ban {:08x} shuts {prefix} out for {}", ban.id, humantime::format_duration(life));
        Ok(ban)
    }

    /// Lifts the bans of exactly `prefix`, and returns them. Another node's comes back when that
    /// node next tells of its bans.
    pub async fn unban(self: &Arc<Self>, prefix: IpNet) -> Result<Vec<Rule>> {
        let mut lifted = Vec::new();
        self.change_bans(|bans| {
            lifted.extend(bans.extract_if(.., |ban| ban.signature.client == Some(prefix)));
            ensure!(!lifted.is_empty(), "there is no ban of exactly {prefix}; `farspan shield rules` lists them, and `never_block` overrides lists and rules");
            Ok(())
        })
        .await?;
        info!("the ban of {prefix} is lifted");
        Ok(lifted)
    }

    pub(crate) async fn change_bans(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Vec<Rule>) -> Result<()>,
    ) -> Result<()> {
        let mut file = self.ban_file.lock().await;
        // Around an upgrade, two workers may change it.
        let folder = file.path.as_ref().and_then(|path| path.parent()).map(PathBuf::from);
        let _lock =
            spawn_blocking(move || folder.map(|folder| farspan_store::lock(&folder)).transpose())
                .await??;
        // A file that has been damaged meanwhile is replaced by what this worker knows.
        let _ = self.read_bans(&mut file).await;
        let before: Vec<_> = self
            .book
            .lock()
            .entries
            .values()
            .filter(|it| it.rule.is_ban())
            .map(|it| (*it.rule).clone())
            .collect();
        let mut bans = before.clone();
        change(&mut bans)?;
        bans.sort_by(|one, other| (&one.node, one.id).cmp(&(&other.node, other.id)));
        if bans == before {
            return Ok(());
        }
        if let Some(path) = file.path.clone() {
            let stored = Stored { node: self.node.clone(), bans: bans.clone() };
            file.stamp = spawn_blocking(move || {
                farspan_store::write_json(&path, &stored).map(|()| Stamp::of(&path))
            })
            .await??;
        }
        self.edit(|book| book.replace(Rule::is_ban, bans));
        Ok(())
    }

    /// Takes the bans from the file, if another worker has changed it.
    pub(crate) async fn read_bans(&self, file: &mut BanFile) -> Result<()> {
        let Some(path) = file.path.clone() else { return Ok(()) };
        let stamp = Stamp::of(&path);
        if std::mem::replace(&mut file.stamp, stamp) != stamp
            && let Some(Stored { node, mut bans }) =
                spawn_blocking(move || farspan_store::read_json(&path))
                    .await?
                    .context("cannot load the bans, which deleting their file would lift")?
        {
            bans.iter_mut()
                .filter(|ban| ban.node == node)
                .for_each(|ban| ban.node = self.node.clone());
            bans.retain(|ban| ban.is_ban() && ban.expires > book::now());
            self.edit(|book| book.replace(Rule::is_ban, bans));
        }
        Ok(())
    }
}
