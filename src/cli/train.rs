//! `tare train`.

use std::path::{Path, PathBuf};

use clap::{ArgMatches, Args};
use serde_json::json;
use tare::{ErrorKind, Evaluation, Ranks, Trained, TrainingState};
use tare_nn::Inspect;

use super::evaluate::{by_class, by_class_json, one_answer};
use super::folder::{Folder, MODEL, REPORT, Saver};
use super::narrate::{follow, stop_on_signals};
use super::options::count;
use super::output::{memory_table, note, percent, printable, quoted, say};
use super::plan::with_memory;
use super::progress::Status;
use super::recipe::Recipe;
use super::run::Run;
use super::start::Choice;
use super::together::{self, Together};
use super::{Failure, Outcome, report, resume};

/// The classes whose accuracy a run prints as it ends.
const SHOWN_CLASSES: usize = 12;

#[derive(Args)]
pub struct Train {
    /// The run folder [default: a new one under runs/]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Go on from the checkpoint in --out. Its options hold, except --epochs, --steps and --patience
    #[arg(long, requires = "out")]
    resume: bool,
    /// Replace the run that is in --out
    #[arg(long, requires = "out", conflicts_with = "resume")]
    overwrite: bool,
    #[command(flatten)]
    pub together: Together,
    /// The samples in a step
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count)]
    batch_size: usize,
    #[command(flatten)]
    recipe: Recipe,
}

impl Train {
    /// Only the first rank has a folder.
    pub fn run(self, given: &ArgMatches, ranks: &Ranks, json: bool) -> Outcome {
        let mut recipe = Recipe { batch_size: self.batch_size, ..self.recipe };
        together::agree_on_options(ranks, &recipe, self.resume)?;
        if let Some(out) = self.out.as_ref().filter(|_| self.resume) {
            let folder = Folder::resumed(out, ranks.is_first())?;
            let (run, state) = resume::run(out, recipe, given, ranks)?;
            return run.train(folder, Some(state), json);
        }
        let choice = Choice::new(&recipe)?;
        let named = self.out.filter(|_| ranks.is_first()).map(|out| Folder::named(&out, self.overwrite)).transpose()?;
        let (device, data) = recipe.open(choice.loader(), ranks)?;
        let run = choice.fit(recipe, data, device, ranks)?;
        let folder = || named.map_or_else(|| Folder::numbered(run.recipe.learning.name()), Ok);
        run.train(ranks.is_first().then(folder).transpose()?, None, json)
    }
}

impl Run {
    fn train(&self, folder: Option<Folder>, earlier: Option<TrainingState>, json: bool) -> Outcome {
        let source = match &self.recipe.data.data {
            Some(path) => path.display().to_string(),
            None => if self.recipe.data.download { "MNIST" } else { "the bundled MNIST sample" }.into(),
        };
        let title = format!("{} on {source}", self.recipe.learning.name());
        let model = self.model(earlier.is_none())?;
        let status = Status::new();
        let resumed_at = earlier.as_ref().map(TrainingState::steps);
        let trainer = self.trainer(&model)?;
        let trainer = if let Some(state) = earlier { trainer.resume(state) } else { trainer };
        let epochs = self.recipe.course.epochs.unwrap_or_default();
        let Some(folder) = &folder else {
            let trained = trainer.stop_flag(stop_on_signals()).fit(&self.data, epochs)?;
            return if trained.interrupted { Err(Failure::Interrupted) } else { Ok(()) };
        };
        let summary = self.data.summary(&model)?;
        let mut saver = Saver::start(folder, self)?;
        let opening = format!("Training {title}: {}\n{summary}", report::counts(&self.data));
        let trainer = follow(trainer, self, opening, &status, json).stop_flag(stop_on_signals());
        let trained = trainer.on_save(|state, is_last| saver.save(&model, state, is_last)).fit(&self.data, epochs);
        status.clear();
        // The page is made while the last checkpoint is being written.
        let finished = trained.and_then(|mut trained| {
            trained.report = self.recipe.learning.label(trained.report);
            let evaluation = trained.evaluation(&self.data)?;
            Ok((report::page(self, &trained, evaluation.as_ref(), &summary), trained, evaluation))
        });
        let kept = match saver.finish()?.or(resumed_at) {
            Some(steps) => format!("The last good checkpoint, of step {steps}, is kept in {}", folder.path.display()),
            None => "No epoch had ended, so no file was written".into(),
        };
        let (page, trained, evaluation) = finished.map_err(|error| match error.kind() {
            ErrorKind::Diverged => Failure::Failed(format!("{error}\n{kept}")),
            _ => error.into(),
        })?;
        self.explain_ending(&trained, resumed_at);
        report::write_page(&folder.path.join(REPORT), &title, &page)?;
        self.conclude(&trained, evaluation.as_ref(), &folder.path, json)
    }

    fn explain_ending(&self, trained: &Trained, resumed_at: Option<usize>) {
        let course = &self.recipe.course;
        let last = trained.history().last().map_or(0, |epoch| epoch.number);
        let best = trained.state.best_epoch().map_or(last, |epoch| epoch.number);
        if course.patience.is_some_and(|patience| last - best >= patience) && Some(last) < course.epochs {
            note(format!("Stopped early after epoch {last}: none has been better than epoch {best}"));
        } else if resumed_at == Some(trained.steps()) {
            note("There was nothing left to train: give more --epochs or --steps to go further");
        }
        if course.keep_best {
            note(format!("The model is that of epoch {best}. The test samples chose it, so they flatter it a little"));
        }
    }

    fn conclude(&self, trained: &Trained, evaluation: Option<&Evaluation>, folder: &Path, json: bool) -> Outcome {
        let steps = trained.steps();
        let accuracy = trained.test.and_then(|test| test.accuracy);
        evaluation.and_then(one_answer).into_iter().for_each(note);
        if json {
            let line = json!({
                "steps": steps,
                "train_samples": self.data.train_len(),
                "test_samples": self.data.test_len(),
                "classes": self.data.classes(),
                "train_loss": trained.history().last().map(|epoch| epoch.train.loss),
                "test_accuracy": accuracy,
                "by_class": evaluation.map(by_class_json),
                "best_epoch": trained.state.best_epoch().map(|epoch| epoch.number),
                "device": self.device.to_string(),
                "ranks": self.ranks.count(),
                "interrupted": trained.interrupted,
                "out": folder.to_string_lossy(),
            });
            say(with_memory(line, &trained.report))?;
        } else if !trained.interrupted {
            let tested = accuracy.map(percent).unwrap_or("unknown, with no --test-data or --hold-out,".into());
            let [model, report] = [MODEL, REPORT].map(|name| printable(&folder.join(name).to_string_lossy()));
            let table = memory_table(std::slice::from_ref(&trained.report));
            let classes = evaluation.map(|evaluation| by_class(evaluation, SHOWN_CLASSES) + "\n\n").unwrap_or_default();
            say(format!("\n{table}\n\n{classes}Test accuracy {tested} after {steps} steps"))?;
            say(format!("Model:  {model}\nReport: {report}"))?;
        }
        if trained.interrupted {
            let command = match self.ranks.count() {
                1 => "tare train".into(),
                count => format!("mpirun -n {count} tare train --distributed"),
            };
            let folder = folder.to_string_lossy();
            // After a space, a name that starts with a dash would be taken for an option.
            let out = format!("--out{}{}", if folder.starts_with('-') { '=' } else { ' ' }, quoted(&folder));
            note(format!("Stopped and saved after step {steps}. To go on: {command} --resume {out}"));
            return Err(Failure::Interrupted);
        }
        Ok(())
    }
}
