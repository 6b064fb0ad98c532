//! A progress bar on a terminal, and an occasional plain line elsewhere.

use std::io::{IsTerminal, stderr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tare::{Bytes, LoadProgress};
use tare_core::lock;

use super::output::{is_silent, note};

/// Work that is shorter than this shows no plain line at all.
const PLAIN_INTERVAL: Duration = Duration::from_secs(5);

pub struct Status(Mutex<State>);

struct State {
    bar: Option<ProgressBar>,
    last_line: Instant,
}

impl Status {
    pub fn new() -> Self {
        Self(Mutex::new(State { bar: None, last_line: Instant::now() }))
    }

    pub fn show(&self, task: String, done: u64, total: u64, details: String) {
        let mut state = lock(&self.0);
        if stderr().is_terminal() && !is_silent() && !ProgressDrawTarget::stderr().is_hidden() {
            // Two lines, so that it all fits in 80 columns.
            let style = || ProgressStyle::with_template("{prefix} {wide_bar:.cyan/dim} {percent:>3}%\n{wide_msg}");
            let style = || style().unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("━╸─");
            let bar = state.bar.get_or_insert_with(|| {
                ProgressBar::new(total).with_style(style()).with_prefix(task.clone()).with_message(details.clone())
            });
            bar.update(|bar| {
                bar.set_len(total.max(1));
                bar.set_pos(done.min(total));
            });
            bar.set_prefix(task);
            bar.set_message(details);
        } else if state.last_line.elapsed() >= PLAIN_INTERVAL {
            state.last_line = Instant::now();
            note(format!("{task}: {details}"));
        }
    }

    /// Takes the bar away, so that something else can be printed.
    pub fn clear(&self) {
        let mut state = lock(&self.0);
        state.bar.take().inspect(|bar| bar.finish_and_clear());
        state.last_line = Instant::now();
    }
}

/// Shows how decoding and downloading get on.
pub fn loading() -> impl Fn(LoadProgress<'_>) + Send + Sync {
    let status = Status::new();
    move |LoadProgress { task, done, total, in_bytes, .. }| {
        let amount = |count: u64| if in_bytes { Bytes(count as usize).to_string() } else { count.to_string() };
        match total {
            0 => status.show(task.into(), done, total, amount(done)),
            _ if done >= total => status.clear(),
            _ => status.show(task.into(), done, total, format!("{} of {}", amount(done), amount(total))),
        }
    }
}
