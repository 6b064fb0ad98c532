//! Convolution, batch norm, an activation and the layer after them, which a plan joins into the kernels at either end.

use tare_core::{ConvOptions, Device, PoolOptions, Tensor, batch_norm};

use crate::case::{Case, Inputs};
use crate::harness::{check, parameter};
use crate::random::Random;
use crate::reference::{self, Array, Pullback, Window, then};

on_both_devices!(norm_between_layers);

#[derive(Clone, Copy, Debug)]
enum Next {
    /// Filters and groups.
    Conv(usize, usize, Window),
    MaxPool(Window),
    AvgPool(Window),
    /// The block's input is added before the activation.
    Residual,
}

#[derive(Clone, Copy, Debug)]
struct Block {
    input: [usize; 4],
    filters: usize,
    /// Added to every input, to give the convolution's output a mean that is large beside its deviation.
    offset: f64,
    /// SiLU rather than ReLU.
    is_smooth: bool,
    next: Next,
}

fn silu(x: &Array) -> (Array, Pullback) {
    let gate = x.mapv(|x| 1.0 / (1.0 + (-x).exp()));
    let slope = &gate * (1.0 + x * (1.0 - &gate));
    (x * gate, Box::new(move |dy| vec![dy * &slope]))
}

impl Block {
    /// The inputs are `x`, the first filter, the norm's weight and bias, and any second filter.
    fn run(self, x: &Inputs, running: &[tare_core::Param; 2]) -> tare_core::Result<Tensor> {
        let y = x[0].conv2d(&x[1], None, ConvOptions::default().padding(x[1].shape()[2] / 2))?;
        let y = batch_norm(&y, [&x.parameters[2], &x.parameters[3], &running[0], &running[1]], Some(0.1), 1e-3)?;
        let y = if let Next::Residual = self.next { (y + &x[0])? } else { y };
        let y = if self.is_smooth { y.silu()? } else { y.relu()? };
        let pool = |window: Window| PoolOptions::new(window.size).stride(window.stride).padding(window.padding);
        match self.next {
            Next::Conv(_, groups, Window { stride, padding, .. }) => {
                y.conv2d(&x[4], None, ConvOptions::default().stride(stride).padding(padding).groups(groups))
            }
            Next::MaxPool(window) => y.max_pool2d(pool(window)),
            Next::AvgPool(window) => y.avg_pool2d(pool(window)),
            Next::Residual => Ok(y),
        }
    }

    fn reference(self, x: &[Array], upstream: impl FnOnce(&[usize]) -> Array) -> (Array, Array, Vec<Array>) {
        let size = x[1].shape()[2];
        let (convolved, conv_back) = reference::conv(&x[..2], Window::square(size, 1, size / 2), 1);
        let (mut normed, norm_back) = reference::batch_norm(&[convolved, x[2].clone(), x[3].clone()], None, 1e-3);
        if let Next::Residual = self.next {
            normed += &x[0];
        }
        let (active, activation_back) = if self.is_smooth { silu(&normed) } else { reference::relu(&normed) };
        let same: Pullback = Box::new(|dy| vec![dy.clone()]);
        let (output, next_back) = match self.next {
            Next::Conv(_, groups, window) => reference::conv(&[active, x[4].clone()], window, groups),
            Next::MaxPool(window) => then((active, same), |y| reference::pool(y, window, true)),
            Next::AvgPool(window) => then((active, same), |y| reference::pool(y, window, false)),
            Next::Residual => (active, same),
        };
        let upstream = upstream(output.shape());
        let last = next_back(&upstream);
        let before_activation = activation_back(&last[0]).remove(0);
        let of_norm = norm_back(&before_activation);
        let mut gradients = conv_back(&of_norm[0]);
        if let Next::Residual = self.next {
            gradients[0] += &before_activation;
        }
        (output, upstream, [&gradients[..], &of_norm[1..], &last[1..]].concat())
    }

    /// The first convolution is exact in every precision, so that rounding decides no ReLU and no maximum.
    fn case(self, random: &mut Random) -> Case {
        let Self { input, filters, offset, next, .. } = self;
        let size = if offset == 0.0 { 3 } else { 1 };
        let weight = random.distinct(&[filters]).mapv(|value| value.signum() + value / 8.0);
        let first = random.integers(&[filters, input[1], size, size]);
        let mut inputs = vec![random.integers(&input) + offset, first, weight, random.reals(&[filters]) / 2.0];
        if let Next::Conv(outputs, groups, window) = next {
            inputs.push(random.reals(&[outputs, filters / groups, window.size[0], window.size[1]]));
        }
        let (output, upstream, mut gradients) = self.reference(&inputs, |shape| random.distinct(shape));
        // The filter's gradient would be the offset times a sum that is 0 but for rounding.
        gradients.truncate(if offset == 0.0 { inputs.len() } else { 1 });
        let running = [0.0, 1.0].map(|value| parameter(&Array::from_elem(&[filters][..], value)));
        running.iter().for_each(|buffer| buffer.set_frozen(true));
        let case = Case::known(format!("{self:?}"), inputs, move |x: &Inputs| self.run(x, &running), output, gradients);
        Case { upstream, activations: 1, ..case }
    }
}

fn norm_between_layers(device: Device) {
    let square = Window::square;
    let block = |input, filters, next| Block { input, filters, offset: 0.0, is_smooth: false, next };
    let smooth = |block| Block { is_smooth: true, ..block };
    let blocks = [
        block([3, 8, 13, 11], 24, Next::Conv(40, 1, square(3, 1, 1))),
        block([2, 3, 12, 9], 37, Next::Conv(37, 37, square(5, 2, 2))),
        block([2, 3, 7, 9], 48, Next::Conv(24, 12, square(3, 1, 1))),
        block([4, 2, 13, 12], 277, Next::Conv(150, 1, square(1, 1, 0))),
        block([2, 4, 9, 9], 19, Next::Conv(21, 1, square(1, 2, 0))),
        block([5, 3, 9, 14], 136, Next::Conv(10, 1, square(1, 1, 0))),
        smooth(block([2, 16, 15, 9], 64, Next::Conv(24, 1, square(3, 2, 1)))),
        block([3, 8, 12, 7], 20, Next::Conv(20, 20, square(5, 2, 2))),
        block([2, 8, 9, 7], 7, Next::Conv(6, 1, square(3, 1, 0))),
        block([3, 4, 23, 21], 16, Next::MaxPool(square(3, 2, 1))),
        block([4, 8, 17, 19], 40, Next::MaxPool(square(2, 2, 0))),
        smooth(block([2, 8, 10, 13], 12, Next::AvgPool(square(3, 3, 1)))),
        smooth(block([7, 24, 15, 13], 24, Next::Residual)),
        Block { offset: 12.0, ..block([9, 16, 21, 17], 32, Next::Conv(8, 1, square(3, 1, 1))) },
    ];
    let mut random = Random::new();
    check(device, blocks.map(|block| block.case(&mut random)));
}
