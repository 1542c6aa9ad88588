//! Pipeline files and worker files, right and wrong.

use serde_json::Value;

use crate::{GOOD, shardgate, validate};

/// The good file with `lines` added to the source, from line 5.
fn with_source(lines: &str) -> String {
    GOOD.replace("sink:", &format!("  {lines}\nsink:"))
}

#[test]
fn the_examples_are_valid() {
    let configs = concat!(env!("CARGO_MANIFEST_DIR"), "/configs");
    let arguments = ["validate", "--config", &format!("{configs}/worker/worker.yaml"), configs];
    let (code, stdout, stderr) = shardgate(&arguments, &[]);
    assert_eq!((code, stdout.lines().count(), stderr.as_str()), (0, 14, ""));
}

#[test]
fn the_examples_and_the_built_in_transforms_pass_their_tests() {
    let folders =
        ["configs", "tests/transforms"].map(|f| format!("{}/{f}", env!("CARGO_MANIFEST_DIR")));
    let (code, stdout, stderr) = shardgate(&["test", &folders[0], &folders[1]], &[]);
    assert_eq!(code, 0, "{stdout}{stderr}");
}

#[test]
fn a_failed_test_shows_a_diff_and_needs_neither_source_nor_sink() {
    let file = "\
sink: { brokers: '${UNSET_VARIABLE}' }
transforms: [{ type: mask_field, fields: b }]
tests:
  - name: masks
    input: [{ value: { a: '${data}', b: 2 } }, { value: junk }]
    output: [{ value: { b: '0', a: '${data}' } }]
";
    let files = [("p.yaml", file.as_bytes())];
    let (code, stdout, _) = shardgate(&["test", "p.yaml"], &files);
    assert_eq!(code, 1);
    for part in [
        "p.yaml:4: masks: FAILED",
        "\n       \"a\": \"${data}\"\n-      \"b\": \"0\"\n+      \"b\": 0\n",
        "+    rejected: 'mask_field: invalid JSON at byte",
        "0 passed, 1 failed",
    ] {
        assert!(stdout.contains(part), "{part} is not in: {stdout}");
    }
    let report: Value =
        serde_json::from_str(&shardgate(&["test", "--json", "p.yaml"], &files).1).unwrap();
    assert!(report["passed"] == false && report["tests"][0]["failure"].is_string());
    let (code, _, stderr) = shardgate(&["test", "p.yaml"], &[("p.yaml", GOOD.as_bytes())]);
    assert!(code == 2 && stderr.contains("no file has `tests`"), "{stderr}");
}

