//! Polls one shard, within its limits, until Kinesis says that it has ended.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use aws_sdk_kinesis::operation::get_records::GetRecordsOutput;

use jiff::Timestamp;
use metrics::Counter;
use shardgate_api::{
    Batch, Budget, End, Error, Reader, Reservation, Result, Resume, SplitId, async_trait,
};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{debug, warn};

use crate::calls::{CallError, Cause};
use crate::config::OnDataLoss;
use crate::page::{self, Page, Rules};
use crate::position::Position;
use crate::stream::{Listing, Stream};

/// A shard serves five calls and 2 MiB a second.
const PAUSE: Duration = Duration::from_millis(200);
const BYTES_PER_SECOND: f64 = (2 << 20) as f64;
const PAUSE_WHEN_IDLE: Duration = Duration::from_secs(1);
const PAUSE_WHEN_THROTTLED: Duration = Duration::from_secs(1);

/// How far our clock may be from the service's. Beyond it, no signature is accepted anyway.
const CLOCK_SKEW: Duration = Duration::from_secs(300);

/// What all readers of a source share.
pub(crate) struct Shared {
    pub stream: Stream,
    pub rules: Arc<Rules>,
    pub on_data_loss: OnDataLoss,
    pub throttled: Counter,
}

/// An iterator, and its shard as it was listed when it was opened.
struct Cursor {
    iterator: String,
    range: RangeInclusive<u128>,
    is_closed: bool,
}

/// A page that is being handed on, and what holds once it has been.
struct Fetched {
    page: Page,
    read_through: Option<Timestamp>,
    end: Option<End>,
    _reservation: Option<Reservation>,
}

pub(crate) struct ShardReader {
    shared: Arc<Shared>,
    shard: SplitId,
    budget: Budget,
    /// After the last batch returned, or the pinned start.
    position: Option<Position>,
    read_through: Option<Timestamp>,
    cursor: Option<Cursor>,
    fetched: Option<Fetched>,
    next_call: Instant,
}

#[async_trait]
impl Reader<Position> for ShardReader {
    async fn next(&mut self) -> Result<Batch<Position>> {
        // The runtime has taken the page's last batch, so its reservation can go.
        let unfinished = self.fetched.take().filter(|fetched| !fetched.page.is_finished());
        let mut fetched = match unfinished {
            Some(fetched) => fetched,
            None => self.fetch().await?,
        };
        let mut batch = fetched.page.next_batch();
        if fetched.page.is_finished() {
            batch.read_through = fetched.read_through.or(batch.read_through);
            batch.end = fetched.end;
        }
        if batch.position.is_some() {
            self.position.clone_from(&batch.position);
        }
        // Before the first record, pages only pass over time that the pipeline never asked for.
        self.read_through = match self.position {
            None | Some(Position::At(_)) => self.read_through.max(batch.read_through),
            Some(_) => batch.read_through.or(self.read_through),
        };
        batch.read_through = self.read_through;
        self.fetched = Some(fetched);
        Ok(batch)
    }
}

impl ShardReader {
    pub(crate) fn new(shared: Arc<Shared>, shard: SplitId, resume: Resume<Position>) -> Self {
        let Resume { position, read_through, budget, .. } = resume;
        let next_call = Instant::now();
        Self {
            shared,
            shard,
            budget,
            position,
            read_through,
            cursor: None,
            fetched: None,
            next_call,
        }
    }

    async fn fetch(&mut self) -> Result<Fetched> {
        loop {
            sleep_until(self.next_call).await;
            let cursor = match self.cursor.take() {
                Some(cursor) => cursor,
                None => match self.open().await? {
                    Ok(cursor) => cursor,
                    Err(end) => {
                        let page =
                            Page::new(Vec::new(), None, 0..=0, Arc::clone(&self.shared.rules));
                        return Ok(Fetched {
                            page,
                            read_through: None,
                            end: Some(end),
                            _reservation: None,
                        });
                    }
                },
            };
            let asked_at = Timestamp::now();
            match self.shared.stream.calls.records(&cursor.iterator, &self.budget).await {
                Ok((output, reservation)) => {
                    return self.accept(output, reservation, cursor, asked_at).await;
                }
                Err(error) if error.cause == Cause::Throttled => {
                    self.next_call = Instant::now() + self.throttled(&error);
                    self.cursor = Some(cursor);
                }
                Err(error) if error.cause == Cause::ExpiredIterator => {
                    self.next_call = Instant::now() + PAUSE
                }
                // Whatever is wrong with the iterator, opening anew mends it or names the cause.
                Err(error) => return Err(Error::retry(error)),
            }
        }
    }

