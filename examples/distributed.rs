//! One model on several devices, by a trainer and then by a loop of your own:
//! `cargo build --release --example distributed && mpirun -n 2 target/release/examples/distributed`.

use tare::Result;
use tare::prelude::*;

fn main() -> Result<()> {
    let ranks = Ranks::join()?;
    let data = Mnist::sample()?;
    let model = Architecture::built_in("lenet")?.build()?;

    let trained = Trainer::new(&model, Adam::new(1e-3)).batch_size(128).distributed(&ranks).fit(&data, 2)?;
    if ranks.is_first() {
        trained.history().iter().for_each(|epoch| println!("{epoch}"));
    }

    // Every rank goes through the same batches, and the step takes this rank's part of each.
    model.train();
    let mut optimizer = Sgd::new(0.01).momentum(0.9);
    let mut step = Step::builder().distributed(&ranks).build(data.batch_shapes(128), |batch| {
        let loss = model.forward(&batch[0])?.cross_entropy(&batch[1], 0.0)?;
        optimizer.minimize(&loss, &model)?;
        Ok([loss])
    })?;
    for batch in data.batches(128).shuffle(1) {
        step.run(&batch?)?;
    }
    if ranks.is_first() {
        println!("{} ranks; the last batch's loss is {:.4}", ranks.count(), step.results()?[0].item()?);
        model.save("lenet.safetensors")?;
    }
    Ok(())
}
