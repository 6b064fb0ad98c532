//! Writing a file so that it is there whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use tare_core::{Error, Result};

/// Replaces `path` with what `fill` writes. If that fails, or the process or the machine dies meanwhile, the old file
/// stays as it was.
pub fn write_atomically(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let fail = |cause| Error::io(path, cause);
    // A link is followed, and a device or a pipe is written to: neither must be renamed over.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    if fs::metadata(&target).is_ok_and(|found| !found.is_file()) {
        return File::create(&target).and_then(|mut file| fill(&mut file)).map_err(fail);
    }
    let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let partial =
        folder.join(format!(".tare-{}-{}.partial", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed)));
    let written = File::create(&partial).and_then(|file| {
        let mut writer = BufWriter::new(file);
        fill(&mut writer)?;
        writer.into_inner()?.sync_all()?;
        fs::rename(&partial, &target)
    });
    written.inspect_err(|_| drop(fs::remove_file(&partial))).map_err(fail)?;
    // This makes the new name durable, on the systems that can sync a folder.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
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
}
