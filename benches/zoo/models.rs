//! The list of models, with their random data and their training step.

use tare::prelude::*;
use tare::{InputShapes, Result};

use crate::text::{self, CHARACTERS, PLACES};
use crate::{images, relatives};

/// What a model is given, and what it must answer.
#[derive(Clone, Copy)]
enum Task {
    /// One of ten classes for an image of this shape.
    Classify([usize; 3]),
    /// One of ten classes for each pixel of an image of this shape.
    Segment([usize; 3]),
    /// A character for each place.
    NextCharacter,
}

pub struct Entry {
    pub name: &'static str,
    pub build: fn() -> Model,
    pub usual_batch: usize,
    task: Task,
}

const CIFAR: Task = Task::Classify([3, 32, 32]);

pub const ZOO: &[Entry] = &[
    Entry { name: "dropnet", build: images::dropnet, usual_batch: 100, task: Task::Classify([1, 28, 28]) },
    Entry { name: "vgg", build: images::vgg, usual_batch: 100, task: CIFAR },
    Entry { name: "resnet9", build: images::resnet9, usual_batch: 512, task: CIFAR },
    Entry { name: "resnet20", build: images::resnet20, usual_batch: 100, task: CIFAR },
    Entry { name: "resnet18", build: images::resnet18, usual_batch: 64, task: Task::Classify([3, 224, 224]) },
    Entry { name: "mobilenet", build: images::mobilenet, usual_batch: 100, task: Task::Classify([3, 96, 96]) },
    Entry { name: "gpt", build: text::gpt, usual_batch: 64, task: Task::NextCharacter },
    Entry { name: "lstm", build: text::lstm, usual_batch: 64, task: Task::NextCharacter },
    Entry { name: "unet", build: images::unet, usual_batch: 20, task: Task::Segment([3, 96, 96]) },
];

pub const RELATIVES: &[Entry] = &[
    Entry { name: "convmixer", build: relatives::convmixer, usual_batch: 100, task: CIFAR },
    Entry { name: "inception", build: relatives::inception, usual_batch: 100, task: CIFAR },
    Entry { name: "densenet", build: relatives::densenet, usual_batch: 100, task: CIFAR },
    Entry { name: "vit", build: relatives::vit, usual_batch: 100, task: CIFAR },
    Entry { name: "unrolled", build: relatives::unrolled, usual_batch: 64, task: Task::NextCharacter },
];

impl Entry {
    /// Random inputs and labels, on the CPU.
    pub fn batch(&self, size: usize) -> Result<[Tensor; 2]> {
        Ok(match self.task {
            Task::Classify([channels, height, width]) => {
                [Tensor::randn(&[size, channels, height, width], Device::cpu())?, indices(10, &[size])?]
            }
            Task::Segment([channels, height, width]) => {
                [Tensor::randn(&[size, channels, height, width], Device::cpu())?, indices(10, &[size, height, width])?]
            }
            Task::NextCharacter => [indices(CHARACTERS, &[size, PLACES])?, indices(CHARACTERS, &[size * PLACES])?],
        })
    }
}

fn indices(limit: usize, shape: &[usize]) -> Result<Tensor> {
    let shares = Tensor::rand(shape, Device::cpu())?.to_vec()?;
    let values: Vec<_> = shares.iter().map(|&share| (f64::from(share) * limit as f64) as u32).collect();
    Tensor::from_indices(&values, shape, Device::cpu())
}

/// Forward, cross-entropy, backward and SGD with momentum; its result is the loss. As in PyTorch's captured step, the
/// batch is a part of the step, and stays on the device.
pub fn training_step(model: &Model, [x, y]: &[Tensor; 2], device: Device, precision: Precision) -> Result<Step> {
    let mut optimizer = Sgd::new(0.01).momentum(0.9);
    Step::builder().device(device).precision(precision).build(InputShapes::new(), |_| {
        let loss = model.forward(&x.to_device(device)?)?.cross_entropy(&y.to_device(device)?, 0.0)?;
        optimizer.minimize(&loss, model)?;
        Ok([loss])
    })
}

pub fn parameter_count(model: &Model) -> usize {
    model.parameters().iter().map(|parameter| parameter.shape().iter().product::<usize>()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_model_plans_and_has_as_many_parameters_as_pytorch_counts() -> Result<()> {
        let mut counts = Vec::new();
        for entry in ZOO {
            let model = (entry.build)();
            training_step(&model, &entry.batch(2)?, Device::cpu(), Precision::F32)?;
            counts.push(parameter_count(&model));
        }
        assert_eq!(counts, [1_199_882, 1_148_874, 6_573_130, 272_474, 11_181_642, 300_474, 826_433, 946_625, 949_002]);
        Ok(())
    }

    #[test]
    fn ranks_can_share_each_model() -> Result<()> {
        for entry in ZOO {
            let model = (entry.build)();
            let [x, y] = entry.batch(5)?;
            let mut optimizer = Sgd::new(0.01);
            let builder = Step::builder().device(Device::cuda(0)).distributed(&Ranks::for_planning(2)?);
            // Only an input with a row for each sample is shared out.
            let y = if matches!(entry.task, Task::NextCharacter) { y.reshape(&[5, PLACES])? } else { y };
            let step = builder.build(&[x, y], |batch| {
                optimizer.minimize(&model.forward(&batch[0])?.cross_entropy(&batch[1], 0.0)?, &model).map(|()| [])
            });
            assert_eq!(step.map_err(|error| error.context(entry.name))?.report().micro_batch_size, 3);
        }
        Ok(())
    }
}
