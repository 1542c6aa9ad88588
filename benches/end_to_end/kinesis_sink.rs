//! How fast the `kinesis` sink writes one key, when each call takes a round trip of 20 ms.

use std::time::{Duration, Instant};

use rdkafka::producer::BaseRecord;
use serde_json::json;
use shardgate_test_rig::{Kafka, Link, Proxy, Rig};

use crate::PROGRAM;

/// The proxy delays each chunk of a request and of a response by this long.
const ONE_WAY: Duration = Duration::from_millis(10);

pub fn one_key() {
    println!("one key, values of 64 bytes, a round trip of at least {:?}\n", 2 * ONE_WAY);
    for (aggregate, records) in [(false, 500), (true, 200_000)] {
        let (kafka, mut rig) = (Kafka::shared(), Rig::new(PROGRAM, Kafka::shared(), 1));
        let proxy = Proxy::start(rig.kinesis.endpoint().trim_start_matches("http://"));
        proxy.set(Link::Slow(ONE_WAY));
        rig.pipeline["sink"] = rig.pipeline["source"].clone();
        rig.sink(
            json!({ "endpoint": format!("http://{}", proxy.address), "aggregate": aggregate }),
        );
        let topic = rig.read_from_kafka(&kafka, 1);
        let send = |count| {
            kafka.send((0..count).map(|_| BaseRecord::to(&topic).key("key").payload(&[b'x'; 64])));
        };
        send(1);
        let worker = rig.start();
        worker.wait_for_metric("records_committed_total", 1);
        let started = Instant::now();
        send(records);
        worker.wait_for_metric("records_committed_total", 1 + records);
        let rate = records as f64 / started.elapsed().as_secs_f64();
        println!("aggregate: {aggregate:<5} {rate:>8.0} records a second");
        worker.stop();
        kafka.delete_topics(&[&topic]);
    }
}
