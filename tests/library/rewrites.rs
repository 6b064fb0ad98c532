//! What the rewrites make of a graph, as the report shows it.

use tare::prelude::*;
use tare::{ConvOptions, InputShapes, MemoryReport, Result};
use tare_core::batch_norm;

use crate::support::*;

fn plan(shape: &[usize], body: impl Fn(&Tensor) -> Result<Tensor>) -> Result<MemoryReport> {
    let builder = Step::builder().device(Device::cpu_with_threads(2)?);
    Ok(builder.build(InputShapes::new().floats(shape), |inputs| Ok([body(&inputs[0])?]))?.report())
}

fn training_plan(model: impl Into<Model>, sample: &[usize]) -> Result<MemoryReport> {
    trainer(model, sgd(), Device::cpu_with_threads(2)?).batch_size(16).plan(&images(16, 0, sample)?)
}

pub fn kernels(report: &MemoryReport, name: &str) -> usize {
    report.timeline.iter().filter(|moment| moment.name.starts_with(name)).count()
}

#[test]
fn work_on_elements_and_its_folds_is_one_kernel() -> Result<()> {
    let norm = LayerNorm::new([48]);
    type Body<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;
    let bodies: [Body; 6] = [
        &|x| x.softmax(-1),
        &|x| norm.forward(x),
        &|x| x * x.softplus()?.tanh()?,
        &|x| (x * 0.3)?.log_softmax(0)?.exp()? + x,
        &|x| ((x - 1.0)?.square()?.sum(&[1], false)? + 1e-6)?.sqrt(),
        &|x| {
            let weights = (x - x.max(&[1], true)?)?.exp()?;
            &weights / weights.sum(&[1], true)?
        },
    ];
    for (place, body) in bodies.into_iter().enumerate() {
        assert_eq!(plan(&[32, 48], body)?.timeline.len(), 1, "body {place}");
    }
    Ok(())
}

#[test]
fn layers_fuse_however_they_are_written() -> Result<()> {
    let filter = Param::new(&[8, 3, 3, 3], Init::Uniform(0.1));
    let matrix = Param::new(&[8, 12], Init::Uniform(0.1));
    let bias = Param::new(&[8], Init::Uniform(0.1));
    let convolved = plan(&[4, 3, 12, 12], |x| {
        let y = x.conv2d(&filter.on(x.device())?, None, ConvOptions::default())?;
        (bias.on(x.device())?.reshape(&[1, 8, 1, 1])? + y)?.to_f32()?.max_pool2d(2)?.relu()
    })?;
    // The other two turn the images channels-last, and back.
    assert_eq!(convolved.timeline.len(), 3, "{convolved}");
    let multiplied =
        plan(&[4, 12], |x| (x.matmul(&matrix.on(x.device())?.transpose(0, 1)?)? + bias.on(x.device())?)?.relu())?;
    assert_eq!(multiplied.timeline.len(), 1, "{multiplied}");
    Ok(())
}

#[test]
fn a_layer_applies_its_norm_shortcut_and_activation_itself() -> Result<()> {
    let device = Device::cpu_with_threads(2)?;
    let wave = |len: usize, step: f32| (0..len).map(|place| (place as f32 * step).sin()).collect::<Vec<_>>();
    for (channels, size, groups, side) in [(19, 3, 1, 9), (70, 3, 1, 12), (83, 1, 1, 5), (37, 5, 37, 7), (40, 3, 2, 6)]
    {
        let shape = [3, channels, side, side];
        let values = wave(shape.iter().product(), 0.7);
        let filter = Param::new(&[channels, channels / groups, size, size], Init::Uniform(0.5));
        let statistics = [0.3, 0.5, 0.9, 1.1].map(|step| {
            let vector = Param::new(&[channels], Init::Constant(0.0));
            vector.set(wave(channels, step).iter().map(|value| value + 1.5).collect::<Vec<_>>()).map(|()| vector)
        });
        let statistics = statistics.into_iter().collect::<Result<Vec<_>>>()?;
        let statistics = std::array::from_fn(|place| &statistics[place]);
        let options = ConvOptions::default().padding(size / 2).groups(groups);
        type End<'a> = &'a dyn Fn(Tensor, &Tensor) -> Result<Tensor>;
        let ends: [End; 4] = [&|y, _| Ok(y), &|y, _| y.clamp(0.0, 6.0), &|y, x| y + x, &|y, x| (x + y)?.relu()];
        for (place, end) in ends.into_iter().enumerate() {
            // A second reader of the layer's own output keeps the two kernels apart.
            let run = |is_apart: bool| {
                let mut step = Step::builder().device(device).build(InputShapes::new().floats(shape), |inputs| {
                    let x = inputs[0].conv2d(&filter.on(device)?, None, options)?;
                    let y = x.conv2d(&filter.on(device)?, None, options)?;
                    let last = end(batch_norm(&y, statistics, None, 1e-3)?, &x)?.max_pool2d(1)?;
                    Ok([last, if is_apart { y } else { x }])
                })?;
                step.run(&[Tensor::new(&values, &shape, device)?])?;
                Result::<_>::Ok((step.report().timeline.len(), step.results()?[0].to_vec()?))
            };
            let ((joined_kernels, joined), (apart_kernels, apart)) = (run(false)?, run(true)?);
            assert_eq!(joined_kernels + 1, apart_kernels, "end {place} of {shape:?}");
            assert!(joined == apart, "end {place} of {shape:?}");
        }
    }
    Ok(())
}

