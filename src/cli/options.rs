//! The options that several commands share. A run folder stores them under the names of these fields.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize, Serializer};
use tare::{Bytes, Device};

#[derive(Args, Clone, Deserialize, Serialize)]
#[command(next_help_heading = "Device and memory")]
pub struct Hardware {
    /// auto, cpu, cuda, or cuda:N for card N
    #[arg(long, default_value = "auto", value_parser = device)]
    pub device: String,
    /// The GPU's arithmetic; the CPU always works in f32 [default: tf32]
    #[arg(long)]
    pub precision: Option<Precision>,
    /// A hard limit on the device's memory, such as 128MiB or 1.5GB
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| text.parse().map(|Bytes(bytes)| bytes))]
    pub memory_budget: Option<usize>,
    /// im2col forces the general path for convolutions
    #[arg(long, default_value = "auto")]
    pub conv: Conv,
    /// CPU threads [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
}

/// What decides the work of one step.
#[derive(Args, Clone, Deserialize, Serialize)]
#[command(next_help_heading = "Model and optimizer", allow_negative_numbers = true)]
pub struct Learning {
    /// mlp, lenet, cnn5, resnet18, dense, or the path of a model file [default: that of --init; dense for a table;
    /// lenet]
    #[arg(long)]
    pub model: Option<String>,
    /// [default: adam; sgd for bench, and for plan without data]
    #[arg(long)]
    pub optimizer: Option<Optimizer>,
    /// The learning rate [default: 0.001; 0.003 for dense; 0.01 for bench]
    #[arg(long, value_name = "RATE", value_parser = not_negative)]
    pub lr: Option<f64>,
    /// For sgd [default: 0; 0.9 for bench]
    #[arg(long, value_name = "M", value_parser = below_one)]
    pub momentum: Option<f64>,
    /// Nesterov's form of --momentum
    #[arg(long)]
    #[serde(default)]
    pub nesterov: bool,
    /// An L2 penalty, or decoupled decay for adamw [default: 0; for dense, 3 over the number of training rows, at most
    /// 0.02]
    #[arg(long, value_name = "W", value_parser = not_negative)]
    pub weight_decay: Option<f64>,
    /// Scale the gradients down to this norm when they exceed it
    #[arg(long, value_name = "NORM", value_parser = above_zero)]
    pub clip_grad_norm: Option<f64>,
    /// The share of each label that is spread over all classes
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, value_parser = share)]
    pub label_smoothing: f64,
    /// Layers to leave as they are, by name, such as conv1,layer1; `body` is all but the last with weights
    #[arg(long, value_name = "LAYERS", value_delimiter = ',')]
    pub freeze: Vec<String>,
    /// Decides the starting weights, the order of samples, augmentation, dropout and any split
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

/// Where a run starts, and how it goes through the data.
#[derive(Args, Clone, Deserialize, Serialize)]
#[command(next_help_heading = "Training")]
pub struct Course {
    /// Stop after this many passes over the data [default: 5; from 10 to 100 for dense]
    #[arg(long, value_name = "N")]
    pub epochs: Option<usize>,
    /// Stop sooner, after this many steps in all
    #[arg(long, value_name = "N")]
    pub steps: Option<usize>,
    /// Stop sooner, once this many epochs have followed the best one on the test samples
    #[arg(long, value_name = "N", value_parser = count)]
    pub patience: Option<usize>,
    /// Save the weights of the best epoch on the test samples, rather than those of the last
    #[arg(long)]
    #[serde(default)]
    pub keep_best: bool,
    /// How the learning rate changes. It spans --epochs, whatever --steps says
    #[arg(long, default_value = "constant", value_parser = ["constant", "cosine", "one-cycle"])]
    pub schedule: String,
    /// Raise the learning rate evenly over this many steps at the start
    #[arg(long, value_name = "STEPS")]
    pub warmup: Option<usize>,
    /// balanced makes every class count alike in the loss, however few samples it has
    #[arg(long, value_name = "HOW")]
    pub class_weights: Option<ClassWeights>,
    /// Random changes to the training images, such as flip,crop
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub augment: Vec<Augment>,
    /// Take the samples in their own order
    #[arg(long)]
    pub no_shuffle: bool,
    /// A safetensors file of starting weights, from tare or PyTorch, or a run folder
    #[arg(long, value_name = "FILE")]
    #[serde(serialize_with = "lossy")]
    pub init: Option<PathBuf>,
    /// Start the last layer with weights afresh, whatever --init has for it
    #[arg(long, requires = "init")]
    pub new_head: bool,
}

