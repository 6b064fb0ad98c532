//! A hand-written loop, in which each operation runs at once: `cargo run --release --example training_loop`.

use tare::prelude::*;

const POINTS: usize = 256;

fn main() -> tare::Result<()> {
    let device = Device::auto();

    // Two spirals, wound around each other.
    let labels: Vec<u32> = (0..POINTS as u32).map(|index| index % 2).collect();
    let point = |index: usize| {
        let radius = index as f32 / POINTS as f32;
        let angle = 8.0 * radius + std::f32::consts::PI * labels[index] as f32;
        [radius * angle.cos(), radius * angle.sin()]
    };
    let x = Tensor::new(&(0..POINTS).flat_map(point).collect::<Vec<_>>(), &[POINTS, 2], device)?;
    let y = Tensor::from_indices(&labels, &[POINTS], device)?;

    let hidden = Sequential::new().push(Linear::new(2, 64)).push(Gelu).push(Linear::new(64, 64)).push(Gelu);
    let model = Model::new(hidden.push(Linear::new(64, 2)));
    let mut optimizer = Adam::new(0.01);
    for step in 0..=300 {
        let loss = model.forward(&x)?.cross_entropy(&y, 0.0)?;
        model.zero_grad();
        loss.backward()?;
        optimizer.step(&model)?;
        if step % 100 == 0 {
            println!("step {step}: loss {:.4}", loss.item()?);
        }
    }

    model.eval();
    let answers = no_grad(|| model.forward(&x))?.argmax(1)?;
    println!("accuracy {:.1}%", 100.0 * answers.equal(&y)?.mean_all()?.item()?);

    let memory = device.memory()?;
    println!("\nThe measured peak was {}:", memory.peak);
    memory.layers.iter().for_each(|layer| println!("{:>12}  {}", layer.at_peak, layer.name));
    Ok(())
}