#[test]
fn a_convolution_applies_the_norm_and_activation_before_it_in_training() -> Result<()> {
    let count = |size: usize, groups, is_smooth| {
        let normed = Sequential::new().push(Conv2d::new(3, 32, 3)).push(BatchNorm::new(32));
        let active = if is_smooth { normed.push(Silu) } else { normed.push(Relu) };
        let model = active.push(Conv2d::new(32, 32, size).groups(groups)).push(GlobalAvgPool2d);
        training_plan(model, &[3, 8, 8]).map(|report| kernels(&report, "forward of"))
    };
    for (size, groups) in [(3, 1), (3, 32), (1, 1)] {
        assert_eq!(count(size, groups, false)? + 1, count(size, groups, true)?, "{size} in {groups} groups");
    }
    Ok(())
}

#[test]
fn the_bookkeeping_of_all_batch_norms_and_the_optimizer_is_a_few_kernels() -> Result<()> {
    let blocks = |count| {
        let block = |layers: Sequential, _| layers.push(Linear::new(6, 6)).push(BatchNorm::new(6)).push(Relu);
        training_plan((0..count).fold(Sequential::new(), block), &[6])
    };
    let few = blocks(2)?;
    let many = blocks(12)?;
    assert_eq!([kernels(&few, "update"), kernels(&many, "update")], [4; 2]);
    assert_eq!(kernels(&many, "forward of") - kernels(&few, "forward of"), 10 * 3);
    Ok(())
}

#[test]
fn a_cheap_value_is_not_saved() -> Result<()> {
    let wide = 16 * 256 * size_of::<f32>();
    let saved = |middle: Sequential| {
        let report =
            training_plan(Sequential::new().push(Linear::new(6, 256)).push(middle).push(Linear::new(256, 3)), &[6])?;
        Result::<_>::Ok(report.layers.iter().map(|layer| layer.saved_for_backward).sum::<usize>() / wide)
    };
    assert_eq!(saved(Sequential::new().push(Gelu).push(Dropout::new(0.1)))?, 1);
    assert_eq!(saved(Sequential::new().push(LayerNorm::new([256])).push(Silu))?, 1);
    Ok(())
}

/// A recurrent cell over each position of a sequence that needs its gradient.
fn unrolled(positions: usize) -> Result<MemoryReport> {
    let model = Model::new(Sequential::new().push(Linear::new(8, 8)).push(Linear::new(8, 8)));
    let [embed, recur] = [0, 2].map(|first| &model.parameters()[first..first + 2]);
    let mut optimizer = sgd();
    let builder = Step::builder().device(Device::cpu_with_threads(2)?);
    let step = builder.build(InputShapes::new().floats([16, positions, 8]), |inputs| {
        let device = inputs[0].device();
        let dense = |x: &Tensor, layer: &[Param]| x.linear(&layer[0].on(device)?, Some(&layer[1].on(device)?));
        let sequence = dense(&inputs[0], embed)?;
        let mut state = Tensor::zeros(&[16, 8], device)?;
        for position in 0..positions {
            state = (sequence.narrow(1, position, 1)?.squeeze(1)? + dense(&state, recur)?)?.tanh()?;
        }
        optimizer.minimize(&state.mean_all()?, &model).map(|()| [])
    })?;
    Ok(step.report())
}

