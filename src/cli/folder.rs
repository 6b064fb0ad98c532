//! The run folder.
//!
//! `resume.safetensors` alone is the checkpoint: it has the weights, the optimizer's state, the history and the
//! options, and is replaced in one rename. The other files are written from the same state after it, and again on
//! resuming.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::Instant;

use serde_json::{Value, json};
use tare::{Architecture, Dataset, Epoch, Error, Model, Result, TrainingState};
use tare_core::{ensure, error};
use tare_nn::data::fingerprint;
use tare_nn::files::{Archive, Draft, checkpoint_archive, describe, read_state, rebuild, state_archive};

use super::recipe::Recipe;
use super::run::Run;
use super::start::Origin;

pub const MODEL: &str = "model.safetensors";
const STATE: &str = "resume.safetensors";
pub const REPORT: &str = "report.html";
const METRICS: &str = "metrics.jsonl";
/// What is locked where a folder cannot be opened, as on Windows.
const LOCK: &str = ".tare-lock";

// What `resume.safetensors` has besides the state of training and the model.
const OPTIONS_KEY: &str = "tare.options";
const ORIGIN_KEY: &str = "tare.origin";
const DATA_KEY: &str = "tare.data";
/// Absent after a run of one process.
const RANKS_KEY: &str = "tare.ranks";

/// The weights that a user means by a file or by a run folder.
pub fn weights_at(path: &Path) -> PathBuf {
    if path.is_dir() { path.join(MODEL) } else { path.into() }
}

/// A folder that this process alone writes to.
pub struct Folder {
    pub path: PathBuf,
    is_new: bool,
    lock: Option<File>,
}

impl Folder {
    /// The next folder such as `runs/lenet-3`.
    pub fn numbered(model: &str) -> Result<Self> {
        let stem = Path::new(model).file_stem().unwrap_or_default().to_string_lossy();
        fs::create_dir_all("runs").map_err(|cause| Error::io("runs", cause))?;
        let mut number = 0;
        loop {
            number += 1;
            let path = Path::new("runs").join(format!("{stem}-{number}"));
            match fs::create_dir(&path) {
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
                Err(cause) => return Err(Error::io(path, cause)),
                Ok(()) => return Self::lock(&path, true),
            }
        }
    }

    /// Makes the folder if need be. It may already hold a run only if `reuse`.
    pub fn named(path: &Path, reuse: bool) -> Result<Self> {
        let is_new = !path.exists();
        ensure!(is_new || path.is_dir(), Io, "{}: this is a file, and --out names a folder", path.display());
        fs::create_dir_all(path).map_err(|cause| Error::io(path, cause))?;
        let folder = Self::lock(path, is_new)?;
        let taken = [STATE, MODEL, METRICS, REPORT].iter().any(|name| path.join(name).exists());
        let choices = "add --resume to go on with it or --overwrite to replace it, or choose another --out";
        ensure!(reuse || !taken, Io, "{} already holds a run: {choices}", path.display());
        Ok(folder)
    }

    /// A folder that holds a run to go on with, unless this process is not to write.
    pub fn resumed(path: &Path, is_to_write: bool) -> Result<Option<Self>> {
        ensure!(path.join(STATE).exists(), Io, "cannot resume: there is no {}", path.join(STATE).display());
        is_to_write.then(|| Self::named(path, true)).transpose()
    }

    fn lock(path: &Path, is_new: bool) -> Result<Self> {
        // Where nothing can be locked, the run goes on without.
        let lock = File::open(path)
            .or_else(|_| File::options().append(true).read(true).create(true).open(path.join(LOCK)))
            .ok();
        let in_use = matches!(lock.as_ref().map(File::try_lock), Some(Err(TryLockError::WouldBlock)));
        ensure!(!in_use, Io, "{}: another run is writing to this folder", path.display());
        // This also clears away what a killed save left, and finds out before training whether saving can work.
        let probe = path.join(".tare-probe.partial");
        File::create(&probe).map_err(|cause| Error::io(path, cause))?;
        for entry in fs::read_dir(path).into_iter().flatten().flatten() {
            if entry.file_name().to_str().is_some_and(|name| name.starts_with(".tare-") && name.ends_with(".partial")) {
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(Self { path: path.into(), is_new, lock })
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.path.join(LOCK));
        self.lock = None;
        // This succeeds only while it is empty, as after a refusal.
        let _ = self.is_new.then(|| fs::remove_dir(&self.path));
    }
}

/// The data's fingerprint and its classes.
type Identity = (String, Vec<String>);

pub fn identity(data: &Dataset) -> Identity {
    (format!("{:016x}", fingerprint(data)), data.classes().to_vec())
}

/// A run's checkpoint.
pub struct Stored {
    pub recipe: Recipe,
    pub architecture: Architecture,
    pub origin: Origin,
    pub state: TrainingState,
    pub ranks: usize,
    pub identity: Identity,
}

impl Stored {
    /// Reads the run in the folder `out`.
    pub fn read(out: &Path) -> Result<Self> {
        let path = out.join(STATE);
        Self::parse(Archive::read(&path)?).map_err(|error| error.context(path.display()))
    }

