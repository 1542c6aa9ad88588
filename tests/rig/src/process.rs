//! A child process that never outlives its test.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use shardgate_kinesis_fake::AWS_ENV;

use crate::wait_until;

/// If the test runs as root, a server that refuses root runs as this user.
pub(crate) const NOBODY: u32 = 65534;

pub struct Process(Child);

impl Process {
    /// Starts `command` with static AWS credentials and no other AWS configuration.
    pub fn start(command: &mut Command) -> Self {
        for (name, _) in
            std::env::vars().filter(|(name, _)| name.starts_with("AWS_") || name == "RUST_LOG")
        {
            if !command.get_envs().any(|(set, _)| *set == *name) {
                command.env_remove(name);
            }
        }
        for (name, value) in AWS_ENV {
            if !command.get_envs().any(|(set, value)| set == name && value.is_some()) {
                command.env(name, value);
            }
        }
        Self(
            command
                .stdin(Stdio::null())
                .spawn()
                .unwrap_or_else(|error| panic!("{command:?}: {error}")),
        )
    }

    pub fn freeze(&self) {
        self.signal(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    /// Ctrl-C.
    pub fn interrupt(&self) {
        self.signal(Signal::INT);
    }

    pub fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }

    pub fn has_exited(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_until("the process exits", || self.has_exited());
        self.0.wait().unwrap()
    }

    /// The peak resident memory, in MiB. Linux only.
    pub fn peak_memory(&self) -> f64 {
        self.mebibytes("VmHWM:")
    }

    /// The current resident memory, in MiB. Linux only.
    pub fn memory(&self) -> f64 {
        self.mebibytes("VmRSS:")
    }

    fn mebibytes(&self, field: &str) -> f64 {
        self.try_mebibytes(field).expect("the process is running")
    }

    fn try_mebibytes(&self, field: &str) -> Option<f64> {
        let status = self.proc_file("status");
        let line = status.lines().find_map(|line| line.strip_prefix(field))?;
        Some(line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0)
    }

    /// Linux only.
    pub fn threads_and_descriptors(&self) -> (usize, usize) {
        let count =
            |name| std::fs::read_dir(format!("/proc/{}/{name}", self.0.id())).unwrap().count();
        (count("task"), count("fd"))
    }

    /// How many of its threads have this name. Linux only.
    pub fn threads_named(&self, name: &str) -> usize {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.0.id())).unwrap().flatten();
        let names =
            threads.filter_map(|each| std::fs::read_to_string(each.path().join("comm")).ok());
        names.filter(|found| found.trim_end() == name).count()
    }

    /// The user and system time of all its threads. Linux only.
    pub fn cpu_time(&self) -> Duration {
        let stat = self.proc_file("stat");
        let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
        let ticks: u32 = fields.skip(11).take(2).map(|ticks| ticks.parse::<u32>().unwrap()).sum();
        Duration::from_millis(10) * ticks
    }

    /// Waits until the process has exited. Returns its CPU time, and its peak memory in MiB as last
    /// seen. Linux only.
    pub fn usage_at_exit(&self) -> (Duration, f64) {
        let mut peak = 0.0;
        // A process that has exited keeps its times until it is waited for, but not its memory.
        while let Some(mebibytes) = self.try_mebibytes("VmHWM:") {
            peak = mebibytes;
            std::thread::sleep(Duration::from_millis(20));
        }
        (self.cpu_time(), peak)
    }

    /// The CPU time of the running threads whose names match `wanted`. Linux only.
    pub fn cpu_time_of_threads(&self, wanted: impl Fn(&str) -> bool) -> Duration {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.0.id())).unwrap().flatten();
        let nanos = |thread: std::fs::DirEntry| {
            let read = |name| std::fs::read_to_string(thread.path().join(name)).ok();
            read("comm").filter(|name| wanted(name))?;
            read("schedstat")?.split(' ').next()?.parse::<u64>().ok()
        };
        Duration::from_nanos(threads.filter_map(nanos).sum())
    }

    /// Returns a path to `path` as this process sees it, since the process may have its own mounts.
    /// Linux only.
    pub fn sees(&self, path: &Path) -> PathBuf {
        format!("/proc/{}/root{}", self.0.id(), path.display()).into()
    }

    fn proc_file(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.0.id())).unwrap()
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Returns a free port for a server that cannot pick its own. The port is below the system's
/// ephemeral range.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> =
        LazyLock::new(|| AtomicU16::new(fastrand::u16(21_000..31_000)));
    std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed))
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}
