//! Every fuzz target. Its name picks the check.

#![no_main]

use std::fs;

use shardgate_properties::{TARGETS, Target};

fn target() -> &'static Target {
    TARGETS.iter().find(|target| target.name == env!("CARGO_BIN_NAME")).unwrap()
}

fn set_up() {
    // libFuzzer's hook would also abort at a panic that is caught, as those of jq's interpreter are.
    drop(std::panic::take_hook());
    let corpus = concat!(env!("CARGO_MANIFEST_DIR"), "/corpus/", env!("CARGO_BIN_NAME"));
    fs::create_dir_all(corpus).unwrap();
    for (number, example) in (target().examples)().iter().enumerate() {
        fs::write(format!("{corpus}/example-{number}"), example).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: set_up(), |input: &[u8]| {
    (target().check)(input);
});
