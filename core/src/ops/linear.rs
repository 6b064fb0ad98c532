//! The dense layer, and the backward pass that it shares with convolution.

use tare_kernels::{Kernel, Linear, Pass};

use crate::dispatch::{activation_dtype, emit};
use crate::layout::{Layout, row_major};
use crate::trace::{self, Samples, Tail};
use crate::{DType, Result, Tensor, ensure, error};

impl Tensor {
    /// `[.., inputs]` times the transpose of a weight `[outputs, inputs]`, plus a bias.
    pub fn linear(&self, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        self.expect_float("linear")?;
        let &[outputs, inputs] = weight.shape() else {
            return Err(error!(Shape, "linear needs a weight [outputs, inputs], but got {:?}", weight.shape()));
        };
        ensure!(
            self.shape().last() == Some(&inputs),
            Shape,
            "linear: the weight {:?} expects an input [.., {inputs}], but the input is {:?}",
            weight.shape(),
            self.shape()
        );
        check_bias("linear", weight, bias)?;
        let (rows, dtype) = (self.layout.len() / inputs, activation_dtype(self.device));
        let linear = Linear { rows, inputs, outputs, bias: bias.is_some(), relu: false, dtype };
        let samples = Samples::through_layer("linear", self, self.rank() - 1..self.rank(), &[Some(weight), bias]);
        multiply(linear, Weighted::new(self, &row_major(self.rank()), dtype, weight, bias)?, samples)
    }
}

fn multiply(linear: Linear, operands: Weighted, samples: Samples) -> Result<Tensor> {
    let Weighted { x, weight, bias, .. } = &operands;
    let y = x.empty(Layout::contiguous(&[&x.shape()[..x.rank() - 1], &[linear.outputs]].concat())?, linear.dtype)?;
    emit(Kernel::Linear(linear, Pass::Forward), &[Some(x), Some(weight), bias.as_ref()], &[Some(&y)])?;

    let mask = linear.relu.then(|| y.plain());
    let y = operands.track(Tensor { samples, ..y }, mask, move |pass| Kernel::Linear(linear, pass), |_| Ok(Vec::new()));
    Ok(trace::offer(y, move |tail| {
        (tail == Tail::Relu).then(|| multiply(Linear { relu: true, ..linear }, operands.clone(), samples))
    }))
}

pub(super) fn check_bias(operation: &str, weight: &Tensor, bias: Option<&Tensor>) -> Result<()> {
    weight.expect_float(operation)?;
    let Some(bias) = bias else { return Ok(()) };
    let (weight, shape) = (weight.shape(), bias.shape());
    ensure!(shape == &weight[..1], Shape, "{operation}: the bias {shape:?} does not suit the weight {weight:?}");
    bias.expect_float(operation)
}

/// An input, a weight and a bias as kernels take them. Each still leads back to the tensor that it was made from.
#[derive(Clone)]
pub(super) struct Weighted {
    pub x: Tensor,
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    order: Vec<usize>,
}

impl Weighted {
    pub fn new(x: &Tensor, order: &[usize], dtype: DType, weight: &Tensor, bias: Option<&Tensor>) -> Result<Self> {
        let standing_for = |original: &Tensor, dense: Tensor| Tensor { node: original.node.clone(), ..dense };
        let rows = |tensor: &Tensor| tensor.dense_rows(DType::F32).map(|dense| standing_for(tensor, dense));
        let x = standing_for(x, x.dense(order, dtype)?);
        Ok(Self { x, weight: rows(weight)?, bias: bias.map(rows).transpose()?, order: order.to_vec() })
    }

    /// Gives `y` its gradient rule. `extra_inputs` makes what the input gradient's kernel takes after the weight.
    pub fn track(
        &self,
        y: Tensor,
        mask: Option<Tensor>,
        kernel: impl Fn(Pass) -> Kernel + Send + 'static,
        extra_inputs: impl FnOnce(&Tensor) -> Result<Vec<Option<Tensor>>> + Send + 'static,
    ) -> Tensor {
        let (x, weight) = (self.x.plain(), self.weight.plain());
        let (order, has_bias) = (self.order.clone(), self.bias.is_some());
        y.track(&[Some(&self.x), Some(&self.weight), self.bias.as_ref()], move |dy, wanted| {
            let dy = dy.dense(&order, x.dtype)?;
            let mut gradients = vec![None; 3];
            // The weight's gradient goes first, so that the input can be freed before its own gradient exists.
            if wanted[1] || wanted[2] {
                let dweight = dy.empty_f32(weight.shape())?;
                let dbias = has_bias.then(|| dy.empty_f32(&weight.shape()[..1])).transpose()?;
                let inputs = [Some(&dy), mask.as_ref(), Some(&x)];
                emit(kernel(Pass::WeightGradient), &inputs, &[Some(&dweight), dbias.as_ref()])?;
                (gradients[1], gradients[2]) = (Some(dweight), dbias);
            }
            let (layout, dtype) = (Layout::dense(x.shape(), &order)?, x.dtype);
            drop(x);
            if wanted[0] {
                let (dx, extra) = (dy.empty(layout, dtype)?, extra_inputs(&weight)?);
                let mut inputs = vec![Some(&dy), mask.as_ref(), Some(&weight)];
                inputs.extend(extra.iter().map(Option::as_ref));
                emit(kernel(Pass::InputGradient), &inputs, &[Some(&dx)])?;
                gradients[0] = Some(dx);
            }
            Ok(gradients)
        })
    }
}
