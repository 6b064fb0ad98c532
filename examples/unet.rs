//! A U-Net learns to tell discs, squares and triangles apart, pixel by pixel, in half the memory that it would take.
//!
//! `cargo run --release --example unet -- [PICTURE.png]` writes rows of test images, true classes and predicted ones.

use std::ops::ControlFlow;

use image::{Rgb, RgbImage};
use tare::prelude::*;
use tare::{Error, Result};

const SIDE: usize = 32;
const PIXELS: usize = SIDE * SIDE;
/// The background, discs, squares and triangles.
const CLASS_COLOURS: [[u8; 3]; 4] = [[20, 20, 20], [230, 90, 60], [70, 150, 240], [240, 210, 70]];

fn conv_relu(inputs: usize, outputs: usize) -> Sequential {
    // Unlike batch norm, group norm keeps the samples apart, so the budget can be met with micro-batches.
    let conv = Conv2d::new(inputs, outputs, 3).padding(1).bias(false);
    Sequential::new().push(conv).push(GroupNorm::new(4, outputs)).push(Relu)
}

/// One level of the U: down, through what lies below, up, and joined with its input.
struct Level {
    down: Sequential,
    below: Box<dyn Module>,
    up: ConvTranspose2d,
    join: Sequential,
}

impl Level {
    fn new(width: usize, below: impl Module) -> Self {
        let up = ConvTranspose2d::new(2 * width, width, 2).stride(2);
        Self { down: conv_relu(width, 2 * width), below: Box::new(below), up, join: conv_relu(2 * width, width) }
    }
}

impl Module for Level {
    parts!(down, below, up, join);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let coarse = self.below.forward(&self.down.forward(&x.max_pool2d(2)?)?)?;
        self.join.forward(&Tensor::cat(&[x, &self.up.forward(&coarse)?], 1)?)
    }
}

/// Noisy images `[3, SIDE, SIDE]` of two shapes each, in colours that say nothing of their class, and each pixel's
/// class.
fn draw(count: usize) -> Result<(Vec<u8>, Vec<u32>)> {
    let mut images = (Tensor::rand(&[count, 3, PIXELS], Device::cpu())? * 0.3)?.to_vec()?;
    let mut classes = vec![0; count * PIXELS];
    let draws = Tensor::rand(&[2 * count, 7], Device::cpu())?.to_vec()?;
    for (shape, &[kind, size, left, top, ref colour @ ..]) in draws.as_chunks::<7>().0.iter().enumerate() {
        let image = shape / 2;
        let class = 1 + (3.0 * kind) as u32;
        let radius = 5.0 + 3.0 * size;
        let from_centre = |place: usize, at: f32| (place as f32 - at * (SIDE as f32 - 2.0 * radius)) / radius - 1.0;
        for pixel in 0..PIXELS {
            let x = from_centre(pixel % SIDE, left);
            let y = from_centre(pixel / SIDE, top);
            let is_inside = match class {
                1 => x.hypot(y) < 1.0,
                2 => x.abs().max(y.abs()) < 0.85,
                _ => y < 1.0 && 2.0 * x.abs() < y + 1.0,
            };
            if is_inside {
                classes[image * PIXELS + pixel] = class;
                (0..3).for_each(|channel| images[(3 * image + channel) * PIXELS + pixel] = 0.3 + 0.7 * colour[channel]);
            }
        }
    }
    Ok((images.into_iter().map(|value| (255.0 * value) as u8).collect(), classes))
}

fn as_images(values: Vec<u8>) -> Values {
    let count = values.len() / (3 * PIXELS);
    Values::from(values).with_shape([count, 3, SIDE, SIDE])
}

fn dataset(count: usize) -> Result<Dataset> {
    let (images, classes) = draw(count)?;
    Dataset::new(as_images(images), Values::from(classes).with_shape([count, SIDE, SIDE]))
}

/// A column for each image: itself, its true classes, and the predicted ones.
fn picture(images: &[u8], classes: [&[u32]; 2]) -> RgbImage {
    const ZOOM: usize = 4;
    let count = classes[0].len() / PIXELS;
    RgbImage::from_fn((count * SIDE * ZOOM) as u32, (3 * SIDE * ZOOM) as u32, |x, y| {
        let [x, y] = [x, y].map(|place| place as usize / ZOOM);
        let image = x / SIDE;
        let pixel = y % SIDE * SIDE + x % SIDE;
        Rgb(match y / SIDE {
            0 => [0, 1, 2].map(|channel| images[(3 * image + channel) * PIXELS + pixel]),
            row => CLASS_COLOURS[classes[row - 1][image * PIXELS + pixel] as usize],
        })
    })
}

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).unwrap_or("unet.png".into());
    let data = dataset(512)?.with_test(dataset(64)?)?;
    let net = Sequential::new()
        .push_named("stem", conv_relu(3, 8))
        .push_named("u", Level::new(8, Level::new(16, conv_relu(32, 32))))
        .push_named("head", Conv2d::new(8, CLASS_COLOURS.len(), 1));
    let trainer = Trainer::new(net, AdamW::new(0.02)).batch_size(16).schedule(Schedule::OneCycle).random_flip(true);

    let budget = Bytes(trainer.plan(&data)?.peak_bytes / 2);
    let trained = trainer
        .memory_budget(budget)
        .on_start(|report| println!("{report}\n"))
        .on_epoch(|epoch| {
            println!("{epoch}");
            ControlFlow::Continue(())
        })
        .fit(&data, 20)?;

    let (images, truth) = draw(8)?;
    let predicted = trained.predictor().predict(as_images(images.clone()))?.argmax(1)?.to_indices()?;
    picture(&images, [&truth, &predicted]).save(&path).map_err(|cause| Error::io(&path, cause))?;
    println!("\nwrote {}", path.display());
    Ok(())
}
