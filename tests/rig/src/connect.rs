//! A real Kafka Connect worker, with the connector `OneRecord`.

use std::fs::File;
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use crate::process::free_port;
use crate::{Kafka, Process, request, required_env, wait_until};

pub struct Connect {
    pub address: String,
    _process: Process,
}

impl Connect {
    pub fn start(kafka: &Kafka, folder: &Path) -> Self {
        let (address, group) =
            (format!("127.0.0.1:{}", free_port()), format!("connect-{}", fastrand::u32(..)));
        let mut settings = format!(
            "bootstrap.servers={}\ngroup.id={group}\nlisteners=http://{address}\nplugin.discovery=service_load\n",
            kafka.brokers
        );
        for store in ["config", "offset", "status"] {
            settings += &format!(
                "{store}.storage.topic={group}-{store}\n{store}.storage.replication.factor=1\n"
            );
        }
        settings += "offset.storage.partitions=1\nstatus.storage.partitions=1\noffset.flush.interval.ms=200\n";
        for part in ["key", "value"] {
            settings +=
                &format!("{part}.converter=org.apache.kafka.connect.storage.StringConverter\n");
        }
        let (file, log) =
            (folder.join("connect.properties"), File::create(folder.join("connect.log")).unwrap());
        std::fs::write(&file, settings).unwrap();
        let (jars, services) = (
            format!("{}/connect/*", required_env("SHARDGATE_SERVERS")),
            folder.join("META-INF/services"),
        );
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../servers/OneRecord.java");
        assert!(
            Command::new("javac")
                .args(["-proc:none", "-cp", &jars, source, "-d"])
                .arg(folder)
                .status()
                .unwrap()
                .success()
        );
        std::fs::create_dir_all(&services).unwrap();
        std::fs::write(
            services.join("org.apache.kafka.connect.source.SourceConnector"),
            "OneRecord",
        )
        .unwrap();
        let mut command = Command::new("java");
        command.args([
            "-Xmx400m",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
            "-cp",
            &format!("{jars}:{}", folder.display()),
        ]);
        command
            .arg("org.apache.kafka.connect.cli.ConnectDistributed")
            .arg(file)
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let process = Process::start(&mut command);
        wait_until("Kafka Connect is healthy", || {
            TcpStream::connect(&address).is_ok()
                && request(&address, "GET", "/health", &[], "").code == 200
        });
        Self { address, _process: process }
    }
}
