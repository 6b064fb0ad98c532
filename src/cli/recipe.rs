//! A run's options as they are stored.

use clap::Args;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::options::{Course, Data, Hardware, Learning};

#[derive(Args, Clone, Deserialize, Serialize)]
pub struct Recipe {
    /// Each command has this option in a form of its own.
    #[arg(skip)]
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

    /// Each option, under the name of its field.
    pub fn by_name(&self) -> Map<String, Value> {
        json!(self).as_object().cloned().unwrap_or_default()
    }
}

/// How the option in the field of this name is written.
pub fn flag(name: &str) -> String {
    format!("--{}", name.replace('_', "-"))
}
