//! moto's S3 for one test, with the rules of `tests/servers/strict_moto.py`.
//!
//! moto keeps objects only in memory. So an outage is simulated by a proxy that workers connect to,
//! and moto itself keeps running.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::process::free_port;
use crate::{Link, Process, Proxy, Reply, request, required_env, wait_until};

/// moto checks only that this header is present.
const LOGIN: &str = "Authorization: AWS4-HMAC-SHA256 Credential=fake/20260101/us-east-1/s3/aws4_request, \
                     SignedHeaders=host, Signature=0";

pub struct S3 {
    front: Proxy,
    address: String,
    _process: Process,
}

impl S3 {
    /// Starts a server with the bucket `lake`.
    pub fn start() -> Self {
        let port = free_port();
        let address = format!("127.0.0.1:{port}");
        let mut command = Command::new("python3");
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../servers/strict_moto.py"));
        command.arg(port.to_string());
        command.env("PYTHONPATH", format!("{}/moto", required_env("SHARDGATE_SERVERS")));
        let s3 = Self {
            front: Proxy::start(&address),
            address,
            _process: Process::start(command.stdout(Stdio::null()).stderr(Stdio::null())),
        };
        wait_until("moto answers", || answers(&s3.address).is_ok());
        s3.call("PUT", "/lake", "");
        s3
    }

    /// Returns the `sink` section of a pipeline that writes to this server.
    pub fn sink(&self, url: &str) -> Value {
        json!({ "type": "s3", "url": url, "endpoint": self.endpoint() })
    }

    /// The URL for clients. moto serves its other services there too, such as DynamoDB.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.front.address)
    }

    /// Replaces the rules. `strict_moto.py` lists their keys and defaults.
    pub fn set_rules(&self, rules: Value) {
        self.call("PUT", "/_rules", &rules.to_string());
    }

    /// Cuts each connection that carries `text`, in either direction. An empty text makes the
    /// server unreachable.
    pub fn cut(&self, text: Option<&'static str>) {
        self.front.set(text.map_or(Link::Clear, Link::CutAt));
    }

    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: &str) -> Reply {
        let reply = request(&self.address, method, path, &[LOGIN], body);
        assert!(reply.code < 300, "{method} {path}: {}", reply.text);
        reply
    }

    /// Calls another of moto's services. `target` is such as `AmazonSSM.PutParameter`.
    #[track_caller]
    pub fn call_json(&self, target: &str, body: &Value) -> Value {
        let service = match target.split('.').next() {
            Some("AmazonSSM") => "/ssm/",
            Some("AWSGlue") => "/glue/",
            _ => "/secretsmanager/",
        };
        let (login, target) = (LOGIN.replace("/s3/", service), format!("X-Amz-Target: {target}"));
        let headers = [&login, &target, "Content-Type: application/x-amz-json-1.1"];
        let reply = request(&self.address, "POST", "/", &headers, &body.to_string());
        assert!(reply.code < 300, "{target}: {}", reply.text);
        reply.json()
    }

    /// Returns the keys in a listing of `lake`, such as `versions` or `uploads`.
    pub fn list(&self, query: &str) -> Vec<String> {
        let listing = self.call("GET", &format!("/lake?max-keys=1000000&{query}"), "").text;
        listing.split("<Key>").skip(1).map(|rest| rest.split('<').next().unwrap().into()).collect()
    }

    /// The objects that a query engine skips.
    pub fn hidden(&self) -> Vec<String> {
        self.list("").into_iter().filter(|key| is_hidden(key)).collect()
    }

    /// The objects that a query engine reads, in order.
    pub fn visible(&self) -> Vec<String> {
        self.list("").into_iter().filter(|key| !is_hidden(key)).collect()
    }

    pub fn get(&self, key: &str) -> Vec<u8> {
        self.call("GET", &format!("/lake/{}", key.replace('%', "%25")), "").body
    }

    /// All visible objects, one after another.
    pub fn text(&self) -> String {
        self.visible()
            .iter()
            .map(|key| String::from_utf8_lossy(&self.get(key)).into_owned())
            .collect()
    }
}

/// Checks that moto responds. A successful connection is not enough: a process that another test is
/// starting can still hold the socket with which `free_port` tested the port.
fn answers(address: &str) -> std::io::Result<()> {
    let mut socket = TcpStream::connect(address)?;
    socket.write_all(b"PUT /_rules HTTP/1.0\r\nContent-Length: 2\r\n\r\n{}")?;
    socket.read_exact(&mut [0])
}

fn is_hidden(key: &str) -> bool {
    key.split('/').any(|part| part.starts_with('_'))
}