    async fn accept(
        &mut self,
        output: GetRecordsOutput,
        mut reservation: Option<Reservation>,
        cursor: Cursor,
        asked_at: Timestamp,
    ) -> Result<Fetched> {
        let GetRecordsOutput {
            records,
            next_shard_iterator,
            millis_behind_latest,
            child_shards,
            ..
        } = output;
        let bytes = page::size(&records);
        let behind =
            millis_behind_latest.map(|millis| Duration::from_millis(millis.unsigned_abs()));
        let is_caught_up = behind == Some(Duration::ZERO);
        let pause = if records.is_empty() && is_caught_up { PAUSE_WHEN_IDLE } else { PAUSE };
        self.next_call =
            Instant::now() + pause.max(Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND));

        // Only a missing iterator ends a shard, and only a shard that has children or is closed.
        let end = next_shard_iterator.is_none().then_some(End::Drained);
        if end.is_some() && child_shards.unwrap_or_default().is_empty() {
            let listing = self.listing().await?;
            if listing
                .shards
                .get(&self.shard.name)
                .is_none_or(|shard| shard.ending_sequence_number.is_none())
            {
                return Err(Error::retry("GetRecords ended a shard that is not listed as closed"));
            }
        }
        // At a closed shard's end "caught up" says nothing of the time, which its children inherit.
        let tells_time = !cursor.is_closed && end.is_none() && (is_caught_up || records.is_empty());
        let read_through = behind.filter(|_| tells_time);
        let page = Page::new(
            records,
            self.position.clone(),
            cursor.range.clone(),
            Arc::clone(&self.shared.rules),
        );
        if let Some(reservation) = &mut reservation {
            reservation.shrink_to(page.memory());
        }
        self.cursor = next_shard_iterator.map(|iterator| Cursor { iterator, ..cursor });
        Ok(Fetched {
            page,
            read_through: read_through.and_then(|behind| asked_at.checked_sub(behind).ok()),
            end,
            _reservation: reservation,
        })
    }

    /// Gets an iterator at the position, or finds that the shard has nothing more.
    async fn open(&self) -> Result<Result<Cursor, End>> {
        let opened = loop {
            match self.shared.stream.calls.iterator(&self.shard.name, self.position.as_ref()).await
            {
                Err(error) if error.cause == Cause::Throttled => {
                    sleep(self.throttled(&error)).await
                }
                Err(error) if error.cause == Cause::Other => return Err(error.into()),
                opened => break opened,
            }
        };
        // Taken after the call, so it proves that the iterator is not one of a re-created stream.
        let listing = self.listing().await?;
        match (opened, listing.shards.get(&self.shard.name)) {
            (Ok(iterator), Some(shard)) => {
                self.check_retention(&listing)?;
                let is_closed = shard.ending_sequence_number.is_some();
                Ok(Ok(Cursor { iterator, range: shard.range.clone(), is_closed }))
            }
            (Ok(_), None) => Err(Error::retry("the shard is missing from the stream's listing")),
            (Err(error), None) if error.cause == Cause::NotFound => {
                self.data_loss("the shard expired before it was read to its end")?;
                Ok(Err(End::Expired))
            }
            (Err(error), Some(shard)) if error.cause == Cause::InvalidArgument => {
                match &self.position {
                    // Kinesis refuses to go on after a closed shard's very last record.
                    Some(Position::After(number))
                        if shard.ending_sequence_number.as_ref() == Some(number) =>
                    {
                        Ok(Err(End::Drained))
                    }
                    Some(Position::At(time)) if *time > Timestamp::now() - CLOCK_SKEW => {
                        Err(Error::retry(format!(
                            "the start, {time}, is in the future for Kinesis; waiting for it"
                        )))
                    }
                    _ => Err(error.into()),
                }
            }
            (Err(error), _) => Err(Error::retry(error)),
        }
    }

    async fn listing(&self) -> Result<Arc<Listing>> {
        let listing = self.shared.stream.fresh_listing().await?;
        if listing.identity != self.shard.stream {
            return Err(Error::retry(format!("{} was deleted and created again", listing.arn)));
        }
        Ok(listing)
    }

    /// A trimmed position raises no error, so only the time can tell.
    fn check_retention(&self, listing: &Listing) -> Result<()> {
        match (self.read_through, Timestamp::now().checked_sub(listing.retention)) {
            (Some(read_through), Ok(horizon)) if read_through < horizon => self.data_loss(&format!(
                "it was read through {read_through:.0}, and the stream keeps records only since {horizon:.0}"
            )),
            _ => Ok(()),
        }
    }

    fn data_loss(&self, reason: &str) -> Result<()> {
        if self.shared.on_data_loss == OnDataLoss::Fail {
            return Err(Error::fail(format!(
                "records may have expired unread: {reason}. To go on with what is left, set `on_data_loss: continue`"
            )));
        }
        warn!(split = &*self.shard.name, reason, "records may have expired unread");
        Ok(())
    }

    fn throttled(&self, error: &CallError) -> Duration {
        debug!(split = &*self.shard.name, %error, "throttled");
        self.shared.throttled.increment(1);
        PAUSE_WHEN_THROTTLED.mul_f64(1.0 + fastrand::f64())
    }
}
