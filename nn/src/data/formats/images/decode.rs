//! One image file, decoded and converted to a model's input.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use tare_core::{Result, ensure};

/// The first bytes of a file: enough to tell its format.
pub fn head(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut head = Vec::with_capacity(16);
    File::open(path)?.take(16).read_to_end(&mut head)?;
    Ok(head)
}

/// Whether a file that starts with `head` is JPEG, PNG, BMP or WebP.
pub fn is_image(head: &[u8]) -> bool {
    matches!(
        head,
        [0xff, 0xd8, 0xff, ..]
            | [0x89, b'P', b'N', b'G', ..]
            | [b'B', b'M', _, _, _, _, _, _, _, _, _, _, _, 0, _, 0]
            | [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..]
    )
}

/// Whether a file's name promises an image, so that leaving it out unasked would surprise.
pub fn has_image_name(path: &Path) -> bool {
    const ENDINGS: [&str; 11] = ["jpg", "jpeg", "jfif", "png", "bmp", "webp", "gif", "tif", "tiff", "heic", "avif"];
    path.extension().is_some_and(|ending| ENDINGS.iter().any(|known| ending.eq_ignore_ascii_case(known)))
}

/// Fails unless this build can decode images.
pub fn available() -> Result<()> {
    ensure!(cfg!(feature = "images"), Invalid, "reading images needs tare's `images` feature");
    Ok(())
}

#[cfg(not(feature = "images"))]
pub fn decode(_: &Path, _: [usize; 3], _: &mut [u8]) -> Result<()> {
    available()
}

/// Writes the image at `path`, upright and converted to `shape`, channels-last.
#[cfg(feature = "images")]
pub fn decode(path: &Path, shape: [usize; 3], out: &mut [u8]) -> Result<()> {
    let decoded = std::panic::catch_unwind(|| pixels(path, shape[0]));
    let decoded = decoded.unwrap_or_else(|_| Err("the decoder failed on it".into()));
    // Some decoders' messages run over several lines.
    let one_line = |cause: String| cause.split_whitespace().collect::<Vec<_>>().join(" ");
    let (from, pixels) =
        decoded.map_err(|cause| tare_core::error!(Data, "{}: {}", path.display(), one_line(cause.to_string())))?;
    crate::data::resize::Resize::new(from, shape).map_err(|error| error.context(path.display()))?.apply(&pixels, out);
    Ok(())
}

#[cfg(feature = "images")]
fn pixels(path: &Path, wanted_channels: usize) -> Result<([usize; 3], Vec<u8>), Box<dyn std::error::Error>> {
    use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, metadata::Orientation};
    const MAX_PIXELS: u64 = 128_000_000;
    const MAX_FILE_BYTES: u64 = 1 << 30;

    if path.metadata()?.len() > MAX_FILE_BYTES {
        return Err("the file is over the limit of 1 GiB".into());
    }
    let head = head(path)?;
    if !is_image(&head) {
        return Err(if head.is_empty() { "the file is empty" } else { "not a JPEG, PNG, BMP or WebP image" }.into());
    }
    let file = std::fs::read(path)?;
    let format = image::guess_format(&file)?;
    let mut decoder = ImageReader::with_format(std::io::Cursor::new(&file), format).into_decoder()?;
    let (width, height) = decoder.dimensions();
    let area = u64::from(width) * u64::from(height);
    if area > MAX_PIXELS {
        return Err(format!("{width} x {height} pixels are over the limit of {MAX_PIXELS}").into());
    }
    let whole = match format {
        // This decoder makes up whatever is missing. A block of 64 pixels takes one bit at the very least.
        ImageFormat::Jpeg => area / 512 <= file.len() as u64 && jpeg_ends(&file),
        // The orientation may come last in these, and would be lost without a word.
        ImageFormat::WebP => u32::from_le_bytes(file[4..8].try_into()?) as usize <= file.len() - 8,
        ImageFormat::Png => png_chunk(&file, b"IEND").is_some(),
        _ => true,
    };
    if !whole {
        return Err(format!("the file is cut short: it is not a whole image of {width} x {height} pixels").into());
    }
    let exif = decoder.exif_metadata().unwrap_or_default();
    // PNG's decoder knows only of one that comes before the pixels.
    let exif = exif.as_deref().or_else(|| png_chunk(&file, b"eXIf")).unwrap_or_default();
    // Some writers copy JPEG's prefix into the other formats.
    let orientation = Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(exif));
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation.unwrap_or(Orientation::NoTransforms));
    let channels =
        if matches!(wanted_channels, 2 | 4) { wanted_channels } else { image.color().channel_count().into() };
    let shape = [channels, image.height() as usize, image.width() as usize];
    let pixels = match channels {
        1 => image.into_luma8().into_raw(),
        2 => image.into_luma_alpha8().into_raw(),
        3 => image.into_rgb8().into_raw(),
        _ => image.into_rgba8().into_raw(),
    };
    Ok((shape, pixels))
}

/// The contents of a PNG file's chunk of this name, wherever it is.
#[cfg(feature = "images")]
fn png_chunk<'a>(file: &'a [u8], name: &[u8; 4]) -> Option<&'a [u8]> {
    let mut rest = file.strip_prefix(b"\x89PNG\r\n\x1a\n")?;
    loop {
        // A chunk is a length, a name, the contents and a checksum.
        let (contents, after) = rest.get(8..)?.split_at_checked(u32::from_be_bytes(*rest.first_chunk()?) as usize)?;
        if rest[4..8] == *name {
            return Some(contents);
        }
        rest = after.get(4..)?;
    }
}

/// Whether the end marker is there. Segments are stepped over, because a thumbnail in one has an end of its own.
#[cfg(feature = "images")]
fn jpeg_ends(mut file: &[u8]) -> bool {
    while let Some(at) = file.iter().position(|&byte| byte == 0xff) {
        let step = match file[at + 1..] {
            [0xd9, ..] => return true,
            [0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => 2 + usize::from(u16::from_be_bytes([high, low])),
            _ => 1,
        };
        file = file.get(at + step..).unwrap_or_default();
    }
    false
}
