//! A source with one split, which is a series of throws. A position is the number of throws so far.

use shardgate_api::config::{ConfigError, Interval};
use shardgate_api::*;

/// Throws a die repeatedly. The key is the face, and the value is the throw's number.
#[derive(Clone, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Dice {
    /// How many throws there are.
    throws: u64,
    /// The pause before each throw.
    every: Interval,
}

impl SourceConfig for Dice {
    const TYPE: &'static str = "dice";

    fn build(self, _: &Context) -> Result<impl Source, ConfigError> {
        Ok(self)
    }
}

#[async_trait]
impl Source for Dice {
    type Position = u64;

    async fn splits(&self) -> Result<Vec<Split>> {
        Ok(vec![Split::new(SplitId::new("dice", "all"), 0)])
    }

    async fn open(&self, _: &SplitId, resume: Resume<u64>) -> Result<Box<dyn Reader<u64>>> {
        Ok(Box::new(Thrower(self.clone(), resume.position.unwrap_or(0))))
    }

    fn position_after(&self, origin: &Origin) -> Result<u64> {
        String::from_utf8_lossy(&origin.offset).parse().map_err(Error::fail)
    }
}

struct Thrower(Dice, u64);

#[async_trait]
impl Reader<u64> for Thrower {
    async fn next(&mut self) -> Result<Batch<u64>> {
        let Self(dice, count) = self;
        if *count >= dice.throws {
            return Ok(Batch::ended());
        }
        tokio::time::sleep(dice.every.0).await;
        *count += 1;
        // A throw that is read again must give the same face.
        let face = (count.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) % 6 + 1;
        let mut record = Record::new(Some(face.to_string().into()), Some(count.to_string().into()));
        record.origin = Origin::new(count.to_string().into(), None);
        Ok(Batch::new(vec![record], *count))
    }
}
