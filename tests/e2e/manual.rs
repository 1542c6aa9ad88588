//! Runs the manual's commands as they stand there.

use std::fs;

use shardgate_test_rig::{Isolation, Rig, Running, free_port};

use crate::cutover::{lease, scan};
use crate::incidents::shell;
use crate::managed_topics::put_large;
use crate::rig;

/// The `sh` blocks below `heading`, up to the next heading of that level.
pub(crate) fn blocks(page: &str, heading: &str) -> Vec<String> {
    let text = fs::read_to_string(format!("{}/docs/{page}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let section =
        text.split_once(&format!("\n{heading}\n")).unwrap().1.split("\n## ").next().unwrap();
    section
        .split("```sh\n")
        .skip(1)
        .map(|block| block.split_once("```").unwrap().0.into())
        .collect()
}

fn commands(page: &str, heading: &str) -> String {
    blocks(page, heading).concat()
}

/// Runs `script` where the file that `init` writes leads to this test's servers. `shardgate run` goes to the background.
fn run(rig: &Rig, script: &str) -> String {
    let preamble = r#"
        trap 'jobs -p | xargs -r kill; wait' EXIT
        shardgate() {
          if [[ $1 != run ]]; then command shardgate "$@"; return; fi
          env shardgate "$@" &
          until curl --silent --noproxy '*' "$SHARDGATE_API/metrics" | grep '^shardgate_records_committed_total.* [1-9]' >/dev/null; do sleep 0.1; done
        }
    "#;
    fs::write(rig.folder().join("worker.yaml"), format!("cluster: {}", rig.cluster)).unwrap();
    let (mut command, address) =
        (shell(&format!("{preamble}{script}")), format!("127.0.0.1:{}", free_port()));
    command
        .current_dir(rig.folder())
        .env("KAFKA_BROKERS", &rig.kafka.brokers)
        .env("AWS_ENDPOINT_URL", rig.kinesis.endpoint());
    Running::start(command.env("SHARDGATE_LISTEN", &address).env("SHARDGATE_API", &address))
        .finish()
        .expect(0, &[])
        .stdout
}

#[test]
fn the_quick_start_moves_a_stream() {
    run_the_quick_start(&mut rig(1));
}

pub fn run_the_quick_start(rig: &mut Rig) {
    rig.put(10);
    put_large(rig, 1 << 20);
    let printed = run(rig, &commands("quick-start.md", "## Move a stream"));
    assert!(
        printed.contains("key-2#2")
            && printed.contains("orders  RUNNING")
            && printed.contains("caught up"),
        "{printed}"
    );
    rig.ledger.assert_matches(&rig.kafka.read("orders", Isolation::Committed));
}

#[test]
fn the_cutover_from_the_kcl_and_the_way_back_work() {
    let mut rig = rig(1);
    let done = rig.kinesis.stream(|stream| stream.put("done", &b"done"[..]));
    rig.put(10);
    rig.pipeline["name"] = "orders".into();
    rig.source(serde_json::json!({ "start": "stored" }));
    fs::write(rig.folder().join("orders.yaml"), rig.pipeline.to_string()).unwrap();
    fs::write(rig.folder().join("table"), scan(&[lease(0, &done, 0)])).unwrap();
    // It stands in for DynamoDB.
    let aws = r#"aws() { case $2 in scan) cat table ;; put-item) echo "$6" >>items ;; *) false ;; esac; }"#;
    run(&rig, &format!("{aws}\n{}", commands("migrating.md", "## From the KCL")));
    rig.ledger.assert_matches(&rig.read(Isolation::Committed));
    let item: serde_json::Value =
        serde_json::from_slice(&fs::read(rig.folder().join("items")).unwrap()).unwrap();
    assert!(item["checkpoint"]["S"].as_str() > Some(&done), "{item}");
}
