//! `tare evaluate`, and the accuracy by class that `tare train` ends with too.

use std::cmp::Reverse;
use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use tare::{ClassScore, Evaluation, Loader};

use super::options::{Hardware, Reading, count};
use super::output::{aligned, note, percent, say, telling_memory};
use super::trained::Checkpoint;
use super::{Failure, Outcome};

/// With more classes than this, the confusion matrix gives way to a list of the commonest mistakes.
pub const MATRIX_CLASSES: usize = 24;

#[derive(Args)]
#[command(group = clap::ArgGroup::new("samples").args(["path", "data"]).required(true))]
pub struct Evaluate {
    #[command(flatten)]
    checkpoint: Checkpoint,
    /// Labelled samples, in any form that `tare train` reads. Of data with a test split, that is taken
    #[arg(value_name = "DATA")]
    path: Option<PathBuf>,
    /// The same as DATA
    #[arg(long, value_name = "PATH")]
    data: Option<PathBuf>,
    /// Take only the samples that the model's training held out
    #[arg(long)]
    held_out: bool,
    /// The samples to work on at once
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count)]
    batch_size: usize,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    hardware: Hardware,
}

impl Evaluate {
    pub fn run(self, json: bool) -> Outcome {
        let (model, _) = self.checkpoint.open()?;
        let mut loader = self.reading.apply(Loader::for_model(&model)?);
        if self.held_out {
            let unrecorded =
                || Failure::WrongCall("--held-out: this model has no record of holding samples out".into());
            loader = loader.hold_out(model.description().held_out().ok_or_else(unrecorded)?);
        }
        let predictor = telling_memory(self.hardware.predictor(&model, self.batch_size)?);
        let data = loader.open(self.path.or(self.data).unwrap_or_default())?;
        if self.held_out && data.test_len() == 0 {
            return Err(Failure::Failed("none of these samples is among those that training held out".into()));
        }
        data.notes().iter().for_each(note);
        note(data.summary(&model)?);

        let evaluation = predictor.classify(&data)?;
        one_answer(&evaluation).into_iter().for_each(note);
        let samples = evaluation.answers().len();
        if json {
            let cell = |((label, guess), count): ((usize, usize), usize)| json!({ "class": evaluation.classes()[label], "answer": evaluation.classes()[guess], "samples": count });
            say(json!({
                "samples": samples,
                "accuracy": evaluation.accuracy(),
                "loss": evaluation.loss(),
                "classes": evaluation.classes(),
                "by_class": by_class_json(&evaluation),
                "confusion": evaluation.confusion().into_iter().map(cell).collect::<Value>(),
            }))?;
        } else {
            let total = format!(
                "Accuracy {} on {samples} samples; loss {:.4}",
                percent(evaluation.accuracy()),
                evaluation.loss()
            );
            say(format!("{}\n\n{}\n\n{total}", by_class(&evaluation, usize::MAX), confusion(&evaluation)))?;
        }
        Ok(())
    }
}

/// A warning if every sample gets the same answer, though their classes differ.
pub fn one_answer(evaluation: &Evaluation) -> Option<String> {
    let scores = evaluation.by_class();
    let only = scores.iter().find(|score| {
        score.guessed == evaluation.answers().len() && score.samples < score.guessed && score.guessed > 1
    })?;
    Some(format!("warning: the model answers '{}' for every sample", evaluation.classes()[only.class]))
}

pub fn by_class_json(evaluation: &Evaluation) -> Value {
    let line = |score: &ClassScore| {
        json!({
            "class": evaluation.classes()[score.class],
            "samples": score.samples,
            "right": score.right,
            "answers": score.guessed,
            "accuracy": score.accuracy(),
        })
    };
    evaluation.by_class().iter().map(line).collect()
}

/// A table of the classes that have samples: all of them in order, or else the `most` that fare worst.
pub fn by_class(evaluation: &Evaluation, most: usize) -> String {
    let mut scores = evaluation.by_class();
    scores.retain(|score| score.samples > 0);
    let mut heading = "class".to_owned();
    if scores.len() > most {
        heading = format!("the worst {most} of {} classes", scores.len());
        scores.sort_by(|a, b| (a.right * b.samples).cmp(&(b.right * a.samples)));
        scores.truncate(most);
    }
    let row = |score: &ClassScore| {
        let accuracy = score.accuracy().map(percent).unwrap_or_default();
        vec![evaluation.classes()[score.class].clone(), score.samples.to_string(), score.right.to_string(), accuracy]
    };
    let headings = vec![heading, "samples".into(), "right".into(), "accuracy".into()];
    aligned(std::iter::once(headings).chain(scores.iter().map(row)).collect())
}

/// Rows of a true class, the answer and the count, for the commonest mistakes.
pub fn commonest_mistakes(evaluation: &Evaluation) -> impl Iterator<Item = Vec<String>> {
    let mut pairs: Vec<_> = evaluation.confusion().into_iter().filter(|((label, guess), _)| label != guess).collect();
    pairs.sort_by_key(|&(_, count)| Reverse(count));
    let classes = evaluation.classes();
    pairs
        .into_iter()
        .take(15)
        .map(|((label, guess), count)| vec![classes[label].clone(), classes[guess].clone(), count.to_string()])
}

fn confusion(evaluation: &Evaluation) -> String {
    let scores = evaluation.by_class();
    if scores.len() > MATRIX_CLASSES {
        let headings = ["true class", "answer", "samples"].map(String::from).to_vec();
        let table = aligned(std::iter::once(headings).chain(commonest_mistakes(evaluation)).collect());
        return format!("The commonest mistakes; --json has the whole confusion matrix\n{table}");
    }
    let counts = evaluation.confusion();
    let name = |score: &ClassScore| evaluation.classes()[score.class].clone();
    let row = |truth: &ClassScore| {
        let count = |answer: &ClassScore| counts.get(&(truth.class, answer.class)).unwrap_or(&0).to_string();
        std::iter::once(name(truth)).chain(scores.iter().map(count)).collect()
    };
    let headings = std::iter::once(String::new()).chain(scores.iter().map(name)).collect();
    let table =
        aligned(std::iter::once(headings).chain(scores.iter().filter(|score| score.samples > 0).map(row)).collect());
    format!("Confusion matrix: a row is the true class, and a column the model's answer\n{table}")
}
