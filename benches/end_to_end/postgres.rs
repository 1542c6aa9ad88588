//! The rate and the CPU time of the `postgres` sink, beside `psql`'s `\copy` of the same rows.

use std::fs;
use std::time::Instant;

use rdkafka::producer::BaseRecord;
use serde_json::json;
use shardgate_test_rig::{Kafka, Postgres, Rig};

use crate::{PROGRAM, median};

const ROWS: usize = 1_000_000;
const ROUNDS: usize = 3;
const COLUMNS: &str =
    "customer text, total numeric, paid boolean DEFAULT false, at timestamptz, note text";
const DIGEST: &str = "SELECT count(*), sum(hashtext(t::text)::bigint) FROM t";

#[derive(Clone, Copy, PartialEq)]
enum Load {
    Plain,
    /// A record lacks `paid` where that is the default, which is so for a random half.
    OptionalField,
    /// Every tenth `total` is no number.
    BadRows,
    /// The table has all keys already.
    Updates,
}

/// The rows for `\copy`, and the same as records.
fn rows(load: Load) -> (String, Vec<String>) {
    let (mut lines, mut values, mut random) =
        (String::new(), Vec::new(), fastrand::Rng::with_seed(1));
    for id in 0..ROWS {
        let (customer, paid) = (format!("customer-{}", id % 9973), random.bool());
        let at = format!("2026-01-31T08:{:02}:{:02}Z", id / 60 % 60, id % 60);
        let note: String = std::iter::repeat_with(|| random.alphanumeric()).take(100).collect();
        let mut total = format!("{:.2}", id as f64 / 100.0);
        if load == Load::BadRows && id / 4 % 10 == 0 {
            total = "\"none\"".into();
        } else {
            lines += &format!("{id}\t{customer}\t{total}\t{paid}\t{at}\t{note}\n");
        }
        let paid = if paid || load != Load::OptionalField {
            format!(r#""paid":{paid},"#)
        } else {
            String::new()
        };
        values.push(format!(r#"{{"id":{id},"customer":"{customer}","total":{total},{paid}"at":"{at}","note":"{note}"}}"#));
    }
    (lines, values)
}

pub fn run() {
    let (postgres, kafka) = (Postgres::started(), Kafka::shared());
    println!(
        "{ROWS} rows of 6 columns, from Kafka; medians of {ROUNDS} rounds. CPU time is the worker's and the server's\n"
    );
    println!(
        "{:<34}{:>16}{:>16}{:>8}{:>16}",
        "", "psql, 1000/s", "worker, 1000/s", "ratio", "CPU µs a row"
    );
    for (name, key, mode, load) in [
        ("insert, no index", "", "insert", Load::Plain),
        ("insert, primary key", "PRIMARY KEY", "insert", Load::Plain),
        ("insert, optional field", "PRIMARY KEY", "insert", Load::OptionalField),
        ("insert, 10% bad rows", "PRIMARY KEY", "insert", Load::BadRows),
        ("upsert, new keys", "PRIMARY KEY", "upsert", Load::Plain),
        ("upsert, optional field", "PRIMARY KEY", "upsert", Load::OptionalField),
        ("upsert, 10% bad rows", "PRIMARY KEY", "upsert", Load::BadRows),
        ("upsert, existing keys", "PRIMARY KEY", "upsert", Load::Updates),
    ] {
        let (mut rig, (lines, values)) = (Rig::new(PROGRAM, Kafka::shared(), 1), rows(load));
        let (topic, file) = (rig.read_from_kafka(&kafka, 4), rig.folder().join("rows"));
        let good_rows = lines.lines().count();
        fs::write(&file, lines).unwrap();
        kafka.send(values.iter().enumerate().map(|(id, value)| {
            BaseRecord::<(), _>::to(&topic).payload(value).partition(id as i32 % 4)
        }));
        rig.pipeline["sink"] =
            json!({ "type": "postgres", "url": postgres.url, "table": "t", "mode": mode });
        rig.pipeline["errors"] = json!({ "dead_letter_table": "letters" });
        let create = format!("DROP TABLE IF EXISTS t; CREATE TABLE t (id bigint {key}, {COLUMNS})");
        let rounds = [(); ROUNDS].map(|()| {
            // A pipeline that has run before refuses to start without its checkpoints.
            let mut fresh = Rig::new(PROGRAM, Kafka::shared(), 1);
            for section in ["source", "sink", "errors"] {
                fresh.pipeline[section] = rig.pipeline[section].clone();
            }
            postgres.query(&format!("DROP TABLE IF EXISTS letters, shardgate_epochs, shardgate_checkpoints; {create}; CHECKPOINT"));
            let of_psql = rate(|| drop(postgres.query(&format!("\\copy t FROM '{}'", file.display()))));
            let expected = postgres.query(DIGEST);
            postgres.query(&format!("{}; CHECKPOINT", if load == Load::Updates { "SELECT" } else { &create }));
            let (before, worker) = (postgres.cpu_time(), fresh.start());
            worker.wait_for_log("task is running");
            let of_worker = rate(|| (1..=4).for_each(|part| worker.wait_for_metric("records_committed_total", good_rows * part / 4)));
            let cpu = worker.process.cpu_time() + postgres.cpu_time() - before;
            worker.stop();
            assert_eq!(postgres.query(DIGEST), expected);
            [of_psql, of_worker, cpu.as_secs_f64() * 1e6 / ROWS as f64]
        });
        let [psql, ours, cpu] = [0, 1, 2].map(|figure| median(rounds.map(|round| round[figure])));
        println!("{name:<34}{psql:>16.0}{ours:>16.0}{:>8.2}{cpu:>16.1}", ours / psql);
        kafka.delete_topics(&[&topic]);
    }
}

fn rate(load: impl FnOnce()) -> f64 {
    let started = Instant::now();
    load();
    ROWS as f64 / 1000.0 / started.elapsed().as_secs_f64()
}
