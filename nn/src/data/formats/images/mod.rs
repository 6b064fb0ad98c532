//! A list of image files as a column: all checked before the first is used, and then read without decoding again.

mod cache;
pub mod decode;
pub mod folder;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use rayon::prelude::*;
use tare_core::{Bytes, DType, Result, ensure, error, lock};

use self::cache::{Cache, Kept};
use crate::data::{Column, Reader, Split, crc32, resize, stable_hash};

/// Without a cache folder, decoded images stay in memory up to this size.
const MEMORY_BYTES: usize = 256 << 20;

fn column(images: Arc<[(PathBuf, Kept)]>, shape: [usize; 3], cache: Option<File>) -> Result<Column> {
    let checksum = stable_hash(images.iter().flat_map(|(_, kept)| kept.crc.to_le_bytes()));
    let held = images.iter().map(|(path, kept)| path.as_os_str().len() + kept.pixels.as_deref().map_or(0, <[u8]>::len));
    let host_bytes = size_of_val(&*images) + held.sum::<usize>();
    let keys = images.clone();
    let column = Column::computed(images.len(), &shape, DType::U8, move |index, out| {
        let (path, kept) = &images[index];
        if kept.read(cache.as_ref(), out) { Ok(()) } else { decode::decode(path, shape, out) }
    })?;
    Ok(Column { host_bytes, checksum, ..column.keyed(move |index| Ok(keys[index].1.crc)) })
}

/// What is kept of each image, and the file of those that are cached.
type Decoded = (Vec<Result<Kept>>, Option<File>);

/// Decodes the images that are not in the cache of `folder` yet, in parallel, and adds them to it.
fn decode_all(paths: &[PathBuf], folder: Option<&Path>, shape: [usize; 3], reader: &mut Reader) -> Decoded {
    let Reader { loader, notes } = reader;
    let size = shape.iter().product();
    let place = folder.map(|folder| cache::place(folder, shape, loader));
    let keys: Vec<_> = paths.par_iter().map(|path| cache::key(folder?, path)).collect();
    let writer = place.as_ref().map(|place| Cache::open(place, size, &keys, loader));
    let open = writer.as_ref().and_then(|cache| cache.as_ref().ok());
    let found: Vec<_> = keys.iter().map(|&key| open?.find(key?)).collect();
    let total = found.iter().filter(|kept| kept.is_none()).count() as u64;
    let shared = Mutex::new((writer, 0));
    let keep = |index: usize| {
        let mut pixels = vec![0; size];
        let decoded = decode::decode(&paths[index], shape, &mut pixels).map(|()| crc32(&pixels));
        let (writer, done) = &mut *lock(&shared);
        *done += 1;
        loader.report("decoding images", *done, total, false);
        let mut kept = Kept { crc: decoded?, ..Kept::default() };
        match (&mut *writer, keys[index]) {
            (Some(Ok(cache)), Some(key)) => match cache.add(key, &pixels, kept.crc) {
                Ok(slot) => kept.slot = Some(slot),
                Err(cause) => *writer = Some(Err(cause)),
            },
            (None, _) if index < MEMORY_BYTES / size => kept.pixels = Some(pixels.into()),
            _ => {}
        }
        Ok(kept)
    };
    let kept = found.into_par_iter().enumerate().map(|(index, found)| found.map_or_else(|| keep(index), Ok)).collect();

    let (writer, _) = shared.into_inner().unwrap_or_else(PoisonError::into_inner);
    let Some((writer, place)) = writer.zip(place) else { return (kept, None) };
    notes.push(match &writer {
        Ok(_) => {
            let bytes = Bytes(place.metadata().map_or(0, |file| file.len() as usize));
            format!("decoded images are cached in {} ({bytes})", place.display())
        }
        Err(cause) => {
            // The disk may be full, and checkpoints need the room more.
            let _ = fs::remove_file(&place);
            let remedy = "so images are decoded again every epoch; set TARE_CACHE_DIR to a folder with room";
            format!("the cache {} cannot be written ({cause}), {remedy}", place.display())
        }
    });
    (kept, writer.ok().map(|cache| cache.pixels))
}

/// A rayon thread that waits takes up other jobs. If the caller's included opening the same folder, the thread that
/// holds the cache's lock could end up waiting for it.
fn on_own_threads<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).build();
    let pool = pool.map_err(|cause| error!(OutOfMemory, "threads to decode images cannot be started: {cause}"))?;
    let done = std::thread::scope(|scope| scope.spawn(|| pool.install(work)).join());
    Ok(done.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}

/// The images at `paths` without the damaged ones, and for each the place in `paths` that it had. They are cached on
/// disk if they are those of a `folder`.
pub fn split(paths: Vec<PathBuf>, folder: Option<&Path>, reader: &mut Reader) -> Result<(Split, Vec<u32>)> {
    decode::available()?;
    let wanted = &reader.loader.shape;
    let advice = "choose a model for images, such as lenet or cnn5";
    ensure!(!wanted.is_empty(), Shape, "these are images, not a table; {advice}");
    let shape = resize::as_image(wanted).filter(|[channels, ..]| *channels <= 4);
    let shape = shape.ok_or_else(|| error!(Shape, "the model takes {wanted:?}, which an image cannot be made into"))?;
    resize::check_target(shape)?;
    let (decoded, cache) = match reader.lazy {
        true => (paths.iter().map(|_| Ok(Kept::default())).collect(), None),
        false => on_own_threads(|| decode_all(&paths, folder, shape, reader))?,
    };

    let all = paths.len();
    let places: Vec<u32> = (0..).zip(&decoded).filter(|(_, kept)| kept.is_ok()).map(|(place, _)| place).collect();
    let count = all - places.len();
    if count > 0 {
        let list: String = decoded.iter().filter_map(|kept| Some(format!("\n  {}", kept.as_ref().err()?))).collect();
        ensure!(count < all, Data, "no image can be read:{list}");
        let remedy = "mend them, or skip them (--skip-damaged)";
        ensure!(reader.skip_damaged, Data, "{count} of {all} images cannot be read; {remedy}:{list}");
        reader.notes.push(format!("skipped {count} of {all} images, which cannot be read:{list}"));
    }
    let sound: Arc<[_]> = paths.into_iter().zip(decoded).filter_map(|(path, kept)| Some((path, kept.ok()?))).collect();
    let mut inputs = resize::column(&column(sound.clone(), shape, cache)?, wanted)?;
    inputs.key.take_if(|_| reader.lazy);
    Ok((Split::new(inputs, move |index| sound[index].0.display().to_string()), places))
}
