//! `shardgate demo`: runs a real worker on a fake Kinesis, and checks what reaches Kafka.

mod cluster;
mod orders;
mod stay;
mod topic;
mod tree;
mod worker;

use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use shardgate_kinesis_fake::{FakeKinesis, Stream};

use crate::cluster::Cluster;
use crate::orders::Orders;
use crate::topic::Topic;
use crate::worker::Worker;

const ORDERS_PER_ROUND: usize = 5_000;

/// The timeout of each step.
const PATIENCE: Duration = Duration::from_secs(60);

/// Runs the demo against the Kafka cluster at `brokers`, or else against a mock. With `stay`, the
/// demo keeps running until Ctrl-C.
pub fn run(brokers: Option<&str>, stay: bool) -> ExitCode {
    match demo(brokers, stay) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

struct Demo<'a> {
    cluster: &'a Cluster,
    kinesis: FakeKinesis,
    orders: Orders,
    worker: Worker,
    committed: Topic,
}

fn demo(brokers: Option<&str>, stay: bool) -> Result<()> {
    let cluster = Cluster::open(brokers)?;
    let kinesis = FakeKinesis::start(2)?;
    println!("Kinesis: a fake with 2 shards, at {}", kinesis.endpoint());
    println!("Kafka:   {cluster}\n");
    let mut demo = Demo {
        worker: Worker::start(&cluster, &kinesis)?,
        committed: Topic::open(&cluster, &cluster.topic(), "read_committed")?,
        orders: Orders::default(),
        cluster: &cluster,
        kinesis,
    };

    demo.round("wrote orders, some in KPL aggregates", |_| ())?;
    let [_, upper] = demo.round("split shard 0", |stream| stream.split(0))?;
    if cluster.is_real() {
        demo.crash_in_a_transaction()?;
    }
    demo.round("merged shards 3 and 1", |stream| stream.merge(upper, 1))?;
    demo.finish(stay)
}

impl Demo<'_> {
    /// Writes orders while the worker reads them, and applies `change` halfway. Then waits until
    /// the orders reach Kafka.
    fn round<T>(&mut self, event: &str, change: impl FnOnce(&mut Stream) -> T) -> Result<T> {
        self.trickle(ORDERS_PER_ROUND / 2);
        let changed = self.kinesis.stream(change);
        self.trickle(ORDERS_PER_ROUND / 2);
        self.wait(|demo| Ok(demo.committed.poll()?.len() >= demo.orders.count()))?;
        self.report(event);
        Ok(changed)
    }

    fn trickle(&mut self, orders: usize) {
        for _ in 0..5 {
            self.orders.put(&self.kinesis, orders / 5);
            sleep(Duration::from_millis(100));
        }
    }

    fn crash_in_a_transaction(&mut self) -> Result<()> {
        let mut uncommitted = Topic::open(self.cluster, &self.cluster.topic(), "read_uncommitted")?;
        let before = self.orders.count();
        let mut wait_for =
            |demo: &mut Self, count| demo.wait(|_| Ok(uncommitted.poll()?.len() >= count));
        wait_for(self, before)?;
        self.orders.put(&self.kinesis, ORDERS_PER_ROUND);
        wait_for(self, before + 1)?;
        self.worker.kill()?;
        let open = uncommitted.poll()?.len() - self.committed.poll()?.len();
        self.report(&format!("kill -9, with {open} in open transactions"));
        self.worker.restart()?;
        self.round("restarted the worker", |_| ())
    }

    fn finish(mut self, stay: bool) -> Result<()> {
        self.worker.stop()?;
        let checkpoints = Topic::read_whole(self.cluster, &self.cluster.checkpoint_topic())?;
        println!("\n{}", self.kinesis.stream(|stream| tree::draw(stream, &checkpoints)));
        self.orders.check(&Topic::read_whole(self.cluster, &self.cluster.topic())?)?;
        println!("OK: all {} orders arrived exactly once, in order per key.", self.orders.count());
        if stay { stay::run(&self.kinesis, &mut self.worker) } else { Ok(()) }
    }

    fn wait(&mut self, mut is_done: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !is_done(self)? {
            self.worker.check_alive()?;
            if Instant::now() > deadline {
                bail!(
                    "only {} of {} orders arrived. The worker's log:\n{}",
                    self.committed.poll()?.len(),
                    self.orders.count(),
                    self.worker.log()
                );
            }
            sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    fn report(&self, event: &str) {
        println!(
            "{event:<44} in Kinesis {:>6}   in Kafka {:>6}",
            self.orders.count(),
            self.committed.len()
        );
    }
}
