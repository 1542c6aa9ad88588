//! A real OpenSearch node for one test.

use std::fs::{self, File};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::geteuid;
use serde_json::Value;
use tempfile::TempDir;

use crate::process::NOBODY;
use crate::{Process, free_port, request, wait_until};

/// Makes a home whose `config`, `logs` and `plugins` are writable, and starts the server in it.
const START: &str = r#"
    if [ ! -d config ]; then
        from=$0/libexec/opensearch
        cp -r "$from/bin" "$from/config" . && mkdir logs plugins modules tmp && ln -s "$from/lib" "$from/agent" .
        cp -r "$from/modules/transport-netty4" modules
    fi
    OPENSEARCH_JAVA_HOME=$0/lib/jvm OPENSEARCH_TMPDIR=$PWD/tmp exec bin/opensearch "$@"
"#;

pub struct OpenSearch {
    pub address: String,
    process: Option<Process>,
    folder: TempDir,
}

impl OpenSearch {
    pub fn started() -> Self {
        let (address, folder) = (format!("127.0.0.1:{}", free_port()), TempDir::new().unwrap());
        let mut server = Self { address, process: None, folder };
        server.start();
        server
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn start(&mut self) {
        let fetch =
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../servers/fetch-opensearch"))
                .output()
                .unwrap();
        assert!(fetch.status.success(), "{}", String::from_utf8_lossy(&fetch.stderr));
        let mut shell = Command::new("sh");
        shell
            .args(["-c", START, String::from_utf8(fetch.stdout).unwrap().trim()])
            .current_dir(&self.folder);
        if geteuid().is_root() {
            std::os::unix::fs::chown(&self.folder, Some(NOBODY), Some(NOBODY)).unwrap();
            shell.uid(NOBODY).gid(NOBODY);
        }
        shell.env(
            "OPENSEARCH_JAVA_OPTS",
            "-Xms400m -Xmx400m -XX:TieredStopAtLevel=1 -XX:-AlwaysPreTouch",
        );
        shell.args(["-Ediscovery.type=single-node", "-Enetwork.host=127.0.0.1"]);
        shell.arg("-Ecluster.routing.allocation.disk.threshold_enabled=false");
        shell.arg(format!("-Ehttp.port={}", self.address.rsplit_once(':').unwrap().1));
        shell.arg(format!("-Etransport.port={}", free_port()));
        let log_path = self.folder.path().join("log");
        let log = File::create(&log_path).unwrap();
        let mut process = Process::start(shell.stdout(log.try_clone().unwrap()).stderr(log));
        // Its start has two waits, because it can be slow on a busy machine.
        let mut log_has = |text: &str| {
            let log = fs::read_to_string(&log_path).unwrap();
            assert!(!process.has_exited(), "{log}");
            log.contains(text)
        };
        wait_until("OpenSearch has loaded its modules", || log_has("loaded module"));
        wait_until("OpenSearch listens", || {
            log_has("] started") && TcpStream::connect(&self.address).is_ok()
        });
        self.process = Some(process);
    }

    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Value {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let reply = request(&self.address, method, path, &[], &body);
        assert!(reply.code < 300, "{}", reply.text);
        reply.json()
    }

    /// The hits for up to 10,000 documents in the indexes that match `pattern`.
    #[track_caller]
    pub fn documents(&self, pattern: &str) -> Vec<Value> {
        // An index cannot be searched while it is being created or recovered.
        let path = format!("/{pattern}/_search?ignore_unavailable=true&size=10000");
        let mut hits = None;
        wait_until("the index can be searched", || {
            request(&self.address, "POST", &format!("/{pattern}/_refresh"), &[], "");
            hits = request(&self.address, "GET", &path, &[], "").json()["hits"]["hits"]
                .as_array()
                .cloned();
            hits.is_some()
        });
        hits.unwrap()
    }
}
