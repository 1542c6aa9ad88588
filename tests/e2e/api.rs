//! The REST API at work, and the commands that use it.

use std::process::Command;

use serde_json::{Value, json};
use shardgate_test_rig::{Isolation, request, wait_until};

use crate::{PROGRAM, rig};

#[test]
fn kafka_connect_s_spellings_of_transforms_predicates_and_errors_work() {
    let mut rig = rig(1).clustered();
    let mut config = rig.without_files();
    let (connect, letters) = ("org.apache.kafka.connect.transforms", format!("{}.dlq", rig.name));
    let more = json!({
        "connector.class": "com.example.KinesisSourceConnector",
        "tasks.max": 1,
        "sink.properties.linger.ms": "1",
        "value.converter": "org.apache.kafka.connect.converters.ByteArrayConverter",
        "transforms": "key, id, drop, route, mark",
        "transforms.key.type": format!("{connect}.ValueToKey"),
        "transforms.key.fields": "id",
        "transforms.id.type": format!("{connect}.ExtractField$Key"),
        "transforms.id.field": "id",
        "transforms.id.field.syntax.version": "V2",
        "transforms.drop.type": format!("{connect}.Filter"),
        "transforms.drop.predicate": "ours",
        "transforms.drop.negate": "true",
        "transforms.route.type": format!("{connect}.TimestampRouter"),
        "transforms.route.topic.format": "${topic}-routed",
        "transforms.mark.type": "jq",
        "transforms.mark.headers.a.b": ".id",
        "predicates": "ours",
        "predicates.ours.type": format!("{connect}.predicates.TopicNameMatches"),
        "predicates.ours.pattern": rig.name,
        "errors.tolerance": "all",
        "errors.deadletterqueue.topic.name": letters,
        "errors.log.enable": true,
    });
    config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    ["junk", r#"{"id":"k"}"#]
        .iter()
        .for_each(|value| drop(rig.kinesis.stream(|stream| stream.put("key", value.as_bytes()))));
    let worker = rig.start();
    worker.wait_until_ready();
    let (code, body) =
        worker.call("POST", "/connectors", &json!({ "name": "p", "config": config }));
    assert_eq!(
        (code, &body["config"]["transforms.route.topic.format"]),
        (201, &json!("${topic}-routed")),
        "{body}"
    );

    let routed = format!("{}-routed", rig.name);
    let record = rig.kafka.tail(&routed, Isolation::Committed).wait_for(1)[0].clone();
    assert_eq!((&*record.key, record.header("a.b")), ("k", Some("k")));
    assert_eq!(
        rig.kafka.tail(&letters, Isolation::Committed).wait_for(1)[0]
            .header("shardgate.rejected_by"),
        Some("key")
    );
    wait_until("the topic is listed", || {
        worker.call("GET", "/connectors/p/topics", &Value::Null).1
            == json!({ "p": { "topics": [routed] } })
    });
}

#[test]
fn the_commands_drive_a_pipeline_through_any_worker_and_a_restart_mends_a_failed_task() {
    let mut rig = rig(1).clustered();
    let mut config = rig.without_files();
    rig.worker_file["api"] = json!({ "token": "hunter2" });
    rig.kafka.create_topic(&rig.name, 1, &[("max.message.bytes", "2000")]);
    let workers = [rig.start(), rig.start()];
    let run = |worker: usize, arguments: &str| {
        let mut command = Command::new(PROGRAM);
        command
            .args(arguments.split(' '))
            .args(["--api", &workers[worker].address])
            .env("SHARDGATE_API_TOKEN", "hunter2");
        let output = command.output().unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    let wait_for = |text: &str| {
        wait_until(&format!("the status has {text}"), || run(1, "status").1.contains(text))
    };
    wait_for("there are no pipelines");
    workers[0].wait_until_ready();
    config["name"] = json!("p");
    let body = json!({ "config": config }).to_string();
    assert_eq!(
        request(
            &workers[0].address,
            "POST",
            "/connectors",
            &["Authorization: Bearer hunter2"],
            &body
        )
        .code,
        201
    );
    wait_for("task 0   RUNNING");

    let large = "x".repeat(3000);
    rig.kinesis.stream(|stream| stream.put("key", large.as_bytes()));
    rig.ledger.expect("key", &large);
    wait_for("`max.message.bytes`");
    assert_eq!(run(0, "status p").0, 1);
    rig.kafka.configure_topic(&rig.name, &[("max.message.bytes", "9000")]);
    assert_eq!(run(0, "restart --only-failed").0, 0);
    rig.wait_for_all();

    assert_eq!(run(0, "stop --dry-run"), (0, "would stop p, which is RUNNING\n".into()));
    for (command, state) in [
        ("pause p", "task 0   PAUSED"),
        ("stop p", "p  STOPPED"),
        ("resume p", "task 0   RUNNING"),
        ("delete p", "no pipelines"),
    ] {
        assert_eq!(run(0, command).0, 0);
        wait_for(state);
    }
    assert_eq!(run(1, "pause p"), (1, "error: Connector p not found\n".into()));
    assert_eq!(run(1, "health").0, 0);
}

#[test]
fn a_log_level_is_set_for_all_workers() {
    let mut rig = rig(1).clustered();
    let workers = [rig.start(), rig.start()];
    workers.iter().for_each(|worker| worker.wait_until_ready());
    assert_eq!(
        workers[0].call("PUT", "/admin/loggers/root?scope=cluster", &json!({ "level": "ERROR" })).0,
        204
    );
    wait_until("the other has it", || {
        workers[1].call("GET", "/admin/loggers/root", &Value::Null).1["level"] == "ERROR"
    });
    workers[1].call("PUT", &format!("/connectors/{}/pause", rig.name), &Value::Null);
    assert!(!workers[1].log().contains("its state was set"));
}
