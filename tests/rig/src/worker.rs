//! A running `shardgate run`.

use std::fs::{self, File};

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::{Process, request, wait_until};

pub struct Worker {
    pub process: Process,
    log: PathBuf,
    pub address: String,
}

impl Worker {
    pub fn start(command: &mut Command, log: PathBuf) -> Self {
        command
            .args(["--log-format", "json", "--listen", "127.0.0.1:0"])
            .stdout(File::create(log.with_extension("out")).unwrap())
            .stderr(File::create(&log).unwrap());
        let mut worker = Self { process: Process::start(command), log, address: String::new() };
        worker.address =
            worker.wait_for_log("\"listening\"")["address"].as_str().unwrap().to_owned();
        worker
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn stdout(&self) -> String {
        fs::read_to_string(self.log.with_extension("out")).unwrap()
    }

    /// Waits for a log line that contains `text`, and returns the line.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> Value {
        let mut found = None;
        wait_until(&format!("the log has {text}"), || {
            found = self
                .log()
                .lines()
                .find(|line| line.contains(text))
                .and_then(|line| serde_json::from_str(line).ok());
            found.is_some()
        });
        found.unwrap()
    }

    /// Waits for a logged error that contains `text`, and returns the error.
    #[track_caller]
    pub fn wait_for_error(&self, text: &str) -> String {
        self.wait_for_log(text)["error"].as_str().unwrap().to_owned()
    }

    /// Waits until a task has failed permanently, and returns the error.
    #[track_caller]
    pub fn wait_for_failure(&self) -> String {
        let error = self.wait_for_log("\"level\":\"ERROR\"")["error"].as_str().unwrap().to_owned();
        wait_until(
            "/readyz names a failed task",
            || matches!(self.get("/readyz"), (503, body) if body.contains("failed")),
        );
        error
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        wait_until("the worker is ready", || self.get("/readyz").0 == 200);
    }

    /// The status and body of a GET.
    pub fn get(&self, path: &str) -> (u16, String) {
        Self::get_from(&self.address, path)
    }

    pub fn get_from(address: &str, path: &str) -> (u16, String) {
        let reply = request(address, "GET", path, &[], "");
        (reply.code, reply.text)
    }

    /// Calls the REST API, and returns the status and body. Null means no body, in both directions.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> (u16, Value) {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let reply = request(&self.address, method, path, &[], &body);
        (reply.code, reply.json())
    }

    pub fn status(&self, pipeline: &str) -> Value {
        self.call("GET", &format!("/connectors/{pipeline}/status"), &Value::Null).1
    }

    /// Waits until the pipeline and exactly `tasks` tasks are in `state`. Returns the tasks' workers.
    #[track_caller]
    pub fn wait_for_state(&self, pipeline: &str, state: &str, tasks: usize) -> Vec<String> {
        let mut all = Vec::new();
        wait_until(&format!("{pipeline} has {tasks} tasks and is {state}"), || {
            let status = self.status(pipeline);
            all = status["tasks"].as_array().cloned().unwrap_or_default();
            status["connector"]["state"] == state
                && all.len() == tasks
                && all.iter().all(|task| task["state"] == state)
        });
        all.iter().map(|task| task["worker_id"].as_str().unwrap().to_owned()).collect()
    }

    /// The id of this worker in status responses.
    pub fn id(&self) -> String {
        self.wait_for_log("\"listening\"")["worker_id"].as_str().unwrap().to_owned()
    }

    /// The sum of all series of `shardgate_NAME`. At least one series must exist.
    #[track_caller]
    pub fn metric(&self, name: &str) -> f64 {
        self.metric_where(name, "pipeline=")
    }

    /// The sum of the series of `shardgate_NAME` whose labels contain `label`.
    #[track_caller]
    pub fn metric_where(&self, name: &str, label: &str) -> f64 {
        let (page, prefix) = (self.get("/metrics").1, format!("shardgate_{name}{{"));
        let series = page.lines().filter(|line| line.starts_with(&prefix) && line.contains(label));
        let values = series.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap());
        values
            .reduce(|sum, value| sum + value)
            // A lag that is not known yet becomes NaN, which equals no number.
            .or(name.ends_with("lag_seconds").then_some(f64::NAN))
            .unwrap_or_else(|| panic!("no metric {name} with {label}"))
    }

    #[track_caller]
    pub fn wait_for_metric(&self, name: &str, least: usize) {
        wait_until(&format!("{name} reaches {least}"), || self.metric(name) >= least as f64);
    }

    /// Sends SIGTERM, and expects exit code 0.
    #[track_caller]
    pub fn stop(mut self) {
        self.process.terminate();
        assert_eq!(self.process.wait().code(), Some(0));
    }

    /// `kill -9`.
    #[track_caller]
    pub fn kill(mut self) {
        assert!(!self.process.has_exited(), "the worker has ended by itself");
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(&self.log).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "the end of {}:\n{}",
                self.log.display(),
                lines[lines.len().saturating_sub(30)..].join("\n")
            );
        }
    }
}
