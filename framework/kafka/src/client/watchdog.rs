//! Detects a hung consumer, so that it can be replaced.
//!
//! librdkafka 2.16 can deadlock if it removes a broker while it validates a position with that
//! broker, for example when several brokers die at once. The consumer then reports nothing, and any
//! call to it may block forever. So the consumer is watched from another thread, and a hung
//! consumer is never freed.

use std::sync::Weak;
use std::time::Duration;

use rdkafka::consumer::Consumer as _;
use shardgate_api::Error;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::Consumer;

const INTERVAL: Duration = Duration::from_secs(5);
const HANG_SECONDS: u32 = 15;

/// Returns an error once the consumer has hung for 15 s, which a deadlock in librdkafka can cause.
/// The caller should then abandon the consumer and its thread, and create a new consumer.
///
/// Returns `None` some time after the consumer is dropped. Cancel safe.
pub async fn watch_for_hang(consumer: Weak<Consumer>) -> Option<Error> {
    loop {
        sleep(INTERVAL).await;
        if !responds(consumer.clone()).await? {
            let cause = format!("a Kafka consumer has hung for {HANG_SECONDS} s");
            return Some(Error::retry(cause));
        }
    }
}

async fn responds(consumer: Weak<Consumer>) -> Option<bool> {
    let (sender, mut response) = oneshot::channel();
    let call = move || {
        if let Some(consumer) = consumer.upgrade() {
            // librdkafka's main thread serves this call, without a request to a broker.
            let _ = consumer.subscription();
            let _ = sender.send(());
        }
    };
    // Use a plain thread, because the runtime waits for its own blocking threads when the worker
    // stops.
    if std::thread::Builder::new().name("kafka-watchdog".into()).spawn(call).is_err() {
        return Some(true);
    }
    // Wait in one-second steps, so that a pause of the whole process counts as only one second.
    for _ in 0..HANG_SECONDS {
        if let Ok(response) = timeout(Duration::from_secs(1), &mut response).await {
            return response.ok().map(|()| true);
        }
    }
    Some(false)
}
