//! Bad records, and tables that someone changes behind the sink's back.

use serde_json::{Value, json};
use shardgate_test_rig::{IcebergCatalog, Rig, Worker};

use super::{TABLE, assert_ids, into_catalog, put, reasons, sorted};

fn deliver(rig: &mut Rig, ids: &[i64]) -> Worker {
    let worker = rig.start();
    for (count, id) in (1..).zip(ids) {
        put(rig, [json!({ "id": id })]);
        worker.wait_for_metric("records_committed_total", count);
    }
    worker
}

/// Edits the offsets of a pipeline whose worker has failed.
fn edit_offsets(rig: &Rig, worker: Worker, command: &str, flags: &[&str]) {
    assert_eq!(
        worker.call("PUT", &format!("/connectors/{}/stop", rig.name), &Value::Null).0 / 100,
        2
    );
    worker.wait_for_state(&rig.name, "STOPPED", 0);
    rig.tool(command, flags).expect(0, &[]);
    assert_eq!(
        worker.call("PUT", &format!("/connectors/{}/resume", rig.name), &Value::Null).0 / 100,
        2
    );
    worker.wait_for_state(&rig.name, "RUNNING", 1);
    worker.stop();
}

#[test]
fn a_table_that_was_rolled_back_dropped_or_created_again_stops_the_task() {
    let catalog = IcebergCatalog::start(None);
    let mut rig = into_catalog(&catalog, 1, json!({}));
    let worker = deliver(&mut rig, &[0, 1]);
    catalog.run("roll-back", TABLE);
    put(&rig, [json!({ "id": 2 })]);
    assert!(worker.wait_for_failure().contains("was rolled back"));
    worker.kill();
    let worker = rig.start();
    assert!(worker.wait_for_failure().contains("was rolled back"));
    edit_offsets(&rig, worker, "offsets accept", &[]);
    let worker = rig.start();
    shardgate_test_rig::wait_until("it goes on", || catalog.total_records(TABLE) == 2);
    assert_eq!(sorted(catalog.rows(TABLE)), [json!({ "id": 0 }), json!({ "id": 2 })]);
    worker.stop();

    // Neither change is overlooked while no worker runs, in spite of `create_table`.
    let schema = catalog.metadata(TABLE)["schemas"][0].clone();
    catalog.call("DELETE", &IcebergCatalog::path(TABLE), &Value::Null);
    assert!(rig.start().wait_for_failure().contains("was dropped or renamed"));
    catalog.create(TABLE, json!({ "schema": schema }));
    let worker = rig.start();
    assert!(worker.wait_for_failure().contains("created again"));
    edit_offsets(&rig, worker, "offsets reset", &["--to", "start"]);
    let _worker = rig.start();
    shardgate_test_rig::wait_until("all is written again", || catalog.total_records(TABLE) == 3);
    assert_ids(catalog.rows(TABLE), 3);
}

#[test]
fn a_rollback_of_the_commit_of_a_task_that_no_longer_exists_stops_the_pipeline() {
    let catalog = IcebergCatalog::start(None);
    let mut rig = into_catalog(&catalog, 2, json!({}));
    rig.pipeline["tasks"] = json!(2);
    let worker = rig.start();
    let is_last_commit_of_task_1 = || {
        let metadata = catalog.metadata(TABLE);
        let mut properties = metadata["properties"].as_object().unwrap().iter();
        let (_, marker) =
            properties.find(|(name, _)| name.starts_with("shardgate.commits.")).unwrap();
        let marker: Value = serde_json::from_str(marker.as_str().unwrap()).unwrap();
        marker["1"]["snapshot"] == metadata["current-snapshot-id"]
    };
    for id in 1.. {
        let row = json!({ "id": id }).to_string().into_bytes();
        rig.kinesis.stream(|stream| stream.put(&format!("key-{id}"), row));
        worker.wait_for_metric("records_committed_total", id);
        if id > 1 && is_last_commit_of_task_1() {
            break;
        }
    }
    worker.stop();
    catalog.run("roll-back", TABLE);
    rig.pipeline["tasks"] = json!(1);
    assert!(rig.start().wait_for_failure().contains("was rolled back"));
}

