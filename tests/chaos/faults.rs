//! Bursts of faults that overlap. After each burst, everything that was put must become visible.

use std::collections::BTreeMap;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use shardgate_kinesis_fake::{Call, Fault};
use shardgate_test_rig::{END_TXN, Isolation, Keep, Link, Proxy};

use crate::cluster::{COUNT, Cluster, PIPELINES, checkpoint_topic};
use crate::{Traffic, Verdict, load};

/// Produce, InitProducerId and AddPartitionsToTxn.
const OTHER_REQUESTS: [u8; 3] = [0, 22, 24];

/// What a fault is done to. It suffers one at a time.
#[derive(Clone, Copy, PartialEq)]
enum Victim {
    Worker(usize),
    Broker(usize),
    /// Those of a worker, or after them those between the brokers.
    Links(usize),
    Kinesis,
}

type Cure = Box<dyn FnOnce(&mut Cluster, &Traffic)>;

struct Storm<'a> {
    cluster: &'a mut Cluster,
    traffic: &'a Traffic,
    began: Instant,
    wounds: Vec<(Victim, Instant, Cure)>,
    /// Whether a change may have been stored in format 2, which the release cannot read.
    has_edited: bool,
    faults: BTreeMap<&'static str, usize>,
    /// By error code: how the brokers answered the EndTxn requests that came late.
    late_answers: BTreeMap<i16, usize>,
}

