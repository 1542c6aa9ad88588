//! `errors.max_rate`: the share of a pipeline's recent records that were rejected.

use std::collections::VecDeque;

use shardgate_api::{Error, Result};

/// "Recent" is the fewest whole bundles that hold this many records.
const WINDOW: usize = 1000;

/// The rate is computed over at least this many records. Otherwise one bad record among the first few
/// would stop a pipeline.
const MIN_SAMPLE: usize = 100;

#[derive(Default)]
pub(crate) struct ErrorRate {
    /// Each bundle's count of all its records, and of the rejected ones.
    bundles: VecDeque<(usize, usize)>,
    all: usize,
    rejected: usize,
}

impl ErrorRate {
    /// Notes a bundle. Fails if it has rejected records, and their share is now above `most`.
    pub(crate) fn note(&mut self, passed: usize, rejected: usize, most: f64) -> Result<()> {
        if passed + rejected == 0 {
            return Ok(());
        }
        self.bundles.push_back((passed + rejected, rejected));
        (self.all, self.rejected) = (self.all + passed + rejected, self.rejected + rejected);
        while let Some((all, rejected)) =
            self.bundles.pop_front_if(|(all, _)| self.all - *all >= WINDOW)
        {
            (self.all, self.rejected) = (self.all - all, self.rejected - rejected);
        }
        if rejected == 0 || self.rejected as f64 / self.all.max(MIN_SAMPLE) as f64 <= most {
            return Ok(());
        }
        Err(Error::fail(format!(
            "{} of the last {} records were rejected, which is more than `errors.max_rate` allows. \
             They are among the dead letters, each with its reason. Mend the cause, or raise the limit",
            self.rejected, self.all
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_few_records_count_as_a_hundred() {
        let mut error_rate = ErrorRate::default();
        assert!((0..7).all(|_| error_rate.note(0, 1, 0.07).is_ok()));
        assert!(error_rate.note(0, 1, 0.07).unwrap_err().to_string().contains("8 of the last 8"));
        assert!(ErrorRate::default().note(500, 1, 0.0).is_err());
        assert!(ErrorRate::default().note(0, 5000, 1.0).is_ok());
    }

    #[test]
    fn a_good_past_does_not_hide_a_bad_present() {
        let mut error_rate = ErrorRate::default();
        assert!((0..10_000).all(|_| error_rate.note(99, 1, 0.1).is_ok()));
        assert!(error_rate.note(0, 100, 0.1).is_err());
    }
}
