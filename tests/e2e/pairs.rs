//! Every source into every sink, in one worker. The pipelines of a sink share its destination.

use std::fs;

use rdkafka::producer::BaseRecord;
use serde_json::json;
use shardgate_test_rig::{Isolation, Postgres, S3, wait_until};

use crate::local::text_below;
use crate::rig;

const RECORDS: usize = 20;

#[test]
fn every_source_works_with_every_sink() {
    let (mut rig, postgres, s3) = (rig(1), Postgres::started(), S3::start());
    let values = |field: &str| {
        (0..RECORDS).map(|id| format!(r#"{{"id":{id},{field}}}"#)).collect::<Vec<_>>()
    };
    let [of_kinesis, of_kafka, of_file, generated] =
        [r#""from":"kinesis""#, r#""from":"kafka""#, r#""from":"file""#, r#""split":0"#]
            .map(values);

    let mut sources = vec![
        rig.pipeline["source"].clone(),
        json!({ "type": "generate", "count": RECORDS, "rate": 1000 }),
    ];
    of_kinesis
        .iter()
        .for_each(|value| drop(rig.kinesis.stream(|stream| stream.put("key", value.as_bytes()))));
    let topic = rig.read_from_kafka(&shardgate_test_rig::Kafka::shared(), 2);
    rig.kafka.send(of_kafka.iter().map(|value| BaseRecord::to(&topic).key(value).payload(value)));
    sources.push(rig.pipeline["source"].clone());
    rig.read_from_file(of_file.join("\n"));
    sources.push(rig.pipeline["source"].clone());

    let (folder, stream) =
        (rig.folder().to_owned(), rig.kinesis.add_stream("123456789012", "out", 1));
    let arn = rig.kinesis.stream_at(stream, |stream| stream.arn());
    let sinks = [
        rig.pipeline["sink"].clone(),
        json!({ "type": "postgres", "url": postgres.url, "table": "out", "create_table": true, "value_column": "v", "columns": { "v": "json" } }),
        s3.sink("s3://lake"),
        json!({ "type": "s3", "url": format!("file://{}/lake", folder.display()) }),
        json!({ "type": "kinesis", "stream": arn, "endpoint": rig.kinesis.endpoint() }),
        json!({ "type": "file", "path": folder.join("out/file") }),
        json!({ "type": "stdout" }),
    ];
    fs::create_dir(folder.join("pipelines")).unwrap();
    for (row, source) in sources.iter().enumerate() {
        for (column, sink) in sinks.iter().enumerate() {
            let name = format!("{}-{row}-{column}", rig.name);
            let mut pipeline = json!({ "name": name, "source": source, "sink": sink, "commit": { "interval": "300ms" } });
            if column >= 2 && (row + column) % 2 == 0 {
                pipeline["checkpoints"] = json!({ "path": folder.join("checkpoints") });
            }
            fs::write(folder.join(format!("pipelines/{name}.json")), pipeline.to_string()).unwrap();
        }
    }
    rig.worker_file["kafka"] = json!({ "brokers": rig.kafka.brokers });
    rig.paths = Some(vec![folder.join("pipelines")]);
    let worker = rig.start();
    wait_until("all is committed", || {
        worker.metric("records_committed_total") >= (RECORDS * sources.len() * sinks.len()) as f64
    });
    rig.tail(Isolation::Committed).wait_for(RECORDS * sources.len());

    let in_stream = rig.kinesis.stream_at(stream, |stream| stream.contents());
    let outputs = [
        rig.read(Isolation::Committed).into_iter().map(|message| message.value + "\n").collect(),
        postgres.query("SELECT v FROM out").join("\n"),
        s3.text(),
        text_below(&folder.join("lake")),
        in_stream.iter().map(|(_, data)| format!("{}\n", String::from_utf8_lossy(data))).collect(),
        text_below(&folder.join("out")),
        worker.stdout(),
    ];
    let mut expected = [of_kinesis, of_kafka, of_file, generated].concat();
    expected.sort();
    for (sink, output) in sinks.iter().zip(outputs) {
        let mut lines: Vec<_> = output.lines().collect();
        lines.sort_unstable();
        assert_eq!(lines, expected, "{sink}");
    }
    worker.stop();
}