    fn parse(archive: Archive) -> Result<Self> {
        let foreign = || error!(Data, "`tare train` did not write this file");
        Ok(Self {
            recipe: archive.get(OPTIONS_KEY)?.ok_or_else(foreign)?,
            architecture: rebuild(&archive)?.ok_or_else(foreign)?,
            origin: archive.get(ORIGIN_KEY)?.unwrap_or(Origin { splits_by_row: true, ..Origin::default() }),
            identity: archive.get(DATA_KEY)?.ok_or_else(foreign)?,
            ranks: archive.get(RANKS_KEY)?.unwrap_or(1),
            state: read_state(archive)?,
        })
    }
}

pub fn epoch_line(epoch: &Epoch) -> Value {
    json!({
        "epoch": epoch.number,
        "complete": epoch.complete,
        "steps": epoch.steps,
        "train_loss": epoch.train.loss,
        "train_accuracy": epoch.train.accuracy,
        "test_loss": epoch.test.as_ref().map(|test| test.loss),
        "test_accuracy": epoch.test.as_ref().and_then(|test| test.accuracy),
        "learning_rate": epoch.learning_rate,
        "seconds": epoch.seconds,
    })
}

/// After a save, training goes on for at least this many times as long as the save held it up.
const TRAINING_PER_SAVE: u32 = 10;
/// But whatever the disk, the saved run is never this many times shorter than the run so far.
const MOST_AHEAD: usize = 4;

/// Writes checkpoints straight from the run's memory. Only the wait for the disk is left to a thread, since that can
/// take longer than a GPU does over an epoch. Epochs that end meanwhile, or very soon after, are not saved.
pub struct Saver {
    folder: PathBuf,
    /// The metadata that every checkpoint of the run has.
    constants: Archive,
    /// The steps of the last save, and when the next is due.
    last: Option<(usize, Instant)>,
    syncing: Option<JoinHandle<Result<()>>>,
}

impl Saver {
    pub fn start(folder: &Folder, run: &Run) -> Result<Self> {
        let mut constants = Archive::default();
        describe(&run.architecture, &mut constants)?;
        constants.set(OPTIONS_KEY, run.recipe.clone().canonical());
        constants.set(ORIGIN_KEY, &run.origin);
        constants.set(DATA_KEY, identity(&run.data));
        if run.ranks.count() > 1 {
            constants.set(RANKS_KEY, run.ranks.count());
        }
        Ok(Self { folder: folder.path.clone(), constants, last: None, syncing: None })
    }

    /// The error may be that of an earlier checkpoint.
    pub fn save(&mut self, model: &Model, state: &TrainingState, is_last: bool) -> Result<()> {
        let is_busy = self.syncing.as_ref().is_some_and(|thread| !thread.is_finished());
        let may_wait =
            |(steps, due): (usize, Instant)| state.steps() / MOST_AHEAD < steps && (is_busy || Instant::now() < due);
        if !is_last && self.last.is_some_and(may_wait) {
            return Ok(());
        }
        // A report that is there already describes other weights.
        let stale = self.finish()?.is_none().then(|| self.folder.join(REPORT));
        let began = Instant::now();
        let mut archive = state_archive(state);
        archive.metadata.extend(self.constants.metadata.clone());
        let drafts = [
            archive.draft(&self.folder.join(STATE))?,
            checkpoint_archive(model, state)?.draft(&self.folder.join(MODEL))?,
            Draft::write(&self.folder.join(METRICS), |file| {
                state.history().iter().try_for_each(|epoch| writeln!(file, "{}", epoch_line(epoch)))
            })?,
        ];
        self.last = Some((state.steps(), Instant::now() + TRAINING_PER_SAVE * began.elapsed()));
        let commit = || drafts.into_iter().try_for_each(Draft::commit).map(|()| _ = stale.map(fs::remove_file));
        self.syncing = Some(std::thread::spawn(commit));
        Ok(())
    }

    /// Waits until all is on the disk, and tells the steps of the last save, if there was one.
    pub fn finish(&mut self) -> Result<Option<usize>> {
        if let Some(thread) = self.syncing.take() {
            thread.join().unwrap_or_else(|_| Err(error!(Io, "the checkpoint could not be written")))?;
        }
        Ok(self.last.map(|(steps, _)| steps))
    }
}
