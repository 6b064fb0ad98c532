//! Inline SVG charts, and the HTML that the pages share.

use std::fmt::Display;

pub const COLOURS: [&str; 12] = [
    "#3b6fb6", "#e8833a", "#3f9d6b", "#cf4f5a", "#8a6bbf", "#45aec4", "#d9b33c", "#d47fb4", "#9a7150", "#93b84c",
    "#27476e", "#f0a9a0",
];
pub const GREYS: [&str; 6] = ["#3e4c59", "#a5afb9", "#dde2e7", "#7b8794", "#c3cad2", "#59666f"];

/// Any text as HTML or SVG text, safe between tags and in quoted attributes.
pub fn escape(text: &str) -> String {
    let special = |c| "&<>\"'".contains(c);
    super::output::printable(text)
        .chars()
        .map(|c| if special(c) { format!("&#{};", c as u32) } else { c.into() })
        .collect()
}

/// Large numbers with captions. Like the functions below, it escapes what it is given.
pub fn figures(figures: &[(&str, Option<String>)]) -> String {
    let figure =
        |(name, value): &(_, Option<String>)| Some(format!("<div><b>{}</b>{name}</div>", escape(value.as_ref()?)));
    format!("<div class=figures>{}</div>", figures.iter().filter_map(figure).collect::<String>())
}

/// A table whose headings are separated by commas.
pub fn table(headings: &str, rows: impl Iterator<Item = Vec<String>>) -> String {
    let cells = |row: Vec<String>| row.iter().map(|cell| format!("<td>{}", escape(cell))).collect::<String>();
    let rows: String = rows.map(|row| format!("<tr>{}\n", cells(row))).collect();
    format!("<div class=wide><table class=rows><tr><th>{}\n{rows}</table></div>", headings.replace(',', "<th>"))
}

pub fn text(x: f64, y: f64, anchor: &str, content: &str) -> String {
    format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{}</text>", escape(content))
}

pub fn rectangle([x, y, width, height]: [f64; 4], colour: &str, tip: &str) -> String {
    let size = format!("x='{x:.1}' y='{y:.1}' width='{width:.1}' height='{height:.1}'");
    format!("<rect {size} fill='{colour}'><title>{}</title></rect>", escape(tip))
}

pub fn legend(x: f64, y: f64, colour: &str, name: &str) -> String {
    rectangle([x, y - 10.0, 11.0, 11.0], colour, name) + &text(x + 16.0, y, "start", name)
}

/// A picture that can stand in a file of its own.
pub fn svg(width: f64, height: f64, label: &str, body: impl Display) -> String {
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' role='img' aria-label='{label}' \
         font-family='system-ui, sans-serif' font-size='12' fill='#3e4c59'>\
         <rect width='100%' height='100%' fill='#fff'/>\n{body}</svg>\n"
    )
}

/// A vertical axis from `bottom` up to `top` in the picture, with round values that span the data's.
pub struct Axis {
    low: f64,
    step: f64,
    steps: usize,
    bottom: f64,
    top: f64,
}

impl Axis {
    pub fn new(low: f64, high: f64, bottom: f64, top: f64) -> Self {
        let rough = (high - low).max(1e-6) / 5.0;
        let power = 10f64.powf(rough.log10().floor());
        let step = power * [1.0, 2.0, 5.0].into_iter().find(|&factor| factor * power >= rough).unwrap_or(10.0);
        let low = (low / step).floor() * step;
        Self { low, step, steps: (((high - low) / step - 1e-9).ceil() as usize).clamp(1, 10), bottom, top }
    }

    pub fn place(&self, value: f64) -> f64 {
        self.bottom + (self.top - self.bottom) * (value - self.low) / (self.step * self.steps as f64)
    }

    pub fn grid(&self, left: f64, right: f64, unit: &str) -> String {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        let line = |index| {
            let value = self.low + index as f64 * self.step;
            let number = if value < 1e6 { format!("{value:.decimals$}") } else { format!("{value:.1e}") };
            let y = self.place(value);
            format!("<path d='M{left} {y:.1}H{right}' stroke='#e4e7eb'/>")
                + &text(left - 6.0, y + 4.0, "end", &(number + unit))
        };
        (0..=self.steps).map(line).collect()
    }
}

/// Named lines of `(epoch, value)`.
pub fn curves(title: &str, unit: &str, lines: &[(&str, Vec<(usize, f64)>)]) -> String {
    let finite =
        |points: &[(usize, f64)]| points.iter().copied().filter(|(_, value)| value.is_finite()).collect::<Vec<_>>();
    let all: Vec<_> = lines.iter().flat_map(|(_, points)| finite(points)).collect();
    let Some(last) = all.iter().map(|&(epoch, _)| epoch).max() else { return String::new() };
    let (low, high) =
        all.iter().fold((f64::MAX, f64::MIN), |(low, high), &(_, value)| (low.min(value), high.max(value)));
    let axis = Axis::new(low.min(0.99 * high), high, 240.0, 28.0);
    let across = |epoch: usize| 72.0 + 408.0 * if last > 1 { (epoch as f64 - 1.0) / (last - 1) as f64 } else { 0.5 };
    let mut body = axis.grid(60.0, 492.0, unit) + &text(276.0, 276.0, "middle", "epoch");
    body.extend(
        (1..=last)
            .rev()
            .step_by(last.div_ceil(10))
            .map(|epoch| text(across(epoch), 258.0, "middle", &epoch.to_string())),
    );
    for (index, (name, points)) in lines.iter().enumerate().filter(|(_, (_, points))| !points.is_empty()) {
        let colour = COLOURS[index];
        let mut path = String::new();
        for (epoch, value) in finite(points) {
            let x = across(epoch);
            let y = axis.place(value);
            let radius = if last > 40 { 1 } else { 3 };
            path += &format!("{x:.1},{y:.1} ");
            let tip = format!("<title>{name}, epoch {epoch}: {value:.4}{unit}</title>");
            body += &format!("<circle cx='{x:.1}' cy='{y:.1}' r='{radius}' fill='{colour}'>{tip}</circle>");
        }
        body += &format!("<polyline points='{path}' fill='none' stroke='{colour}' stroke-width='2'/>");
        body += &legend(60.0 + 90.0 * index as f64, 14.0, colour, name);
    }
    format!("<div><h3>{title}</h3>{}</div>", svg(500.0, 284.0, title, body))
}
