//! The chart in `docs/performance.md`, drawn from its table: each ratio that is better when higher.

const LINE: usize = 18;
const TOP: usize = 40;
const WIDTH: usize = 960;
/// Where a ratio of 1 lies, and how far a doubling moves it.
const PAR: f64 = 630.0;
const DOUBLING: f64 = 50.0;

/// Draws the chart as SVG.
pub fn draw(page: &str) -> String {
    let bars: Vec<_> = page.lines().filter_map(bar).collect();
    let bottom = TOP + bars.len() * LINE;
    let height = TOP + bars.len() * LINE + 10;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='{WIDTH}' height='{height}' fill='white'/>\n\
         <text x='10' y='24' font-weight='bold'>farspan against each row's yardstick. A tick is the target, and orange misses it.</text>\n"
    );
    for ratio in [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0] {
        let x = place(ratio);
        svg += &format!(
            "<path d='M{x} 30V{bottom}' stroke='#ddd'/><text x='{x}' y='24' text-anchor='middle'>{ratio}×</text>\n"
        );
    }
    for (index, (label, ratio, target)) in bars.into_iter().enumerate() {
        let y = TOP + index * LINE;
        let end = place(ratio);
        let tick = place(target);
        let colour = if ratio >= target { "#2b6cb0" } else { "#dd6b20" };
        let after = end.max(tick).max(PAR) + 6.0;
        let label = label.replace('`', "");
        svg += &format!(
            "<g transform='translate(0 {y})'><text x='10' y='11'>{label}</text>\
             <path d='M{PAR} 7H{end}' stroke='{colour}' stroke-width='12'/>\
             <path d='M{tick} -1v16' stroke='black'/><text x='{after}' y='11'>{ratio}×</text></g>\n"
        );
    }
    svg + "</svg>\n"
}

/// The label, the ratio and its target.
fn bar(line: &str) -> Option<(String, f64, f64)> {
    let cells: Vec<_> = line.split('|').map(str::trim).collect();
    let ["", row, what, result, target, ..] = cells[..] else { return None };
    let ratio = |cell: &str| cell.split_once('×')?.0.parse().ok();
    Some((format!("{row}: {what}"), ratio(result)?, ratio(target.strip_prefix("≥ ")?)?))
}

fn place(ratio: f64) -> f64 {
    (PAR + DOUBLING * ratio.log2()).round()
}

#[test]
fn the_chart_shows_the_table() {
    let drawn = draw(include_str!("../../../../docs/performance.md"));
    assert!(drawn == include_str!("../../../../docs/performance.svg"), "run `make chart`");
}
