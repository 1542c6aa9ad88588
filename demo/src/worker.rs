//! Runs the demo's worker: this same binary with `shardgate run`, in a child process that can be
//! killed.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use shardgate_kinesis_fake::{AWS_ENV, FakeKinesis, STREAM};
use tempfile::TempDir;

use crate::cluster::{Cluster, PARTITIONS, TASKS};

pub(crate) struct Worker {
    process: Child,
    folder: TempDir,
}

impl Worker {
    pub(crate) fn start(cluster: &Cluster, kinesis: &FakeKinesis) -> Result<Self> {
        let pipeline = serde_json::json!({
            "name": "orders", "tasks": TASKS,
            "source": { "type": "kinesis", "stream": STREAM, "endpoint": kinesis.endpoint() },
            "sink": { "type": "kafka", "brokers": cluster.brokers, "topic": cluster.topic(), "partitions": PARTITIONS },
            // A transaction must stay open long enough for the demo to kill the worker during it.
            "commit": { "interval": if cluster.is_real() { "1s" } else { "100ms" } },
        });
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("pipeline.json"), pipeline.to_string())?;
        // A killed worker's tasks move when its session times out. Brokers allow no shorter
        // timeout.
        let worker = serde_json::json!({ "cluster": cluster.name, "session_timeout": "6s" });
        fs::write(folder.path().join("worker.yaml"), worker.to_string())?;
        Ok(Self { process: spawn(folder.path())?, folder })
    }

    pub(crate) fn kill(&mut self) -> Result<()> {
        self.process.kill()?;
        self.process.wait()?;
        Ok(())
    }

    pub(crate) fn restart(&mut self) -> Result<()> {
        self.process = spawn(self.folder.path())?;
        Ok(())
    }

    pub(crate) fn stop(&mut self) -> Result<()> {
        self.check_alive()?;
        kill_process(Pid::from_child(&self.process), Signal::TERM)?;
        let status = self.process.wait()?;
        ensure!(status.success(), "the worker ended with {status}. Its log:\n{}", self.log());
        Ok(())
    }

    pub(crate) fn check_alive(&mut self) -> Result<()> {
        if let Some(status) = self.process.try_wait()? {
            bail!("the worker ended with {status}. Its log:\n{}", self.log());
        }
        Ok(())
    }

    /// The address of the newest worker process, once that process is listening.
    pub(crate) fn address(&mut self) -> Result<String> {
        loop {
            self.check_alive()?;
            let log = self.log();
            let rest = log
                .rsplit(" stopped\n")
                .next()
                .and_then(|newest| newest.split_once("listening address="));
            if let Some((address, _)) = rest.and_then(|(_, rest)| rest.split_once(' ')) {
                return Ok(address.to_owned());
            }
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }
}

fn spawn(folder: &Path) -> Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    // The user's own AWS settings, such as a profile or a session token, must not affect the demo.
    for (name, _) in std::env::vars_os().filter(|(name, _)| {
        ["AWS_", "SHARDGATE_", "RUST_LOG"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
    }) {
        command.env_remove(name);
    }
    let command = command
        .args(["run", "--listen", "127.0.0.1:0"])
        .arg(folder)
        .envs(AWS_ENV)
        .stdin(Stdio::null())
        .stderr(File::options().create(true).append(true).open(folder.join("log"))?);
    Ok(command.spawn()?)
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}
