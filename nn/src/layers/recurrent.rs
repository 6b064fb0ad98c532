//! LSTM and GRU. A layer multiplies all its inputs at once, and then goes through the positions in one operation.

use tare_core::graph::{Gating, Scan};
use tare_core::{Init, Param, Result, Tensor, ensure, recurrence};

use super::plain::dropout_now;
use super::weighted::on_device_of;
use crate::module::named;
use crate::{Module, Parts};

/// More than this is a mistake, and listing their parameters could exhaust the host's memory.
const MOST_LAYERS: usize = 1024;

/// The parameters of one layer in one direction. Each pair is for the input, then for the hidden state.
#[derive(Clone, Debug)]
struct Direction {
    layer: usize,
    is_reverse: bool,
    weights: [Param; 2],
    biases: [Option<Param>; 2],
}

/// What the two kinds share.
#[derive(Clone, Debug)]
struct Stack {
    gating: Gating,
    input_size: usize,
    hidden_size: usize,
    num_layers: usize,
    /// 2 if each layer also reads backwards.
    ways: usize,
    bias: bool,
    dropout: f32,
    /// In the order of a state's first axis.
    directions: Vec<Direction>,
}

impl Stack {
    fn new(gating: Gating, input_size: usize, hidden_size: usize) -> Self {
        let directions = Vec::new();
        Self { gating, input_size, hidden_size, num_layers: 1, ways: 1, bias: true, dropout: 0.0, directions }
            .with_parameters()
    }

    /// With new parameters, to suit its settings.
    fn with_parameters(self) -> Self {
        let init = Init::Uniform((self.hidden_size as f64).sqrt().recip() as f32);
        let rows = self.hidden_size.saturating_mul(self.gating.gates());
        let direction = |place: usize| {
            let layer = place / self.ways;
            let inputs = if layer == 0 { self.input_size } else { self.hidden_size.saturating_mul(self.ways) };
            let weights = [inputs, self.hidden_size].map(|columns| Param::new(&[rows, columns], init));
            let biases = std::array::from_fn(|_| self.bias.then(|| Param::new(&[rows], init)));
            Direction { layer, is_reverse: place % self.ways == 1, weights, biases }
        };
        Self { directions: (0..self.num_layers.min(MOST_LAYERS) * self.ways).map(direction).collect(), ..self }
    }

    fn list(&self, parts: &mut Parts) {
        for Direction { layer, is_reverse, weights, biases } in &self.directions {
            let suffix = format!("l{layer}{}", if *is_reverse { "_reverse" } else { "" });
            parts.add(&format!("weight_ih_{suffix}"), &weights[0]);
            parts.add(&format!("weight_hh_{suffix}"), &weights[1]);
            parts.add(&format!("bias_ih_{suffix}"), &biases[0]);
            parts.add(&format!("bias_hh_{suffix}"), &biases[1]);
        }
    }

    fn check(&self, x: &Tensor, state: &[Tensor]) -> Result<()> {
        let Self { input_size, num_layers, .. } = *self;
        let is_possible = (1..=MOST_LAYERS).contains(&num_layers);
        ensure!(is_possible, Invalid, "the number of layers must be from 1 to {MOST_LAYERS}, not {num_layers}");
        let shape = x.shape();
        let suits = shape.len() == 3 && shape[2] == input_size;
        ensure!(suits, Shape, "it needs sequences [N, L, {input_size}], but got {shape:?}");
        let expected = [self.directions.len(), shape[0], self.hidden_size];
        for given in state.iter().map(Tensor::shape) {
            ensure!(given == expected, Shape, "the state for the input {shape:?} must be {expected:?}, not {given:?}");
        }
        Ok(())
    }

    /// The last layer's outputs, as the work of `layer`, and the last state if there is room for it. A state is the
    /// outputs, and then the carry unless that is the same.
    fn run(&self, layer: &impl Module, x: &Tensor, state: &[Tensor], last: &mut [Tensor]) -> Result<Tensor> {
        named(layer, || {
            self.check(x, state)?;
            let dropout = dropout_now(self.dropout)?;
            let len = x.shape()[1];
            let mut x = x.clone();
            let mut ends = vec![Vec::new(); last.len()];
            for (depth, directions) in self.directions.chunks(self.ways).enumerate() {
                let input = if depth == 0 { x } else { x.dropout(dropout)? };
                let mut outputs = Vec::new();
                for (place, direction) in (depth * self.ways..).zip(directions) {
                    let start = self.start(&input, state, place)?;
                    let y = self.sweep(direction, &input, &start, !last.is_empty())?;
                    // The last part is the carry, which follows the outputs.
                    let positions = [len, if direction.is_reverse { 0 } else { len - 1 }];
                    for (ends, position) in ends.iter_mut().rev().zip(positions) {
                        ends.push(y.narrow(1, position, 1)?.squeeze(1)?);
                    }
                    outputs.push(if last.is_empty() { y } else { y.narrow(1, 0, len)? });
                }
                x = if let [forward, reverse] = &outputs[..] {
                    Tensor::cat(&[forward, reverse], 2)?
                } else {
                    outputs.remove(0)
                };
            }
            for (last, ends) in last.iter_mut().zip(ends) {
                *last = Tensor::stack(&ends.iter().collect::<Vec<_>>(), 0)?;
            }
            Ok(x)
        })
    }

