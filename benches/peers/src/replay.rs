//! A Kinesis that replays prepared records, in JSON or CBOR as it is asked. It checks nothing, so
//! that it leaves the cores to the contender.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use aws_smithy_eventstream::frame::write_message_to;
use aws_smithy_types::event_stream::{Header, HeaderValue, Message};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use serde_json::{Value, json};
use shardgate_kinesis_fake::Shard;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::time::sleep;

use crate::data::{Data, Format, sequence_number};
use crate::workload::SHARD_RATE;

const ARN: &str = "arn:aws:kinesis:us-east-1:123456789012:stream/orders";
const PAGE_BYTES: usize = 10 << 20;
const EVENT_BYTES: usize = 1 << 20;

type Body = UnsyncBoxBody<Bytes, Infallible>;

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
    pub fn start(data: Arc<Data>) -> Self {
        let (released, polls) = Default::default();
        let stream = Arc::new(Stream { data, began: Instant::now(), released, polls });
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        runtime.spawn(serve(listener, Arc::clone(&stream)));
        Self { endpoint, stream, _runtime: runtime }
    }
}

async fn serve(listener: TcpListener, stream: Arc<Stream>) {
    while let Ok((socket, _)) = listener.accept().await {
        socket.set_nodelay(true).unwrap();
        let stream = Arc::clone(&stream);
        tokio::spawn(async move {
            let respond = service_fn(|request| Arc::clone(&stream).respond(request));
            let server = auto::Builder::new(TokioExecutor::new());
            let _ = server.serve_connection(TokioIo::new(socket), respond).await;
        });
    }
}

impl Stream {
    /// When a record is put, unless it is part of a backlog. The shards take turns.
    pub fn put_at(&self, number: usize) -> Option<Instant> {
        let workload = &self.data.workload;
        let rate = workload.rate? * workload.shards;
        Some(self.began + Duration::from_secs_f64(number as f64 / rate as f64))
    }

    fn available(&self, shard: usize) -> usize {
        let workload = &self.data.workload;
        let Some(rate) = workload.rate else { return self.released.load(SeqCst) };
        let put = (self.began.elapsed().as_secs_f64() * (rate * workload.shards) as f64) as usize;
        (put + 1).saturating_sub(shard).div_ceil(workload.shards).min(self.data.entries)
    }

    async fn respond(self: Arc<Self>, request: Request<Incoming>) -> hyper::Result<Response<Body>> {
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
            "SubscribeToShard" => {
                let response =
                    response.header("content-type", "application/vnd.amazon.eventstream");
                return Ok(response.body(self.events(shard(), format)).unwrap());
            }
            other => encode(&self.describe(other), format),
        };
        Ok(response.header("content-type", kind).body(Body::new(Full::from(answer))).unwrap())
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
            "DescribeStreamConsumer" => json!({ "ConsumerDescription": {
                "ConsumerARN": format!("{ARN}/consumer/peers:1"), "ConsumerStatus": "ACTIVE",
                "ConsumerName": "peers", "ConsumerCreationTimestamp": 1, "StreamARN": ARN,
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
        self.page(shard, from..to, json!({ "NextShardIterator": iterator(shard, to) }), format)
    }

    fn events(self: Arc<Self>, shard: usize, format: Format) -> Body {
        let first = frame("initial-response", encode(&json!({}), format), format);
        let next = move |(this, from, pause): (Arc<Self>, usize, Duration)| async move {
            sleep(pause).await;
            while this.available(shard) == from {
                sleep(Duration::from_millis(20)).await;
            }
            let size = this.data.workload.entry_bytes();
            let to = this.available(shard).min(from + EVENT_BYTES / size);
            let fields = json!({ "ContinuationSequenceNumber": sequence_number(to - 1) });
            let page = this.page(shard, from..to, fields, format);
            let pause = Duration::from_secs_f64(((to - from) * size) as f64 / SHARD_RATE as f64);
            Some((frame("SubscribeToShardEvent", page, format), (this, to, pause)))
        };
        let frames = stream::iter([first]).chain(stream::unfold((self, 0, Duration::ZERO), next));
        Body::new(StreamBody::new(frames.map(|frame| Ok(Frame::data(frame)))))
    }

    fn page(
        &self,
        shard: usize,
        entries: std::ops::Range<usize>,
        mut fields: Value,
        format: Format,
    ) -> Vec<u8> {
        let is_behind = self.data.workload.rate.is_none() && entries.end < self.data.entries;
        fields["MillisBehindLatest"] = json!(if is_behind { 600_000 } else { 0 });
        fields["Records"] = json!([]);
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
pub fn iterator(shard: usize, entry: usize) -> String {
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

fn frame(event: &'static str, payload: Vec<u8>, format: Format) -> Bytes {
    let content = match format {
        Format::Json => "application/x-amz-json-1.1",
        Format::Cbor => "application/x-amz-cbor-1.1",
    };
    let headers = [(":message-type", "event"), (":event-type", event), (":content-type", content)];
    let headers = headers.map(|(name, value)| Header::new(name, HeaderValue::String(value.into())));
    let mut frame = Vec::with_capacity(payload.len() + 200);
    write_message_to(&Message::new_from_parts(headers.into(), payload), &mut frame).unwrap();
    frame.into()
}
