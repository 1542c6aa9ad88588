//! A table stays small through many commits.

use serde_json::json;
use shardgate_test_rig::{IcebergCatalog, Rig, Worker, wait_until};

use super::{TABLE, assert_ids, into_catalog, orphans, put, read_with};

fn commit_one_by_one(rig: &Rig, worker: &Worker, ids: std::ops::Range<usize>) {
    for id in ids {
        put(rig, [json!({ "id": id, "kind": format!("kind {}", id % 3) })]);
        worker.wait_for_metric("records_committed_total", id + 1);
    }
}

fn snapshots(catalog: &IcebergCatalog) -> usize {
    catalog.metadata(TABLE)["snapshots"].as_array().unwrap().len()
}

#[test]
fn manifests_are_merged_and_old_snapshots_expire_with_their_files() {
    let catalog = IcebergCatalog::start(None);
    let keys =
        json!({ "partition_by": ["kind"], "expire_snapshots": { "after": "1ms", "keep": 3 } });
    let mut rig = into_catalog(&catalog, 1, keys);
    rig.pipeline["commit"]["interval"] = json!("1ms");
    let worker = rig.start();
    commit_one_by_one(&rig, &worker, 0..12);
    catalog.run("rewrite", TABLE);
    commit_one_by_one(&rig, &worker, 12..13);
    wait_until("the row is in the table", || catalog.total_records(TABLE) == 13);
    catalog.run("drop-and-add-again", TABLE);
    commit_one_by_one(&rig, &worker, 13..36);
    let stored = || catalog.local_files().into_iter().map(|path| path.display().to_string());
    assert_eq!(orphans(&catalog, stored()), [""; 0]);

    catalog.run("tag", TABLE);
    commit_one_by_one(&rig, &worker, 36..60);
    worker.stop();
    assert!(snapshots(&catalog) <= 15 && catalog.run("manifests", TABLE).as_u64() <= Some(16));
    assert_eq!(catalog.run("tagged-rows", TABLE), 36);
    assert_ids(catalog.rows(TABLE), 60);
    catalog.run("audit", TABLE);
    for reader in ["pyiceberg", "duckdb"] {
        assert_ids(read_with(reader, &catalog, TABLE, None), 60);
    }
}

#[test]
fn the_history_of_another_tool_s_table_is_kept() {
    let catalog = IcebergCatalog::start(None);
    let fields = json!([{ "id": 1, "name": "id", "type": "long", "required": true }]);
    let properties = json!({ "history.expire.max-snapshot-age-ms": "1", "history.expire.min-snapshots-to-keep": "1" });
    catalog.create(
        TABLE,
        json!({ "schema": { "type": "struct", "fields": fields }, "properties": properties }),
    );
    let mut rig = into_catalog(&catalog, 1, json!({ "on_unknown_field": "ignore" }));
    rig.pipeline["commit"]["interval"] = json!("1ms");
    rig.tool("check", &[]).expect(0, &["the sink expires no snapshots of shop.orders"]);
    let worker = rig.start();
    commit_one_by_one(&rig, &worker, 0..14);
    assert_eq!(snapshots(&catalog), 14);
}
