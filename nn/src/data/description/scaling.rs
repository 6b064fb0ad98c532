//! What a model sees for the numbers in a file.

use serde::{Deserialize, Serialize};
use tare_core::{DType, Result, ensure, error};

use crate::data::resize::{SHADES, as_byte, as_image};
use crate::data::{Numbers, Split};

const OPTION: &str = "say what stands for white (--pixel-max 1, 255 or 65535)";

/// What the training samples were. A sample that comes later is brought to the same scale by this and by its own
/// numbers, never by those of the samples around it.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Scaling {
    /// 8-bit images, divided by 255.
    Pixels,
    /// Images of floats from 0 to 1, as they are.
    Fractions,
    /// Images of floats from 0 to 255, as they are.
    Levels,
    /// Images in which the user said that this number is white, divided by it.
    UpTo(f32),
    /// Whole numbers below 256 that are not images, divided by 255.
    Bytes,
    /// Any other numbers, as they are.
    Plain,
}

/// Whether samples of `shape` may well be images.
pub fn is_pictorial(shape: &[usize]) -> bool {
    shape.len() == 3 || as_image(shape).is_some_and(|[_, height, width]| height.min(width) >= 4)
}

impl Scaling {
    /// Of samples that are trained on as they come. It is unknown for floats that are made on demand.
    pub fn of(split: &Split) -> Option<Self> {
        let inputs = split.inputs();
        let is_image = is_pictorial(inputs.shape());
        Some(match inputs.dtype() {
            DType::U8 if is_image || split.numbers != Numbers::Written => Self::Pixels,
            DType::U8 => Self::Bytes,
            DType::F32 if split.numbers == Numbers::Divided && is_image => Self::Fractions,
            DType::F32 if split.numbers == Numbers::Divided => Self::Bytes,
            DType::F32 if is_image => match inputs.range? {
                [low, high] if SHADES.contains(&low) && SHADES.contains(&high) => Self::Fractions,
                [low, high] if low >= 0.0 && high <= 255.0 => Self::Levels,
                _ => Self::Plain,
            },
            _ => Self::Plain,
        })
    }

    /// What the model's input holds, in words.
    pub fn in_words(self) -> String {
        match self {
            Self::UpTo(white) => format!("pixels divided by {white}"),
            Self::Pixels => "pixels divided by 255".into(),
            Self::Fractions => "pixels from 0 to 1".into(),
            Self::Levels => "pixels from 0 to 255, not divided".into(),
            Self::Bytes => "numbers divided by 255".into(),
            Self::Plain => "numbers as they are".into(),
        }
    }

    /// Brings the first input of `split` to this scale.
    pub fn apply(self, split: &mut Split, notes: &mut Vec<String>) -> Result<()> {
        let are_bytes = split.inputs().dtype() == DType::U8;
        let is_divided = are_bytes || split.numbers == Numbers::Divided;
        let is_written = split.numbers == Numbers::Written;
        match self {
            _ if split.numbers == Numbers::Given && !are_bytes => {}
            Self::Plain if !is_written && is_pictorial(split.inputs().shape()) => {
                let problem = "the model was trained on numbers that are not pixels from 0 to 1 or to 255";
                let advice = "give it floats that are prepared as its training data was";
                return Err(error!(Data, "{}: {problem}, so no image can be scaled to match; {advice}", split.name(0)));
            }
            Self::Levels | Self::Plain if is_divided => {
                let divisor = if are_bytes { 1.0 } else { 1.0 / 255.0 };
                split.inputs[0] = split.inputs().divided(move |_| divisor);
                split.numbers = Numbers::Written;
            }
            Self::UpTo(white) if is_written => split.divide(white),
            Self::Bytes if !is_divided => split.divide(255.0),
            Self::Pixels if is_written && !are_bytes => self.make_shades(split, notes)?,
            Self::Fractions if is_written => self.make_shades(split, notes)?,
            _ => {}
        }
        Ok(())
    }

    /// Brings images to the range of 0 to 1, out of a file that may hold them so or from 0 to 255.
    fn make_shades(self, split: &mut Split, notes: &mut Vec<String>) -> Result<()> {
        let inputs = split.inputs();
        let usual = if self == Self::Pixels { 255.0 } else { 1.0 };
        let mut unusual = 0;
        for sample in 0..split.len() {
            let white = self.white(&inputs.numbers(sample)?).map_err(|error| error.context(split.name(sample)))?;
            unusual += usize::from(white.is_some_and(|white| white != usual));
        }
        if unusual > 0 {
            let fate =
                if usual == 1.0 { "8-bit pixels, and are divided by 255" } else { "from 0 to 1, and are not divided" };
            let trained = self.in_words();
            notes.push(format!("the model takes {trained}; {unusual} of {} samples are {fate}", split.len()));
        }
        split.inputs[0] = inputs.divided(move |numbers| self.white(numbers).ok().flatten().unwrap_or(1.0));
        split.numbers = Numbers::Divided;
        Ok(())
    }

    /// The number that stands for white in one sample. It makes no difference to a black one.
    fn white(self, numbers: &[f32]) -> Result<Option<f32>> {
        let are_whole = numbers.iter().all(|&number| as_byte(number).is_some());
        let are_shades = numbers.iter().all(|number| SHADES.contains(number));
        if numbers.iter().all(|&number| number == 0.0) {
            return Ok(None);
        }
        if are_shades {
            let is_clear = !are_whole || self == Self::Fractions;
            ensure!(is_clear, Data, "it holds only 0.0 and 1.0, and the model was trained on 0 to 255; {OPTION}");
            return Ok(Some(1.0));
        }
        if self == Self::Fractions && !are_whole {
            let is_near = numbers.iter().all(|number| number.abs() < 16.0);
            ensure!(is_near, Data, "its values go far past the 0 to 1 that the model was trained on; {OPTION}");
            return Ok(Some(1.0));
        }
        let Some(stray) = numbers.iter().find(|number| !(0.0..=255.0).contains(*number)) else {
            return Ok(Some(255.0));
        };
        Err(error!(Data, "{stray} is outside the pixels' range of 0 to 255 that the model was trained on; {OPTION}"))
    }
}
