//! A proxy that keeps what its clients send.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

pub struct Tap {
    pub address: String,
    sent: Arc<Mutex<Vec<Carried>>>,
}

/// What one connection has carried in one direction.
type Carried = Arc<Mutex<Vec<u8>>>;

impl Tap {
    /// Forwards to the loopback address `backend`, until the test ends.
    pub fn start(backend: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let tap =
            Self { address: listener.local_addr().unwrap().to_string(), sent: Arc::default() };
        let (backend, sent) = (backend.to_owned(), Arc::clone(&tap.sent));
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&backend) else { return };
                let copy = Carried::default();
                sent.lock().unwrap().push(Arc::clone(&copy));
                forward(client.try_clone().unwrap(), server.try_clone().unwrap(), copy);
                forward(server, client, Arc::default());
            }
        });
        tap
    }

    /// What each connection has sent so far.
    pub fn sent(&self) -> Vec<String> {
        let text = |copy: &Carried| String::from_utf8_lossy(&copy.lock().unwrap()).into_owned();
        self.sent.lock().unwrap().iter().map(text).collect()
    }
}

fn forward(mut from: TcpStream, mut to: TcpStream, copy: Carried) {
    thread::spawn(move || {
        let mut buffer = [0; 16 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            copy.lock().unwrap().extend_from_slice(&buffer[..length]);
            let _ = to.write_all(&buffer[..length]);
        }
        let _ = to.shutdown(Shutdown::Write);
    });
}
