//! The servers and URLs that `psql` connects to.

use std::fs;
use std::process::Command;

use serde_json::json;
use shardgate_test_rig::{Postgres, wait_until};

use crate::local::append;
use crate::postgres::into_table;

#[test]
fn certificates_and_url_parameters_are_accepted_or_refused_as_by_psql() {
    // The second is how PostgreSQL's manual makes one. The first has version 1, without extensions.
    let version_1 = "openssl req -new -nodes -newkey rsa:2048 -subj /CN=localhost -keyout key -out request && openssl x509 -in request -req -signkey key -out cert";
    let own_ca =
        "openssl req -new -x509 -nodes -newkey rsa:2048 -subj /CN=127.0.0.1 -keyout key -out cert";
    for (make, named, other) in
        [(version_1, "localhost", "127.0.0.1"), (own_ca, "127.0.0.1", "localhost")]
    {
        let mut postgres = Postgres::unstarted(&["ssl=on"]);
        let mut rig = into_table(&postgres, &[]);
        assert!(
            Command::new("sh")
                .args(["-c", make])
                .current_dir(rig.folder())
                .output()
                .unwrap()
                .status
                .success()
        );
        let [cert, key] = ["cert", "key"].map(|name| rig.folder().join(name));
        postgres.write("server.crt", &fs::read(&cert).unwrap());
        postgres.write("server.key", &fs::read(key).unwrap());
        postgres.start();
        postgres.query("CREATE TABLE t (id int)");
        let trusting = |mode| format!("sslmode={mode}&sslrootcert={}", cert.display());
        for (host, parameters, connects) in [
            (other, "sslmode=require".to_owned(), true),
            (
                other,
                "target_session_attrs=primary&keepalives_count=3&gssencmode=disable".to_owned(),
                true,
            ),
            (other, trusting("verify-ca"), true),
            (named, trusting("verify-full"), true),
            (other, trusting("verify-full"), false),
        ] {
            let url = format!("postgres://admin@{host}:{}/postgres?{parameters}", postgres.port);
            assert_eq!(
                postgres.run_client("psql", &["-d", &url, "-qc", "SELECT"]),
                connects,
                "{url}"
            );
            rig.sink(json!({ "url": url }));
            rig.tool("check", &[]).expect(i32::from(!connects), &[]);
        }
        let url = format!("postgres://admin@{named}:{}/postgres", postgres.port);
        rig.sink(json!({ "url": format!("{url}?sslrootcert=system") }));
        rig.tool("check", &[]).expect(1, &["self-signed certificate"]);
        let wrong = format!(
            "postgres://admin@{other}:{}/postgres?{}",
            postgres.port,
            trusting("verify-ca")
        );
        rig.sink(json!({ "url": wrong, "tls": true }));
        rig.tool("check", &[]).expect(1, &["mismatch"]);
        rig.sink(json!({ "url": url, "tls": { "ca_file": cert } }));
        rig.tool("check", &[]).expect(0, &[]);
    }
}

#[test]
fn behind_pgbouncer_rows_arrive_once_or_the_error_names_the_pooler() {
    let postgres = Postgres::started();
    for mode in ["session", "transaction"] {
        postgres.query("DROP TABLE IF EXISTS t; CREATE TABLE t (id int)");
        let (mut rig, (url, _pooler)) =
            (into_table(&postgres, &[]), postgres.behind_pgbouncer(mode));
        rig.sink(json!({ "url": url }));
        let worker = rig.start();
        let is_refused = || worker.log().contains("PgBouncer 1.21");
        for id in 1..=10 {
            append(&rig.folder().join("in.jsonl"), &format!("{{\"id\":{id}}}\n"));
            wait_until("the row is written or refused", || {
                postgres.count("t") == id || is_refused()
            });
        }
        assert!(mode == "transaction" || !is_refused(), "{}", worker.log());
        assert_eq!(postgres.query("SELECT count(*) - count(DISTINCT id) FROM t"), ["0"]);
    }
}
