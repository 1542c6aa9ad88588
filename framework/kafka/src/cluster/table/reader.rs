//! The thread that reads a table. If its consumer hangs, a new consumer continues at the same
//! offset.

use std::sync::{Arc, Weak};
use std::time::Duration;

use rdkafka::consumer::Consumer as _;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::{Message, Offset};
use shardgate_api::Result;
use shardgate_log::{Run, Selection, Snapshotter};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

use super::Contents;
use crate::client::AnyClient;
use crate::client::errors::{Acl, classify, is_transient, thread_spawn_error};
use crate::store::log::first_partition;
use crate::{Connection, Consumer, watch_for_hang};

const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Reader {
    connection: Connection,
    topic: String,
    group: String,
    contents: watch::Sender<Contents>,
    snapshots: Option<Arc<Snapshotter>>,
}

/// Reads the records after `first` in the background, until all receivers are dropped.
pub(super) async fn start(
    connection: &Connection,
    topic: &str,
    group: &str,
    first: Contents,
    snapshots: Option<Arc<Snapshotter>>,
) -> Result<watch::Receiver<Contents>> {
    let (contents, receiver) = watch::channel(first);
    let reader = Reader {
        connection: connection.clone(),
        topic: topic.into(),
        group: group.into(),
        contents,
        snapshots,
    };
    let (mut consumer, mut guard) = reader.spawn().await?;
    tokio::spawn(async move {
        while let Some(mut error) = watch_for_hang(consumer).await {
            drop(guard);
            (consumer, guard) = loop {
                warn!(topic = reader.topic, %error, "reading with a new consumer");
                match reader.spawn().await {
                    Ok(next) => break next,
                    Err(_) if reader.contents.is_closed() => return,
                    Err(failure) => error = failure,
                }
                tokio::time::sleep(RETRY).await;
            };
        }
    });
    Ok(receiver)
}

impl Reader {
    /// Starts a consumer thread. The thread stops changing the contents once the guard is dropped.
    async fn spawn(&self) -> Result<(Weak<Consumer>, DropGuard)> {
        let fixed = [("group.id", &*self.group), ("fetch.error.backoff.ms", "50")];
        let consumer = Arc::new(self.connection.consumer(&[], &fixed).await?);
        let (reader, replaced) = (self.clone(), CancellationToken::new());
        let handles = (Arc::downgrade(&consumer), replaced.clone().drop_guard());
        let follow = move || reader.follow(&consumer, &replaced);
        std::thread::Builder::new()
            .name("kafka-reader".into())
            .spawn(follow)
            .map_err(thread_spawn_error)?;
        Ok(handles)
    }

    fn follow(&self, consumer: &Consumer, replaced: &CancellationToken) {
        let topic = &self.topic;
        let change = |change: &mut dyn FnMut(&mut Contents)| {
            self.contents.send_modify(|now| {
                if !replaced.is_cancelled() {
                    change(now);
                }
            });
        };
        let fail = |error| {
            let error =
                classify(format_args!("read {topic}"), &error, &[Acl::Topic("Read", topic)]);
            change(&mut |now| now.error = Some(error.clone()));
        };
        let assign = || {
            let end = self.contents.borrow().end;
            let offset = if end == 0 { Offset::Beginning } else { Offset::Offset(end) };
            let partition = first_partition(consumer, topic, offset);
            partition.and_then(|partition| consumer.assign(&partition)).unwrap_or_else(fail);
        };
        assign();
        while !self.contents.is_closed() && !replaced.is_cancelled() {
            consumer.renew_token();
            match consumer.poll(Duration::from_millis(250)) {
                Some(Ok(message)) => {
                    let (mut run, key) = (Run::default(), message.key().unwrap_or_default());
                    run.add(message.offset(), key, message.payload(), Selection::Entries(None));
                    self.snapshots.iter().for_each(|snapshots| snapshots.observe(&run));
                    change(&mut |now| {
                        run.take_entries().for_each(|(offset, entry)| now.set_entry(entry, offset));
                        now.end = message.offset() + 1;
                    });
                }
                // The topic was deleted and created again.
                Some(Err(error)) if error.rdkafka_error_code() == Some(Code::AutoOffsetReset) => {
                    change(&mut |now| *now = Contents::default());
                    self.snapshots.iter().for_each(|snapshots| snapshots.reset());
                    assign();
                }
                Some(Err(error)) if !is_transient(&error) => fail(error),
                Some(Err(_)) | None => {}
            }
        }
    }
}
