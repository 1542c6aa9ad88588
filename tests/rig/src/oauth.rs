//! An OAuth token endpoint whose tokens Kafka's unsecured validator accepts.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64_simd::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::json;

use crate::PASSWORD;

/// A JWT for the user `admin`, without a signature.
pub fn unsecured_token(life: Duration) -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let parts = [
        json!({ "alg": "none" }),
        json!({ "sub": "admin", "iat": now, "exp": now + life.as_secs() }),
    ];
    parts.map(|part| URL_SAFE_NO_PAD.encode_to_string(part.to_string()) + ".").concat()
}

/// Serves the client `app` with the secret [`PASSWORD`] and the scope `kafka`, until the test ends.
pub struct TokenEndpoint {
    pub url: String,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    issued: AtomicUsize,
    is_down: AtomicBool,
    is_throttling: AtomicBool,
}

impl TokenEndpoint {
    pub fn start(life: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/token", listener.local_addr().unwrap());
        let state = Arc::<State>::default();
        let shared = Arc::clone(&state);
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let _ = serve(&socket, &shared, life);
            }
        });
        Self { url, state }
    }

    pub fn issued(&self) -> usize {
        self.state.issued.load(Ordering::Relaxed)
    }

    pub fn set_throttling(&self, is_throttling: bool) {
        self.state.is_throttling.store(is_throttling, Ordering::Relaxed);
    }

    pub fn set_down(&self, is_down: bool) {
        self.state.is_down.store(is_down, Ordering::Relaxed);
    }
}

fn serve(mut socket: &TcpStream, state: &State, life: Duration) -> std::io::Result<()> {
    let mut reader = BufReader::new(socket);
    let head: Vec<_> =
        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header =
        |name: &str| head.iter().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
    let mut form = vec![0; header("content-length: ").parse().unwrap_or(0)];
    reader.read_exact(&mut form)?;

    let credentials = STANDARD.decode_to_vec(header("authorization: Basic ")).unwrap_or_default();
    let credentials = String::from_utf8_lossy(&credentials);
    let (status, body) = if state.is_down.load(Ordering::Relaxed) {
        (503, json!("try later"))
    } else if state.is_throttling.load(Ordering::Relaxed) {
        (429, json!({ "error": "slow_down" }))
    } else if credentials == format!("app:{PASSWORD}")
        && form == b"grant_type=client_credentials&scope=kafka"
    {
        state.issued.fetch_add(1, Ordering::Relaxed);
        (200, json!({ "access_token": unsecured_token(life), "expires_in": life.as_secs() }))
    } else {
        (
            401,
            json!({ "error": "invalid_client", "error_description": format!("not {credentials}") }),
        )
    };
    let body = body.to_string();
    write!(
        socket,
        "HTTP/1.1 {status} -\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{body}",
        body.len()
    )
}
