//! An HTTP server on loopback that keeps its requests, and answers as the test says.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, RwLock};
use std::thread;
use std::time::Instant;

/// A request.
#[derive(Clone, Debug)]
pub struct Received {
    pub method: String,
    /// The path and the query.
    pub target: String,
    /// The names are in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
    pub at: Instant,
}

impl Received {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }
}

pub enum Respond {
    Status(u16),
    /// A status, a header line and a body.
    With(u16, String, String),
    /// A status, and a body that repeats this text without end.
    Endless(u16, String),
    /// Nothing, until the client gives up.
    Never,
}

type Handler = Arc<dyn Fn(&Received) -> Respond + Send + Sync>;

/// It runs until the test ends.
pub struct Webhook {
    pub address: String,
    handler: Arc<RwLock<Handler>>,
    accepted: Arc<Mutex<Vec<Received>>>,
}

impl Webhook {
    /// It accepts every request, until it gets another handler.
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self {
            address: listener.local_addr().unwrap().to_string(),
            handler: Arc::new(RwLock::new(Arc::new(|_| Respond::Status(200)))),
            accepted: Arc::default(),
        };
        let (handler, accepted) = (Arc::clone(&server.handler), Arc::clone(&server.accepted));
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let (handler, accepted) = (Arc::clone(&handler), Arc::clone(&accepted));
                thread::spawn(move || serve(&socket, &handler, &accepted));
            }
        });
        server
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn respond(&self, handler: impl Fn(&Received) -> Respond + Send + Sync + 'static) {
        *self.handler.write().unwrap() = Arc::new(handler);
    }

    /// The requests that were answered with 200, in that order.
    pub fn accepted(&self) -> Vec<Received> {
        self.accepted.lock().unwrap().clone()
    }
}

fn read_request(reader: &mut impl BufRead) -> Option<Received> {
    let head: Vec<_> =
        reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let mut words = head.first()?.split(' ').map(str::to_owned);
    let headers = head[1..].iter().filter_map(|line| line.split_once(':'));
    let headers: BTreeMap<_, _> =
        headers.map(|(name, value)| (name.to_lowercase(), value.trim().to_owned())).collect();
    let mut body =
        vec![0; headers.get("content-length").map_or(Some(0), |text| text.parse().ok())?];
    reader.read_exact(&mut body).ok()?;
    Some(Received {
        method: words.next()?,
        target: words.next()?,
        headers,
        body,
        at: Instant::now(),
    })
}

fn serve(
    mut socket: &TcpStream,
    handler: &RwLock<Handler>,
    accepted: &Mutex<Vec<Received>>,
) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut reader = BufReader::new(socket);
    while let Some(request) = read_request(&mut reader) {
        let handler = Arc::clone(&handler.read().unwrap());
        let (status, header, body) = match handler(&request) {
            Respond::Status(status) => (status, String::new(), String::new()),
            Respond::With(status, header, body) => (status, header + "\r\n", body),
            Respond::Endless(status, text) => {
                write!(socket, "HTTP/1.1 {status} Test\r\n\r\n")?;
                loop {
                    socket.write_all(text.as_bytes())?;
                }
            }
            Respond::Never => return reader.read_to_end(&mut Vec::new()).map(drop),
        };
        if status == 200 {
            accepted.lock().unwrap().push(request);
        }
        let length = body.len();
        socket.write_all(
            format!("HTTP/1.1 {status} Test\r\n{header}Content-Length: {length}\r\n\r\n{body}")
                .as_bytes(),
        )?;
    }
    Ok(())
}
