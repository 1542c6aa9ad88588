//! An HTTP proxy on loopback. It takes only CONNECT, and tunnels to one loopback server.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

/// The user `me` with the password `hunter2@`, as a URL and as a header have them.
pub const LOGIN: &str = "me:hunter2%40";
pub const ENCODED_LOGIN: &str = "bWU6aHVudGVyMkA=";

pub struct ProxyServer {
    pub address: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl ProxyServer {
    /// Every tunnel leads to the URL `backend`, whichever host was asked for.
    pub fn start(backend: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let backend = backend.split_once("://").unwrap().1.to_owned();
        let requests = Arc::new(Mutex::new(Vec::new()));
        let seen = Arc::clone(&requests);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (backend, seen) = (backend.clone(), Arc::clone(&seen));
                thread::spawn(move || serve(client, &backend, &seen));
            }
        });
        Self { address, requests }
    }

    /// The first line of each request so far.
    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

fn serve(mut client: TcpStream, backend: &str, seen: &Mutex<Vec<String>>) -> io::Result<()> {
    let mut from_client = BufReader::new(client.try_clone()?);
    let lines = (&mut from_client).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    seen.lock().unwrap().extend(head.first().cloned());
    let login = format!("Proxy-Authorization: Basic {ENCODED_LOGIN}");
    if !head.iter().any(|line| line.eq_ignore_ascii_case(&login)) {
        return client.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n");
    }
    let mut server = TcpStream::connect(backend)?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    let mut to_server = server.try_clone()?;
    thread::spawn(move || {
        let _ = io::copy(&mut from_client, &mut to_server);
        to_server.shutdown(Shutdown::Both)
    });
    let _ = io::copy(&mut server, &mut client);
    client.shutdown(Shutdown::Both)
}
