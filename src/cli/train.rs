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
use super::output::{duration, note, percent, printable, say};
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
        let (Recipe { learning, course, hardware, batch_size, .. }, data) = (&self.recipe, &self.data);
        let model = learning.build(&self.architecture)?;
        let trainer = learning.trainer(&model, hardware, self.device, *batch_size);
        let trainer = course.apply(trainer, data.input_shape());
        let trainer = match self.earlier.take() {
            Some(state) => trainer.resume(state),
            None => course.initialize(&model).map(|()| trainer)?,
        };
        let (train, test, classes) = (data.train_len(), data.test_len(), data.classes());
        let source = match &self.recipe.data.data {
            Some(path) => path.display().to_string(),
            None => if self.recipe.data.download { "MNIST" } else { "the bundled MNIST sample" }.into(),
        };
        let title = format!("{} on {source}", learning.model);
        let counts = format!("{train} training and {test} test samples in {} classes", classes.len());
        let status = Status::new();
        let trainer =
            narrate(trainer, format!("Training {title}: {counts}"), hardware.describe(self.device), &status, json);

        let mut extras = Archive::default();
        describe(&self.architecture, &mut extras)?;
        extras.set(recipe::KEY, self.recipe.clone().canonical());
        extras.set(DATA_KEY, identity(data));
        let mut saver = Saver::start(self.folder.path.clone());
        let trainer = trainer.stop_flag(stop_on_signals()).on_checkpoint(|state| {
            let (model, history) = (model_archive(&model, classes)?, state.history().to_vec());
            let mut state = state_archive(state);
            state.metadata.extend(extras.metadata.clone());
            saver.save(Checkpoint { state, model, history })
        });
        let mut trained = trainer.fit(data, course.epochs);
        drop(trainer);
        status.clear();
        trained.iter_mut().for_each(|trained| trained.report = learning.label(std::mem::take(&mut trained.report)));
        let page = trained.as_ref().ok().map(|trained| report::run(trained, data, &self.recipe));
        saver.finish()?;
        let trained = trained.map_err(|error| match error.kind() {
            ErrorKind::Diverged if self.folder.path.join(MODEL).exists() => {
                Failure::Failed(format!("{error}\nThe last good checkpoint is kept in {}", self.folder.path.display()))
            }
            _ => error.into(),
        })?;
        report::write_page(&self.folder.path.join(REPORT), &title, &page.transpose()?.unwrap_or_default())?;
        self.conclude(&trained, json)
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
            let tested = accuracy.map_or("Trained".into(), |accuracy| format!("Test accuracy {}", percent(accuracy)));
            let [model, report] = [MODEL, REPORT].map(|name| printable(&folder.join(name).to_string_lossy()));
            say(format!("\n{}\n\n{tested} after {steps} steps\nModel:  {model}\nReport: {report}", trained.report))?;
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
        note(format!("{opening}\nOn {place}, in {} of memory", Bytes(plan.peak_bytes)));
        plan.notes.iter().for_each(note);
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
