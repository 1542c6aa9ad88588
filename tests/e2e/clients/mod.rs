//! Kafka Connect's clients on our API, and our API beside Kafka Connect's.

use std::process::Command;

use serde_json::{Value, json};
use shardgate_kinesis_fake::{STREAM, Shard};
use shardgate_test_rig::{Connect, request, wait_until};

use crate::rig;

#[test]
fn two_unmodified_clients_drive_a_pipeline_through_its_life() {
    let mut rig = rig(2).clustered();
    let config = rig.without_files();
    rig.worker_file["api"] = json!({ "token": "hunter2" });
    rig.put(100);
    let worker = rig.start();
    worker.wait_until_ready();
    let mut python = Command::new("python3");
    python
        .env("PYTHONPATH", format!("{}/python", std::env::var("SHARDGATE_SERVERS").unwrap()))
        .env("NO_PROXY", "*");
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/clients/life.py"));
    let output = python
        .args([&format!("http://{}", worker.address), "hunter2", &config.to_string()])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // The clients can delete the pipeline before it has delivered all. It goes on from its checkpoints.
    let (login, body) = (["Authorization: Bearer hunter2"], config.to_string());
    assert_eq!(request(&worker.address, "PUT", "/connectors/one/config", &login, &body).code, 201);
    rig.finish(worker);
}

/// The types in `value`. A list stands for its first item, and what a connector defines for itself is left out.
fn shape(value: &Value) -> Value {
    match value {
        Value::Object(fields) if fields.contains_key("connector.class") => {
            json!(["config", fields.values().all(Value::is_string)])
        }
        Value::Object(fields) if fields.contains_key("some") => shape(&fields["some"]),
        Value::Object(fields) => {
            let field = |(name, value): (&String, &Value)| {
                let is_free =
                    ["partition", "offset", "default_value", "group", "value", "last_modified"]
                        .contains(&&**name)
                        && !value["errors"].is_array();
                // Connect asks a task for its version, so it has none while a restart is under way.
                let is_down = name == "version"
                    && (fields.get("state"))
                        .is_some_and(|s| s == "UNASSIGNED" || s == "RESTARTING");
                let value = if is_down && value.is_null() { &json!("") } else { value };
                (name.clone(), if is_free { json!("any") } else { shape(value) })
            };
            fields
                .iter()
                .filter(|(name, _)| {
                    !["health", "managed_by", "shardgate_version", "order"].contains(&&***name)
                })
                .map(field)
                .collect()
        }
        Value::Array(items) => items.iter().take(1).map(shape).collect(),
        Value::String(_) => "string".into(),
        Value::Number(_) => "number".into(),
        Value::Bool(_) => "boolean".into(),
        Value::Null => Value::Null,
    }
}

