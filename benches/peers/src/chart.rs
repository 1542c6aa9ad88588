//! Draws the table of results.

use std::fmt::Write;

use crate::report::rounded;

const COLOURS: [(&str, &str); 4] = [
    ("shardgate", "#0072b2"),
    ("shardgate-jq", "#56b4e9"),
    ("flink", "#e69f00"),
    ("connect", "#999999"),
];
const PANELS: [(f64, &str); 2] =
    [(200.0, "CPU-seconds for a million records"), (520.0, "Peak resident memory, MiB")];

struct Bars<'a> {
    workload: &'a str,
    contender: &'a str,
    colour: &'a str,
    /// One for each panel.
    medians: [f64; 2],
}

fn bars(line: &str) -> Option<Bars<'_>> {
    let cells: Vec<_> = line.split('|').map(str::trim).collect();
    let [_, workload, contender, rate, _, memory, ..] = cells[..] else { return None };
    let median = |cell: &str| cell.split(' ').next()?.parse::<f64>().ok();
    let (_, colour) = COLOURS.into_iter().find(|(name, _)| *name == contender)?;
    Some(Bars { workload, contender, colour, medians: [1000.0 / median(rate)?, median(memory)?] })
}

/// Within a workload, the longest bar of each panel has the full width.
pub fn draw(table: &str) -> String {
    let rows: Vec<_> = table.lines().filter_map(bars).collect();
    let text =
        |x: f64, y: usize, words: &str| format!(r#"<text x="{x:.0}" y="{y}">{words}</text>"#);
    let mut body: String = PANELS.iter().map(|(x, title)| text(*x, 20, title)).collect();
    let mut y = 24;
    for group in rows.chunk_by(|a, b| a.workload == b.workload).filter(|group| group.len() > 1) {
        y += 8;
        body += &text(10.0, y + 11, group[0].workload);
        for Bars { contender, colour, medians, .. } in group {
            body += &text(110.0, y + 11, contender);
            for (panel, (x, _)) in PANELS.into_iter().enumerate() {
                let longest = group.iter().map(|row| row.medians[panel]).fold(0.0, f64::max);
                let width = 260.0 * medians[panel] / longest;
                let place = format_args!(r#"x="{x}" y="{y}" width="{width:.0}" height="13""#);
                let label = text(x + width + 4.0, y + 11, &rounded(medians[panel]));
                writeln!(body, r#"<rect {place} fill="{colour}"/>{label}"#).unwrap();
            }
            y += 15;
        }
    }
    y += 20;
    body += &text(
        10.0,
        y,
        "Medians; shorter is better. Each workload has its own scales, and differences under a fifth are noise.",
    );
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="830" height="{}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
{body}</svg>
"#,
        y + 10
    )
}
