//! Deterministic simulation: the real runtime on paused time, between models of its servers.
//!
//!     cargo run --release -p shardgate-simulation -- 0..1000000   # these seeds, on all cores
//!     cargo run --release -p shardgate-simulation -- 4711         # one seed, with every step
//!
//! A seed decides everything. `director` makes trouble, and `oracle` judges each commit.

mod audit;
mod bucket;
mod director;
mod history;
mod log;
mod oracle;
mod partition;
mod process;
mod scenario;
mod source;
mod store;
mod stream;
#[cfg(test)]
mod takeover;
mod transforms;
mod worker;
mod world;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::{Mutex, Once};
use std::thread;

use world::Report;

/// A sweep from the command line stops after this many.
const MAX_FAILURES: usize = 10;

fn run(seed: u64, is_traced: bool) -> Report {
    static ONCE: Once = Once::new();
    ONCE.call_once(notice_panics);
    let scenario = scenario::Scenario::new(seed);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let mut report = runtime
        .expect("it needs nothing of the system")
        .block_on(director::direct(scenario, is_traced));
    report.judge(PANIC.take().map_or(Ok(()), Err));
    report
}

thread_local! {
    static PANIC: Cell<Option<String>> = const { Cell::new(None) };
}

/// The runtime outlives a panic, so nothing else would show it.
fn notice_panics() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        PANIC.set(Some(panic.to_string()));
        print(panic);
    }));
}

#[derive(Default)]
struct Sweep {
    events: BTreeMap<&'static str, u64>,
    failures: BTreeMap<u64, String>,
}

fn sweep(seeds: impl Iterator<Item = u64> + Send, max_failures: usize) -> Sweep {
    let shared = Mutex::new((seeds, Sweep::default()));
    let next = || {
        let (seeds, sweep) = &mut *shared.lock().unwrap();
        seeds.next().filter(|_| sweep.failures.len() < max_failures)
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    let report = run(seed, false);
                    let sweep = &mut shared.lock().unwrap().1;
                    sweep.failures.extend(report.violation.map(|violation| (seed, violation)));
                    report
                        .events
                        .into_iter()
                        .for_each(|(name, count)| *sweep.events.entry(name).or_default() += count);
                }
            });
        }
    });
    shared.into_inner().unwrap().1
}

fn main() -> ExitCode {
    let argument = std::env::args().nth(1).unwrap_or_default();
    let failures =
        match argument.split("..").map(str::parse).collect::<Result<Vec<u64>, _>>().as_deref() {
            Ok(&[seed]) => {
                run(seed, true).violation.map(|violation| (seed, violation)).into_iter().collect()
            }
            Ok(&[first, end]) => {
                let Sweep { events, failures } = sweep(first..end, MAX_FAILURES);
                events.iter().for_each(|(name, count)| println!("{count:>12} {name}"));
                failures
            }
            _ => {
                eprintln!("usage: shardgate-simulation SEED | FIRST..END");
                return ExitCode::from(2);
            }
        };
    failures.iter().for_each(|(seed, violation)| println!("seed {seed}: {violation}"));
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guarantees_hold_for_a_fixed_set_of_seeds() {
        // These have found a bug that the others miss.
        let once_failed = [8349, 8622, 10004, 42820, 63581, 64690, 82566];
        let Sweep { events, failures } = sweep(once_failed.into_iter().chain(0..1500), 1);
        assert!(failures.is_empty(), "{failures:#?}");
        for event in [
            "a task refuses old checkpoints",
            "crash",
            "freeze",
            "split",
            "merge",
            "a shard expires",
            "compaction",
            "compaction removes tombstones",
            "a snapshot is stored",
            "a snapshot is damaged",
            "a pass skips the log's beginning",
            "the format is migrated",
            "open a late stream",
            "a transaction times out",
            "a commit is fenced",
            "a commit lands late",
            "a reply is lost",
            "the log waits for an open transaction",
            "a change is left unfinished",
            "offsets are edited",
            "a task stops at a bad record",
            "a reader waits for memory",
            "G4: a page is read during a commit",
        ] {
            assert!(events.get(event).is_some_and(|count| *count >= 20), "too seldom: {event}");
        }
    }

    #[test]
    fn a_seed_replays_exactly() {
        for seed in 0..30 {
            let again = thread::spawn(move || run(seed, false).digest);
            assert_eq!(run(seed, false).digest, again.join().unwrap(), "seed {seed}");
        }
    }
}
