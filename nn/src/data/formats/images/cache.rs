//! Decoded images on disk.
//!
//! A folder's cache for one shape is two files that only grow: `.pixels` holds equal-sized slots, and `.index` holds a
//! key and a CRC for each. A run locks the index while it adds to them, and a slot is written before its entry, so a
//! killed run leaves a shorter cache. A read checks its CRC, so damage to the files never gives wrong pixels.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use crate::data::{Loader, crc32, stable_hash};

/// Raised whenever the same file would decode to other pixels.
const VERSION: u32 = 2;
const ENTRY_BYTES: usize = 12;

/// What is kept of a decoded image. If it is neither in memory nor sound in the cache, it is decoded again.
#[derive(Default)]
pub struct Kept {
    pub crc: u32,
    pub slot: Option<u32>,
    pub pixels: Option<Box<[u8]>>,
}

impl Kept {
    /// Whether `out` now holds the image. The `cache` is read by position rather than through a memory map, so that the
    /// process stays small however large that is.
    pub fn read(&self, cache: Option<&File>, out: &mut [u8]) -> bool {
        let Some((cache, slot)) = cache.zip(self.slot) else {
            return self.pixels.as_ref().map(|pixels| out.copy_from_slice(pixels)).is_some();
        };
        let offset = u64::from(slot) * out.len() as u64;
        #[cfg(unix)]
        let read = std::os::unix::fs::FileExt::read_exact_at(cache, out, offset);
        #[cfg(windows)]
        let read = std::os::windows::fs::FileExt::seek_read(cache, out, offset);
        read.is_ok() && crc32(out) == self.crc
    }
}

/// A number that changes whenever the file at `path` may have.
pub fn key(folder: &Path, path: &Path) -> Option<u64> {
    let file = path.metadata().ok()?;
    #[cfg(unix)]
    let stamps = {
        use std::os::unix::fs::MetadataExt;
        [file.ino() as i64, file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()]
    };
    #[cfg(not(unix))]
    let stamps = [file.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_nanos() as i64];
    let name = path.strip_prefix(folder).unwrap_or(path).as_os_str().as_encoded_bytes().iter().copied();
    Some(stable_hash(name.chain(file.len().to_le_bytes()).chain(stamps.into_iter().flat_map(i64::to_le_bytes))))
}

/// The `.pixels` file for the images in `folder`.
pub fn place(folder: &Path, shape: [usize; 3], loader: &Loader) -> PathBuf {
    let folder = folder.canonicalize().unwrap_or(folder.into());
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let name: String = name.chars().filter(char::is_ascii_alphanumeric).take(40).collect();
    let hash = stable_hash(folder.as_os_str().as_encoded_bytes().iter().copied());
    let [c, h, w] = shape;
    loader.cache().join("images").join(format!("{name}-{hash:016x}-{c}x{h}x{w}-v{VERSION}.pixels"))
}

/// A cache that is locked for adding to, for as long as its index is open.
pub struct Cache {
    index: File,
    pub pixels: File,
    len: usize,
    /// The slot and the CRC under each key that it had when it was opened.
    known: HashMap<u64, (u32, u32)>,
}

impl Cache {
    /// Opens the cache at `path`, whose slots have `size` bytes, for images that have `keys`.
    pub fn open(path: &Path, size: usize, keys: &[Option<u64>], loader: &Loader) -> io::Result<Self> {
        let open = |path: &Path| File::options().read(true).append(true).create(true).open(path);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut index = open(&path.with_extension("index"))?;
        // On a file system without locks two runs can spoil each other's slots, which the CRCs then catch.
        if let Err(TryLockError::WouldBlock) = index.try_lock() {
            loader.report("waiting for another run to decode these images", 0, 0, false);
            index.lock()?;
        }
        let mut pixels = open(path)?;
        let mut entries = Vec::new();
        index.read_to_end(&mut entries)?;
        let mut len = (entries.len() / ENTRY_BYTES).min((pixels.metadata()?.len() / size as u64) as usize);
        let entry = |(&[ref key @ .., a, b, c, d], slot): (&[u8; ENTRY_BYTES], u32)| {
            (u64::from_le_bytes(*key), (slot, u32::from_le_bytes([a, b, c, d])))
        };
        let mut known: HashMap<_, _> = entries.as_chunks().0[..len].iter().zip(0..).map(entry).collect();
        if len > 2 * keys.iter().flatten().filter(|key| known.contains_key(key)).count() {
            // Most of it is stale. A new file leaves the old one to any run that is still reading it.
            fs::remove_file(path)?;
            (pixels, len) = (open(path)?, 0);
            known.clear();
        }
        // A handle that appends may not shorten its file on Windows.
        let shorten =
            |path: &Path, bytes: usize| File::options().write(true).open(path)?.set_len(len as u64 * bytes as u64);
        shorten(&path.with_extension("index"), ENTRY_BYTES)?;
        shorten(path, size)?;
        Ok(Self { index, pixels, len, known })
    }

    pub fn find(&self, key: u64) -> Option<Kept> {
        self.known.get(&key).map(|&(slot, crc)| Kept { crc, slot: Some(slot), pixels: None })
    }

    /// Adds an image whose CRC is `crc`, and gives its slot. After a failure, nothing more may be added.
    pub fn add(&mut self, key: u64, image: &[u8], crc: u32) -> io::Result<u32> {
        self.pixels.write_all(image)?;
        self.index.write_all(&[&key.to_le_bytes()[..], &crc.to_le_bytes()].concat())?;
        self.len += 1;
        Ok(self.len as u32 - 1)
    }
}
