//! `tare train`.

use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{ArgMatches, Args};
use serde_json::json;
use tare::{Architecture, Dataset, Device, ErrorKind, Evaluation, Loader, Model, Ranks, Trained, TrainingState};
use tare_nn::Inspect;

use super::evaluate::{by_class, by_class_json, one_answer};
use super::folder::{Folder, MODEL, REPORT, Saver, Stored};
use super::narrate::{Narrator, stop_on_signals};
use super::output::{memory_table, note, percent, printable, quoted, say};
use super::plan::with_memory;
use super::progress::Status;
use super::recipe::Recipe;
use super::start::{self, Choice, Origin};
use super::together::{self, Together};
use super::{Failure, Outcome, report};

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
    together: Together,
    #[command(flatten)]
    recipe: Recipe,
}

/// A run that is about to start or to go on.
struct Run {
    /// Only the first rank has one.
    folder: Option<Folder>,
    recipe: Recipe,
    architecture: Architecture,
    origin: Origin,
    device: Device,
    data: Dataset,
    earlier: Option<TrainingState>,
}

impl Train {
    pub fn run(self, given: &ArgMatches, ranks: &Ranks, json: bool) -> Outcome {
        together::agree_on_options(ranks, &self.recipe, self.resume)?;
        let Self { out, together, recipe, .. } = self;
        let run = match out {
            Some(out) if self.resume => Run::resume(out, recipe, given, together, ranks)?,
            out => Run::start(out, self.overwrite, recipe, together, ranks)?,
        };
        run.train(ranks, json)
    }
}

/// Opens the device and reads the data at the same time: on a GPU, each can take as long as the training.
fn open(recipe: &mut Recipe, loader: Loader, together: Together, ranks: &Ranks) -> Outcome<(Device, Dataset)> {
    let source = recipe.data.clone();
    let seed = recipe.learning.seed;
    let reader = std::thread::spawn(move || source.open(loader, seed, false));
    let device = together.device(&recipe.hardware, ranks)?;
    // The same bits come only from the same device and thread count, so what was chosen is stored.
    recipe.hardware.device = device.to_string();
    recipe.hardware.threads.get_or_insert(tare_core::ranks::threads(ranks) as u16);
    device.open()?;
    let data = reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    data.notes().iter().for_each(note);
    Ok((device, data))
}

impl Run {
    fn start(
        out: Option<PathBuf>,
        overwrite: bool,
        mut recipe: Recipe,
        together: Together,
        ranks: &Ranks,
    ) -> Outcome<Self> {
        // A wrong call is told before any data is read, though the defaults wait for the data.
        recipe.learning.clone().settle(false)?;
        let choice = Choice::new(&recipe.learning, &recipe.course)?;
        let named = out.filter(|_| ranks.is_first()).map(|out| Folder::named(&out, overwrite)).transpose()?;
        let (device, data) = open(&mut recipe, choice.loader(), together, ranks)?;
        let (architecture, origin) = choice.fit(&data, &mut recipe)?;
        let folder = || named.map_or_else(|| Folder::numbered(recipe.learning.name()), Ok);
        let folder = ranks.is_first().then(folder).transpose()?;
        Ok(Self { folder, recipe, architecture, origin, device, data, earlier: None })
    }

    fn resume(out: PathBuf, asked: Recipe, given: &ArgMatches, together: Together, ranks: &Ranks) -> Outcome<Self> {
        let (folder, stored) = Stored::read(&out, ranks.is_first())?;
        let is_given = |name: &str| given.value_source(name) == Some(ValueSource::CommandLine);
        let other_model = asked.learning.model.clone();
        let mut recipe = asked.resumed(given, stored.recipe.clone(), stored.ranks != ranks.count())?;
        let loader = stored.origin.loader(stored.architecture.input_shape());
        let (device, data) = open(&mut recipe, loader, together, ranks)?;
        if !stored.began_with(&data) {
            let failure = if is_given("data") || is_given("test_data") { Failure::WrongCall } else { Failure::Failed };
            return Err(failure(
                "cannot resume: the --data is not what the run began with; start a new run with --init".into(),
            ));
        }
        let Stored { architecture, origin, state, .. } = stored;
        if let Some(new) = other_model.filter(|name| !(origin.is_fitted && [start::DENSE, "mlp"].contains(&&**name))) {
            let other = start::architecture(&new)?;
            let other = if start::is_built_in(&new) { other.with_outputs(data.classes().len())? } else { other };
            if other != architecture {
                let old = recipe.learning.name();
                return Err(Failure::WrongCall(format!(
                    "cannot resume: --model {new} is not {old} as the run began with it"
                )));
            }
        }
        // A stored limit that was reached has done its job.
        recipe.course.steps.take_if(|&mut limit| !is_given("steps") && limit <= state.steps());
        note(format!("Resuming {} after step {}", out.display(), state.steps()));
        Ok(Self { folder, recipe, architecture, origin, device, data, earlier: Some(state) })
    }

