//! Programs that the lab runs, to their end or in the background.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::{env, fmt, fs};

use rustix::process::{Pid, Signal};
use tempfile::NamedTempFile;

use crate::{ProcessHandle, eventually};

/// Where `scripts/tools` unpacks programs.
pub fn tools_folder() -> PathBuf {
    build_folder().join("../tools/root")
}

/// The folder that Cargo has put this build's binaries in.
pub fn build_folder() -> PathBuf {
    let program = env::current_exe().unwrap();
    program.ancestors().skip(1).find(|folder| !folder.ends_with("deps")).unwrap().into()
}

/// A command for `program`, which `scripts/tools` has fetched or the machine has.
pub fn tool(program: &str) -> Command {
    let root = tools_folder();
    let own = env::var_os("PATH").unwrap_or_default();
    let path = ["usr/bin", "usr/sbin", "bin", "sbin"].map(|folder| root.join(folder));
    let path = path.into_iter().chain(env::split_paths(&own));
    let path = path.chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
    let libraries =
        [("usr/lib", ""), ("lib", ""), ("usr/lib", "pulseaudio")].map(|(folder, inner)| {
            root.join(format!("{folder}/{}-linux-gnu/{inner}", env::consts::ARCH))
        });
    let mut command = Command::new(program);
    command.env("PATH", env::join_paths(path).unwrap()).stdin(Stdio::null());
    command.env("LD_LIBRARY_PATH", env::join_paths(libraries).unwrap());
    command
}

/// The exit code and the output of a program that has ended.
#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `command` to its end.
pub fn run(command: &mut Command) -> Output {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Output {
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

impl Output {
    /// The standard output of a program that succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self}");
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.success()).unwrap()
    }

    /// Checks that the program exited with `code`, and said all of `words` on standard error.
    #[track_caller]
    pub fn fails(self, code: i32, words: &[&str]) {
        assert_eq!(self.code, Some(code), "{self}");
        assert!(words.iter().all(|word| self.stderr.contains(word)), "expected {words:?}: {self}");
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit code {:?}\n{}\n{}", self.code, self.stdout, self.stderr)
    }
}

/// A program in the background. Dropping it kills it, and during a panic also shows its log.
pub struct Process {
    child: Child,
    /// The program's standard output and standard error.
    log: NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self::spawn(command, None)
    }

    /// Starts a program whose standard output goes to `output`, so its log has only standard error.
    pub fn with_output(command: &mut Command, output: Stdio) -> Self {
        Self::spawn(command, Some(output))
    }

    fn spawn(command: &mut Command, output: Option<Stdio>) -> Self {
        let log = NamedTempFile::new().unwrap();
        let handle = || Stdio::from(log.as_file().try_clone().unwrap());
        let child = command.stdout(output.unwrap_or_else(handle)).stderr(handle()).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("{command:?}: {error}")), log }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    /// Waits for `words` in the log, and returns the rest of their line.
    #[track_caller]
    pub fn await_log(&self, words: &str) -> String {
        eventually(&format!("{words:?} in the log"), || {
            Some(self.log().split_once(words)?.1.split_once('\n')?.0.into())
        })
    }

    pub fn handle(&self) -> ProcessHandle {
        ProcessHandle(Pid::from_child(&self.child))
    }

    pub fn signal(&self, signal: Signal) {
        self.handle().signal(signal);
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for the program to end.
    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        eventually("a program to end", || self.child.try_wait().unwrap()).code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        if std::thread::panicking() {
            let log = self.log();
            let mut lines: Vec<_> = log.lines().rev().take(25).collect();
            lines.reverse();
            eprintln!("--- the log of process {} ends:\n{}", self.child.id(), lines.join("\n"));
        }
    }
}