#[test]
fn a_wrong_transform_gets_its_line() {
    let transform = |lines: &str| format!("{GOOD}transforms:\n  - type: {lines}\n");
    for (file, expected) in [
        (
            transform("jq\n    value: .a +"),
            ":11: transforms.0.value: invalid jq at column 5: expected term",
        ),
        (
            transform("jq\n    value: |\n\n      .a\n      | lenght\n      | .b"),
            ":14: transforms.0.value: invalid jq at column 3: there is no function `lenght`",
        ),
        (
            transform("filter\n    when: |\n      .a ==\n      $nope"),
            ":13: transforms.0.when: invalid jq",
        ),
        (transform("filter\n    when:"), ":11: transforms.0.when: expected a jq expression"),
        (transform("filter\n    when: { type: has_header }"), "did you mean `has_header_key`?"),
        (transform("jq\n    value: {a: .b}"), "put quotes around text that begins with `{`"),
        (
            transform("maskfeild"),
            ":10: transforms.0.type: unknown type; did you mean `mask_field`?",
        ),
        (
            transform("insert_field\n    topic.field: a"),
            ":11: transforms.0.topic.field: unknown key; write it as `topic_field`",
        ),
        (transform("jq\n    key: null"), ":11: transforms.0.key: needs an expression"),
        (transform("filter\n    when: .a = 1"), ":11: transforms.0.when: `=` assigns"),
        (transform("cast\n    spec: a:int"), ":11: transforms.0.spec: unknown value"),
        (
            transform("regex_router\n    regex: a\n    replacement: $1"),
            ":12: transforms.0.replacement: a `$`",
        ),
        (transform("timestamp_router\n    timestamp_format: YYYY"), "`YYYY` is not supported"),
        (transform("batch\n  - type: batch"), ":11: transforms.1: state is stored by `id`"),
        (transform("batch\ndiscard_state: batch"), ":11: discard_state: names a transform that"),
        (
            format!("{GOOD}errors: {{ max_rate: 5% }}"),
            ":9: errors.max_rate: needs a `dead_letter_topic`",
        ),
        (format!("{GOOD}errors: {{ max_rate: 0.05 }}"), "expected a share from `0%` to `100%`"),
        (
            format!("{GOOD}errors:\n  dead_letter_topic: a/b"),
            ":10: errors.dead_letter_topic: a topic's name",
        ),
        (
            format!("{GOOD}errors: {{ dead_letter_topic: orders }}"),
            ":8: sink.topic: this is the dead-letter topic",
        ),
        (
            format!("{GOOD}tests:\n  - {{ name: a, input: [{{ vaule: 1 }}] }}"),
            "did you mean `value`?",
        ),
    ] {
        let (code, _, stderr) = validate(&file);
        assert!(code == 2 && stderr.contains(expected), "{file}\n{stderr}");
    }
}

