//! The manual against the product: its YAML, links, scripts and alerts. The worker's own tests parse its `shardgate` commands.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use shardgate_test_rig::self_signed;

use crate::GOOD;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let docs = fs::read_dir(Path::new(ROOT).join("docs")).unwrap().map(|file| file.unwrap().path());
    let all = docs
        .chain([Path::new(ROOT).join("README.md")])
        .filter(|path| path.extension().unwrap() == "md");
    all.map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

fn blocks<'a>(text: &'a str, language: &str) -> Vec<&'a str> {
    text.split(&format!("```{language}\n"))
        .skip(1)
        .map(|rest| rest.split_once("```").unwrap().0)
        .collect()
}

/// A block is a worker file if it says so. Any other is a pipeline, or the part of one that it shows.
#[test]
fn every_yaml_block_is_valid() {
    let parse = |text: &str| serde_yaml::from_str::<Value>(text).unwrap();
    for (path, text) in pages() {
        let folder = tempfile::tempdir().unwrap();
        let save = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
        save(
            "order.avsc",
            r#"{"type":"record","name":"Order","fields":[{"name":"id","type":"long"}]}"#,
        );
        save("address.avsc", r#"{"type":"record","name":"shop.Address","fields":[]}"#);
        save("kafka", "secret");
        fs::write(folder.path().join("ca.pem"), self_signed("test")).unwrap();
        for block in blocks(&text.replace("/run/secrets/", ""), "yaml") {
            let mut pipeline = parse(GOOD);
            match parse(block) {
                _ if block.starts_with("# worker.yaml") => save("worker.yaml", block),
                steps @ Value::Array(_) => pipeline["transforms"] = steps,
                keys if keys.get("registry").is_some() => {
                    pipeline["transforms"] =
                        json!([{ "type": "decode", "registry": keys["registry"] }])
                }
                keys => pipeline.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone()),
            }
            if ["s3", "iceberg", "http", "opensearch"]
                .iter()
                .any(|kind| pipeline["sink"]["type"] == *kind)
            {
                pipeline["checkpoints"] = json!({ "path": "." });
            }
            save("p.json", &pipeline.to_string());
            let variables = block
                .split("${")
                .skip(1)
                .filter_map(|rest| rest.split_once('}'))
                .filter(|(name, _)| !name.contains(':'));
            let mut validate = Command::new(env!("CARGO_BIN_EXE_shardgate"));
            let output = validate
                .args(["validate", "p.json"])
                .current_dir(&folder)
                .envs(variables.map(|(name, _)| (name, "x")))
                .output()
                .unwrap();
            assert!(
                output.status.success(),
                "{}:\n{block}{}",
                path.display(),
                String::from_utf8_lossy(&output.stderr)
            );
        }
    }
}

#[test]
fn every_shell_block_parses_and_names_scripts_that_exist() {
    for (path, text) in pages() {
        for block in blocks(&text, "sh") {
            assert!(
                Command::new("bash").args(["-n", "-c", block]).status().unwrap().success(),
                "{}",
                path.display()
            );
        }
        let quoted = text.split('`').skip(1).step_by(2).flat_map(str::split_whitespace);
        for word in quoted.filter(|word| {
            ["tests/", "deploy/", "benches/", "configs/", ".ci/"]
                .iter()
                .any(|start| word.starts_with(start))
        }) {
            assert!(Path::new(ROOT).join(word).exists(), "{}: {word}", path.display());
        }
    }
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "")
            .replace(' ', "-")
    };
    for (path, text) in pages() {
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target =
                if file.is_empty() { path.clone() } else { path.with_file_name("").join(file) };
            let has_heading = || {
                fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            assert!(
                target.exists() && (heading.is_empty() || has_heading()),
                "{}: {link}",
                path.display()
            );
        }
    }
}

#[test]
fn the_authors_guide_shows_the_example_s_network_sink() {
    let guide = include_str!("../../docs/writing-a-connector.md");
    assert_eq!(
        blocks(guide, "rust"),
        [include_str!("../../examples/custom-connector/src/splunk.rs")]
    );
}

#[test]
fn every_alert_has_an_entry_in_the_runbook() {
    let read = |name: &str| fs::read_to_string(Path::new(ROOT).join(name)).unwrap();
    let (rules, runbook) = (read("deploy/prometheus/alerts.yaml"), read("docs/runbook.md"));
    let alerts: Vec<_> =
        rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    let entries: Vec<_> = runbook
        .lines()
        .filter_map(|line| line.strip_prefix("## "))
        .filter(|title| title.starts_with("Shardgate"))
        .collect();
    assert_eq!(entries, alerts);
}
