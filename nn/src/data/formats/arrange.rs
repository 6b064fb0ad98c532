//! Telling images from other rows of numbers, and finding their channels, height and width.

use tare_core::{Result, ensure, error};

use crate::data::{Column, Loader, Reader, Values, product, resize};

/// Smaller samples are not enlarged as images.
pub const MIN_SIDE: usize = 5;
/// Few tables have as many columns as an image of this side has pixels.
const LARGE_SIDE: usize = 16;

/// Whether rows of `count` values, of which `values` are some, are images for `loader`'s model rather than a table's.
pub fn looks_like_pixels(count: usize, mut values: impl Iterator<Item = f64> + Clone, loader: &Loader) -> bool {
    let Some([_, side, _]) = resize::as_image(&[count]).filter(|_| !loader.shape.is_empty()) else { return false };
    let are_bytes = values.clone().all(|value| resize::as_byte(value as f32).is_some());
    let are_shades = values.clone().all(|value| (0.0..=1.0).contains(&value));
    let is_large = side >= LARGE_SIDE;
    // A few dozen small whole numbers are counts, scores or flags at least as often as they are a tiny, dim image.
    let are_counts = are_bytes && !is_large && !loader.must_fit && values.all(|value| value <= 16.0);
    side >= MIN_SIDE && (are_bytes || are_shades) && !are_counts
        || is_large && count == loader.shape.iter().product::<usize>()
}

/// Works out which axes of a file's samples are channels, height and width, and converts them to the model's shape.
pub fn arrange(values: Values, reader: &mut Reader) -> Result<Column> {
    const OPTION: &str = "the channel order (--channels first or last)";
    let Reader { loader, notes } = reader;
    let len = values.shape[0];
    let sample = &values.shape[1..];
    let wanted = &loader.shape[..];
    // What training was told holds where the shape cannot tell.
    let channels_last = loader.channels_last.or(loader.known.channels_last);
    let (image, last) = match (sample, wanted) {
        ([_], _) if wanted.len() != 3 && channels_last == Some(true) => (resize::as_image(sample), true),
        _ if sample == wanted && loader.channels_last != Some(true) => (None, false),
        (&[a, b, c], _) => {
            let last = match (loader.channels_last, a <= 4, c <= 4) {
                (Some(last), ..) => last,
                _ if [c, a, b] == wanted => true,
                (_, first, last) if first != last => last,
                _ if wanted.len() != 3 => false,
                _ if (a == wanted[0]) != (c == wanted[0]) => c == wanted[0],
                _ => channels_last.ok_or_else(|| {
                    error!(Data, "either end of the shape {sample:?} could be the channels; set {OPTION}")
                })?,
            };
            (Some(if last { [c, a, b] } else { [a, b, c] }), last)
        }
        (&[count], &[channels, height, width]) => {
            let exact = Some([channels, height, width]).filter(|shape| product(shape) == Some(count));
            let image = exact.or(resize::as_image(sample));
            if image.is_some_and(|[channels, ..]| channels > 1) && channels_last.is_none() {
                notes.push(format!("each row is read as one whole channel after another; if it is not, set {OPTION}"));
            }
            (image, channels_last == Some(true))
        }
        (_, [_, _, _]) => (resize::as_image(sample), false),
        _ => (None, false),
    };
    if let (Some([_, height, width]), &[_, high, wide]) = (image, wanted) {
        // One image's rows, a table's few columns or a flat sample with an extra axis would be enlarged into nonsense.
        let is_image = height >= high.min(MIN_SIDE) && width >= wide.min(MIN_SIDE);
        let advice = "the first axis, or the rows of a CSV, must count the samples; for a table, leave out --model";
        ensure!(is_image, Shape, "{len} samples, read as {height} x {width}, are too small to be images; {advice}");
    }
    let column = match image.map(|[channels, height, width]| [len, channels, height, width]) {
        Some(shape) if last => Column::held(values.with_shape(shape))?,
        Some(shape) => values.with_shape(shape).into_column()?,
        None => values.into_column()?,
    };
    notes.extend(resize::note(&column.shape, wanted));
    resize::column(&column, wanted)
}
