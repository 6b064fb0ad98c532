//! The one way in which an image becomes a model's input, in training and in prediction alike.

use std::borrow::Cow;

use tare_core::{DType, Result, ensure, error};

use super::column::{Column, check_shape, transpose};
use crate::limits::{IMAGE_SIDE, IMAGE_VALUES};

/// Noise and resampling carry the shades of an image a little past 0 and 1.
pub(super) const SHADES: std::ops::RangeInclusive<f32> = -0.25..=1.5;

/// One channel of one pixel.
pub(super) trait Level: Copy + Into<f32> {
    const WHITE: f32;
    fn nearest(value: f32) -> Self;
}

impl Level for u8 {
    const WHITE: f32 = 255.0;
    fn nearest(value: f32) -> Self {
        (value + 0.5) as u8
    }
}

impl Level for f32 {
    const WHITE: f32 = 1.0;
    fn nearest(value: f32) -> Self {
        value
    }
}

/// `value` as a byte, if it is a whole number from 0 to 255.
pub(super) fn as_byte(value: f32) -> Option<u8> {
    (f32::from(value as u8) == value).then_some(value as u8)
}

/// The levels of an 8-bit image that is stored as floats, if `image` is one.
fn as_8_bit(image: &[f32]) -> Option<Vec<u8>> {
    let bytes: Option<Vec<u8>> = image.iter().map(|&level| as_byte(level)).collect();
    bytes.filter(|bytes| bytes.iter().any(|&level| level > 1))
}

/// For each output row or column, the first input that it draws on and the weights from there on.
type Taps = Vec<(usize, Vec<f32>)>;

/// A triangle filter, widened when shrinking so that no input is passed over: Pillow's bilinear. The axis goes from
/// `from` to `from * scale` pixels, of which the central `kept` are wanted.
fn taps(from: usize, scale: f64, kept: usize) -> Taps {
    let scaled = ((from as f64 * scale).round() as usize).max(kept);
    let step = from as f64 / scaled as f64;
    let reach = step.max(1.0);
    let tap = |place: usize| {
        let centre = (place as f64 + 0.5) * step;
        let first = (centre - reach + 0.5) as usize;
        let inputs = first..((centre + reach + 0.5) as usize).min(from);
        let weights = inputs.map(|input| (1.0 - (input as f64 + 0.5 - centre).abs() / reach).max(0.0));
        let sum: f64 = weights.clone().sum();
        (first, weights.map(|weight| (weight / sum) as f32).collect())
    };
    ((scaled - kept) / 2..).take(kept).map(tap).collect()
}

/// Refuses a shape that is too large to convert images to.
pub(super) fn check_target(to: [usize; 3]) -> Result<()> {
    check_shape(&to)?;
    let fits = to[1].max(to[2]) <= IMAGE_SIDE && to.iter().product::<usize>() <= IMAGE_VALUES;
    let limit = format_args!("{IMAGE_SIDE} pixels a side and {IMAGE_VALUES} values in all");
    ensure!(fits, Shape, "images cannot be converted to {to:?}, which is over the limit of {limit}");
    Ok(())
}

/// Converts channels-last images of one shape to another. Shapes are `[channels, height, width]`.
pub(super) struct Resize {
    from: [usize; 3],
    channels: usize,
    /// The channels that are left once transparency is blended away.
    colours: usize,
    rows: Taps,
    columns: Taps,
}

impl Resize {
    pub(super) fn new(from: [usize; 3], to: [usize; 3]) -> Result<Self> {
        let [had, height, width] = from;
        let channels = to[0];
        check_target(to)?;
        ensure!(!from.contains(&0), Data, "the image is empty");
        let colours = if had != channels && matches!(had, 2 | 4) { had - 1 } else { had };
        let convertible = colours == channels || matches!((colours, channels), (1, ..=4) | (3, 1));
        ensure!(convertible, Shape, "images of {from:?} cannot be converted to the {channels} channels of {to:?}");
        let scale = (to[1] as f64 / height as f64).max(to[2] as f64 / width as f64);
        Ok(Self { from, channels, colours, rows: taps(height, scale, to[1]), columns: taps(width, scale, to[2]) })
    }

    pub(super) fn apply<T: Level>(&self, image: &[T], out: &mut [T]) {
        let image = self.on_white(image);
        let colours = self.colours;
        // Rows are mixed first, and only over the columns that survive the crop: that pass vectorises.
        let left = self.columns[0].0;
        let right = self.columns.last().map_or(left, |(first, weights)| first + weights.len());
        let mut line = vec![0f32; (right - left) * colours];
        let mut pixel = vec![0f32; colours];
        for ((top, weights), out) in self.rows.iter().zip(out.chunks_exact_mut(self.columns.len() * self.channels)) {
            line.fill(0.0);
            for (row, weight) in (*top..).zip(weights) {
                let levels = &image[(row * self.from[2] + left) * colours..];
                line.iter_mut().zip(levels).for_each(|(sum, &level)| *sum += weight * level.into());
            }
            for ((first, weights), out) in self.columns.iter().zip(out.chunks_exact_mut(self.channels)) {
                let levels = &line[(first - left) * colours..];
                for (colour, sum) in pixel.iter_mut().enumerate() {
                    *sum = weights.iter().enumerate().map(|(i, weight)| weight * levels[i * colours + colour]).sum();
                }
                match (&pixel[..], out) {
                    (&[grey], out) => out.fill(T::nearest(grey)),
                    (&[red, green, blue], [grey]) => *grey = T::nearest(0.299 * red + 0.587 * green + 0.114 * blue),
                    (pixel, out) => out.iter_mut().zip(pixel).for_each(|(out, &level)| *out = T::nearest(level)),
                }
            }
        }
    }