#[derive(Args, Clone, Deserialize, Serialize)]
#[command(next_help_heading = "Data", allow_negative_numbers = true)]
pub struct Data {
    /// An image folder, a .csv, an .npz, or a folder of IDX or CIFAR-10 files [default for train: the bundled MNIST
    /// sample]
    #[arg(long, value_name = "PATH")]
    #[serde(serialize_with = "lossy")]
    pub data: Option<PathBuf>,
    /// Test samples that are kept apart from --data
    #[arg(long, value_name = "PATH", requires = "data")]
    #[serde(serialize_with = "lossy")]
    pub test_data: Option<PathBuf>,
    /// The share of each class to test on, such as 0.2; 0 for none [default: 0.2 for image folders and for dense]
    #[arg(long, value_name = "SHARE", conflicts_with = "test_data", num_args = 0..=1, default_missing_value = "0.2", value_parser = below_one)]
    pub hold_out: Option<f64>,
    /// Give the model the mean and std of the training samples, by column or by channel [default: on for dense]
    #[arg(long)]
    #[serde(default)]
    pub standardize: bool,
    /// Names for classes that have only numbers, from the lowest up
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = name)]
    #[serde(default)]
    pub classes: Vec<String>,
    /// Fetch all of MNIST into the cache folder and use it. Nothing else touches the network
    #[arg(long, conflicts_with = "data")]
    pub download: bool,
    /// A folder's address to download from, in place of the public mirrors. May be repeated
    #[arg(long, value_name = "URL", requires = "download")]
    #[serde(skip)]
    pub mirror: Vec<String>,
    #[command(flatten)]
    #[serde(flatten)]
    pub reading: Reading,
}

#[derive(Args, Clone, Deserialize, Serialize)]
#[command(next_help_heading = "Data")]
pub struct Reading {
    /// Leave out images that cannot be decoded
    #[arg(long)]
    pub skip_damaged: bool,
    /// The labels' column in a CSV file: its name, its number from 1, first or last
    #[arg(long, value_name = "COLUMN")]
    pub label_column: Option<String>,
    /// Columns of a CSV file to leave out, by name or by number from 1. May be repeated
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    #[serde(default)]
    pub ignore_column: Vec<String>,
    /// The number for white in an array or a CSV file, such as 1, 255 or 65535, if tare cannot tell
    #[arg(long, value_name = "N", value_parser = above_zero)]
    pub pixel_max: Option<f64>,
    /// Where an array or a CSV row has its channels, if its shape cannot tell
    #[arg(long, value_name = "PLACE")]
    pub channels: Option<Channels>,
}

macro_rules! choices {
    ($($name:ident { $($choice:ident),* })*) => {$(
        #[derive(Clone, Copy, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize, ValueEnum)]
        #[serde(rename_all = "kebab-case")]
        pub enum $name { $($choice),* }
    )*};
}

choices! {
    Precision { F32, Tf32, Bf16 }
    Conv { Auto, Im2col }
    Optimizer { Sgd, Adam, Adamw }
    ClassWeights { Balanced }
    Augment { Flip, Crop }
    Channels { First, Last }
}

fn device(text: &str) -> Result<String, &'static str> {
    let named = text.parse::<Device>().map(|device| device.to_string());
    if text == "auto" { Ok(text.into()) } else { named.map_err(|_| "write auto, cpu, cuda, or cuda:N for card N") }
}

pub fn count(text: &str) -> Result<usize, &'static str> {
    text.trim().parse().ok().filter(|&count| count > 0).ok_or("it must be a whole number from 1 to 2^64 - 1")
}

fn number(text: &str, allowed: fn(f64) -> bool, range: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|&number: &f64| (number as f32).is_finite() && allowed(number));
    number.ok_or_else(|| format!("it must be a number {range}"))
}

fn not_negative(text: &str) -> Result<f64, String> {
    number(text, |number| number >= 0.0, "of 0 or more")
}

fn above_zero(text: &str) -> Result<f64, String> {
    number(text, |number| number > 0.0, "above 0")
}

fn below_one(text: &str) -> Result<f64, String> {
    number(text, |number| (0.0..1.0).contains(&number), "from 0 to below 1")
}

pub fn name(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|name| !name.is_empty()).ok_or("a name cannot be empty")
}

fn share(text: &str) -> Result<f64, String> {
    number(text, |share| (0.0..=1.0).contains(&share), "from 0 to 1")
}

/// JSON cannot hold every path. One that it garbles can be given again on resuming.
fn lossy<S: Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(|path| path.to_string_lossy()).serialize(serializer)
}