    /// The model with its starting weights, unless a checkpoint is to bring those.
    fn model(&self) -> Outcome<Model> {
        let model = self.recipe.learning.build(&self.architecture)?;
        let model = match self.earlier {
            Some(_) => model.with_description(&self.origin.description),
            None => self.recipe.course.initialize(&model).map(|()| model)?,
        };
        Ok(self.recipe.data.standardized(model, &self.data, &self.origin)?)
    }

    fn train(mut self, ranks: &Ranks, json: bool) -> Outcome {
        let source = match &self.recipe.data.data {
            Some(path) => path.display().to_string(),
            None => if self.recipe.data.download { "MNIST" } else { "the bundled MNIST sample" }.into(),
        };
        let title = format!("{} on {source}", self.recipe.learning.name());
        let model = self.model()?;
        let status = Status::new();
        let trainer = self.recipe.trainer(&model, self.architecture.outputs()?, self.device, &self.data)?;
        let mut trainer = trainer.distributed(ranks).lean();
        let resumed_at = self.earlier.as_ref().map(TrainingState::steps);
        if let Some(state) = self.earlier.take() {
            trainer = trainer.resume(state);
        }
        let epochs = self.recipe.course.epochs.unwrap_or_default();
        let Some(folder) = &self.folder else {
            let trained = trainer.stop_flag(stop_on_signals()).fit(&self.data, epochs)?;
            return if trained.interrupted { Err(Failure::Interrupted) } else { Ok(()) };
        };
        let summary = self.data.summary(&model)?;
        let mut saver =
            Saver::start(folder, &self.recipe, &self.architecture, &self.origin, &self.data, ranks.count())?;
        let narrator = Narrator {
            opening: format!("Training {title}: {}\n{summary}", report::counts(&self.data)),
            place: self.recipe.hardware.describe(self.device, ranks),
            // A table's epochs are many and brief.
            epochs_a_line: if self.data.is_table() { (epochs / 10).max(1) } else { 1 },
            status: &status,
            json,
        };
        let trainer = narrator.follow(trainer).stop_flag(stop_on_signals());
        let trained = trainer.on_save(|state, is_last| saver.save(&model, state, is_last)).fit(&self.data, epochs);
        status.clear();
        // The page is made while the last checkpoint is being written.
        let finished = trained.and_then(|mut trained| {
            trained.report = self.recipe.learning.label(trained.report);
            let evaluation = trained.evaluation(&self.data)?;
            Ok((report::run(&trained, evaluation.as_ref(), &self.data, &summary, &self.recipe), trained, evaluation))
        });
        let saved_at = saver.finish()?.or(resumed_at);
        let (page, trained, evaluation) = finished.map_err(|error| match (error.kind(), saved_at) {
            (ErrorKind::Diverged, Some(steps)) => Failure::Failed(format!(
                "{error}\nThe last good checkpoint, of step {steps}, is kept in {}",
                folder.path.display()
            )),
            (ErrorKind::Diverged, None) => {
                Failure::Failed(format!("{error}\nNo epoch had ended, so no file was written"))
            }
            _ => error.into(),
        })?;
        self.explain_ending(&trained, resumed_at);
        report::write_page(&folder.path.join(REPORT), &title, &page)?;
        self.conclude(&trained, evaluation.as_ref(), &folder.path, ranks, json)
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

    fn conclude(
        &self,
        trained: &Trained,
        evaluation: Option<&Evaluation>,
        folder: &Path,
        ranks: &Ranks,
        json: bool,
    ) -> Outcome {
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
                "ranks": ranks.count(),
                "interrupted": trained.interrupted,
                "out": folder.to_string_lossy(),
            });
            say(with_memory(line, &trained.report))?;
        } else if !trained.interrupted {
            let tested = accuracy.map(percent).unwrap_or("unknown, with no --test-data or --hold-out,".into());
            let [model, report] = [MODEL, REPORT].map(|name| printable(&folder.join(name).to_string_lossy()));
            let table = memory_table(std::slice::from_ref(&trained.report));
            let classes = evaluation.map(|evaluation| by_class(evaluation, SHOWN_CLASSES) + "\n\n").unwrap_or_default();
            say(format!(
                "\n{table}\n\n{classes}Test accuracy {tested} after {steps} steps\nModel:  {model}\nReport: {report}"
            ))?;
        }
        if trained.interrupted {
            let command = match ranks.count() {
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
