//! The results, as a Markdown table and as a chart.

use std::fmt::Write;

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

fn rounded(number: f64) -> String {
    format!("{number:.*}", usize::from(number < 20.0))
}

/// Bars of CPU time and of memory. Within a workload, the longest of each has the full width.
pub fn chart(rows: &[Row]) -> String {
    const COLOURS: [&str; 3] = ["#0072b2", "#e69f00", "#999999"];
    type Measure = fn(&Figures) -> f64;
    let panels: [(f64, &str, Measure); 2] = [
        (200.0, "CPU-seconds for a million records", |figures| 1e6 / figures.per_cpu_second),
        (520.0, "Peak resident memory, MiB", |figures| figures.peak_mib),
    ];
    let text =
        |x: f64, y: usize, words: &str| format!(r#"<text x="{x:.0}" y="{y}">{words}</text>"#);
    let mut body: String = panels.iter().map(|(x, title, _)| text(*x, 20, title)).collect();
    let (mut y, is_shown) = (24, |row: &&Row| (row.contender as usize) < COLOURS.len());
    for group in rows.chunk_by(|a, b| a.workload == b.workload).filter(|group| group.len() > 1) {
        y += 8;
        body += &text(10.0, y + 11, group[0].workload);
        for row in group.iter().filter(is_shown) {
            body += &text(130.0, y + 11, row.contender.name());
            for (x, _, measure) in panels {
                let medians = group.iter().filter(is_shown).map(|row| row.spread(measure)[1]);
                let (value, colour) = (row.spread(measure)[1], COLOURS[row.contender as usize]);
                let width = 260.0 * value / medians.fold(0.0, f64::max);
                let place = format_args!(r#"x="{x}" y="{y}" width="{width:.0}" height="13""#);
                let label = text(x + width + 4.0, y + 11, &rounded(value));
                writeln!(body, r#"<rect {place} fill="{colour}"/>{label}"#).unwrap();
            }
            y += 15;
        }
    }
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="830" height="{}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
{body}</svg>
"#,
        y + 10
    )
}
