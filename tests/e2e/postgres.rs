//! The `postgres` sink.

use std::fs;

use rdkafka::producer::BaseRecord;
use serde_json::json;
use shardgate_test_rig::{Kafka, Postgres, Rig, self_signed};

use crate::local::append;
use crate::rig;

/// From a file with `lines` into the table `t`, with dead letters in `letters`.
pub fn into_table(postgres: &Postgres, lines: &[&str]) -> Rig {
    let mut rig = rig(1);
    rig.read_from_file(lines.iter().flat_map(|line| [line, "\n"]).collect::<String>());
    rig.pipeline["sink"] = json!({ "type": "postgres", "url": postgres.url, "table": "t" });
    rig.pipeline["errors"] = json!({ "dead_letter_table": "letters" });
    rig
}

#[test]
fn fields_go_to_their_columns_unchanged() {
    let postgres = Postgres::started();
    postgres.query(
        "CREATE TABLE t (id bigint, price numeric, \"no\"\"te); --\" text, tags text[], doc jsonb, raw bytea[], at timestamptz, \
         state text DEFAULT 'new', twice bigint GENERATED ALWAYS AS (id / 2) STORED)",
    );
    let mut rig = into_table(
        &postgres,
        &[
            r#"{"id":9007199254740993,"price":0.10000000000000000001,"no\"te); --":"a\tb\\N é","tags":["x\"y",null,"{,}"],"doc":{"a":[1]},"raw":["/wA="],"at":"2026-01-31T09:00:00+01:00"}"#,
            r#"{"ID":"2","no\"te); --":"\\.","doc":"text","state":null}"#,
        ],
    );
    let _worker = rig.start();
    postgres.wait_for("t", 2);
    assert_eq!(
        postgres.query("SELECT * FROM t ORDER BY id DESC"),
        [
            "9007199254740993|0.10000000000000000001|a\tb\\N é|{\"x\\\"y\",NULL,\"{,}\"}|{\"a\": [1]}|{\"\\\\xff00\"}|2026-01-31 08:00:00+00|new|4503599627370496",
            r#"2|NULL|\.|NULL|"text"|NULL|NULL|NULL|1"#,
        ]
    );
}

