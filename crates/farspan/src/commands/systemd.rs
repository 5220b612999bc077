//! `farspan systemd install`. The unit is the package's, pointed at the binary, the file and the
//! state folder where they are. Nothing is moved or copied, so the node keeps its identity.

use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use anyhow::{Context as _, Result, ensure};
use farspan_config::{ConfigError, locate};
use farspan_node::config::Config;
use farspan_node::membership::Membership;
use farspan_node::state_dir;
use farspan_node::text::join;
use farspan_sandbox::SystemUser;

use super::CommandContext;
use crate::cli::InstallArgs;
use crate::output::{eprint, print};

const PACKAGED_UNIT: &str = include_str!("../../../../packaging/farspan.service");
const UNIT_HEADER: &str =
    "# Written by `farspan systemd install`. `systemctl edit farspan` makes changes that last.\n";
const NAME: &str = "farspan.service";
/// What a supervisor needs to open root's files for a worker of another user, and to stop it.
const ROOT_CAPABILITIES: &str =
    "CAP_CHOWN CAP_DAC_OVERRIDE CAP_FOWNER CAP_KILL CAP_SETGID CAP_SETUID";

pub fn install(context: &CommandContext, args: &InstallArgs) -> Result<()> {
    let (file, config) = caller_config(context)?;
    Membership::for_run(&file, &config)?;
    super::check::check_resources(&config)?;
    if args.user && farspan_node::confinement::user(&config)?.is_some_and(|user| !user.is_current())
    {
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
    let variables: Vec<_> = env_vars(&config).collect();
    let env_file = folder.join("farspan.env");
    let environment = Some(&*env_file).filter(|path| !variables.is_empty() || path.exists());
    let path = folder.join(NAME);
    let run_as = service_user(&file, &config)?;
    let unit = unit(&file, &config, environment, run_as.as_ref(), args.user)?;
    if args.print {
        return print(unit.trim_end());
    }
    let is_foreign =
        fs::read_to_string(&path).is_ok_and(|previous| !previous.starts_with(UNIT_HEADER));
    ensure!(!is_foreign, "{} was not written by this command; move it away first", path.display());
    let hint = || format!("cannot write {}; run this as root, or with --user", path.display());
    fs::create_dir_all(&folder).and_then(|()| replace(&path, &unit, 0o644)).with_context(hint)?;
    eprint(format_args!(
        "Wrote {}, for {} and {}.",
        path.display(),
        file.display(),
        config.node.state_dir.display()
    ));
    if !variables.is_empty() {
        save_env_vars(&env_file, &variables)
            .with_context(|| format!("cannot write {}", env_file.display()))?;
        eprint(format_args!(
            "Saved {} in {}, which only its owner reads.",
            join(variables.iter().map(|(name, _)| name)),
            env_file.display()
        ));
    }
    let state_dir = &config.node.state_dir;
    create_state_dir(state_dir, run_as.as_ref())
        .with_context(|| format!("cannot make {}", state_dir.display()))?;
    enable(args.user, state_dir::is_locked(state_dir))
}

/// Adds `variables` to the file. Those saved before stay, since this shell may lack some of them.
fn save_env_vars(path: &Path, variables: &[(String, String)]) -> io::Result<()> {
    let previous = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        // An editor may have left the last line without its end.
        Ok(text) if !text.is_empty() && !text.ends_with('\n') => text + "\n",
        outcome => outcome?,
    };
    let lines = variables.iter().map(|(name, value)| {
        format!("{name}=\"{}\"\n", value.replace('\\', "\\\\").replace('"', "\\\""))
    });
    // Of two lines with one name, the later counts.
    let text = lines.fold(previous, |text, line| text.replace(&format!("\n{line}"), "\n") + &line);
    replace(path, &text, 0o600)
}

/// Replaces a file atomically, so that a crash or a full disk leaves its previous text.
fn replace(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    farspan_node::files::write_temp(path, text.as_bytes(), mode)?.persist(path)?;
    Ok(())
}

/// Creates the state folder. The node cannot, since the unit lets it write nowhere else.
fn create_state_dir(path: &Path, owner: Option<&SystemUser>) -> io::Result<()> {
    let make = || fs::DirBuilder::new().mode(0o700).recursive(true).create(path);
    let Some(owner) = owner else { return make() };
    owner.impersonate(make)?.or_else(|_| {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        make().and_then(|()| owner.chown_tree(path, |_| false))
    })
}

