//! Each case's output and gradients against PyTorch's in float64: at once, planned, and split under a budget.

use std::collections::BTreeMap;

use safetensors::{Dtype, SafeTensors};
use tare::prelude::*;
use tare::{DType, Result, StepBuilder};
use tare_nn::InspectStep;

use crate::cases::{self, Case};

const FILE: &[u8] = include_bytes!("../fixtures/layers.safetensors");
/// The fixture's batch size.
const SAMPLES: usize = 3;
const TOLERANCE: f32 = 2e-5;
/// The cases that mix products with other work, where a GPU takes paths of its own.
const MIXED: [&str; 6] =
    ["transpose_doubling", "transpose_odd", "bilinear_to_size", "group_norm", "cross_attention", "lstm"];

fn stored(case: &Case, key: &str) -> Option<Tensor> {
    thread_local!(static FIXTURE: SafeTensors<'static> = SafeTensors::deserialize(FILE).unwrap());
    let view = FIXTURE.with(|fixture| fixture.tensor(&format!("{}/{key}", case.name)).ok())?;
    let words: Vec<_> = view.data().as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).collect();
    let tensor = match view.dtype() {
        Dtype::I32 => Tensor::from_indices(&words, view.shape(), Device::cpu()),
        _ => Tensor::new(bytemuck::cast_slice(&words), view.shape(), Device::cpu()),
    };
    Some(tensor.unwrap())
}

/// A case with PyTorch's weights, on the fixture's batch repeated some number of times.
struct Trial {
    case: Case,
    /// The case's inputs, then the gradient of its output.
    inputs: Vec<Tensor>,
    /// Zeros that are added to each input of numbers, the same for every sample, to take its gradient under a budget.
    offsets: Vec<Param>,
    repeats: usize,
}

impl Trial {
    fn new(case: Case, repeats: usize, device: Device) -> Result<Self> {
        for (name, parameter) in case.model.state_dict() {
            parameter.set(stored(&case, &name).unwrap().to_vec()?)?;
        }
        let given = (0..).map_while(|place: usize| stored(&case, &place.to_string())).chain(stored(&case, "upstream"));
        let inputs: Vec<_> = given.map(|x| repeated(&x, repeats)?.to_device(device)).collect::<Result<_>>()?;
        let offset = |x: &Tensor| {
            let has_rows = x.shape()[0] == SAMPLES * repeats;
            Param::new(&x.shape()[usize::from(has_rows)..], Init::Constant(0.0))
        };
        Ok(Self { offsets: inputs.iter().map(offset).collect(), case, inputs, repeats })
    }

    /// The output, the gradient of each input of numbers, and those of the parameters.
    fn compute(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (upstream, inputs) = inputs.split_last().unwrap();
        let watched = |(x, offset): (&Tensor, &Param)| match x.dtype() {
            DType::U32 => Ok(x.clone()),
            _ if self.repeats == 1 => x.requires_grad(),
            _ => x + offset.on(x.device())?,
        };
        let inputs = inputs.iter().zip(&self.offsets).map(watched).collect::<Result<Vec<_>>>()?;
        let output = (self.case.code)(&self.case.model, &inputs)?;
        let parameters = || self.offsets.iter().chain(self.case.model.parameters());
        parameters().for_each(Param::zero_grad);
        // A mean over the batch, which is the fixture's sum however often that is repeated.
        ((&output * upstream)?.flatten(1)?.sum(&[1], false)?.mean_all()? * SAMPLES as f32)?.backward()?;
        let gradients = inputs.iter().filter(|_| self.repeats == 1).filter_map(Tensor::grad);
        Ok([output].into_iter().chain(gradients).chain(parameters().filter_map(Param::grad)).collect())
    }

    fn plan(&self, builder: StepBuilder) -> Result<Step> {
        let step = builder.build(&self.inputs[..], |inputs| self.compute(inputs));
        step.map_err(|error| error.context(self.case.name))
    }

