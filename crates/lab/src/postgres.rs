//! A real PostgreSQL, on the current host. Its superuser is `admin`, with no password on its Unix
//! socket. The role `app` owns the databases `app` and `twin`, and logs in by SCRAM.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;

use crate::peers::{as_user, listening, postgres_folder};
use crate::{Ca, Host, Process, build_folder, eventually, run, tool};

pub const PASSWORD: &str = "s3cret";

/// The statements that follow `initdb`, one on each line. Dropping the template databases makes the
/// folder quicker to copy.
const SETUP: &str = "CREATE ROLE guest
CREATE ROLE app LOGIN PASSWORD 's3cret' IN ROLE guest
CREATE DATABASE app OWNER app
CREATE DATABASE twin OWNER app
UPDATE pg_database SET datistemplate = false
DROP DATABASE template0
DROP DATABASE template1
";

pub struct Postgres {
    process: Process,
    folder: PathBuf,
    port: u16,
    host: Host,
}

impl Postgres {
    /// Starts a server on port 5432, which offers TLS as 127.0.0.1 by the CA in `database.ca`.
    pub fn start() -> Self {
        Self::start_at("database", 5432)
    }

    /// Starts a server on `port`, whose folder and CA are called `name`.
    pub fn start_at(name: &str, port: u16) -> Self {
        let folder = std::path::absolute(name).unwrap();
        run(tool("cp").arg("-a").arg(template()).arg(&folder)).success();
        let issued = Ca::new(name).issue("127.0.0.1");
        for (from, to) in [(issued.cert, "server.crt"), (issued.key, "server.key")] {
            fs::copy(from, folder.join(to)).unwrap();
            fs::set_permissions(folder.join(to), fs::Permissions::from_mode(0o600)).unwrap();
        }
        fs::write(
            folder.join("pg_hba.conf"),
            "local all all trust\nhost all plain all password\nhost all all all md5\n",
        )
        .unwrap();
        let settings = format!(
            "port = {port}\nlisten_addresses = '*'\nunix_socket_directories = '{}'\nssl = on\nfsync = off\nautovacuum = off\nshared_buffers = 64MB\nmin_wal_size = 80MB\nmax_wal_size = 1GB\n",
            folder.display()
        );
        fs::write(folder.join("postgresql.auto.conf"), settings).unwrap();
        Self { process: launch(&folder), folder, port, host: Host::current() }
    }

    /// Stops the server at once, as a crash does.
    pub fn stop(&mut self) {
        self.process.signal(Signal::QUIT);
        self.process.exit_code();
    }

    pub fn resume(&mut self) {
        self.process = self.host.within(|| launch(&self.folder));
    }

    pub fn resume_as_standby(&mut self) {
        fs::write(self.folder.join("standby.signal"), "").unwrap();
        self.resume();
    }

    /// Returns once the server has reloaded its configuration with this setting.
    pub fn set(&self, name: &str, value: &str) {
        self.sql(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        self.sql("SELECT pg_reload_conf()");
        eventually("the reload", || (self.sql(&format!("SHOW {name}")) == value).then_some(()));
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.join(format!(".s.PGSQL.{}", self.port))
    }

    /// Runs `sql` as the superuser.
    pub fn sql(&self, sql: &str) -> String {
        self.sql_in("postgres", sql)
    }

    pub fn sql_in(&self, database: &str, sql: &str) -> String {
        run(client("psql")
            .args(["-p", &self.port.to_string()])
            .args(["-XAtq", "-U", "admin", "-d", database, "-c", sql, "-h"])
            .arg(&self.folder))
        .success()
        .trim()
        .into()
    }
}

/// One of PostgreSQL's own programs, which connects to 127.0.0.1 as `app`.
pub fn client(program: &str) -> Command {
    let mut command = tool(postgres_folder().join(program).to_str().unwrap());
    command.envs([
        ("PGHOST", "127.0.0.1"),
        ("PGUSER", "app"),
        ("PGPASSWORD", PASSWORD),
        ("PGDATABASE", "app"),
    ]);
    command
}

/// Runs PgBouncer in transaction mode on `port`, in front of the database at `address`.
pub fn pgbouncer(port: u16, address: &str, pool_size: usize) -> Process {
    fs::write("pgbouncer.users", format!("\"app\" \"{PASSWORD}\"\n")).unwrap();
    let file = format!("pgbouncer-{port}.ini");
    let config = format!(
        "[databases]\napp = host={address}\n[pgbouncer]\nlisten_addr = *\nlisten_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = pgbouncer.users\n\
         pool_mode = transaction\ndefault_pool_size = {pool_size}\nmax_client_conn = 6000\nlog_connections = 0\nlog_disconnections = 0\nserver_tls_sslmode = disable\n"
    );
    fs::write(&file, config).unwrap();
    listening(Process::start(as_user("pgbouncer").arg(file)), port)
}

/// The data folder that each server starts from. Making one takes a second of processor time, so
/// the first caller keeps it in the build folder.
fn template() -> PathBuf {
    let mut key = DefaultHasher::new();
    (postgres_folder(), SETUP).hash(&mut key);
    let template = build_folder().join(format!("postgres-{:x}", key.finish()));
    let lock = File::create(template.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !template.exists() {
        let draft = tempfile::tempdir_in(build_folder()).unwrap();
        let folder = draft.path().join("data");
        let flags = "--no-sync --no-locale --wal-segsize=1 -E UTF8 -U admin -D";
        run(server("initdb").args(flags.split(' ')).arg(&folder)).success();
        let script = draft.path().join("setup.sql");
        fs::write(&script, SETUP).unwrap();
        let mut backend = server("postgres");
        backend
            .args(["--single", "-F", "-c", "exit_on_error=on", "-D"])
            .arg(&folder)
            .arg("postgres");
        run(backend.stdin(File::open(script).unwrap())).success();
        fs::rename(folder, &template).unwrap();
    }
    template
}

fn server(program: &str) -> Command {
    as_user(postgres_folder().join(program).to_str().unwrap())
}

fn launch(folder: &std::path::Path) -> Process {
    let process = Process::start(server("postgres").arg("-D").arg(folder));
    eventually("PostgreSQL", || process.log().contains("ready to accept").then_some(()));
    process
}
