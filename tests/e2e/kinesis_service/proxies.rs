//! `HTTPS_PROXY` and its relatives.

use serde_json::json;
use shardgate_kinesis_fake::{Call, FakeKinesis};
use shardgate_test_rig::{Rig, TlsFront, Worker, free_port, wait_until};

use super::proxy_server::{ENCODED_LOGIN, LOGIN, ProxyServer};
use super::{records_in_stream, write_to_stream};
use crate::modes::{Mode, in_both_modes};

in_both_modes!(tls_passes_through_a_tunnel_and_the_password_is_never_logged);

/// Starts a worker whose only proxy variables are `set`.
fn start(rig: &mut Rig, set: &[(&str, &str)]) -> Worker {
    let names = ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY"];
    let lower_case = names.map(str::to_lowercase);
    let names = names.into_iter().chain(lower_case.iter().map(String::as_str));
    let environment: Vec<_> = names.map(|name| (name, "")).chain(set.iter().copied()).collect();
    rig.start_with(&environment)
}

fn tls_passes_through_a_tunnel_and_the_password_is_never_logged(mode: Mode) {
    let mut rig = mode.rig(2);
    let front = TlsFront::start(&rig.kinesis.endpoint(), rig.folder());
    let proxy = ProxyServer::start(&front.endpoint);
    // The endpoint is another server, which must get no call.
    let bypassed = FakeKinesis::start(1).unwrap();
    let host = bypassed.endpoint().replace("http://", "");
    rig.source(json!({ "endpoint": format!("https://{host}") }));
    rig.put(100);

    let environment = [
        ("HTTPS_PROXY", &*format!("http://{LOGIN}@{}", proxy.address)),
        ("SSL_CERT_FILE", front.certificate.to_str().unwrap()),
        ("RUST_LOG", "trace"),
    ];
    let worker = start(&mut rig, &environment);
    rig.wait_for_all();
    assert!(!worker.log().contains("hunter2") && !worker.log().contains(ENCODED_LOGIN));
    rig.finish(worker);
    assert!(proxy.requests().iter().all(|line| *line == format!("CONNECT {host} HTTP/1.1")));
    assert_eq!(rig.kinesis.http2_calls(), rig.kinesis.calls(Call::SubscribeToShard, None));
}

#[test]
fn the_sink_uses_the_proxy_unless_its_host_is_exempt() {
    for exempt in ["", "127.0.0.1"] {
        let mut rig = crate::rig(1);
        write_to_stream(&mut rig);
        let proxy = ProxyServer::start(&rig.kinesis.endpoint());
        let url = format!("{LOGIN}@{}", proxy.address);
        let worker = start(&mut rig, &[("all_proxy", &url), ("no_proxy", exempt)]);
        worker.wait_for_metric("records_committed_total", 1);
        assert_eq!(records_in_stream(&rig), 1);
        assert_eq!(proxy.requests().is_empty(), !exempt.is_empty());
    }
}

#[test]
fn a_proxy_that_cannot_be_used_is_named_once_and_loses_no_position() {
    let mut rig = crate::rig(2);
    rig.put(50);
    let worker = rig.start();
    rig.finish(worker);

    rig.put(50);
    let proxy = ProxyServer::start(&rig.kinesis.endpoint());
    for (url, cause) in [
        (format!("http://{LOGIN}@127.0.0.1:{}", free_port()), "Connection refused"),
        (format!("http://me:hunter2-wrong@{}", proxy.address), "authorization required"),
        (format!("http://me:a@hunter2@{}", proxy.address), "percent-encode"),
    ] {
        let worker = start(&mut rig, &[("http_proxy", &url)]);
        let error = worker.wait_for_error("`http_proxy`");
        assert!(error.contains(cause), "{error}");
        wait_until("it has failed three times", || {
            worker.metric("task_restarts_total") + worker.metric("source_errors_total") >= 3.0
        });
        let log = worker.log();
        assert!(log.matches("`http_proxy`").count() == 1 && !log.contains("hunter2"), "{log}");
        worker.stop();
    }
    let worker = start(&mut rig, &[("http_proxy", &format!("http://{LOGIN}@{}", proxy.address))]);
    rig.finish(worker);
}
