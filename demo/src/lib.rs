//! `shardgate demo`: runs a real worker through a reshard and a crash, and checks what reaches Kafka.

mod cluster;
mod orders;
mod remote;
mod signals;
mod stay;
mod stream;
mod topic;
mod tree;
mod worker;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use shardgate_kinesis_fake::FakeKinesis;
use shardgate_worker::{DemoKafka, DemoSettings};
use tokio::runtime::{Handle, Runtime};

use crate::cluster::Cluster;
use crate::orders::Orders;
use crate::remote::{RemoteStream, Service};
use crate::stream::DemoStream;
use crate::topic::Topic;
use crate::worker::{Credentials, Worker};

const ORDERS_PER_ROUND: usize = 5_000;

/// The timeout of each step.
const PATIENCE: Duration = Duration::from_secs(60);

/// Whether something that the demo has created could not be deleted.
static HAS_LEFTOVERS: AtomicBool = AtomicBool::new(false);

/// Runs the demo.
pub fn run(settings: DemoSettings) -> ExitCode {
    let outcome = Runtime::new().map_err(Into::into).and_then(|runtime| {
        let (_entered, handle) = (runtime.enter(), runtime.handle());
        match (&settings.kinesis, &settings.kafka) {
            (Some(kinesis), Some(kafka)) => on_own_services(kinesis, kafka, &settings, handle),
            _ => on_the_fake(&settings, handle),
        }
    });
    match outcome {
        Ok(()) if HAS_LEFTOVERS.load(Ordering::Relaxed) => ExitCode::FAILURE,
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// It cannot panic, because the terminal may be gone, and more may have to be deleted.
fn report_deletion(what: &str, outcome: Result<()>) {
    let _ = match outcome {
        Ok(()) => writeln!(io::stdout(), "Deleted {what}."),
        Err(error) => {
            HAS_LEFTOVERS.store(true, Ordering::Relaxed);
            writeln!(io::stderr(), "error: you must delete {what} yourself: {error:#}")
        }
    };
}

fn on_the_fake(settings: &DemoSettings, runtime: &Handle) -> Result<()> {
    signals::catch()?;
    let kafka = settings.kafka.as_ref();
    let cluster = Cluster::open(kafka, &cluster::new_name(kafka), runtime)?;
    let kinesis = FakeKinesis::start(2)?;
    println!("Kinesis: a fake with 2 shards, at {}", kinesis.endpoint());
    match kafka {
        Some(kafka) => println!("Kafka:   a real cluster at {}\n", kafka.connection.brokers()),
        None => println!(
            "Kafka:   a mock broker, which cannot abort a transaction and so cannot show a crash.\n         \
             For that, pass --brokers with a real one.\n"
        ),
    }
    let mut worker = Demo::run(&cluster, &kinesis, Credentials::Fake)?;
    if settings.stays { stay::run(&kinesis, &mut worker) } else { Ok(()) }
}

fn on_own_services(
    kinesis: &str,
    kafka: &DemoKafka,
    settings: &DemoSettings,
    runtime: &Handle,
) -> Result<()> {
    let service = Service::new(kinesis, runtime)?;
    let is_wanted = |mode: &&str| settings.mode.as_ref().is_none_or(|only| only == mode);
    let modes = ["polling", "fan_out"].into_iter().filter(is_wanted);
    let runs: Vec<_> = modes.map(|mode| (mode, cluster::new_name(Some(kafka)))).collect();
    println!(
        "The demo creates these, one mode at a time, and deletes them afterwards, also after Ctrl-C."
    );
    for (mode, name) in &runs {
        let consumer = if *mode == "fan_out" { ", and a fan-out consumer on it" } else { "" };
        println!(
            "\nFor {mode}:\n  At {}: the stream {name} with up to 3 open shards{consumer}",
            service.place()
        );
        println!(
            "  At {}: the topics {}",
            kafka.connection.brokers(),
            cluster::topics(name).join(", ")
        );
        println!(
            "  There too, until Kafka expires them: the group {name}, and transactional ids that begin with {name}."
        );
    }
    if !settings.is_confirmed {
        confirm()?;
    }
    signals::catch()?;
    for (mode, name) in &runs {
        println!("\n== {mode}");
        let cluster = Cluster::open(Some(kafka), name, runtime)?;
        let stream = RemoteStream::create(&service, name, mode)?;
        Demo::run(&cluster, &stream, Credentials::Inherited)
            .with_context(|| format!("with {mode}"))?;
    }
    Ok(())
}

fn confirm() -> Result<()> {
    ensure!(
        io::stdin().is_terminal(),
        "nothing was created. Without a terminal, pass --yes to go on"
    );
    print!("\nAWS charges for shards and consumers by the hour. Go on? [y/N] ");
    io::stdout().flush()?;
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was created");
    Ok(())
}

struct Demo<'a> {
    cluster: &'a Cluster,
    stream: &'a dyn DemoStream,
    orders: Orders,
    worker: Worker,
    committed: Topic,
}

impl<'a> Demo<'a> {
    /// Returns the worker, which is stopped.
    fn run(
        cluster: &'a Cluster,
        stream: &'a dyn DemoStream,
        credentials: Credentials,
    ) -> Result<Worker> {
        let worker = Worker::start(cluster, stream.source(), credentials)?;
        let committed = Topic::open(cluster, &cluster.topic(), "read_committed");
        let committed = committed.map_err(|error| worker.explain(&error.to_string()))?;
        let mut demo = Self { cluster, stream, orders: Orders::default(), worker, committed };

        demo.round("wrote orders, some in KPL aggregates", || Ok(()))?;
        demo.round("split shard 0", || stream.split())?;
        if cluster.is_real() {
            demo.crash_in_a_transaction()?;
        }
        demo.round("merged shards 3 and 1", || stream.merge())?;
        demo.finish()
    }

    /// Writes orders while the worker reads them, and applies `change` halfway. Then waits until
    /// the orders reach Kafka.
    fn round(&mut self, event: &str, change: impl FnOnce() -> Result<()>) -> Result<()> {
        self.trickle(ORDERS_PER_ROUND / 2)?;
        change()?;
        self.trickle(ORDERS_PER_ROUND / 2)?;
        self.wait(|demo| Ok(demo.committed.poll()?.len() >= demo.orders.count()))?;
        self.report(event);
        Ok(())
    }

    fn trickle(&mut self, orders: usize) -> Result<()> {
        for _ in 0..5 {
            self.stream.put(self.orders.next_entries(orders / 5))?;
            signals::pause(Duration::from_millis(100))?;
        }
        Ok(())
    }

    fn crash_in_a_transaction(&mut self) -> Result<()> {
        let mut uncommitted = Topic::open(self.cluster, &self.cluster.topic(), "read_uncommitted")?;
        let before = self.orders.count();
        let mut wait_for =
            |demo: &mut Self, count| demo.wait(|_| Ok(uncommitted.poll()?.len() >= count));
        wait_for(self, before)?;
        // Writing all orders can outlast a transaction, so the kill follows the last few.
        self.stream.put(self.orders.next_entries(ORDERS_PER_ROUND - 10))?;
        let before = self.orders.count();
        self.stream.put(self.orders.next_entries(10))?;
        wait_for(self, before + 1)?;
        self.worker.kill()?;
        let open = uncommitted.poll()?.len() - self.committed.poll()?.len();
        self.report(&format!("kill -9, with {open} in open transactions"));
        self.worker.restart()?;
        self.round("restarted the worker", || Ok(()))
    }

    fn finish(mut self) -> Result<Worker> {
        self.worker.stop()?;
        let checkpoints = Topic::read_whole(self.cluster, &self.cluster.checkpoint_topic())?;
        println!("\n{}", tree::draw(&self.stream.shards()?, &checkpoints));
        self.orders.check(&Topic::read_whole(self.cluster, &self.cluster.topic())?)?;
        println!("OK: all {} orders arrived exactly once, in order per key.", self.orders.count());
        Ok(self.worker)
    }

    fn wait(&mut self, mut is_done: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !is_done(self)? {
            self.worker.check_alive()?;
            if Instant::now() > deadline {
                let (arrived, written) = (self.committed.poll()?.len(), self.orders.count());
                bail!(self.worker.explain(&format!("only {arrived} of {written} orders arrived")));
            }
            signals::pause(Duration::from_millis(10))?;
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
