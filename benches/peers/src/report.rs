//! The results, as a Markdown table.

use crate::contender::Contender;

pub const HEAD: &str = "\
| Workload | Contender | Thousand records per CPU-second | Lead | Peak MiB | Thousand records a second | Polls a second for each shard | Put to visible, ms: median, 99% |
|---|---|---|---|---|---|---|---|";

/// The figures of one round.
pub struct Round {
    pub per_cpu_second: f64,
    pub per_second: f64,
    /// Of one shard.
    pub polls_per_second: f64,
    /// The median and the 99th percentile from put to visible. A backlog has none.
    pub wait_millis: Option<[f64; 2]>,
}

/// All rounds of one contender on one workload.
pub struct Row {
    pub workload: &'static str,
    pub contender: Contender,
    pub rounds: Vec<Round>,
    pub peak_mib: f64,
}

impl Row {
    /// The lowest, the median and the highest.
    fn spread(&self, figure: impl Fn(&Round) -> f64) -> [f64; 3] {
        let mut all: Vec<_> = self.rounds.iter().map(figure).collect();
        all.sort_by(f64::total_cmp);
        let last = all.len() - 1;
        [all[0], all[last / 2].midpoint(all[last.div_ceil(2)]), all[last]]
    }

    fn rate(&self) -> f64 {
        self.spread(|round| round.per_cpu_second)[1]
    }

    fn cell(&self, figure: impl Fn(&Round) -> f64) -> String {
        let [low, median, high] = self.spread(figure).map(rounded);
        if low == high { median } else { format!("{median} ({low}–{high})") }
    }

    /// `all` holds the rows of the same workload. The worker's lead is over the best peer there.
    pub fn line(&self, all: &[Self]) -> String {
        let peers = all.iter().filter(|row| row.contender.is_peer() && !self.contender.is_peer());
        let best = peers.map(Self::rate).max_by(f64::total_cmp);
        let wait =
            |which: usize| self.spread(|each| each.wait_millis.unwrap_or_default()[which])[1];
        let waits = self.rounds[0].wait_millis.map(|_| format!("{:.0}, {:.0}", wait(0), wait(1)));
        let cells = [
            self.workload.to_owned(),
            self.contender.name().to_owned(),
            self.cell(|round| round.per_cpu_second / 1000.0),
            best.map(|best| format!("{:.2}", self.rate() / best)).unwrap_or_default(),
            rounded(self.peak_mib),
            rounded(self.spread(|round| round.per_second / 1000.0)[1]),
            rounded(self.spread(|round| round.polls_per_second)[1]),
            waits.unwrap_or_default(),
        ];
        format!("| {} |", cells.join(" | "))
    }
}

pub fn rounded(number: f64) -> String {
    format!("{number:.*}", usize::from(number < 20.0))
}
