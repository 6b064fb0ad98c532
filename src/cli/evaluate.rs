//! `tare evaluate`, and the accuracy by class that `tare train` ends with too.

use std::cmp::Reverse;
use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use tare::{ClassScore, Evaluation};

use super::output::{aligned, note, percent, say};
use super::trained::Inference;
use super::{Failure, Outcome};

/// With more classes than this, the confusion matrix gives way to a list of the commonest mistakes.
pub const MATRIX_CLASSES: usize = 24;

#[derive(Args)]
#[command(group = clap::ArgGroup::new("samples").args(["path", "data"]).required(true))]
pub struct Evaluate {
    /// Labelled samples, in any form that `tare train` reads. Of data with a test split, that is taken
    #[arg(value_name = "DATA")]
    path: Option<PathBuf>,
    /// The same as DATA
    #[arg(long, value_name = "PATH")]
    data: Option<PathBuf>,
    /// Take only the samples that the model's training held out
    #[arg(long)]
    held_out: bool,
    #[command(flatten)]
    inference: Inference,
}

impl Evaluate {
    pub fn run(self, json: bool) -> Outcome {
        let (model, predictor, mut loader) = self.inference.open()?;
        if self.held_out {
            let unrecorded = Failure::WrongCall("--held-out: this model has no record of holding samples out".into());
            loader = loader.hold_out(model.description().held_out().ok_or(unrecorded)?);
        }
        let data = loader.open(self.path.or(self.data).unwrap_or_default())?;
        let has_samples = !self.held_out || data.test_len() > 0;
        require!(has_samples, Failed, "none of these samples is among those that training held out");
        data.notes().iter().for_each(note);
        note(data.summary(&model)?);

        let evaluation = predictor.classify(&data)?;
        one_answer(&evaluation).into_iter().for_each(note);
        let samples = evaluation.answers().len();
        if json {
            let classes = evaluation.classes();
            let cell = |((label, guess), count): ((usize, usize), usize)| {
                let (class, answer) = (&classes[label], &classes[guess]);
                json!({ "class": class, "answer": answer, "samples": count })
            };
            say(json!({
                "samples": samples,
                "accuracy": evaluation.accuracy(),
                "loss": evaluation.loss(),
                "classes": classes,
                "by_class": by_class_json(&evaluation),
                "confusion": evaluation.confusion().into_iter().map(cell).collect::<Value>(),
            }))?;
        } else {
            let accuracy = percent(evaluation.accuracy());
            let total = format!("Accuracy {accuracy} on {samples} samples; loss {:.4}", evaluation.loss());
            say(format!("{}\n\n{}\n\n{total}", by_class(&evaluation, usize::MAX), confusion(&evaluation)))?;
        }
        Ok(())
    }
}

/// A warning if every sample gets the same answer, though their classes differ.
pub fn one_answer(evaluation: &Evaluation) -> Option<String> {
    let all = evaluation.answers().len();
    let only =
        evaluation.by_class().into_iter().find(|score| score.guessed == all && score.samples < all && all > 1)?;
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
    aligned(&[&heading, "samples", "right", "accuracy"], scores.iter().map(row))
}

/// Rows of a true class, the answer and the count, for the commonest mistakes.
pub fn commonest_mistakes(evaluation: &Evaluation) -> impl Iterator<Item = Vec<String>> {
    let mut pairs: Vec<_> = evaluation.confusion().into_iter().filter(|((label, guess), _)| label != guess).collect();
    pairs.sort_by_key(|&(_, count)| Reverse(count));
    let classes = evaluation.classes();
    pairs.truncate(15);
    pairs.into_iter().map(|((label, guess), n)| vec![classes[label].clone(), classes[guess].clone(), n.to_string()])
}

fn confusion(evaluation: &Evaluation) -> String {
    let scores = evaluation.by_class();
    if scores.len() > MATRIX_CLASSES {
        let table = aligned(&["true class", "answer", "samples"], commonest_mistakes(evaluation));
        return format!("The commonest mistakes; --json has the whole confusion matrix\n{table}");
    }
    let counts = evaluation.confusion();
    let name = |score: &ClassScore| evaluation.classes()[score.class].as_str();
    let row = |truth: &ClassScore| {
        let count = |answer: &ClassScore| counts.get(&(truth.class, answer.class)).unwrap_or(&0).to_string();
        std::iter::once(name(truth).into()).chain(scores.iter().map(count)).collect()
    };
    let headings: Vec<_> = std::iter::once("").chain(scores.iter().map(name)).collect();
    let table = aligned(&headings, scores.iter().filter(|score| score.samples > 0).map(row));
    format!("Confusion matrix: a row is the true class, and a column the model's answer\n{table}")
}
