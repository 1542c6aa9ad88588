//! One call for each connector runs its conformance suite.

use shardgate_api::{Record, Registry};
use shardgate_testkit::{Failure, check_sink, check_source, check_transform, json};

#[test]
fn the_source_conforms() -> Result<(), Failure> {
    let registry = Registry::default().source::<crate::dice::Dice>();
    check_source(&registry, json!({ "type": "dice", "throws": 10, "every": "1ms" }), 10)
}

#[test]
fn the_transform_conforms() -> Result<(), Failure> {
    let registry = Registry::default().transform::<crate::tally::Tally>();
    let samples = ["a", "b", "a", "a", "b"].map(|key| Record::new(Some(key.into()), None));
    check_transform(&registry, json!({ "type": "tally", "keep_every": 2 }), &samples)
}

#[test]
fn the_sink_conforms() -> Result<(), Failure> {
    let registry = Registry::default().sink::<crate::csv::Csv>();
    let file = tempfile::NamedTempFile::new().unwrap();
    let visible = || std::fs::read_to_string(&file).unwrap();
    check_sink(&registry, json!({ "type": "csv", "path": file.path() }), visible)
}
