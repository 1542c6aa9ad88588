//! Three workers on three real brokers, with a proxy on every path. `tests/chaos/run` starts this.
//!
//! `load` puts numbered records, `checker` follows the topics, and `faults` or `soak` makes trouble.

mod checker;
mod cluster;
mod faults;
mod load;
mod soak;

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use checker::Topic;
use cluster::{Cluster, Mode};
use rdkafka::ClientConfig;
use shardgate_kinesis_fake::{ACCOUNT, FakeKinesis};
use shardgate_test_rig::Stop;

/// How long after the last fault every record must be visible. It outlasts a transaction's timeout.
const CATCH_UP: Duration = Duration::from_secs(150);

/// How long the checker waits for a record before it tries another consumer.
const DISTRUST: Duration = Duration::from_secs(40);

type Verdict<T = ()> = Result<T, String>;

/// What is put, and what has arrived.
struct Traffic {
    kinesis: FakeKinesis,
    client: ClientConfig,
    plain: &'static Topic,
    batches: &'static Topic,
    letters: &'static Topic,
}

impl Traffic {
    fn topics(&self) -> [&'static Topic; 3] {
        [self.plain, self.batches, self.letters]
    }

    /// Waits for all that was put so far, and returns how long that took.
    fn catch_up(&self) -> Verdict<Duration> {
        let (began, goals) = (Instant::now(), self.topics().map(|topic| (topic, topic.put())));
        let mut trusted = began;
        for (index, (topic, goal)) in goals.iter().enumerate() {
            while let Some(missing) = topic.lacks(goal)? {
                if began.elapsed() > CATCH_UP {
                    return Err(format!("stalled: {missing}"));
                }
                if trusted.elapsed() > DISTRUST {
                    eprintln!("{missing} so far; the checker takes new consumers");
                    goals[index..].iter().for_each(|(topic, _)| topic.follow(&self.client));
                    trusted = Instant::now();
                }
                thread::sleep(Duration::from_millis(50));
            }
        }
        Ok(began.elapsed())
    }
}

type Trouble = fn(&mut Cluster, &Traffic, Duration) -> Verdict;

fn run(cluster: &mut Cluster, traffic: &Traffic, trouble: Trouble, length: Duration) -> Verdict {
    traffic.topics().iter().for_each(|topic| topic.follow(&traffic.client));
    let has_put_all = false.into();
    thread::scope(|scope| {
        let _stop = Stop(&has_put_all);
        scope.spawn(|| load::put(traffic, &has_put_all));
        thread::sleep(Duration::from_secs(1));
        traffic.catch_up()?;
        trouble(cluster, traffic, length)
    })?;
    traffic.catch_up()?;

    // What was visible once must still be there, and a stop must add nothing.
    cluster.stop_workers();
    for topic in traffic.topics() {
        let count = topic.read_whole(&traffic.client)?;
        println!("{count:>10} records in `{}`, each once and in order", topic.name);
    }
    cluster.check_logs()?;

    print!("{}", cluster.verify("plain").expect(0, &["EXACT"]).stdout);
    // The `batch` transform depends on the clock.
    cluster.verify("batches").expect(3, &["UNKNOWN"]);
    Ok(())
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let modes = [("faults", Mode::Faults), ("upgrade", Mode::Upgrade), ("soak", Mode::Soak)];
    let mode =
        modes.into_iter().find(|(name, _)| arguments.first().is_some_and(|first| first == name));
    let (Some((_, mode)), Some(Ok(seconds))) = (mode, arguments.get(1).map(|text| text.parse()))
    else {
        eprintln!("usage: tests/chaos/run faults|upgrade|soak SECONDS");
        return ExitCode::from(2);
    };
    let trouble: Trouble = if mode == Mode::Soak { soak::watch } else { faults::inflict };

    let kinesis = FakeKinesis::start(4).unwrap();
    kinesis.add_stream(ACCOUNT, cluster::SECOND_STREAM, 3);
    let mut cluster = Cluster::start(&kinesis, mode);
    let [plain, batches, letters] = [("plain", 1000), ("batches", 40), ("letters", 40)]
        .map(|(name, keys)| &*Box::leak(Box::new(Topic::new(name, keys))));
    let traffic = Traffic { kinesis, client: cluster.client(), plain, batches, letters };
    match run(&mut cluster, &traffic, trouble, Duration::from_secs(seconds)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(violation) => {
            eprintln!("{violation}\nThe logs are in {}", cluster.keep_logs().display());
            ExitCode::FAILURE
        }
    }
}
