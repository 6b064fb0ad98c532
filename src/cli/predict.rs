//! `tare predict`.

use std::ops::ControlFlow;
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use tare::{Architecture, Error, Result};
use tare_core::ensure;

use super::Outcome;
use super::output::{note, percent, printable, say, widest};
use super::trained::Inference;

#[derive(Args)]
pub struct Predict {
    /// Images, folders of images, or IDX, CIFAR-10, .csv, .npy or .npz files
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<PathBuf>,
    /// Print CSV: each sample's name, its class, and the probability of every class
    #[arg(long, help_heading = "Output")]
    csv: bool,
    #[command(flatten)]
    inference: Inference,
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
        require!(!json || !self.csv, WrongCall, "--csv and --json cannot be used together");
        let (model, predictor, loader) = self.inference.open()?;
        let inputs = loader.inputs(&self.inputs)?;
        inputs.notes().iter().for_each(note);
        // A model may have more outputs than its data had classes.
        let outputs = model.architecture().map_or(Ok(0), Architecture::outputs)?;
        let mut classes = model.classes().to_vec();
        classes.extend((classes.len()..outputs).map(|class| class.to_string()));

        let (style, mut header) = if json {
            (Style::Json, String::new())
        } else if self.csv {
            let each = classes.iter().map(|class| format!("p({class})"));
            (Style::Csv, record(["input", "class", "probability"].map(String::from).into_iter().chain(each))? + "\n")
        } else {
            let input = widest(inputs.names()).max("input".len());
            let class = widest(classes.iter()).max("class".len());
            (Style::Columns { input, class }, format!("{:input$}  {:class$}  probability  second\n", "input", "class"))
        };
        predictor.predict_each(&inputs, |input, logits| {
            let is_read = say(std::mem::take(&mut header) + &style.line(input, logits, &classes)?)?;
            Ok(if is_read { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        Ok(())
    }
}

impl Style {
    fn line(&self, input: &str, logits: &[f32], classes: &[String]) -> Result<String> {
        let problem = "the model's outputs are not finite; its values may be far beyond those of training";
        ensure!(logits.iter().all(|logit| logit.is_finite()), Data, "{input}: {problem}");
        let probabilities = softmax(logits);
        let highest = |except: Option<usize>| {
            let classes = (0..logits.len()).filter(|&class| Some(class) != except);
            classes.min_by(|&a, &b| logits[b].total_cmp(&logits[a]))
        };
        let best = highest(None).unwrap_or(0);
        let class = &classes[best];
        match *self {
            Self::Json => Ok(serde_json::to_string(&Line { input, class, probabilities, logits }).unwrap_or_default()),
            Self::Csv => {
                let shares = std::iter::once(&probabilities[best]).chain(&probabilities);
                record([input.into(), class.clone()].into_iter().chain(shares.map(|share| format!("{share:.6}"))))
            }
            Self::Columns { input: left, class: middle } => {
                let name = |class: usize| printable(&classes[class]);
                let chance = |class: usize| percent(probabilities[class].into());
                let first = format!("{:left$}  {:middle$}  {:>11}", printable(input), name(best), chance(best));
                let second = highest(Some(best)).map(|class| format!("  {} ({})", name(class), chance(class)));
                Ok(first + &second.unwrap_or_default())
            }
        }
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

fn softmax(logits: &[f32]) -> Vec<f32> {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let weights = logits.iter().map(|&logit| f64::from(logit - largest).exp());
    let sum: f64 = weights.clone().sum();
    weights.map(|weight| (weight / sum) as f32).collect()
}