#[test]
fn a_mistake_gets_exit_2_with_file_line_and_advice() {
    let sink = |lines: &str| format!("{GOOD}  {lines}\n");
    for (file, expected) in [
        (
            with_source("strat: latest"),
            "p.yaml:5: source.strat: unknown key; did you mean `start`?",
        ),
        (
            with_source("start: lastest"),
            "p.yaml:5: source.start: unknown start; did you mean `latest`?",
        ),
        (
            with_source("out_of_range: drop_records"),
            ":5: source.out_of_range: unknown value; did you mean `drop_record`?",
        ),
        (with_source("deaggregate: maybe"), ":5: source.deaggregate: expected `true` or `false`"),
        (with_source("endpoint: localhost:4567"), ":5: source.endpoint: expected a URL"),
        (with_source("stream: twice"), ":5: `stream` is also set in line 4"),
        (
            with_source("region: ${UNSET_VARIABLE}"),
            ":5: source.region: the variable UNSET_VARIABLE is not set",
        ),
        (
            GOOD.replace("kinesis", "kinesys"),
            ":3: source.type: unknown type; did you mean `kinesis`?",
        ),
        (GOOD.replace("  topic: orders\n", ""), ":5: sink: the key `topic` is required"),
        (GOOD.replace("127.0.0.1:1", "kafka://host:1"), ":7: sink.brokers: expected `HOST:PORT`"),
        (GOOD.replace("name: orders", "name: a/b"), ":1: name: expected 1 to 100 letters"),
        (GOOD.replace("  stream", "\tstream"), ":4: invalid YAML"),
        (GOOD.replace("name: ", "name:\u{a0}"), "This line has a no-break space"),
        (format!("{GOOD}task: 2"), ":9: task: unknown key; did you mean `tasks`?"),
        (format!("{GOOD}commit.interval: 1s"), "write `commit:`, and the rest indented"),
        (format!("{GOOD}tasks: 0"), ":9: tasks: must be from 1 to 256"),
        (
            format!("{GOOD}commit:\n  interval: 100"),
            ":10: commit.interval: expected a length of time with its unit",
        ),
        (format!("{GOOD}---\n{GOOD}"), ":10: name: p.yaml has a pipeline of this name too"),
        (sink("properties:\n    acks: 1"), ":10: sink.properties.acks: this setting is refused"),
        (sink("properties: { topic.request.required.acks: 0 }"), "this setting is refused"),
        (sink("properties: { transactional.id: mine }"), "this setting is refused"),
        (sink("properties: { isolation.level: read_uncommitted }"), "this setting is refused"),
        (
            sink("properties: { max.in.flight: 6 }"),
            ":9: sink.properties: these do not work together",
        ),
        (sink("properties: { lingerms: 5 }"), "librdkafka has no such property"),
        (GOOD.replace("  stream: orders\n", ""), ":2: source: needs `stream` or `streams`"),
        (with_source("streams: [a]"), ":5: source.streams: does not go with `stream`"),
        (
            GOOD.replace("stream: orders", "streams:\n  - a\n  - stream: b\n    regoin: c"),
            ":7: source.streams.1.regoin: unknown key; did you mean `region`?",
        ),
        (
            GOOD.replace("stream: orders", "streams: [a, b/c]"),
            ":4: source.streams.1.stream: expected",
        ),
        (with_source("consumer_name: mine"), ":5: source.consumer_name: needs `mode: fan_out`"),
        (with_source("mode: fan_out\n  consumer_arn: mine"), ":6: source.consumer_arn: expected"),
        (with_source("poll_interval: 10ms"), ":5: source.poll_interval: must be from 200ms to 4m"),
        (
            with_source("assume_role: { arn: reader }"),
            ":5: source.assume_role.arn: expected an ARN",
        ),
        (
            GOOD.replace("topic: orders", "topic: k.{steam}"),
            ":8: sink.topic: unknown placeholder; did you mean `stream`?",
        ),
        (
            GOOD.replace("topic: orders", "topic: shardgate.{stream}.checkpoints"),
            "checkpoint topic",
        ),
        (sink("connection: main"), ":9: sink.connection: needs a worker file"),
        (sink("tls: maybe"), ":9: sink.tls: expected `true` or `false`, or a map"),
        (sink("tls: { ca_fil: a }"), ":9: sink.tls.ca_fil: unknown key; did you mean `ca_file`?"),
        (sink("tls: { ca_file: missing }"), ":9: sink.tls.ca_file: the file cannot be read"),
        (sink("tls: { ca_file: p.yaml }"), ":9: sink.tls.ca_file: expected certificates as PEM"),
        (sink("tls: { cert_file: p.yaml }"), "needs both `cert_file` and `key_file`"),
        (
            sink("tls: false\n  auth: { type: aws_msk_iam }"),
            ":9: sink.tls: `aws_msk_iam` works only over TLS",
        ),
        (sink("auth: { type: SCRAM-SHA-512 }"), "did you mean `scram_sha_512`?"),
        (
            sink("auth: { type: plain, username: a }"),
            ":9: sink.auth: the key `password` is required",
        ),
        (sink("auth: { type: oauthbearer }"), "needs one of `token_endpoint`"),
        (
            sink("auth: { type: aws_msk_iam, username: a }"),
            ":9: sink.auth.username: does not go with",
        ),
        (
            sink("tls: true\n  properties: { security.protocol: plaintext }"),
            ":10: sink.properties.security.protocol: `tls` and `auth` set this already",
        ),
        (String::new(), ":1: the key `name` is required"),
    ] {
        let (code, stdout, stderr) = validate(&file);
        assert!(code == 2 && stdout.is_empty() && stderr.contains(expected), "{file}\n{stderr}");
    }
}