#[test]
fn a_row_that_is_refused_is_set_aside_with_the_reason_and_without_its_neighbours() {
    let postgres = Postgres::started();
    let bad = [
        (r#"{"id":"x"}"#, "invalid input syntax for type integer"),
        (r#"{"id":1000,"note":"a\u0000b"}"#, "0x00"),
        (r#"{"id":-1}"#, "violates check constraint"),
        (r#"{"id":1001,"note":"first"}"#, "duplicate key value"),
        (r#"{"id":1002,"parent":5000}"#, "violates foreign key constraint"),
        (r#"{"id":1003,"x\"); DROP TABLE t; --":1}"#, "no column that takes the field"),
        (r#"{"id":1004,"words":"a:"}"#, "syntax error in tsvector"),
        ("[1]", "no JSON object"),
    ];
    let mut lines = vec![
        r#"{"id":0,"note":"first","n":7}"#.to_owned(),
        r#"{"id":1,"note":"'); DROP TABLE t; --"}"#.into(),
    ];
    for (index, (line, _)) in bad.iter().enumerate() {
        lines.push((*line).into());
        lines.extend((0..30).map(|step| format!(r#"{{"id":{}}}"#, 2 + index * 30 + step)));
    }
    for keys in [json!({}), json!({ "mode": "upsert", "key": ["id"] })] {
        postgres.query(
            "DROP TABLE IF EXISTS t, letters; CREATE TABLE t (id int PRIMARY KEY CHECK (id >= 0), note text UNIQUE, \
             words tsvector, n int GENERATED ALWAYS AS IDENTITY, parent int REFERENCES t DEFERRABLE INITIALLY DEFERRED)",
        );
        let mut rig = into_table(&postgres, &lines.iter().map(|line| &**line).collect::<Vec<_>>());
        rig.sink(keys);
        let _worker = rig.start();
        postgres.wait_for("t", 242);
        assert_eq!(postgres.query("SELECT count(*), max(id), count(note) FROM t"), ["242|241|2"]);
        let letters =
            postgres.query("SELECT convert_from(value, 'UTF8'), reason FROM letters ORDER BY id");
        assert_eq!(letters.len(), bad.len());
        for (letter, (line, reason)) in letters.iter().zip(bad) {
            assert!(letter.starts_with(line) && letter.contains(reason), "{letter}");
        }
    }
}

#[test]
fn a_long_run_of_bad_rows_takes_no_good_one_with_it() {
    let postgres = Postgres::started();
    postgres
        .query("CREATE TABLE t (id int CHECK (id NOT BETWEEN 100 AND 399), at text DEFAULT 'now')");
    let line = |id: u32| {
        if id.is_multiple_of(7) { json!({ "id": id, "at": "then" }) } else { json!({ "id": id }) }
            .to_string()
    };
    let lines: Vec<_> = (0..500).map(line).collect();
    let mut rig = into_table(&postgres, &lines.iter().map(|line| &**line).collect::<Vec<_>>());
    let _worker = rig.start();
    postgres.wait_for("letters", 300);
    assert_eq!(
        [postgres.count("t"), postgres.count("t WHERE (at = 'then') = (id % 7 = 0)")],
        [200; 2]
    );
}

#[test]
fn without_dead_letters_the_task_stops_just_before_a_refused_row() {
    let postgres = Postgres::started();
    postgres.query("CREATE TABLE t (id int)");
    let mut rig = into_table(&postgres, &[r#"{"id":1}"#, r#"{"id":1.5}"#, r#"{"id":2}"#]);
    rig.pipeline["errors"] = json!({});
    let error = rig.start().wait_for_failure();
    assert!(
        error.contains("in the column id") && error.contains("errors.dead_letter_table"),
        "{error}"
    );
    assert_eq!(postgres.query("SELECT id FROM t"), ["1"]);

    postgres.query("ALTER TABLE t ALTER id TYPE numeric");
    let _worker = rig.start();
    postgres.wait_for("t", 3);
    assert_eq!(postgres.query("SELECT id FROM t"), ["1", "1.5", "2"]);
}

#[test]
fn upserts_and_tombstones_apply_in_order_to_a_table_that_is_created() {
    let (postgres, kafka) = (Postgres::started(), Kafka::shared());
    let mut rig = into_table(&postgres, &[]);
    let topic = rig.read_from_kafka(&kafka, 1);
    let keys = ["a", "'; DELETE FROM t; --", "c"];
    let values: Vec<_> =
        (0..900).map(|version| json!({ "version": version }).to_string()).collect();
    kafka.send(
        values
            .iter()
            .zip(keys.iter().cycle())
            .map(|(value, key)| BaseRecord::to(&topic).key(*key).payload(value)),
    );
    kafka.send([
        BaseRecord::to(&topic).key("a"),
        BaseRecord::to(&topic).key("c"),
        BaseRecord::to(&topic).key("c").payload("{}"),
    ]);
    rig.sink(json!({
        "table": "Odd name", "create_table": true, "mode": "upsert", "key": ["k"],
        "key_column": "k", "value_column": "v", "topic_column": "topic", "timestamp_column": "at",
    }));
    rig.start().wait_for_metric("records_committed_total", 903);
    assert_eq!(
        postgres.query(
            r#"SELECT k, v, pg_typeof(v), topic, now() - at < '1h' FROM "Odd name" ORDER BY k"#
        ),
        [
            format!(r#"'; DELETE FROM t; --|{{"version": 898}}|jsonb|{topic}|t"#),
            format!("c|{{}}|jsonb|{topic}|t"),
        ]
    );
}

#[test]
fn a_backlog_of_upserts_is_right_whether_its_keys_are_new_or_not() {
    let (postgres, kafka) = (Postgres::started(), Kafka::shared());
    let mut rig = into_table(&postgres, &[]);
    let topic = rig.read_from_kafka(&kafka, 1);
    rig.sink(json!({ "table": "rows", "mode": "upsert", "key": ["id"] }));
    postgres.query(
        "CREATE TABLE rows (id int PRIMARY KEY, version int, note text DEFAULT 'default');
         INSERT INTO rows VALUES (4500, 0, 'old')",
    );
    let mut run = |ids: Vec<usize>, version: usize| {
        let records: Vec<_> = ids
            .iter()
            .map(|id| (id.to_string(), json!({ "id": id, "version": version }).to_string()))
            .collect();
        kafka.send(
            records.iter().map(|(key, value)| BaseRecord::to(&topic).key(key).payload(value)),
        );
        kafka.send([BaseRecord::<_, str>::to(&topic).key(&records[0].0)]);
        rig.start().wait_for_metric("records_committed_total", ids.len() + 1);
        postgres.query("SELECT version, note, count(*) FROM rows GROUP BY 1, 2 ORDER BY 1, 2")
    };
    // Each run ends with the deletion of its first key.
    assert_eq!(run((0..3000).collect(), 1), ["0|old|1", "1|default|2999"]);
    assert_eq!(run((3000..6000).collect(), 2), ["1|default|2999", "2|default|2998", "2|old|1"]);
    let repeated = (6000..7000).chain(6001..7000).collect();
    assert_eq!(run(repeated, 3)[3..], ["3|default|999"]);
}

#[test]
fn a_missing_table_and_a_full_disk_are_named_and_a_new_column_is_noticed() {
    let postgres = Postgres::started();
    let mut rig = into_table(&postgres, &[r#"{"id":1}"#]);
    let worker = rig.start();
    assert!(worker.wait_for_error("does not exist").contains(r#"the table "t""#));
    postgres.query(
        "CREATE TABLE t (id int); CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END'; \
         CREATE TRIGGER no_room BEFORE INSERT ON t EXECUTE FUNCTION no_room()",
    );
    worker.wait_for_log("the server's disk is full");
    postgres.query("DROP TRIGGER no_room ON t");
    postgres.wait_for("t", 1);

    postgres.query("ALTER TABLE t ADD note text");
    append(&rig.folder().join("in.jsonl"), "{\"id\":2,\"note\":\"new\"}\n");
    postgres.wait_for("t", 2);
    assert_eq!(
        (postgres.query("SELECT * FROM t").join(" "), postgres.count("letters")),
        ("1|NULL 2|new".into(), 0)
    );
}

#[test]
fn tls_checks_the_server_and_shows_a_client_certificate_and_no_password_is_logged() {
    let mut postgres =
        Postgres::unstarted(&["ssl=on", "ssl_key_file=server.crt", "ssl_ca_file=client.crt"]);
    let mut rig = into_table(&postgres, &[r#"{"id":1}"#]);
    let [server, client] = ["server", "app"].map(|name| {
        fs::write(rig.folder().join(name), self_signed(name)).unwrap();
        rig.folder().join(name)
    });
    postgres.write("server.crt", &fs::read(&server).unwrap());
    postgres.write("client.crt", &fs::read(&client).unwrap());
    postgres.write(
        "pg_hba.conf",
        b"host all admin all trust\nhostssl all app all scram-sha-256 clientcert=verify-full\n",
    );
    postgres.start();
    postgres.query("CREATE USER app PASSWORD 'hunter2@/'; GRANT CREATE ON SCHEMA public TO app; CREATE TABLE t (id int); GRANT INSERT ON t TO app");

    let url = |login: &str| format!("postgres://{login}@127.0.0.1:{}/postgres", postgres.port);
    let files = json!({ "ca_file": server, "cert_file": client, "key_file": client });
    for (keys, words) in [
        (json!({ "url": url("app:hunter2"), "tls": true }), "certificate verify failed"),
        (json!({ "tls": { "ca_file": server } }), "requires a valid client certificate"),
        (json!({ "tls": files }), "password authentication failed"),
    ] {
        rig.sink(keys);
        let worker = rig.start();
        worker.wait_for_log(words);
        let shown = worker.log() + &worker.get("/connectors?expand=info&expand=status").1;
        assert!(!shown.contains("hunter2"), "{shown}");
    }
    rig.sink(json!({ "url": url("app"), "password": "hunter2@/" }));
    let _worker = rig.start();
    postgres.wait_for("t", 1);
}

#[test]
fn tables_of_format_1_are_resumed() {
    let postgres = Postgres::started();
    postgres.query(include_str!("../fixtures/postgres-1.sql"));
    let mut rig = into_table(&postgres, &["1", "2", "3"]);
    (rig.pipeline["name"], rig.worker_file["cluster"]) = (json!("fixture"), json!("shardgate"));
    rig.sink(json!({ "value_column": "v", "create_table": true }));
    let _worker = rig.start();
    postgres.wait_for("t", 1);
    assert_eq!(postgres.query("SELECT v FROM t"), ["3"]);
}
