use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::time::{Instant, sleep};

use super::*;
use crate::{Context, Writer, Written};

/// A key, and a number that is unique.
type Message = (u8, usize);

struct Server<F> {
    limits: Limits,
    answer: F,
}

#[async_trait]
impl<F: Fn(&[&Message]) -> Answer + Send + Sync + 'static> BatchClient for Server<F> {
    type Payload = Message;

    async fn limits(&mut self) -> Result<Limits> {
        Ok(self.limits)
    }

    fn encode(&mut self, record: &Record) -> Result<Item<Message>, String> {
        let (key, number) = (record.key.as_ref().unwrap()[0], record.timestamp.ok_or("no number")?);
        Ok(Item::new(10, (key, number as usize))
            .ordered_by(record.key.clone())
            .to((number % 2 * i64::from(key == 0)).to_string()))
    }

    async fn send(&self, payloads: &[&Message]) -> Result<Answer> {
        sleep(Duration::from_millis(fastrand::u64(1..100))).await;
        Ok((self.answer)(payloads))
    }
}

fn batcher<F>(limits: Limits, answer: F) -> Batcher<Server<F>>
where
    F: Fn(&[&Message]) -> Answer + Send + Sync + 'static,
{
    Batcher::new(Server { limits, answer }, &Context::new("cluster", "pipeline").metrics())
}

fn records(count: usize, keys: u8) -> Vec<Record> {
    let record = |number: usize| {
        let mut record = Record::new(Some(vec![fastrand::u8(..keys)].into()), None);
        record.timestamp = Some(number as i64);
        record
    };
    (0..count).map(record).collect()
}

/// Writes as the runtime does with a dead-letter queue. Returns the indexes of the rejected records.
async fn write_all(writer: &mut impl Writer, records: &[Record]) -> Result<Vec<usize>> {
    let (mut rejected, mut next) = (Vec::new(), 0);
    while next < records.len()
        && let Written::Until(index, _) = writer.write(&records[next..]).await?
    {
        rejected.push(next + index);
        next += index + 1;
    }
    Ok(rejected)
}

