//! Measures the worker beside its peers. `benches/peers/run` starts this. Linux only.

mod avro;
mod chart;
mod checker;
mod contender;
mod data;
mod input_topic;
mod replay;
mod report;
mod tls;
mod trial;
mod workload;

use std::sync::Arc;

use clap::Parser;
use clap::builder::PossibleValuesParser;
use shardgate_test_rig::Kafka;

use crate::contender::Contender;
use crate::data::Data;
use crate::report::Row;
use crate::tls::Tls;
use crate::trial::{Setup, Trial};
use crate::workload::{Load, WORKLOADS, Workload};

/// Measures the worker beside its peers. docs/performance.md explains the names.
#[derive(Parser)]
#[command(bin_name = "benches/peers/run")]
struct Options {
    /// Only these workloads and contenders.
    #[arg(value_parser = PossibleValuesParser::new(
        WORKLOADS.map(|each| each.name).into_iter().chain(Contender::ALL.map(Contender::name))
    ))]
    names: Vec<String>,
    /// The number of measured rounds. A round takes about five seconds.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=20))]
    rounds: u8,
    /// The number of rounds before those, in which Java compiles its code.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=20))]
    warm_up: u8,
    /// The heap and the collector of Flink and Connect.
    #[arg(long, default_value = contender::JAVA_OPTIONS, allow_hyphen_values = true)]
    java: String,
    /// The absolute path of another build of the worker, to measure too. Can be repeated.
    #[arg(long)]
    baseline: Vec<String>,
    /// Measures nothing, and turns a table of results on standard input into an SVG chart.
    #[arg(long)]
    draw: bool,
}

impl Options {
    /// Whether `name` was given, or none of its `kind`.
    fn wants(&self, name: &str, kind: &[&str]) -> bool {
        let mut given = self.names.iter().filter(|given| kind.contains(&given.as_str())).peekable();
        given.peek().is_none() || given.any(|given| given == name)
    }

    /// Returns the contenders in the groups that run side by side. A backlog is released to one
    /// contender at a time, so their rounds can alternate, and a slow minute of the machine hits
    /// them all. At a steady rate, each contender needs the machine to itself.
    fn groups(&self, workload: &Workload) -> Vec<Vec<Contender>> {
        let names = Contender::ALL.map(Contender::name);
        let wanted = workload.contenders.iter().copied().filter(|c| self.wants(c.name(), &names));
        let baselines = self.baseline.iter().map(|path| Contender::Baseline(path.clone().leak()));
        let wanted = wanted.chain(baselines);
        match workload.load {
            Load::Backlog { .. } => vec![wanted.collect()],
            Load::Steady { .. } => wanted.map(|contender| vec![contender]).collect(),
        }
    }

    fn measure(&self, workload: Workload) -> Vec<Row> {
        let tls = workload.has_tls.then(Tls::new);
        let kafka = tls.as_ref().map_or_else(Kafka::shared, Tls::start_kafka);
        let data = Arc::new(Data::new(workload, usize::from(self.warm_up + self.rounds)));
        let setup = Setup { kafka, tls, data, java_options: self.java.clone() };
        let mut rows = Vec::new();
        for group in self.groups(&workload) {
            let start = |contender: &Contender| {
                eprintln!("{}: warming up {}", workload.name, contender.name());
                let mut trial = Trial::start(*contender, &setup);
                (0..self.warm_up).for_each(|_| trial.run_round());
                trial.forget_rounds();
                trial
            };
            let mut trials: Vec<_> = group.iter().map(start).collect();
            for round in 1..=self.rounds {
                eprintln!("{}: round {round} of {}", workload.name, self.rounds);
                trials.iter_mut().for_each(Trial::run_round);
            }
            rows.extend(trials.into_iter().map(Trial::finish));
        }
        rows
    }
}

fn main() {
    let options = Options::parse();
    if options.draw {
        return print!("{}", chart::draw(&std::io::read_to_string(std::io::stdin()).unwrap()));
    }
    println!("{}", report::HEAD);
    let names = WORKLOADS.map(|workload| workload.name);
    for workload in WORKLOADS.into_iter().filter(|each| options.wants(each.name, &names)) {
        let rows = options.measure(workload);
        rows.iter().for_each(|row| println!("{}", row.line(&rows)));
    }
}
