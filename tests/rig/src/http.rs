//! A minimal HTTP client, which gives a test control over the exact bytes.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::WAIT_TIMEOUT;

pub struct Reply {
    pub code: u16,
    pub head: String,
    pub text: String,
    pub body: Vec<u8>,
}

impl Reply {
    /// Parses the body. Returns null if the body is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_default()
    }
}

/// Sends a request. Each item of `headers` is a whole line, and is sent before the default headers.
pub fn request(address: &str, method: &str, path: &str, headers: &[&str], body: &str) -> Reply {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    let headers: String = headers.iter().map(|line| format!("{line}\r\n")).collect();
    let mut usual = format!("Host: {address}\r\nContent-Length: {}", body.len());
    if !headers.contains("Content-Type:") {
        usual += "\r\nContent-Type: application/json";
    }
    // A server may respond and close the connection before it has read the whole request.
    let _ = socket.write_all(
        format!("{method} {path} HTTP/1.0\r\n{headers}{usual}\r\n\r\n{body}").as_bytes(),
    );
    let mut response = Vec::new();
    let read = socket.read_to_end(&mut response);
    let head_end = response.windows(4).position(|end| end == b"\r\n\r\n");
    let body = response.split_off(head_end.unwrap_or_else(|| panic!("no response: {read:?}")) + 4);
    let (head, text) =
        (String::from_utf8(response).unwrap(), String::from_utf8_lossy(&body).into());
    Reply { code: head[9..12].parse().unwrap(), head: head.to_lowercase(), text, body }
}
