//! Ids in headers, `normalize` and OAuth. Apicurio has none of them, so the test plays the registry.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use serde_json::json;
use shardgate_test_rig::{Isolation, PASSWORD, TokenEndpoint};

use crate::rig;

const GUID: &str = "30313233-3435-3637-3839-616263646566";
const SCHEMA: &str =
    "syntax = \"proto3\"; package shop; message Other {} message Note { string text = 1; }";

/// Serves one schema, and only to requests with a token and Confluent Cloud's headers.
fn start_registry() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut reader = BufReader::new(&client);
            let head: Vec<_> = reader
                .by_ref()
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let length =
                head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            reader.read_exact(&mut vec![0; length.unwrap_or(0)]).unwrap();
            let required = [
                "authorization: Bearer ey",
                "target-sr-cluster: lsrc-1",
                "confluent-identity-pool-id: pool-1",
            ];
            let known = [
                "POST /subjects/shop.Note?normalize=true ".into(),
                format!("GET /schemas/guids/{GUID}"),
            ];
            let status = match required
                .iter()
                .all(|header| head.iter().any(|line| line.starts_with(header)))
            {
                true if known.iter().any(|request| head[0].starts_with(request)) => 200,
                true => 404,
                false => 401,
            };
            let body = json!({ "id": 1, "guid": GUID, "schemaType": "PROTOBUF", "schema": SCHEMA })
                .to_string();
            let _ = write!(
                client,
                "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    url
}

#[test]
fn an_id_travels_in_a_header_with_a_registry_that_takes_oauth() {
    let (tokens, mut encoding, mut decoding) =
        (TokenEndpoint::start(Duration::from_mins(10)), rig(1), rig(1));
    let auth = json!({
        "token_endpoint": tokens.url, "client_id": "app", "client_secret": PASSWORD, "scope": "kafka",
        "logical_cluster": "lsrc-1", "identity_pool_id": "pool-1",
    });
    let registry = json!({ "url": start_registry(), "auth": auth, "normalize": true });
    encoding.kinesis.stream(|stream| stream.put("key", &br#"{"text":"a"}"#[..]));
    encoding.pipeline["transforms"] = json!([{
        "type": "encode", "registry": registry, "format": "protobuf", "schema": SCHEMA, "message": "Note",
        "subject": "{record}", "id_in": "header",
    }]);
    let _encoder = encoding.start();
    let message = encoding.tail(Isolation::Committed).wait_for(1)[0].clone();
    // The version 1, the GUID, and a list of one message index.
    assert_eq!(message.header("__value_schema_id"), Some("\u{1}0123456789abcdef\u{2}\u{2}"));
    assert_eq!(message.value, "\n\u{1}a");

    decoding.pipeline["source"] =
        json!({ "type": "kafka", "brokers": decoding.kafka.brokers, "topics": [encoding.name] });
    decoding.pipeline["transforms"] = json!([{ "type": "decode", "registry": registry }]);
    let _decoder = decoding.start();
    let message = decoding.tail(Isolation::Committed).wait_for(1)[0].clone();
    assert_eq!((&*message.value, message.header("__value_schema_id")), (r#"{"text":"a"}"#, None));
    assert_eq!(tokens.issued(), 2);
}
