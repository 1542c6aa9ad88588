//! A loopback TCP proxy that can inject network faults and record what its clients send.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

/// The API key of Kafka's EndTxn request.
pub const END_TXN: u8 = 26;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Link {
    #[default]
    Clear,
    /// Each chunk of data is delayed by this long.
    Slow(Duration),
    /// No data passes. Data that was sent arrives later, even if its sender has given up by then.
    Stalled,
    /// Requests arrive, but responses do not. Such a connection is cut once the link changes.
    Deaf,
    /// Cuts each connection that carries this text, in either direction. An empty text matches
    /// everything.
    CutAt(&'static str),
}

/// What happens to a request that [`Proxy::keep_next`] captures.
#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    /// The request is withheld and its connection is cut, so the client sends the request again.
    Original,
    /// The request passes, and the proxy keeps a copy that the client cannot know about. TCP never
    /// does this.
    Copy,
}

/// Forwards connections to a backend until the process ends.
#[derive(Clone)]
pub struct Proxy {
    pub address: String,
    forwarder: Arc<Forwarder>,
}

/// A [`Proxy`] that records what its clients send.
pub struct Tap {
    pub address: String,
    proxy: Proxy,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Plain,
    /// Forwards the clients' data one Kafka request at a time.
    Kafka,
    /// Keeps a copy of the clients' data.
    Recording,
}

/// Moves the data of all connections. The proxy's threads share it.
struct Forwarder {
    backend: Mutex<String>,
    mode: Mode,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    link: Link,
    clients: BTreeMap<usize, Arc<TcpStream>>,
    wanted: Option<(u8, Keep)>,
    kept: Option<Vec<u8>>,
    connection_times: Vec<Instant>,
    reply_bytes: usize,
    /// What each client has sent, by connection number. Only for [`Mode::Recording`].
    sent: BTreeMap<usize, Vec<u8>>,
}

impl Proxy {
    pub fn start(backend: &str) -> Self {
        Self::listen(backend, Mode::Plain)
    }

    /// Starts a proxy that splits the clients' data into Kafka requests.
    pub fn for_kafka(backend: &str) -> Self {
        Self::listen(backend, Mode::Kafka)
    }

    fn listen(backend: &str, mode: Mode) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let forwarder = Arc::new(Forwarder {
            backend: Mutex::new(backend.into()),
            mode,
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        let address = listener.local_addr().unwrap().to_string();
        let proxy = Self { address, forwarder: Arc::clone(&forwarder) };
        thread::spawn(move || {
            for (number, client) in listener.incoming().flatten().enumerate() {
                forwarder.state.lock().unwrap().connection_times.push(Instant::now());
                let forwarder = Arc::clone(&forwarder);
                thread::spawn(move || forwarder.serve(number, client.into()));
            }
        });
        proxy
    }

    pub fn set(&self, link: Link) {
        self.forwarder.state.lock().unwrap().link = link;
        self.forwarder.changed.notify_all();
    }

    /// Sends new connections to another backend, as if a DNS name had moved to another server.
    pub fn redirect(&self, backend: &str) {
        *self.forwarder.backend.lock().unwrap() = backend.into();
    }

    /// When each connection so far was opened.
    pub fn connection_times(&self) -> Vec<Instant> {
        self.forwarder.state.lock().unwrap().connection_times.clone()
    }

    /// The number of bytes that the backend has sent so far.
    pub fn reply_bytes(&self) -> usize {
        self.forwarder.state.lock().unwrap().reply_bytes
    }

    /// Waits until `condition` holds. The timeout restarts each time the backend has sent another
    /// 50 MiB.
    #[track_caller]
    pub fn wait_while_replies_flow(&self, mut condition: impl FnMut() -> bool) {
        while !condition() {
            let goal = self.reply_bytes() + (50 << 20);
            crate::wait_until("the work ends or advances", || {
                condition() || self.reply_bytes() > goal
            });
        }
    }

    /// Cuts the connections that are open now.
    pub fn cut(&self) {
        let state = self.forwarder.state.lock().unwrap();
        state.clients.values().for_each(|client| drop(client.shutdown(Shutdown::Both)));
    }

    /// Captures the next Kafka request with this API key.
    pub fn keep_next(&self, key: u8, keep: Keep) {
        self.forwarder.state.lock().unwrap().wanted = Some((key, keep));
    }

    pub fn has_kept(&self) -> bool {
        self.forwarder.state.lock().unwrap().kept.is_some()
    }

    /// Delivers the captured request, if there is one. Returns the broker's response, if the broker
    /// sends one.
    pub fn release(&self) -> Option<Vec<u8>> {
        let request = {
            let state = &mut *self.forwarder.state.lock().unwrap();
            state.wanted = None;
            state.kept.take()?
        };
        let mut server = self.forwarder.connect().ok()?;
        server.set_read_timeout(Some(Duration::from_secs(5))).ok()?;
        server.write_all(&request).and_then(|()| read_frame(&server)).ok()
    }
}

impl Tap {
    /// Forwards to the loopback address `backend`, until the process ends.
    pub fn start(backend: &str) -> Self {
        let proxy = Proxy::listen(backend, Mode::Recording);
        Self { address: proxy.address.clone(), proxy }
    }

