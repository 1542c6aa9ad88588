//! What the API refuses, and what it keeps to itself.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};
use shardgate_test_rig::{Isolation, Worker, request, wait_until};

use crate::rig;

/// The status and message of a PUT of `config` with `changes`.
fn put(worker: &Worker, config: &Value, changes: Value) -> (u16, String) {
    let mut config = config.clone();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let (code, body) = worker.call("PUT", "/connectors/p/config", &config);
    (code, body["message"].as_str().unwrap_or_default().to_owned())
}

#[test]
fn bad_requests_get_connect_s_form_of_error_with_the_cause() {
    let mut rig = rig(1);
    let config = rig.without_files();
    let worker = rig.start();
    worker.wait_until_ready();
    let named = |name: &str| json!({ "name": name, "config": config }).to_string();
    for (method, path, body, code, cause) in [
        ("POST", "/connectors", "{".to_owned(), 400, "not JSON"),
        ("POST", "/connectors", "[".repeat(100_000), 400, "recursion limit"),
        ("POST", "/connectors", "[]".into(), 400, "Expected"),
        ("POST", "/connectors", " ".repeat(300_000), 413, "256KiB"),
        (
            "POST",
            "/connectors",
            r#"{"name":"p","config":{"source":{}}}"#.into(),
            400,
            "a config is flat",
        ),
        ("POST", "/connectors", named("../a b\n"), 400, "1 to 100 letters"),
        ("POST", "/connectors", named(&"x".repeat(101)), 400, "1 to 100 letters"),
        ("PUT", "/connectors/a%2Fb/config", config.to_string(), 400, "1 to 100 letters"),
        ("GET", "/connectors/%FF", String::new(), 400, "Bad Request"),
        ("GET", "/connectors/%22%5D%0A", String::new(), 404, "not found"),
        ("GET", "/connectors/p/tasks/x/status", String::new(), 404, "not found"),
        ("GET", "/nothing", String::new(), 404, "Not Found"),
        ("DELETE", "/connectors", String::new(), 405, "Not Allowed"),
    ] {
        let reply = request(&worker.address, method, path, &[], &body);
        let error = reply.json();
        assert!(
            reply.code == code
                && error["error_code"] == code
                && error["message"].to_string().contains(cause),
            "{path}: {}",
            reply.text
        );
    }
    for (changes, cause) in [
        (json!({ "tasks.max": "0" }), "tasks.max: must be from 1 to 256"),
        (json!({ "strat": "latest" }), "strat: unknown key; did you mean `start`?"),
        (json!({ "connector.class": "FtpSink" }), "connector.class: no such connector"),
        (json!({ "source.stream.x": "1" }), "another key sets this too"),
        (json!({ "a.".repeat(5000): "1" }), "more than 16 parts"),
        (json!({ "transforms": "a,".repeat(65) }), "transforms: may have up to 64 items"),
        (json!({ "errors.tolerance": "all" }), "no record is skipped without a trace"),
        (json!({ "transforms.a.type": "jq" }), "unless its alias is listed"),
        (
            json!({ "transforms": "a", "transforms.a.type": "jq", "transforms.a.value": "(" }),
            "transforms.a.value: invalid jq",
        ),
        (json!({ "topic": format!("{}.pipelines", rig.cluster) }), "topic: this is the name of"),
    ] {
        let (code, message) = put(&worker, &config, changes);
        assert!(code == 400 && message.contains(cause), "{message}");
    }
    assert_eq!(worker.call("GET", "/connectors", &Value::Null), (200, json!([])));

    let head = "POST /connectors HTTP/1.0\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{";
    let unfinished = [(); 140].map(|()| TcpStream::connect(&worker.address).unwrap());
    unfinished.iter().for_each(|mut socket| socket.write_all(head.as_bytes()).unwrap());
    wait_until("further requests are refused", || worker.get("/connectors").0 == 429);
    assert_eq!(["/health", "/readyz"].map(|path| worker.get(path).0), [200; 2]);
    drop(unfinished);
    wait_until("requests are taken again", || worker.get("/connectors").0 == 200);

    let mut silent = [(); 300].map(|()| TcpStream::connect(&worker.address).unwrap());
    assert_eq!(worker.get("/healthz").0, 200);
    assert!(silent[0].read_to_end(&mut Vec::new()).is_ok());
}

#[test]
fn only_the_token_opens_the_api_and_without_one_no_other_site_reaches_it() {
    let mut rig = rig(1);
    let open = rig.start();
    rig.worker_file["api"] = json!({ "token": "hunter2" });
    let locked = rig.start();
    rig.worker_file["api"] = json!({ "insecure": true });
    let insecure = rig.start();
    for (worker, path, header, code) in [
        (&insecure, "/", "Host: worker.example", 200),
        (&locked, "/", "X: y", 401),
        (&locked, "/nothing", "X: y", 401),
        (&locked, "/", "Authorization: Bearer hunter", 401),
        (&locked, "/", "Authorization: Bearer hunter2", 200),
        (&locked, "/", "Authorization: Basic YW55Omh1bnRlcjI=", 200),
        (&locked, "/metrics", "X: y", 200),
        (&open, "/", "X: y", 200),
        (&open, "/", "Host: rebound.example", 403),
        (&open, "/", "Origin: https://other.example", 403),
    ] {
        assert_eq!(
            request(&worker.address, "GET", path, &[header], "").code,
            code,
            "{path} {header}"
        );
    }
}

