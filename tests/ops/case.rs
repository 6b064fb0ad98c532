//! What is tested: some tensor code, its inputs, and the right result and gradients.

use std::ops::Deref;

use tare_core::{Param, Result, Tensor};

use crate::random::Random;
use crate::reference::{Array, Pullback};

/// A case's inputs as tensors, and as the parameters that they come from.
pub struct Inputs<'a> {
    pub tensors: Vec<Tensor>,
    pub parameters: &'a [Param],
}

impl Deref for Inputs<'_> {
    type Target = [Tensor];

    fn deref(&self) -> &[Tensor] {
        &self.tensors
    }
}

pub trait Code: Fn(&Inputs) -> Result<Tensor> + 'static {}
impl<F: Fn(&Inputs) -> Result<Tensor> + 'static> Code for F {}

/// What lower precision does to a case.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    /// Results move a little.
    Small,
    /// Nothing: every value is exact.
    None,
    /// It could flip a ReLU or a maximum, so the case runs only in `f32`.
    Decisive,
}

pub struct Case {
    pub name: String,
    pub inputs: Vec<Array>,
    pub code: Box<dyn Code>,
    pub output: Array,
    pub upstream: Array,
    /// Of the first inputs; none if the output has no gradient.
    pub gradients: Vec<Array>,
    pub rounding: Rounding,
    /// How many of the first inputs may arrive as `bf16`.
    pub activations: usize,
}

fn weighted_sum(values: &Array, weights: &Array) -> f64 {
    values.iter().zip(weights).map(|(value, weight)| value * weight).sum()
}

/// The slope of `function` as one of its inputs moves along `direction`.
fn central_difference(inputs: &[Array], input: usize, direction: &Array, function: impl Fn(&[Array]) -> f64) -> f64 {
    const STEP: f64 = 1e-7;
    let at = |step| {
        let mut moved = inputs.to_vec();
        moved[input].scaled_add(step, direction);
        function(&moved)
    };
    (at(STEP) - at(-STEP)) / (2.0 * STEP)
}

impl Case {
    /// The gradients are those for an upstream gradient of ones.
    pub fn known(
        name: impl ToString,
        inputs: Vec<Array>,
        code: impl Code,
        output: Array,
        gradients: Vec<Array>,
    ) -> Self {
        let (name, upstream, activations) = (name.to_string(), Array::ones(output.shape()), inputs.len());
        Self { name, inputs, code: Box::new(code), output, upstream, gradients, rounding: Rounding::Small, activations }
    }

    /// A small case, whose gradients are finite differences of the reference, element by element.
    pub fn differenced(
        name: impl ToString,
        inputs: Vec<Array>,
        code: impl Code,
        reference: impl Fn(&[Array]) -> Array,
    ) -> Self {
        let output = reference(&inputs);
        let upstream = Random::new().distinct(output.shape());
        let gradient = |(input, values): (usize, &Array)| {
            Array::from_shape_fn(values.shape(), |place| {
                let mut direction = Array::zeros(values.shape());
                direction[place] = 1.0;
                central_difference(&inputs, input, &direction, |moved| weighted_sum(&reference(moved), &upstream))
            })
        };
        let gradients = inputs.iter().enumerate().map(gradient).collect();
        Self { upstream, ..Self::known(name, inputs, code, output, gradients) }
    }

    /// A layer, whose reference has a formula for its gradients. Unless the values are exact, and so full of ties, that
    /// formula is itself checked against a finite difference in a random direction.
    pub fn layer(
        name: impl ToString,
        inputs: Vec<Array>,
        rounding: Rounding,
        code: impl Code,
        reference: impl Fn(&[Array]) -> (Array, Pullback),
    ) -> Self {
        let (name, mut random, (output, pullback)) = (name.to_string(), Random::new(), reference(&inputs));
        let exact = rounding == Rounding::None;
        let upstream = if exact { random.integers(output.shape()) } else { random.distinct(output.shape()) };
        let gradients = pullback(&upstream);
        for (input, gradient) in gradients.iter().enumerate().filter(|_| !exact) {
            let direction = random.reals(gradient.shape());
            let slope = central_difference(&inputs, input, &direction, |at| weighted_sum(&reference(at).0, &upstream));
            let formula = weighted_sum(gradient, &direction);
            let close = (slope - formula).abs() < 1e-4 * (1.0 + weighted_sum(gradient, gradient).sqrt());
            assert!(close, "{name}: the reference's gradient {input} gives {formula}, a finite difference {slope}");
        }
        Self { upstream, rounding, activations: 1, ..Self::known(name, inputs, code, output, gradients) }
    }
}
