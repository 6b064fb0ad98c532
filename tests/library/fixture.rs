//! What PyTorch has computed, from a file in `tests/fixtures`. Whole numbers are stored as floats too.

use safetensors::SafeTensors;
use tare::Result;
use tare::prelude::*;

pub struct Fixture(SafeTensors<'static>);

impl Fixture {
    pub fn new(file: &'static [u8]) -> Self {
        Self(SafeTensors::deserialize(file).unwrap())
    }

    /// Gives the model the weights whose names begin with `prefix`.
    pub fn load(&self, prefix: &str, model: &Model) -> Result<()> {
        model.state_dict().iter().try_for_each(|(name, value)| value.set(self.floats(&format!("{prefix}{name}"))))
    }

    pub fn floats(&self, name: &str) -> Vec<f32> {
        self.0.tensor(name).unwrap().data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
    }

    pub fn indices(&self, name: &str) -> Vec<u32> {
        self.floats(name).into_iter().map(|value| value as u32).collect()
    }

    pub fn shape(&self, name: &str) -> Vec<usize> {
        self.0.tensor(name).unwrap().shape().to_vec()
    }

    pub fn tensor(&self, name: &str, indices: bool, device: Device) -> Result<Tensor> {
        match indices {
            true => Tensor::from_indices(&self.indices(name), &self.shape(name), device),
            false => Tensor::new(&self.floats(name), &self.shape(name), device),
        }
    }

    pub fn values(&self, name: &str, indices: bool) -> Values {
        (if indices { self.indices(name).into() } else { Values::from(self.floats(name)) }).with_shape(self.shape(name))
    }
}
