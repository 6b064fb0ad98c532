//! `tare train`.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use tare::{Architecture, Bytes, Dataset, Device, ErrorKind, Trained, Trainer, TrainingState};
use tare_nn::data::fingerprint;
use tare_nn::files::{Archive, describe, model_archive, read_state, rebuild, state_archive};

use super::folder::{Checkpoint, Folder, MODEL, REPORT, STATE, Saver, epoch_line};
use super::output::{duration, memory_table, note, percent, printable, say};
use super::plan::with_memory;
use super::progress::Status;
use super::recipe::{self, Recipe};
use super::{Failure, INTERRUPTED, Outcome, report, setup};

/// The data's fingerprint and its classes.
const DATA_KEY: &str = "tare.data";

#[derive(Args)]
pub struct Train {
    /// The run folder [default: a new one under runs/]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Go on from the checkpoint in --out. Its options hold, except --epochs and --steps
    #[arg(long, requires = "out")]
    resume: bool,
    /// Replace the run that is in --out
    #[arg(long, requires = "out", conflicts_with = "resume")]
    overwrite: bool,
    #[command(flatten)]
    recipe: Recipe,
}

/// A run that is about to start or to go on.
struct Run {
    folder: Folder,
    recipe: Recipe,
    architecture: Architecture,
    device: Device,
    data: Dataset,
    earlier: Option<TrainingState>,
}

impl Train {
    pub fn run(self, given: &ArgMatches, json: bool) -> Outcome {
        let run = match self.out {
            Some(out) if self.resume => Run::resume(out, self.recipe, given)?,
            out => Run::start(out, self.overwrite, self.recipe)?,
        };
        run.train(json)
    }
}

/// Opens the device and reads the data at the same time: on a GPU, each can take as long as the training.
fn open(recipe: &Recipe, architecture: &Architecture) -> Outcome<(Device, Dataset)> {
    let (source, input, seed) = (recipe.data.clone(), architecture.input_shape().to_vec(), recipe.learning.seed);
    let reader = std::thread::spawn(move || source.open(&input, seed, false));
    let device = recipe.hardware.choose()?;
    device.open()?;
    let data = reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    data.notes().iter().for_each(note);
    Ok((device, data))
}

fn identity(data: &Dataset) -> (String, Vec<String>) {
    (format!("{:016x}", fingerprint(data)), data.classes().to_vec())
}

impl Run {
    fn start(out: Option<PathBuf>, overwrite: bool, mut recipe: Recipe) -> Outcome<Self> {
        recipe.learning.settle(false)?;
        let architecture = setup::architecture(&recipe.learning.model)?;
        let folder =
            out.map_or_else(|| Folder::numbered(&recipe.learning.model), |out| Folder::named(&out, overwrite))?;
        let (device, data) = open(&recipe, &architecture)?;
        let architecture = recipe.learning.widen(architecture, &data)?;
        // The same bits come only from the same device and thread count, so what was chosen is stored.
        recipe.hardware.device = device.to_string();
        recipe.hardware.threads.get_or_insert(setup::cores());
        Ok(Self { folder, recipe, architecture, device, data, earlier: None })
    }

    fn resume(out: PathBuf, asked: Recipe, given: &ArgMatches) -> Outcome<Self> {
        let path = out.join(STATE);
        if !path.exists() {
            return Err(Failure::Failed(format!("cannot resume: there is no {}", path.display())));
        }
        let (folder, archive) = (Folder::named(&out, true)?, Archive::read(&path)?);
        let is_given = |name: &str| given.value_source(name) == Some(ValueSource::CommandLine);
        let other_model = is_given("model").then(|| asked.learning.clone());
        let mut recipe = asked.resumed(given, &archive, &path)?;
        let architecture =
            rebuild(&archive)?.ok_or_else(|| Failure::Failed(format!("{}: no model", path.display())))?;
        let (device, data) = open(&recipe, &architecture)?;
        if archive.get(DATA_KEY)? != Some(identity(&data)) {
            let failure = if is_given("data") || is_given("test_data") { Failure::WrongCall } else { Failure::Failed };
            return Err(failure(
                "cannot resume: the --data is not what the run began with; start a new run with --init".into(),
            ));
        }
        if let Some(other) = other_model
            && other.widen(setup::architecture(&other.model)?, &data)? != architecture
        {
            let (old, new) = (&recipe.learning.model, other.model);
            return Err(Failure::WrongCall(format!(
                "cannot resume: --model {new} is not {old} as the run began with it"
            )));
        }
        let earlier = read_state(archive).map_err(|error| error.context(path.display()))?;
        // A stored limit that was reached has done its job.
        recipe.course.steps.take_if(|&mut limit| !is_given("steps") && limit <= earlier.steps());
        note(format!("Resuming {} after step {}", out.display(), earlier.steps()));
        Ok(Self { folder, recipe, architecture, device, data, earlier: Some(earlier) })
    }

