//! Notices a consumer that hangs, so that it can be replaced.
//!
//! librdkafka 2.16 can deadlock when it lets go of a broker while asking that broker whether a
//! position is still valid, as when several brokers die at once. The consumer then reports nothing,
//! and any call to it may block for good. So it is watched from outside, and is never freed.

use std::sync::Weak;
use std::time::Duration;

use rdkafka::consumer::Consumer as _;
use shardgate_api::Error;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::Consumer;

const INTERVAL: Duration = Duration::from_secs(5);
const PATIENCE_SECONDS: u32 = 15;

/// Waits until the consumer hangs, or else returns `None` some time after it is dropped.
pub async fn watch_for_hang(consumer: Weak<Consumer>) -> Option<Error> {
    loop {
        sleep(INTERVAL).await;
        if !answers(consumer.clone()).await? {
            let cause = format!("a Kafka consumer has hung for {PATIENCE_SECONDS} s");
            return Some(Error::retry(cause));
        }
    }
}

async fn answers(consumer: Weak<Consumer>) -> Option<bool> {
    let (sender, mut answer) = oneshot::channel();
    let ask = move || {
        if let Some(consumer) = consumer.upgrade() {
            // librdkafka's main thread answers this, without asking a broker.
            let _ = consumer.subscription();
            let _ = sender.send(());
        }
    };
    // Not one of the runtime's threads: those are waited for when the worker stops.
    if std::thread::Builder::new().name("kafka-watchdog".into()).spawn(ask).is_err() {
        return Some(true);
    }
    // Second by second, so that a pause of the whole process counts as one.
    for _ in 0..PATIENCE_SECONDS {
        if let Ok(answer) = timeout(Duration::from_secs(1), &mut answer).await {
            return answer.ok().map(|()| true);
        }
    }
    Some(false)
}
