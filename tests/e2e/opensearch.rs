//! The `opensearch` sink, on a real OpenSearch. The server is slow to start, so the cases share one.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use shardgate_api::Registry;
use shardgate_test_rig::{Isolation, Nginx, OpenSearch, Rig, wait_until};
use shardgate_testkit::check_sink;

use crate::rig;

fn into_index(url: &str, index: &str, shards: usize) -> Rig {
    let mut rig = rig(shards);
    rig.pipeline["sink"] = json!({ "type": "opensearch", "url": url, "index": index });
    rig.pipeline["commit"] = json!({ "interval": "200ms" });
    rig.worker_file["kafka"] = json!({ "brokers": rig.kafka.brokers });
    rig
}

fn put(rig: &Rig, key: &str, value: &Value) {
    rig.kinesis.stream(|stream| stream.put(key, value.to_string().into_bytes()));
}

fn sources(server: &OpenSearch, pattern: &str) -> Vec<Value> {
    let mut all: Vec<_> =
        server.documents(pattern).iter().map(|hit| hit["_source"].clone()).collect();
    all.sort_by_key(|document| document["id"].as_i64());
    all
}

#[test]
fn the_sink_on_a_real_server() {
    let mut server = OpenSearch::started();
    for mode in ["insert", "upsert"] {
        the_right_documents_remain_through_faults(&mut server, mode);
    }
    a_mapping_error_rejects_one_record_and_its_replay_replaces_nothing_newer(&server);
    data_streams_and_dated_indexes_take_records(&server);
    it_passes_the_conformance_suite(&server);
}

/// Changes of 40 keys in a stream, and what an index must hold after them.
#[derive(Default)]
struct Changes {
    count: i64,
    last: BTreeMap<String, Value>,
}

impl Changes {
    fn put(&mut self, rig: &Rig, count: i64) {
        for id in self.count..self.count + count {
            let (key, value) =
                (format!("key-{}", id % 40), json!({ "id": id, "is_deleted": id % 7 == 0 }));
            put(rig, &key, &value);
            self.last.insert(key, value);
        }
        self.count += count;
    }

    fn expected(&self, mode: &str) -> Vec<Value> {
        let mut all: Vec<_> = match mode {
            "upsert" => {
                self.last.values().filter(|value| value["is_deleted"] == false).cloned().collect()
            }
            _ => (0..self.count).map(|id| json!({ "id": id, "is_deleted": id % 7 == 0 })).collect(),
        };
        all.sort_by_key(|document| document["id"].as_i64());
        all
    }
}

fn the_right_documents_remain_through_faults(server: &mut OpenSearch, mode: &str) {
    let (mut nginx, mut changes) = (Nginx::start(&server.url(), ""), Changes::default());
    let mut rig = into_index(&format!("http://{}", nginx.address), mode, 2);
    rig.sink(json!({ "mode": mode, "batch": { "max_records": 10 } }));
    rig.pipeline["tasks"] = json!(2);
    if mode == "upsert" {
        rig.pipeline["transforms"] =
            json!([{ "type": "jq", "value": "if .is_deleted then null else . end" }]);
    }
    let wait_for = |server: &OpenSearch, changes: &Changes| {
        wait_until("the index has the right documents", || {
            sources(server, mode) == changes.expected(mode)
        });
    };

    // This worker never commits, so all that it has sent is sent again.
    rig.pipeline["commit"]["interval"] = json!("60s");
    let worker = rig.start();
    changes.put(&rig, 300);
    wait_for(server, &changes);
    worker.kill();

    // This one is frozen with changes that it could not send. It sends them after all newer ones.
    nginx.kill();
    rig.pipeline["commit"]["interval"] = json!("200ms");
    changes.put(&rig, 100);
    let frozen = rig.start();
    frozen.wait_for_log("sending records again");
    frozen.process.freeze();
    nginx.restart("");
    rig.kinesis.stream(|stream| stream.split(0));
    changes.put(&rig, 100);
    let worker = rig.start();
    wait_for(server, &changes);
    assert!(worker.metric("opensearch_conflicts_total") > 0.0);
    frozen.process.thaw();
    frozen.wait_for_metric("task_restarts_total", 1);
    frozen.kill();
    worker.kill();
    assert_eq!(sources(server, mode), changes.expected(mode));

    nginx.restart("limit_req zone=slow;");
    let worker = rig.start();
    changes.put(&rig, 200);
    wait_until("nginx has throttled", || nginx.answered(429) > 3);
    server.kill();
    nginx.restart("");
    changes.put(&rig, 100);
    server.start();
    wait_for(server, &changes);
    worker.stop();
    assert_eq!(sources(server, mode), changes.expected(mode));
}