#[test]
fn a_definition_from_the_api_reads_only_the_variables_and_files_that_are_allowed() {
    let mut rig = rig(1);
    let config = rig.without_files();
    rig.worker_file["api"] =
        json!({ "allowed_variables": ["APP_*", "SHARDGATE_*"], "allowed_files": ["secrets"] });
    rig.worker_file["connections"] = json!({ "main": { "brokers": rig.kafka.brokers } });
    fs::create_dir(rig.folder().join("secrets")).unwrap();
    fs::write(rig.folder().join("secrets/stream"), shardgate_kinesis_fake::STREAM).unwrap();
    fs::write(rig.folder().join("private"), "hunter2").unwrap();
    std::os::unix::fs::symlink("../private", rig.folder().join("secrets/link")).unwrap();
    let worker = rig.start_with(&[("PRIVATE", "hunter2"), ("APP_SECRET", "hunter2")]);
    worker.wait_until_ready();

    let own = |key: &str, value: &str| json!({ "sink.brokers": "127.0.0.1:1", key: value });
    let network = |kind: &str, key: &str, value: &str| json!({ "topic": null, "sink.type": kind, "sink.url": "https://127.0.0.1:1", key: value });
    for (changes, cause) in [
        (json!({ "source.stream": "${PRIVATE}" }), "`api.allowed_variables`"),
        (json!({ "source.stream": "${env:PRIVATE:-x}" }), "`api.allowed_variables`"),
        (json!({ "source.stream": "${SHARDGATE_API_TOKEN}" }), "`api.allowed_variables`"),
        (json!({ "source.stream": "${file:private}" }), "`api.allowed_files`"),
        (json!({ "source.stream": "${file:missing}" }), "`api.allowed_files`"),
        (json!({ "source.stream": "${file:secrets/../private}" }), "`api.allowed_files`"),
        (json!({ "source.stream": "${file:secrets/link}" }), "`api.allowed_files`"),
        (own("sink.auth.token_file", "private"), "`api.allowed_files`"),
        (own("sink.tls.ca_file", "${APP_SECRET}"), "`api.allowed_files`"),
        (own("sink.properties.ssl.ca.location", "private"), "names a file"),
        (
            json!({ "sink.connection": "main", "sink.brokers": "127.0.0.1:1" }),
            "could send elsewhere",
        ),
        (json!({ "sink.properties.security.protocol": "plaintext" }), "could send elsewhere"),
        (json!({ "topic": "${APP_SECRET}" }), "only in the keys that connect"),
        (network("http", "sink.headers.X-Key", "${PRIVATE}"), "`api.allowed_variables`"),
        (network("http", "sink.tls.ca_file", "private"), "`api.allowed_files`"),
        (network("opensearch", "sink.api_key", "${file:private}"), "`api.allowed_files`"),
        (network("opensearch", "sink.index", "${APP_SECRET}"), "only in the keys that connect"),
        (
            json!({ "transforms": "a", "transforms.a.type": "jq", "transforms.a.value": "\"${APP_SECRET}\"" }),
            "only in the keys that connect",
        ),
    ] {
        let (code, message) = put(&worker, &config, changes);
        assert!(
            code == 400 && message.contains(cause) && !message.contains("hunter2"),
            "{message}"
        );
    }
    assert_eq!(
        put(
            &worker,
            &config,
            json!({ "source.stream": "${file:secrets/stream}", "sink.connection": "main" })
        )
        .0,
        201
    );
    rig.put(10);
    rig.finish(worker);
}

#[test]
fn no_reply_or_topic_holds_an_expanded_secret_and_a_mask_keeps_a_literal_one() {
    let mut rig = rig(1);
    let config = rig.without_files();
    rig.worker_file["api"] = json!({ "allowed_variables": "SECRET" });
    let worker = rig.start_with(&[("SECRET", "hunter2")]);
    worker.wait_until_ready();
    let literal = "sink.properties.ssl.key.password";
    let changes = json!({ "source.stream": "${SECRET}", "sink.brokers": rig.kafka.brokers, literal: "swordfish" });
    assert_eq!(put(&worker, &config, changes).0, 201);
    wait_until("the status names the stream by its variable", || {
        worker.status("p")["tasks"][0]["trace"].to_string().contains("${SECRET}")
    });

    let mut shown = worker.call("GET", "/connectors/p/config", &Value::Null).1;
    assert_eq!(
        (&shown[literal], &shown["source.stream"]),
        (&json!("[hidden]"), &json!("${SECRET}"))
    );
    shown["tasks.max"] = json!("2");
    let replies = [
        worker.call("PUT", "/connectors/p/config", &shown),
        worker.call("GET", "/connectors?expand=status&expand=info", &Value::Null),
        worker.call("GET", "/connectors/p/tasks", &Value::Null),
        worker.call("PUT", "/connector-plugins/kinesis/config/validate", &shown),
    ];
    for (code, body) in replies {
        assert!(
            code == 200
                && !["hunter2", "swordfish"].iter().any(|secret| body.to_string().contains(secret)),
            "{body}"
        );
    }
    let topic =
        |name: &str| rig.kafka.read(&format!("{}.{name}", rig.cluster), Isolation::Committed);
    let newest = topic("pipelines")
        .into_iter()
        .rfind(|message| message.key.contains("definition"))
        .unwrap()
        .value;
    assert!(newest.contains("swordfish") && newest.contains(r#""tasks.max":"2""#));
    assert!(
        ["pipelines", "status", "p.checkpoints"]
            .into_iter()
            .flat_map(topic)
            .all(|message| !message.value.contains("hunter2"))
    );
    assert!(
        worker.log().contains("a secret that is written out")
            && !worker.log().contains("swordfish")
    );
}
