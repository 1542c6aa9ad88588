//! Admin calls that list the cluster's brokers. Unlike `rdkafka`'s metadata request, they request
//! no topic.

use std::ptr;
use std::time::Duration;

use rdkafka::bindings as c;

use super::{AdminResult, list, send_request};
use crate::client::AnyClient;

/// Returns the ids of the brokers that the client knows. A new client waits for its first response.
pub(crate) fn known_brokers(client: &impl AnyClient, timeout: Duration) -> Vec<i32> {
    client.base().fetch_cluster_id(timeout);
    let (client, mut count) = (client.base().native_ptr(), 0);
    // SAFETY: the client is alive. The list has `count` items, and is freed after it is copied.
    unsafe {
        let first = c::rd_kafka_brokers_learned_ids(client, &mut count);
        let ids = list(first, count).to_vec();
        c::rd_kafka_mem_free(client, first.cast());
        ids
    }
}

/// Asks `broker` for the ids of the live brokers.
pub(crate) fn live_brokers(
    client: &impl AnyClient,
    broker: i32,
    timeout: Duration,
) -> AdminResult<Vec<i32>> {
    // SAFETY: the options and the queue are alive.
    let send = |client, options: *mut _, queue| unsafe {
        c::rd_kafka_AdminOptions_set_broker(options, broker, ptr::null_mut(), 0);
        c::rd_kafka_DescribeCluster(client, options, queue);
    };
    send_request(client, timeout, send, brokers_in)
}

/// # Safety
///
/// `event` is a live response to DescribeCluster.
unsafe fn brokers_in(event: *mut c::rd_kafka_event_t) -> AdminResult<Vec<i32>> {
    // SAFETY: all of these point into the event, and the list has `count` items.
    unsafe {
        let (result, mut count) = (c::rd_kafka_event_DescribeCluster_result(event), 0);
        let nodes = c::rd_kafka_DescribeCluster_result_nodes(result, &mut count);
        Ok(list(nodes, count).iter().map(|&node| c::rd_kafka_Node_id(node)).collect())
    }
}
