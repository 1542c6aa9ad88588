//! The `stdout` sink: prints each record as a line, at least once.

use std::io::{self, ErrorKind, IsTerminal, Write};

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::{
    Checklist, Context, Error, Record, Result, Sink, SinkConfig, Writer, WriterId, Written,
    async_trait,
};
use shardgate_lines::Format;

/// Prints each record as a line.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StdoutConfig {
    /// The content of each line. Default: `raw`.
    format: Option<Format>,
}

impl SinkConfig for StdoutConfig {
    const TYPE: &'static str = "stdout";

    fn build(self, _: &Context) -> Result<impl Sink, ConfigError> {
        Ok(Printer(self.format.unwrap_or(Format::Raw)))
    }
}

#[derive(Clone, Copy)]
struct Printer(Format);

#[async_trait]
impl Sink for Printer {
    async fn open(&self, _: WriterId) -> Result<Box<dyn Writer>> {
        Ok(Box::new(*self))
    }

    async fn check(&self, _: &mut Checklist) {}
}

#[async_trait]
impl Writer for Printer {
    async fn write(&mut self, records: &[Record]) -> Result<Written> {
        let mut lines = Vec::new();
        let written = self.0.write_all(records, &mut lines);
        let print = move || {
            let mut stdout = io::stdout().lock();
            let lines = if stdout.is_terminal() {
                replace_control_characters(&lines).into_bytes()
            } else {
                lines
            };
            stdout.write_all(&lines).and_then(|()| stdout.flush())
        };
        match tokio::task::spawn_blocking(print).await.map_err(Error::retry)? {
            Ok(()) => Ok(written),
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                Err(Error::fail("the process that reads stdout has closed it"))
            }
            Err(error) => {
                Err(Error::retry(&error).with_source(error).context("cannot write to stdout"))
            }
        }
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Replaces control characters, which a terminal would interpret as commands.
fn replace_control_characters(lines: &[u8]) -> String {
    String::from_utf8_lossy(lines)
        .replace(|c: char| c.is_control() && !"\n\t".contains(c), "\u{fffd}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_terminal_gets_no_control_characters() {
        assert_eq!(super::replace_control_characters(b"a\x1b[2J\tb\n"), "a\u{fffd}[2J\tb\n");
    }
}
