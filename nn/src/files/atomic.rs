//! Writing a file so that it is there whole or not at all.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tare_core::{Error, Result};

/// The pauses before a rename is tried again on Windows, where a virus scanner or a reader holds a file for a moment.
const PAUSES_MS: [u64; 6] = [10, 30, 100, 300, 600, 1000];

/// Replaces `path` with what `fill` writes. If that fails, or the process or the machine dies meanwhile, the old file
/// stays as it was.
pub fn write_atomically(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    Draft::write(path, fill)?.commit()
}

/// A file that is written, but has not taken the place of the old one yet. Dropping it removes it.
#[must_use]
pub struct Draft {
    path: PathBuf,
    target: PathBuf,
    partial: Option<PathBuf>,
    file: Option<File>,
}

impl Draft {
    /// The first half of [`write_atomically`], which does not wait for the disk.
    pub fn write(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Self> {
        let fail = |cause| Error::io(path, cause);
        // A link is followed, and a device or a pipe is written to: neither must be renamed over.
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let mut draft = Self { path: path.into(), target, partial: None, file: None };
        if fs::metadata(&draft.target).is_ok_and(|found| !found.is_file()) {
            return File::create(&draft.target).and_then(|mut file| fill(&mut file)).map(|()| draft).map_err(fail);
        }
        // Random, because processes in different containers can have the same id.
        let partial = draft.folder().join(format!(".tare-{:016x}.partial", RandomState::new().hash_one(0)));
        let mut writer = BufWriter::new(File::create_new(&partial).map_err(fail)?);
        draft.partial = Some(partial);
        fill(&mut writer).map_err(fail)?;
        draft.file = Some(writer.into_inner().map_err(|cause| fail(cause.into()))?);
        Ok(draft)
    }

    /// The second half: waits until it is on the disk, and gives it its name.
    pub fn commit(mut self) -> Result<()> {
        let Some((file, partial)) = self.file.take().zip(self.partial.as_ref()) else { return Ok(()) };
        let fail = |cause| Error::io(&self.path, cause);
        file.sync_all().or_else(|cause| if cannot_sync(&cause) { Ok(()) } else { Err(fail(cause)) })?;
        drop(file);
        let pauses = if cfg!(windows) { &PAUSES_MS[..] } else { &[] };
        persistently(pauses, || fs::rename(partial, &self.target)).map_err(fail)?;
        self.partial = None;
        // This makes the new name durable, on the systems that can sync a folder.
        let _ = File::open(self.folder()).and_then(|folder| folder.sync_all());
        Ok(())
    }

    fn folder(&self) -> &Path {
        self.target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.file = None;
        let _ = self.partial.as_ref().map(fs::remove_file);
    }
}

/// Whether the file system has no such call, as some network shares do not. That is no sign that data was lost.
fn cannot_sync(cause: &io::Error) -> bool {
    // ENOTTY and ENOTSUP on macOS, and ERROR_INVALID_FUNCTION and ERROR_NOT_SUPPORTED on Windows, have no kind.
    let codes = match std::env::consts::OS {
        "macos" => &[25, 45][..],
        "windows" => &[1, 50],
        _ => &[],
    };
    matches!(cause.kind(), ErrorKind::Unsupported | ErrorKind::InvalidInput)
        || cause.raw_os_error().is_some_and(|code| codes.contains(&code))
}

fn persistently(pauses_ms: &[u64], mut attempt: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    pauses_ms.iter().fold(attempt(), |outcome, &pause| {
        outcome.or_else(|_| {
            std::thread::sleep(Duration::from_millis(pause));
            attempt()
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_that_dies_halfway_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        write_atomically(&path, |file| file.write_all(b"first")).unwrap();
        let dies = |file: &mut dyn Write| file.write_all(&[0; 100_000]).and(Err(io::Error::other("disk full")));
        assert!(write_atomically(&path, dies).unwrap_err().to_string().ends_with("file: disk full"));
        assert_eq!(fs::read(&path).unwrap(), b"first");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn drafts_of_one_file_do_not_meet_and_count_only_once_committed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let [kept, dropped] = [b"kept", b"lost"].map(|text| Draft::write(&path, |file| file.write_all(text)).unwrap());
        assert!(!path.exists());
        kept.commit().unwrap();
        drop(dropped);
        assert_eq!(fs::read(&path).unwrap(), b"kept");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_missing_sync_and_a_busy_moment_pass_but_real_failures_do_not() {
        assert!(cannot_sync(&ErrorKind::Unsupported.into()) && !cannot_sync(&ErrorKind::StorageFull.into()));
        for (failures, succeeds) in [(2, true), (3, false)] {
            let mut outcomes = (0..failures).map(|_| Err(ErrorKind::PermissionDenied.into()));
            assert_eq!(persistently(&[0, 0], || outcomes.next().unwrap_or(Ok(()))).is_ok(), succeeds);
        }
    }
}
