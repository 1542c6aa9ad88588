//! Each row is written once, whatever happens around a commit.

use serde_json::json;
use shardgate_test_rig::{IcebergCatalog, Rig, S3, wait_until};

use super::{TABLE, assert_ids, into_catalog, orphans, put, read_with};

/// Puts the next 200 orders. From the 1,000th on, they have one more field.
fn put_orders(rig: &Rig, count: &mut i64) {
    let order = |id: i64| {
        let mut order = json!({ "id": id, "customer_id": id % 7, "created_at": format!("2026-01-3{}T08:00:00Z", id % 2) });
        if id >= 1000 {
            order["address"] = json!({ "city": "Oslo" });
        }
        order
    };
    put(rig, (*count..*count + 200).map(order));
    *count += 200;
}

fn through_faults(s3: &S3) -> (IcebergCatalog, i64) {
    let catalog = IcebergCatalog::start(Some(s3));
    let keys =
        json!({ "evolve": true, "partition_by": ["day(created_at)", "bucket(2, customer_id)"] });
    let (mut rig, mut count) = (into_catalog(&catalog, 4, keys), 0);
    rig.pipeline["tasks"] = json!(4);
    let wait_for = |count: i64| {
        wait_until("the rows are visible", || catalog.total_records(TABLE) as i64 >= count)
    };

    // Replies are lost, and then the worker is killed while a commit is on its way.
    catalog.set_rules(json!({ "lose_replies": 2 }));
    let worker = rig.start();
    put_orders(&rig, &mut count);
    wait_for(count);
    put_orders(&rig, &mut count);
    wait_for(count);
    assert_eq!(catalog.held(), 2);
    catalog.set_rules(json!({ "hold_commits": true }));
    put_orders(&rig, &mut count);
    wait_until("a commit is held", || catalog.held() > 2);
    worker.kill();

    // Its successor has another number of tasks. It is frozen while its own commit is on its way.
    rig.pipeline["tasks"] = json!(3);
    let (held, frozen) = (catalog.held(), rig.start());
    wait_until("the commit is repeated", || catalog.held() > held);
    frozen.process.freeze();
    catalog.set_rules(json!({}));
    rig.pipeline["tasks"] = json!(4);
    let worker = rig.start();
    rig.kinesis.stream(|stream| stream.split(0));
    for _ in 0..3 {
        put_orders(&rig, &mut count);
        wait_for(count);
    }

    // No snapshot and no file is left of the commit that the frozen worker is about to repeat.
    catalog.run("rewrite", TABLE);
    catalog.run("expire", TABLE);
    frozen.process.thaw();
    put_orders(&rig, &mut count);
    frozen.wait_for_metric("task_restarts_total", 1);
    frozen.kill();
    wait_for(count);
    worker.stop();

    let rows = catalog.rows(TABLE);
    assert!(rows.iter().all(|row| row["address"].is_null() == (row["id"].as_i64() < Some(1000))));
    assert_ids(rows, count);
    (catalog, count)
}

#[test]
fn each_row_is_written_once_through_kills_a_freeze_a_reshard_lost_replies_and_maintenance() {
    through_faults(&S3::start());
}

#[test]
fn pyiceberg_and_duckdb_read_each_row_once_after_the_same_faults() {
    let s3 = S3::start();
    let (catalog, count) = through_faults(&s3);
    for reader in ["pyiceberg", "duckdb"] {
        assert_ids(read_with(reader, &catalog, TABLE, Some(&s3)), count);
    }
}

#[test]
fn files_that_were_never_committed_are_removed() {
    let catalog = IcebergCatalog::start(None);
    let (mut rig, mut count) =
        (into_catalog(&catalog, 1, json!({ "partition_by": ["customer_id"] })), 0);
    let stored = || catalog.local_files().into_iter().map(|path| path.display().to_string());
    let worker = rig.start();
    put_orders(&rig, &mut count);
    worker.wait_for_metric("records_committed_total", 200);

    // The task notices that it was fenced only after it has written its next files.
    drop(rig.kafka.open_transaction(
        &rig.transactional_id(0),
        &rig.checkpoint_topic(),
        r#"["claim","x"]"#,
        "{}",
    ));
    put_orders(&rig, &mut count);
    worker.wait_for_log("removed the files of a commit that never happened");
    wait_until("the rows are visible", || catalog.total_records(TABLE) == 400);
    worker.stop();
    assert_ids(catalog.rows(TABLE), count);
    assert_eq!(orphans(&catalog, stored()), [""; 0]);
}

#[test]
fn a_catalog_that_is_down_is_retried() {
    let catalog = IcebergCatalog::start(None);
    let (mut rig, mut count) = (into_catalog(&catalog, 1, json!({})), 0);
    let worker = rig.start();
    put_orders(&rig, &mut count);
    worker.wait_for_metric("records_committed_total", 200);
    catalog.set_rules(json!({ "down": true }));
    put_orders(&rig, &mut count);
    worker.wait_for_error("would not load the table shop.orders (HTTP 503)");
    catalog.set_rules(json!({}));
    worker.wait_for_metric("records_committed_total", 400);
    assert_ids(catalog.rows(TABLE), count);
}