#[tokio::test(start_paused = true)]
async fn each_good_record_is_stored_once_and_in_its_key_s_order_through_any_answers() {
    for seed in 0..200 {
        fastrand::seed(seed);
        let (has_item_answers, is_bad) = (seed % 2 == 0, |number: usize| number % 37 == 5);
        let limits = Limits {
            max_items: fastrand::usize(1..50),
            max_keys: fastrand::usize(1..10),
            max_key_bytes: if has_item_answers { 0 } else { fastrand::usize(..200) },
            concurrency: fastrand::usize(1..6),
            max_backoff: Duration::from_millis(100),
            ..Limits::default()
        };
        let stored = Arc::<Mutex<BTreeMap<u8, Vec<usize>>>>::default();
        let shared = Arc::clone(&stored);
        let answer = move |messages: &[&Message]| {
            assert!(messages.len() <= limits.max_items);
            let store = |(key, number): &&Message| {
                shared.lock().unwrap().entry(*key).or_default().push(*number)
            };
            let of_item = |message: &&Message| match fastrand::u8(..5) {
                _ if is_bad(message.1) => Answer::Refused("bad".into()),
                0 => Answer::Failed("failed".into()),
                _ => {
                    store(message);
                    Answer::Accepted
                }
            };
            match fastrand::u8(..10) {
                0 => Answer::Throttled("busy".into(), None),
                1 => Answer::Failed("down".into()),
                _ if messages.len() > 30 => Answer::TooLarge("large".into()),
                _ if has_item_answers => Answer::Items(messages.iter().map(of_item).collect()),
                _ if messages.iter().any(|message| is_bad(message.1)) => {
                    Answer::Refused("bad".into())
                }
                _ => {
                    messages.iter().for_each(store);
                    Answer::Accepted
                }
            }
        };
        let mut records = records(300, fastrand::u8(1..20));
        records[100].timestamp = None;
        let rejected = write_all(&mut batcher(limits, answer), &records).await.unwrap();

        let (bad, good): (Vec<_>, Vec<_>) =
            (0..300).partition(|number| is_bad(*number) || *number == 100);
        let mut expected = BTreeMap::<_, Vec<_>>::new();
        good.into_iter().for_each(|number| {
            expected.entry(records[number].key.as_ref().unwrap()[0]).or_default().push(number)
        });
        assert_eq!((rejected, &*stored.lock().unwrap()), (bad, &expected), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_of_a_key_overtakes_its_rejected_record_before_the_runtime_knows_of_it() {
    let highest = Arc::<Mutex<usize>>::default();
    let shared = Arc::clone(&highest);
    let mut writer = batcher(Limits::default(), move |messages| {
        if messages.iter().any(|message| message.1 == 7) {
            return Answer::Refused("bad".into());
        }
        *shared.lock().unwrap() = messages[messages.len() - 1].1;
        Answer::Accepted
    });
    let mut records = records(20, 1);
    records.iter_mut().for_each(|record| record.key = Some("k".into()));
    assert_eq!(writer.write(&records).await.unwrap(), Written::Until(7, "bad".into()));
    assert_eq!(*highest.lock().unwrap(), 6);
}

#[tokio::test(start_paused = true)]
async fn throttling_is_waited_out_as_asked_and_an_outage_is_reported() {
    let (started, times) = (Instant::now(), Arc::<Mutex<Vec<Instant>>>::default());
    let shared = Arc::clone(&times);
    let mut throttled = batcher(Limits::default(), move |_| {
        shared.lock().unwrap().push(Instant::now());
        if started.elapsed() > Duration::from_hours(1) {
            Answer::Accepted
        } else {
            Answer::Throttled("busy".into(), Some(Duration::from_secs(90)))
        }
    });
    let one = records(1, 1);
    let write = crate::with_deadline(Duration::from_secs(60), throttled.write(&one));
    assert_eq!(write.await.unwrap().unwrap(), Written::All);
    assert!(
        times.lock().unwrap().windows(2).all(|pair| pair[1] - pair[0] >= Duration::from_secs(90))
    );

    let mut down = batcher(Limits::default(), |_| Answer::Failed("down".into()));
    assert_eq!(down.write(&one).await.unwrap_err().to_string(), "down");
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_was_frozen_sends_nothing_more() {
    let mut writer = batcher(Limits::default(), |_| Answer::Accepted);
    writer.restore(&BTreeMap::new()).await.unwrap();
    sleep(Duration::from_hours(1)).await;
    assert!(writer.write(&records(1, 1)).await.is_ok());
    tokio::time::advance(Duration::from_secs(30)).await;
    sleep(Duration::from_secs(5)).await;
    assert!(writer.write(&records(1, 1)).await.unwrap_err().to_string().contains("was frozen"));
}

#[tokio::test(start_paused = true)]
async fn the_newest_item_of_a_key_arrives_last() {
    let arrived = Arc::<Mutex<Vec<usize>>>::default();
    let shared = Arc::clone(&arrived);
    let mut writer = batcher(Limits::default(), move |messages| {
        let mut arrived = shared.lock().unwrap();
        let is_first = arrived.is_empty();
        arrived.extend(messages.iter().map(|message| message.1));
        let answer = |message: &&Message| {
            if is_first && message.1 == 1 {
                Answer::Throttled("busy".into(), None)
            } else {
                Answer::Accepted
            }
        };
        Answer::Items(messages.iter().map(answer).collect())
    });
    let mut records = records(4, 1);
    records.iter_mut().for_each(|record| record.key = Some("k".into()));
    assert_eq!(writer.write(&records).await.unwrap(), Written::All);
    assert_eq!(*arrived.lock().unwrap(), [0, 1, 2, 3, 1, 2, 3]);
}

/// Gives each record a destination of 8 KiB, and refuses every 700th.
#[derive(Default)]
struct LongUrls {
    /// Each payload holds a clone.
    alive: Arc<()>,
    stored: Arc<Mutex<Vec<usize>>>,
}

#[async_trait]
impl BatchClient for LongUrls {
    type Payload = (usize, Arc<()>);

    fn encode(&mut self, record: &Record) -> Result<Item<Self::Payload>, String> {
        assert!(Arc::strong_count(&self.alive) * 8192 < TASK_MEMORY / 4);
        let number = record.timestamp.unwrap() as usize;
        let item = Item::new(10, (number, Arc::clone(&self.alive)));
        Ok(item.ordered_by(record.key.clone()).to(format!("{number:8192}")))
    }

    async fn send(&self, payloads: &[&Self::Payload]) -> Result<Answer> {
        if payloads[0].0 % 700 == 511 {
            return Ok(Answer::Refused("bad".into()));
        }
        self.stored.lock().unwrap().push(payloads[0].0);
        Ok(Answer::Accepted)
    }
}

#[tokio::test(start_paused = true)]
async fn long_destinations_are_not_all_in_memory_at_once() {
    let client = LongUrls::default();
    let stored = Arc::clone(&client.stored);
    let mut writer = Batcher::new(client, &Context::new("cluster", "pipeline").metrics());
    let rejected = write_all(&mut writer, &records(4000, 1)).await.unwrap();
    let (bad, good): (Vec<_>, Vec<_>) = (0..4000).partition(|number| number % 700 == 511);
    assert_eq!((rejected, &*stored.lock().unwrap()), (bad, &good));
}
