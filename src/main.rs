//! The Shardgate worker with its built-in connectors.

use std::process::ExitCode;

use shardgate_worker::Worker;

fn main() -> ExitCode {
    let worker = Worker::new(shardgate::builtin_registry());
    #[cfg(feature = "demo")]
    let worker = worker.with_demo(shardgate_demo::run);
    worker.main()
}
