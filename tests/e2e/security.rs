//! A broker with TLS, SASL and ACLs. Each test has its own, without any topic at first.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use serde_json::{Value, json};
use shardgate_kinesis_fake::{Role, Shard};
use shardgate_test_rig::{
    Acl, Isolation, PASSWORD, Rig, Secured, Tap, TlsFront, TokenEndpoint, Worker, unsecured_token,
    wait_until,
};

use crate::PROGRAM;

const HOUR: Duration = Duration::from_secs(3600);

fn secured() -> (Rig, Secured) {
    let (kafka, secured) = Secured::start();
    (Rig::new(PROGRAM, kafka, 1), secured)
}

fn login(mechanism: &str, username: &str, password: &str) -> Value {
    json!({ "type": mechanism, "username": username, "password": password })
}

fn oauth(endpoint: &TokenEndpoint, secret: &str) -> Value {
    json!({
        "type": "oauthbearer",
        "token_endpoint": endpoint.url,
        "client_id": "app",
        "client_secret": secret,
        "scope": "kafka",
        "extensions": { "logicalCluster": "lkc-1" },
    })
}

fn connect(rig: &mut Rig, brokers: &str, tls: &Value, auth: Value) {
    rig.sink(json!({ "brokers": brokers, "tls": tls, "auth": auth }));
}

#[track_caller]
fn assert_no_secret(worker: &Worker) {
    // Every token here begins with `{"alg"` or `https://kafka`, in base64.
    let log = worker.log();
    assert!(
        ![PASSWORD, "eyJhbGci", "aHR0cHM6Ly9rYWZrY"].iter().any(|secret| log.contains(secret)),
        "{log}"
    );
}

#[test]
fn every_way_to_log_in_serves_the_admin_client_the_producer_and_the_consumer() {
    let (mut rig, broker) = secured();
    let endpoint = TokenEndpoint::start(HOUR);
    let tls = json!({ "ca_file": broker.file("ca.pem") });
    let mutual = json!({
        "ca_file": broker.file("ca.pem"),
        "cert_file": broker.file("client.pem"),
        "key_file": broker.file("client.key"),
        "key_password": PASSWORD,
    });
    fs::write(rig.folder().join("token"), unsecured_token(HOUR) + "\r\n").unwrap();
    for (brokers, tls, auth) in [
        (&broker.mutual_tls, &mutual, Value::Null),
        (&broker.sasl_tls, &tls, login("plain", "admin", PASSWORD)),
        (&broker.sasl_tls, &json!(true), login("scram_sha_256", "admin", PASSWORD)),
        (&broker.sasl_plaintext, &json!(false), login("scram_sha_512", "admin", PASSWORD)),
        (&broker.oauth, &tls, oauth(&endpoint, PASSWORD)),
        (&broker.oauth, &tls, json!({ "type": "oauthbearer", "token_file": "token" })),
        (&broker.oauth, &tls, json!({ "type": "oauthbearer", "token": unsecured_token(HOUR) })),
    ] {
        connect(&mut rig, brokers, tls, auth);
        rig.put(10);
        let system_ca = broker.file(if *tls == true { "ca.pem" } else { "stranger.pem" });
        let worker = rig.start_with(&[("RUST_LOG", "trace"), ("SSL_CERT_FILE", &system_ca)]);
        rig.wait_for_all();
        let warns = |line: &str| {
            // A broker that is busy may time out.
            let is_harmless = |words: &&str| line.contains(*words);
            line.contains("\"WARN\"")
                && !["a secret that is written out", "Timed out"].iter().any(is_harmless)
        };
        assert!(!worker.log().lines().any(warns), "{}", worker.log());
        assert_no_secret(&worker);
        rig.finish(worker);
    }
}

