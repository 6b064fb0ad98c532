//! `tare train --resume`: how a stored run meets the options that are given now.

use std::path::Path;

use clap::ArgMatches;
use clap::parser::ValueSource;
use serde_json::Value;
use tare::{Ranks, TrainingState};

use super::folder::Stored;
use super::output::note;
use super::recipe::{Recipe, flag};
use super::run::Run;
use super::{Failure, Outcome, start};

/// What may be given anew. The model and the data are compared by their contents, so that their files may move.
const FREE: [&str; 7] = ["epochs", "steps", "patience", "model", "data", "test_data", "label_column"];

/// The run in `out`, and the state that it goes on from.
pub fn run(out: &Path, asked: Recipe, given: &ArgMatches, ranks: &Ranks) -> Outcome<(Run, TrainingState)> {
    let Stored { mut recipe, architecture, origin, state, ranks: earlier_ranks, identity } = Stored::read(out)?;
    let is_given = |name: &str| given.value_source(name) == Some(ValueSource::CommandLine);
    if earlier_ranks != ranks.count() {
        // The bits will differ anyway, and the cores are shared out anew.
        recipe.hardware.threads = asked.hardware.threads;
    }
    refuse_changes(&recipe, &asked, is_given)?;
    let Recipe { course, data, learning, .. } = asked;
    recipe.course.epochs = course.epochs.or(recipe.course.epochs);
    recipe.course.patience = course.patience.or(recipe.course.patience);
    // A stored limit that was reached has done its job.
    recipe.course.steps = course.steps.or(recipe.course.steps.filter(|&limit| limit > state.steps()));
    recipe.data.reading.label_column = data.reading.label_column.or(recipe.data.reading.label_column);
    recipe.data.data = data.data.or(recipe.data.data);
    recipe.data.test_data = data.test_data.or(recipe.data.test_data);
    recipe.data.mirror = data.mirror;

    let (device, data) = recipe.open(origin.loader(architecture.input_shape()), ranks)?;
    if identity != super::folder::identity(&data) {
        let failure = if is_given("data") || is_given("test_data") { Failure::WrongCall } else { Failure::Failed };
        let problem = "cannot resume: the --data is not what the run began with; start a new run with --init";
        return Err(failure(problem.into()));
    }
    if let Some(new) = learning.model.filter(|name| !(origin.is_fitted && [start::DENSE, "mlp"].contains(&&**name))) {
        let other = start::architecture(&new)?;
        let other = if start::is_built_in(&new) { other.with_outputs(data.classes().len())? } else { other };
        let old = recipe.learning.name();
        require!(
            other == architecture,
            WrongCall,
            "cannot resume: --model {new} is not {old} as the run began with it"
        );
    }
    note(format!("Resuming {} after step {}", out.display(), state.steps()));
    Ok((Run { recipe, architecture, origin, device, data, ranks: ranks.clone() }, state))
}

fn refuse_changes(stored: &Recipe, asked: &Recipe, is_given: impl Fn(&str) -> bool) -> Outcome {
    let mut old = stored.by_name();
    old["precision"] = stored.hardware.precision().to_string().into();
    let mut changed = asked.clone().canonical().by_name();
    changed.retain(|name, value| {
        !FREE.contains(&name.as_str()) && is_given(name) && *value != old[name] && (name != "device" || value != "auto")
    });
    let conflicts = changed.iter().map(|(name, value)| match &old[name] {
        Value::Null | Value::Bool(false) => format!("the run began without {}", flag(name)),
        old => format!("the run began with {} {old}, not {value}", flag(name)).replace('"', ""),
    });
    let advice = "Only --epochs, --steps and --patience may change; to change more, start a new run with --init";
    require!(changed.is_empty(), WrongCall, "cannot resume: {}. {advice}", conflicts.collect::<Vec<_>>().join("; "));
    Ok(())
}
