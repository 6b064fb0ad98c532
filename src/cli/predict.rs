//! `tare predict`.

use std::ops::ControlFlow;
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use tare::{Error, Inputs, Loader, Result};

use super::options::{Hardware, Reading, count};
use super::output::{note, percent, printable, say, telling_memory};
use super::trained::Checkpoint;
use super::{Failure, Outcome};

#[derive(Args)]
pub struct Predict {
    #[command(flatten)]
    checkpoint: Checkpoint,
    /// Images, folders of images, or IDX, CIFAR-10, .csv, .npy or .npz files
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<PathBuf>,
    /// The samples to work on at once
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count)]
    batch_size: usize,
    /// Print CSV: each sample's name, its class, and the probability of every class
    #[arg(long, help_heading = "Output")]
    csv: bool,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    hardware: Hardware,
}

#[derive(Serialize)]
struct Line<'a> {
    input: &'a str,
    class: &'a str,
    probabilities: Vec<f32>,
    logits: &'a [f32],
}

/// How the answers are printed.
enum Style {
    Json,
    Csv,
    Columns { input: usize, class: usize },
}

impl Predict {
    pub fn run(self, json: bool) -> Outcome {
        if json && self.csv {
            return Err(Failure::WrongCall("--csv and --json cannot be used together".into()));
        }
        let (model, architecture) = self.checkpoint.open()?;
        let predictor = telling_memory(self.hardware.predictor(&model, self.batch_size)?);
        let inputs = self.reading.apply(Loader::for_model(&model)?).inputs(&self.inputs)?;
        inputs.notes().iter().for_each(note);
        // A model may have more outputs than its data had classes.
        let mut classes = model.classes().to_vec();
        classes.extend((classes.len()..architecture.outputs()?).map(|class| class.to_string()));

        let style = if json {
            Style::Json
        } else if self.csv {
            Style::Csv
        } else {
            Style::columns(&inputs, &classes)
        };
        let mut header = Some(style.header(&classes)?);
        predictor.predict_each(&inputs, |input, logits| {
            let line = style.line(input, logits, &classes)?;
            let is_read = say(header.take().unwrap_or_default() + &line)?;
            Ok(if is_read { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        Ok(())
    }
}

impl Style {
    fn columns(inputs: &Inputs, classes: &[String]) -> Self {
        Self::Columns {
            input: widest(inputs.names().chain(["input".into()])),
            class: widest(classes.iter().cloned().chain(["class".into()])),
        }
    }

    fn header(&self, classes: &[String]) -> Result<String> {
        Ok(match *self {
            Self::Json => String::new(),
            Self::Csv => {
                let each = classes.iter().map(|class| format!("p({class})"));
                record(["input", "class", "probability"].map(String::from).into_iter().chain(each))? + "\n"
            }
            Self::Columns { input, class } => format!("{:input$}  {:class$}  probability  second\n", "input", "class"),
        })
    }

    fn line(&self, input: &str, logits: &[f32], classes: &[String]) -> Result<String> {
        if !logits.iter().all(|logit| logit.is_finite()) {
            let problem = "the model's outputs are not finite; its values may be far beyond those of training";
            return Err(Error::new(tare::ErrorKind::Data, format!("{input}: {problem}")));
        }
        let probabilities = softmax(logits);
        let highest = |except: Option<usize>| {
            let classes = (0..logits.len()).filter(|&class| Some(class) != except);
            classes.min_by(|&a, &b| logits[b].total_cmp(&logits[a]))
        };
        let best = highest(None).unwrap_or(0);
        Ok(match *self {
            Self::Json => {
                serde_json::to_string(&Line { input, class: &classes[best], probabilities, logits }).unwrap_or_default()
            }
            Self::Csv => {
                let numbers =
                    std::iter::once(&probabilities[best]).chain(&probabilities).map(|share| format!("{share:.6}"));
                record([input.into(), classes[best].clone()].into_iter().chain(numbers))?
            }
            Self::Columns { input: left, class: middle } => {
                let name = |class: usize| printable(&classes[class]);
                let chance = |class: usize| percent(probabilities[class].into());
                let second = highest(Some(best)).map(|class| format!("  {} ({})", name(class), chance(class)));
                format!(
                    "{:left$}  {:middle$}  {:>11}{}",
                    printable(input),
                    name(best),
                    chance(best),
                    second.unwrap_or_default()
                )
            }
        })
    }
}

/// One line of CSV, without its end. A cell that a spreadsheet would run as a formula gets an apostrophe before it.
fn record(cells: impl Iterator<Item = String>) -> Result<String> {
    let inert = |cell: String| {
        let cell = printable(&cell);
        let is_number = cell.parse::<f64>().is_ok_and(f64::is_finite);
        if cell.trim_start().starts_with(['=', '+', '-', '@']) && !is_number { format!("'{cell}") } else { cell }
    };
    let mut line = Vec::new();
    let mut writer = csv::Writer::from_writer(&mut line);
    writer.write_record(cells.map(inert)).map_err(|cause| Error::io("standard output", cause))?;
    drop(writer);
    Ok(String::from_utf8_lossy(&line).trim_end_matches('\n').into())
}

fn widest(names: impl Iterator<Item = String>) -> usize {
    // A few very long names may stick out, rather than pushing every row off the screen.
    names.map(|name| printable(&name).chars().count()).max().unwrap_or(0).min(100)
}

fn softmax(logits: &[f32]) -> Vec<f32> {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let weights = logits.iter().map(|&logit| f64::from(logit - largest).exp());
    let sum: f64 = weights.clone().sum();
    weights.map(|weight| (weight / sum) as f32).collect()
}
