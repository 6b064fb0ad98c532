//! LSTM and GRU. A layer multiplies all its inputs at once, and then takes one product and one chain a position.

use tare_core::{Init, Param, Result, Tensor, ensure};

use super::plain::dropout_now;
use super::weighted::on_device_of;
use crate::module::named;
use crate::{Module, Parts};

/// More than this is a mistake, and listing their parameters could exhaust the host's memory.
const MOST_LAYERS: usize = 1024;

/// The next state, from each gate's share of the input, its share of the hidden state, and the state. A state is `S`
/// tensors `[N, hidden_size]`, of which the first is the output.
type Cell<const S: usize> = fn(&[Tensor], &[Tensor], &[Tensor; S]) -> Result<[Tensor; S]>;

fn lstm_cell(input: &[Tensor], hidden: &[Tensor], [_, cell]: &[Tensor; 2]) -> Result<[Tensor; 2]> {
    let gate = |place: usize| &input[place] + &hidden[place];
    let written = (gate(0)?.sigmoid()? * gate(2)?.tanh()?)?;
    let cell = ((gate(1)?.sigmoid()? * cell)? + written)?;
    Ok([(gate(3)?.sigmoid()? * cell.tanh()?)?, cell])
}

fn gru_cell(input: &[Tensor], hidden: &[Tensor], [state]: &[Tensor; 1]) -> Result<[Tensor; 1]> {
    let reset = (&input[0] + &hidden[0])?.sigmoid()?;
    let update = (&input[1] + &hidden[1])?.sigmoid()?;
    let new = (&input[2] + (reset * &hidden[2])?)?.tanh()?;
    Ok([((update * (state - &new)?)? + new)?])
}

/// The parameters of one layer in one direction. Each pair is for the input, then for the hidden state.
#[derive(Clone, Debug)]
struct Direction {
    /// What PyTorch's names end in, such as `l0_reverse`.
    suffix: String,
    is_reverse: bool,
    weights: [Param; 2],
    biases: [Option<Param>; 2],
}

/// What the two kinds share.
#[derive(Clone, Debug)]
struct Stack {
    gates: usize,
    input_size: usize,
    hidden_size: usize,
    num_layers: usize,
    bidirectional: bool,
    bias: bool,
    dropout: f32,
    /// In the order of a state's first axis.
    directions: Vec<Direction>,
}

impl Stack {
    fn new(gates: usize, input_size: usize, hidden_size: usize) -> Self {
        let directions = Vec::new();
        Self {
            gates,
            input_size,
            hidden_size,
            num_layers: 1,
            bidirectional: false,
            bias: true,
            dropout: 0.0,
            directions,
        }
        .with_parameters()
    }

    fn ways(&self) -> usize {
        1 + usize::from(self.bidirectional)
    }

    /// With new parameters, to suit its settings.
    fn with_parameters(self) -> Self {
        let init = Init::Uniform((self.hidden_size as f64).sqrt().recip() as f32);
        let rows = self.hidden_size.saturating_mul(self.gates);
        let direction = |place: usize| {
            let layer = place / self.ways();
            let is_reverse = place % self.ways() == 1;
            let inputs = if layer == 0 { self.input_size } else { self.hidden_size.saturating_mul(self.ways()) };
            Direction {
                suffix: format!("l{layer}{}", if is_reverse { "_reverse" } else { "" }),
                is_reverse,
                weights: [inputs, self.hidden_size].map(|columns| Param::new(&[rows, columns], init)),
                biases: std::array::from_fn(|_| self.bias.then(|| Param::new(&[rows], init))),
            }
        };
        Self { directions: (0..self.num_layers.min(MOST_LAYERS) * self.ways()).map(direction).collect(), ..self }
    }

    fn list(&self, parts: &mut Parts) {
        for Direction { suffix, weights, biases, .. } in &self.directions {
            parts.add(&format!("weight_ih_{suffix}"), &weights[0]);
            parts.add(&format!("weight_hh_{suffix}"), &weights[1]);
            parts.add(&format!("bias_ih_{suffix}"), &biases[0]);
            parts.add(&format!("bias_hh_{suffix}"), &biases[1]);
        }
    }

    fn check(&self, x: &Tensor, state: &[&Tensor]) -> Result<()> {
        let Self { input_size, num_layers, .. } = *self;
        let is_possible = (1..=MOST_LAYERS).contains(&num_layers);
        ensure!(is_possible, Invalid, "the number of layers must be from 1 to {MOST_LAYERS}, not {num_layers}");
        let shape = x.shape();
        let suits = shape.len() == 3 && shape[2] == input_size;
        ensure!(suits, Shape, "it needs sequences [N, L, {input_size}], but got {shape:?}");
        let expected = [self.directions.len(), shape[0], self.hidden_size];
        for given in state.iter().map(|part| part.shape()) {
            ensure!(given == expected, Shape, "the state for the input {shape:?} must be {expected:?}, not {given:?}");
        }
        Ok(())
    }

