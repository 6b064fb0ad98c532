//! The dense layer.

use crate::graph::{Dense, Op, Pass};
use crate::layout::resized;
use crate::{Result, Tensor, ensure, error};

impl Tensor {
    /// `[.., inputs]` times the transpose of a weight `[outputs, inputs]`, plus a bias.
    pub fn linear(&self, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        self.expect_float("linear")?;
        let &[outputs, inputs] = weight.shape() else {
            return Err(error!(Shape, "linear needs a weight [outputs, inputs], but got {:?}", weight.shape()));
        };
        let shape = self.shape();
        let wants = || format!("the weight {:?} expects an input [.., {inputs}]", weight.shape());
        ensure!(shape.last() == Some(&inputs), Shape, "linear: {}, but the input is {shape:?}", wants());
        check_bias("linear", weight, bias)?;
        let op = Op::Linear(Dense { bias: bias.is_some(), relu: false }, Pass::Forward);
        let operands: Vec<_> = [self, weight].into_iter().chain(bias).collect();
        Self::apply(op, &operands, &resized(shape, shape.len() - 1, outputs))
    }
}

pub(super) fn check_bias(operation: &str, weight: &Tensor, bias: Option<&Tensor>) -> Result<()> {
    weight.expect_float(operation)?;
    let Some(bias) = bias else { return Ok(()) };
    let weight = weight.shape();
    let shape = bias.shape();
    ensure!(shape == &weight[..1], Shape, "{operation}: the bias {shape:?} does not suit the weight {weight:?}");
    bias.expect_float(operation)
}