    fn expected(&self) -> Result<Vec<(String, Tensor)>> {
        let mut expected = vec![("output".into(), repeated(&stored(&self.case, "output").unwrap(), self.repeats)?)];
        for (place, offset) in self.offsets.iter().enumerate() {
            let Some(gradient) = stored(&self.case, &format!("{place}.grad")) else { continue };
            let is_summed = self.repeats > 1 && offset.shape() != gradient.shape();
            expected.push((format!("input {place}"), if is_summed { gradient.sum(&[0], false)? } else { gradient }));
        }
        for (name, _) in self.case.model.named_parameters() {
            expected.push((name.clone(), stored(&self.case, &format!("{name}.grad")).unwrap()));
        }
        Ok(expected)
    }

    /// The tolerance is a share of each tensor's largest value, or of 1.
    fn judge(&self, results: &[Tensor], tolerance: f32) -> Result<()> {
        let case = self.case.name;
        let expected = self.expected()?;
        assert_eq!(results.len(), expected.len(), "{case}");
        for (found, (name, expected)) in results.iter().zip(expected) {
            assert_eq!(found.shape(), expected.shape(), "{case}: {name}");
            let expected = expected.to_vec()?;
            let limit = tolerance * expected.iter().fold(1.0, |top, value| value.abs().max(top));
            for (place, (found, expected)) in found.to_vec()?.into_iter().zip(expected).enumerate() {
                assert!((found - expected).abs() <= limit, "{case}: {name}[{place}] is {found}, not {expected}");
            }
        }
        Ok(())
    }

    fn judge_run(&self, mut step: Step, tolerance: f32) -> Result<()> {
        step.run(&self.inputs)?;
        self.judge(&step.results()?, tolerance)
    }
}

fn repeated(x: &Tensor, repeats: usize) -> Result<Tensor> {
    Tensor::cat(&vec![x; if x.shape()[0] == SAMPLES { repeats } else { 1 }], 0)
}

pub fn in_f32(device: Device) -> StepBuilder {
    Step::builder().device(device).precision(Precision::F32)
}

/// The first plan that is split, as the budget falls.
pub fn split(builder: StepBuilder, plan: impl Fn(StepBuilder) -> Result<Step>) -> Result<Step> {
    let mut step = plan(builder.clone())?;
    while step.report().micro_batch_size == step.report().batch_size {
        step = plan(builder.clone().memory_budget(Bytes(step.report().peak_bytes * 9 / 10)))?;
    }
    Ok(step)
}

#[test]
fn names_order_and_shapes_are_pytorchs() {
    let header = SafeTensors::read_metadata(FILE).unwrap().1;
    let order: BTreeMap<String, Vec<String>> =
        serde_json::from_str(&header.metadata().as_ref().unwrap()["order"]).unwrap();
    assert_eq!(cases::all().len(), order.len());
    for case in cases::all() {
        let state = case.model.state_dict();
        assert_eq!(state.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>(), order[case.name]);
        state.iter().for_each(|(name, value)| assert_eq!(value.shape(), stored(&case, name).unwrap().shape()));
    }
}

fn at_once(device: Device) -> Result<()> {
    for case in cases::all() {
        let trial = Trial::new(case, 1, device)?;
        trial.judge(&trial.compute(&trial.inputs)?, TOLERANCE)?;
    }
    Ok(())
}

fn planned(device: Device) -> Result<()> {
    for case in cases::all() {
        let trial = Trial::new(case, 1, device)?;
        for checking in [false, true] {
            trial.judge_run(trial.plan(in_f32(device).checking(checking))?, TOLERANCE)?;
        }
    }
    Ok(())
}

fn in_micro_batches(device: Device) -> Result<()> {
    // Whether a step splits does not depend on the device, and a GPU would compile kernels for each size.
    for case in cases::all().into_iter().filter(|case| !device.is_cuda() || MIXED.contains(&case.name)) {
        let trial = Trial::new(case, 1001, device)?;
        trial.judge_run(split(in_f32(device), |builder| trial.plan(builder))?, 5.0 * TOLERANCE)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn with_less_precision() -> Result<()> {
    for case in cases::all().into_iter().filter(|case| MIXED.contains(&case.name)) {
        let trial = Trial::new(case, 1, Device::cuda(0))?;
        for (precision, tolerance) in [(Precision::Tf32, 1e-2), (Precision::Bf16, 1e-1)] {
            trial.judge_run(trial.plan(Step::builder().precision(precision))?, tolerance)?;
        }
    }
    Ok(())
}

on_each_device!(at_once, planned, in_micro_batches);
