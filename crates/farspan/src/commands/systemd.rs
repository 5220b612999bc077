//! `farspan systemd install`. The unit is the package's, pointed at the binary, the file and the
//! state folder where they are. Nothing is moved or copied, so the node keeps its identity.

use std::fs;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use farspan_config::{ConfigError, Plan, locate};
use farspan_sandbox::User;

use super::Context;
use crate::cli::Install;
use crate::membership::Membership;
use crate::output::{join, print, remark};
use crate::state_folder;

const PACKAGED: &str = include_str!("../../../../packaging/farspan.service");
const MARK: &str =
    "# Written by `farspan systemd install`. `systemctl edit farspan` makes changes that last.\n";
const NAME: &str = "farspan.service";
/// What a supervisor needs to open root's files for a worker of another user, and to stop it.
const OF_ROOT: &str = "CAP_CHOWN CAP_DAC_OVERRIDE CAP_FOWNER CAP_KILL CAP_SETGID CAP_SETUID";

pub fn install(context: &Context, args: &Install) -> Result<()> {
    let (file, plan) = adopt(context)?;
    Membership::to_run(&file, &plan)?;
    super::check::check_materials(&plan)?;
    if args.user && crate::confinement::user(&plan)?.is_some_and(|user| !user.is_current()) {
        Err(ConfigError::new(
            "a user's own systemd cannot run a node as another `user`; leave out --user",
        ))?;
    }
    let folder = match args.user {
        true => locate::xdg("XDG_CONFIG_HOME", ".config")
            .context("HOME is not set")?
            .join("systemd/user"),
        false => "/etc/systemd/system".into(),
    };
    let (variables, saved): (Vec<_>, _) = (variables(&plan).collect(), folder.join("farspan.env"));
    let environment = Some(&*saved).filter(|path| !variables.is_empty() || path.exists());
    let (path, runner) = (folder.join(NAME), runner(&file, &plan)?);
    let unit = unit(&file, &plan, environment, runner.as_ref(), args.user)?;
    if args.print {
        return print(unit.trim_end());
    }
    let is_foreign = fs::read_to_string(&path).is_ok_and(|earlier| !earlier.starts_with(MARK));
    ensure!(!is_foreign, "{} was not written by this command; move it away first", path.display());
    let hint = || format!("cannot write {}; run this as root, or with --user", path.display());
    fs::create_dir_all(&folder).and_then(|()| replace(&path, &unit, 0o644)).with_context(hint)?;
    remark(format_args!(
        "Wrote {}, for {} and {}.",
        path.display(),
        file.display(),
        plan.node.state_dir.display()
    ));
    if !variables.is_empty() {
        save(&saved, &variables).with_context(|| format!("cannot write {}", saved.display()))?;
        remark(format_args!(
            "Saved {} in {}, which only its owner reads.",
            join(variables.iter().map(|it| &it.0)),
            saved.display()
        ));
    }
    let state_dir = &plan.node.state_dir;
    make_folder(state_dir, runner.as_ref())
        .with_context(|| format!("cannot make {}", state_dir.display()))?;
    enable(args.user, state_folder::is_held(state_dir))
}

/// Those that were saved before stay, since this shell may lack some that the node needs.
fn save(path: &Path, variables: &[(String, String)]) -> io::Result<()> {
    let earlier = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        // An editor may have left the last line without its end.
        Ok(text) if !text.is_empty() && !text.ends_with('\n') => text + "\n",
        outcome => outcome?,
    };
    let lines = variables.iter().map(|(name, value)| {
        format!("{name}=\"{}\"\n", value.replace('\\', "\\\\").replace('"', "\\\""))
    });
    // Of two lines with one name, the later counts.
    let text = lines.fold(earlier, |text, line| text.replace(&format!("\n{line}"), "\n") + &line);
    replace(path, &text, 0o600)
}

/// After a crash or with a full disk, the file has either its earlier text or all of `text`.
fn replace(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    crate::files::draft(path, text.as_bytes(), mode)?.persist(path)?;
    Ok(())
}

/// The unit hides every other place, so the node cannot make it.
fn make_folder(path: &Path, owner: Option<&User>) -> io::Result<()> {
    let make = || fs::DirBuilder::new().mode(0o700).recursive(true).create(path);
    let Some(owner) = owner else { return make() };
    owner.impersonate(make)?.or_else(|_| {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        make().and_then(|()| owner.give(path, |_| false))
    })
}

