//! A model's description as the metadata of the files that hold its weights.

use std::path::Path;

use serde_json::json;
use tare_core::{Result, error};

use super::Archive;
use crate::Model;
use crate::data::Description;

const CLASSES_KEY: &str = "tare.classes";
const PREPROCESSING_KEY: &str = "tare.preprocessing";

impl Description {
    /// The description in a file of weights. It is empty for those that tare did not write.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Archive::read_as(path.as_ref(), |archive| read(&archive))
    }
}

pub(super) fn read(archive: &Archive) -> Result<Description> {
    let mut description: Description = archive.get(PREPROCESSING_KEY)?.unwrap_or_default();
    description.version_1 |= archive.is_version_1();
    let checked = description.checked(archive.get(CLASSES_KEY)?.unwrap_or_default());
    checked.map_err(|cause| error!(Data, "the metadata {PREPROCESSING_KEY} is damaged: {cause}"))
}

pub(super) fn write(description: &Description, archive: &mut Archive) {
    archive.set(CLASSES_KEY, description.classes());
    archive.metadata.insert(PREPROCESSING_KEY.into(), preprocessing(description));
}

/// Written directly rather than through a JSON value, where 0.485 would become 0.48500001430511475.
fn preprocessing(description: &Description) -> String {
    serde_json::to_string(&description.clone().unnamed()).expect("a description is plain data with text for keys")
}

/// What an exported model carries besides its graph, as keys and JSON. The mean and std in it are those that the graph
/// applies.
pub(super) fn export_metadata(model: &Model) -> Vec<(&'static str, String)> {
    let description = model.description();
    let mut metadata = vec![("classes", json!(description.classes()).to_string())];
    metadata.extend(description.is_from_training().then(|| ("preprocessing", preprocessing(description))));
    metadata
}
