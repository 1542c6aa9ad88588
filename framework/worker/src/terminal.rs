//! Prints the output of commands. Control characters are escaped, so that a record or an error
//! cannot send commands to the terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use shardgate_api::{Bytes, Record};

const BAD_USAGE: u8 = 2;

/// How many bytes of each record a listing shows.
pub(crate) const PREVIEW_BYTES: usize = 2000;

/// The progress bar on stderr, if any. Other output hides it for a moment.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// A progress bar with the time left. It is shown only on a terminal, and until it is dropped.
pub(crate) struct Progress(Option<ProgressBar>);

impl Progress {
    pub(crate) fn is_visible() -> bool {
        io::stderr().is_terminal()
    }

    pub(crate) fn start(action: &'static str, steps: u64) -> Self {
        let template = "{msg} [{wide_bar}] {percent:>3}%, {eta} left";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        Self(Self::is_visible().then(|| {
            let bar = ProgressBar::new(steps).with_style(style.progress_chars("=> "));
            let bar = BARS.add(bar).with_message(action);
            bar.enable_steady_tick(Duration::from_millis(200));
            bar
        }))
    }

    pub(crate) fn advance(&self) {
        self.0.iter().for_each(|bar| bar.inc(1));
    }

    pub(crate) fn set(&self, step: u64) {
        self.0.iter().for_each(|bar| bar.set_position(step));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(bar) = &self.0 {
            bar.finish_and_clear();
            BARS.remove(bar);
        }
    }
}

/// Standard error, for logs that must not garble a progress bar.
pub(crate) struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        BARS.suspend(|| io::stderr().write_all(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Escapes bidirectional overrides and all control characters except those in `kept`. JSON stays
/// valid.
fn escaped(text: impl Display, kept: &[char]) -> String {
    let mut safe = String::new();
    for each in text.to_string().chars() {
        match each {
            _ if kept.contains(&each) => safe.push(each),
            '\n' => safe.push_str("\\n"),
            '\0'..='\x1f'
            | '\x7f'..='\u{9f}'
            | '\u{202a}'..='\u{202e}'
            | '\u{2066}'..='\u{2069}' => {
                safe.push_str(&format!("\\u{:04x}", u32::from(each)));
            }
            _ => safe.push(each),
        }
    }
    safe
}

/// Also escapes line breaks, so that outside text cannot pose as a line of our own output.
pub(crate) fn one_line(text: impl Display) -> String {
    escaped(text, &[])
}

pub(crate) fn try_print(text: impl Display) -> io::Result<()> {
    let line = escaped(text, &['\n', '\t']);
    // A pipe can block, and must not hold up the logs meanwhile.
    let write = || writeln!(io::stdout(), "{line}");
    if io::stdout().is_terminal() { BARS.suspend(write) } else { write() }
}

/// Prints a line to stdout. Unlike `println!`, this does not panic when the pipe is closed.
pub(crate) fn print(text: impl Display) {
    let _ = try_print(text);
}

/// Writes a line to stderr. `level` is `error`, `warning` or `note`.
pub(crate) fn print_stderr(level: &str, text: impl Display) {
    let _ = LogWriter.write(format!("{level}: {}\n", escaped(text, &['\n', '\t'])).as_bytes());
}

pub(crate) fn usage_error(diagnostics: &[impl Display]) -> ExitCode {
    diagnostics.iter().for_each(|diagnostic| print_stderr("error", diagnostic));
    ExitCode::from(BAD_USAGE)
}

/// Pads each column to its widest cell.
pub(crate) fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| row.get(column).map(|cell: &String| one_line(cell).chars().count()))
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells =
            row.iter().zip(&widths).map(|(cell, width)| format!("{:width$}  ", one_line(cell)));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Formats a record's key, headers and value on one line, truncated after `max_bytes`.
pub(crate) fn contents(record: &Record, max_bytes: usize) -> String {
    let text = |bytes: &Option<Bytes>| match bytes
        .as_deref()
        .map(|bytes| str::from_utf8(bytes).map_err(|_| bytes))
    {
        None => "null".to_owned(),
        Some(Ok(text)) => one_line(text),
        Some(Err(bytes)) => format!("base64:{}", base64_simd::STANDARD.encode_to_string(bytes)),
    };
    let headers = record
        .headers
        .iter()
        .map(|header| format!("{}={}  ", one_line(&header.name), text(&header.value)));
    let line = format!(
        "key={}  {}{}",
        text(&record.key),
        headers.collect::<String>(),
        text(&record.value)
    );
    match line.floor_char_boundary(max_bytes) {
        end if end < line.len() => {
            format!("{}… ({} bytes in total; --json prints them all)", &line[..end], record.size())
        }
        _ => line,
    }
}

/// Quotes `text`, if needed, so that a shell reads it as one word.
pub(crate) fn shell_word(text: impl Display) -> String {
    let text = text.to_string();
    let is_plain =
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_./@:-".contains(c));
    if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
