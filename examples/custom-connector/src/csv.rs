//! An at-least-once sink. The runtime commits positions after `flush` returns.

use shardgate_api::config::ConfigError;
use shardgate_api::*;
use tokio::fs::File;
use tokio::io::AsyncWriteExt;

/// Appends each record's key and value to a CSV file.
#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Csv {
    /// The file to append to.
    path: String,
}

impl SinkConfig for Csv {
    const TYPE: &'static str = "csv";

    fn build(self, context: &Context) -> Result<impl Sink, ConfigError> {
        Ok(Place(context.path(&self.path).map_err(|error| error.under("path"))?))
    }
}

struct Place(std::path::PathBuf);

#[async_trait]
impl Sink for Place {
    async fn open(&self, _: WriterId) -> Result<Box<dyn Writer>> {
        let file = File::options().append(true).create(true).open(&self.0).await;
        Ok(Box::new(Rows(file.map_err(|error| Error::retry(error).context(self.0.display()))?)))
    }
}

struct Rows(File);

#[async_trait]
impl Writer for Rows {
    async fn write(&mut self, records: &[Record]) -> Result<Written> {
        let cell = |part: &Option<Bytes>| {
            str::from_utf8(part.as_deref().unwrap_or_default()).map(|t| t.replace('"', "\"\""))
        };
        for (index, record) in records.iter().enumerate() {
            let (Ok(key), Ok(value)) = (cell(&record.key), cell(&record.value)) else {
                return Ok(Written::Until(index, "the record is not text".into()));
            };
            let row = format!("\"{key}\",\"{value}\"\n");
            self.0.write_all(row.as_bytes()).await.map_err(Error::retry)?;
        }
        Ok(Written::All)
    }

    async fn flush(&mut self) -> Result<()> {
        self.0.flush().await.and(self.0.sync_data().await).map_err(Error::retry)
    }
}
