//! What the examples that make pictures share.

use tare::{Error, Result, Tensor};

/// Writes images `[rows * columns, 1, H, W]`, with values from 0 to 1, side by side as one PNG.
pub fn save_grid(images: &Tensor, columns: usize, path: &str) -> Result<()> {
    let rows = images.shape()[0] / columns;
    let [height, width] = [images.shape()[2], images.shape()[3]];
    let grid = images.reshape(&[rows, columns, height, width])?.transpose(1, 2)?;
    let pixels: Vec<u8> = grid.to_vec()?.iter().map(|value| (255.0 * value).round() as u8).collect();
    image::save_buffer(path, &pixels, (columns * width) as u32, (rows * height) as u32, image::ColorType::L8)
        .map_err(|cause| Error::io(path, cause))?;
    println!("wrote {path}");
    Ok(())
}