    /// What each connection has sent so far.
    pub fn sent(&self) -> Vec<String> {
        let state = self.proxy.forwarder.state.lock().unwrap();
        state.sent.values().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect()
    }
}

impl Forwarder {
    fn connect(&self) -> io::Result<TcpStream> {
        let backend = self.backend.lock().unwrap().clone();
        TcpStream::connect(backend)
    }

    fn serve(&self, number: usize, client: Arc<TcpStream>) -> io::Result<()> {
        let server = self.connect()?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        self.state.lock().unwrap().clients.insert(number, Arc::clone(&client));
        let carry = |from: &TcpStream, to: &TcpStream, is_reply| {
            let _ = self.carry(number, from, to, is_reply);
            // Close the other direction too.
            to.shutdown(Shutdown::Both)
        };
        let _ = thread::scope(|scope| {
            scope.spawn(|| carry(&server, &client, true));
            carry(&client, &server, false)
        });
        self.state.lock().unwrap().clients.remove(&number);
        Ok(())
    }

    fn carry(
        &self,
        number: usize,
        mut from: &TcpStream,
        mut to: &TcpStream,
        is_reply: bool,
    ) -> io::Result<()> {
        let (is_request_to_kafka, mut chunk) = (self.mode == Mode::Kafka && !is_reply, Vec::new());
        let mut buffer = vec![0; 64 << 10];
        loop {
            if is_request_to_kafka {
                chunk = read_frame(from)?;
            } else {
                let length = from.read(&mut buffer)?;
                buffer[..length].clone_into(&mut chunk);
            }
            let state = self.state.lock().unwrap();
            let mut state = self.changed.wait_while(state, |s| s.link == Link::Stalled).unwrap();
            state.reply_bytes += if is_reply { chunk.len() } else { 0 };
            if self.mode == Mode::Recording && !is_reply {
                state.sent.entry(number).or_default().extend_from_slice(&chunk);
            }
            let is_wanted = |(key, _): &mut _| is_request_to_kafka && chunk.get(5) == Some(key);
            if let Some((_, keep)) = state.wanted.take_if(is_wanted) {
                state.kept = Some(chunk.clone());
                if keep == Keep::Original {
                    return Ok(());
                }
            }
            match state.link {
                _ if chunk.is_empty() => return Ok(()),
                Link::CutAt(text) if String::from_utf8_lossy(&chunk).contains(text) => {
                    return Ok(());
                }
                Link::Deaf if is_reply => {
                    drop(self.changed.wait_while(state, |state| state.link == Link::Deaf));
                    return Ok(());
                }
                Link::Slow(delay) => {
                    drop(state);
                    thread::sleep(delay);
                }
                _ => drop(state),
            }
            to.write_all(&chunk)?;
        }
    }
}

/// Reads one Kafka frame, including its four length bytes.
fn read_frame(mut from: &TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let mut frame = length.to_vec();
    frame.resize(4 + u32::from_be_bytes(length) as usize, 0);
    from.read_exact(&mut frame[4..]).map(|()| frame)
}