#[test]
fn an_unrolled_sequence_plans_in_proportion_to_its_length() -> Result<()> {
    let short = unrolled(100)?;
    let long = unrolled(1000)?;
    assert!(
        long.timeline.len() <= 10 * short.timeline.len() + 50 && long.timeline.len() < 5500,
        "{}",
        long.timeline.len()
    );
    let sequence = 16 * 1000 * 8 * size_of::<f32>();
    assert!(long.peak_bytes < 6 * sequence, "{long}");
    Ok(())
}

#[test]
fn a_kernel_writes_straight_into_a_join() -> Result<()> {
    let joined = |x: &Tensor| Tensor::cat(&[&x.tanh()?, &x.softmax(1)?.narrow(0, 0, 6)?, &(x * 2.0)?], 1);
    assert_eq!(plan(&[6, 10], joined)?.timeline.len(), 3);
    let stacked = |x: &Tensor| {
        let first = x.tanh()?;
        Tensor::stack(&[&first, &first.matmul(x)?.exp()?], 1)
    };
    assert_eq!(plan(&[6, 6], stacked)?.timeline.len(), 3);
    // The two gradients of each projection, and that of attention.
    let model = Sequential::new().push(Linear::new(8, 8)).push(MultiheadAttention::new(8, 2)).push(Flatten);
    let report = training_plan(model, &[5, 8])?;
    assert_eq!(kernels(&report, "backward of 1"), 5, "{:?}", names(&report));
    Ok(())
}

fn names(report: &MemoryReport) -> Vec<&str> {
    report.timeline.iter().map(|moment| moment.name.as_str()).collect()
}

/// The outputs of a gated cell, and the gradients of its weights and its bias.
fn gated_cell(parameters: &[Param; 3], x: &Tensor) -> Result<Vec<Tensor>> {
    let on = |place: usize| parameters[place].on(x.device());
    let mut states = vec![Tensor::zeros(&[x.shape()[0], 6], x.device())?];
    for input in x.chunk(x.shape()[1], 1)? {
        let state = &states[states.len() - 1];
        let gates = ((state.linear(&on(0)?, None)? + on(1)?)? + input.squeeze(1)?.matmul(&on(2)?)?)?.chunk(2, 1)?;
        states.push(((gates[0].sigmoid()? * state)? + gates[1].tanh()?)?);
    }
    let outputs = Tensor::stack(&states.iter().collect::<Vec<_>>(), 1)?;
    parameters.iter().for_each(Param::zero_grad);
    outputs.square()?.mean_all()?.backward()?;
    Ok([outputs].into_iter().chain(parameters.iter().filter_map(Param::grad)).collect())
}

fn a_weight_of_many_positions_gets_the_same_gradient(device: Device) -> Result<()> {
    let parameters = [&[12, 6][..], &[12], &[3, 12]].map(|shape| Param::new(shape, Init::Uniform(0.5)));
    // Their own seeds depend on the tests that ran before, and some draws amplify rounding beyond the bound.
    for (seed, parameter) in (0..).zip(&parameters) {
        let values = Tensor::random(Init::Uniform(0.5), seed, parameter.shape(), Device::cpu())?.to_vec()?;
        parameter.set(values)?;
    }
    // Two bundles of ten positions, and two positions that are left over.
    let x = Tensor::new(&noise(1, &[100, 22, 3])?, &[100, 22, 3], device)?;
    let expected = gated_cell(&parameters, &x)?;
    for checking in [false, true] {
        let builder = Step::builder().precision(Precision::F32).checking(checking);
        let mut step = builder.build(&[&x], |inputs| gated_cell(&parameters, &inputs[0]))?;
        step.run(std::slice::from_ref(&x))?;
        assert_eq!(step.results()?.len(), 4);
        for (found, expected) in step.results()?.iter().zip(&expected) {
            approx::assert_relative_eq!(&found.to_vec()?[..], &expected.to_vec()?[..], epsilon = 1e-5);
        }
    }
    Ok(())
}

on_each_device!(a_weight_of_many_positions_gets_the_same_gradient);

#[test]
fn a_norms_parameters_and_its_output_share_a_kernel_of_the_backward_pass() -> Result<()> {
    let model = Sequential::new().push(Linear::new(6, 64)).push(LayerNorm::new([64])).push(Linear::new(64, 3));
    let report = training_plan(model, &[6])?;
    // Besides that, the gradients of two weights and of two inputs.
    assert_eq!(kernels(&report, "backward"), 5, "{:?}", names(&report));
    Ok(())
}