    fn train(mut self, json: bool) -> Outcome {
        let source = match &self.recipe.data.data {
            Some(path) => path.display().to_string(),
            None => if self.recipe.data.download { "MNIST" } else { "the bundled MNIST sample" }.into(),
        };
        let title = format!("{} on {source}", self.recipe.learning.model);
        let (mut saver, status, earlier) = (Saver::start(self.folder.path.clone()), Status::new(), self.earlier.take());
        let resumed_at = earlier.as_ref().map(TrainingState::steps);
        let trained = self.trainer(earlier, &mut saver).map(|trainer| {
            let (data, place) = (&self.data, self.recipe.hardware.describe(self.device));
            let opening = format!("Training {title}: {}", report::counts(data));
            narrate(trainer, opening, place, &status, json)
                .stop_flag(stop_on_signals())
                .fit(data, self.recipe.course.epochs)
        })?;
        status.clear();
        // The page is made while the last checkpoint is being written.
        let finished = trained.and_then(|mut trained| {
            trained.report = self.recipe.learning.label(trained.report);
            Ok((report::run(&trained, &self.data, &self.recipe)?, trained))
        });
        let has_checkpoint = saver.finish()? || resumed_at.is_some();
        let (page, trained) = finished.map_err(|error| match error.kind() {
            ErrorKind::Diverged if has_checkpoint => {
                Failure::Failed(format!("{error}\nThe last good checkpoint is kept in {}", self.folder.path.display()))
            }
            ErrorKind::Diverged => Failure::Failed(format!("{error}\nNo epoch had ended, so no file was written")),
            _ => error.into(),
        })?;
        if resumed_at == Some(trained.steps()) {
            note("There was nothing left to train: give more --epochs or --steps to go further");
        }
        report::write_page(&self.folder.path.join(REPORT), &title, &page)?;
        self.conclude(&trained, json)
    }

    /// A trainer with its starting weights, which hands each checkpoint to `saver`.
    fn trainer<'a>(&'a self, earlier: Option<TrainingState>, saver: &'a mut Saver) -> Outcome<Trainer<'a>> {
        let (Recipe { learning, course, hardware, batch_size, .. }, data) = (&self.recipe, &self.data);
        let model = learning.build(&self.architecture)?;
        let trainer = course.apply(learning.trainer(&model, hardware, self.device, *batch_size), data.input_shape());
        let trainer = match earlier {
            Some(state) => trainer.resume(state),
            None => course.initialize(&model).map(|()| trainer)?,
        };
        let mut extras = Archive::default();
        describe(&self.architecture, &mut extras)?;
        extras.set(recipe::KEY, self.recipe.clone().canonical());
        extras.set(DATA_KEY, identity(data));
        Ok(trainer.on_checkpoint(move |state| {
            let (model, history) = (model_archive(&model)?, state.history().to_vec());
            let mut state = state_archive(state);
            state.metadata.extend(extras.metadata.clone());
            saver.save(Checkpoint { state, model, history })
        }))
    }

    fn conclude(&self, trained: &Trained, json: bool) -> Outcome {
        let (folder, steps, last) = (&self.folder.path, trained.steps(), trained.history().last());
        let accuracy = trained.test.and_then(|test| test.accuracy);
        if json {
            let line = json!({
                "steps": steps,
                "train_samples": self.data.train_len(),
                "test_samples": self.data.test_len(),
                "classes": self.data.classes(),
                "train_loss": last.map(|epoch| epoch.train.loss),
                "test_accuracy": accuracy,
                "device": self.device.to_string(),
                "interrupted": trained.interrupted,
                "out": folder.to_string_lossy(),
            });
            say(with_memory(line, &trained.report))?;
        } else if !trained.interrupted {
            let tested = accuracy.map(percent).unwrap_or("unknown, with no --test-data,".into());
            let [model, report] = [MODEL, REPORT].map(|name| printable(&folder.join(name).to_string_lossy()));
            let table = memory_table(std::slice::from_ref(&trained.report));
            say(format!("\n{table}\n\nTest accuracy {tested} after {steps} steps\nModel:  {model}\nReport: {report}"))?;
        }
        if trained.interrupted {
            note(format!(
                "Stopped and saved after step {steps}. To go on: tare train --resume --out {}",
                folder.display()
            ));
            return Err(Failure::Interrupted);
        }
        Ok(())
    }
}

/// A flag that Ctrl-C or `kill` sets. A second signal ends the process at once.
fn stop_on_signals() -> Arc<AtomicBool> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // Where a handler cannot be had, the signal keeps its usual meaning.
        let _ = flag::register_conditional_shutdown(signal, INTERRUPTED.into(), stop.clone());
        let _ = flag::register(signal, stop.clone());
    }
    stop
}

/// Has the trainer tell how it is getting on.
fn narrate<'a>(trainer: Trainer<'a>, opening: String, place: String, status: &'a Status, json: bool) -> Trainer<'a> {
    let mut first = None;
    let trainer = trainer.on_start(move |plan| {
        note(format!("{opening}\nOn {place}, in {} of memory. Ctrl-C saves and stops", Bytes(plan.peak_bytes)));
        plan.notes.iter().for_each(note);
        status.clear();
        status.show("starting".into(), 0, 1, String::new());
    });
    let trainer = trainer.on_progress(move |now| {
        let &mut (since, from) = first.get_or_insert((Instant::now(), now.step));
        let pace = since.elapsed().as_secs_f64() / (now.step - from) as f64;
        let left = (now.step > from).then(|| format!(", {} left", duration(pace * (now.steps - now.step) as f64)));
        let (loss, accuracy, rate) = (now.loss, percent(now.accuracy.unwrap_or(0.0)), now.samples_per_second);
        let details = format!(
            "loss {loss:.4}, accuracy {accuracy}, {rate:.0} samples/s, {}{}",
            now.memory,
            left.unwrap_or_default()
        );
        let task = format!("epoch {}/{}, step {}/{}", now.epoch, now.epochs, now.step, now.steps);
        status.show(task, now.step as u64, now.steps as u64, details);
    });
    trainer.on_epoch(move |epoch| {
        status.clear();
        note(epoch);
        // Training is worth finishing even if this cannot be printed; the last line reports any such failure.
        let _ = json.then(|| say(epoch_line(epoch)));
        ControlFlow::Continue(())
    })
}
