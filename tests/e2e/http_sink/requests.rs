//! What a request looks like.

use std::io::Read;
use std::time::Duration;

use flate2::read::GzDecoder;
use serde_json::json;
use shardgate_test_rig::{Nginx, Webhook};

use super::{into_url, lines, put_marks};

#[test]
fn records_with_the_same_url_and_headers_share_a_compressed_array() {
    let server = Webhook::start();
    let keys = json!({
        "method": "put", "format": "json_array", "compression": "gzip", "headers": { "X-Key": "is {key}" },
    });
    let mut rig = into_url(&format!("{}/shops/{{field:shop}}?a=1", server.url()), 1, keys);
    let values =
        [("a", r#"{"shop":"x/../y?é"}"#), ("b", "{\n\"shop\": 7}"), ("b", r#"{"shop":7}"#)];
    rig.kinesis.stream(|stream| values.map(|(key, value)| stream.put(key, value.as_bytes())));
    rig.start().wait_for_metric("records_committed_total", 3);

    let mut requests = server.accepted();
    requests.sort_by_key(|request| request.headers["x-key"].clone());
    let seen = requests.iter().map(|request| {
        let mut body = String::new();
        GzDecoder::new(&request.body[..]).read_to_string(&mut body).unwrap();
        let headers =
            ["x-key", "content-type", "content-encoding"].map(|name| &request.headers[name]);
        json!([request.method, request.target, headers, body.parse::<serde_json::Value>().unwrap()])
    });
    assert_eq!(
        Vec::from_iter(seen),
        [
            json!(["PUT", "/shops/x%2F..%2Fy%3F%C3%A9?a=1", ["is a", "application/json", "gzip"], [{ "shop": "x/../y?é" }]]),
            json!(["PUT", "/shops/7?a=1", ["is b", "application/json", "gzip"], [{ "shop": 7 }, { "shop": 7 }]]),
        ]
    );
}

#[test]
fn requests_shrink_to_the_limit_of_nginx() {
    let server = Webhook::start();
    let nginx = Nginx::start(&server.url(), "client_max_body_size 2k;");
    let mut rig = into_url(&format!("http://{}", nginx.address), 1, json!({}));
    put_marks(&mut rig, 1000);
    rig.start().wait_for_metric("records_committed_total", 1000);
    let marks = lines(&server).into_iter().map(|line| line["mark"].as_str().unwrap().to_owned());
    rig.ledger.assert_values(&Vec::from_iter(marks));
    assert!(nginx.answered(413) > 0);
}

#[test]
fn the_rate_limit_holds_for_all_tasks_together() {
    let server = Webhook::start();
    let mut rig = into_url(&server.url(), 2, json!({ "format": "raw", "rate_limit": 10 }));
    rig.pipeline["tasks"] = json!(2);
    put_marks(&mut rig, 32);
    rig.start().wait_for_metric("records_committed_total", 32);
    let times = Vec::from_iter(server.accepted().iter().map(|request| request.at));
    // Without the limit it takes milliseconds, and with a limit for each task 1.5 s.
    assert!(times[31] - times[0] > Duration::from_millis(2200));
}
