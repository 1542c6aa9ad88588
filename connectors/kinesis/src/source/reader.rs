//! Reads one shard from its feed, and detects the shard's end and data loss.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use jiff::Timestamp;
use shardgate_api::{Batch, End, Error, Reader, Reservation, Result, Resume, SplitId, async_trait};
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::client::error::Cause;
use crate::position::Position;
use crate::source::context::StreamContext;
use crate::source::end::ShardEnd;
use crate::source::feed::{Delivery, Feed};
use crate::source::listing::Listing;
use crate::source::page::{Page, ShardContext};
use crate::source::polling::Polling;
use crate::source::progress::Progress;
use crate::source::retention::is_position_retained;
use crate::source::subscription::Subscription;

/// How far the local clock may differ from the service's. Kinesis accepts no signature beyond this.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(300);

/// While a shard's start is in the future, the reader reports this often that it has no lag.
const FUTURE_START_INTERVAL: Duration = Duration::from_secs(10);

/// A closed shard is taken to have no children after it ends this many times in a row with neither
/// records nor children.
const CHILDLESS_ENDS: u8 = 3;

/// The page that is being passed to the runtime, and the values to report with its last batch.
#[derive(Default)]
struct Fetched {
    page: Option<Page>,
    read_through: Option<Timestamp>,
    /// Whether `read_through` comes from a clock that is not ahead of the service's.
    is_clock_checked: bool,
    idle_for: Duration,
    end: Option<End>,
    _reservation: Option<Reservation>,
}

pub(crate) struct ShardReader {
    context: Arc<StreamContext>,
    shard: SplitId,
    feed: Box<dyn Feed>,
    progress: Progress,
    /// Set while the feed is open.
    shard_context: Option<Arc<ShardContext>>,
    fetched: Fetched,
    childless_ends: u8,
    end_point: Option<ShardEnd>,
}

#[async_trait]
impl Reader<Position> for ShardReader {
    async fn next(&mut self) -> Result<Batch<Position>> {
        if self.fetched.page.as_ref().is_none_or(Page::is_finished) {
            // The runtime has taken the page's last batch, so release the page's memory
            // reservation.
            self.fetched = Fetched::default();
            self.fetched = self.fetch().await?;
        }
        let Fetched { page, read_through, is_clock_checked, idle_for, end, .. } = &mut self.fetched;
        if let Some(page) = page.as_mut().filter(|page| page.needs_distribution()) {
            page.set_distribution(Box::pin(self.context.distribution_since(page.received)).await?);
        }
        let mut batch = page.as_mut().map_or_else(Batch::empty, Page::next_batch);
        let mut reached = None;
        if page.as_ref().is_none_or(Page::is_finished) {
            reached = *read_through;
            batch.read_through = read_through.or(batch.read_through);
            (batch.idle_for, batch.end) = (*idle_for, *end);
        }
        let horizon =
            self.context.stream.latest().map_or(Timestamp::MIN, |listing| listing.horizon());
        self.progress.advance(&mut batch, horizon, *is_clock_checked);
        if let Some(end_point) = &mut self.end_point {
            let skew = self.context.now().duration_since(Timestamp::now());
            let reached = reached.and_then(|time| time.checked_add(skew).ok());
            end_point.apply(&mut batch)?;
            if !batch.reaches_end_point && reached.is_some_and(|time| end_point.is_reached_at(time))
            {
                // If the shard has just closed, its children may have records before the end.
                let listing = Box::pin(self.context.stream.listing_since(Instant::now())).await?;
                let listing = self.require_same_stream(listing)?;
                batch.reaches_end_point =
                    listing.ending_sequence_number(&self.shard.name).is_none();
            }
        }
        Ok(batch)
    }
}

impl ShardReader {
    pub(crate) fn new(
        context: Arc<StreamContext>,
        shard: SplitId,
        resume: Resume<Position>,
    ) -> Self {
        let Resume { position, read_through, budget, repeats_last, end, .. } = resume;
        let mut progress = Progress::new(position, read_through);
        if repeats_last {
            progress.repeat_last();
        }
        let feed: Box<dyn Feed> = match context.consumer.clone() {
            Some(consumer) => {
                Box::new(Subscription::new(Arc::clone(&context), consumer, shard.clone(), budget))
            }
            None => Box::new(Polling::new(Arc::clone(&context), Arc::clone(&shard.name), budget)),
        };
        Self {
            context,
            shard,
            feed,
            progress,
            shard_context: None,
            fetched: Fetched::default(),
            childless_ends: 0,
            end_point: end.map(|end| ShardEnd::new(end.time)),
        }
    }

    async fn fetch(&mut self) -> Result<Fetched> {
        if let Some(Position::At(start)) = self.progress.position
            && let Ok(left) = Duration::try_from(start.duration_since(self.context.now()))
        {
            if !self.context.has_warned_of_future_start.swap(true, Ordering::Relaxed) {
                warn!(stream = &*self.shard.stream, %start, "`start` is in the future; nothing is read until then");
            }
            sleep(left.min(FUTURE_START_INTERVAL)).await;
            let read_through = Some(self.context.now().min(start));
            return Ok(Fetched {
                read_through,
                idle_for: FUTURE_START_INTERVAL,
                ..Fetched::default()
            });
        }
        loop {
            let was_at_risk = Box::pin(self.check_retention()).await?;
            let shard_context = match self.shard_context.take() {
                Some(shard_context) => shard_context,
                None => match Box::pin(self.open()).await? {
                    Ok(shard_context) => shard_context,
                    Err(end) => return Ok(Fetched { end: Some(end), ..Fetched::default() }),
                },
            };
            let delivery = self.feed.next(self.progress.opening().as_ref()).await?;
            // If the trim horizon passed the position during a long wait, records before this page
            // may have expired. Discard the page, and check retention first.
            let is_unchecked = !was_at_risk && self.at_risk()?.is_some();
            if let Some(delivery) = delivery.filter(|_| !is_unchecked) {
                return self.accept(delivery, shard_context);
            }
        }
    }

