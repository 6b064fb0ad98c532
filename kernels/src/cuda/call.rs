//! Builds launches. The other half is `common.cuh`.

use super::expression::Feed;
use super::{Grid, Launch, Module};
use crate::geometry::product;
use crate::{DType, Window};

/// The threads in a block, unless a kernel says otherwise.
pub(super) const THREADS: usize = 256;
pub(super) const WARP: usize = 32;
pub(super) const FLOAT: usize = size_of::<f32>();

/// A `.cu` file's name and text.
pub(super) type Source = (&'static str, &'static str);

macro_rules! source {
    ($name:literal) => {
        ($name, include_str!($name))
    };
}
pub(super) use source;

/// The next multiple of `step`, saturating.
pub(super) fn round_up(size: usize, step: usize) -> usize {
    size.div_ceil(step).saturating_mul(step)
}

/// How many neighbours a thread can move at once in rows of this length.
pub(super) fn vector_width(len: usize) -> usize {
    if len.is_multiple_of(4) { 4 } else { 1 }
}

/// The same, with 16 bytes of `bf16` where they fit.
pub(super) fn widest_vector(len: usize, dtype: DType) -> usize {
    if dtype == DType::Bf16 && len.is_multiple_of(8) { 8 } else { vector_width(len) }
}

/// The most elements that the input or the output of a window can span, padding included.
pub(super) fn window_extent(window: &Window, batch: usize, channels: usize) -> usize {
    let [height, width] = [0, 1].map(|axis| {
        let reach = window.output[axis] * window.stride[axis] + window.size[axis] * window.dilation[axis];
        reach.max(window.input[axis] + window.padding[axis])
    });
    product([batch, height, width, channels])
}

/// The arguments of a kernel that takes `N`.
pub(super) fn addresses<const N: usize>(arguments: &[u64]) -> [u64; N] {
    arguments.try_into().expect("a kernel is given the arguments that it lists")
}

/// The type's name in CUDA.
pub(super) fn spelling(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "float",
        DType::Bf16 => "unsigned short",
        DType::U32 => "unsigned int",
        DType::U8 => "unsigned char",
    }
}

/// A launch whose argument is being filled in, field by field.
#[derive(Clone)]
pub(super) struct Call(Grid);

impl Call {
    /// `dtype` is the module's `Element` and `width` its `V`. No offset in the launch exceeds `extent`.
    pub fn new((name, source): Source, entry: &'static str, dtype: DType, width: usize, extent: usize) -> Self {
        // Half of an int's range is left for threads and loops that step past the end.
        let index = if extent < 1 << 30 { "int" } else { "long long" };
        let definitions = format!("using Index = {index};\nconstexpr int V = {width};\n").into();
        let module = Module { name, definitions, source };
        let threads = THREADS as u32;
        Self(Grid { module, entry, blocks: [1; 3], threads, shared_bytes: 0, arguments: Vec::new() })
            .with_type("Element", dtype)
    }

    /// Defines another type for the module.
    pub fn with_type(self, name: &str, dtype: DType) -> Self {
        self.with_line(format_args!("using {name} = {};", spelling(dtype)))
    }

    /// A value that has wrapped below zero comes out negative.
    pub fn with_constant(self, name: &str, value: usize) -> Self {
        self.with_line(format_args!("constexpr int {name} = {};", value as isize))
    }

    /// `names` are apart by spaces.
    pub fn with<const N: usize>(self, names: &str, values: [usize; N]) -> Self {
        names.split(' ').zip(values).fold(self, |call, (name, value)| call.with_constant(name, value))
    }

    /// For an argument that starts with a `Feed`.
    pub fn fed(mut self, feed: Option<&Feed>) -> Self {
        let Some(feed) = feed else { return self };
        self.0.arguments.splice(..0, feed.words.iter().copied());
        self.with_line(format_args!("{}", feed.definitions))
    }

    pub fn with_macro(self, name: &str, body: &str) -> Self {
        self.with_line(format_args!("#define {name} {body}"))
    }

    fn with_line(mut self, line: std::fmt::Arguments) -> Self {
        self.0.module.definitions = format!("{}{line}\n", self.0.module.definitions).into();
        self
    }

    pub fn with_shared_bytes(mut self, bytes: usize) -> Self {
        self.0.shared_bytes = bytes as u32;
        self
    }

    pub fn pointers(mut self, addresses: &[u64]) -> Self {
        self.0.arguments.extend(addresses);
        self
    }

    pub fn sizes(mut self, sizes: &[usize]) -> Self {
        self.0.arguments.extend(sizes.iter().map(|&size| size as u64));
        self
    }

    pub fn reals(mut self, reals: &[f32]) -> Self {
        self.0.arguments.extend(reals.iter().map(|real| u64::from(real.to_bits())));
        self
    }

    /// Division by an invariant integer, after Granlund and Montgomery. It is exact for dividends below 2³¹.
    pub fn divisors(mut self, divisors: &[usize]) -> Self {
        for &divisor in divisors {
            let small = divisor.clamp(1, 1 << 31) as u64;
            let shift = small.next_power_of_two().ilog2();
            let multiplier = (((1 << shift) - small) << 32) / small + 1;
            self.0.arguments.extend([divisor as u64, multiplier | u64::from(shift) << 32]);
        }
        self
    }

    /// Two `Axis` fields: down, then across.
    pub fn window(self, window: &Window) -> Self {
        let Window { input, output, size, stride, padding, dilation } = window;
        let axis = |axis: usize| [input, output, size, stride, padding, dilation].map(|pair| pair[axis]);
        self.divisors(&axis(0)).divisors(&axis(1))
    }

    /// Finishes a launch of exactly this shape.
    pub fn blocks(mut self, [x, y]: [usize; 2], threads: usize) -> Launch {
        // A count that does not fit stays too large, so that the driver refuses it.
        self.0.blocks = [x, y, 1].map(|count| count.try_into().unwrap_or(u32::MAX));
        self.0.threads = threads as u32;
        Launch::Grid(self.0)
    }

    /// Finishes a launch with a thread for each of `count` items. The count is the argument's last field.
    pub fn each(self, count: usize) -> Launch {
        self.sizes(&[count]).blocks([count.div_ceil(THREADS), 1], THREADS)
    }
}
