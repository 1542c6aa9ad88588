//! Apicurio Registry, behind a front that counts a worker's requests and can fail them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use serde_json::{Value, json};

use crate::process::free_port;
use crate::{Process, request, required_env, wait_until};

const API: &str = "/apis/ccompat/v6";

/// What the front does with a request.
#[derive(Clone, Copy, Default)]
pub enum Mood {
    #[default]
    Willing,
    /// It hangs up.
    Down,
    /// It never answers.
    Silent,
    /// It answers with this status and body.
    Refusing(u16, &'static str),
    /// It passes only requests with this `Authorization`.
    Guarded(&'static str),
}

/// Tests that run at one time share a server, so each needs subjects of its own.
pub struct Registry {
    /// The front's.
    pub url: String,
    /// The server's own.
    pub direct_url: String,
    state: Arc<Mutex<(Mood, usize)>>,
    server: Arc<Server>,
}

struct Server {
    address: String,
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
        java.env("REGISTRY_DATASOURCE_URL", "jdbc:h2:mem:registry;LOCK_TIMEOUT=60000");
        java.args(["-jar", &format!("{}/registry/runner.jar", required_env("SHARDGATE_SERVERS"))]);
        let (address, process) =
            (format!("127.0.0.1:{port}"), Process::start(java.stdout(Stdio::null())));
        wait_until("Apicurio is up", || {
            TcpStream::connect(&address).is_ok()
                && request(&address, "GET", &format!("{API}/subjects"), &[], "").code == 200
        });
        let server = Self { address, _process: process };
        // The first registration creates its counters, and two at once collide there.
        server.register("first", &json!("null"));
        server
    }

    fn register(&self, subject: &str, schema: &Value) -> u32 {
        let path = format!("{API}/subjects/{subject}/versions");
        let body = json!({ "schema": schema.to_string() }).to_string();
        let reply = request(&self.address, "POST", &path, &[], &body);
        reply.json()["id"].as_u64().unwrap_or_else(|| panic!("{}", reply.text)) as u32
    }
}

impl Registry {
    pub fn start() -> Self {
        let (server, listener) = (Server::shared(), TcpListener::bind("127.0.0.1:0").unwrap());
        let url = format!("http://{}{API}", listener.local_addr().unwrap());
        let (backend, state) = (server.address.clone(), Arc::<Mutex<(Mood, usize)>>::default());
        let registry = Self {
            url,
            direct_url: format!("http://{backend}{API}"),
            state: Arc::clone(&state),
            server,
        };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (mut state, backend) = (state.lock().unwrap(), backend.clone());
                state.1 += 1;
                let mood = state.0;
                thread::spawn(move || serve(&client, mood, &backend));
            }
        });
        registry
    }

    pub fn set(&self, mood: Mood) {
        self.state.lock().unwrap().0 = mood;
    }

    /// How many the front has had.
    pub fn requests(&self) -> usize {
        self.state.lock().unwrap().1
    }

    /// Adds a version to the subject, and returns its id.
    pub fn register(&self, subject: &str, schema: &Value) -> u32 {
        self.server.register(subject, schema)
    }
}

fn serve(mut client: &TcpStream, mood: Mood, backend: &str) -> Option<()> {
    let mut reader = BufReader::new(client);
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
    let mut body = vec![0; header("content-length: ").map_or(0, |text| text.parse().unwrap())];
    reader.read_exact(&mut body).ok()?;
    let (code, answer) = match mood {
        Mood::Down => return None,
        Mood::Silent => return reader.read(&mut [0]).ok().map(drop),
        Mood::Refusing(code, answer) => (code, answer.into()),
        Mood::Guarded(login) if header("authorization: ") != Some(login) => {
            (401, json!({ "message": format!("{head:?} is refused") }).to_string())
        }
        Mood::Willing | Mood::Guarded(_) => {
            let mut words = head.first()?.split(' ');
            let body = str::from_utf8(&body).ok()?;
            let reply = request(backend, words.next()?, words.next()?, &[], body);
            (reply.code, reply.text)
        }
    };
    write!(client, "HTTP/1.1 {code} -\r\nContent-Length: {}\r\n\r\n{answer}", answer.len()).ok()
}
