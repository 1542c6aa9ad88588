//! The command line.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use serde_json::{Value, json};
use shardgate_api::Registry;

use crate::files::{self, Loaded, Mistake, Samples};
use crate::telemetry::{self, LogFormat};
use crate::{allocator, client, rehearse, run};

const BAD_USAGE: u8 = 2;

/// Moves records between Kinesis, Kafka, PostgreSQL, S3 and more, exactly once and in order.
#[derive(Parser)]
#[command(name = "shardgate", version)]
struct Cli {
    /// How logs are written to stderr. RUST_LOG sets their level.
    #[arg(long, global = true, value_enum, default_value_t)]
    log_format: LogFormat,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs pipelines until SIGTERM or Ctrl-C.
    Run(run::Options),
    /// Checks pipeline files without connecting to anything.
    Validate {
        #[command(flatten)]
        files: Files,
        /// Prints the result as JSON.
        #[arg(long)]
        json: bool,
    },
    /// Runs the `tests` of pipeline files on their transforms, without any server.
    Test {
        #[command(flatten)]
        files: Files,
        /// Prints the result as JSON.
        #[arg(long)]
        json: bool,
    },
    #[command(flatten)]
    Client(client::Command),
    /// Runs a pipeline through a reshard on an embedded Kinesis and Kafka, and checks the result.
    Demo {
        /// Uses this real Kafka, and also kills the worker in the middle of a transaction.
        #[arg(long, value_name = "HOST:PORT")]
        brokers: Option<String>,
    },
}

#[derive(Args)]
struct Files {
    /// Pipeline files, or folders of them.
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// The worker file [default: worker.yaml in a folder of pipelines].
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

type Demo = fn(Option<&str>) -> ExitCode;

/// A worker program.
pub struct Worker {
    registry: Registry,
    demo: Option<Demo>,
}

impl Worker {
    /// A worker whose pipelines can use the connectors in `registry`.
    pub fn new(registry: Registry) -> Self {
        Self { registry, demo: None }
    }

    /// Supplies the `demo` command, which needs connectors that this crate does not know.
    #[doc(hidden)]
    #[must_use]
    pub fn with_demo(self, demo: Demo) -> Self {
        Self { demo: Some(demo), ..self }
    }

    /// Carries out the process's command line.
    pub fn main(self) -> ExitCode {
        // Checking a pipeline already starts threads.
        allocator::limit_arenas();
        let command = Cli::command().mut_subcommand("demo", |demo| demo.hide(self.demo.is_none()));
        let cli =
            Cli::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit());
        telemetry::start_logs(cli.log_format);
        let load =
            |files: &Files| files::load(&files.paths, files.config.as_deref(), &self.registry);
        match cli.command {
            Command::Run(options) => {
                match files::load(&options.paths, options.config.as_deref(), &self.registry) {
                    Ok(mut loaded) => match run::settle(&mut loaded, &options) {
                        Ok(kafka) => run::run(loaded, &options.paths, self.registry, kafka),
                        Err(error) => refuse(&[error]),
                    },
                    Err(mistakes) => refuse(&mistakes),
                }
            }
            Command::Client(command) => client::run(command),
            Command::Validate { files, json: false } => validate(load(&files)),
            Command::Validate { files, json: true } => validate_as_json(load(&files)),
            Command::Test { files, json } => test(
                files::load_samples(&files.paths, files.config.as_deref(), &self.registry),
                json,
            ),
            Command::Demo { brokers } => match self.demo {
                Some(demo) => demo(brokers.as_deref()),
                None => {
                    eprintln!("error: this worker was built without the demo");
                    ExitCode::from(BAD_USAGE)
                }
            },
        }
    }
}

pub(crate) fn refuse(mistakes: &[impl std::fmt::Display]) -> ExitCode {
    for mistake in mistakes {
        eprintln!("error: {mistake}");
    }
    ExitCode::from(BAD_USAGE)
}

fn validate(loaded: Result<Loaded, Vec<Mistake>>) -> ExitCode {
    match loaded {
        Ok(loaded) if loaded.pipelines.is_empty() => {
            eprintln!("error: there is no pipeline in a .yaml, .yml or .json file there");
            ExitCode::from(BAD_USAGE)
        }
        Ok(loaded) => {
            for file in &loaded.pipelines {
                print(format_args!(
                    "{}: the pipeline {} is valid, and delivers {}",
                    file.path.display(),
                    file.pipeline.name,
                    file.pipeline.sink.delivery()
                ));
            }
            ExitCode::SUCCESS
        }
        Err(mistakes) => refuse(&mistakes),
    }
}

fn validate_as_json(loaded: Result<Loaded, Vec<Mistake>>) -> ExitCode {
    let (pipelines, mistakes) = match loaded {
        Ok(loaded) => (loaded.pipelines, Vec::new()),
        Err(mistakes) => (Vec::new(), mistakes),
    };
    let pipelines = pipelines
        .iter()
        .map(|file| json!({ "file": file.path.to_string_lossy(), "name": file.pipeline.name, "delivery": file.pipeline.sink.delivery() }));
    print(json!({
        "valid": mistakes.is_empty(),
        "pipelines": pipelines.collect::<Vec<_>>(),
        "errors": as_json(&mistakes),
    }));
    if mistakes.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(BAD_USAGE) }
}

fn as_json(mistakes: &[Mistake]) -> Value {
    let each = |m: &Mistake| json!({ "file": m.file.to_string_lossy(), "line": m.line, "message": m.message });
    mistakes.iter().map(each).collect()
}

fn test(loaded: Result<Vec<Samples>, Vec<Mistake>>, json: bool) -> ExitCode {
    let files = match loaded {
        Ok(files) => files,
        Err(mistakes) if json => {
            print(json!({ "passed": false, "tests": [], "errors": as_json(&mistakes) }));
            return ExitCode::from(BAD_USAGE);
        }
        Err(mistakes) => return refuse(&mistakes),
    };
    let tests = files.iter().flat_map(|file| file.tests.iter().map(move |test| (file, test)));
    let results: Vec<_> =
        tests.map(|(file, test)| (file, test, rehearse::run(file, test))).collect();
    let failed = results.iter().filter(|(.., failure)| failure.is_some()).count();
    if json {
        let tests = results.iter().map(|(file, test, failure)| {
            let file = file.path.to_string_lossy();
            json!({ "file": file, "line": test.line, "name": test.name, "failure": failure })
        });
        let passed = failed == 0 && !results.is_empty();
        print(json!({ "passed": passed, "tests": tests.collect::<Value>(), "errors": [] }));
    } else if !results.is_empty() {
        for (file, test, failure) in &results {
            let verdict = if failure.is_some() { "FAILED" } else { "ok" };
            print(format_args!("{}:{}: {}: {verdict}", file.path.display(), test.line, test.name));
            failure.iter().for_each(print);
        }
        print(format_args!("{} passed, {failed} failed", results.len() - failed));
    }
    if results.is_empty() {
        eprintln!("error: no file has `tests`; docs/transforms.md shows how to write them");
        return ExitCode::from(BAD_USAGE);
    }
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Unlike `println!`, this does not panic when the reader has gone.
pub(crate) fn print(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
