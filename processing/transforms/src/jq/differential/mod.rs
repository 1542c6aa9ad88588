//! Compares generated expressions with the real jq, whose path is in `SHARDGATE_JQ`.
//!
//! `SHARDGATE_JQ_SEEDS` sets the number of batches of each kind.

mod expressions;
mod regexes;

use std::collections::BTreeMap;
use std::io::Write;
use std::process::{Command, Stdio};

use fastrand::Rng;
use shardgate_api::Bytes;
use shardgate_api::json::Json;

use super::Program;
use crate::parts::Record;

const DEFAULT_SEEDS: u64 = 20;
const EXPRESSIONS_PER_BATCH: usize = 100;
const INPUTS_PER_BATCH: usize = 12;

/// The share of runs that we may refuse although jq finishes them without an error.
const MAX_REFUSED_PERCENT: usize = 5;

/// The marker that follows a run's outputs if the run fails. Error messages are not compared,
/// because ours differ on purpose.
const FAILED: &str = r#""failed""#;

struct Kind {
    name: &'static str,
    expression: fn(&mut Rng) -> String,
    input: fn(&mut Rng) -> String,
}

const KINDS: [Kind; 4] = [
    Kind { name: "regular expressions", expression: regexes::call, input: regexes::text },
    Kind { name: "updates", expression: expressions::update, input: expressions::container },
    Kind { name: "language", expression: expressions::any, input: expressions::container },
    Kind { name: "functions", expression: expressions::function, input: expressions::value },
];

#[derive(Default)]
struct Tally {
    runs: usize,
    answered: usize,
    refusals: BTreeMap<String, usize>,
    differences: Vec<String>,
}

#[test]
#[ignore = "needs jq 1.8: set SHARDGATE_JQ to what tests/servers/fetch-jq prints"]
fn generated_expressions_agree_with_real_jq() {
    let jq = std::env::var("SHARDGATE_JQ").expect("SHARDGATE_JQ must hold the path of jq 1.8");
    let version =
        Command::new(&jq).arg("--version").output().expect("SHARDGATE_JQ must be runnable");
    assert!(version.stdout.starts_with(b"jq-1.8"), "SHARDGATE_JQ must be jq 1.8");
    let seeds = std::env::var("SHARDGATE_JQ_SEEDS").map_or(DEFAULT_SEEDS, |it| it.parse().unwrap());

    let mut failures = Vec::new();
    for kind in KINDS {
        let mut tally = Tally::default();
        (0..seeds).for_each(|seed| compare_batch(&jq, &kind, seed, &mut tally));
        let Tally { runs, answered, refusals, mut differences } = tally;
        let (name, refused, different) =
            (kind.name, refusals.values().sum::<usize>(), differences.len());
        println!(
            "{name}: {runs} runs, {answered} without an error in jq, {refused} refused: {refusals:#?}"
        );
        if refused * 100 > answered * MAX_REFUSED_PERCENT || answered * 4 < runs {
            failures.push(format!(
                "{name}: of {runs} runs jq answered {answered}, we refused {refused}"
            ));
        }
        if different > 0 {
            differences.sort_by_key(String::len);
            differences.truncate(20);
            failures.push(format!(
                "{name}: {different} expressions differ\n{}",
                differences.join("\n")
            ));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

fn compare_batch(jq: &str, kind: &Kind, seed: u64, tally: &mut Tally) {
    let mut random = Rng::with_seed(seed);
    let inputs = [(); INPUTS_PER_BATCH].map(|()| (kind.input)(&mut random));
    let expressions = [(); EXPRESSIONS_PER_BATCH].map(|()| (kind.expression)(&mut random));
    let wrapped = expressions.each_ref().map(|it| format!("[try (({it}) | [.]) catch {FAILED}]"));
    let answers = ask_jq(jq, &wrapped, &inputs);
    for (index, code) in wrapped.iter().enumerate() {
        let program = Program::compile("value", code).map_err(|error| error.to_string());
        let mut difference = None;
        for (input, answers) in inputs.iter().zip(answers.chunks(wrapped.len())) {
            let expected = &answers[index];
            let is_answered = !expected.ends_with(&format!("{FAILED}]"));
            tally.runs += 1;
            tally.answered += usize::from(is_answered);
            match program.as_ref().map_err(String::clone).and_then(|it| run(it, input)) {
                Ok(ours) if is_same(&ours, &Json::parse(&expected.clone().into()).unwrap()) => {}
                Err(reason) if !reason.contains("crashed") => {
                    let reason = reason.rsplit(": ").next().unwrap().to_owned();
                    *tally.refusals.entry(reason).or_default() += usize::from(is_answered);
                }
                ours => {
                    let (code, ours) =
                        (&expressions[index], ours.map_or_else(|it| it, |it| it.to_string()));
                    difference =
                        Some(format!("{input} | {code}\n    jq: {expected}\n    we: {ours}"));
                }
            }
        }
        tally.differences.extend(difference);
    }
}

/// Returns one line for each expression on the first input, then for each on the second, and so on.
fn ask_jq(jq: &str, expressions: &[String], inputs: &[String]) -> Vec<String> {
    // jq limits the size of a function, so each expression gets its own.
    let calls: Vec<_> = expressions.iter().map(|code| format!("(def one: {code}; one)")).collect();
    let mut command = Command::new(jq);
    command.args(["--compact-output", &calls.join(",\n")]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut process = command.spawn().unwrap();
    // The inputs fit into the pipe's buffer. If jq has already exited, its status gives the reason.
    let _ = process.stdin.take().unwrap().write_all(inputs.join("\n").as_bytes());
    let output = process.wait_with_output().unwrap();
    assert!(
        output.status.success(),
        "jq: {}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    let lines: Vec<_> = String::from_utf8_lossy(&output.stdout).lines().map(String::from).collect();
    assert_eq!(lines.len(), expressions.len() * inputs.len());
    lines
}

fn run(program: &Program, input: &str) -> Result<Json, String> {
    let mut record = Record::new(None, Some(Bytes::copy_from_slice(input.as_bytes()).into()));
    let outputs = program.all(&mut record).map_err(|error| error.to_string())?;
    Ok(Json::parse(&outputs[0].to_string().into()).unwrap())
}

/// Compares two values. The order of keys matters, but the spelling of numbers does not.
fn is_same(left: &Json, right: &Json) -> bool {
    match (left, right) {
        (Json::Number(left), Json::Number(right)) => left.as_f64() == right.as_f64(),
        (Json::Array(left), Json::Array(right)) => {
            left.len() == right.len() && left.iter().zip(right.iter()).all(|(a, b)| is_same(a, b))
        }
        (Json::Object(left), Json::Object(right)) => {
            left.len() == right.len()
                && left.iter().zip(right.iter()).all(|(a, b)| a.0 == b.0 && is_same(a.1, b.1))
        }
        _ => left == right,
    }
}

/// Picks one of the `choices`, which are separated by ` ¦ ` or by line breaks.
fn pick(random: &mut Rng, choices: &'static str) -> &'static str {
    let choices: Vec<_> = choices.lines().flat_map(|line| line.trim().split(" ¦ ")).collect();
    choices[random.usize(..choices.len())]
}
