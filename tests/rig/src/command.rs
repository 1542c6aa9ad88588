//! Runs a command other than `run`, and captures its output.

use std::fs::{self, File};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::Process;

pub struct Running {
    pub process: Process,
    folder: TempDir,
}

#[derive(Debug)]
pub struct Printed {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let folder = TempDir::new().unwrap();
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|name| File::create(folder.path().join(name)).unwrap());
        Self { process: Process::start(command.stdout(stdout).stderr(stderr)), folder }
    }

    /// Returns what the command has written so far to `stdout` or `stderr`.
    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    #[track_caller]
    pub fn finish(mut self) -> Printed {
        let code = self.process.wait().code().unwrap();
        Printed { code, stdout: self.text("stdout"), stderr: self.text("stderr") }
    }
}

impl Printed {
    /// Expects this exit code, and each of `parts` in stdout or stderr.
    #[track_caller]
    pub fn expect(self, code: i32, parts: &[&str]) -> Self {
        let has = |part: &&str| self.stdout.contains(part) || self.stderr.contains(part);
        assert!(
            self.code == code && parts.iter().all(has),
            "wanted {code} and {parts:?}, got {}:\n{}{}",
            self.code,
            self.stdout,
            self.stderr
        );
        self
    }

    /// Expects success, and parses stdout as JSON.
    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.expect(0, &[]).stdout).unwrap()
    }
}
