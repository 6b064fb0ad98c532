//! `tare plan`, and `tare bench`, which runs the plan that has no data.

use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use serde_json::{Value, json};
use tare::{Architecture, MemoryReport, MemoryRow, Model, Ranks};
use tare_nn::Inspect;

use super::options::{Hardware, Learning, count};
use super::output::{memory_table, note, say};
use super::recipe::Recipe;
use super::start::{self, Choice};
use super::together::Together;
use super::{Outcome, memory, report};

#[derive(Args)]
pub struct Plan {
    /// The samples in a step, or a list such as 20,100 to show side by side
    #[arg(long, value_name = "N", default_value = "100", value_delimiter = ',', value_parser = count)]
    batch_size: Vec<usize>,
    /// Plan `tare train` on the bundled MNIST sample. With no data at all, the plan is that of `tare bench`
    #[arg(long, conflicts_with_all = ["data", "download"])]
    sample: bool,
    /// Give the memory of each of this many ranks under --distributed. This needs no MPI
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count)]
    ranks: usize,
    /// Also write the plan as a web page, with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    recipe: Recipe,
}

impl Plan {
    /// The plans of `tare train`.
    fn of_training(&self, ranks: &Ranks) -> Outcome<(Vec<MemoryReport>, Learning)> {
        let recipe = Recipe { batch_size: self.batch_size[0], ..self.recipe.clone() };
        let choice = Choice::new(&recipe)?;
        let device = recipe.hardware.choose()?;
        // Only decoding tells which images would be left out, what their mean is, and which a model has held out.
        let lazy = !recipe.data.reading.skip_damaged && !recipe.data.standardize && recipe.course.init.is_none();
        let data = recipe.data.open(choice.loader(), recipe.learning.seed, lazy)?;
        data.notes().iter().for_each(note);
        let run = choice.fit(recipe, data, device, ranks)?;
        let model = run.model(false)?;
        note(run.data.summary(&model)?);
        let plan = |&size: &usize| run.trainer(&model)?.batch_size(size).plan(&run.data);
        Ok((self.batch_size.iter().map(plan).collect::<Result<_, _>>()?, run.recipe.learning))
    }

    /// The plans of `tare bench`.
    fn of_timing(&self, ranks: &Ranks) -> Outcome<(Vec<MemoryReport>, Learning)> {
        let Recipe { mut learning, hardware, .. } = self.recipe.clone();
        let (architecture, model) = model_to_time(&mut learning)?;
        let device = hardware.choose()?;
        let plan = |&size: &usize| {
            let trainer = learning.trainer(&model, &hardware, device, ranks).batch_size(size);
            trainer.plan_benchmark(architecture.input_shape(), architecture.outputs()?)
        };
        Ok((self.batch_size.iter().map(plan).collect::<Result<_, _>>()?, learning))
    }

    pub fn run(self, json: bool) -> Outcome {
        let has_data = self.sample || self.recipe.data.download || self.recipe.data.data.is_some();
        let ranks = &Ranks::for_planning(self.ranks)?;
        let (reports, learning) = if has_data { self.of_training(ranks)? } else { self.of_timing(ranks)? };
        let reports: Vec<_> = reports.into_iter().map(|report| learning.label(report)).collect();
        if !has_data && !json {
            note("With no data, this is the plan of `tare bench`. For that of `tare train`, add --data or --sample");
        }
        if let Some(path) = &self.html {
            let sections: String = reports.iter().map(memory::section).collect();
            report::write_page(path, &format!("Memory of {}", learning.name()), &sections)?;
        }
        let lines = || reports.iter().map(|report| plan_line(report).to_string()).collect::<Vec<_>>().join("\n");
        say(if json { lines() } else { memory_table(&reports) })?;
        Ok(())
    }
}

