//! The floor under the worker: one thread decodes pages straight into Kafka's record batches, and
//! writes those to the broker in transactions. It signs no call, keeps no checkpoint, and survives
//! no error.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use base64_simd::STANDARD as BASE64;
use bytes::{Buf, BufMut};
use crc_fast::{CrcAlgorithm::Crc32Iscsi, checksum};
use serde::Deserialize;
use serde_json::json;

use crate::replay::iterator;
use crate::workload::{Job, PARTITIONS, SHARD_RATE};

const BATCH_BYTES: usize = 512 << 10;

/// Each request's key, and the oldest version that Kafka 4 takes.
const PRODUCE: [i16; 2] = [0, 3];
const FIND_COORDINATOR: [i16; 2] = [10, 1];
const INIT_PRODUCER_ID: [i16; 2] = [22, 0];
const ADD_PARTITIONS: [i16; 2] = [24, 0];
const END_TRANSACTION: [i16; 2] = [26, 0];

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page<'a> {
    #[serde(borrow)]
    records: Vec<Record<'a>>,
    next_shard_iterator: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Record<'a> {
    approximate_arrival_timestamp: f64,
    data: &'a [u8],
    partition_key: &'a [u8],
}

/// Runs until it is killed.
pub fn run(job: &Job) {
    let mut kinesis = BufReader::new(connect(job.endpoint.trim_start_matches("http://")));
    let (mut producer, mut body) = (Producer::new(job), Vec::new());
    let mut shards: Vec<_> = (0..job.shards).map(|n| (Instant::now(), iterator(n, 0))).collect();
    let mut commit_at = None::<Instant>;
    loop {
        let (due, iterator) = shards.iter_mut().min_by_key(|(due, _)| *due).unwrap();
        if let Some(at) = commit_at.take_if(|at| *at <= Instant::now().max(*due)) {
            sleep(at.saturating_duration_since(Instant::now()));
            producer.commit();
        }
        sleep(due.saturating_duration_since(Instant::now()));
        let request = json!({ "ShardIterator": iterator, "Limit": job.page_records }).to_string();
        let page: Page<'_> =
            serde_json::from_slice(get(&mut kinesis, &request, &mut body)).unwrap();
        if !page.records.is_empty() && commit_at.is_none() {
            producer.begin();
            commit_at = Some(Instant::now() + Duration::from_millis(job.commit_millis));
        }
        let bytes: usize = page.records.iter().map(|record| producer.add(record)).sum();
        let pause = Duration::from_secs_f64((bytes as f64 / SHARD_RATE as f64).max(0.2));
        (*due, *iterator) = (Instant::now() + pause, page.next_shard_iterator);
    }
}

fn connect(address: &str) -> TcpStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

fn get<'a>(kinesis: &mut BufReader<TcpStream>, request: &str, body: &'a mut Vec<u8>) -> &'a [u8] {
    let request = format!(
        "POST / HTTP/1.1\r\nx-amz-target: Kinesis_20131202.GetRecords\r\n\
         content-type: application/x-amz-json-1.1\r\ncontent-length: {}\r\n\r\n{request}",
        request.len()
    );
    kinesis.get_mut().write_all(request.as_bytes()).unwrap();
    let head = kinesis.lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let lengths =
        head.filter_map(|line| line.strip_prefix("content-length: ")?.parse::<usize>().ok());
    let length: usize = lengths.sum();
    body.resize(length.max(body.len()), 0);
    kinesis.read_exact(&mut body[..length]).unwrap();
    &body[..length]
}

#[derive(Default)]
struct Batch {
    records: Vec<u8>,
    count: i32,
    sequence: i32,
    first_time: i64,
    latest_time: i64,
}

/// The one broker is also the coordinator.
struct Producer {
    broker: TcpStream,
    /// The topic, which is also the transactional id, as a string of the protocol.
    name: Vec<u8>,
    id_and_epoch: Vec<u8>,
    batches: Vec<Batch>,
}

impl Producer {
    fn new(job: &Job) -> Self {
        let name = [&(job.topic.len() as i16).to_be_bytes(), job.topic.as_bytes()].concat();
        let batches = (0..PARTITIONS).map(|_| Batch::default()).collect();
        let this = Self { broker: connect(&job.brokers), name, id_and_epoch: Vec::new(), batches };
        this.insist(FIND_COORDINATOR, &[&this.name, &[1]], 4);
        let answer = this.insist(INIT_PRODUCER_ID, &[&this.name, &60_000_i32.to_be_bytes()], 4);
        Self { id_and_epoch: answer[6..].to_vec(), ..this }
    }

