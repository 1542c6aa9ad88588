//! The rate of the `postgres` sink, beside `psql`'s `\copy` of the same rows.

use std::fs;
use std::time::Instant;

use rdkafka::producer::BaseRecord;
use serde_json::json;
use shardgate_test_rig::{Kafka, Postgres, Rig};

use crate::PROGRAM;

const ROWS: usize = 2_000_000;
const COLUMNS: &str = "customer text, total numeric, paid boolean, at timestamptz, note text";
const DIGEST: &str = "SELECT count(*), sum(hashtext(t::text)::bigint) FROM t";

pub fn run() {
    let (postgres, kafka, mut rig) =
        (Postgres::started(), Kafka::shared(), Rig::new(PROGRAM, Kafka::shared(), 1));
    let (topic, file) = (rig.read_from_kafka(&kafka, 4), rig.folder().join("rows"));
    let (mut lines, mut values) = (String::new(), Vec::new());
    for id in 0..ROWS {
        let (customer, total, paid) =
            (format!("customer-{}", id % 9973), id as f64 / 100.0, id % 3 == 0);
        let at = format!("2026-01-31T08:{:02}:{:02}Z", id / 60 % 60, id % 60);
        let note: String = std::iter::repeat_with(fastrand::alphanumeric).take(100).collect();
        lines += &format!("{id}\t{customer}\t{total:.2}\t{paid}\t{at}\t{note}\n");
        values.push(format!(r#"{{"id":{id},"customer":"{customer}","total":{total:.2},"paid":{paid},"at":"{at}","note":"{note}"}}"#));
    }
    fs::write(&file, lines).unwrap();
    kafka.send(values.iter().enumerate().map(|(id, value)| {
        BaseRecord::<(), _>::to(&topic).payload(value).partition(id as i32 % 4)
    }));

    println!("{ROWS} rows of 6 columns, from Kafka; thousands a second, median and range\n");
    println!("{:<28}{:>22}{:>22}{:>8}", "", "psql \\copy", "the worker", "ratio");
    let (insert, upsert) = (json!({}), json!({ "mode": "upsert", "key": ["id"] }));
    for (name, key, keys, rounds) in [
        ("insert, no index", "", &insert, 5),
        ("insert, primary key", "PRIMARY KEY", &insert, 5),
        ("upsert, once", "PRIMARY KEY", &upsert, 1),
    ] {
        let reset = || {
            postgres.query(&format!("DROP TABLE IF EXISTS t, shardgate_epochs, shardgate_checkpoints; CREATE TABLE t (id bigint {key}, {COLUMNS})"));
            postgres.query("CHECKPOINT");
        };
        rig.pipeline["sink"] = json!({ "type": "postgres", "url": postgres.url, "table": "t" });
        rig.sink(keys.clone());
        let (mut of_psql, mut of_worker) = (Vec::new(), Vec::new());
        for _ in 0..rounds {
            reset();
            of_psql.push(rate(|| {
                drop(postgres.query(&format!("\\copy t FROM '{}'", file.display())))
            }));
            let expected = postgres.query(DIGEST);
            reset();
            let worker = rig.start();
            worker.wait_for_log("task is running");
            of_worker.push(rate(|| {
                (1..=4).for_each(|part| {
                    worker.wait_for_metric("records_committed_total", ROWS * part / 4)
                })
            }));
            worker.stop();
            assert_eq!(postgres.query(DIGEST), expected);
        }
        let [(psql, psql_text), (ours, our_text)] = [of_psql, of_worker].map(|mut rates| {
            rates.sort_by(f64::total_cmp);
            (
                rates[rounds / 2],
                format!("{:.0} ({:.0} to {:.0})", rates[rounds / 2], rates[0], rates[rounds - 1]),
            )
        });
        println!("{name:<28}{psql_text:>22}{our_text:>22}{:>8.2}", ours / psql);
    }
    kafka.delete_topics(&[&topic]);
}

fn rate(load: impl FnOnce()) -> f64 {
    let started = Instant::now();
    load();
    ROWS as f64 / 1000.0 / started.elapsed().as_secs_f64()
}
