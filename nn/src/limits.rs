//! The most that a file may hold or claim. Each is checked before anything is sized by it, and is listed in
//! docs/files.md.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use tare_core::{Bytes, Error, Result, ensure, error};

/// A model file or a list of classes. Parsing TOML takes tens of times its size.
pub const TEXT_BYTES: usize = 2 << 20;
/// What a model file's last layer gives for a sample.
pub const OUTPUTS: usize = 1 << 24;
/// The axes of an array, with the one that counts the samples.
pub const AXES: usize = 8;
/// An array, a table's inputs, or the pixels of one split's CIFAR-10 files, all of which are held in memory.
pub const ARRAY_BYTES: u64 = 16 << 30;
/// A CSV file, as UTF-8. Its cells are found by 32-bit offsets.
pub const TABLE_BYTES: u64 = 2 << 30;
pub const ROW_BYTES: u64 = 16 << 20;
pub const ROWS: usize = 1 << 25;
pub const COLUMNS: usize = 1 << 20;
/// The shape that images are converted to. Resizing keeps a list of weights for each row and each column.
pub const IMAGE_SIDE: usize = 1 << 16;
pub const IMAGE_VALUES: usize = 1 << 26;

pub fn check_text(bytes: usize) -> Result<()> {
    ensure!(bytes <= TEXT_BYTES, Data, "it is over the limit of {} MiB for a file of its kind", TEXT_BYTES >> 20);
    Ok(())
}

/// Reads no further than the limit, since a pipe has no size to go by.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(TEXT_BYTES as u64 + 1).read_to_end(&mut bytes));
    check_text(read.map_err(|cause| Error::io(path, cause))?).map_err(|error| error.context(path.display()))?;
    String::from_utf8(bytes).map_err(|_| error!(Data, "{}: this is not UTF-8 text", path.display()))
}

pub fn check_array(bytes: u64) -> Result<()> {
    ensure!(bytes <= ARRAY_BYTES, Data, "an array of {bytes} bytes is over the limit of {} GiB", ARRAY_BYTES >> 30);
    Ok(())
}

/// An empty vector with room for an array of this many bytes.
pub fn room_for(bytes: u64) -> Result<Vec<u8>> {
    check_array(bytes)?;
    let mut array = Vec::new();
    let no_room = |_| error!(OutOfMemory, "there is no memory for an array of {}", Bytes(bytes as usize));
    array.try_reserve_exact(bytes as usize).map_err(no_room).map(|()| array)
}
