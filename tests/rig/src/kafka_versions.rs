//! Brokers of older versions of Apache Kafka.

use std::fs::{self, File};
use std::process::Command;

use tempfile::TempDir;

use crate::{Kafka, Process, free_port};

/// The ZooKeeper of an older broker. It stops when it is dropped.
pub struct ZooKeeper {
    _process: Process,
    _folder: TempDir,
}

fn jars(version: &str) -> String {
    let fetched = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../servers/fetch-jars"))
        .arg(format!("org.apache.kafka:kafka_2.13:{version}"))
        .output()
        .unwrap();
    assert!(fetched.status.success(), "{}", String::from_utf8_lossy(&fetched.stderr));
    String::from_utf8(fetched.stdout).unwrap().trim().to_owned()
}

impl Kafka {
    /// A started broker of this version that is its own controller.
    pub fn of_version(version: &str) -> Self {
        let mut kafka = Self::own(&[
            &format!("--jars={}", jars(version)),
            "advertised.listeners=PLAINTEXT://{brokers}",
            "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
        ]);
        kafka.start();
        kafka
    }

    /// A started broker of this version, with the ZooKeeper that comes with it.
    pub fn with_zookeeper(version: &str, settings: &[&str]) -> (Self, ZooKeeper) {
        let (jars, folder, port) = (jars(version), TempDir::new().unwrap(), free_port());
        let config = format!(
            "dataDir={}\nclientPortAddress=127.0.0.1\nclientPort={port}\nadmin.enableServer=false\nforceSync=no\n",
            folder.path().display()
        );
        fs::write(folder.path().join("zoo.cfg"), config).unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        let process = Process::start(
            Command::new("java")
                .args(["-Xmx128m", "-XX:TieredStopAtLevel=1", "-cp", &format!("{jars}/*")])
                .args(["org.apache.zookeeper.server.ZooKeeperServerMain", "zoo.cfg"])
                .current_dir(folder.path())
                .stdout(log.try_clone().unwrap())
                .stderr(log),
        );
        let (jars, address) = (format!("--jars={jars}"), format!("--zookeeper=127.0.0.1:{port}"));
        let mut kafka = Self::own(&[&[&*jars, &*address], settings].concat());
        kafka.start();
        (kafka, ZooKeeper { _process: process, _folder: folder })
    }
}
