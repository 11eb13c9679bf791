//! Runs as charts in SVG.

use std::fmt::{self, Write};

use crate::results::{Row, Run, Timeline};
use crate::table;

const LINE_HEIGHT: usize = 13;
const PANEL_HEIGHT: usize = 100;
const HEAD_LINES: usize = 2;
const WIDTH: f64 = 820.0;
const LABEL_END: f64 = 290.0;
const LEVEL: f64 = 520.0;
const WIDTH_OF_A_DOUBLING: f64 = 64.0;
/// Longer bars are cut off.
const MAX_DOUBLINGS: f64 = 3.4;
const COLOURS: [&str; 3] = ["#0072b2", "#e69f00", "#999999"];

/// Each subject's speed against the first's, with twice and half as fast equally far from level.
pub fn ratios(runs: &[Run]) -> Result<String, fmt::Error> {
    let Some(first) = runs.first() else { return Ok(String::new()) };
    let mut body = String::new();
    let mut line = 1;
    for (run, colour) in runs.iter().zip(COLOURS) {
        let legend = escaped(&format!("{}: {}", table::setting(run), table::clock(run)));
        writeln!(
            body,
            r#"<text x="8" y="{}" fill="{colour}">{legend}</text>"#,
            line * LINE_HEIGHT
        )?;
        line += 1;
    }
    let top = (line + 1) * LINE_HEIGHT;
    line += HEAD_LINES;

    for pair in first.rows.windows(2).filter(|pair| pair[0].workload == pair[1].workload) {
        let Row { workload, subject, .. } = &pair[1];
        let (y, label) = (line * LINE_HEIGHT, escaped(&format!("{workload}, {subject}")));
        writeln!(body, r#"<text x="{LABEL_END}" y="{y}" text-anchor="end">{label}</text>"#)?;
        for (run, colour) in runs.iter().zip(COLOURS) {
            if let Some(row) = run.row(workload, subject) {
                bar(&mut body, row.ratio, line * LINE_HEIGHT, colour)?;
            }
            line += 1;
        }
    }

    let height = line * LINE_HEIGHT;
    let mut svg = canvas(height);
    for ratio in [0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0] {
        let (x, shade) = (position(ratio), if ratio == 1.0 { "#000" } else { "#ddd" });
        writeln!(svg, r#"<path d="M{x} {top}V{height}" stroke="{shade}"/>"#)?;
        writeln!(svg, r#"<text x="{x}" y="{}" text-anchor="middle">{ratio}×</text>"#, top - 3)?;
    }
    Ok(svg + &body + "</svg>\n")
}

/// The throughput around upgrades, in a panel for each workload, if there were any.
pub fn timelines(runs: &[Run]) -> Result<Option<String>, fmt::Error> {
    let (mut body, mut bottom) = (String::new(), 0);
    let milliseconds = |time: std::time::Duration| time.as_millis() as f64;
    let x = |from_upgrade: f64| 60.0 + (milliseconds(Timeline::BEFORE) + from_upgrade) * 1.8;
    for (run, row) in runs.iter().flat_map(|run| run.rows.iter().map(move |row| (run, row))) {
        let Some(Timeline(rates)) = &row.timeline else { continue };
        let (top, highest) = (bottom + 3 * LINE_HEIGHT, rates.iter().copied().fold(1.0, f64::max));
        let (heading, floor) =
            (escaped(&format!("{}; {}", row.workload, table::clock(run))), top + PANEL_HEIGHT);
        writeln!(
            body,
            r#"<text x="8" y="{}">Operations per second: {heading}</text>"#,
            top - LINE_HEIGHT
        )?;
        for (y, rate) in [(top, highest), (floor, 0.0)] {
            writeln!(body, r##"<path d="M60 {y}H780" stroke="#ddd"/>"##)?;
            writeln!(body, r#"<text x="54" y="{}" text-anchor="end">{rate:.0}</text>"#, y + 4)?;
        }
        bottom = floor + 2 * LINE_HEIGHT;
        for (time, label) in
            [(-100.0, "-100 ms"), (0.0, "upgrade"), (100.0, "100 ms"), (200.0, "200 ms")]
        {
            writeln!(body, r##"<path d="M{} {top}V{floor}" stroke="#ddd"/>"##, x(time))?;
            writeln!(
                body,
                r#"<text x="{}" y="{}" text-anchor="middle">{label}</text>"#,
                x(time),
                floor + LINE_HEIGHT
            )?;
        }
        write!(body, r#"<polyline fill="none" stroke="{}" stroke-width="2" points=""#, COLOURS[0])?;
        for (step, rate) in (0..).zip(rates) {
            let time = (f64::from(step) + 0.5) * milliseconds(Timeline::STEP)
                - milliseconds(Timeline::BEFORE);
            write!(
                body,
                "{:.0},{:.0} ",
                x(time),
                floor as f64 - rate / highest * PANEL_HEIGHT as f64
            )?;
        }
        writeln!(body, r#""/>"#)?;
    }
    Ok((bottom > 0).then(|| canvas(bottom) + &body + "</svg>\n"))
}

fn canvas(height: usize) -> String {
    let size = format!(r#"width="{WIDTH}" height="{height}""#);
    let font = r#"font-family="sans-serif" font-size="11""#;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" {size} {font}>\n<rect {size} fill=\"white\"/>\n"
    )
}

fn position(ratio: f64) -> f64 {
    (LEVEL + WIDTH_OF_A_DOUBLING * ratio.log2().clamp(-MAX_DOUBLINGS, MAX_DOUBLINGS)).round()
}

fn bar(svg: &mut String, ratio: f64, y: usize, colour: &str) -> fmt::Result {
    let (end, middle) = (position(ratio), y - 4);
    write!(svg, r#"<path d="M{LEVEL} {middle}H{end}" stroke="{colour}" stroke-width="10"/>"#)?;
    writeln!(svg, r#"<text x="{}" y="{y}">{ratio:.2}</text>"#, end.max(LEVEL) + 4.0)
}

pub fn escaped(text: &str) -> String {
    wappa_os::report::one_line(text).replace('&', "&amp;").replace('<', "&lt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_factors_are_equally_far_and_text_stays_text() {
        assert_eq!(position(2.0) - position(1.0), position(1.0) - position(0.5));
        assert!(position(1e9) < WIDTH && position(0.0) > LABEL_END);
        assert_eq!(escaped("<a>&\u{1}"), r"&lt;a>&amp;\u{1}");
    }
}
