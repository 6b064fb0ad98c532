//! A list of image files as a column: all checked before the first is used, and then read without decoding again.

mod cache;
pub mod decode;
pub mod folder;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use rayon::prelude::*;
use tare_core::{Bytes, DType, Result, ensure, error, lock};

use self::cache::{Reader, Slot, Writer};
use crate::data::{Column, Split};
use crate::data::{Loader, crc32, resize, stable_hash};

/// Without a cache folder, decoded images stay in memory up to this size.
const MEMORY_BYTES: usize = 256 << 20;

/// What is kept of a decoded image.
enum Kept {
    Cached(Slot),
    Pixels(Box<[u8]>),
    Checksum(u32),
}

impl Kept {
    fn crc(&self) -> u32 {
        match self {
            Self::Cached(Slot { crc, .. }) | Self::Checksum(crc) => *crc,
            Self::Pixels(pixels) => crc32(pixels),
        }
    }
}

/// An image that is neither in memory nor sound in the cache is decoded again.
fn column(images: Arc<[(PathBuf, Kept)]>, shape: [usize; 3], cache: Option<Reader>) -> Result<Column> {
    let checksum = stable_hash(images.iter().flat_map(|(_, kept)| kept.crc().to_le_bytes()));
    let pixels = |kept: &Kept| if let Kept::Pixels(pixels) = kept { pixels.len() } else { 0 };
    let held: usize = images.iter().map(|(path, kept)| path.as_os_str().len() + pixels(kept)).sum();
    let host_bytes = size_of_val(&*images) + held;
    let keys: Vec<u32> = images.iter().map(|(_, kept)| kept.crc()).collect();
    let column = Column::computed(images.len(), &shape, DType::U8, move |index, out| {
        match (&images[index], &cache) {
            ((_, Kept::Cached(slot)), Some(cache)) if cache.read(*slot, out) => {}
            ((_, Kept::Pixels(pixels)), _) => out.copy_from_slice(pixels),
            ((path, _), _) => decode::decode(path, shape, out)?,
        }
        Ok(())
    })?;
    Ok(Column { host_bytes, checksum, ..column.keyed(move |index| Ok(keys[index])) })
}

/// Decodes the images that are not in the cache of `folder` yet, in parallel, and adds them to it.
fn decode_all(
    paths: &[PathBuf],
    folder: Option<&Path>,
    shape: [usize; 3],
    loader: &Loader,
    notes: &mut Vec<String>,
) -> (Vec<Result<Kept>>, Option<Reader>) {
    let size = shape.iter().product();
    let place = folder.map(|folder| cache::place(folder, shape, loader));
    let keys: Vec<_> = paths.par_iter().map(|path| cache::key(folder?, path)).collect();
    let (writer, slots) = match place.as_ref().map(|place| Writer::open(place, size, &keys, loader)) {
        Some(Ok((writer, slots))) => (Some(Ok(writer)), slots),
        other => (other.map(|failed| failed.map(|(writer, _)| writer)), vec![None; paths.len()]),
    };
    let total = slots.iter().filter(|slot| slot.is_none()).count() as u64;
    let shared = Mutex::new((writer, 0));
    let keep = |index: usize| {
        if let Some(slot) = slots[index] {
            return Ok(Kept::Cached(slot));
        }
        let mut pixels = vec![0; size];
        let decoded = decode::decode(&paths[index], shape, &mut pixels).map(|()| crc32(&pixels));
        let (writer, done) = &mut *lock(&shared);
        *done += 1;
        loader.report("decoding images", *done, total, false);
        let crc = decoded?;
        match (&mut *writer, keys[index]) {
            (Some(Ok(open)), Some(key)) => match open.add(key, &pixels, crc) {
                Ok(slot) => return Ok(Kept::Cached(slot)),
                Err(cause) => *writer = Some(Err(cause)),
            },
            (None, _) if index < MEMORY_BYTES / size => return Ok(Kept::Pixels(pixels.into())),
            _ => {}
        }
        Ok(Kept::Checksum(crc))
    };
    let kept = (0..paths.len()).into_par_iter().map(keep).collect();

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
    (kept, writer.ok().map(Writer::finish))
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
pub fn split(
    paths: Vec<PathBuf>,
    folder: Option<&Path>,
    loader: &Loader,
    notes: &mut Vec<String>,
) -> Result<(Split, Vec<usize>)> {
    decode::available()?;
    let wanted = &loader.shape;
    ensure!(
        !wanted.is_empty(),
        Shape,
        "these are images, not a table; choose a model for images, such as lenet or cnn5"
    );
    let shape = resize::as_image(wanted).filter(|[channels, ..]| *channels <= 4);
    let shape = shape.ok_or_else(|| error!(Shape, "the model takes {wanted:?}, which an image cannot be made into"))?;
    resize::check_target(shape)?;
    let (decoded, cache) = match loader.lazy {
        true => (paths.iter().map(|_| Ok(Kept::Checksum(0))).collect(), None),
        false => on_own_threads(|| decode_all(&paths, folder, shape, loader, notes))?,
    };

    let all = paths.len();
    let mut damaged = vec![];
    let mut sound = vec![];
    let mut places = vec![];
    for (place, (path, decoded)) in paths.into_iter().zip(decoded).enumerate() {
        match decoded {
            Ok(image) => {
                sound.push((path, image));
                places.push(place);
            }
            Err(error) => damaged.push(format!("\n  {error}")),
        }
    }
    if !damaged.is_empty() {
        let count = damaged.len();
        let list = damaged.concat();
        ensure!(count < all, Data, "no image can be read:{list}");
        let remedy = "mend them, or skip them (--skip-damaged)";
        ensure!(loader.skip_damaged, Data, "{count} of {all} images cannot be read; {remedy}:{list}");
        notes.push(format!("skipped {count} of {all} images, which cannot be read:{list}"));
    }
    let sound: Arc<[_]> = sound.into();
    let mut inputs = resize::column(&column(sound.clone(), shape, cache)?, wanted)?;
    inputs.key.take_if(|_| loader.lazy);
    Ok((Split::new(inputs, move |index| sound[index].0.display().to_string()), places))
}