#[test]
fn each_wrong_way_to_log_in_names_its_cause_and_no_secret() {
    let (mut rig, broker) = secured();
    let endpoint = TokenEndpoint::start(HOUR);
    let (tls, off) = (json!({ "ca_file": broker.file("ca.pem") }), json!(false));
    let stranger = json!({ "ca_file": broker.file("stranger.pem") });
    let (good, wrong) = (login("scram_sha_512", "admin", PASSWORD), format!("{PASSWORD}-wrong"));
    let by_name = broker.sasl_tls.replace("127.0.0.1", "localhost");
    let expired = json!({ "type": "oauthbearer", "token": unsecured_token(Duration::ZERO) });
    rig.put(10);

    let mut workers = Vec::new();
    for (brokers, tls, auth, cause) in [
        (&broker.sasl_tls, &tls, login("plain", "admin", &wrong), "Check `auth`"),
        (&broker.sasl_tls, &tls, login("scram_sha_512", "admin", &wrong), "Check `auth`"),
        (&broker.oauth, &tls, good.clone(), "Check `auth`"),
        (&broker.sasl_tls, &stranger, good.clone(), "check `tls.ca_file`"),
        (&by_name, &tls, good.clone(), "check `tls.ca_file`"),
        // The broker's alert, which names the certificate, can be lost as it hangs up.
        (&broker.mutual_tls, &tls, Value::Null, "`tls"),
        (&broker.sasl_tls, &off, good.clone(), "`tls`"),
        (&broker.sasl_plaintext, &tls, good.clone(), "`tls`"),
        (&broker.sasl_tls, &tls, Value::Null, "`auth`"),
        (
            &broker.oauth,
            &tls,
            oauth(&endpoint, &wrong),
            "401 Unauthorized without a token (invalid_client)",
        ),
        (&broker.oauth, &tls, expired, "the token has expired"),
    ] {
        connect(&mut rig, brokers, tls, auth);
        workers.push((rig.start(), cause));
    }
    for (worker, cause) in workers {
        // A broker that is busy with the others' logins can let a first attempt time out.
        worker.wait_for_error(cause);
        assert_eq!(worker.get("/readyz").0, 503);
        assert_no_secret(&worker);
    }
    connect(&mut rig, &broker.sasl_tls, &tls, good);
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn tokens_are_renewed_for_every_client_and_an_issuer_s_outage_is_outlasted() {
    let (mut rig, broker) = secured();
    let endpoint = TokenEndpoint::start(Duration::from_secs(8));
    let tls = json!({ "ca_file": broker.file("ca.pem") });
    connect(&mut rig, &broker.oauth, &tls, oauth(&endpoint, PASSWORD));
    rig.sink(json!({ "topic": format!("{}.{{shard}}", rig.name) }));
    let topics = [0, 1, 2].map(|shard| format!("{}.{}", rig.name, Shard::id(shard)));
    let read = |rig: &Rig| {
        topics.each_ref().map(|topic| rig.kafka.read(topic, Isolation::Committed)).concat()
    };
    let worker = rig.start();
    wait_until("the first two tokens have expired", || {
        rig.put(1);
        endpoint.issued() > 4
    });
    // Children need the consumer to see their parent's end, and the admin client for their topics.
    rig.kinesis.stream(|stream| stream.split(0));
    rig.put(50);
    worker.wait_for_metric("records_committed_total", rig.ledger.count());
    assert_eq!(worker.metric("task_restarts_total"), 0.0, "{}", worker.log());

    endpoint.set_down(true);
    assert!(worker.wait_for_error("cannot renew the token").contains("503"));
    wait_until("the broker takes the last token no longer", || {
        rig.put(1);
        worker.metric("lag_seconds") > 8.0
    });
    endpoint.set_down(false);
    wait_until("all have arrived", || read(&rig).len() >= rig.ledger.count());
    assert_no_secret(&worker);
    worker.stop();
    rig.ledger.assert_matches(&read(&rig));
}

/// Only MSK takes these tokens, so this broker can show no more than that they are made and sent.
#[test]
fn an_msk_token_is_signed_as_the_role_sent_to_the_broker_and_renewed() {
    const ROLE: &str = "arn:aws:iam::123456789012:role/writer";
    let (mut rig, broker) = secured();
    rig.kinesis.add_role(Role {
        arn: ROLE.into(),
        external_id: None,
        life: Duration::from_secs(4),
    });
    let auth = json!({ "type": "aws_msk_iam", "assume_role": { "arn": ROLE } });
    let tap = Tap::start(&broker.sasl_plaintext);
    let front = TlsFront::start(&tap.address, rig.folder());
    connect(&mut rig, &front.endpoint.replace("https://", ""), &Value::Null, auth);
    let (sts, ca) = (rig.kinesis.endpoint(), front.certificate.to_str().unwrap());
    let worker = rig.start_with(&[("AWS_ENDPOINT_URL_STS", &sts), ("SSL_CERT_FILE", ca)]);

    let mut keys = BTreeSet::new();
    wait_until("tokens from three of the role's sessions were sent", || {
        for after in tap.sent().iter().filter_map(|sent| sent.split("auth=Bearer ").nth(1)) {
            let Some((token, _)) = after.split_once('\x01') else { continue };
            let url = base64_simd::URL_SAFE_NO_PAD.decode_to_vec(token).unwrap();
            let url = String::from_utf8(url).unwrap();
            assert!(url.starts_with("https://kafka.us-east-1.amazonaws.com/?Action="), "{url}");
            let key = url.split_once("X-Amz-Credential=").unwrap().1.split_once('%').unwrap().0;
            assert!(url.contains(&format!("X-Amz-Security-Token=session-token-of-{key}")), "{url}");
            keys.insert(key.to_owned());
        }
        keys.len() >= 3
    });
    assert!(worker.wait_for_error("Check `auth`").contains("invalid_token"));
    assert_no_secret(&worker);
}

#[test]
fn each_missing_acl_is_named_and_those_of_the_docs_are_enough() {
    let (mut rig, broker) = secured();
    connect(
        &mut rig,
        &broker.sasl_plaintext,
        &Value::Null,
        login("scram_sha_512", "app", PASSWORD),
    );
    let (topic, checkpoints) = (rig.name.clone(), rig.checkpoint_topic());
    rig.shares_tasks = true;
    let (cluster, ids) = (rig.cluster.clone(), format!("{}.{topic}.", rig.cluster));
    let [pipelines, status, tasks] =
        ["pipelines", "status", &format!("{topic}.tasks")].map(|name| format!("{cluster}.{name}"));
    for acl in [
        Acl::WriteTopic(&status),
        Acl::CreateTopic(&status),
        Acl::ReadTopic(&status),
        Acl::CreateTopic(&pipelines),
        Acl::CreateTopic(&tasks),
    ] {
        broker.grant(acl);
    }
    rig.put(100);
    let worker = rig.start();
    for (missing, acl) in [
        (format!("Write on Topic {pipelines}"), Acl::WriteTopic(&pipelines)),
        (format!("Read on Topic {pipelines}"), Acl::ReadTopic(&pipelines)),
        (format!("Describe on Topic {tasks}"), Acl::DescribeTopic(&tasks)),
        (format!("Read on Group {cluster}"), Acl::ReadGroup(&cluster)),
        (format!("Read on Topic {checkpoints}"), Acl::ReadTopic(&checkpoints)),
        (format!("Create on Topic {checkpoints}"), Acl::CreateTopic(&checkpoints)),
        (format!("Write on Topic {topic}"), Acl::WriteTopic(&topic)),
        (format!("Create on Topic {topic}"), Acl::CreateTopic(&topic)),
        (format!("Write on TransactionalId {ids}"), Acl::WriteTransactionalIds(&ids)),
        (format!("Write on Topic {checkpoints}"), Acl::WriteTopic(&checkpoints)),
    ] {
        worker.wait_for_log(&format!("Grant the ACL {missing}"));
        broker.grant(acl);
    }
    worker.wait_for_log("without the ACL DescribeConfigs");

    rig.finish(worker);

    // A topic that we may see, but not write to.
    let other = format!("{topic}-other");
    rig.kafka.create_topic(&other, 1, &[]);
    for acl in
        [Acl::ReadTopic(&other), Acl::DescribeConfigs(&other), Acl::DescribeConfigs(&checkpoints)]
    {
        broker.grant(acl);
    }
    rig.sink(json!({ "topic": other }));
    rig.pipeline["tasks"] = json!(2);
    rig.put(100);
    let worker = rig.start();
    worker.wait_for_log(&format!("Grant the ACL Alter on Topic {tasks}"));
    broker.grant(Acl::AlterTopic(&tasks));
    let error = worker.wait_for_error("Grant the ACL Write");
    assert!(error.ends_with(&format!("Grant the ACL Write on Topic {other}")), "{error}");
    broker.grant(Acl::WriteTopic(&other));
    rig.kafka.tail(&other, Isolation::Committed).wait_for(100);
    worker.stop();
    rig.ledger.assert_matches(
        &[&topic, &other].map(|topic| rig.kafka.read(topic, Isolation::Committed)).concat(),
    );
}
