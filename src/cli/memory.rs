//! A plan's memory as a part of a web page.

use std::collections::BTreeMap;

use tare::{Bytes, LayerMemory, MemoryReport, MemoryRow};

use super::chart::{Axis, COLOURS, GREYS, escape, figures, legend, rectangle, svg, text};

const ROLES: [&str; 5] = ["parameters", "gradients", "optimizer", "activations", "scratch"];

/// Whether a row of the plan holds all the samples. They can outweigh a small model many times, and never change.
fn is_dataset(row: &MemoryRow) -> bool {
    ["training data", "test data"].contains(&&*row.name)
}

/// A copy of `report` for the charts.
fn without_dataset(report: &MemoryReport) -> MemoryReport {
    let mut report = report.clone();
    report.peak_bytes -= report.other.iter().filter(|row| is_dataset(row)).map(|row| row.bytes).sum::<usize>();
    report.other.retain(|row| !is_dataset(row));
    report.timeline.iter_mut().for_each(|moment| moment.live.retain(|row| !is_dataset(row)));
    report
}

fn by_role(layer: &LayerMemory) -> [usize; 5] {
    [layer.parameter_bytes, layer.gradient_bytes, layer.optimizer_bytes, layer.activation_bytes, layer.workspace_bytes]
}

pub fn section(report: &MemoryReport) -> String {
    let size = |bytes| Bytes(bytes).to_string();
    let measured = report.measured.as_ref();
    let headline = figures(&[
        ("predicted peak", Some(size(report.peak_bytes))),
        ("measured peak", measured.map(|measured| size(measured.peak_bytes))),
        ("allocations after step 1", measured.map(|measured| measured.allocations_after_first_step.to_string())),
        (
            "micro-batch size",
            (report.micro_batch_size < report.batch_size).then(|| report.micro_batch_size.to_string()),
        ),
    ]);
    let notes: String = report.notes.iter().map(|note| format!("<p>{}</p>", escape(note))).collect();
    let printed: String = report.to_string().lines().map(|line| escape(line) + "\n").collect();
    let charted = without_dataset(report);
    let aside = match report.peak_bytes - charted.peak_bytes {
        0 => String::new(),
        bytes => format!("<p>The charts leave out the samples, which hold {} throughout.</p>", size(bytes)),
    };
    format!(
        "<h2>Memory at batch size {}</h2>{headline}{notes}{aside}\n<h3>Through one step</h3>\n{}\
         <h3>Held at the peak, by layer</h3>\n{}<h3>In figures</h3><pre class=wide>{printed}</pre>\n",
        report.batch_size,
        timeline(&charted),
        bars(&charted)
    )
}

/// The owners of memory, joined where there are too many to tell apart by colour.
fn bands(report: &MemoryReport) -> Vec<(String, &'static str, Vec<usize>)> {
    let mut sizes = BTreeMap::new();
    for (at, moment) in report.timeline.iter().enumerate() {
        for row in &moment.live {
            // Neighbours that share a row are known by the first of them.
            let (first, last) = row.name.split_once(" to ").unwrap_or((&row.name, &row.name));
            sizes.entry(first).or_insert_with(|| (last, vec![0; report.timeline.len()])).1[at] += row.bytes;
        }
    }
    let layers: Vec<_> = report.layers.iter().filter_map(|layer| Some((layer, sizes.remove(&*layer.name)?))).collect();
    let block = |name: &str| name.splitn(3, '.').take(2).collect::<Vec<_>>().join(".");
    let blocks = layers.chunk_by(|a, b| layers.len() > COLOURS.len() && block(&a.0.name) == block(&b.0.name));
    let mut groups: Vec<_> = blocks.map(<[_]>::to_vec).collect();
    if groups.len() > 16 {
        groups = groups.chunks(groups.len().div_ceil(COLOURS.len())).map(<[_]>::concat).collect();
    }
    let sum = |parts: Vec<&Vec<usize>>| -> Vec<usize> {
        (0..report.timeline.len()).map(|at| parts.iter().map(|sizes| sizes[at]).sum()).collect()
    };
    let others = sizes.into_iter().map(|(name, (_, sizes))| (name.to_owned(), sizes));
    // What is too thin to see shares one band.
    let (thin, others): (Vec<_>, Vec<_>) =
        others.partition(|(_, sizes)| sizes.iter().all(|&size| size < report.peak_bytes / 200));
    let rest = (!thin.is_empty()).then(|| ("other".into(), sum(thin.iter().map(|(_, sizes)| sizes).collect())));
    let others = rest.into_iter().chain(others).zip(GREYS.into_iter().cycle());
    let layers = groups.iter().map(|group| {
        let LayerMemory { name: first, kind, .. } = group[0].0;
        let (_, (last, _)) = group[group.len() - 1];
        let name = match first == last {
            true if first.starts_with(char::is_numeric) => format!("{first} {kind}"),
            true => first.clone(),
            false if block(first) == block(last) => block(first),
            false => format!("{first} to {last}"),
        };
        (name, sum(group.iter().map(|(_, (_, sizes))| sizes).collect()))
    });
    others.chain(layers.zip(COLOURS.into_iter().cycle())).map(|((name, sizes), colour)| (name, colour, sizes)).collect()
}

