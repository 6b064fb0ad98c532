//! What passes between a run and its terminal: progress one way, and Ctrl-C the other.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use tare::{Progress, Trainer};

use super::INTERRUPTED;
use super::folder::epoch_line;
use super::output::{duration, memory_in_words, note, percent, say};
use super::progress::Status;
use super::run::Run;

/// A flag that Ctrl-C, `kill` or a closing terminal sets. A second of the first two ends the process at once.
pub fn stop_on_signals() -> Arc<AtomicBool> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // Where a handler cannot be had, the signal keeps its usual meaning.
        let _ = flag::register_conditional_shutdown(signal, INTERRUPTED.into(), stop.clone());
        let _ = flag::register(signal, stop.clone());
    }
    // A terminal and its shell may each send this one.
    #[cfg(unix)]
    let _ = heeds_hangups().then(|| flag::register(signal_hook::consts::SIGHUP, stop.clone()));
    stop
}

/// Not under `nohup`, whose runs are meant to outlive their terminal.
#[cfg(unix)]
fn heeds_hangups() -> bool {
    use std::io::IsTerminal;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u128::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    // Where the system does not tell, this does: `nohup` leaves no output on a terminal.
    let is_heeded = ignored.map(|signals| signals >> (signal_hook::consts::SIGHUP - 1) & 1 == 0);
    is_heeded.unwrap_or_else(|| std::io::stderr().is_terminal())
}

/// Has the trainer tell how `run` is getting on. `opening` is said once nothing stands in the way of the first step.
pub fn follow<'a>(trainer: Trainer<'a>, run: &'a Run, opening: String, status: &'a Status, json: bool) -> Trainer<'a> {
    let trainer = trainer.on_start(move |plan| {
        let place = run.recipe.hardware.describe(run.device, &run.ranks);
        note(format!("{opening}\nOn {place}, in {}. Ctrl-C saves and stops", memory_in_words(plan)));
        plan.notes.iter().for_each(note);
        status.clear();
        status.show("starting".into(), 0, 1, String::new());
    });
    let mut first = None;
    let trainer = trainer.on_progress(move |now| {
        let Progress { epoch, epochs, step, steps, loss, samples_per_second, memory, .. } = *now;
        let &mut (since, from) = first.get_or_insert((Instant::now(), step));
        let accuracy = percent(now.accuracy.unwrap_or(0.0));
        let mut details = format!("loss {loss:.4}, accuracy {accuracy}, {samples_per_second:.0} samples/s, {memory}");
        let pace = since.elapsed().as_secs_f64() / (step - from) as f64;
        details.extend((step > from).then(|| format!(", {} left", duration(pace * (steps - step) as f64))));
        status.show(format!("epoch {epoch}/{epochs}, step {step}/{steps}"), step as u64, steps as u64, details);
    });
    // A table's epochs are many and brief, so only some get a line. JSON has them all.
    let epochs_a_line = if run.data.is_table() { (run.recipe.course.epochs.unwrap_or(0) / 10).max(1) } else { 1 };
    trainer.on_epoch(move |epoch| {
        if epoch.number == 1 || epoch.number.is_multiple_of(epochs_a_line) {
            status.clear();
            note(epoch);
        }
        // Training is worth finishing even if this cannot be printed; the last line reports any such failure.
        let _ = json.then(|| say(epoch_line(epoch)));
        ControlFlow::Continue(())
    })
}
