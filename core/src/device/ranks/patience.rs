//! Ending a process that waits for a rank which will never come. A launcher usually does that first, but not every one
//! does, and none notices a rank that hangs. Neither MPI nor a card can be asked to stop waiting.

use std::ffi::c_int;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::{Result, error};

const USUAL_SECONDS: u64 = 600;

static BEGUN: AtomicUsize = AtomicUsize::new(0);
static ENDED: AtomicUsize = AtomicUsize::new(0);

/// Lives for as long as a wait that may depend on other ranks.
pub struct Waiting(());

pub fn waiting() -> Waiting {
    BEGUN.fetch_add(1, Relaxed);
    Waiting(())
}

impl Drop for Waiting {
    fn drop(&mut self) {
        ENDED.fetch_add(1, Relaxed);
    }
}

/// Starts the thread that watches the waits.
pub fn start() -> Result<()> {
    let text = std::env::var("TARE_TIMEOUT").unwrap_or(USUAL_SECONDS.to_string());
    let Ok(limit @ 1..) = text.parse::<u64>() else {
        return Err(error!(Invalid, "TARE_TIMEOUT must be a whole number of seconds from 1 on, not '{text}'"));
    };
    let started = std::thread::Builder::new().name("tare-patience".into()).spawn(move || watch(limit));
    started.map(drop).map_err(|cause| error!(Device, "cannot start a thread: {cause}"))
}

/// It counts its own sleeps rather than reading a clock, so that a job may be suspended.
fn watch(limit: u64) {
    unsafe extern "C" {
        /// Unlike `exit`, it runs no handler of the libraries that are stuck.
        safe fn _exit(status: c_int) -> !;
    }
    let mut before = [0; 2];
    let mut seconds = 0;
    while seconds < limit {
        std::thread::sleep(Duration::from_secs(1));
        let now @ [ended, begun] = [ENDED.load(Relaxed), BEGUN.load(Relaxed)];
        seconds = if begun > ended && now == before { seconds + 1 } else { 0 };
        before = now;
    }
    let advice = "one has probably died or hangs. If they need longer, set TARE_TIMEOUT to more seconds";
    _ = writeln!(std::io::stderr(), "error: no answer from the other ranks in {limit} s: {advice}");
    _exit(1)
}
