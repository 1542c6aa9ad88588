//! The command line.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use serde_json::json;
use shardgate_api::Registry;

use crate::files::{self, Listen, Loaded, Mistake};
use crate::telemetry::{self, LogFormat};
use crate::{allocator, run};

const BAD_USAGE: u8 = 2;

/// Moves Amazon Kinesis streams into Kafka, exactly once and in order.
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
    Run {
        #[command(flatten)]
        files: Files,
        /// Where to serve /healthz, /readyz and /metrics [default: 127.0.0.1:8083].
        #[arg(long, value_name = "ADDR")]
        listen: Option<Listen>,
    },
    /// Checks pipeline files without connecting to anything.
    Validate {
        #[command(flatten)]
        files: Files,
        /// Prints the result as JSON.
        #[arg(long)]
        json: bool,
    },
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
    /// The worker file.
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
            Command::Run { files, listen } => match load(&files) {
                Ok(loaded) => run::run(loaded, listen),
                Err(mistakes) => refuse(&mistakes),
            },
            Command::Validate { files, json: false } => validate(load(&files)),
            Command::Validate { files, json: true } => validate_as_json(load(&files)),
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

fn refuse(mistakes: &[Mistake]) -> ExitCode {
    for mistake in mistakes {
        eprintln!("error: {mistake}");
    }
    ExitCode::from(BAD_USAGE)
}

fn validate(loaded: Result<Loaded, Vec<Mistake>>) -> ExitCode {
    match loaded {
        Ok(loaded) => {
            for file in &loaded.pipelines {
                print(format_args!(
                    "{}: the pipeline {} is valid",
                    file.path.display(),
                    file.pipeline.name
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
        .map(|file| json!({ "file": file.path.to_string_lossy(), "name": file.pipeline.name }));
    let errors = mistakes
        .iter()
        .map(|m| json!({ "file": m.file.to_string_lossy(), "line": m.line, "message": m.message }));
    print(json!({
        "valid": mistakes.is_empty(),
        "pipelines": pipelines.collect::<Vec<_>>(),
        "errors": errors.collect::<Vec<_>>(),
    }));
    if mistakes.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(BAD_USAGE) }
}

/// Unlike `println!`, this does not panic when the reader has gone.
fn print(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
