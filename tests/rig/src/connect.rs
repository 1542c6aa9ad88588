//! A real Kafka Connect worker.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use crate::process::free_port;
use crate::{Kafka, Process, request, required_env, wait_until};

pub struct Connect {
    pub address: String,
    pub process: Process,
}

impl Connect {
    /// Starts a worker that has the connector `OneRecord`.
    pub fn start(kafka: &Kafka, folder: &Path) -> Self {
        let jars = format!("{}/connect/*", required_env("SHARDGATE_SERVERS"));
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../servers/OneRecord.java");
        let mut javac = Command::new("javac");
        javac.args(["-proc:none", "-cp", &jars, source, "-d"]).arg(folder);
        assert!(javac.status().unwrap().success());
        let mut java = Command::new("java");
        java.args(["-Xmx400m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp"]);
        java.arg(format!("{jars}:{}", folder.display()));
        let settings = [
            "offset.flush.interval.ms=200",
            "key.converter=org.apache.kafka.connect.storage.StringConverter",
            "value.converter=org.apache.kafka.connect.storage.StringConverter",
        ];
        Self::launch(java, &kafka.brokers, folder, "OneRecord", &settings)
    }

    /// Starts a worker. The class path of `java` must contain Connect, `connector` and
    /// `folder`.
    pub fn launch(
        mut java: Command,
        brokers: &str,
        folder: &Path,
        connector: &str,
        settings: &[&str],
    ) -> Self {
        let (address, group) =
            (format!("127.0.0.1:{}", free_port()), format!("connect-{}", fastrand::u32(..)));
        let mut all = format!(
            "bootstrap.servers={brokers}\ngroup.id={group}\nlisteners=http://{address}\nplugin.discovery=service_load\n"
        );
        for store in ["config", "offset", "status"] {
            all += &format!(
                "{store}.storage.topic={group}-{store}\n{store}.storage.replication.factor=1\n"
            );
        }
        all += "offset.storage.partitions=1\nstatus.storage.partitions=1\n";
        let (file, services) =
            (folder.join("connect.properties"), folder.join("META-INF/services"));
        fs::write(&file, all + &settings.join("\n")).unwrap();
        fs::create_dir_all(&services).unwrap();
        let kind = if connector.contains("Sink") { "sink.Sink" } else { "source.Source" };
        fs::write(services.join(format!("org.apache.kafka.connect.{kind}Connector")), connector)
            .unwrap();
        let log = File::create(folder.join("log")).unwrap();
        java.arg("org.apache.kafka.connect.cli.ConnectDistributed").arg(file);
        let process = Process::start(java.stdout(log.try_clone().unwrap()).stderr(log));
        wait_until("Kafka Connect is healthy", || {
            TcpStream::connect(&address).is_ok()
                && request(&address, "GET", "/health", &[], "").code == 200
        });
        Self { address, process }
    }
}
