//! Apicurio Registry, behind an HTTP front that counts a worker's requests and can fail them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use serde_json::{Value, json};

use crate::process::free_port;
use crate::{Process, Reply, request, required_env, wait_until};

const API: &str = "/apis/ccompat/v6";

/// How the front handles a request.
#[derive(Clone, Copy, Default)]
pub enum Mood {
    #[default]
    Willing,
    /// Closes the connection.
    Down,
    /// Never responds.
    Silent,
    /// Responds with this status and body.
    Refusing(u16, &'static str),
    /// Forwards only requests with this `Authorization` header.
    Guarded(&'static str),
}

/// A schema registry. Concurrent tests share one server, so each test needs its own subjects.
pub struct Registry {
    /// The URL of the front.
    pub url: String,
    /// A URL that always works, and whose requests are not counted.
    pub direct_url: String,
    state: State,
    server: Arc<Server>,
}

/// A front's mode, and the number of requests that it has received.
type State = Arc<Mutex<(Mood, usize)>>;

struct Server {
    /// Locked for each request, because Apicurio's embedded database deadlocks on concurrent
    /// registrations.
    address: Mutex<String>,
    _process: Process,
}

impl Server {
    fn shared() -> Arc<Self> {
        static RUNNING: Mutex<Weak<Server>> = Mutex::new(Weak::new());
        let mut running = RUNNING.lock().unwrap();
        let server = running.upgrade().unwrap_or_else(|| Arc::new(Self::start()));
        *running = Arc::downgrade(&server);
        server
    }

    fn start() -> Self {
        let (port, mut java) = (free_port(), Command::new("java"));
        java.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx256m"]);
        java.args(["-Dquarkus.http.host=127.0.0.1", &format!("-Dquarkus.http.port={port}")]);
        java.args(["-jar", &format!("{}/registry/runner.jar", required_env("SHARDGATE_SERVERS"))]);
        let (address, process) =
            (format!("127.0.0.1:{port}"), Process::start(java.stdout(Stdio::null())));
        wait_until("Apicurio is up", || {
            TcpStream::connect(&address).is_ok()
                && request(&address, "GET", &format!("{API}/subjects"), &[], "").code == 200
        });
        Self { address: address.into(), _process: process }
    }

    fn ask(&self, method: &str, path: &str, body: &str) -> Reply {
        request(&self.address.lock().unwrap(), method, path, &[], body)
    }

    /// Starts a front, and returns its URL.
    fn front(self: &Arc<Self>, state: State) -> String {
        let (listener, server) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::downgrade(self));
        let url = format!("http://{}{API}", listener.local_addr().unwrap());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (mut state, server) = (state.lock().unwrap(), server.clone());
                state.1 += 1;
                let mood = state.0;
                thread::spawn(move || serve(&client, mood, &server));
            }
        });
        url
    }
}

impl Registry {
    pub fn start() -> Self {
        let (server, state) = (Server::shared(), State::default());
        let (url, direct_url) = (server.front(Arc::clone(&state)), server.front(State::default()));
        Self { url, direct_url, state, server }
    }

    pub fn set(&self, mood: Mood) {
        self.state.lock().unwrap().0 = mood;
    }

    /// The number of requests that the front has received.
    pub fn requests(&self) -> usize {
        self.state.lock().unwrap().1
    }

    /// Adds a version to the subject, and returns its id.
    pub fn register(&self, subject: &str, schema: &Value) -> u32 {
        let path = format!("{API}/subjects/{subject}/versions");
        let reply =
            self.server.ask("POST", &path, &json!({ "schema": schema.to_string() }).to_string());
        reply.json()["id"].as_u64().unwrap_or_else(|| panic!("{}", reply.text)) as u32
    }
}

fn serve(mut client: &TcpStream, mood: Mood, server: &Weak<Server>) -> Option<()> {
    let mut reader = BufReader::new(client);
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| {
        let mut headers = head.iter().filter_map(|line| line.split_once(": "));
        headers.find(|(given, _)| given.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    };
    let mut body = vec![0; header("content-length").map_or(0, |text| text.parse().unwrap())];
    reader.read_exact(&mut body).ok()?;
    let (code, answer) = match mood {
        Mood::Down => return None,
        Mood::Silent => return reader.read(&mut [0]).ok().map(drop),
        Mood::Refusing(code, answer) => (code, answer.into()),
        Mood::Guarded(login) if header("authorization") != Some(login) => {
            (401, json!({ "message": format!("{head:?} is refused") }).to_string())
        }
        Mood::Willing | Mood::Guarded(_) => {
            let mut words = head.first()?.split(' ');
            let body = str::from_utf8(&body).ok()?;
            let reply = server.upgrade()?.ask(words.next()?, words.next()?, body);
            (reply.code, reply.text)
        }
    };
    write!(
        client,
        "HTTP/1.1 {code} -\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{answer}",
        answer.len()
    )
    .ok()
}
