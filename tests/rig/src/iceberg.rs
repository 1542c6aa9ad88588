//! Apache Iceberg's own REST catalog, as `tests/servers/IcebergCatalog.java` runs it.

use std::fs::File;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::free_port;
use crate::{Process, Reply, S3, request, wait_until};

/// Runs `tests/servers/fetch-iceberg`, and returns what it prints.
pub fn fetch_iceberg(arguments: &[&str]) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../servers/fetch-iceberg");
    let fetch = Command::new(script).args(arguments).output().unwrap();
    assert!(fetch.status.success(), "{}", String::from_utf8_lossy(&fetch.stderr));
    String::from_utf8(fetch.stdout).unwrap().trim().to_owned()
}

pub struct IcebergCatalog {
    address: String,
    s3_endpoint: Option<String>,
    pub process: Process,
    folder: TempDir,
}

impl IcebergCatalog {
    /// Its tables are in the bucket `lake` of `s3`, or else in a local folder.
    pub fn start(s3: Option<&S3>) -> Self {
        Self::start_with(s3, &["-Xmx400m", "-XX:TieredStopAtLevel=1"])
    }

    pub fn start_with(s3: Option<&S3>, java_options: &[&str]) -> Self {
        static CLASS_PATH: LazyLock<String> = LazyLock::new(|| fetch_iceberg(&[]));
        let (port, folder, s3_endpoint) =
            (free_port(), TempDir::new().unwrap(), s3.map(S3::endpoint));
        // Java's client sends another kind of checksum.
        s3.inspect(|s3| s3.set_rules(json!({ "checksums": "optional" })));
        let local = format!("file://{}/warehouse", folder.path().display());
        let mut java = Command::new("java");
        java.args(java_options).args(["-XX:+UseSerialGC", "-cp", &CLASS_PATH]);
        java.arg(format!("-Djava.io.tmpdir={}", folder.path().display()));
        java.args(["IcebergCatalog", &port.to_string()]).arg(folder.path().join("catalog.sqlite"));
        java.arg(if s3.is_some() { "s3://lake/warehouse" } else { &local }).args(&s3_endpoint);
        let log = File::create(folder.path().join("log")).unwrap();
        let process = Process::start(java.stdout(log.try_clone().unwrap()).stderr(log));
        let address = format!("127.0.0.1:{port}");
        wait_until("the catalog listens", || TcpStream::connect(&address).is_ok());
        Self { address, s3_endpoint, process, folder }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The `sink` section of a pipeline that creates `table` here.
    pub fn sink(&self, table: &str) -> Value {
        let mut sink = json!({ "type": "iceberg", "catalog": self.url(), "table": table, "create_table": true });
        if let Some(endpoint) = &self.s3_endpoint {
            sink["storage"] = json!({ "endpoint": endpoint });
        }
        sink
    }

    /// Replaces the rules that `IcebergCatalog.java` lists.
    pub fn set_rules(&self, rules: Value) {
        self.call("PUT", "/rules", &rules);
    }

    /// The number of commits that were held, or whose reply was lost.
    pub fn held(&self) -> usize {
        self.call("GET", "/held", &Value::Null).text.parse().unwrap()
    }

    pub fn call(&self, method: &str, path: &str, body: &Value) -> Reply {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        request(&self.address, method, path, &[], &body)
    }

    /// Runs a job of `IcebergJobs.java` on a table.
    #[track_caller]
    pub fn run(&self, job: &str, table: &str) -> Value {
        let reply = self.call("POST", &format!("/job/{job}/{table}"), &Value::Null);
        assert_eq!(reply.code, 200, "{job}: {}", reply.text);
        reply.json()
    }

    /// The rows as Iceberg's Java reader sees them. There are none if the table does not exist.
    #[track_caller]
    pub fn rows(&self, table: &str) -> Vec<Value> {
        let reply = self.call("POST", &format!("/job/rows/{table}"), &Value::Null);
        if reply.text.contains("NoSuchTableException") {
            return Vec::new();
        }
        assert_eq!(reply.code, 200, "{}", reply.text);
        reply.json().as_array().unwrap().clone()
    }

    /// The path of a table in the REST API.
    pub fn path(table: &str) -> String {
        let (namespace, name) = table.split_once('.').unwrap();
        format!("/v1/namespaces/{namespace}/tables/{name}")
    }

    /// Null if the table does not exist.
    pub fn metadata(&self, table: &str) -> Value {
        self.call("GET", &Self::path(table), &Value::Null).json()["metadata"].clone()
    }

    /// The number of rows in the data files of the current snapshot, by its summary.
    pub fn total_records(&self, table: &str) -> usize {
        let metadata = self.metadata(table);
        let mut snapshots = metadata["snapshots"].as_array().into_iter().flatten();
        let current = snapshots.find(|each| each["snapshot-id"] == metadata["current-snapshot-id"]);
        current.map_or(0, |snapshot| {
            snapshot["summary"]["total-records"].as_str().unwrap().parse().unwrap()
        })
    }

    /// Creates a table as another tool would. `request` has its `schema`, and so on.
    #[track_caller]
    pub fn create(&self, table: &str, mut request: Value) {
        let (namespace, name) = table.split_once('.').unwrap();
        self.call("POST", "/v1/namespaces", &json!({ "namespace": [namespace] }));
        request["name"] = json!(name);
        let reply = self.call("POST", &format!("/v1/namespaces/{namespace}/tables"), &request);
        assert_eq!(reply.code, 200, "{}", reply.text);
    }

    /// All files in the local warehouse.
    pub fn local_files(&self) -> Vec<PathBuf> {
        fn below(path: &Path) -> Vec<PathBuf> {
            match path.read_dir() {
                Ok(entries) => entries.flatten().flat_map(|entry| below(&entry.path())).collect(),
                Err(_) => vec![path.into()],
            }
        }
        below(&self.folder.path().join("warehouse"))
    }
}
