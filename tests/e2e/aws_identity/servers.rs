//! Loopback servers that play STS, the EKS Pod Identity agent and a forward proxy.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use jiff::Timestamp;

/// So short that a worker asks for new credentials every two seconds.
const LIFE: Duration = Duration::from_secs(4);

/// A server that runs until the tests end, and notes one string for each request.
pub(super) struct Server {
    pub url: String,
    notes: Notes,
}

type Notes = Arc<Mutex<Vec<String>>>;

struct Request {
    socket: TcpStream,
    first_line: String,
    body: String,
}

impl Server {
    /// Grants every role whose ARN does not end in `denied`. Notes the session's name.
    pub(super) fn sts() -> Self {
        Self::start(|request, notes| {
            let field = |name| request.body.split('&').find_map(|pair| pair.strip_prefix(name));
            notes.lock().unwrap().push(field("RoleSessionName=").unwrap().into());
            if field("RoleArn=").unwrap().ends_with("denied") {
                let error = "<Code>AccessDenied</Code><Message>Not authorized</Message>";
                return request.answer(
                    403,
                    &format!("<ErrorResponse><Error>{error}</Error></ErrorResponse>"),
                );
            }
            let (action, expiry) = (field("Action=").unwrap(), Timestamp::now() + LIFE);
            let answer = format!(
                "<{action}Response><{action}Result><Credentials><AccessKeyId>of-role</AccessKeyId>\
                 <SecretAccessKey>hunter2</SecretAccessKey><SessionToken>hunter2</SessionToken>\
                 <Expiration>{expiry:.3}</Expiration></Credentials></{action}Result></{action}Response>"
            );
            request.answer(200, &answer)
        })
    }

    /// Gives new credentials at each request. Notes their access key.
    pub(super) fn pod_identity_agent() -> Self {
        Self::start(|request, notes| {
            let key = format!("key-{}", fastrand::u64(..));
            notes.lock().unwrap().push(key.clone());
            let credentials = serde_json::json!({
                "AccessKeyId": key,
                "SecretAccessKey": "hunter2",
                "Token": "hunter2",
                "Expiration": format!("{:.3}", Timestamp::now() + LIFE),
            });
            request.answer(200, &credentials.to_string())
        })
    }

    /// Opens tunnels to loopback ports. Notes the `HOST:PORT` of each.
    pub(super) fn proxy() -> Self {
        Self::start(|mut request, notes| {
            let target = request.first_line.split(' ').nth(1).unwrap().to_owned();
            assert!(request.first_line.starts_with("CONNECT 127.0.0.1:"), "{}", request.first_line);
            let mut server = TcpStream::connect(&target)?;
            notes.lock().unwrap().push(target);
            request.socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            let (mut from_client, mut to_server) =
                (request.socket.try_clone()?, server.try_clone()?);
            thread::spawn(move || io::copy(&mut from_client, &mut to_server));
            io::copy(&mut server, &mut request.socket).map(drop)
        })
    }

    pub(super) fn notes(&self) -> Vec<String> {
        self.notes.lock().unwrap().clone()
    }

    fn start(serve: fn(Request, &Notes) -> io::Result<()>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server = Self { url, notes: Notes::default() };
        let notes = Arc::clone(&server.notes);
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let notes = Arc::clone(&notes);
                thread::spawn(move || serve(Request::read(socket)?, &notes));
            }
        });
        server
    }
}

impl Request {
    fn read(socket: TcpStream) -> io::Result<Self> {
        let mut reader = BufReader::new(&socket);
        let lines = (&mut reader).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let first_line = head.first().ok_or(io::ErrorKind::UnexpectedEof)?.clone();
        let length =
            head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = String::new();
        reader.take(length.unwrap_or(0)).read_to_string(&mut body)?;
        Ok(Self { socket, first_line, body })
    }

    fn answer(&self, status: u16, body: &str) -> io::Result<()> {
        let head =
            format!("HTTP/1.1 {status} -\r\ncontent-length: {}\r\nconnection: close", body.len());
        (&self.socket).write_all(format!("{head}\r\n\r\n{body}").as_bytes())
    }
}