    fn accept(&mut self, delivery: Delivery, shard_context: Arc<ShardContext>) -> Result<Fetched> {
        let Delivery { records, behind, generated_after, is_last, mut reservation, .. } = delivery;
        let is_closed = self.latest()?.ending_sequence_number(&self.shard.name).is_some();
        // Trust an end without children only if reopening the shard leads to it repeatedly.
        self.childless_ends =
            if is_last && records.is_empty() { self.childless_ends + 1 } else { 0 };
        let is_end = is_last && (delivery.has_children || self.childless_ends >= CHILDLESS_ENDS);
        if is_end && !delivery.has_children && !is_closed {
            return Err(Error::retry("Kinesis ended a shard that is not listed as closed"));
        }
        // On a closed shard, "caught up" does not mean that the present was reached. The shard's
        // children inherit its time, so that time must not advance.
        let is_caught_up = behind == Some(Duration::ZERO);
        let tells_time = !is_last && !is_closed && (is_caught_up || records.is_empty());
        let reached = behind.and_then(|by| generated_after?.checked_sub(by).ok());
        let read_through = reached.filter(|_| tells_time);
        if is_closed && !is_last && records.is_empty() {
            self.progress.pass(reached);
        }

        let clock = &self.context.stream.client.service.http1.clock;
        let is_clock_checked =
            generated_after.is_some_and(|time| clock.has_reached(time.max(Timestamp::now())));

        let page = Page::new(records, self.progress.position.clone(), Arc::clone(&shard_context));
        if let Some(reservation) = &mut reservation {
            reservation.shrink_to(page.memory());
        }
        self.shard_context = (!is_last).then_some(shard_context);
        Ok(Fetched {
            page: Some(page),
            read_through,
            is_clock_checked,
            idle_for: if is_caught_up { delivery.idle_for } else { Duration::ZERO },
            end: is_end.then_some(End::Drained),
            _reservation: reservation,
        })
    }

    /// Opens the feed at the position. The inner `Err` means that the shard has ended.
    async fn open(&mut self) -> Result<Result<Arc<ShardContext>, End>> {
        let opened = self.feed.open(self.progress.opening().as_ref()).await?;
        if let Err(error) = &opened
            && !matches!(error.cause, Cause::NotFound | Cause::InvalidArgument)
        {
            return Err(Error::retry(error));
        }
        // List after opening. The listing then proves that the feed does not belong to a re-created
        // stream.
        let listing = self.context.stream.listing_since(Instant::now()).await?;
        let listing = self.require_same_stream(listing)?;
        match (opened, listing.shards.get(&self.shard.name), &self.progress.position) {
            (Ok(()), Some(shard), _) => {
                let options = Arc::clone(&self.context.options);
                Ok(Ok(Arc::new(ShardContext::new(options, &self.shard, shard.range.clone()))))
            }
            (Ok(()), None, _) => {
                Err(Error::retry("the shard is missing from the stream's listing"))
            }
            (Err(error), None, _) if error.cause == Cause::NotFound => {
                if !self.progress.is_expiry_harmless(listing.horizon(), Timestamp::now()) {
                    let reason = "the shard expired before it was read to its end";
                    self.context.losses.report(&self.shard, reason)?;
                }
                Ok(Err(End::Expired))
            }
            (Err(error), Some(shard), position) if error.cause == Cause::InvalidArgument => {
                match position {
                    // Kinesis rejects a position after the very last record of a closed shard.
                    Some(Position::After(number))
                        if shard.ending_sequence_number.as_ref() == Some(number) =>
                    {
                        Ok(Err(End::Drained))
                    }
                    Some(Position::At(time)) if *time > Timestamp::now() - MAX_CLOCK_SKEW => {
                        Err(Error::retry(format!(
                            "the start, {time}, is in the future for Kinesis; waiting for it"
                        )))
                    }
                    _ => Err(error.into()),
                }
            }
            (Err(error), ..) => Err(Error::retry(error)),
        }
    }

    /// Reports a loss if the next records may have expired. Returns whether they are older than the
    /// retention period.
    async fn check_retention(&mut self) -> Result<bool> {
        let Some(wanted) = self.at_risk()? else {
            self.context.losses.recovered(&self.shard);
            return Ok(false);
        };
        if !self.context.losses.is_reported(&self.shard)
            && !is_position_retained(
                &self.context,
                &self.shard.name,
                self.progress.position.as_ref(),
            )
            .await?
        {
            let horizon = self.latest()?.horizon();
            let reason = match wanted {
                _ if wanted == Timestamp::UNIX_EPOCH => {
                    "its position was imported or edited, and the record there is gone".into()
                }
                _ => format!(
                    "it was read through {wanted:.0}, and the stream keeps records only since {horizon:.0}"
                ),
            };
            self.context.losses.report(&self.shard, &reason)?;
        }
        Ok(true)
    }

    fn at_risk(&self) -> Result<Option<Timestamp>> {
        Ok(self.progress.at_risk(&self.shard.name, &*self.latest()?))
    }

    fn latest(&self) -> Result<Arc<Listing>> {
        self.require_same_stream(
            self.context
                .stream
                .latest()
                .ok_or_else(|| Error::retry("the stream is not listed yet"))?,
        )
    }

    fn require_same_stream(&self, listing: Arc<Listing>) -> Result<Arc<Listing>> {
        if listing.identity != self.shard.stream {
            return Err(Error::retry(format!("{} was deleted and created again", listing.arn)));
        }
        Ok(listing)
    }
}
