//! A TLS terminator in front of a plain server.

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::process::free_port;
use crate::{Process, wait_until};

pub struct TlsFront {
    pub endpoint: String,
    /// The self-signed certificate, and its key.
    pub certificate: PathBuf,
    _process: Process,
}

impl TlsFront {
    /// Forwards to the loopback URL `backend`, and keeps its certificate in `folder`.
    pub fn start(backend: &str, folder: &Path) -> Self {
        let (certificate, port) = (folder.join("front.pem"), free_port());
        std::fs::write(&certificate, self_signed("test")).unwrap();

        let mut command = Command::new("node");
        command
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../servers/tls-front.cjs"))
            .arg(&certificate);
        let process =
            Process::start(command.arg(port.to_string()).arg(backend.rsplit_once(':').unwrap().1));
        wait_until("the TLS front listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { endpoint: format!("https://127.0.0.1:{port}"), certificate, _process: process }
    }
}

/// Returns a new key and its certificate for 127.0.0.1 and this common name, as PEM.
pub fn self_signed(name: &str) -> Vec<u8> {
    let arguments = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -subj /CN={name} \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    );
    let made = Command::new("openssl").args(arguments.split(' ')).output().unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    made.stdout
}