    /// Refuses an image of floats whose last channel would be blended away, though it is no opacity.
    fn check_opacity(&self, image: &[f32]) -> Result<()> {
        let had = self.from[0];
        let mut opacities = image.chunks_exact(had).flat_map(|pixel| &pixel[self.colours..]);
        let stray = opacities.find(|opacity| !SHADES.contains(opacity));
        let Some(stray) = stray.filter(|_| as_8_bit(image).is_none()) else { return Ok(()) };
        let problem = format!("the last of {had} channels holds {stray}, which is no opacity from 0 to 1");
        Err(error!(Data, "{problem}; drop that channel, or give the model {had} channels"))
    }

    /// Gives `len` levels. An 8-bit image that is stored as floats comes out as it would from any other file.
    fn floats(&self, image: &[f32], len: usize) -> Result<Vec<f32>> {
        if let Some(bytes) = as_8_bit(image) {
            let mut levels = vec![0; len];
            self.apply(&bytes, &mut levels);
            return Ok(levels.into_iter().map(f32::from).collect());
        }
        self.check_opacity(image)?;
        let mut levels = vec![0.0; len];
        self.apply(image, &mut levels);
        Ok(levels)
    }

    /// Comes before any mixing of pixels, which would bring out the colours that hide under transparent ones.
    fn on_white<'a, T: Level>(&self, image: &'a [T]) -> Cow<'a, [T]> {
        if self.colours == self.from[0] {
            return image.into();
        }
        let blended = image.chunks_exact(self.from[0]).flat_map(|pixel| {
            let opacity = (pixel[self.colours].into() / T::WHITE).clamp(0.0, 1.0);
            pixel[..self.colours].iter().map(move |&level| T::nearest(T::WHITE + (level.into() - T::WHITE) * opacity))
        });
        blended.collect::<Vec<T>>().into()
    }
}

/// `inputs` as samples of the shape `to`.
pub(super) fn column(inputs: &Column, to: &[usize]) -> Result<Column> {
    check_shape(to)?;
    let from = inputs.shape();
    let size = inputs.dtype.size();
    let images = <[usize; 3]>::try_from(from).ok().zip(<[usize; 3]>::try_from(to).ok());
    Ok(match (images, inputs.dtype) {
        _ if from == to => inputs.clone(),
        (Some((from, shape)), DType::U8) => {
            let resize = Resize::new(from, shape)?;
            inputs.map(to, move |image, out| resize.apply(image, out))
        }
        (Some((from, shape)), DType::F32) => {
            let resize = Resize::new(from, shape)?;
            // A fault in what is at hand is told now, and not in the middle of an epoch.
            if resize.colours != from[0] && !inputs.may_vary() {
                for index in 0..inputs.len {
                    let image = inputs.numbers(index)?;
                    resize.check_opacity(&image).map_err(|error| error.context(format!("sample {index}")))?;
                }
            }
            inputs.try_map(to, move |image, out| {
                let levels = resize.floats(&bytemuck::pod_collect_to_vec(image), out.len() / size)?;
                out.copy_from_slice(bytemuck::cast_slice(&levels));
                Ok(())
            })
        }
        _ => {
            let regroups = images.is_none() && from.iter().product::<usize>() == to.iter().product::<usize>();
            ensure!(regroups, Shape, "the samples have the shape {from:?}, but the model takes {to:?}");
            match (from, to) {
                (&[(2..), height, width], _) => inputs.map(to, move |a, b| transpose(a, height * width, size, b)),
                (_, &[channels @ (2..), _, _]) => inputs.map(to, move |a, b| transpose(a, channels, size, b)),
                _ => Column { shape: to.to_vec(), ..inputs.clone() },
            }
        }
    })
}

/// Tells the user what [`column`] does, unless it leaves every value as it is.
pub(super) fn note(from: &[usize], to: &[usize]) -> Option<String> {
    (from != to && from.len() == 3 && to.len() == 3).then(|| format!("images are converted from {from:?} to {to:?}"))
}

/// The image that a sample of `shape` is taken to be, where it can be one. A flat sample is a square.
pub(super) fn as_image(shape: &[usize]) -> Option<[usize; 3]> {
    match *shape {
        [channels, height, width] => Some([channels, height, width]),
        [height, width] => Some([1, height, width]),
        [values] => [1, 3].into_iter().find_map(|channels| {
            let side = (values / channels).isqrt();
            (side > 0 && channels * side * side == values).then_some([channels, side, side])
        }),
        _ => None,
    }
}
