//! From options to the library's devices, data, models and trainers.

use std::path::Path;

use tare::{
    Adam, AdamW, Architecture, Bytes, Dataset, Device, Loader, Loss, MemoryReport, Mnist, Model, Param, Result, Sgd,
    Trainer,
};
use tare_nn::files::{BUILT_IN, head, layer_names};

use super::folder::weights_at;
use super::options::*;
use super::output::{note, printable};
use super::{Failure, Outcome, progress};

pub fn cores() -> u16 {
    tare_core::diagnosis::cores().min(1024) as u16
}

impl Hardware {
    /// The device, which is not opened yet.
    pub fn choose(&self) -> Result<Device> {
        let device = if self.device == "auto" { Device::auto() } else { self.device.parse()? };
        if device.is_cuda() {
            return Ok(device);
        }
        if let Some(reason) = (self.device == "auto").then(tare_core::diagnosis::why_cpu).flatten() {
            note(format!("Using the CPU: {reason}"));
        }
        if self.precision.is_some_and(|precision| precision != Precision::F32) {
            note(format!("The CPU works in f32: --precision {} applies only to a GPU", self.precision()));
        }
        self.threads.map_or(Ok(device), |threads| Device::cpu_with_threads(threads.into()))
    }

    pub fn arithmetic(&self, device: Device) -> tare::Precision {
        if device.is_cuda() { self.precision() } else { tare::Precision::F32 }
    }

    pub fn describe(&self, device: Device) -> String {
        format!("{device:?} at {}", self.arithmetic(device))
    }

    pub fn precision(&self) -> tare::Precision {
        match self.precision {
            Some(Precision::F32) => tare::Precision::F32,
            Some(Precision::Tf32) | None => tare::Precision::Tf32,
            Some(Precision::Bf16) => tare::Precision::Bf16,
        }
    }
}

impl Reading {
    pub fn loader(&self, shape: &[usize]) -> Loader {
        let mut loader = Loader::new(shape).skip_damaged(self.skip_damaged).on_progress(progress::loading());
        if let Some(column) = &self.label_column {
            loader = loader.label_column(column);
        }
        if let Some(place) = self.channels {
            loader = loader.channels_last(place == Channels::Last);
        }
        loader
    }
}

impl Data {
    /// With `lazy`, images are listed but not decoded.
    pub fn open(&self, shape: &[usize], seed: u64, lazy: bool) -> Result<Dataset> {
        let loader = self.mirror.iter().fold(self.reading.loader(shape).seed(seed).lazy(lazy), Loader::mirror);
        match (&self.data, &self.test_data) {
            (Some(train), Some(test)) => loader.open_with_test(train, test),
            (Some(path), None) => loader.open(path),
            _ if self.download => loader.download_mnist(),
            _ => Mnist::sample()?.resized(shape),
        }
    }
}

/// A built-in model by its name, or a model file by its path.
pub fn architecture(model: &str) -> Outcome<Architecture> {
    if Path::new(model).is_file() && !BUILT_IN.contains(&model) || model.contains(['.', '/', '\\']) {
        return Ok(Architecture::open(model)?);
    }
    Architecture::built_in(model).map_err(|error| Failure::WrongCall(format!("{error}, or give a model file's path")))
}

impl Learning {
    /// Fills in the defaults, which differ between training and timing.
    pub fn settle(&mut self, timing: bool) -> Outcome {
        let (optimizer, lr, momentum) =
            if timing { (Optimizer::Sgd, 0.01, 0.9) } else { (Optimizer::Adam, 0.001, 0.0) };
        let is_sgd = *self.optimizer.get_or_insert(optimizer) == Optimizer::Sgd;
        self.lr.get_or_insert(lr);
        if *self.momentum.get_or_insert(if is_sgd { momentum } else { 0.0 }) != 0.0 && !is_sgd {
            return Err(Failure::WrongCall("--momentum needs --optimizer sgd".into()));
        }
        Ok(())
    }

    /// Gives a built-in model an output for each of the data's classes.
    pub fn widen(&self, architecture: Architecture, data: &Dataset) -> Outcome<Architecture> {
        match data.classes().len() {
            0 => Err(Failure::Failed("the targets are not class labels; regression needs the library".into())),
            classes if BUILT_IN.contains(&self.model.as_str()) => Ok(architecture.with_outputs(classes)?),
            _ => Ok(architecture),
        }
    }

