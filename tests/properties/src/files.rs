//! What people write.

use std::fs;

use shardgate_api::Timestamp;
use shardgate_api::config::{self, ByteSize, Interval, Moment, Template};
use shardgate_worker::properties;

use crate::REGISTRY;

pub fn some_pipelines() -> Vec<Vec<u8>> {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../configs")).unwrap();
    let mut files: Vec<_> = folder.filter_map(|file| fs::read(file.ok()?.path()).ok()).collect();
    files.sort();
    files.extend(crate::examples("pipeline_files"));
    files
}

pub fn pipeline_files(input: &[u8]) -> bool {
    properties::pipeline_file(&String::from_utf8_lossy(input), &REGISTRY)
}

/// The input is `KEY=VALUE;KEY=VALUE`.
pub fn flat_configs(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
    properties::flat_config(
        &pairs.map(|(key, value)| (key.into(), value.into())).collect(),
        &REGISTRY,
    )
}

/// Also what else a value can be: a reference, a time, a length of time or a size.
pub fn templates(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input).into_owned();
    properties::expansion(&text);
    let _ = (Interval::try_from(text.clone()), ByteSize::try_from(text.clone()));
    if let Ok(moment) = Moment::or_named(&text, &[], |moment| moment) {
        assert!(moment.resolve(Timestamp::MAX) >= Timestamp::UNIX_EPOCH);
    }

    let Ok(template) = config::parse::<Template>(&text.clone().into()) else { return false };
    let Ok(same) = template.render(&[("stream", "{stream}"), ("shard", "{shard}")]) else {
        assert!(text.contains('{'));
        return false;
    };
    let visible = |text: &str| text.replace(char::is_whitespace, "");
    assert_eq!(visible(&same), visible(&text));
    true
}
