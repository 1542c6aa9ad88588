//! The results, as a Markdown table.

use crate::contender::Contender;
use crate::trial::Figures;

pub const HEAD: &str = "\
| Workload | Contender | Thousand records per CPU-second | Shardgate's lead | Peak MiB | Thousand records a second | Polls a second and shard | First record, s | Put to visible, ms: median, 99% |
|---|---|---|---|---|---|---|---|---|";

/// All rounds of one contender on one workload.
pub struct Row {
    pub workload: &'static str,
    pub contender: Contender,
    pub rounds: Vec<Figures>,
}

impl Row {
    /// The lowest, the median and the highest.
    fn spread(&self, figure: impl Fn(&Figures) -> f64) -> [f64; 3] {
        let mut all: Vec<_> = self.rounds.iter().map(figure).collect();
        all.sort_by(f64::total_cmp);
        let last = all.len() - 1;
        [all[0], all[last / 2].midpoint(all[last.div_ceil(2)]), all[last]]
    }

    fn rate(&self) -> f64 {
        self.spread(|figures| figures.per_cpu_second)[1]
    }

    fn cell(&self, figure: impl Fn(&Figures) -> f64) -> String {
        let [low, median, high] = self.spread(figure).map(rounded);
        if low == high { median } else { format!("{median} ({low}–{high})") }
    }

    /// `all` holds the row of the worker to compare with.
    pub fn line(&self, all: &[Self]) -> String {
        let ours = all.iter().find(|row| {
            row.workload == self.workload
                && row.contender == Contender::Worker
                && self.contender != Contender::Worker
        });
        let wait = |which: usize| self.cell(|each| each.wait_millis.unwrap_or_default()[which]);
        let waits = self.rounds[0].wait_millis.map(|_| format!("{}, {}", wait(0), wait(1)));
        let cells = [
            self.workload.to_owned(),
            self.contender.name().to_owned(),
            self.cell(|figures| figures.per_cpu_second / 1000.0),
            ours.map(|ours| format!("{:.2}", ours.rate() / self.rate())).unwrap_or_default(),
            self.cell(|figures| figures.peak_mib),
            self.cell(|figures| figures.per_second / 1000.0),
            rounded(self.spread(|figures| figures.polls_per_second)[1]),
            self.cell(|figures| figures.first_record_seconds),
            waits.unwrap_or_default(),
        ];
        format!("| {} |", cells.join(" | "))
    }
}

pub fn rounded(number: f64) -> String {
    format!("{number:.*}", usize::from(number < 20.0))
}
