//! The language models of `peers/zoo.py`: characters in, and the next character out at each place.

use tare::Result;
use tare::prelude::*;

use crate::images::{Residual, first};

pub const CHARACTERS: usize = 65;
pub const PLACES: usize = 128;
const WIDTH: usize = 128;
const HEADS: usize = 4;
const DEPTH: usize = 4;

/// From `[N, PLACES, CHARACTERS]` to a row of logits for each place.
pub struct Rows;

impl Module for Rows {
    parts!();

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.reshape(&[x.shape()[0] * PLACES, CHARACTERS])
    }
}

struct Gpt {
    tokens: Embedding,
    places: Param,
    body: Sequential,
}

impl Module for Gpt {
    parts!(tokens, places, body);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let x = (self.tokens.forward(ids)? + self.places.on(ids.device())?)?;
        self.body.forward(&x)
    }
}

pub fn gpt() -> Model {
    let normed = || first(LayerNorm::new([WIDTH]));
    let mut body = Sequential::new();
    for _ in 0..DEPTH {
        let attention = MultiheadAttention::new(WIDTH, HEADS).causal(true);
        let dense = normed().push(Linear::new(WIDTH, 4 * WIDTH)).push(Gelu).push(Linear::new(4 * WIDTH, WIDTH));
        body = body.push(Residual::new(normed().push(attention))).push(Residual::new(dense));
    }
    Model::new(Gpt {
        tokens: Embedding::new(CHARACTERS, WIDTH),
        places: Param::new(&[PLACES, WIDTH], Init::Normal(0.02)),
        body: body.push(LayerNorm::new([WIDTH])).push(Linear::new(WIDTH, CHARACTERS)).push(Rows),
    })
}

pub fn lstm() -> Model {
    let body = first(Embedding::new(CHARACTERS, WIDTH)).push(Lstm::new(WIDTH, 2 * WIDTH).num_layers(2));
    Model::new(body.push(Linear::new(2 * WIDTH, CHARACTERS)).push(Rows))
}