#[test]
fn a_source_a_sink_and_a_store_that_do_not_fit_are_refused() {
    let pipeline = |source: &str, sink: &str, rest: &str| {
        format!("name: p\nsource: {{ type: {source} }}\nsink: {{ type: {sink} }}\n{rest}\n")
    };
    let into = |sink: &str, rest: &str| pipeline("generate", sink, rest);
    let (local, table) =
        ("checkpoints: { path: here }", "postgres, url: 'postgres://u:hunter2@h/db', table: t");
    for (file, expected) in [
        (
            pipeline(
                "kafka, brokers: 'h:1', topics: 'a, b'",
                "kafka, brokers: 'h:1', topic: b",
                "",
            ),
            "loop forever",
        ),
        (
            pipeline(
                "kafka, brokers: 'h:1', pattern: 'a.*'",
                "kafka, brokers: 'h:1', topic: ab",
                "",
            ),
            "loop forever",
        ),
        (into("s3, url: 'file://tmp/lake'", local), "`file:///FOLDER`"),
        (into("stdout", ""), "Add `checkpoints: { path: FOLDER }`"),
        (into("stdout", &format!("{local}\ndelivery: exactly_once")), ":5: delivery: "),
        (
            into("stdout", &format!("{local}\nerrors: {{ dead_letter_topic: a }}")),
            "use `errors.dead_letter_path`",
        ),
        (into(table, local), ":4: checkpoints: this sink commits the checkpoints"),
        (into(table, "errors: { dead_letter_topic: a }"), "use `errors.dead_letter_table`"),
        (
            into(&format!("{table}, mode: upsert, create_table: true, value_column: v"), ""),
            "needs a `key`",
        ),
        (
            into(&format!("{table}, create_table: true, columns: {{ a: 'int); --' }}"), ""),
            "sink.columns.a: expected a type",
        ),
        (
            into("postgres, url: 'postgres://u:hunter2@x@h/db', table: t", ""),
            "belongs in `password`",
        ),
        (into("s3, url: 's3://lake/../up'", local), "sink.url: "),
        (into("s3, url: 's3://lake', path: '../{topic}'", local), "sink.path: "),
        (pipeline("kafka, brokers: 'h:1', pattern: '('", "stdout", ""), "source.pattern: "),
        (
            pipeline("kafka, brokers: 'h:1', topics: a, start: group_offsets", "stdout", ""),
            "needs the `group_id`",
        ),
        (
            pipeline(
                "kafka, brokers: 'h:1', topics: a, properties: { isolation.level: read_uncommitted }",
                "stdout",
                "",
            ),
            "isolation.level",
        ),
    ] {
        let (code, _, stderr) = validate(&file);
        assert!(
            code == 2 && stderr.contains(expected) && !stderr.contains("hunter2"),
            "{file}\n{stderr}"
        );
    }
    assert_eq!(
        validate(into("stdout", local)).1,
        "p.yaml: the pipeline p is valid, and delivers at least once\n"
    );
}

#[test]
fn run_refuses_a_wrong_file_as_validate_does() {
    let (code, _, stderr) =
        shardgate(&["run", "p.yaml", "missing.yaml"], &[("p.yaml", b"nmae: x")]);
    assert_eq!(code, 2);
    assert!(stderr.contains("p.yaml:1: nmae: unknown key; did you mean `name`?"), "{stderr}");
    assert!(stderr.contains("missing.yaml: the file cannot be read"), "{stderr}");
}

#[test]
fn run_refuses_an_open_api_and_a_worker_that_knows_no_kafka() {
    for (arguments, cause) in [
        (&["run", "--listen", "192.0.2.1:8083", "p.yaml"][..], "beyond loopback without a token"),
        (&["run"], "nothing to run"),
    ] {
        let (code, _, stderr) = shardgate(arguments, &[("p.yaml", GOOD.as_bytes())]);
        assert!(code == 2 && stderr.contains(cause), "{stderr}");
    }
}

#[test]
fn the_deployments_files_are_valid() {
    for folder in ["compose", "kubernetes/config"] {
        let (code, _, stderr) = shardgate(
            &["validate", &format!("{}/deploy/{folder}", env!("CARGO_MANIFEST_DIR"))],
            &[],
        );
        assert_eq!(code, 0, "{stderr}");
    }
}

