//! `kinesis-local`, a third-party Kinesis emulator, and a plain SDK client.

use std::net::TcpStream;
use std::process::{Command, Stdio};

use aws_sdk_kinesis::config::{BehaviorVersion, Credentials, Region};
use aws_sdk_kinesis::{Client, Config};

use crate::process::free_port;
use crate::{Process, required_env, wait_until};

pub struct KinesisLocal {
    pub endpoint: String,
    _process: Process,
}

impl KinesisLocal {
    pub fn start() -> Self {
        let port = free_port();
        let package = format!("{}/node_modules/kinesis-local", required_env("SHARDGATE_SERVERS"));
        let mut command = Command::new("node");
        command
            .args([
                "--require",
                concat!(env!("CARGO_MANIFEST_DIR"), "/../servers/loopback.cjs"),
                "main.js",
            ])
            .current_dir(package)
            .env("KINESIS_MOCK_PLAIN_PORT", port.to_string())
            .env("KINESIS_MOCK_TLS_PORT", free_port().to_string())
            .stdout(Stdio::null());
        let process = Process::start(&mut command);
        wait_until("kinesis-local listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { endpoint: format!("http://127.0.0.1:{port}"), _process: process }
    }
}

/// Creates a client that contacts only `endpoint`.
pub fn kinesis_client(endpoint: &str) -> Client {
    let config = Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .http_client(aws_smithy_http_client::Builder::new().build_http())
        .credentials_provider(Credentials::new("fake", "fake", None, None, "test"))
        .region(Region::new("us-east-1"))
        .endpoint_url(endpoint);
    Client::from_conf(config.build())
}
