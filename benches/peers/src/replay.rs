//! A Kinesis that replays prepared records, in JSON or CBOR as it is asked. It checks nothing, so
//! that it leaves the cores to the contender.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use shardgate_kinesis_fake::Shard;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

use crate::data::{Data, Format, sequence_number};

const ARN: &str = "arn:aws:kinesis:us-east-1:123456789012:stream/orders";
const PAGE_BYTES: usize = 10 << 20;

pub struct Replay {
    pub endpoint: String,
    pub stream: Arc<Stream>,
    _runtime: Runtime,
}

pub struct Stream {
    data: Arc<Data>,
    pub began: Instant,
    /// How many Kinesis records of each shard's backlog can be read.
    pub released: AtomicUsize,
    /// How often GetRecords was called.
    pub polls: AtomicUsize,
}

impl Replay {
    pub fn start(data: Arc<Data>, tls: Option<TlsAcceptor>) -> Self {
        let (released, polls) = Default::default();
        let stream = Arc::new(Stream { data, began: Instant::now(), released, polls });
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let endpoint = format!("{scheme}://{}", listener.local_addr().unwrap());
        runtime.spawn(serve(listener, Arc::clone(&stream), tls));
        Self { endpoint, stream, _runtime: runtime }
    }
}

async fn serve(listener: TcpListener, stream: Arc<Stream>, tls: Option<TlsAcceptor>) {
    while let Ok((socket, _)) = listener.accept().await {
        socket.set_nodelay(true).unwrap();
        let (stream, tls) = (Arc::clone(&stream), tls.clone());
        tokio::spawn(async move {
            let respond = service_fn(|request| Arc::clone(&stream).respond(request));
            let server = http1::Builder::new();
            let _ = match tls {
                None => server.serve_connection(TokioIo::new(socket), respond).await,
                Some(tls) => {
                    let Ok(socket) = tls.accept(socket).await else { return };
                    server.serve_connection(TokioIo::new(socket), respond).await
                }
            };
        });
    }
}

impl Stream {
    /// When a record is put, unless it is part of a backlog. The shards take turns.
    pub fn put_at(&self, number: usize) -> Option<Instant> {
        let workload = &self.data.workload;
        let rate = workload.rate()? * workload.shards;
        Some(self.began + Duration::from_secs_f64(number as f64 / rate as f64))
    }

    fn available(&self, shard: usize) -> usize {
        let workload = &self.data.workload;
        let Some(rate) = workload.rate() else { return self.released.load(SeqCst) };
        let put = (self.began.elapsed().as_secs_f64() * (rate * workload.shards) as f64) as usize;
        (put + 1).saturating_sub(shard).div_ceil(workload.shards).min(self.data.entries)
    }

    async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> hyper::Result<Response<Full<Bytes>>> {
        let (head, body) = request.into_parts();
        let (body, kind) = (body.collect().await?.to_bytes(), &head.headers["content-type"]);
        let (format, request): (_, Value) = match kind.as_bytes().ends_with(b"cbor-1.1") {
            true => (Format::Cbor, ciborium::from_reader(&body[..]).unwrap()),
            false => (Format::Json, serde_json::from_slice(&body).unwrap()),
        };
        let shard = || request["ShardId"].as_str().unwrap()["shardId-".len()..].parse().unwrap();
        let response = Response::builder().header("x-amzn-requestid", "1");
        let answer = match head.headers["x-amz-target"].to_str().unwrap().split_once('.').unwrap().1
        {
            "GetRecords" => self.records(&request, format),
            "GetShardIterator" => {
                assert_eq!(
                    request["ShardIteratorType"], "TRIM_HORIZON",
                    "a contender has restarted"
                );
                encode(&json!({ "ShardIterator": iterator(shard(), 0) }), format)
            }
            other => encode(&self.describe(other), format),
        };
        Ok(response.header("content-type", kind).body(Full::from(answer)).unwrap())
    }

    fn describe(&self, call: &str) -> Value {
        let shards = self.data.workload.shards;
        let width = u128::MAX / shards as u128;
        let shard = |number: usize| {
            let first = width * number as u128;
            let (first, last) = (first.to_string(), (first + width - 1).to_string());
            json!({
                "ShardId": Shard::id(number),
                "HashKeyRange": { "StartingHashKey": first, "EndingHashKey": last },
                "SequenceNumberRange": { "StartingSequenceNumber": sequence_number(0) },
            })
        };
        match call {
            "ListShards" => json!({ "Shards": (0..shards).map(shard).collect::<Value>() }),
            "DescribeStreamSummary" => json!({ "StreamDescriptionSummary": {
                "StreamARN": ARN, "StreamCreationTimestamp": 1, "RetentionPeriodHours": 24,
                "StreamName": "orders", "StreamStatus": "ACTIVE", "OpenShardCount": shards,
                "EnhancedMonitoring": [],
            }}),
            _ => panic!("{call} is not replayed"),
        }
    }

    fn records(&self, request: &Value, format: Format) -> Vec<u8> {
        self.polls.fetch_add(1, SeqCst);
        let mut place = request["ShardIterator"].as_str().unwrap().split('/').flat_map(str::parse);
        let (shard, from) = (place.next().unwrap(), place.next().unwrap());
        let limit = request["Limit"].as_u64().unwrap_or(10_000) as usize;
        let most = limit.min(PAGE_BYTES / self.data.workload.entry_bytes());
        let to = self.available(shard).min(from + most);
        self.page(shard, from..to, most, format)
    }

    fn page(
        &self,
        shard: usize,
        entries: std::ops::Range<usize>,
        limit: usize,
        format: Format,
    ) -> Vec<u8> {
        let is_behind = entries.len() == limit && entries.end < self.available(shard);
        let fields = json!({
            "NextShardIterator": iterator(shard, entries.end),
            "MillisBehindLatest": if is_behind { 600_000 } else { 0 },
            "Records": [],
        });
        let mut page = encode(&fields, format);
        page.reserve(entries.len() * (self.data.workload.entry_bytes() * 3 / 2 + 200));
        // The empty list comes last, and is opened again.
        let (cut, open, comma, close): (_, &[u8], &[u8], &[u8]) = match format {
            Format::Json => (2, b"", b",", b"]}"),
            Format::Cbor => (1, b"\x9f", b"", b"\xff"),
        };
        page.truncate(page.len() - cut);
        page.extend(open);
        for entry in entries.clone() {
            page.extend(if entry > entries.start { comma } else { b"" });
            self.data.write(shard, entry, format, &mut page);
        }
        page.extend(close);
        page
    }
}

/// About as long as the service's.
fn iterator(shard: usize, entry: usize) -> String {
    format!("{shard}/{entry}/{}", "A".repeat(220))
}

fn encode(fields: &Value, format: Format) -> Vec<u8> {
    let mut out = Vec::new();
    match format {
        Format::Json => serde_json::to_writer(&mut out, fields).unwrap(),
        Format::Cbor => ciborium::into_writer(fields, &mut out).unwrap(),
    }
    out
}
