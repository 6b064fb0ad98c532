//! Memory reports as text.

use std::collections::HashMap;
use std::fmt;

use super::{LayerMemory, MemoryReport, MemoryRow};
use crate::Bytes;

impl fmt::Display for MemoryReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows =
            vec![words("layer,type,output,parameters,gradients,optimizer,activations,scratch,at peak,saved")];
        let columns = |layer: &LayerMemory| {
            let LayerMemory { parameter_bytes, gradient_bytes, optimizer_bytes, activation_bytes, .. } = *layer;
            let (scratch, saved) = (layer.workspace_bytes, layer.saved_for_backward);
            [parameter_bytes, gradient_bytes, optimizer_bytes, activation_bytes, scratch, layer.total_bytes(), saved]
        };
        let row = |labels: [&str; 3], sizes: [usize; 7]| {
            labels.map(String::from).into_iter().chain(sizes.map(size)).collect()
        };
        for layer in &self.layers {
            rows.push(row([&layer.name, &kind(layer), &shape(layer)], columns(layer)));
        }
        rows.extend(self.other.iter().map(|other| row([&other.name, "", ""], [0, 0, 0, 0, 0, other.bytes, 0])));
        let mut totals = std::array::from_fn(|column| self.layers.iter().map(|layer| columns(layer)[column]).sum());
        totals[5] = self.peak_bytes;
        rows.push(row(["total", "", ""], totals));
        writeln!(f, "{}\n\n{}", arguments(self), aligned(&rows, 3))?;
        f.write_str(&summary(self))
    }
}

/// Plans of one model at several batch sizes, in one table.
pub fn side_by_side(reports: &[MemoryReport]) -> String {
    let Some(first) = reports.first() else { return String::new() };
    let row = |name: &str, kind: String, sizes: Vec<[usize; 2]>| {
        [name.into(), kind].into_iter().chain(sizes.into_iter().flatten().map(size)).collect::<Vec<_>>()
    };
    let mut rows = vec![words("layer,type")];
    rows[0].extend(reports.iter().flat_map(|report| words(&format!("batch {}: at peak,saved", report.batch_size))));
    let mut sizes = HashMap::new();
    for (place, report) in reports.iter().enumerate() {
        for layer in &report.layers {
            sizes.insert((place, &layer.name), [layer.total_bytes(), layer.saved_for_backward]);
        }
    }
    for layer in &first.layers {
        let sizes = (0..reports.len()).map(|place| sizes.get(&(place, &layer.name)).copied().unwrap_or_default());
        rows.push(row(&layer.name, kind(layer), sizes.collect()));
    }
    let mut others: Vec<_> = reports.iter().flat_map(|report| &report.other).map(|other| other.name.as_str()).collect();
    others.sort_by_key(|&name| (name == "gaps", name));
    others.dedup();
    for name in others {
        let bytes =
            |report: &MemoryReport| report.other.iter().find(|other| other.name == name).map_or(0, |other| other.bytes);
        rows.push(row(name, String::new(), reports.iter().map(|report| [bytes(report), 0]).collect()));
    }
    let saved = |report: &MemoryReport| report.layers.iter().map(|layer| layer.saved_for_backward).sum();
    rows.push(row("total", String::new(), reports.iter().map(|report| [report.peak_bytes, saved(report)]).collect()));
    let details = reports.iter().map(|report| format!("\n{}\n{}\n", arguments(report), summary(report)));
    aligned(&rows, 2) + details.collect::<String>().trim_end()
}

fn arguments(report: &MemoryReport) -> String {
    let arguments: Vec<_> = report.arguments.iter().map(|(name, value)| format!("{name} {value}")).collect();
    format!("Plan for {}", arguments.join(", "))
}

fn summary(report: &MemoryReport) -> String {
    let exact = |bytes| format!("{} ({bytes} bytes)", Bytes(bytes));
    let moment = report.timeline.get(report.peak_moment).map(|moment| format!(", in the {}", moment.name));
    let mut lines = vec![format!("Predicted peak: {}{}", exact(report.peak_bytes), moment.unwrap_or_default())];
    let outside = |place: &'static str| {
        move |row: &MemoryRow| format!("Outside the plan, {place}: {} for {}", Bytes(row.bytes), row.name)
    };
    if let Some(measured) = &report.measured {
        let (peak, later) = (exact(measured.peak_bytes), measured.allocations_after_first_step);
        lines.push(format!("Measured peak:  {peak}, with {later} allocations after the first step"));
        lines.extend(measured.driver.iter().map(outside("taken by the driver")));
    }
    lines.extend(report.host.iter().map(outside("on the host")));
    lines.extend(report.notes.iter().cloned());
    lines.join("\n")
}

fn kind(layer: &LayerMemory) -> String {
    layer.fused_into.as_ref().map_or(layer.kind.clone(), |host| format!("{} (fused into {host})", layer.kind))
}

fn shape(layer: &LayerMemory) -> String {
    layer.output_shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x")
}

fn size(bytes: usize) -> String {
    if bytes == 0 { String::new() } else { Bytes(bytes).to_string() }
}

fn words(list: &str) -> Vec<String> {
    list.split(',').map(String::from).collect()
}

/// Lines of columns: the first `left` are set to the left, and the rest to the right.
fn aligned(rows: &[Vec<String>], left: usize) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let cell = |(column, (text, &width)): (usize, (&String, &usize))| {
        if column < left { format!("{text:<width$}  ") } else { format!("{text:>width$}  ") }
    };
    let line = |row: &Vec<String>| row.iter().zip(&widths).enumerate().map(cell).collect::<String>();
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}
