//! One call for each connector runs its conformance suite.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use shardgate_api::{Record, Registry};
use shardgate_testkit::{
    Failure, Fault, check_sink, check_sink_faults, check_source, check_transform, json,
};

#[test]
fn the_source_conforms() -> Result<(), Failure> {
    let registry = Registry::default().source::<crate::dice::Dice>();
    check_source(&registry, json!({ "type": "dice", "throws": 10, "every": "1ms" }), 10)
}

#[test]
fn the_transform_conforms() -> Result<(), Failure> {
    let registry = Registry::default().transform::<crate::tally::Tally>();
    let samples = ["a", "b", "a", "a", "b"].map(|key| Record::new(Some(key.into()), None));
    check_transform(&registry, json!({ "type": "tally", "keep_every": 2 }), &samples)
}

#[test]
fn the_sink_conforms() -> Result<(), Failure> {
    let registry = Registry::default().sink::<crate::csv::Csv>();
    let file = tempfile::NamedTempFile::new().unwrap();
    let visible = || std::fs::read_to_string(&file).unwrap();
    check_sink(&registry, json!({ "type": "csv", "path": file.path() }), visible)
}

/// What a stand-in for Splunk has received, and the fault for its next request.
type Collector = Arc<Mutex<(String, Option<Fault>)>>;

fn serve(mut socket: &TcpStream, collector: &Collector) -> std::io::Result<()> {
    let mut reader = BufReader::new(socket);
    let head = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let length = head.filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).last();
    let mut body = String::new();
    reader.take(length.unwrap_or(0)).read_to_string(&mut body)?;
    let (received, fault) = &mut *collector.lock().unwrap();
    let (status, stored) = match fault.take() {
        Some(Fault::Throttling) => (429, 0),
        Some(Fault::PartialFailure) => (503, body.len() / 2),
        None => (200, body.len()),
    };
    received.push_str(&body[..stored]);
    write!(socket, "HTTP/1.1 {status} \r\nconnection: close\r\n\r\n")
}

#[test]
fn the_network_sink_conforms() -> Result<(), Failure> {
    let (listener, collector) = (TcpListener::bind("127.0.0.1:0").unwrap(), Collector::default());
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let shared = Arc::clone(&collector);
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|socket| drop(serve(&socket, &shared)))
    });

    let registry = Registry::default().sink::<crate::splunk::Splunk>();
    let section = json!({ "type": "splunk", "url": url });
    let visible = || collector.lock().unwrap().0.clone();
    check_sink(&registry, section.clone(), visible)?;
    check_sink_faults(&registry, section, visible, |fault| {
        collector.lock().unwrap().1 = Some(fault)
    })
}