fn timeline(report: &MemoryReport) -> String {
    let Some(peak) = report.timeline.get(report.peak_moment) else { return String::new() };
    let left = 70.0;
    let right = 810.0;
    let bottom = 360.0;
    let top = 36.0;
    let power = (report.peak_bytes.max(1).ilog2() / 10).min(4);
    let unit = [" B", " KiB", " MiB", " GiB", " TiB"][power as usize];
    let scale = 1024f64.powi(power as i32);
    let axis = Axis::new(0.0, report.peak_bytes as f64 / scale, bottom, top);
    let across = |at: usize| left + (right - left) * at as f64 / report.timeline.len() as f64;
    let up = |bytes: usize| axis.place(bytes as f64 / scale);
    let mut body = axis.grid(left, right, unit);
    let mut stack = vec![0; report.timeline.len()];
    let mut areas = Vec::new();
    for (index, (name, colour, sizes)) in bands(report).iter().enumerate() {
        stack.iter_mut().zip(sizes).for_each(|(total, size)| *total += size);
        let edge: String =
            stack.iter().enumerate().map(|(at, &total)| format!("V{:.1}H{:.1}", up(total), across(at + 1))).collect();
        let tip = escape(&format!("{name}: {} at the peak", Bytes(sizes[report.peak_moment])));
        areas.push(format!("<path d='M{left} {bottom}{edge}V{bottom}Z' fill='{colour}'><title>{tip}</title></path>\n"));
        body += &legend(right + 16.0, bottom - 17.0 * index as f64, colour, name);
    }
    // Each area reaches down to the axis, so the tallest is painted first.
    body.extend(areas.into_iter().rev());
    let last_of =
        |word: &str| report.timeline.iter().rposition(|moment| moment.name.starts_with(word)).map(|at| at + 1);
    let ends = [Some(0), last_of("forward"), last_of("backward"), Some(report.timeline.len())];
    for (phase, ends) in ["forward", "backward", "update"].into_iter().zip(ends.windows(2)) {
        if let [Some(from), Some(to)] = *ends
            && from < to
        {
            let from = across(from);
            let to = across(to);
            body += &format!(
                "<path d='M{:.1} {}v5H{:.1}v-5' fill='none' stroke='#7b8794'/>",
                from + 1.0,
                bottom + 4.0,
                to - 1.0
            );
            body += &text((from + to) / 2.0, bottom + 24.0, "middle", phase);
        }
    }
    let x = (across(report.peak_moment) + across(report.peak_moment + 1)) / 2.0;
    let y = up(report.peak_bytes);
    body +=
        &format!("<path d='M{left} {y:.1}H{right}M{x:.1} {y:.1}V{bottom}' stroke='#1f2933' stroke-dasharray='4 4'/>");
    body += &format!("<circle cx='{x:.1}' cy='{y:.1}' r='4' fill='#1f2933'/>");
    let label = format!("peak: {}, in the {}", Bytes(report.peak_bytes), peak.name);
    body += &format!("<g font-weight='600'>{}</g>", text(x, y - 10.0, if x > 440.0 { "end" } else { "start" }, &label));
    svg(1000.0, 394.0, "Memory through one training step", body)
}

fn bars(report: &MemoryReport) -> String {
    let layers = report.layers.iter().filter(|layer| layer.total_bytes() > 0);
    let layers = layers.map(|layer| {
        (format!("{} {}", layer.name, layer.kind), by_role(layer).into_iter().zip(COLOURS).zip(ROLES).collect())
    });
    let others = report.other.iter().filter(|row| row.bytes > 0);
    let rows: Vec<(String, Vec<_>)> =
        layers.chain(others.map(|row| (row.name.clone(), vec![((row.bytes, GREYS[1]), "shared")]))).collect();
    let total = |parts: &[((usize, &str), &str)]| parts.iter().map(|((bytes, _), _)| bytes).sum::<usize>();
    let scale = 660.0 / rows.iter().map(|(_, parts)| total(parts)).max().unwrap_or(1) as f64;
    let mut body: String =
        (0..ROLES.len()).map(|role| legend(250.0 + 110.0 * role as f64, 14.0, COLOURS[role], ROLES[role])).collect();
    for (index, (name, parts)) in rows.iter().enumerate() {
        let mut x = 250.0;
        let y = 28.0 + 20.0 * index as f64;
        for &((bytes, colour), role) in parts.iter().filter(|((bytes, _), _)| *bytes > 0) {
            body += &rectangle([x, y, bytes as f64 * scale, 15.0], colour, &format!("{role}: {}", Bytes(bytes)));
            x += bytes as f64 * scale;
        }
        body += &(text(242.0, y + 12.0, "end", name)
            + &text(x + 6.0, y + 12.0, "start", &Bytes(total(parts)).to_string())
            + "\n");
    }
    svg(1000.0, 32.0 + 20.0 * rows.len() as f64, "Memory held at the peak", body)
}
