//! A registry with contexts, each of which has ids of its own. Apicurio has none, so the test plays the registry.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};
use shardgate_test_rig::{Isolation, Kafka};

use super::note;
use crate::rig;

/// The id 1 has a field `plain` in the default context. In the context `.eu`, where `subject` is, it has
/// a field `linked`, whose type comes from a reference.
fn answer(path: &str, subject: &str) -> Value {
    let record = |name: &str, field: &str, kind: &str| {
        json!({ "type": "record", "name": name, "fields": [{ "name": field, "type": kind }] })
            .to_string()
    };
    match path.split_once('?').unwrap_or((path, "")) {
        ("/schemas/ids/1", query) if query == format!("subject={subject}") => json!({
            "schema": record("Note", "linked", "Part"),
            "references": [{ "name": "Part", "subject": "part", "version": 1 }],
        }),
        ("/schemas/ids/1/versions", _) => {
            json!([{ "subject": format!(":.eu:{subject}"), "version": 1 }])
        }
        ("/schemas/ids/1", _) => json!({ "schema": record("Note", "plain", "string") }),
        ("/subjects/:.eu:part/versions/1", _) => {
            json!({ "id": 2, "schema": record("Part", "right", "string") })
        }
        _ => json!({ "id": 2, "schema": record("Part", "wrong", "string") }),
    }
}

#[test]
fn each_topic_is_decoded_with_the_schemas_of_its_own_context() {
    let (mut rig, kafka) = (rig(1), Kafka::shared());
    let (plain, linked) = (rig.read_from_kafka(&kafka, 1), format!("{}.linked", rig.name));
    kafka.create_topic(&linked, 1, &[]);
    let (listener, subject) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), format!("{linked}-value"));
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let body = answer(head[0].split(' ').nth(1).unwrap(), &subject).to_string();
            let _ = write!(
                client,
                "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    let record = note(1, "a");
    kafka.send([&plain, &linked].map(|topic| BaseRecord::<(), _>::to(topic).payload(&record)));
    rig.source(json!({ "topics": [plain, linked] }));
    rig.pipeline["transforms"] = json!([{ "type": "decode", "registry": url }]);
    let _worker = rig.start();
    let mut values: Vec<_> = rig
        .tail(Isolation::Committed)
        .wait_for(2)
        .iter()
        .map(|message| message.value.clone())
        .collect();
    values.sort();
    assert_eq!(values, [r#"{"linked":{"right":"a"}}"#, r#"{"plain":"a"}"#]);
}
