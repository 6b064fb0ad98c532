//! A model of your own with residual connections, trained within a budget: `cargo run --release --example residual`.

use tare::Result;
use tare::prelude::*;

const WIDTH: usize = 24;

struct Block {
    conv1: Conv2d,
    bn1: BatchNorm,
    conv2: Conv2d,
    bn2: BatchNorm,
}

impl Block {
    fn new() -> Self {
        let conv = || Conv2d::new(WIDTH, WIDTH, 3).padding(1).bias(false);
        Self { conv1: conv(), bn1: BatchNorm::new(WIDTH), conv2: conv(), bn2: BatchNorm::new(WIDTH) }
    }
}

impl Module for Block {
    parts!(conv1, bn1, conv2, bn2);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = self.bn1.forward(&self.conv1.forward(x)?)?.relu()?;
        (self.bn2.forward(&self.conv2.forward(&y)?)? + x)?.relu()
    }
}

struct Net {
    stem: Conv2d,
    blocks: Vec<Block>,
    head: Linear,
}

impl Module for Net {
    parts!(stem, blocks, head);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let mut x = self.stem.forward(x)?.relu()?.max_pool2d(2)?;
        for block in &self.blocks {
            x = block.call(&x)?;
        }
        self.head.forward(&x.mean(&[2, 3], false)?)
    }
}

fn main() -> Result<()> {
    let data = Mnist::sample()?;
    let blocks = (0..3).map(|_| Block::new()).collect();
    let net = Net { stem: Conv2d::new(1, WIDTH, 3).padding(1), blocks, head: Linear::new(WIDTH, 10) };
    let trainer = Trainer::new(net, AdamW::new(0.02)).schedule(Schedule::OneCycle);

    // Batch norm rules out micro-batches, so the planner meets this budget by computing activations again.
    let budget = Bytes(trainer.plan(&data)?.peak_bytes * 3 / 5);
    let trained = trainer.memory_budget(budget).fit(&data, 2)?;
    println!("{}\n", trained.report);
    trained.history().iter().for_each(|epoch| println!("{epoch}"));
    Ok(())
}