pub fn inflict(cluster: &mut Cluster, traffic: &Traffic, length: Duration) -> Verdict {
    let (wounds, faults, late_answers) = Default::default();
    let mut storm = Storm {
        cluster,
        traffic,
        began: Instant::now(),
        has_edited: false,
        wounds,
        faults,
        late_answers,
    };
    let mut catch_ups = Vec::new();
    let is_upgrade = storm.cluster.is_release.contains(&true);
    while storm.began.elapsed() < length || is_upgrade && catch_ups.len() < 3 {
        storm.begin_burst(is_upgrade.then_some(catch_ups.len()));
        for _ in 0..fastrand::usize(4..16) {
            storm.strike();
            storm.pass(Duration::from_millis(fastrand::u64(..1500)));
        }
        while !storm.wounds.is_empty() {
            storm.pass(Duration::from_millis(100));
        }
        if storm.has_edited {
            (0..COUNT).for_each(|number| storm.upgrade(number));
        }
        catch_ups.push(traffic.catch_up()?);
        storm.cluster.wait_for_brokers();
        storm.log(&format!("caught up after {:.1?}", catch_ups[catch_ups.len() - 1]));
    }

    catch_ups.sort();
    storm.faults.iter().for_each(|(name, count)| println!("{count:>10} {name}"));
    println!("{:>10} faults in {} bursts", storm.faults.values().sum::<usize>(), catch_ups.len());
    let [median, most] = [catch_ups.len() / 2, catch_ups.len() - 1].map(|index| catch_ups[index]);
    println!("{median:>10.1?} from a burst's end until all is visible, and at most {most:.1?}");
    for (code, count) in &storm.late_answers {
        println!("{count:>10} late EndTxn requests got the error code {code}");
    }
    for (what, text) in [("stored", "stored a snapshot"), ("read", "reading a snapshot")] {
        println!("{:>10} snapshots were {what}", storm.cluster.count_in_logs(text));
    }
    let left = storm.cluster.brokers[0].read(&checkpoint_topic(PIPELINES[0]), Isolation::Committed);
    if !left.iter().any(|record| record.key.starts_with(r#"["start","#)) {
        return Err("the checkpoints are not in format 2".into());
    }
    let offsets = left.last().map_or(0, |last| last.offset);
    println!("{:>10} checkpoints are left of {offsets} offsets", left.len());
    Ok(())
}

fn one_of<T: Clone>(choices: &[T]) -> T {
    fastrand::choice(choices).unwrap().clone()
}

impl Storm<'_> {
    fn log(&self, what: &str) {
        eprintln!("{:>7.1} s  {what}", self.began.elapsed().as_secs_f64());
    }

    fn pass(&mut self, time: Duration) {
        sleep(time);
        for (_, _, cure) in self.wounds.extract_if(.., |(_, due, _)| *due <= Instant::now()) {
            cure(self.cluster, self.traffic);
        }
    }

    /// Begins what the burst's faults then fall into. `upgrade_step` counts the bursts of an upgrade.
    fn begin_burst(&mut self, upgrade_step: Option<usize>) {
        if fastrand::bool() {
            self.cluster.brokers[0].lengthen(&checkpoint_topic(one_of(&PIPELINES)));
            self.count("a snapshot falls due");
        }
        match upgrade_step {
            Some(0) => self.upgrade(fastrand::usize(..COUNT)),
            // The first of these edits may still be carried out by the release, in format 1.
            Some(step @ (1 | 2)) => {
                (0..PIPELINES.len())
                    .for_each(|pipeline| self.cluster.define(pipeline, 4 + step as u32));
                self.has_edited = true;
                self.count("an edit migrates the format");
            }
            _ => {}
        }
    }

    fn upgrade(&mut self, number: usize) {
        if self.cluster.is_release[number] {
            self.cluster.workers[number].take().unwrap().kill();
            self.cluster.start_worker(number);
            self.count("a worker is upgraded");
        }
    }

    fn count(&mut self, fault: &'static str) {
        self.log(fault);
        *self.faults.entry(fault).or_default() += 1;
    }

    fn strike(&mut self) {
        let (number, pipeline) = (fastrand::usize(..COUNT), fastrand::usize(..PIPELINES.len()));
        let fault = match fastrand::u8(..32) {
            0..3 => self.kill_worker(number),
            3..6 => self.freeze_worker(number),
            6..8 => self.strike_broker(number, ["a broker is killed", "a broker is frozen"]),
            8..10 => self.cluster.coordinator(PIPELINES[pipeline]).and_then(|number| {
                self.strike_broker(number, ["a coordinator is killed", "a coordinator is frozen"])
            }),
            10..19 => self.spoil_links(fastrand::usize(..=COUNT)),
            19..24 => self.delay_request(number, END_TXN).then_some("an EndTxn comes late"),
            24..26 => self
                .delay_request(number, one_of(&OTHER_REQUESTS))
                .then_some("another request comes late"),
            26..28 => self.trouble_kinesis(),
            28..31 => {
                self.traffic.kinesis.stream_at(pipeline, load::reshard);
                Some("a stream is resharded")
            }
            _ => {
                self.cluster.define(pipeline, fastrand::u32(1..=4));
                self.has_edited = true;
                Some("`tasks` is edited")
            }
        };
        if let Some(fault) = fault {
            self.count(fault);
        }
    }

    fn is_well(&self, victim: Victim) -> bool {
        self.wounds.iter().all(|(wounded, ..)| *wounded != victim)
    }

    /// Some wounds outlast a worker's session, and a few the deadlines of its calls.
    fn wound(
        &mut self,
        victim: Victim,
        cure: impl FnOnce(&mut Cluster, &Traffic) + 'static,
    ) -> Option<()> {
        let longest = if fastrand::u8(..30) == 0 { 30_000 } else { one_of(&[500, 3000, 8000]) };
        let due = Instant::now() + Duration::from_millis(fastrand::u64(..longest));
        self.is_well(victim).then(|| self.wounds.push((victim, due, Box::new(cure))))
    }

    fn kill_worker(&mut self, number: usize) -> Option<&'static str> {
        self.wound(Victim::Worker(number), move |cluster, _| cluster.start_worker(number))?;
        self.cluster.workers[number].take()?.kill();
        Some("a worker is killed")
    }

    fn freeze_worker(&mut self, number: usize) -> Option<&'static str> {
        self.wound(Victim::Worker(number), move |cluster, _| {
            cluster.workers[number].as_ref().unwrap().process.thaw()
        })?;
        self.cluster.workers[number].as_ref()?.process.freeze();
        Some("a worker is frozen")
    }

    fn strike_broker(
        &mut self,
        number: usize,
        [killed, frozen]: [&'static str; 2],
    ) -> Option<&'static str> {
        if fastrand::bool() {
            self.wound(Victim::Broker(number), move |cluster, _| cluster.brokers[number].launch())?;
            self.cluster.brokers[number].process().kill();
            Some(killed)
        } else {
            self.wound(Victim::Broker(number), move |cluster, _| {
                cluster.brokers[number].process().thaw()
            })?;
            self.cluster.brokers[number].process().freeze();
            Some(frozen)
        }
    }

    fn ways(&self, from: usize) -> Vec<Proxy> {
        self.cluster.to_brokers.iter().map(|ways| ways[from].clone()).collect()
    }

    fn spoil_links(&mut self, from: usize) -> Option<&'static str> {
        let mut ways = self.ways(from);
        ways.extend(self.cluster.to_kinesis.get(from).cloned());
        fastrand::shuffle(&mut ways);
        ways.truncate(fastrand::usize(1..=ways.len()));
        let (link, fault) = one_of(&[
            (Link::Slow(Duration::from_millis(fastrand::u64(20..600))), "links are slow"),
            (Link::Stalled, "links are stalled"),
            (Link::Deaf, "links drop replies"),
            (Link::CutAt(""), "links are down"),
            (Link::Clear, "connections are cut"),
        ]);
        let spoiled = ways.clone();
        self.wound(Victim::Links(from), move |_, _| {
            spoiled.iter().for_each(|way| way.set(Link::Clear))
        })?;
        for way in ways {
            way.set(link);
            if matches!(link, Link::Clear | Link::CutAt(_)) {
                way.cut();
            }
        }
        Some(fault)
    }

    /// Returns whether the worker sent such a request.
    fn delay_request(&mut self, worker: usize, key: u8) -> bool {
        let (ways, began) = (self.ways(worker), Instant::now());
        ways.iter().for_each(|way| way.keep_next(key, Keep::Original));
        while !ways.iter().any(Proxy::has_kept) && began.elapsed() < Duration::from_millis(700) {
            sleep(Duration::from_millis(5));
        }
        let has_kept = ways.iter().any(Proxy::has_kept);
        sleep(Duration::from_millis(if has_kept { fastrand::u64(..1200) } else { 0 }));
        let answers = thread::scope(|scope| {
            let releases: Vec<_> = ways.iter().map(|way| scope.spawn(|| way.release())).collect();
            releases.into_iter().filter_map(|release| release.join().unwrap()).collect::<Vec<_>>()
        });
        for answer in answers.iter().filter(|_| key == END_TXN) {
            // In the versions that librdkafka speaks, the code ends the answer.
            *self
                .late_answers
                .entry(i16::from_be_bytes(*answer.last_chunk().unwrap()))
                .or_default() += 1;
        }
        has_kept
    }

    fn trouble_kinesis(&mut self) -> Option<&'static str> {
        self.wound(Victim::Kinesis, |_, traffic| _ = traffic.kinesis.clear_faults())?;
        let kinesis = &self.traffic.kinesis;
        let inject = |calls: &[Call], fault| {
            calls
                .iter()
                .for_each(|call| kinesis.inject(*call, None, fault, fastrand::usize(1..40)));
        };
        if fastrand::bool() {
            inject(
                &[Call::GetRecords, Call::GetShardIterator],
                Fault::Exception("ProvisionedThroughputExceededException"),
            );
            inject(
                &[Call::ListShards, Call::SubscribeToShard],
                Fault::Exception("LimitExceededException"),
            );
            inject(&[Call::Event], Fault::Exception("KMSThrottlingException"));
            Some("Kinesis throttles")
        } else {
            let fault = one_of(&[
                Fault::Exception("InternalFailureException"),
                Fault::CutBody,
                Fault::EmptyPage,
            ]);
            inject(&[Call::GetRecords, Call::Event], fault);
            kinesis.age_iterators(Duration::from_secs(301));
            Some("Kinesis fails, and iterators expire")
        }
    }
}
