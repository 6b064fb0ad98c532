//! The commands, and what they return to the shell.

/// Ends the command with this kind of [`Failure`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(crate::cli::Failure::$kind(format!($($message)+)));
        }
    };
}

mod chart;
mod doctor;
mod evaluate;
mod folder;
mod memory;
mod narrate;
mod options;
mod output;
mod plan;
mod predict;
mod progress;
mod recipe;
mod report;
mod resume;
mod run;
mod setup;
mod start;
mod together;
mod train;
mod trained;

use std::process::ExitCode;
use std::time::Instant;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tare::Ranks;
use tare_core::ranks;

/// Trains small neural networks, and knows their memory to the byte before they run.
#[derive(Parser)]
#[command(
    name = "tare",
    version,
    max_term_width = 120,
    after_help = "To begin, run `tare train`: it needs no data and no set-up."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON, one object a line. Progress and notes always go to standard error
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Print a training step's memory, layer by layer, without allocating it or opening a device
    Plan(plan::Plan),
    /// Train, and write a run folder
    Train(train::Train),
    /// Time training steps on random data that is already on the device
    Bench(plan::Bench),
    /// Classify image files, folders or data files
    Predict(predict::Predict),
    /// Test a trained model on labelled data: accuracy by class, and the confusion matrix
    Evaluate(evaluate::Evaluate),
    /// Write a trained model as ONNX
    Export(trained::Export),
    /// Say which devices and libraries were found, which were not, and the remedy
    Doctor,
}

/// Why a command ended early.
enum Failure {
    WrongCall(String),
    Failed(String),
    Interrupted,
}

impl From<tare::Error> for Failure {
    fn from(error: tare::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

type Outcome<T = ()> = Result<T, Failure>;

/// What shells report for a program that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

pub fn run(started: Instant) -> ExitCode {
    let matches = Cli::command().get_matches();
    let Cli { command, json } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let given = matches.subcommand().map_or(&matches, |(_, given)| given);
    let joined = match &command {
        Command::Train(train::Train { together, .. }) | Command::Bench(plan::Bench { together, .. }) => together.join(),
        _ => Ok(Ranks::default()),
    };
    let ranks = match joined {
        Ok(ranks) => ranks,
        Err(error) => return conclude(Err(error.into()), &Ranks::default()),
    };
    output::set_silent(!ranks.is_first());
    let outcome = match command {
        Command::Plan(plan) => plan.run(json),
        Command::Train(train) => train.run(given, &ranks, json),
        Command::Bench(bench) => bench.run(started, &ranks, json),
        Command::Predict(predict) => predict.run(json),
        Command::Evaluate(evaluate) => evaluate.run(json),
        Command::Export(export) => export.run(json),
        Command::Doctor => doctor::run(json),
    };
    conclude(outcome, &ranks)
}

fn conclude(outcome: Outcome, ranks: &Ranks) -> ExitCode {
    let (status, message) = match outcome {
        Ok(()) => (0, None),
        Err(Failure::Interrupted) => (INTERRUPTED, None),
        Err(Failure::WrongCall(message)) => (2, Some(message)),
        Err(Failure::Failed(message)) => (1, Some(message)),
    };
    let is_to_tell = ranks::leave(ranks, message.is_some());
    if let Some(message) = message.filter(|_| is_to_tell) {
        output::set_silent(false);
        let place = if ranks.is_first() { String::new() } else { format!(" on rank {}", ranks.rank()) };
        output::note(format!("error{place}: {message}"));
    }
    status.into()
}