#[test]
fn a_wrong_worker_file_is_refused() {
    for (file, expected) in [
        ("cluster: a.b", "w.yaml:1: cluster: expected"),
        ("\nmemory_limit: 64", "w.yaml:2: memory_limit: must be at least 16MiB"),
        ("cluster:", "w.yaml:1: cluster: expected a string, found no value"),
        ("kafka: { broker: a }", "w.yaml:1: kafka.broker: unknown key; did you mean `brokers`?"),
        ("session_timeout: 1ms", "w.yaml:1: session_timeout: must be from 1s to 5m"),
        ("names: { checkpoint_topic: 'shardgate.{pipeline}' }", "could get the same name"),
        ("memory: 1GiB", "did you mean `memory_limit`?"),
        (
            "names: { checkpoint_topic: offsets }",
            "names.checkpoint_topic: expected `{pipeline}` once",
        ),
        ("connections: { main: b }", "w.yaml:1: connections.main: expected a map"),
        (
            "connections: { mainz: {} }",
            "p.yaml:9: sink.connection: unknown connection; did you mean `mainz`?",
        ),
        ("connections:\n  main:\n    tsl: true", "w.yaml:3: connections.main.tsl: unknown key"),
        (
            "connections:\n  main:\n    properties: { acks: 1 }",
            "w.yaml:3: connections.main.properties.acks",
        ),
    ] {
        let pipeline = format!("{GOOD}  connection: main\n  properties: {{ linger.ms: 1 }}");
        let files = [("p.yaml", pipeline.as_bytes()), ("w.yaml", file.as_bytes())];
        let (code, _, stderr) = shardgate(&["validate", "--config", "w.yaml", "."], &files);
        assert!(code == 2 && stderr.contains(expected), "{stderr}");
    }
}

#[test]
fn a_value_is_never_shown_even_if_a_typo_makes_a_key_of_it() {
    for file in [
        format!("{GOOD}tasks: ${{SECRET}}"),
        format!("{GOOD}commit: ${{SECRET}}"),
        format!("{GOOD}transforms:\n  - type: jq\n    value: .id + ${{SECRET}}"),
        format!("{GOOD}  properties:\n    linger.ms: ${{SECRET}}"),
        format!("{GOOD}  auth: {{ type: plain, username: a, password:hunter2 }}"),
        format!("{GOOD}  auth: {{ type: plain, username: a, password: ab,hunter2 }}"),
        format!("{GOOD}  properties: {{ sasl.password=hunter2 }}"),
        GOOD.replace(
            "stream: orders",
            "streams: [{ stream: a, assume_role: { external_id hunter2 } }]",
        ),
        format!("{GOOD}  tls: ${{SECRET}}"),
        format!("{GOOD}  tls:\n    ca_file: ${{SECRET}}"),
        format!("{GOOD}  auth: ${{SECRET}}"),
        format!("{GOOD}  connection: ${{SECRET}}"),
        with_source("assume_role: { arn: 'arn:aws:iam::1:role/a', external_id: '${SECRET} !' }"),
        with_source("start: ${SECRET}"),
        with_source("mode: ${SECRET}"),
        with_source("endpoint: http://user:${SECRET}@host"),
    ] {
        let (code, _, stderr) = validate(&file);
        assert!(code == 2 && !stderr.contains("hunter2"), "{stderr}");
    }
}

#[test]
fn files_work_as_people_save_and_write_them() {
    let utf16 = format!("\u{feff}{GOOD}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [
        format!("\u{feff}{}", GOOD.replace('\n', "\r\n")).into_bytes(),
        utf16,
        format!("# ${{NOT_EXPANDED}}\n---\n{GOOD}tasks: ${{FOUR}}\ncommit:\ntransforms: []\n---\n")
            .into_bytes(),
        GOOD.replace("stream: orders", "stream: 2024").replace("kinesis", "Kinesis").into_bytes(),
        with_source("<<: &defaults { start: 2026-01-31 08:00:00+01:00, deaggregate: False }")
            .into_bytes(),
        GOOD.replace("127.0.0.1:1", "\"a:1, [::1]:2\"").into_bytes(),
    ] {
        assert_eq!(
            validate(file),
            (
                0,
                "p.yaml: the pipeline orders is valid, and delivers exactly once\n".into(),
                String::new()
            )
        );
    }
}