    /// The last layer's outputs, and the last state, as the work of `layer`.
    fn run<const S: usize>(
        &self,
        layer: &impl Module,
        cell: Cell<S>,
        x: &Tensor,
        state: Option<[&Tensor; S]>,
    ) -> Result<(Tensor, [Tensor; S])> {
        let mut last = std::array::from_fn(|_| x.clone());
        let outputs = named(layer, || {
            self.check(x, state.as_ref().map_or(&[], |parts| parts))?;
            let dropout = dropout_now(self.dropout)?;
            let mut x = x.clone();
            let mut ends = Vec::new();
            for (depth, directions) in self.directions.chunks(self.ways()).enumerate() {
                let input = if depth == 0 { x } else { x.dropout(dropout)? };
                let mut outputs = Vec::new();
                for direction in directions {
                    let start = each(|part| self.start(&input, state.map(|parts| parts[part]), ends.len()))?;
                    let (output, end) = self.sweep(direction, cell, &input, start)?;
                    outputs.push(output);
                    ends.push(end);
                }
                x = if let [forward, reverse] = &outputs[..] {
                    Tensor::cat(&[forward, reverse], 2)?
                } else {
                    outputs.remove(0)
                };
            }
            last = each(|part| Tensor::stack(&ends.iter().map(|end| &end[part]).collect::<Vec<_>>(), 0))?;
            Ok(x)
        })?;
        Ok((outputs, last))
    }

    /// One part of the state that the direction at `place` starts from.
    fn start(&self, x: &Tensor, given: Option<&Tensor>, place: usize) -> Result<Tensor> {
        let start = match given {
            Some(given) => given.narrow(0, place, 1)?.squeeze(0)?,
            None => Tensor::zeros(&[x.shape()[0], self.hidden_size], x.device())?,
        };
        // What is carried along a whole sequence is not rounded to a lower precision.
        start.to_f32()
    }

    /// One direction's outputs, and its last state.
    fn sweep<const S: usize>(
        &self,
        direction: &Direction,
        cell: Cell<S>,
        x: &Tensor,
        mut state: [Tensor; S],
    ) -> Result<(Tensor, [Tensor; S])> {
        let Direction { weights, biases, is_reverse, .. } = direction;
        let inputs = x.linear(&weights[0].on(x.device())?, on_device_of(x, &biases[0])?.as_ref())?;
        let weight = weights[1].on(x.device())?;
        let bias = on_device_of(x, &biases[1])?;
        let len = x.shape()[1];
        let mut outputs = Vec::new();
        for step in 0..len {
            let input = inputs.narrow(1, if *is_reverse { len - 1 - step } else { step }, 1)?.squeeze(1)?;
            let hidden = state[0].linear(&weight, bias.as_ref())?;
            // Cut before they are added, since a view in the middle of a chain would end it.
            state = cell(&input.chunk(self.gates, 1)?, &hidden.chunk(self.gates, 1)?, &state)?;
            outputs.push(state[0].clone());
        }
        if *is_reverse {
            outputs.reverse();
        }
        Ok((Tensor::stack(&outputs.iter().collect::<Vec<_>>(), 1)?, state))
    }
}

/// The state whose parts `make` gives.
fn each<const S: usize>(make: impl Fn(usize) -> Result<Tensor>) -> Result<[Tensor; S]> {
    let parts = (0..S).map(make).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|part| parts[part].clone()))
}

macro_rules! recurrent_layer {
    ($layer:ident, $kind:literal, $gates:literal) => {
        impl $layer {
            /// One layer in one direction, with biases.
            pub fn new(input_size: usize, hidden_size: usize) -> Self {
                Self(Stack::new($gates, input_size, hidden_size))
            }

            /// The number of layers, each of which reads the outputs of the one before.
            #[must_use]
            pub fn num_layers(self, num_layers: usize) -> Self {
                Self(Stack { num_layers, ..self.0 }.with_parameters())
            }

            /// Whether each layer also reads backwards, which doubles the width of its outputs.
            #[must_use]
            pub fn bidirectional(self, bidirectional: bool) -> Self {
                Self(Stack { bidirectional, ..self.0 }.with_parameters())
            }

            /// Whether it has biases.
            #[must_use]
            pub fn bias(self, bias: bool) -> Self {
                Self(Stack { bias, ..self.0 }.with_parameters())
            }

            /// The probability of dropping a value between two layers in training.
            #[must_use]
            pub fn dropout(self, dropout: f32) -> Self {
                Self(Stack { dropout, ..self.0 })
            }
        }

        impl Module for $layer {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                Ok(self.forward_with_state(x, None)?.0)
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

recurrent_layer!(Lstm, "lstm", 4);

impl Lstm {
    /// The outputs and the last state. A state is the hidden state and the cell state, each
    /// `[num_layers * directions, N, hidden_size]`; `None` is zeros.
    pub fn forward_with_state(&self, x: &Tensor, state: Option<&[Tensor; 2]>) -> Result<(Tensor, [Tensor; 2])> {
        self.0.run(self, lstm_cell, x, state.map(<[Tensor; 2]>::each_ref))
    }
}

/// Gated recurrent units, with the shapes and options of [`Lstm`].
#[derive(Clone, Debug)]
pub struct Gru(Stack);

recurrent_layer!(Gru, "gru", 3);

impl Gru {
    /// The outputs and the last state. A state is `[num_layers * directions, N, hidden_size]`; `None` is zeros.
    pub fn forward_with_state(&self, x: &Tensor, state: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let (outputs, [last]) = self.0.run(self, gru_cell, x, state.map(|state| [state]))?;
        Ok((outputs, last))
    }
}
