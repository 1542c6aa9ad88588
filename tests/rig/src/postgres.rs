//! A real PostgreSQL server for one test, queried through `psql`.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Signal, geteuid};
use tempfile::TempDir;

use crate::process::{NOBODY, free_port};
use crate::{Process, wait_until};

pub struct Postgres {
    /// The superuser's connection URL, which needs no password.
    pub url: String,
    pub port: u16,
    settings: Vec<String>,
    process: Option<Process>,
    folder: TempDir,
}

fn program(name: &str) -> Command {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let found = versions
        .map(|version| version.path().join("bin"))
        .filter(|bin| bin.join("initdb").exists())
        .max();
    let mut command = Command::new(found.unwrap_or_default().join(name));
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
    command
}

impl Postgres {
    pub fn started() -> Self {
        let mut postgres = Self::unstarted(&[]);
        postgres.start();
        postgres
    }

    /// Each setting is `NAME=VALUE`.
    pub fn unstarted(settings: &[&str]) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        if geteuid().is_root() {
            chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let url = format!("postgres://admin@127.0.0.1:{port}/postgres");
        let settings = settings.iter().map(|setting| format!("--{setting}")).collect();
        let postgres = Self { url, port, settings, process: None, folder };
        let arguments = "-D data -A trust -U admin -E UTF8 --no-locale --no-sync";
        let made = postgres
            .server("initdb")
            .args(arguments.split(' '))
            .output()
            .expect("PostgreSQL is installed");
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        postgres
    }

    fn server(&self, name: &str) -> Command {
        let mut command = program(name);
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.current_dir(&self.folder);
        command
    }

    /// Writes a file in the data folder that only the server can read.
    pub fn write(&self, name: &str, content: &[u8]) -> PathBuf {
        let path = self.folder.path().join("data").join(name);
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        if geteuid().is_root() {
            chown(&path, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        path
    }

    pub fn start(&mut self) {
        let mut command = self.server("postgres");
        command
            .args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &self.port.to_string()])
            .args(&self.settings);
        self.process = Some(Process::start(
            command.stderr(File::create(self.folder.path().join("log")).unwrap()),
        ));
        wait_until("PostgreSQL is up", || self.psql("SELECT").output().unwrap().status.success());
    }

    /// Kills all of the server's processes at once. The next start recovers from the write-ahead
    /// log.
    pub fn crash(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.signal(Signal::QUIT);
            process.wait();
        }
    }

    /// The CPU time of the server's processes, including those that have ended.
    pub fn cpu_time(&self) -> Duration {
        let id = self.process.as_ref().expect("the server is running").id().to_string();
        let stats = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(|entry| fs::read_to_string(entry.path().join("stat")).ok());
        let ticks = stats.filter_map(|stat| {
            let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
            let is_ours = fields[1] == id || stat.split(' ').next() == Some(&id);
            is_ours.then(|| {
                fields[11..15].iter().map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>()
            })
        });
        Duration::from_millis(10 * ticks.sum::<u64>())
    }

    pub fn psql(&self, sql: &str) -> Command {
        let mut command = program("psql");
        command.args(["-XAtq", "-P", "null=NULL", "-d", &self.url, "-c", sql]).env("PGTZ", "UTC");
        command
    }

    /// Runs one of PostgreSQL's client programs, such as `pg_dump`, on this server. Returns whether it succeeded.
    #[must_use]
    pub fn run_client(&self, name: &str, arguments: &[&str]) -> bool {
        program(name).args(["-d", &self.url]).args(arguments).status().unwrap().success()
    }

    /// A started standby that streams from this server.
    pub fn standby(&self) -> Self {
        let mut standby = Self::unstarted(&[]);
        fs::remove_dir_all(standby.folder.path().join("data")).unwrap();
        let copy = [
            "-d",
            &self.url,
            "-D",
            "data",
            "--write-recovery-conf",
            "--checkpoint=fast",
            "--no-sync",
        ];
        let copied = standby.server("pg_basebackup").args(copy).output().unwrap();
        assert!(copied.status.success(), "{}", String::from_utf8_lossy(&copied.stderr));
        standby.start();
        standby
    }

    /// Starts PgBouncer in this `pool_mode` in front of the server. Returns its URL.
    pub fn behind_pgbouncer(&self, mode: &str) -> (String, Process) {
        let port = free_port();
        let users = self.write("users", b"\"admin\" \"\"\n");
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = trust\nauth_file = {}\npool_mode = {mode}\nserver_round_robin = 1\n",
            self.port,
            users.display()
        );
        let mut command = self.server("/usr/sbin/pgbouncer");
        let process =
            Process::start(command.arg("-q").arg(self.write("pgbouncer.ini", settings.as_bytes())));
        wait_until("PgBouncer is up", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        (format!("postgres://admin@127.0.0.1:{port}/postgres"), process)
    }

    /// The lines of the result, with `|` between columns.
    #[track_caller]
    pub fn query(&self, sql: &str) -> Vec<String> {
        let output = self.psql(sql).output().unwrap();
        assert!(output.status.success(), "{sql}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().lines().map(Into::into).collect()
    }

    /// Counts the rows. Returns zero if the table does not exist yet.
    pub fn count(&self, from: &str) -> usize {
        let output = self.psql(&format!("SELECT count(*) FROM {from}")).output().unwrap();
        String::from_utf8_lossy(&output.stdout).trim().parse().unwrap_or(0)
    }

    #[track_caller]
    pub fn wait_for(&self, from: &str, count: usize) {
        wait_until(&format!("{from} has {count} rows"), || self.count(from) >= count);
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}