    /// Returns the answer's body.
    fn call(&self, [key, version]: [i16; 2], parts: &[&[u8]], records: &[u8]) -> Vec<u8> {
        let (mut request, body) = (Vec::new(), parts.concat());
        request.put_i32((10 + body.len() + records.len()) as i32);
        request.extend([key, version, 0, 0, 0].into_iter().flat_map(i16::to_be_bytes));
        request.extend(body);
        let (mut broker, mut head) = (&self.broker, [0; 8]);
        broker.write_all(&request).and_then(|()| broker.write_all(records)).unwrap();
        broker.read_exact(&mut head).unwrap();
        let mut answer = vec![0; (&head[..]).get_i32() as usize - 4];
        broker.read_exact(&mut answer).unwrap();
        answer
    }

    /// Repeats a call until the error code at `error_at` is none.
    fn insist(&self, kind: [i16; 2], parts: &[&[u8]], error_at: usize) -> Vec<u8> {
        loop {
            let answer = self.call(kind, parts, &[]);
            if (&answer[error_at..]).get_i16() == 0 {
                return answer;
            }
            sleep(Duration::from_millis(5));
        }
    }

    fn begin(&self) {
        let partitions = [PARTITIONS].into_iter().chain(0..PARTITIONS);
        let partitions: Vec<_> = partitions.flat_map(i32::to_be_bytes).collect();
        let parts = [&self.name, &self.id_and_epoch, &[0, 0, 0, 1][..], &self.name, &partitions];
        self.insist(ADD_PARTITIONS, &parts, 16 + self.name.len());
    }

    /// Returns what the record counts against its shard's rate.
    fn add(&mut self, record: &Record<'_>) -> usize {
        let (key, length) = (record.partition_key, BASE64.decoded_length(record.data).unwrap());
        let time = (record.approximate_arrival_timestamp * 1000.0).round() as i64;
        let partition = checksum(Crc32Iscsi, key) as usize % self.batches.len();
        let batch = &mut self.batches[partition];
        if batch.count == 0 {
            (batch.first_time, batch.latest_time) = (time, time);
        }
        let numbers =
            [time - batch.first_time, batch.count.into(), key.len() as i64, length as i64];
        let widths: usize = numbers.iter().map(|n| (zigzag(*n) | 1).ilog2() as usize / 7 + 1).sum();
        let out = &mut batch.records;
        varint(out, (2 + widths + key.len() + length) as i64);
        out.push(0);
        numbers[..3].iter().for_each(|number| varint(out, *number));
        out.extend(key);
        varint(out, numbers[3]);
        BASE64.decode_append(record.data, out).unwrap();
        out.push(0);
        (batch.count, batch.latest_time) = (batch.count + 1, batch.latest_time.max(time));
        if batch.records.len() >= BATCH_BYTES {
            self.send(partition);
        }
        key.len() + length
    }

    fn send(&mut self, partition: usize) {
        const TRANSACTIONAL: i16 = 1 << 4;
        let batch = &self.batches[partition];
        let mut checked = Vec::new();
        checked.put_i16(TRANSACTIONAL);
        checked.put_i32(batch.count - 1);
        checked.put_i64(batch.first_time);
        checked.put_i64(batch.latest_time);
        checked.extend(&self.id_and_epoch);
        checked.put_i32(batch.sequence);
        checked.put_i32(batch.count);
        let mut crc = crc_fast::Digest::new(Crc32Iscsi);
        [&checked, &batch.records].into_iter().for_each(|part| crc.update(part));

        let length = (9 + checked.len() + batch.records.len()) as i32;
        let mut head = self.name.clone();
        // All replicas must answer, within this time, for one topic.
        head.put_i16(-1);
        head.extend([30_000, 1].into_iter().flat_map(i32::to_be_bytes));
        head.extend(&self.name);
        // One partition, the size of its records, a base offset in two halves, and no leader epoch.
        let numbers = [1, partition as i32, length + 12, 0, 0, length, -1];
        head.extend(numbers.into_iter().flat_map(i32::to_be_bytes));
        head.push(2);
        head.put_u32(crc.finalize() as u32);
        let answer = self.call(PRODUCE, &[&head, &checked], &batch.records);
        assert_eq!((&answer[12 + self.name.len()..]).get_i16(), 0, "the batch was refused");

        let batch = &mut self.batches[partition];
        batch.sequence += std::mem::take(&mut batch.count);
        batch.records.clear();
    }

    fn commit(&mut self) {
        for partition in 0..self.batches.len() {
            if self.batches[partition].count > 0 {
                self.send(partition);
            }
        }
        self.insist(END_TRANSACTION, &[&self.name, &self.id_and_epoch, &[1]], 4);
    }
}

fn zigzag(number: i64) -> u64 {
    (number << 1 ^ number >> 63) as u64
}

fn varint(out: &mut Vec<u8>, number: i64) {
    let mut rest = zigzag(number);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}