    /// The report with the model's name, which the library does not know.
    pub fn label(&self, mut report: MemoryReport) -> MemoryReport {
        if let Some((_, size)) = report.arguments.iter_mut().find(|(name, _)| name == "model") {
            size.insert_str(0, &format!("{} ", printable(&self.model)));
        }
        report
    }

    pub fn build(&self, architecture: &Architecture) -> Outcome<Model> {
        let model = architecture.build()?.seed(self.seed);
        let (layers, head) = (layer_names(&model), head(&model));
        for given in &self.freeze {
            let body = layers.iter().filter(|&name| *name != head);
            for name in if given == "body" { body.collect() } else { vec![given] } {
                let wrong = |error| Failure::WrongCall(format!("--freeze: {error}; try {}", layers.join(", ")));
                // Batch norm's running statistics would otherwise go on changing.
                model.freeze(name).and_then(|_| model.keep_in_eval(name)).map_err(wrong)?;
            }
        }
        if model.parameters().is_empty() {
            return Err(Failure::Failed(format!("{}: no layer has weights to train", self.model)));
        } else if !model.parameters().iter().any(Param::is_trainable) {
            return Err(Failure::WrongCall("--freeze leaves nothing to train".into()));
        }
        Ok(model)
    }

    pub fn trainer<'a>(&self, model: &Model, hardware: &Hardware, device: Device, batch_size: usize) -> Trainer<'a> {
        macro_rules! tuned {
            ($optimizer:expr) => {{
                let optimizer = $optimizer.weight_decay(self.weight_decay);
                if let Some(norm) = self.clip_grad_norm { optimizer.clip_grad_norm(norm) } else { optimizer }.into()
            }};
        }
        let lr = self.lr.unwrap_or_default();
        let optimizer: tare::Optimizer = match self.optimizer {
            Some(Optimizer::Sgd) => tuned!(Sgd::new(lr).momentum(self.momentum.unwrap_or_default())),
            Some(Optimizer::Adam) | None => tuned!(Adam::new(lr)),
            Some(Optimizer::Adamw) => tuned!(AdamW::new(lr)),
        };
        let trainer = Trainer::new(model.clone(), optimizer)
            .loss(Loss::smoothed_cross_entropy(self.label_smoothing as f32))
            .device(device)
            .precision(hardware.precision())
            .im2col(hardware.conv == Conv::Im2col)
            .batch_size(batch_size)
            .seed(self.seed);
        if let Some(budget) = hardware.memory_budget { trainer.memory_budget(Bytes(budget)) } else { trainer }
    }
}

impl Course {
    pub fn apply<'a>(&self, trainer: Trainer<'a>, input: &[usize]) -> Trainer<'a> {
        let schedule = match self.schedule {
            Schedule::Constant => tare::Schedule::Constant,
            Schedule::Cosine => tare::Schedule::Cosine,
            Schedule::OneCycle => tare::Schedule::OneCycle,
        };
        // An eighth of the shorter side, as in the usual recipe of 4 pixels in 32.
        let shift = (input.iter().skip(1).min().unwrap_or(&0) / 8).clamp(1, 127);
        trainer
            .max_steps(self.steps.unwrap_or(usize::MAX))
            .schedule(schedule)
            .shuffle(!self.no_shuffle)
            .random_flip(self.augment.contains(&Augment::Flip))
            .random_crop(if self.augment.contains(&Augment::Crop) { shift } else { 0 })
    }

    pub fn initialize(&self, model: &Model) -> Outcome {
        let (Some(path), head) = (&self.init.as_deref().map(weights_at), head(model)) else { return Ok(()) };
        model.load_except(path, self.new_head.then_some(head.as_str()).as_slice()).map_err(|error| {
            let only_the_head = !self.new_head && model.load_except(path, &[&head]).is_ok();
            let advice = if only_the_head { "\nAdd --new-head to load all but the last layer" } else { "" };
            Failure::Failed(format!("{error}{advice}"))
        })
    }
}
