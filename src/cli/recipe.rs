//! A run's options as they are stored, and how they meet those given on resuming.

use clap::parser::ValueSource;
use clap::{ArgMatches, Args};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::options::{Course, Data, Hardware, Learning, count};
use super::{Failure, Outcome};

#[derive(Args, Clone, Deserialize, Serialize)]
pub struct Recipe {
    /// The samples in a step
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count)]
    pub batch_size: usize,
    #[command(flatten)]
    #[serde(flatten)]
    pub data: Data,
    #[command(flatten)]
    #[serde(flatten)]
    pub learning: Learning,
    #[command(flatten)]
    #[serde(flatten)]
    pub course: Course,
    #[command(flatten)]
    #[serde(flatten)]
    pub hardware: Hardware,
}

impl Recipe {
    /// The same options, spelt in one way and with no regard to the working folder.
    pub fn canonical(mut self) -> Self {
        for path in [&mut self.data.data, &mut self.data.test_data, &mut self.course.init].into_iter().flatten() {
            *path = std::path::absolute(&path).unwrap_or(path.clone());
        }
        self.course.augment.sort();
        self.course.augment.dedup();
        self.learning.freeze.sort();
        self
    }

    /// The options that a run has `stored`, with those from the command line that may differ. The caller compares the
    /// model and the data by their contents, so that their files may move.
    pub fn resumed(self, given: &ArgMatches, mut stored: Self, has_other_ranks: bool) -> Outcome<Self> {
        if has_other_ranks {
            // The bits will differ anyway, and the cores are shared out anew.
            stored.hardware.threads = self.hardware.threads;
        }
        let is_given = |name: &str| given.value_source(name) == Some(ValueSource::CommandLine);
        let mut old = json!(stored);
        let new = json!(self.clone().canonical());
        old["precision"] = json!(stored.hardware.precision().to_string());
        let conflicts = new.as_object().into_iter().flatten().filter(|&(name, value)| {
            let free =
                ["epochs", "steps", "patience", "model", "data", "test_data", "label_column"].contains(&name.as_str());
            !free && is_given(name) && *value != old[name] && (name != "device" || value != "auto")
        });
        let conflicts = conflicts.map(|(name, value)| match (name.replace('_', "-"), &old[name]) {
            (flag, Value::Null | Value::Bool(false)) => format!("the run began without --{flag}"),
            (flag, old) => format!("the run began with --{flag} {old}, not {value}").replace('"', ""),
        });
        let conflicts: Vec<_> = conflicts.collect();
        if !conflicts.is_empty() {
            let advice =
                "Only --epochs, --steps and --patience may change; to change more, start a new run with --init";
            return Err(Failure::WrongCall(format!("cannot resume: {}. {advice}", conflicts.join("; "))));
        }
        stored.course.epochs = self.course.epochs.or(stored.course.epochs);
        stored.course.patience = self.course.patience.or(stored.course.patience);
        stored.data.reading.label_column = self.data.reading.label_column.or(stored.data.reading.label_column);
        stored.course.steps = self.course.steps.or(stored.course.steps);
        stored.data.data = self.data.data.or(stored.data.data);
        stored.data.test_data = self.data.test_data.or(stored.data.test_data);
        stored.data.mirror = self.data.mirror;
        Ok(stored)
    }
}
