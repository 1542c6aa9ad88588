//! moto's S3 for one test. It keeps objects only in memory, so what goes down and comes back is a
//! front that workers connect to.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

use crate::process::free_port;
use crate::{Process, Reply, request, required_env, wait_until};

/// moto checks that there is one, and no more.
const LOGIN: &str = "Authorization: AWS4-HMAC-SHA256 Credential=fake/20260101/us-east-1/s3/aws4_request, \
                     SignedHeaders=host, Signature=0";

type Cut = Arc<Mutex<Option<&'static str>>>;

pub struct S3 {
    front: String,
    address: String,
    cut: Cut,
    _process: Process,
}

impl S3 {
    /// With the bucket `lake`.
    pub fn start() -> Self {
        let (port, listener) = (free_port(), TcpListener::bind("127.0.0.1:0").unwrap());
        let mut command = Command::new("python3");
        command.args(["-m", "moto.server", "-H", "127.0.0.1", "-p", &port.to_string()]);
        command.env("PYTHONPATH", format!("{}/moto", required_env("SHARDGATE_SERVERS")));
        let s3 = Self {
            front: format!("http://{}", listener.local_addr().unwrap()),
            address: format!("127.0.0.1:{port}"),
            cut: Cut::default(),
            _process: Process::start(command.stdout(Stdio::null()).stderr(Stdio::null())),
        };
        wait_until("moto listens", || TcpStream::connect(&s3.address).is_ok());
        let cut = Arc::clone(&s3.cut);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { return };
                forward(client.try_clone().unwrap(), server.try_clone().unwrap(), Arc::clone(&cut));
                forward(server, client, Arc::clone(&cut));
            }
        });
        s3.call("PUT", "/lake", "");
        s3
    }

    /// A sink's section.
    pub fn sink(&self, url: &str) -> Value {
        json!({ "type": "s3", "url": url, "endpoint": self.front })
    }

    /// Cuts each connection as it carries `text`, either way. With an empty one, the server is down.
    pub fn cut(&self, text: Option<&'static str>) {
        *self.cut.lock().unwrap() = text;
    }

    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: &str) -> Reply {
        let reply = request(&self.address, method, path, &[LOGIN], body);
        assert!(reply.code < 300, "{method} {path}: {}", reply.text);
        reply
    }

    /// The keys in the answer to a listing of `lake`, such as `versions` or `uploads`.
    pub fn list(&self, query: &str) -> Vec<String> {
        let listing = self.call("GET", &format!("/lake?max-keys=1000000&{query}"), "").text;
        listing.split("<Key>").skip(1).map(|rest| rest.split('<').next().unwrap().into()).collect()
    }

    /// The objects that a query engine skips.
    pub fn hidden(&self) -> Vec<String> {
        self.list("").into_iter().filter(|key| is_hidden(key)).collect()
    }

    /// The others, in order.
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

fn is_hidden(key: &str) -> bool {
    key.split('/').any(|part| part.starts_with('_'))
}

fn forward(mut from: TcpStream, mut to: TcpStream, cut: Cut) {
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        let _ = to.set_nodelay(true);
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let (piece, cut) = (&buffer[..length], *cut.lock().unwrap());
            if cut.is_some_and(|text| String::from_utf8_lossy(piece).contains(text))
                || to.write_all(piece).is_err()
            {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
