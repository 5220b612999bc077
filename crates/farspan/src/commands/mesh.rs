//! `farspan mesh init`, `invite`, `join` and `revoke`. They work on the state folder, with or without a
//! running node, and repeating `init` or `join` changes nothing.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::SystemTime;

use anyhow::{Context as _, Result, bail, ensure};
use farspan_config::{ConfigError, Plan};
use farspan_mesh::trust;
use farspan_model::{Authority, Host};
use farspan_transport::Dialer;
use farspan_wire::Token;
use serde_json::json;

use super::Context;
use super::starter::Setting;
use crate::cli::{Init, Invite, Join, Revoke};
use crate::control::{self, Request};
use crate::membership::{advertised, guess_addresses, host_name, identity, joining_name, no_mesh};
use crate::output::{self, print, print_json, remark};

const DEFAULT_PORT: u16 = 7443;
const MAX_TOKEN: u64 = 64 << 10;

pub fn init(context: &Context, args: Init) -> Result<()> {
    let mut setting = Setting::find(context)?;
    let (file, plan) = (setting.file.display(), &mut setting.plan);
    if let (Some(flag), Some(configured)) = (&args.name, &plan.node.name)
        && flag != configured
    {
        Err(ConfigError::new(format!(
            "--name is {flag}, but {file} calls this node {configured}; drop one of them"
        )))?;
    }
    plan.node.name = plan.node.name.take().or(args.name);
    if setting.is_new {
        let any: IpAddr = match args.advertise.as_ref().map(|address| &address.authority) {
            Some(Authority { host: Host::Ip(IpAddr::V6(_)), .. }) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        plan.mesh.listen = Some(
            (
                any,
                args.advertise
                    .as_ref()
                    .filter(|address| address.web.is_none())
                    .map_or(DEFAULT_PORT, |address| address.authority.port),
            )
                .into(),
        );
        plan.mesh.advertise.extend(args.advertise);
    } else if let Some(address) =
        args.advertise.filter(|address| !advertised(&plan.mesh).contains(address))
    {
        Err(ConfigError::new(format!(
            "{file} exists, so --advertise cannot take effect; put advertise = \"{address}\" in its [mesh] section, beside a `listen` such as \"0.0.0.0:7443\""
        )))?;
    }
    let name = match identity(plan)? {
        Some(identity) if identity.inviter.is_some() => {
            bail!(
                "{} has joined a mesh already; to found another, use another `state_dir`",
                identity.name
            )
        }
        Some(identity) => {
            remark(format_args!(
                "{} has founded a mesh already; its keys stay as they are.",
                identity.name
            ));
            identity.name
        }
        None => {
            let name = plan.node.name.clone().unwrap_or_else(host_name);
            trust::Authority::found(&plan.node.state_dir, name.clone())?;
            remark(format_args!(
                "Founded a mesh as {name}. Its keys are in {}.",
                plan.node.state_dir.display()
            ));
            name
        }
    };
    if plan.mesh.listen.is_none() {
        remark(format_args!(
            "For others to join, put listen = \"0.0.0.0:{DEFAULT_PORT}\" in the [mesh] section of {file}."
        ));
    }
    setting.write_if_new(&name)?;
    remark("Next: `farspan mesh invite NAME` for each other node, and `farspan run`.");
    Ok(())
}

pub fn invite(context: &Context, args: Invite) -> Result<()> {
    let plan = context.plan()?;
    let authority = authority(&plan, "invite")?;
    let listen = plan.mesh.listen.ok_or_else(|| {
        ConfigError::new(format!(
            "no node could reach this one; put listen = \"0.0.0.0:{DEFAULT_PORT}\" in [mesh]"
        ))
    })?;
    let mut addresses = advertised(&plan.mesh);
    if addresses.is_empty() {
        addresses = guess_addresses(listen)?;
        remark(format_args!(
            "The token points to {}. If that is wrong, set `advertise` in [mesh].",
            output::join(&addresses)
        ));
    }
    let expires = SystemTime::now() + args.life;
    let token = authority.invite(args.name, args.uses, expires, addresses)?.reveal();
    let expires = humantime::format_rfc3339_seconds(expires).to_string();
    if args.report.json {
        return print_json(&json!({ "token": token, "expires": expires }));
    }
    remark(format_args!("Run this on the new node before {expires}, while this one is running:"));
    print(format_args!("farspan mesh join {token}"))
}

pub async fn join(context: &Context, args: &Join) -> Result<()> {
    let mut text = args.token.clone();
    if text == "-" {
        text.clear();
        std::io::stdin()
            .take(MAX_TOKEN)
            .read_to_string(&mut text)
            .context("cannot read the token")?;
    }
    let token = text.parse::<Token>().map_err(|error| ConfigError::new(error.to_string()))?;
    let setting = Setting::find(context)?;
    let folder = &setting.plan.node.state_dir;
    let name = match identity(&setting.plan)? {
        Some(identity) => {
            let name = identity.name.clone();
            let elsewhere = format!(
                "to join as another node, use another `state_dir` than {}",
                folder.display()
            );
            ensure!(
                identity.ca_fingerprint() == token.ca_fingerprint,
                "{name} belongs to another mesh; {elsewhere}"
            );
            ensure!(
                token.names.covers(&name),
                "this node is already in the mesh as {name}; {elsewhere}"
            );
            remark(format_args!("{name} is in this mesh already; its keys stay as they are."));
            name
        }
        None => {
            let name = joining_name(&setting.plan, &token)?;
            farspan_mesh::join(
                folder,
                &token,
                name.clone(),
                &Dialer::default(),
                &setting.plan.mesh.transports(),
            )
            .await?;
            remark(format_args!(
                "Joined the mesh of {} as {name}. The keys are in {}.",
                token.inviter,
                folder.display()
            ));
            name
        }
    };
    setting.write_if_new(&name)?;
    remark(format_args!(
        "Next: in {}, list under `expose` what others may reach; then `farspan run`.",
        setting.file.display()
    ));
    Ok(())
}

pub async fn revoke(context: &Context, Revoke { name }: &Revoke) -> Result<()> {
    let plan = context.plan()?;
    authority(&plan, "revoke")?.revoke(name)?;
    let told = control::ask_others::<()>(&plan.node.state_dir, 0, &Request::Roster).await;
    let when =
        if told.is_empty() { "once this node runs" } else { "now, or when they next connect" };
    remark(format_args!("Revoked {name}. The other nodes learn of it {when}."));
    Ok(())
}

fn authority(plan: &Plan, verb: &str) -> Result<trust::Authority> {
    let identity = identity(plan)?.with_context(|| no_mesh(plan))?;
    trust::Authority::load(&plan.node.state_dir, &identity)?.with_context(|| {
        match &identity.inviter {
            Some(inviter) => format!(
                "only {}, which holds the mesh's CA, can {verb}; run this there",
                inviter.name
            ),
            None => format!(
                "ca.key is missing from {}; restore it from a backup",
                plan.node.state_dir.display()
            ),
        }
    })
}
