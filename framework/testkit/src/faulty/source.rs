//! An in-memory source with faults that its suite must find.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::*;
use tokio::time::sleep;

use crate::{check_source, json};

const RECORDS: u64 = 5;

#[derive(Clone, Deserialize, JsonSchema)]
struct Numbers {
    fault: String,
    #[serde(skip)]
    acknowledged: Arc<AtomicU64>,
    #[serde(skip)]
    is_listing: Arc<AtomicBool>,
}

impl SourceConfig for Numbers {
    const TYPE: &'static str = "numbers";

    fn build(self, _: &Context) -> Result<impl Source, ConfigError> {
        Ok(self)
    }
}

#[async_trait]
impl Source for Numbers {
    type Position = u64;

    async fn splits(&self) -> Result<Vec<Split>> {
        if self.is_listing.swap(true, SeqCst) && self.fault == "stays busy" {
            return Err(Error::fail("busy"));
        }
        sleep(Duration::from_millis(1)).await;
        self.is_listing.store(false, SeqCst);
        let placement = if self.fault == "random placement" { fastrand::u32(..) } else { 0 };
        Ok(vec![Split::new(SplitId::new("numbers", "all"), placement)])
    }

    async fn open(&self, _: &SplitId, resume: Resume<u64>) -> Result<Box<dyn Reader<u64>>> {
        let next = resume.position.unwrap_or(0).max(self.acknowledged.load(SeqCst));
        Ok(Box::new(Counter { fault: self.fault.clone(), next, budget: resume.budget, held: None }))
    }

    fn position_after(&self, origin: &Origin) -> Result<u64> {
        Ok(u64::from(origin.offset[0] - b'0') + if self.fault == "skips" { 2 } else { 1 })
    }

    async fn committed(&self, positions: Vec<(SplitId, u64)>) -> Result<()> {
        if self.fault == "trusts its acknowledgements" {
            self.acknowledged.store(positions[0].1, SeqCst);
        }
        Ok(())
    }
}

struct Counter {
    fault: String,
    next: u64,
    budget: Budget,
    held: Option<Reservation>,
}

#[async_trait]
impl Reader<u64> for Counter {
    async fn next(&mut self) -> Result<Batch<u64>> {
        let is_idle = self.next >= RECORDS;
        if self.fault != if is_idle { "hoards" } else { "reserves twice" } {
            self.held = None;
        }
        if is_idle {
            if self.fault != "spins" {
                sleep(Duration::from_millis(50)).await;
            }
            return Ok(Batch::empty());
        }
        self.held = Some(self.budget.reserve(1).await);
        let numbers = self.next..RECORDS.min(self.next + 2);
        self.next = numbers.end;
        let record = |number: u64| {
            let mut record = Record::new(None, Some(Bytes::from(number.to_string())));
            if self.fault != "no origin" {
                record.origin = Origin::new(number.to_string().into(), None);
            }
            record
        };
        Ok(Batch::new(
            numbers.map(record).collect(),
            self.next - u64::from(self.fault == "repeats"),
        ))
    }
}

#[test]
fn a_faulty_source_is_told_its_fault() {
    let check = |fault: &str| {
        let registry = Registry::default().source::<Numbers>();
        check_source(&registry, json!({ "type": "numbers", "fault": fault }), RECORDS as usize)
    };
    super::assert_found(
        check,
        &[
            (
                "repeats",
                r#"at 1, after 2 records: all of numbers yields the record at b"1" where the record at b"2" was due"#,
            ),
            ("skips", r#"yields the record at b"2" where the record at b"1" was due"#),
            ("random placement", "from the split's name alone"),
            ("no origin", "Set `record.origin`"),
            ("spins", "keeps a core busy"),
            ("hoards", "idle readers hold a part of the budget"),
            ("reserves twice", "room for one reader at a time: all of numbers never yields"),
            ("stays busy", "after calls were cancelled: `Source::splits` failed: busy"),
            ("trusts its acknowledgements", "`Source::committed` was told of later positions"),
        ],
    );
}
