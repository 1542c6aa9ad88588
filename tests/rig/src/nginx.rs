//! A real nginx in front of a loopback server.

use std::fs::{self, File};
use std::net::TcpStream;
use std::process::Command;

use tempfile::TempDir;

use crate::{Process, free_port, wait_until};

pub struct Nginx {
    pub address: String,
    backend: String,
    process: Option<Process>,
    folder: TempDir,
}

impl Nginx {
    /// `backend` is a URL. `directives` go into the `server` block, and can use the zone `slow`, which
    /// allows 20 requests a second.
    pub fn start(backend: &str, directives: &str) -> Self {
        let (address, folder) = (format!("127.0.0.1:{}", free_port()), TempDir::new().unwrap());
        let mut nginx = Self { address, backend: backend.into(), process: None, folder };
        nginx.restart(directives);
        nginx
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills it, and starts it at the same address.
    pub fn restart(&mut self, directives: &str) {
        self.kill();
        let Self { address, backend, folder, .. } = &*self;
        let tls = if directives.contains("ssl_certificate") { "ssl" } else { "" };
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|name| format!("{name}_temp_path {name};"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid pid; error_log stderr; events {{}}
             http {{
                 access_log access; {temporary}
                 limit_req_zone $server_port zone=slow:64k rate=20r/s; limit_req_status 429;
                 server {{ listen {address} {tls}; {directives} location / {{ proxy_pass {backend}; }} }}
             }}"
        );
        fs::write(folder.path().join("conf"), config).unwrap();
        let mut command = Command::new("/usr/sbin/nginx");
        command.arg("-p").arg(folder.path()).args(["-c", "conf", "-e", "stderr"]);
        let mut process =
            Process::start(command.stderr(File::create(folder.path().join("log")).unwrap()));
        wait_until("nginx listens", || {
            assert!(
                !process.has_exited(),
                "{}",
                fs::read_to_string(folder.path().join("log")).unwrap()
            );
            TcpStream::connect(address).is_ok()
        });
        self.process = Some(process);
    }

    /// How many requests it has answered with `status`.
    pub fn answered(&self, status: u16) -> usize {
        let log = fs::read_to_string(self.folder.path().join("access")).unwrap();
        log.matches(&format!("HTTP/1.1\" {status} ")).count()
    }
}
