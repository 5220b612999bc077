//! The configuration file that `mesh init` and `mesh join` write when there is none.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context as _, Result};
use farspan_config::{locate, quote};
use farspan_model::NodeName;
use farspan_node::config::Config;
use farspan_node::files::write_temp;

use super::CommandContext;
use super::attach::toml_list;
use crate::output::eprint;

/// The file that a mesh command works with, which may not exist yet.
pub(super) struct ConfigFile {
    pub path: PathBuf,
    pub is_new: bool,
    pub config: Config,
}

impl ConfigFile {
    pub fn find(context: &CommandContext) -> Result<Self> {
        let file = std::path::absolute(context.file.clone().unwrap_or_else(locate::default_file))?;
        if file.exists() {
            return Ok(Self {
                config: farspan_node::config::load(&file)?,
                path: file,
                is_new: false,
            });
        }
        let mut config = Config::default();
        config.node.state_dir = std::path::absolute(locate::state_dir_for(&file))?;
        Ok(Self { path: file, is_new: true, config })
    }

    /// Writes a file with the node's name, state folder and mesh addresses, unless one exists.
    pub fn write_if_new(&self, name: &NodeName) -> Result<()> {
        if !self.is_new {
            return Ok(());
        }
        let write = || {
            fs::create_dir_all(self.path.parent().unwrap_or(Path::new("/")))?;
            let temp = write_temp(&self.path, text(&self.config, name).as_bytes(), 0o644)?;
            io::Result::Ok(temp.persist_noclobber(&self.path)?)
        };
        write().with_context(|| {
            format!("cannot write {}; choose another place with -c", self.path.display())
        })?;
        eprint(format_args!("Wrote {}.", self.path.display()));
        Ok(())
    }
}

fn text(config: &Config, name: &NodeName) -> String {
    let state_dir = quote(&config.node.state_dir.to_string_lossy());
    let listen = config.mesh.listen.map(|listen| listen_lines(listen, config)).unwrap_or_default();
    format!(
        r#"# `farspan check` validates this file, and `farspan run` runs it.

[node]
name = "{name}"
# Holds this node's keys. Keep it private, and back it up.
state_dir = {state_dir}

[mesh]
{listen}# The targets that other nodes may reach through this one. None, until you list them.
# expose = ["127.0.0.1:22"]

# Offer a port here that leads to a target which another node exposes.
# [[forward]]
# name = "ssh"
# listen = "127.0.0.1:2222"
# to = "127.0.0.1:22@NODE"
"#
    )
}

fn listen_lines(listen: SocketAddr, config: &Config) -> String {
    let advertise = match &config.mesh.advertise[..] {
        [] => format!("# advertise = [\"node.example.com:{}\"]", listen.port()),
        all => format!("advertise = {}", toml_list(all)),
    };
    format!(
        "# Trunks arrive on this port, by UDP and TCP. Open both in the firewall.\nlisten = \"{listen}\"\n\
         # Where invitations tell other nodes to find this one.\n{advertise}\n"
    )
}
