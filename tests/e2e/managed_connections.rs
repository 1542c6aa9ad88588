//! Connections to managed Kafka: their number, their rate, and clusters without transactions.

use std::time::Duration;

use rdkafka::mocking::MockCluster;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use serde_json::json;
use shardgate_test_rig::{Kafka, Link, Rig};

use crate::{PROGRAM, rig};

const NO_TRANSACTIONS: &str = "does not support transactions";

#[test]
fn a_broker_that_takes_4_connections_and_2_topics_a_second_runs_pipelines() {
    let (kafka, proxy) = Kafka::behind_proxy_with(&[
        "listener.name.proxied.max.connection.creation.rate=4",
        "quota.window.num=2",
    ]);
    kafka.limit_topic_requests(2);
    let mut rig = Rig::new(PROGRAM, kafka, 1);
    rig.sink(json!({ "brokers": proxy.address }));

    // With default settings, the broker holds connections back, and the worker waits for it.
    rig.tool("check", &[]).expect(0, &[]);
    rig.put(10);
    let worker = rig.start();
    rig.finish(worker);

    rig.worker_file["kafka_connections_per_second"] = json!(4);
    let before = proxy.connection_times().len();
    let pipelines = rig.copy_pipeline(5);
    let worker = rig.start();
    for (index, name) in pipelines.iter().enumerate() {
        rig.put_in(index + 1, 0, 1);
        worker.wait_for_state(name, "RUNNING", 1);
    }
    rig.wait_for_all();
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    // A client may use the connections that it has booked a little later, but never earlier.
    let times = &proxy.connection_times()[before..];
    assert!(times.len() > 30);
    for (index, time) in times.iter().enumerate() {
        let earliest = Duration::from_secs((index as u64 / 4).saturating_sub(1));
        assert!(*time - times[0] >= earliest, "connection {index} came too early");
    }
    rig.finish(worker);
}

#[test]
fn a_copy_of_a_named_topic_never_lists_the_cluster_s_other_topics() {
    let (kafka, proxy) = Kafka::behind_proxy();
    kafka.create_topic("someone-elses", 1, &[]);
    // Any answer that names that topic is lost.
    proxy.set(Link::CutAt("someone-elses"));
    let mut rig = Rig::new(PROGRAM, kafka, 1);
    let source = format!("{}.in", rig.name);
    rig.kafka.create_topic(&source, 1, &[]);
    rig.kafka.produce(&source, "key", &rig.ledger.next("key"));
    rig.pipeline["source"] =
        json!({ "type": "kafka", "brokers": proxy.address, "topics": [source] });
    rig.sink(json!({ "brokers": proxy.address }));
    rig.tool("check", &[]).expect(0, &[]);
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn many_pipelines_share_one_admin_client_and_outgrow_a_low_soft_limit_on_descriptors() {
    const SOFT_LIMIT: usize = 100;
    let mut rig = rig(1);
    let pipelines = rig.copy_pipeline(12);
    let worker = rig.start_with_soft_limit(SOFT_LIMIT);
    for (index, name) in pipelines.iter().enumerate() {
        rig.put_in(index + 1, 0, 1);
        worker.wait_for_state(name, "RUNNING", 1);
    }
    assert!(worker.process.threads_and_descriptors().1 > SOFT_LIMIT);
    assert_eq!(worker.get("/healthz").0, 200);
    assert_eq!(worker.process.threads_named("kafka-admin"), 1);
    rig.finish(worker);
}

#[test]
fn pipelines_that_share_a_consumer_each_resume_from_their_own_checkpoints() {
    let mut rig = rig(1);
    let pipelines = rig.copy_pipeline(4);
    for round in 1..=3 {
        (1..=pipelines.len()).for_each(|stream| rig.put_in(stream, 0, stream * round));
        let worker = rig.start();
        rig.wait_for_all();
        let restart = format!("/connectors/{}/tasks/0/restart", pipelines[round]);
        assert_eq!(worker.call("POST", &restart, &json!(null)).0, 204);
        (1..=pipelines.len()).for_each(|stream| rig.put_in(stream, 0, 3));
        rig.finish(worker);
    }
}

/// Points the sink at a mock cluster that has the pipeline's topics. The workers' own topics stay
/// on the real broker.
fn use_mock(rig: &mut Rig) -> MockCluster<'static, rdkafka::producer::DefaultProducerContext> {
    let mock = MockCluster::new(1).unwrap();
    for topic in [rig.name.clone(), rig.checkpoint_topic()] {
        mock.create_topic(&topic, 1, 1).unwrap();
    }
    rig.worker_file["kafka"] = json!({ "brokers": rig.kafka.brokers });
    rig.sink(json!({ "brokers": mock.bootstrap_servers() }));
    mock
}

#[test]
fn a_cluster_that_does_not_offer_transactions_is_named() {
    let mut rig = rig(1);
    let mock = use_mock(&mut rig);
    mock.apiversion(RDKafkaApiKey::EndTxn, None, None).unwrap();
    rig.tool("check", &[]).expect(1, &[NO_TRANSACTIONS]);
    let error = rig.start().wait_for_failure();
    assert!(error.contains(NO_TRANSACTIONS) && error.contains("`brokers`"), "{error}");
}

#[test]
fn a_cluster_that_offers_transactions_and_refuses_them_is_named() {
    let mut rig = rig(1);
    let mock = use_mock(&mut rig);
    let refusals = [RDKafkaRespErr::RD_KAFKA_RESP_ERR_UNSUPPORTED_VERSION; 1000];
    mock.request_errors(RDKafkaApiKey::InitProducerId, &refusals);
    rig.tool("check", &[]).expect(1, &[NO_TRANSACTIONS]);
    rig.start().wait_for_error(NO_TRANSACTIONS);
}

#[test]
fn a_real_cluster_without_transactions_is_named() {
    // Kafka 2.8 has transactions only with ZooKeeper.
    let mut rig = Rig::new(PROGRAM, Kafka::of_version("2.8.2"), 1);
    rig.tool("check", &[]).expect(1, &[NO_TRANSACTIONS]);
    rig.start().wait_for_error(NO_TRANSACTIONS);
}

#[test]
fn a_cluster_too_small_for_its_transaction_log_is_named() {
    let rig = crate::rig_with_broker(1, &["transaction.state.log.replication.factor=3"]);
    rig.tool("check", &[]).expect(1, &["`transaction.state.log.replication.factor`"]);
}
