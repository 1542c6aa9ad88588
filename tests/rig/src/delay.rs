//! A proxy in front of a real Kafka that can hold back a request to end a transaction.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::Kafka;
use crate::process::free_port;

const END_TXN: [u8; 2] = [0, 26];

pub struct Delay {
    pub address: String,
    backend: String,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    is_armed: AtomicBool,
    held: Mutex<Option<Vec<u8>>>,
}

impl Delay {
    /// Starts a broker that tells this proxy's clients to keep using it.
    pub fn start() -> (Kafka, Self) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, backend) =
            (listener.local_addr().unwrap().to_string(), format!("127.0.0.1:{}", free_port()));
        let mut kafka = Kafka::own(&[
            &format!("listeners=PROXIED://{backend}"),
            &format!("advertised.listeners=PLAINTEXT://{{brokers}},PROXIED://{address}"),
            "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,PROXIED:PLAINTEXT",
        ]);
        kafka.start();
        let delay = Self { address, backend: backend.clone(), shared: Arc::default() };
        let shared = Arc::clone(&delay.shared);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (Ok(server), shared) = (TcpStream::connect(&backend), Arc::clone(&shared))
                else {
                    continue;
                };
                let (mut replies, mut back) =
                    (server.try_clone().unwrap(), client.try_clone().unwrap());
                thread::spawn(move || std::io::copy(&mut replies, &mut back));
                thread::spawn(move || {
                    let _ = forward(&client, &server, &shared);
                    [client, server]
                        .iter()
                        .for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
                });
            }
        });
        (kafka, delay)
    }

    /// The next EndTxn is kept, and its connection cut, so that the client sends another.
    pub fn hold_next(&self) {
        self.shared.is_armed.store(true, Ordering::SeqCst);
    }

    /// Lets the request that was kept arrive, and waits for the broker's answer.
    pub fn release(&self) {
        let request = self.shared.held.lock().unwrap().take().expect("a request was held");
        let mut server = TcpStream::connect(&self.backend).unwrap();
        server.write_all(&request).and_then(|()| server.read_exact(&mut [0; 8])).unwrap();
    }
}

fn forward(mut client: &TcpStream, mut server: &TcpStream, shared: &Shared) -> std::io::Result<()> {
    loop {
        let mut length = [0; 4];
        client.read_exact(&mut length)?;
        let mut request = length.to_vec();
        client.take(u32::from_be_bytes(length).into()).read_to_end(&mut request)?;
        if request.get(4..6) == Some(&END_TXN) && shared.is_armed.swap(false, Ordering::SeqCst) {
            *shared.held.lock().unwrap() = Some(request);
            return Ok(());
        }
        server.write_all(&request)?;
    }
}
