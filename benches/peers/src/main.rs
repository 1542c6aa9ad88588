//! Measures the worker beside its peers. `benches/peers/run` starts this. Linux only.

mod avro;
mod bare_loop;
mod chart;
mod checker;
mod contender;
mod data;
mod limit;
mod replay;
mod report;
mod trial;
mod workload;

use std::sync::Arc;

use clap::Parser;
use clap::builder::PossibleValuesParser;

use crate::contender::Contender;
use crate::data::Data;
use crate::report::Row;
use crate::workload::WORKLOADS;

/// Records that are put go on for this long, so that the measured time ends as it began.
const TAIL_SECONDS: usize = 2;

/// Measures the worker beside its peers. docs/performance.md explains the names.
#[derive(Parser)]
#[command(bin_name = "benches/peers/run")]
struct Options {
    /// Only these workloads and contenders.
    #[arg(value_parser = PossibleValuesParser::new(
        WORKLOADS.map(|each| each.name).into_iter().chain(Contender::ALL.map(Contender::name))
    ))]
    names: Vec<String>,
    /// How often each contender runs each workload.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Seconds of records, at the shards' rate, that are not measured.
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..=120))]
    warm_up: u16,
    /// Seconds of records that are measured.
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=120))]
    measure: u16,
    /// Measures nothing, and turns a table of results on standard input into an SVG chart.
    #[arg(long)]
    draw: bool,
    /// Becomes the named loop.
    #[arg(long, hide = true)]
    job: Option<String>,
}

impl Options {
    /// Whether `name` was given, or none of its `kind`.
    fn wants(&self, name: &str, kind: &[&str]) -> bool {
        let mut given = self.names.iter().filter(|given| kind.contains(&given.as_str())).peekable();
        given.peek().is_none() || given.any(|given| given == name)
    }
}

fn main() {
    let options = Options::parse();
    if let Some(job) = &options.job {
        let run = if options.names == ["limit"] { limit::run } else { bare_loop::run };
        return run(&serde_json::from_str(job).unwrap());
    }
    if options.draw {
        return print!("{}", chart::draw(&std::io::read_to_string(std::io::stdin()).unwrap()));
    }
    let (workloads, contenders) = (WORKLOADS.map(|w| w.name), Contender::ALL.map(Contender::name));
    println!("{}", report::HEAD);
    for workload in WORKLOADS.into_iter().filter(|each| options.wants(each.name, &workloads)) {
        let warm = workload.entries_in(options.warm_up.into());
        let measured = warm..warm + workload.entries_in(options.measure.into());
        let tail = workload.rate.map_or(0, |_| workload.entries_in(TAIL_SECONDS));
        let data = Arc::new(Data::new(workload, measured.end + tail));
        let row = |contender, rounds| Row { workload: workload.name, contender, rounds };
        let wanted = workload.contenders.iter().filter(|c| options.wants(c.name(), &contenders));
        let mut group: Vec<_> = wanted.map(|contender| row(*contender, Vec::new())).collect();
        for round in 1..=options.rounds {
            eprintln!("{}: round {round} of {}", workload.name, options.rounds);
            for Row { contender, rounds, .. } in &mut group {
                rounds.push(trial::run(*contender, &data, measured.clone()));
            }
        }
        group.iter().for_each(|row| println!("{}", row.line(&group)));
    }
}
