//! Runs `java/Application.java`, a real KCL application.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use shardgate_kinesis_fake::STREAM;
use shardgate_test_rig::{Running, fetch_jars};

const KCL: &str = "software.amazon.kinesis:amazon-kinesis-client:3.5.1";

/// Without this logger, the KCL would not say why it is stuck.
const LOGGER: &str = "org.slf4j:slf4j-jdk14:2.0.13";

/// The KCL waits up to 30 s before it makes its first leases, and takes its time at each later step.
const PATIENCE: Duration = Duration::from_mins(5);

pub(super) struct Application(Running);

impl Application {
    /// Fetches the KCL and compiles the application. Returns the class path.
    pub(super) fn compile(folder: &Path) -> String {
        let root = env!("CARGO_MANIFEST_DIR");
        let jars = [KCL, LOGGER].map(fetch_jars).join(":");
        let mut javac = Command::new("javac");
        javac.args(["-proc:none", "-cp", &jars, "-d"]).arg(folder);
        javac.arg(format!("{root}/tests/e2e/kcl/java/Application.java"));
        assert!(javac.status().unwrap().success());
        format!("{jars}:{}", folder.display())
    }

    /// In the shard of `last_record`, the application processes nothing after that record.
    pub(super) fn start(
        class_path: &str,
        kinesis: &str,
        dynamodb: &str,
        last_record: Option<&str>,
    ) -> Self {
        let mut java = Command::new("java");
        java.args(["-Xmx400m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]);
        java.args(["-Daws.cborEnabled=false", "-cp", class_path, "Application"]);
        java.args([kinesis, dynamodb, STREAM]).args(last_record);
        Self(Running::start(&mut java))
    }

    fn processed(&self) -> Vec<String> {
        self.0.text("stdout").lines().map(str::to_owned).collect()
    }

    #[track_caller]
    pub(super) fn wait_for(&mut self, count: usize) {
        let deadline = Instant::now() + PATIENCE;
        while self.processed().len() < count {
            assert!(
                Instant::now() < deadline && !self.0.process.has_exited(),
                "the KCL processed {} of {count} records:\n{}",
                self.processed().len(),
                self.0.text("stderr")
            );
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Stops it gracefully, and returns the records that it has processed.
    pub(super) fn stop(mut self) -> Vec<String> {
        self.0.process.terminate();
        self.0.process.wait();
        self.processed()
    }
}
