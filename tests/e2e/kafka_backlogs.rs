//! The `kafka` source where partitions of one task compete.

use rdkafka::producer::BaseRecord;
use serde_json::json;
use shardgate_test_rig::{Isolation, Kafka, Postgres};

use crate::rig;

const BACKLOGS: i32 = 3;
const RECORDS_PER_BACKLOG: usize = 3000;

/// A slow transform drops the backlogs' records, so only the source can hold the quiet one back.
#[test]
fn a_quiet_partition_does_not_wait_for_the_backlogs_of_others() {
    const RECORDS: usize = 20_000;
    let (mut rig, kafka) = (rig(1), Kafka::shared());
    let topic = rig.read_from_kafka(&kafka, BACKLOGS + 1);
    let filter = "select(.is_quiet or ([range(400)] | add) < 0)";
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": filter }]);
    let value = json!({ "padding": "x".repeat(2000) }).to_string();
    for partition in 0..BACKLOGS {
        let record = |_| BaseRecord::<str, _>::to(&topic).partition(partition).payload(&value);
        kafka.send((0..RECORDS).map(record));
    }
    let worker = rig.start();
    worker.wait_for_metric("records_read_total", 2000);

    let mut tail = rig.tail(Isolation::Committed);
    kafka.send([BaseRecord::<str, _>::to(&topic)
        .partition(BACKLOGS)
        .payload(r#"{"is_quiet":true}"#)]);
    tail.wait_for(1);
    let read = worker.metric("records_read_total");
    assert!(read < RECORDS as f64, "{read} records were read first");
}

/// Each backlog is larger than all that the worker reads ahead, and the sink is slow.
#[test]
fn partitions_that_take_turns_lose_repeat_and_reorder_nothing() {
    let (mut rig, kafka, postgres) = (rig(1), Kafka::shared(), Postgres::started());
    postgres.query(
        "CREATE TABLE t (arrival serial, part int, id int, padding text); \
         CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS \
         'BEGIN PERFORM pg_sleep(0.001); NEW.padding = NULL; RETURN NEW; END'; \
         CREATE TRIGGER slow BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION slow()",
    );
    let topic = rig.read_from_kafka(&kafka, BACKLOGS + 1);
    rig.pipeline["sink"] = json!({ "type": "postgres", "url": postgres.url, "table": "t" });
    rig.worker_file["memory_limit"] = json!("16MiB");
    let padding = "x".repeat(10_000);
    for part in 0..BACKLOGS {
        let row = |id| format!(r#"{{"part":{part},"id":{id},"padding":"{padding}"}}"#);
        let rows: Vec<_> = (0..RECORDS_PER_BACKLOG).map(row).collect();
        kafka.send(
            rows.iter().map(|row| BaseRecord::<str, _>::to(&topic).partition(part).payload(row)),
        );
    }
    let worker = rig.start();
    postgres.wait_for("t", 1);
    let row = format!(r#"{{"part":{BACKLOGS},"id":0}}"#);
    kafka.send([BaseRecord::<str, _>::to(&topic).partition(BACKLOGS).payload(&row)]);

    let all = BACKLOGS as usize * RECORDS_PER_BACKLOG + 1;
    postgres.wait_for("t", all);
    worker.stop();
    let ranked = "(SELECT *, row_number() OVER (PARTITION BY part ORDER BY arrival) - 1 AS place FROM t) AS ranked";
    assert_eq!(
        (postgres.count("t"), postgres.count(&format!("{ranked} WHERE place = id"))),
        (all, all)
    );
    let first_end = format!("SELECT min(arrival) FROM t WHERE id = {}", RECORDS_PER_BACKLOG - 1);
    assert_eq!(
        postgres
            .query(&format!("SELECT count(DISTINCT part) FROM t WHERE arrival < ({first_end})")),
        [(BACKLOGS + 1).to_string()],
        "each partition delivers before any backlog is finished"
    );
}
