//! Tests of the `shardgate` binary on real Apache Kafka. `tests/run` starts the broker.

mod api;
mod api_input;
mod aws_access;
mod aws_identity;
mod backfills;
mod clients;
mod cluster;
mod commits;
mod conformance;
mod connect;
mod crashes;
mod custom;
mod cutover;
mod dead_letters;
mod deadlines;
mod debezium;
mod demo;
mod fan_out;
mod fencing;
mod files;
mod fixtures;
mod formats;
mod history;
mod http_sink;
mod iceberg;
mod incidents;
mod kafka_backlogs;
mod kafka_source;
mod kcl;
mod kinesis_local;
mod kinesis_service;
mod kinesis_sink;
mod loading;
mod local;
mod losses;
mod managed_connections;
mod managed_topics;
mod manual;
mod memory_report;
mod modes;
mod offsets;
mod opensearch;
mod outages;
mod page;
mod pairs;
mod pasted;
mod polling;
mod postgres;
mod postgres_connections;
mod postgres_evolution;
mod postgres_history;
mod postgres_replica;
mod postgres_timeouts;
mod postgres_values;
mod preflight;
mod records;
mod replay;
mod replay_safety;
mod rotation;
mod s3;
mod s3_access;
mod secrets;
mod security;
mod shard_ends;
mod sink;
mod slow;
mod snapshots;
mod starts;
mod state;
mod streams;
mod survival;
mod transforms;
mod upgrade;
mod verify;
mod worker_file;

use shardgate_test_rig::{Kafka, Rig};

const PROGRAM: &str = env!("CARGO_BIN_EXE_shardgate");

/// A pipeline from a stream of `shards` shards into the shared broker.
fn rig(shards: usize) -> Rig {
    Rig::new(PROGRAM, Kafka::shared(), shards)
}

/// The same, into a broker that compacts within a second. No topic may ask for that.
fn rig_with_eager_compaction(shards: usize) -> Rig {
    rig_with_broker(
        shards,
        &["log.cleaner.max.compaction.lag.ms=100", "log.cleaner.delete.retention.ms=500"],
    )
}

/// The same, into a broker of the test's own.
fn rig_with_broker(shards: usize, settings: &[&str]) -> Rig {
    let mut kafka = Kafka::own(settings);
    kafka.start();
    Rig::new(PROGRAM, kafka, shards)
}
