//! From options to the library's devices, loaders, models and trainers.

use tare::{
    Adam, AdamW, Architecture, Bytes, CrossEntropy, Device, Loader, MemoryReport, Model, Ranks, Result, Sgd, Trainer,
};
use tare_core::diagnosis::why_cpu;

use super::options::*;
use super::output::{note, printable};
use super::{Failure, Outcome, progress};

const USUAL_MODEL: &str = "lenet";

impl Hardware {
    /// The device, which is not opened yet.
    pub fn choose(&self) -> Result<Device> {
        let device = if self.device == "auto" { Device::auto() } else { self.device.parse()? };
        if device.is_cuda() {
            return Ok(device);
        }
        if let Some(reason) = (self.device == "auto").then(why_cpu).flatten() {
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

    pub fn describe(&self, device: Device, ranks: &Ranks) -> String {
        let others = if ranks.count() > 1 { format!("{} ranks, each like ", ranks.count()) } else { String::new() };
        format!("{others}{device:?} at {}", self.arithmetic(device))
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
    pub fn apply(&self, loader: Loader) -> Loader {
        let loader = self.ignore_column.iter().fold(loader, Loader::ignore_column);
        let mut loader = loader.skip_damaged(self.skip_damaged).on_progress(progress::loading());
        if let Some(column) = &self.label_column {
            loader = loader.label_column(column);
        }
        if let Some(white) = self.pixel_max {
            loader = loader.pixel_max(white as f32);
        }
        if let Some(place) = self.channels {
            loader = loader.channels_last(place == Channels::Last);
        }
        loader
    }
}

impl Learning {
    /// Fills in the defaults, which differ between training and timing.
    pub fn settle(&mut self, timing: bool) -> Outcome {
        let optimizer = if timing { Optimizer::Sgd } else { Optimizer::Adam };
        let is_sgd = *self.optimizer.get_or_insert(optimizer) == Optimizer::Sgd;
        self.weight_decay.get_or_insert(0.0);
        self.lr.get_or_insert(if timing { 0.01 } else { 0.001 });
        let has_momentum = *self.momentum.get_or_insert(if is_sgd && timing { 0.9 } else { 0.0 }) != 0.0;
        require!(is_sgd || !has_momentum, WrongCall, "--momentum needs --optimizer sgd");
        require!(
            has_momentum || !self.nesterov,
            WrongCall,
            "--nesterov needs --optimizer sgd and a --momentum above 0"
        );
        Ok(())
    }

    pub fn name(&self) -> &str {
        self.model.as_deref().unwrap_or(USUAL_MODEL)
    }

    /// The report with the model's name, which the library does not know.
    pub fn label(&self, mut report: MemoryReport) -> MemoryReport {
        if let Some((_, size)) = report.arguments.iter_mut().find(|(name, _)| name == "model") {
            size.insert_str(0, &format!("{} ", printable(self.name())));
        }
        report
    }

    pub fn build(&self, architecture: &Architecture) -> Outcome<Model> {
        let model = architecture.build()?.seed(self.seed);
        let layers = model.layer_names();
        for given in &self.freeze {
            let body = layers.iter().rev().skip(1);
            for name in if given == "body" { body.collect() } else { vec![given] } {
                let wrong = |error| Failure::WrongCall(format!("--freeze: {error}; try {}", layers.join(", ")));
                // Batch norm's running statistics would otherwise go on changing.
                model.freeze(name).and_then(|_| model.keep_in_eval(name)).map_err(wrong)?;
            }
        }
        require!(!model.parameters().is_empty(), Failed, "{}: no layer has weights to train", self.name());
        require!(model.parameters().iter().any(|it| it.is_trainable()), WrongCall, "--freeze leaves nothing to train");
        Ok(model)
    }

    pub fn loss(&self) -> CrossEntropy {
        CrossEntropy::new().label_smoothing(self.label_smoothing as f32)
    }

    pub fn trainer<'a>(&self, model: &Model, hardware: &Hardware, device: Device, ranks: &Ranks) -> Trainer<'a> {
        macro_rules! tuned {
            ($optimizer:expr) => {{
                let optimizer = $optimizer.weight_decay(self.weight_decay.unwrap_or_default());
                if let Some(norm) = self.clip_grad_norm { optimizer.clip_grad_norm(norm) } else { optimizer }.into()
            }};
        }
        let lr = self.lr.unwrap_or_default();
        let optimizer: tare::Optimizer = match self.optimizer {
            Some(Optimizer::Sgd) => {
                tuned!(Sgd::new(lr).momentum(self.momentum.unwrap_or_default()).nesterov(self.nesterov))
            }
            Some(Optimizer::Adam) | None => tuned!(Adam::new(lr)),
            Some(Optimizer::Adamw) => tuned!(AdamW::new(lr)),
        };
        let trainer = Trainer::new(model.clone(), optimizer)
            .loss(self.loss())
            .device(device)
            .precision(hardware.precision())
            .im2col(hardware.conv == Conv::Im2col)
            .distributed(ranks)
            .seed(self.seed);
        if let Some(budget) = hardware.memory_budget { trainer.memory_budget(Bytes(budget)) } else { trainer }
    }
}