/// It also settles the options.
fn model_to_time(learning: &mut Learning) -> Outcome<(Architecture, Model)> {
    learning.settle(true)?;
    let architecture = start::architecture(learning.name())?;
    learning.build(&architecture).map(|model| (architecture, model))
}

fn rows(rows: &[MemoryRow]) -> Value {
    rows.iter().map(|row| json!({ "name": row.name, "bytes": row.bytes })).collect()
}

fn plan_line(report: &MemoryReport) -> Value {
    let layers = report.layers.iter().map(|layer| {
        json!({
            "name": layer.name,
            "type": layer.kind,
            "fused_into": layer.fused_into,
            "output_shape": layer.output_shape,
            "parameter_bytes": layer.parameter_bytes,
            "gradient_bytes": layer.gradient_bytes,
            "optimizer_bytes": layer.optimizer_bytes,
            "activation_bytes": layer.activation_bytes,
            "workspace_bytes": layer.workspace_bytes,
            "saved_for_backward": layer.saved_for_backward,
        })
    });
    json!({
        "batch_size": report.batch_size,
        "micro_batch_size": report.micro_batch_size,
        "largest_batch_size": report.largest_batch_size,
        "peak_bytes": report.peak_bytes,
        "peak_at": report.timeline.get(report.peak_moment).map(|moment| &moment.name),
        "layers": layers.collect::<Value>(),
        "other": rows(&report.other),
        "host": rows(&report.host),
        "notes": report.notes,
    })
}

/// `line` with the keys that `train` and `bench` share.
pub fn with_memory(mut line: Value, report: &MemoryReport) -> Value {
    line["batch_size"] = json!(report.batch_size);
    line["micro_batch_size"] = json!(report.micro_batch_size);
    line["predicted_peak_bytes"] = json!(report.peak_bytes);
    line["host"] = rows(&report.host);
    if let Some(measured) = &report.measured {
        line["measured_peak_bytes"] = json!(measured.peak_bytes);
        line["allocations_after_first_step"] = json!(measured.allocations_after_first_step);
        line["driver"] = rows(&measured.driver);
    }
    line
}

#[derive(Args)]
pub struct Bench {
    /// The samples in a step
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count)]
    batch_size: usize,
    /// Time about this many steps at most [default: as many as give a steady median]
    #[arg(long, value_name = "N", value_parser = count)]
    steps: Option<usize>,
    #[command(flatten)]
    pub together: Together,
    #[command(flatten)]
    learning: Learning,
    #[command(flatten)]
    hardware: Hardware,
}

impl Bench {
    pub fn run(mut self, started: Instant, ranks: &Ranks, json: bool) -> Outcome {
        let (architecture, model) = model_to_time(&mut self.learning)?;
        let device = self.hardware.choose_among(ranks)?;
        let trainer = self.learning.trainer(&model, &self.hardware, device, ranks);
        let trainer = trainer.batch_size(self.batch_size).max_steps(self.steps.unwrap_or(usize::MAX));
        let timed = trainer.benchmark(architecture.input_shape(), architecture.outputs()?)?;
        let step_ms = timed.step_ms;
        let first_step_s = (timed.first_step - started).as_secs_f64();
        let rate = 1e3 * self.batch_size as f64 / step_ms;
        if json {
            timed.report.notes.iter().for_each(note);
            let line = json!({
                "model": self.learning.name(),
                "device": device.to_string(),
                "precision": self.hardware.arithmetic(device).to_string(),
                "ranks": ranks.count(),
                "step_ms": step_ms,
                "samples_per_second": rate,
                "first_step_s": first_step_s,
            });
            say(with_memory(line, &timed.report))?;
        } else {
            say(memory_table(&[self.learning.label(timed.report)]))?;
            let place = self.hardware.describe(device, ranks);
            say(format!("\nMedian step: {step_ms:.3} ms, or {rate:.0} samples a second, on {place}"))?;
            say(format!("First step:  {first_step_s:.2} s after the program started"))?;
        }
        Ok(())
    }
}
