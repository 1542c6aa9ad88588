//! Each kind of pipeline under `kill -9`, a frozen and woken worker, and a restart of the sink's server.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use serde_json::json;
use shardgate_kinesis_fake::{Call, Fault, STREAM};
use shardgate_test_rig::{Isolation, Kafka, Postgres, Rig, S3, Stop, Worker, wait_until};

use crate::rig;

enum Server {
    Postgres(Postgres),
    S3(S3),
    Kafka(Kafka),
    /// The rig's own.
    Kinesis,
}

#[test]
fn kinesis_to_postgres() {
    survive(false, Server::Postgres(Postgres::started()));
}

#[test]
fn kafka_to_postgres() {
    survive(true, Server::Postgres(Postgres::started()));
}

#[test]
fn kafka_to_s3() {
    survive(true, Server::S3(S3::start()));
}

#[test]
fn kafka_to_kafka() {
    let mut kafka = Kafka::own(&[]);
    kafka.start();
    survive(true, Server::Kafka(kafka));
}

#[test]
fn kafka_to_kinesis_loses_nothing() {
    survive(true, Server::Kinesis);
}

impl Server {
    fn set_up(&self, rig: &mut Rig) {
        rig.pipeline["sink"] = match self {
            Self::Postgres(postgres) => {
                postgres.query("CREATE TABLE orders (arrival bigserial, value text)");
                json!({ "type": "postgres", "url": postgres.url, "table": "orders", "value_column": "value" })
            }
            Self::S3(s3) => {
                rig.pipeline["sink"] = s3.sink("s3://lake/orders");
                return rig.sink(json!({ "format": "raw" }));
            }
            Self::Kafka(kafka) => {
                json!({ "type": "kafka", "brokers": kafka.brokers, "topic": "orders", "partitions": 1 })
            }
            Self::Kinesis => {
                rig.kinesis.inject(Call::PutRecords, None, Fault::SomeEntries, 5);
                json!({ "type": "kinesis", "stream": STREAM, "endpoint": rig.kinesis.endpoint() })
            }
        };
    }

    /// Whether there is output whose commit is not through.
    fn is_midway(&self) -> bool {
        match self {
            Self::Postgres(postgres) => {
                postgres.count("pg_locks WHERE relation = 'orders'::regclass") > 0
            }
            Self::S3(s3) => !s3.hidden().is_empty(),
            Self::Kafka(kafka) => {
                let end = |isolation| kafka.tail("orders", isolation).end_offsets();
                end(Isolation::Uncommitted) > end(Isolation::Committed)
            }
            Self::Kinesis => true,
        }
    }

    fn stop(&mut self, rig: &Rig) {
        match self {
            Self::Postgres(postgres) => postgres.crash(),
            Self::S3(s3) => s3.cut(Some("")),
            Self::Kafka(kafka) => kafka.process().kill(),
            Self::Kinesis => rig.kinesis.inject(
                Call::PutRecords,
                None,
                Fault::Exception("ResourceNotFoundException"),
                usize::MAX,
            ),
        }
    }

    fn start(&mut self, rig: &Mutex<Rig>) {
        match self {
            Self::Postgres(postgres) => postgres.start(),
            Self::S3(s3) => s3.cut(None),
            Self::Kafka(kafka) => kafka.start(),
            Self::Kinesis => drop(rig.lock().unwrap().kinesis.clear_faults()),
        }
    }

    fn values(&self, rig: &Rig) -> Vec<String> {
        match self {
            Self::Postgres(postgres) => postgres.query("SELECT value FROM orders ORDER BY arrival"),
            Self::S3(s3) => s3.text().lines().map(Into::into).collect(),
            Self::Kafka(kafka) => {
                kafka.read("orders", Isolation::Committed).into_iter().map(|m| m.value).collect()
            }
            // At least once: the first deliveries count.
            Self::Kinesis => {
                let (mut seen, all) =
                    (BTreeSet::new(), rig.kinesis.stream(|stream| stream.contents()));
                let values = all.iter().map(|(_, data)| String::from_utf8_lossy(data).into_owned());
                values.filter(|value| seen.insert(value.clone())).collect()
            }
        }
    }
}

fn wait_for_progress(worker: &Worker) {
    worker.wait_for_metric(
        "records_committed_total",
        worker.metric("records_committed_total") as usize + 1,
    );
}

fn freeze_midway(worker: &Worker, server: &Server) {
    wait_for_progress(worker);
    wait_until("the worker is caught midway", || {
        worker.process.thaw();
        thread::sleep(Duration::from_millis(fastrand::u64(10..100)));
        worker.process.freeze();
        server.is_midway()
    });
}

fn survive(from_kafka: bool, mut server: Server) {
    let (mut rig, kafka) = (rig(3), Kafka::shared());
    let topic = from_kafka.then(|| rig.read_from_kafka(&kafka, 4));
    server.set_up(&mut rig);
    rig.pipeline["tasks"] = json!(2);
    rig.pipeline["commit"] = json!({ "interval": "300ms" });
    let (rig, is_over) = (Mutex::new(rig), AtomicBool::new(false));
    let start = || rig.lock().unwrap().start();

    let worker = thread::scope(|scope| {
        let _over = Stop(&is_over);
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                match &topic {
                    Some(topic) => rig.lock().unwrap().produce(&kafka, topic, 50),
                    None => rig.lock().unwrap().put(50),
                }
                thread::sleep(Duration::from_millis(100));
            }
        });
        for kill in 0..4 {
            let worker = start();
            freeze_midway(&worker, &server);
            worker.kill();
            if kill == 1 && !from_kafka {
                rig.lock().unwrap().kinesis.stream(|stream| stream.split(1));
            }
        }

        // Each believes that it has all tasks, so only fencing keeps them apart.
        let woken = start();
        freeze_midway(&woken, &server);
        let successor = start();
        wait_for_progress(&successor);
        woken.process.thaw();
        woken.wait_for_metric("task_restarts_total", 1);
        wait_for_progress(&woken);
        successor.kill();
        woken.kill();

        let worker = start();
        freeze_midway(&worker, &server);
        let log_before = worker.log().len();
        server.stop(&rig.lock().unwrap());
        worker.process.thaw();
        wait_until("the worker has noticed", || worker.log()[log_before..].contains("WARN"));
        server.start(&rig);
        wait_for_progress(&worker);
        worker
    });

    let rig = rig.into_inner().unwrap();
    wait_until("all has arrived", || server.values(&rig).len() >= rig.ledger.count());
    worker.stop();
    rig.ledger.assert_values(&server.values(&rig));
    if let Server::S3(s3) = &server {
        assert_eq!(s3.hidden(), [""; 0]);
    }
}
