//! `shardgate test`: runs the `tests` of pipeline files. It formats the expected and the actual
//! records in the same way, and compares the texts.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::process::ExitCode;
use std::sync::Arc;

use serde_json::{Value, json};
use shardgate_api::json::Json;
use shardgate_api::{Bytes, Origin, Record, Rejected, Result};
use shardgate_runtime::TransformTest;
use similar::TextDiff;

use super::validate::errors;
use crate::config::{Diagnostic, Input, Sample, Test, TestSuite};
use crate::terminal::{print, usage_error};

/// The start time of a test whose first record has no timestamp: 2026-01-01T00:00:00Z.
const START: i64 = 1_767_225_600_000;

pub(crate) fn run(loaded: Result<Vec<TestSuite>, Vec<Diagnostic>>, json: bool) -> ExitCode {
    let files = match loaded {
        Ok(files) => files,
        Err(diagnostics) if json => {
            print(json!({ "passed": false, "tests": [], "errors": errors(&diagnostics) }));
            return usage_error(&[""; 0]);
        }
        Err(diagnostics) => return usage_error(&diagnostics),
    };
    let tests = files.iter().flat_map(|file| file.tests.iter().map(move |test| (file, test)));
    let results: Vec<_> = tests.map(|(file, test)| (file, test, run_one(file, test))).collect();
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
        return usage_error(&["no file has `tests`; docs/transforms.md shows how to write them"]);
    }
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns a description of the failure, or `None` if the test passes.
fn run_one(suite: &TestSuite, test: &Test) -> Option<String> {
    let outcomes = match run_transforms(suite, test) {
        Ok(outcomes) => outcomes,
        Err(error) => return Some(format!("the task would stop or restart: {error}\n")),
    };
    let expected: String = test.output.iter().map(show).collect();
    let actual = outcomes.into_iter().enumerate();
    let actual: String =
        actual.map(|(index, outcome)| show(&narrow(outcome, test.output.get(index)))).collect();
    (expected != actual).then(|| {
        let diff = TextDiff::from_lines(&expected, &actual);
        diff.unified_diff().context_radius(8).header("expected", "actual").to_string()
    })
}

fn run_transforms(suite: &TestSuite, test: &Test) -> Result<Vec<Result<Record, Rejected>>> {
    let start = match test.input.first() {
        Some(Input::Record(first)) => first.timestamp.unwrap_or(START),
        _ => START,
    };
    let mut harness = TransformTest::new(Arc::clone(&suite.steps), suite.topic.clone(), start)?;
    for (index, input) in test.input.iter().enumerate() {
        match input {
            Input::Wait(time) => {
                let millis = time.as_millis().try_into().unwrap_or(i64::MAX);
                harness.wait_until(harness.now().saturating_add(millis))?;
            }
            Input::Record(record) => {
                let mut record = record.clone();
                record.timestamp.get_or_insert(harness.now());
                record.origin = Origin::new(index.to_string().into(), None);
                harness.feed(record)?;
            }
        }
    }
    harness.end().map(|()| harness.outcomes)
}

/// Keeps the parts of `outcome` that `expected` specifies, or all parts if no record was expected.
fn narrow(outcome: Result<Record, Rejected>, expected: Option<&Sample>) -> Sample {
    let (record, reason) =
        outcome.map_or_else(|no| (no.record, Some(no.reason)), |record| (record, None));
    let text = |bytes: Bytes| String::from_utf8_lossy(&bytes).into_owned();
    let headers =
        record.headers.into_iter().map(|header| (header.name.to_string(), header.value.map(text)));
    let all = Sample {
        key: Some(record.key),
        value: Some(record.value),
        headers: headers.collect::<BTreeMap<_, _>>(),
        topic: record.topic.map(|topic| topic.to_string()),
        timestamp: record.timestamp,
        rejected: reason,
    };
    let Some(expected) = expected else { return all };
    let header = |name: &String| (name.clone(), all.headers.get(name).cloned().flatten());
    Sample {
        key: all.key.filter(|_| expected.key.is_some()),
        value: all.value.filter(|_| expected.value.is_some()),
        headers: expected.headers.keys().map(header).collect(),
        topic: all.topic.filter(|_| expected.topic.is_some()),
        timestamp: all.timestamp.filter(|_| expected.timestamp.is_some()),
        rejected: all.rejected.map(|reason| {
            expected.rejected.clone().filter(|part| reason.contains(part)).unwrap_or(reason)
        }),
    }
}

fn show(sample: &Sample) -> String {
    let mut text = String::from("- record:\n");
    let mut line = |name: &str, value: Option<String>| {
        if let Some(value) = value {
            let _ = writeln!(text, "    {name}: {}", value.replace('\n', "\n    "));
        }
    };
    line("rejected", sample.rejected.as_deref().map(quoted));
    line("topic", sample.topic.as_deref().map(quoted));
    line("timestamp", sample.timestamp.map(|millis| millis.to_string()));
    for (name, value) in &sample.headers {
        line(
            &format!("header {}", quoted(name)),
            Some(value.as_deref().map_or("none".into(), quoted)),
        );
    }
    line("key", sample.key.as_ref().map(show_part));
    line("value", sample.value.as_ref().map(show_part));
    text
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.escape_debug()).replace("\\\"", "\"")
}

fn show_part(part: &Option<Bytes>) -> String {
    let Some(bytes) = part else { return "none".into() };
    match (Json::parse(bytes), str::from_utf8(bytes)) {
        (Ok(json @ (Json::Array(_) | Json::Object(_))), _) => pretty(&json),
        (_, Ok(text)) => quoted(text),
        _ => format!("base64 {}", base64_simd::STANDARD.encode_to_string(bytes)),
    }
}

/// Formats JSON with one value on each line, and with sorted keys.
fn pretty(json: &Json) -> String {
    let (brackets, items): (_, Vec<_>) = match json {
        Json::Array(items) if !items.is_empty() => (['[', ']'], items.iter().map(pretty).collect()),
        Json::Object(fields) if !fields.is_empty() => {
            let sorted: BTreeMap<_, _> = fields.iter().collect();
            let lines = sorted
                .into_iter()
                .map(|(name, value)| format!("{}: {}", Json::from(name.clone()), pretty(value)));
            (['{', '}'], lines.collect())
        }
        other => return other.to_string(),
    };
    format!("{}\n  {}\n{}", brackets[0], items.join("\n").replace('\n', "\n  "), brackets[1])
}