#[test]
fn values_and_folders_work_as_people_write_them() {
    let second = GOOD.replace("orders", "no");
    let json = r#"{"name":"third","source":{"type":"kinesis","stream":2024,"start":"TRIM_HORIZON"},"sink":{"type":"kafka","brokers":["a:1"],"topic":"t"}}"#;
    let first =
        with_source("start: Latest\n  poll_interval: 5 s") + "state_limit: 64MB\n---\n" + &second;
    let files = [
        ("a.YML", first.as_bytes()),
        ("b.json", json.as_bytes()),
        ("worker.yaml", b"memory_limit: 64 MB\r\n"),
    ];
    let (code, stdout, stderr) = shardgate(&["validate", "."], &files);
    assert!(
        code == 0 && stdout.lines().count() == 3 && stdout.contains("the pipeline no is valid"),
        "{stdout}{stderr}"
    );
    assert!(
        validate(with_source("start: 2026-01-31 08:00"))
            .2
            .contains("expected a time with its zone")
    );
}

#[test]
fn all_mistakes_of_a_file_are_reported_at_once_and_none_that_only_follows() {
    let file = "\
nmae: orders
tasks: many
source:
  type: kinesis
  stream: ${NO_SUCH_VARIABLE}
  mode: fanout
  consumer_name: app
  strat: latest
transforms:
  - { type: jq, value: '.a |' }
  - { type: dedupe, by: .id, tll: 1h }
sink:
  type: kafka
  brokers: http://kafka
  partitions: 0
commit:
  interval: 5
errors:
  dead_letter_topic: __letters
  max_rate: 5%
";
    let (code, _, stderr) = validate(file);
    let lines: Vec<_> = stderr.lines().map(|line| line.split(':').nth(2).unwrap()).collect();
    assert_eq!((code, lines.join(" ")), (2, "1 2 5 6 8 10 11 12 14 15 17 19".into()), "{stderr}");

    let files = [
        ("p.yaml", GOOD.as_bytes()),
        ("worker.yaml", b"clustr: a\nmemory_limit: 1MB\nsession_timeout: soon"),
    ];
    assert_eq!(shardgate(&["validate", "p.yaml"], &files).2.lines().count(), 3);
}

#[test]
fn a_name_that_looks_like_a_number_stays_as_it_was_written() {
    let file = GOOD.replace("name: orders", "name: 1.10");
    let (code, stdout, _) =
        shardgate(&["validate", "--json", "p.yaml"], &[("p.yaml", file.as_bytes())]);
    let report: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(
        (code, &report["valid"], &report["pipelines"][0]["name"]),
        (0, &true.into(), &"1.10".into())
    );
}

#[test]
fn a_secret_leaves_the_machine_unencrypted_only_if_the_file_says_so() {
    let plain = "auth: { type: plain, username: a, password: b }";
    for (brokers, keys, is_valid) in [
        ("kafka.example:9092", plain, false),
        ("127.0.0.1:1,kafka.example:9092", "auth: { type: oauthbearer, token: t }", false),
        ("kafka.example:9092", &format!("tls: false\n  {plain}"), true),
        ("kafka.example:9092", &plain.replace("plain", "scram_sha_256"), true),
        ("localhost:1,[::1]:1,127.0.0.2", plain, true),
    ] {
        let file = format!("{}  {keys}\n", GOOD.replace("127.0.0.1:1", &format!("'{brokers}'")));
        let (code, _, stderr) = validate(file);
        assert_eq!(
            (code == 0, stderr.contains("secret unencrypted")),
            (is_valid, !is_valid),
            "{stderr}"
        );
    }
}
