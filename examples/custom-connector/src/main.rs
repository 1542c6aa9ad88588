//! A worker with four connectors of its own.

mod csv;
mod dice;
mod splunk;
mod tally;
#[cfg(test)]
mod tests;

use shardgate_worker::{Registry, Worker};

fn main() -> std::process::ExitCode {
    let registry = Registry::default().source::<dice::Dice>().transform::<tally::Tally>();
    Worker::new(registry.sink::<csv::Csv>().sink::<splunk::Splunk>()).main()
}