fn a_mapping_error_rejects_one_record_and_its_replay_replaces_nothing_newer(server: &OpenSearch) {
    let mapping = |properties| json!({ "dynamic": "strict", "properties": properties });
    server.call(
        "PUT",
        "/strict",
        &json!({ "mappings": mapping(json!({ "id": { "type": "long" } })) }),
    );
    let mut rig = into_index(&server.url(), "strict", 1);
    rig.sink(json!({ "mode": "upsert" }));
    rig.tool("check", &[]).expect(0, &["_bulk"]);
    let topic = rig.keep_dead_letters();
    put(&rig, "a", &json!({ "id": 1, "note": "old" }));
    put(&rig, "b", &json!({ "id": 2, "note": "only" }));
    put(&rig, "a", &json!({ "id": 3 }));
    put(&rig, "c", &json!({ "id": "hunter2" }));
    put(&rig, "d", &json!({ "no write index": 1 }));
    let worker = rig.start();
    let mut letters = rig.kafka.tail(&topic, Isolation::Committed);
    for (letter, field) in letters.wait_for(4).iter().zip([
        "`note`",
        "`note`",
        "`id` does not fit its type `long`",
        "`no write index`",
    ]) {
        let reason = letter.header("__connect.errors.exception.message").unwrap();
        assert!(reason.contains(field) && !reason.contains("hunter2"), "{reason}");
    }
    worker.stop();
    assert_eq!(sources(server, "strict"), [json!({ "id": 3 })]);

    server.call("PUT", "/strict/_mapping", &mapping(json!({ "note": { "type": "text" } })));
    rig.tool("dlq replay", &[]);
    assert_eq!(sources(server, "strict"), [json!({ "id": 2, "note": "only" }), json!({ "id": 3 })]);
}

fn data_streams_and_dated_indexes_take_records(server: &OpenSearch) {
    server.call(
        "PUT",
        "/_index_template/logs",
        &json!({ "index_patterns": ["logs-*"], "data_stream": {} }),
    );
    let mut rig = into_index(&server.url(), "logs-app", 1);
    put(&rig, "a", &json!({ "id": 1 }));
    for (mode, advice) in
        [("upsert", "takes only `mode: insert`"), ("insert", "Set `data_stream: true`")]
    {
        rig.sink(json!({ "mode": mode }));
        rig.start().wait_for_error(advice);
    }
    rig.sink(json!({ "mode": null, "data_stream": true, "compression": "gzip" }));
    rig.start().wait_for_metric("records_committed_total", 1);
    assert!(matches!(&sources(server, "logs-app")[..], [only] if only["@timestamp"].is_string()));

    let mut rig = into_index(&server.url(), "shop-{field:shop}-{year}", 1);
    put(&rig, "a", &json!({ "shop": "North" }));
    rig.start().wait_for_metric("records_committed_total", 1);
    assert_eq!(server.documents("shop-north-2*").len(), 1);
}

fn it_passes_the_conformance_suite(server: &OpenSearch) {
    let registry =
        Registry::default().sink::<shardgate_connector_opensearch::OpenSearchSinkConfig>();
    let visible = || sources(server, "kit").iter().map(Value::to_string).collect();
    check_sink(
        &registry,
        json!({ "type": "opensearch", "url": server.url(), "index": "kit" }),
        visible,
    )
    .unwrap();
}