/// Each request with the status and the shape of its reply.
fn tour(address: &str, config: &Value, offset: &Value) -> Vec<(String, u16, Value)> {
    let mut seen = Vec::new();
    let get = |path: &str| request(address, "GET", path, &[], "").json();
    let wait_for = |state: &str, tasks: usize| {
        wait_until(&format!("{address} is {state}"), || {
            let status = get("/connectors/p/status");
            let all = status["tasks"].as_array().cloned().unwrap_or_default();
            status["connector"]["state"] == state
                && all.len() == tasks
                && all.iter().all(|task| task["state"] == state)
        });
    };
    let mut ask = |line: &str, body: Value| {
        let (method, path) = line.split_once(' ').unwrap();
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let mut reply = request(address, method, path, &[], &body);
        // Connect turns requests away while its workers agree.
        wait_until("no rebalance is under way", || {
            let is_busy = reply.code >= 409
                && ["rebalance", "momentarily"].iter().any(|word| reply.text.contains(word));
            if is_busy {
                reply = request(address, method, path, &[], &body);
            }
            !is_busy
        });
        let mut found = shape(&reply.json());
        // Whether a change's reply lists tasks yet is a matter of timing.
        if method != "GET" && found.get("tasks").is_some() && found.get("config").is_some() {
            found["tasks"] = found["tasks"].is_array().into();
        }
        let class = config["connector.class"].as_str().unwrap();
        seen.push((
            line.replace(class, "CLASS"),
            reply.code,
            json!([found, reply.head.contains("\r\nlocation: ")]),
        ));
    };
    let with = |key: &str, value: &str| {
        let mut changed = config.clone();
        changed[key] = value.into();
        changed
    };
    let (none, class, offsets) =
        (Value::Null, config["connector.class"].as_str().unwrap(), json!({ "offsets": [offset] }));

    for line in [
        "GET /",
        "GET /health",
        "GET /connectors",
        "GET /nothing",
        "DELETE /connectors",
        "GET /connector-plugins",
        "GET /connector-plugins/Nothing/config",
    ] {
        ask(line, none.clone());
    }
    ask(&format!("GET /connector-plugins/{class}/config"), none.clone());
    ask(&format!("PUT /connector-plugins/{class}/config/validate"), with("name", "p"));
    ask(&format!("PUT /connector-plugins/{class}/config/validate"), with("tasks.max", "x"));
    let routes = "GET ,GET /config,GET /status,GET /tasks,GET /tasks/0/status,GET /topics,GET /offsets,POST /restart,POST /tasks/0/restart,PUT /topics/reset";
    let on_p = |route: &str| route.replacen(' ', " /connectors/p", 1);
    for route in routes.split(',').chain([
        "PUT /pause",
        "PUT /resume",
        "PUT /stop",
        "DELETE ",
        "DELETE /offsets",
    ]) {
        ask(&on_p(route), none.clone());
    }
    ask("PATCH /connectors/p/config", json!({ "tasks.max": "1" }));
    ask("POST /connectors", json!({ "name": "p", "config": with("tasks.max", "x") }));
    ask("POST /connectors", json!({ "name": "p", "config": with("name", "q") }));
    ask("POST /connectors", json!({ "name": "p", "config": with("connector.class", "Nothing") }));
    ask("POST /connectors", json!({ "name": "p", "config": config }));
    ask("POST /connectors", json!({ "name": "p", "config": config }));
    wait_for("RUNNING", 1);
    wait_until("a record has passed", || {
        get("/connectors/p/topics")["p"]["topics"][0].is_string()
            && get("/connectors/p/offsets")["offsets"][0].is_object()
    });
    for line in [
        "GET /connectors",
        "GET /connectors?expand=status&expand=info",
        "GET /connectors/p/",
        "GET /connectors/p/tasks/9/status",
        "POST /connectors/p/tasks/9/restart",
    ] {
        ask(line, none.clone());
    }
    for route in routes.split(',').chain([
        "POST /restart?includeTasks=true",
        "POST /restart?onlyFailed=true",
        "DELETE /offsets",
    ]) {
        ask(&on_p(route), none.clone());
        wait_for("RUNNING", 1);
    }
    ask("PATCH /connectors/p/offsets", offsets.clone());
    ask("PUT /connectors/p/config", with("name", "q"));
    ask("PUT /connectors/p/config", with("errors.log.enable", "true"));
    ask("PATCH /connectors/p/config", json!({ "errors.log.enable": null }));
    for (route, state, tasks) in
        [("PUT /pause", "PAUSED", 1), ("PUT /resume", "RUNNING", 1), ("PUT /stop", "STOPPED", 0)]
    {
        ask(&on_p(route), none.clone());
        wait_for(state, tasks);
        ask("GET /connectors/p/status", none.clone());
    }
    ask("PATCH /connectors/p/offsets", json!({ "offsets": [] }));
    ask("PATCH /connectors/p/offsets", offsets);
    ask("DELETE /connectors/p/offsets", none.clone());
    ask("DELETE /connectors/p", none.clone());
    ask("PUT /connectors/q/config", config.clone());
    ask("POST /connectors", json!({ "name": "r", "config": config, "initial_state": "STOPPED" }));
    for (line, body) in [
        ("PUT /admin/loggers/some", json!({ "level": "INFO" })),
        ("GET /admin/loggers", none.clone()),
        ("GET /admin/loggers/root", none.clone()),
        ("GET /admin/loggers/nothing", none),
        ("PUT /admin/loggers/some", json!({ "level": "WARN" })),
        ("PUT /admin/loggers/some?scope=cluster", json!({ "level": "WARN" })),
        ("PUT /admin/loggers/some", json!({ "level": "LOUD" })),
        ("PUT /admin/loggers/some", json!({})),
    ] {
        ask(line, body);
    }
    seen
}

#[test]
fn the_same_requests_get_the_same_codes_and_shapes_from_a_real_kafka_connect() {
    let mut rig = rig(1).clustered();
    let config = rig.without_files();
    let topic = format!("{}-connect", rig.name);
    rig.kafka.create_topic(&topic, 1, &[]);
    let connect = Connect::start(&rig.kafka, rig.folder());
    let theirs = tour(
        &connect.address,
        &json!({ "connector.class": "OneRecord", "topic": topic }),
        &json!({ "partition": { "split": "a" }, "offset": null }),
    );
    drop(connect);

    rig.put(1);
    let worker = rig.start();
    wait_until("it is healthy", || worker.get("/health").0 == 200);
    let ours = tour(
        &worker.address,
        &config,
        &json!({ "partition": { "stream": STREAM, "shard": Shard::id(0) }, "offset": null }),
    );
    let pairs = theirs.iter().zip(&ours).filter(|(theirs, ours)| theirs != ours);
    let differences: Vec<_> = pairs
        .map(|(a, b)| format!("{}\n  Connect {} {}\n  ours    {} {}", a.0, a.1, a.2, b.1, b.2))
        .collect();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