/// The file and the state folder that the caller's own commands use, also under `sudo`.
fn adopt(context: &Context) -> Result<(PathBuf, Plan)> {
    let home = std::env::var("SUDO_USER").ok().and_then(|name| User::find(&name).ok()?.home);
    let callers = home
        .as_ref()
        .map(|home| home.join(".config/farspan/farspan.toml"))
        .filter(|file| file.exists());
    let (file, mut plan) = match callers.filter(|_| {
        context.file.as_deref().is_none_or(|file| file == Path::new(locate::SYSTEM_FILE))
            && !context.is_chosen
    }) {
        Some(file) => farspan_config::load(&file).map(|plan| (file, plan))?,
        None => context.required_plan().map(|(file, plan)| (file.into(), plan))?,
    };
    if let Some(home) = home.filter(|_| farspan_config::state_dir_in(&file).is_none())
        && file.metadata()?.uid() == home.metadata()?.uid()
    {
        plan.node.state_dir = home.join(".local/state/farspan");
    }
    Ok((std::path::absolute(file)?, plan))
}

/// Whose node it has been. With a `user` of its own it starts as root.
fn runner(file: &Path, plan: &Plan) -> Result<Option<User>> {
    let owner = plan.node.state_dir.metadata().or_else(|_| file.metadata())?.uid();
    (plan.node.user.is_none() && owner != 0).then(|| User::find(&owner.to_string())).transpose()
}

/// Those that the file names or lets a revision name, and that are set.
fn variables(plan: &Plan) -> impl Iterator<Item = (String, String)> {
    let all = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    all.filter(|(name, _)| {
        plan.named.variables.contains(name)
            || plan.fleet.as_ref().is_some_and(|fleet| fleet.allows_variable(name))
    })
}

fn unit(
    file: &Path,
    plan: &Plan,
    environment: Option<&Path>,
    runner: Option<&User>,
    is_users: bool,
) -> Result<String> {
    let part = |from, to| {
        PACKAGED
            .split_once(from)
            .and_then(|(_, rest)| rest.split_once(to))
            .map_or("", |(part, _)| part)
    };
    let (program, file_word, state) = (
        escape(&crate::supervisor::own_path()?)?,
        escape(file)?.replace('$', "$$"),
        escape(&plan.node.state_dir)?,
    );
    let mut service = format!(
        "Environment=\"STATE_DIRECTORY={state}\"\nExecStart=\"{program}\" run -c \"{file_word}\"\nExecReload=\"{program}\" reload -c \"{file_word}\"\n"
    );
    if let Some(path) = environment {
        service += &format!("EnvironmentFile={}\n", escape(path)?);
    }
    let stop = format!("TimeoutStopSec={}", plan.node.stop_timeout().as_secs() + 60);
    service += &part("# Running\n", "# Hardening").replace("TimeoutStopSec=11min", &stop);
    if is_users {
        // A user's manager can apply little of the rest. The worker's own sandbox still holds.
        return Ok(format!(
            "{MARK}[Unit]\nDescription=farspan edge node\n\n[Service]\n{service}NoNewPrivileges=yes\n\n[Install]\nWantedBy=default.target\n"
        ));
    }
    let hardening = part("# Hardening\n", "[Install]");
    let (user, hardening) = match runner {
        Some(user) => (format!("User={}\n", user.name), hardening.into()),
        None => (
            String::new(),
            hardening
                .replace("CapabilityBoundingSet=", &format!("CapabilityBoundingSet={OF_ROOT} ")),
        ),
    };
    let head = part("[Unit]", "\n[Service]");
    Ok(format!(
        "{MARK}[Unit]{head}RequiresMountsFor=\"{state}\" \"{}\"\n\n[Service]\n{user}{service}ReadWritePaths=\"{state}\"\n{hardening}[Install]\nWantedBy=multi-user.target\n",
        escape(file)?
    ))
}

/// For a place in double quotes, by systemd.syntax(7).
fn escape(path: &Path) -> Result<String> {
    let text =
        path.to_str().filter(|text| !text.contains(|c: char| c.is_control() || "\"\\".contains(c)));
    Ok(text
        .with_context(|| format!("a unit cannot name {path:?}; move it to a plainer path"))?
        .replace('%', "%%"))
}

fn enable(is_users: bool, is_running: bool) -> Result<()> {
    let scope = if is_users { "systemctl --user" } else { "systemctl" };
    run(&format!("{scope} enable {NAME}"))?;
    if is_users && let Err(why) = run("loginctl enable-linger") {
        remark(format_args!("It starts only when you log in, until this succeeds: {why:#}"));
    }
    if is_running {
        remark(format_args!(
            "It starts at the next boot. A node is running now: if you have started it by hand, stop it, and run `{scope} start farspan`."
        ));
    } else if !sd_notify::booted().unwrap_or(false) {
        remark("It starts when systemd next boots this machine.");
    } else {
        run(&format!("{scope} start {NAME}"))?;
        remark("The node is running, and starts at each boot.");
    }
    Ok(())
}

fn run(line: &str) -> Result<()> {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap_or_default())
        .args(words)
        .output()
        .with_context(|| format!("cannot run `{line}`"))?;
    ensure!(
        output.status.success(),
        "`{line}` has failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