#[test]
fn a_value_that_does_not_fit_rejects_its_record_and_leaves_no_column() {
    let catalog = IcebergCatalog::start(None);
    let mut rig = into_catalog(&catalog, 1, json!({ "evolve": true, "partition_by": ["day(at)"] }));
    rig.keep_dead_letters();
    let flood: serde_json::Map<_, _> =
        (0..1001).map(|index| (format!("f{index}"), json!(1))).collect();
    let bad = [
        (json!({ "id": "one", "trace": 1 }), "the field `id` is a string"),
        (json!({ "id": 9, "at": "yesterday" }), "the field `at` is not a time"),
        (json!({ "id": 9, "at": 1_769_846_400 }), "the field `at` is a number"),
        (json!({ "id": 9, "at": "2026-01-31T08:00:00.1234567Z" }), "`truncate_times: true`"),
        (json!({ "id": 9, "ID": 8 }), "only in letter case"),
        (json!({ "id": 9, "tags": [1, "a"] }), "the field `tags[1]` is a string"),
        (json!({ "id": 9, "": 1 }), "has a name that no column can have"),
        (json!({ "id": 9, "price": 9_007_199_254_740_993_i64 }), "`price` has more digits"),
        (json!([1]), "must be an object"),
        (flood.into(), "more than 1000 fields"),
    ];
    put(&rig, [json!({ "id": 0, "at": "2026-01-31T08:00:00+01:00", "price": 0.1 })]);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 1);
    put(&rig, bad.iter().map(|(value, _)| value));
    put(&rig, [json!({ "id": 1, "at": 1_769_846_400_000_i64, "Note": "new" })]);
    for (reason, (_, part)) in reasons(&rig, bad.len()).iter().zip(&bad) {
        assert!(reason.contains(part), "{reason}");
    }
    worker.wait_for_metric("records_committed_total", 2);
    let expected = [
        json!({ "id": 0, "at": "2026-01-31T07:00Z", "price": 0.1, "Note": null }),
        json!({ "id": 1, "at": "2026-01-31T08:00Z", "price": null, "Note": "new" }),
    ];
    assert_eq!(sorted(catalog.rows(TABLE)), expected);
}

#[test]
fn a_partition_for_each_record_stops_the_task() {
    let catalog = IcebergCatalog::start(None);
    let mut rig =
        into_catalog(&catalog, 1, json!({ "partition_by": ["id"], "max_partitions": 20 }));
    put(&rig, (0..100).map(|id| json!({ "id": id })));
    assert!(rig.start().wait_for_failure().contains("more than 20 partitions of shop.orders"));
    assert_eq!(catalog.total_records(TABLE), 0);
}

#[test]
fn a_commit_that_waits_is_not_added_on_top_of_a_rollback_and_can_be_given_up() {
    let catalog = IcebergCatalog::start(None);
    let mut rig = into_catalog(&catalog, 1, json!({}));
    let worker = deliver(&mut rig, &[0, 1]);
    catalog.set_rules(json!({ "hold_commits": true }));
    put(&rig, [json!({ "id": 2 })]);
    shardgate_test_rig::wait_until("a commit is held", || catalog.held() > 0);
    worker.kill();
    catalog.run("roll-back", TABLE);
    catalog.set_rules(json!({}));

    let worker = rig.start();
    assert!(worker.wait_for_failure().contains("was rolled back"));
    assert_ids(catalog.rows(TABLE), 1);
    edit_offsets(&rig, worker, "offsets accept", &[]);
    deliver(&mut rig, &[3]).stop();
    assert_eq!(sorted(catalog.rows(TABLE)), [json!({ "id": 0 }), json!({ "id": 3 })]);
}

#[test]
fn a_column_that_another_tool_has_just_added_gets_its_values() {
    let catalog = IcebergCatalog::start(None);
    let mut rig = into_catalog(&catalog, 1, json!({ "on_unknown_field": "ignore" }));
    let worker = deliver(&mut rig, &[0]);
    let mut schema = catalog.metadata(TABLE)["schemas"][0].clone();
    schema["fields"]
        .as_array_mut()
        .unwrap()
        .push(json!({ "id": 2, "name": "note", "type": "string", "required": false }));
    let updates = json!([{ "action": "add-schema", "schema": schema }, { "action": "set-current-schema", "schema-id": -1 }]);
    let reply = catalog.call(
        "POST",
        &IcebergCatalog::path(TABLE),
        &json!({ "requirements": [], "updates": updates }),
    );
    assert_eq!(reply.code, 200, "{}", reply.text);
    put(&rig, [json!({ "id": 1, "note": "kept" })]);
    worker.wait_for_metric("records_committed_total", 2);
    assert_eq!(sorted(catalog.rows(TABLE))[1]["note"], "kept");
}
