//! Runs the demo's worker: this same binary with `shardgate run`, in a child process that can be
//! killed.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Error, Result, anyhow, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use shardgate_kinesis_fake::AWS_ENV;
use tempfile::TempDir;

use crate::cluster::{Cluster, PARTITIONS, TASKS};

/// Which AWS settings the worker gets.
#[derive(PartialEq)]
pub(crate) enum Credentials {
    /// Only those of the fake. The user's own, such as a profile or a session token, are removed.
    Fake,
    Inherited,
}

pub(crate) struct Worker {
    command: Command,
    process: Child,
    folder: TempDir,
}

/// Replaces each text in `keys` with a reference to a variable, so that no secret is written to disk.
fn move_to_variables(keys: &mut Value, command: &mut Command) {
    match keys {
        Value::String(text) => {
            let name = format!("SHARDGATE_DEMO_{}", command.get_envs().len());
            command.env(&name, std::mem::replace(text, format!("${{{name}}}")));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| move_to_variables(item, command)),
        Value::Object(map) => map.values_mut().for_each(|value| move_to_variables(value, command)),
        _ => {}
    }
}

impl Worker {
    pub(crate) fn start(
        cluster: &Cluster,
        source: Value,
        credentials: Credentials,
    ) -> Result<Self> {
        let (folder, mut command) = (tempfile::tempdir()?, Command::new(std::env::current_exe()?));
        for (name, _) in std::env::vars_os() {
            let has_prefix = |prefix| name.to_string_lossy().starts_with(prefix);
            if has_prefix("SHARDGATE_")
                || has_prefix("RUST_LOG")
                || credentials == Credentials::Fake && has_prefix("AWS_")
            {
                command.env_remove(name);
            }
        }
        command.envs(AWS_ENV.into_iter().filter(|_| credentials == Credentials::Fake));

        let pipeline = json!({
            "name": "orders", "tasks": TASKS,
            "source": source,
            "sink": { "type": "kafka", "topic": cluster.topic(), "partitions": PARTITIONS },
            // A transaction must stay open long enough for the demo to kill the worker during it.
            "commit": { "interval": if cluster.is_real() { "1s" } else { "100ms" } },
        });
        fs::write(folder.path().join("pipeline.json"), pipeline.to_string())?;
        let mut worker = cluster.worker_keys.clone();
        move_to_variables(&mut worker["kafka"], &mut command);
        worker["cluster"] = json!(cluster.name);
        // A killed worker's tasks move when its session times out. Brokers allow no shorter
        // timeout.
        worker["session_timeout"] = json!("6s");
        fs::write(folder.path().join("worker.yaml"), worker.to_string())?;

        let log = File::options().create(true).append(true).open(folder.path().join("log"))?;
        command.args(["run", "--listen", "127.0.0.1:0"]).arg(folder.path());
        // In a process group of its own, the worker does not get the terminal's Ctrl-C.
        command.stdin(Stdio::null()).stderr(log).process_group(0);
        Ok(Self { process: command.spawn()?, command, folder })
    }

    pub(crate) fn kill(&mut self) -> Result<()> {
        self.process.kill()?;
        self.process.wait()?;
        Ok(())
    }

    pub(crate) fn restart(&mut self) -> Result<()> {
        self.process = self.command.spawn()?;
        Ok(())
    }

    pub(crate) fn stop(&mut self) -> Result<()> {
        self.check_alive()?;
        kill_process(Pid::from_child(&self.process), Signal::TERM)?;
        let status = self.process.wait()?;
        ensure!(status.success(), self.explain(&format!("the worker ended with {status}")));
        Ok(())
    }

    pub(crate) fn check_alive(&mut self) -> Result<()> {
        if let Some(status) = self.process.try_wait()? {
            return Err(self.explain(&format!("the worker ended with {status}")));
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

    pub(crate) fn explain(&self, failure: &str) -> Error {
        anyhow!("{failure}. The worker's log:\n{}", self.log())
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}
