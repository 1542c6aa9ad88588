//! Secrets from moto's Secrets Manager and SSM, their rotation, and TLS for the API.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use shardgate_test_rig::{
    Isolation, PASSWORD, Postgres, Printed, Rig, Running, S3, Secured, Worker, self_signed,
    wait_until,
};

use crate::local::append;
use crate::postgres::into_table;
use crate::{PROGRAM, rig};

const ROTATED: &str = "hunter3";

fn with_moto(mut rig: Rig) -> (Rig, S3) {
    let moto = S3::start();
    rig.environment.push(("AWS_ENDPOINT_URL", moto.endpoint()));
    (rig, moto)
}

fn create(moto: &S3, name: &str, value: &str) {
    moto.call_json("secretsmanager.CreateSecret", &json!({ "Name": name, "SecretString": value }));
}

fn rotate(moto: &S3, name: &str, value: &str) {
    let request = json!({ "SecretId": name, "SecretString": value });
    moto.call_json("secretsmanager.PutSecretValue", &request);
}

#[track_caller]
fn assert_shows_no_secret(worker: &Worker) {
    let shown = worker.log() + &worker.get("/connectors?expand=info&expand=status").1;
    assert!(!shown.contains("hunter"), "{shown}");
}

#[test]
fn a_rotated_postgres_password_heals_by_itself() {
    let mut postgres = Postgres::unstarted(&[]);
    postgres.write("pg_hba.conf", b"host all admin all trust\nhost all app all scram-sha-256\n");
    postgres.start();
    postgres.query(&format!(
        "CREATE USER app SUPERUSER PASSWORD '{PASSWORD}'; CREATE TABLE t (id int)"
    ));
    let (mut rig, moto) = with_moto(into_table(&postgres, &[r#"{"id":1}"#]));
    create(&moto, "prod/db", &json!({ "username": "app", "password": PASSWORD }).to_string());
    let url = format!("postgres://app@127.0.0.1:{}/postgres", postgres.port);
    rig.sink(json!({ "url": url, "password": "${secretsmanager:prod/db:password}" }));
    let worker = rig.start();
    postgres.wait_for("t", 1);

    postgres.query(&format!("ALTER USER app PASSWORD '{ROTATED}'"));
    postgres.query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'");
    append(&rig.folder().join("in.jsonl"), "{\"id\":2}\n");
    worker.wait_for_log("password authentication failed");
    rotate(&moto, "prod/db", &json!({ "username": "app", "password": ROTATED }).to_string());
    postgres.wait_for("t", 2);
    assert_eq!(postgres.query("SELECT id FROM t ORDER BY id"), ["1", "2"]);
    assert_shows_no_secret(&worker);
}

#[test]
fn a_rotated_scram_password_heals_the_tasks_and_the_cluster_s_own_clients() {
    let (kafka, broker) = Secured::start();
    let (mut rig, moto) = with_moto(Rig::new(PROGRAM, kafka, 1).clustered());
    let put = |value| {
        let name = "/kafka/password";
        let request =
            json!({ "Name": name, "Value": value, "Type": "SecureString", "Overwrite": true });
        moto.call_json("AmazonSSM.PutParameter", &request);
    };
    put(PASSWORD);
    let auth = json!({ "type": "scram_sha_512", "username": "admin", "password": "${ssm:/kafka/password}" });
    rig.worker_file["kafka"] = json!({ "brokers": broker.sasl_plaintext, "auth": auth });
    rig.sink(json!({ "brokers": null }));
    rig.put(10);
    let worker = rig.start();
    rig.wait_for_all();

    // Open connections outlive a password, but not a restart of the broker.
    broker.set_password("admin", ROTATED);
    rig.kafka.process().kill();
    rig.kafka.start();
    rig.put(10);
    worker.wait_for_log("uthentication");
    put(ROTATED);
    rig.wait_for_all();
    let pause = format!("/connectors/{}/pause", rig.name);
    wait_until("the cluster takes a change", || worker.call("PUT", &pause, &Value::Null).0 == 202);
    worker.wait_for_state(&rig.name, "PAUSED", 1);
    assert_shows_no_secret(&worker);
    rig.finish(worker);
}

#[test]
fn a_secret_that_cannot_be_read_is_named_and_only_check_and_run_call_aws() {
    let (mut rig, moto) = with_moto(rig(1));
    create(
        &moto,
        "kafka",
        &json!({ "brokers": rig.kafka.brokers, "password": PASSWORD }).to_string(),
    );
    create(&moto, "plain", PASSWORD);
    // moto loads each service at its first call, which can outlast the worker's timeout.
    moto.call_json(
        "AmazonSSM.PutParameter",
        &json!({ "Name": "/a", "Value": "a", "Type": "String" }),
    );
    let mut check = |reference: &str| -> Printed {
        rig.sink(json!({ "brokers": reference }));
        let printed = rig.tool("check", &[]);
        assert!(!format!("{printed:?}").contains(PASSWORD), "{printed:?}");
        printed
    };
    for (reference, cause) in [
        ("${secretsmanager:nothing}", "secretsmanager:nothing cannot be read: it does not exist"),
        ("${ssm:/nothing}", "ssm:/nothing cannot be read: it does not exist"),
        ("${secretsmanager:kafka:hosts}", r#"secretsmanager:kafka has no key "hosts""#),
        ("${secretsmanager:plain:hosts}", "secretsmanager:plain is not a JSON object"),
    ] {
        check(reference).expect(2, &[cause]);
    }
    let brokers = "${secretsmanager:kafka:brokers}";
    check(brokers).expect(0, &["read the secret secretsmanager:kafka"]);
    moto.set_rules(json!({ "denied": ["secretsmanager:GetSecretValue"] }));
    check(brokers).expect(2, &["secretsmanager:kafka", "Allow secretsmanager:GetSecretValue"]);

    rig.tool("validate", &[]).expect(0, &[]);
    rig.tool("resources", &[]).expect(0, &["secretsmanager:GetSecretValue", "secret:kafka-"]);
}

#[test]
fn a_config_from_the_api_reads_only_the_allowed_secrets() {
    let (mut rig, moto) = with_moto(rig(1));
    create(&moto, "team/kinesis", &rig.kinesis.endpoint());
    create(&moto, "other/password", PASSWORD);
    let mut config = rig.without_files();
    rig.worker_file["api"] = json!({ "allowed_secrets": ["secretsmanager:team/*"] });
    let worker = rig.start();
    worker.wait_until_ready();

    config["source.endpoint"] = json!("${secretsmanager:other/password}");
    let (code, reply) = worker.call("PUT", "/connectors/p/config", &config);
    assert!(code == 400 && reply.to_string().contains("api.allowed_secrets"), "{reply}");
    config["source.endpoint"] = json!("${secretsmanager:team/kinesis}");
    assert_eq!(worker.call("PUT", "/connectors/p/config", &config).0, 201);
    rig.put(10);
    rig.ledger.assert_matches(rig.tail(Isolation::Committed).wait_for(10));
    assert_shows_no_secret(&worker);
}

#[test]
fn the_api_serves_tls_and_picks_up_a_renewed_certificate() {
    let mut rig = rig(1);
    let file = rig.folder().join("api.pem");
    rig.worker_file["api"] = json!({ "tls": { "cert_file": file, "key_file": file } });
    rig.tool("run", &[]).expect(2, &["api.tls.cert_file"]);
    fs::write(&file, self_signed("first")).unwrap();
    let worker = rig.start();
    let curl = |scheme: &str| {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--fail", "--noproxy", "*", "--cacert"]).arg(&file);
        Running::start(curl.arg(format!("{scheme}://{}/connectors", worker.address))).finish()
    };
    wait_until("it lists the pipeline", || curl("https").stdout.contains(&rig.name));
    assert_ne!(curl("http").code, 0);
    let url = format!("https://{}", worker.address);
    let mut status = Command::new(PROGRAM);
    status.args(["status", "--api", &url]).env("SSL_CERT_FILE", &file);
    Running::start(&mut status).finish().expect(0, &[&rig.name]);

    fs::write(&file, self_signed("second")).unwrap();
    wait_until("it shows the new certificate", || curl("https").code == 0);
}
