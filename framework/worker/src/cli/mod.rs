//! The command line: parses the arguments and dispatches to a command.

mod allocator;
mod commands;
mod descriptors;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use shardgate_api::Registry;

pub use self::commands::demo::{DemoKafka, DemoSettings};
use self::commands::{
    check, client, convert, demo, dlq, init, list, offsets, resources, run, tap, test, validate,
    verify,
};
use crate::config;
use crate::telemetry::{self, LogFormat};
use crate::terminal::{print, usage_error};

/// Moves records between Kinesis, Kafka, PostgreSQL, S3 and more, exactly once and in order.
#[derive(Parser)]
#[command(name = "shardgate", version)]
struct Cli {
    /// The format of the logs on stderr. RUST_LOG sets their level.
    #[arg(long, global = true, value_enum, default_value_t)]
    log_format: LogFormat,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs a pipeline through a reshard and checks the result, on embedded servers or your own.
    Demo(demo::Options),
    /// Writes a commented pipeline file.
    Init(init::Options),
    /// Prints the pipeline file for the config of a Kafka Connect connector.
    Convert(convert::Options),
    /// Checks pipeline files without connecting to anything.
    Validate(Files),
    /// Runs the `tests` of pipeline files on their transforms, without any server.
    Test(Files),
    /// Prints the topics, ACLs and IAM policy that pipelines need.
    Resources(Files),
    /// Tests every connection and permission that pipelines need, and changes nothing.
    Check(Files),
    /// Prints a pipeline's records as they arrive, and commits nothing.
    Tap(tap::Options),
    /// Runs pipelines until SIGTERM or Ctrl-C.
    Run(run::Options),
    /// Checks that a Kafka sink's topics hold exactly what the source held, and changes nothing.
    /// Exits 0 for an exact copy, 1 for a difference, and 3 if it cannot judge.
    Verify(verify::Options),
    #[command(flatten)]
    Client(client::Command),
    /// Shows, edits, exports and imports a pipeline's offsets. No running worker is needed.
    #[command(subcommand)]
    Offsets(offsets::Command),
    /// Shows, replays and discards a pipeline's dead letters. No running worker is needed.
    #[command(subcommand)]
    Dlq(dlq::Command),
    /// Lists the sources, sinks and transforms, or the keys of one type.
    List(list::Options),
    /// Prints the JSON Schema of a pipeline file, for editors.
    Schema {
        /// Prints the schema of the worker file instead.
        #[arg(long)]
        worker: bool,
    },
    /// Prints a shell completion script.
    Completions {
        /// The shell.
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
struct Files {
    /// Pipeline files, or folders of them.
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// The worker file [default: worker.yaml beside the pipelines].
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Prints the result as JSON.
    #[arg(long)]
    json: bool,
}

/// The `demo` command.
type Demo = fn(DemoSettings) -> ExitCode;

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

    /// Parses the process's command line and runs the command.
    pub fn main(self) -> ExitCode {
        // This must come first, because even validating a pipeline starts threads.
        allocator::limit_arenas();
        let command = Cli::command().mut_subcommand("demo", |demo| demo.hide(self.demo.is_none()));
        let cli = Cli::from_arg_matches(&command.clone().get_matches())
            .unwrap_or_else(|error| error.exit());
        telemetry::start_logs(cli.log_format, matches!(cli.command, Command::Run(_)));
        descriptors::raise_limit();

        let registry = &self.registry;
        let load = |files: &Files| config::load(&files.paths, files.config.as_deref(), registry);
        let load_offline = |files: &Files| config::without_secrets(|| load(files));
        match cli.command {
            Command::Demo(options) => match self.demo {
                Some(run) => demo::run(options, registry, run),
                None => usage_error(&["this worker was built without the demo"]),
            },
            Command::Init(options) => commands::finish(init::run(&options, registry)),
            Command::Convert(options) => convert::run(&options, registry),
            Command::Validate(files) if files.json => validate::as_json(load_offline(&files)),
            Command::Validate(files) => validate::as_text(load_offline(&files)),
            Command::Test(Files { paths, config: worker_file, json }) => {
                let load = || config::load_tests(&paths, worker_file.as_deref(), registry);
                test::run(config::without_secrets(load), json)
            }
            Command::Resources(files) => {
                commands::finish(resources::run(load_offline(&files), files.json))
            }
            Command::Check(files) => {
                commands::block_on(check::run(load(&files), registry, files.json))
            }
            Command::Tap(options) => commands::block_on(tap::run(options, registry)),
            Command::Run(options) => run::run(&options, self.registry),
            Command::Verify(options) => verify::run(&options, registry),
            Command::Client(command) => client::run(command),
            Command::Offsets(command) => commands::block_on(offsets::run(command, registry)),
            Command::Dlq(command) => commands::block_on(dlq::run(command, registry)),
            Command::List(options) => commands::finish(list::run(&options, registry)),
            Command::Schema { worker } => {
                print(format_args!("{:#}", config::schema::for_editors(registry, worker)));
                ExitCode::SUCCESS
            }
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut { command }, "shardgate", &mut script);
                print(String::from_utf8_lossy(&script));
                ExitCode::SUCCESS
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use clap::error::ErrorKind;

    use super::*;

    /// A command quoted in a sentence may omit required arguments. A command in a code block must
    /// be complete.
    #[test]
    fn every_command_in_the_manual_parses() {
        let root = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
        let pages = fs::read_dir(format!("{root}/docs")).unwrap().map(|file| file.unwrap().path());
        let pages = pages
            .chain([format!("{root}/README.md").into()])
            .filter_map(|page| fs::read_to_string(page).ok());
        let mut count = 0;
        for text in pages {
            for (index, part) in text.split("```").enumerate() {
                let is_block = index % 2 == 1;
                let pieces: Vec<_> = if is_block {
                    part.split(['\n', '&']).collect()
                } else {
                    part.split('`').skip(1).step_by(2).collect()
                };
                for line in
                    pieces.into_iter().map(str::trim).filter(|line| line.starts_with("shardgate "))
                {
                    let line = line.split(['#', '>', '|']).next().unwrap();
                    let words =
                        line.split('\'').enumerate().flat_map(|(index, part)| match index % 2 {
                            0 => part.split_whitespace().collect(),
                            _ => vec![part],
                        });
                    let partial = [
                        ErrorKind::MissingRequiredArgument,
                        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand,
                    ];
                    if let Err(error) = Cli::try_parse_from(words) {
                        assert!(
                            error.kind() == ErrorKind::DisplayHelp
                                || !is_block && partial.contains(&error.kind()),
                            "{line}: {error}"
                        );
                    }
                    count += 1;
                }
            }
        }
        assert!(count > 50);
    }
}