/// Finds the file and the state folder that the caller's own commands use, also under `sudo`.
fn caller_config(context: &CommandContext) -> Result<(PathBuf, Config)> {
    let home = std::env::var("SUDO_USER").ok().and_then(|name| SystemUser::find(&name).ok()?.home);
    let callers = home
        .as_ref()
        .map(|home| home.join(".config/farspan/farspan.toml"))
        .filter(|file| file.exists());
    let (file, mut config) = match callers.filter(|_| {
        context.file.as_deref().is_none_or(|file| file == Path::new(locate::SYSTEM_FILE))
            && !context.is_explicit
    }) {
        Some(file) => farspan_node::config::load(&file).map(|config| (file, config))?,
        None => context.required_config().map(|(file, config)| (file.into(), config))?,
    };
    if let Some(home) = home.filter(|_| farspan_node::config::state_dir_in(&file).is_none())
        && file.metadata()?.uid() == home.metadata()?.uid()
    {
        config.node.state_dir = home.join(".local/state/farspan");
    }
    Ok((std::path::absolute(file)?, config))
}

/// Returns the user who owns the node's files, if the unit is to run as that user. A node with `user`
/// in its file starts as root.
fn service_user(file: &Path, config: &Config) -> Result<Option<SystemUser>> {
    let owner = config.node.state_dir.metadata().or_else(|_| file.metadata())?.uid();
    (config.node.user.is_none() && owner != 0)
        .then(|| SystemUser::find(&owner.to_string()))
        .transpose()
}

/// Returns the variables that are set, and that the file names or lets a revision name. Those for
/// a proxy count too, since a node may have joined through it.
fn env_vars(config: &Config) -> impl Iterator<Item = (String, String)> {
    let all = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    all.filter(|(name, _)| {
        config.references.env_vars.contains(name)
            || ["https_proxy", "no_proxy"].contains(&name.to_lowercase().as_str())
            || config.fleet.as_ref().is_some_and(|fleet| fleet.allows_env_var(name))
    })
}

fn unit(
    file: &Path,
    config: &Config,
    environment: Option<&Path>,
    run_as: Option<&SystemUser>,
    is_user_unit: bool,
) -> Result<String> {
    let part = |from, to| {
        PACKAGED_UNIT
            .split_once(from)
            .and_then(|(_, rest)| rest.split_once(to))
            .map_or("", |(part, _)| part)
    };
    let program = escape(&farspan_node::supervisor::executable_path()?)?;
    let file_word = escape(file)?.replace('$', "$$");
    let state = escape(&config.node.state_dir)?;
    let mut service = format!(
        "Environment=\"STATE_DIRECTORY={state}\"\nExecStart=\"{program}\" run -c \"{file_word}\"\nExecReload=\"{program}\" reload -c \"{file_word}\"\n"
    );
    if let Some(path) = environment {
        service += &format!("EnvironmentFile={}\n", escape(path)?);
    }
    let stop = format!("TimeoutStopSec={}", config.node.stop_timeout().as_secs() + 60);
    service += &part("# Running\n", "# Hardening").replace("TimeoutStopSec=11min", &stop);
    if is_user_unit {
        // A user's manager can apply little of the rest. The worker's own sandbox still holds.
        return Ok(format!(
            "{UNIT_HEADER}[Unit]\nDescription=farspan edge node\n\n[Service]\n{service}NoNewPrivileges=yes\n\n[Install]\nWantedBy=default.target\n"
        ));
    }
    let hardening = part("# Hardening\n", "[Install]");
    let (user, hardening) = match run_as {
        Some(user) => (format!("User={}\n", user.name), hardening.into()),
        None => (
            String::new(),
            hardening.replace(
                "CapabilityBoundingSet=",
                &format!("CapabilityBoundingSet={ROOT_CAPABILITIES} "),
            ),
        ),
    };
    let head = part("[Unit]", "\n[Service]");
    Ok(format!(
        "{UNIT_HEADER}[Unit]{head}RequiresMountsFor=\"{state}\" \"{}\"\n\n[Service]\n{user}{service}ReadWritePaths=\"{state}\"\n{hardening}[Install]\nWantedBy=multi-user.target\n",
        escape(file)?
    ))
}

/// Escapes `path` for use within double quotes, by systemd.syntax(7).
fn escape(path: &Path) -> Result<String> {
    let text =
        path.to_str().filter(|text| !text.contains(|c: char| c.is_control() || "\"\\".contains(c)));
    Ok(text
        .with_context(|| format!("a unit cannot name {path:?}; move it to a plainer path"))?
        .replace('%', "%%"))
}

fn enable(is_user_unit: bool, is_running: bool) -> Result<()> {
    let scope = if is_user_unit { "systemctl --user" } else { "systemctl" };
    run(&format!("{scope} enable {NAME}"))?;
    if is_user_unit && let Err(why) = run("loginctl enable-linger") {
        eprint(format_args!("It starts only when you log in, until this succeeds: {why:#}"));
    }
    if is_running {
        eprint(format_args!(
            "It starts at the next boot. A node is running now: if you have started it by hand, stop it, and run `{scope} start farspan`."
        ));
    } else if !farspan_sys::systemd::is_booted() {
        eprint("It starts when systemd next boots this machine.");
    } else {
        run(&format!("{scope} start {NAME}"))?;
        eprint("The node is running, and starts at each boot.");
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
