//! Logins, certificates, proxies, and what a config from the API may do.

use std::fs;
use std::time::Duration;

use serde_json::json;
use shardgate_test_rig::{Nginx, PASSWORD, Respond, TokenEndpoint, Webhook, self_signed};

use super::{into_url, put_marks};
use crate::kinesis_service::proxy_server::{LOGIN, ProxyServer};

#[test]
fn nginx_accepts_a_client_certificate_and_a_password_through_a_proxy() {
    let (server, mut rig) = (Webhook::start(), into_url("", 1, json!({})));
    let files = [
        ("server", self_signed("server")),
        ("client", self_signed("client")),
        ("users", b"me:{PLAIN}hunter2".into()),
    ];
    let [own, client, users] = files.map(|(name, content)| {
        let path = rig.folder().join(name);
        fs::write(&path, content).map(|()| path.display().to_string()).unwrap()
    });
    let directives = format!(
        "ssl_certificate {own}; ssl_certificate_key {own}; ssl_verify_client on; ssl_client_certificate {client};
         auth_basic test; auth_basic_user_file {users};"
    );
    let nginx = Nginx::start(&server.url(), &directives);
    let url = format!("https://{}", nginx.address);
    let proxy = ProxyServer::start(&url);
    rig.sink(json!({ "url": url, "auth": { "username": "me", "password": "hunter2" }, "tls": { "ca_file": own } }));
    let proxy_url = format!("http://{LOGIN}@{}", proxy.address);
    rig.environment = [
        ("HTTPS_PROXY", &*proxy_url),
        ("NO_PROXY", ""),
        ("no_proxy", ""),
        ("HTTP_PROXY", ""),
        ("http_proxy", ""),
    ]
    .map(|(name, value)| (name, value.to_owned()))
    .into();
    let topic = rig.keep_dead_letters();
    put_marks(&mut rig, 30);

    // Without the certificate, nginx answers 400, as it would to a bad record.
    let worker = rig.start();
    worker.wait_for_error("and accepted none");
    worker.kill();
    assert!(rig.kafka.read(&topic, shardgate_test_rig::Isolation::Committed).is_empty());

    rig.sink(json!({ "tls": { "ca_file": own, "cert_file": client, "key_file": client } }));
    rig.tool("check", &[]).expect(0, &["reach 127.0.0.1"]);
    rig.start().wait_for_metric("records_committed_total", 30);
    assert!(!proxy.requests().is_empty());
}

#[test]
fn an_oauth_token_is_reused_until_it_is_refused() {
    let (server, tokens) = (Webhook::start(), TokenEndpoint::start(Duration::from_secs(600)));
    let auth = json!({ "token_endpoint": tokens.url, "client_id": "app", "client_secret": PASSWORD, "scope": "kafka" });
    let mut rig = into_url(&server.url(), 1, json!({ "format": "raw", "auth": auth }));
    put_marks(&mut rig, 10);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 10);
    assert!(
        server
            .accepted()
            .iter()
            .all(|request| request.headers["authorization"].starts_with("Bearer ey"))
    );
    assert_eq!(tokens.issued(), 1);

    server.respond(|_| Respond::Status(401));
    put_marks(&mut rig, 1);
    worker.wait_for_error("401 Unauthorized");
    server.respond(|_| Respond::Status(200));
    worker.wait_for_metric("records_committed_total", 11);
    assert!(tokens.issued() > 1);
}

#[test]
fn a_token_endpoint_that_throttles_is_waited_for() {
    let (server, tokens) = (Webhook::start(), TokenEndpoint::start(Duration::from_secs(600)));
    let auth = json!({ "token_endpoint": tokens.url, "client_id": "app", "client_secret": PASSWORD, "scope": "kafka" });
    let mut rig = into_url(&server.url(), 1, json!({ "auth": auth }));
    tokens.set_throttling(true);
    put_marks(&mut rig, 10);
    let worker = rig.start();
    worker.wait_for_log("429 Too Many Requests without a token (slow_down)");
    worker.wait_for_metric("sink_requests_total", 3);
    tokens.set_throttling(false);
    worker.wait_for_metric("records_committed_total", 10);
    // Only failed requests can send the task back to its checkpoint.
    assert_eq!(worker.metric_where("sink_requests_total", r#"outcome="failed""#), 0.0);
}

/// The fake Kinesis verifies signatures, so it stands in for any AWS service.
#[test]
fn a_signed_request_is_accepted() {
    let mut rig = into_url("", 1, json!({}));
    rig.sink(json!({
        "url": rig.kinesis.endpoint(), "format": "raw", "auth": { "type": "sigv4", "service": "kinesis" },
        "headers": { "X-Amz-Target": "Kinesis_20131202.ListShards", "Content-Type": "application/x-amz-json-1.1" },
    }));
    rig.read_from_file(format!("{}\n", json!({ "StreamName": shardgate_kinesis_fake::STREAM })));
    let wrong = rig.start_with(&[("AWS_SECRET_ACCESS_KEY", "wrong")]);
    shardgate_test_rig::wait_until("the signature is refused", || {
        wrong.log().contains("has answered 40")
    });
    wrong.kill();
    rig.start().wait_for_metric("records_committed_total", 1);
}