    /// The parts of the state that the direction at `place` starts from, as one position of each sample.
    fn start(&self, x: &Tensor, state: &[Tensor], place: usize) -> Result<Vec<Tensor>> {
        if state.is_empty() {
            return Ok(vec![Tensor::zeros(&[x.shape()[0], 1, self.hidden_size], x.device())?]);
        }
        state.iter().map(|part| part.narrow(0, place, 1)?.transpose(0, 1)?.to_f32()).collect()
    }

    fn sweep(&self, direction: &Direction, x: &Tensor, start: &[Tensor], with_last: bool) -> Result<Tensor> {
        let Direction { weights, biases, is_reverse, .. } = direction;
        let inputs = x.linear(&weights[0].on(x.device())?, on_device_of(x, &biases[0])?.as_ref())?;
        let scan = Scan { gating: self.gating, reverse: *is_reverse, with_last };
        let state = [&start[0], &start[start.len() - 1]];
        recurrence(scan, &inputs, state, &weights[1].on(x.device())?, on_device_of(x, &biases[1])?.as_ref())
    }
}

macro_rules! recurrent_layer {
    ($layer:ident, $kind:literal) => {
        impl $layer {
            /// One layer in one direction, with biases.
            pub fn new(input_size: usize, hidden_size: usize) -> Self {
                Self(Stack::new(Gating::$layer, input_size, hidden_size))
            }

            /// The number of layers, each of which reads the outputs of the one before.
            #[must_use]
            pub fn num_layers(self, num_layers: usize) -> Self {
                Self(Stack { num_layers, ..self.0 }.with_parameters())
            }

            /// Whether each layer also reads backwards, which doubles the width of its outputs.
            #[must_use]
            pub fn bidirectional(self, bidirectional: bool) -> Self {
                Self(Stack { ways: 1 + usize::from(bidirectional), ..self.0 }.with_parameters())
            }

            /// Whether it has biases.
            #[must_use]
            pub fn bias(self, bias: bool) -> Self {
                Self(Stack { bias, ..self.0 }.with_parameters())
            }

            setters! {
                /// The probability of dropping a value between two layers in training.
                dropout: f32 => 0.dropout;
            }
        }

        impl Module for $layer {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                self.0.run(self, x, &[], &mut [])
            }

            fn parts(&self, parts: &mut Parts) {
                self.0.list(parts);
            }

            fn kind(&self) -> &'static str {
                $kind
            }
        }
    };
}

/// Long short-term memory, from sequences `[N, L, input_size]` to `[N, L, directions * hidden_size]`: PyTorch's with
/// `batch_first=True`. `forward` starts from a state of zeros, and gives the outputs alone.
#[derive(Clone, Debug)]
pub struct Lstm(Stack);

recurrent_layer!(Lstm, "lstm");

impl Lstm {
    /// The outputs and the last state. A state is the hidden state and the cell state, each
    /// `[num_layers * directions, N, hidden_size]`; `None` is zeros.
    pub fn forward_with_state(&self, x: &Tensor, state: Option<&[Tensor; 2]>) -> Result<(Tensor, [Tensor; 2])> {
        let mut last = [x.clone(), x.clone()];
        Ok((self.0.run(self, x, state.map_or(&[], |parts| parts), &mut last)?, last))
    }
}

/// Gated recurrent units, with the shapes and options of [`Lstm`].
#[derive(Clone, Debug)]
pub struct Gru(Stack);

recurrent_layer!(Gru, "gru");

impl Gru {
    /// The outputs and the last state. A state is `[num_layers * directions, N, hidden_size]`; `None` is zeros.
    pub fn forward_with_state(&self, x: &Tensor, state: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let mut last = x.clone();
        Ok((self.0.run(self, x, state.cloned().as_slice(), std::slice::from_mut(&mut last))?, last))
    }
}
