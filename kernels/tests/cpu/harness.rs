//! Runs a kernel on guarded, poisoned memory under every setting.

use std::sync::LazyLock;

use rayon::{ThreadPool, ThreadPoolBuilder};
use tare_kernels::cpu::{Variant, run_with};
use tare_kernels::{Kernel, Precision, Processor, Target, random_bits};

pub struct Random(u64, u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed, 0)
    }

    /// From `low` to `high`, both included.
    pub fn size(&mut self, low: usize, high: usize) -> usize {
        self.1 += 1;
        low + random_bits(self.0, 0, self.1) as usize % (high - low + 1)
    }

    pub fn flag(&mut self) -> bool {
        self.size(0, 1) == 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.size(0, choices.len() - 1)]
    }

    pub fn reals(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.size(0, 2_000_000) as f32 / 1e6 - 1.0).collect()
    }

    /// Small integers. Their sums are exact in any order, and often tie or come to zero.
    pub fn integers(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.size(0, 6) as f32 - 3.0).collect()
    }
}

/// An argument of a kernel.
#[derive(Clone)]
pub enum Argument {
    Absent,
    Input(Vec<u8>),
    /// With this many bytes.
    Output(usize),
    /// An output that takes this argument's memory.
    InPlace(usize),
}

pub fn input(values: &[f32]) -> Argument {
    Argument::Input(bytes(values))
}

pub fn output(floats: usize) -> Argument {
    Argument::Output(4 * floats)
}

pub fn when(present: bool, argument: Argument) -> Argument {
    if present { argument } else { Argument::Absent }
}

pub fn bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_ne_bytes()).collect()
}

pub fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&word| f32::from_ne_bytes(word)).collect()
}

/// Fills guards and fresh memory. Four of them are a NaN.
const POISON: u8 = 0xff;
const GUARD: usize = 1024;

struct Guarded {
    memory: Vec<u8>,
    start: usize,
    len: usize,
}

impl Guarded {
    fn new(len: usize, contents: &[u8]) -> Self {
        let mut memory = vec![POISON; len + 3 * GUARD];
        let start = GUARD + memory.as_ptr().align_offset(64);
        memory[start..][..contents.len()].copy_from_slice(contents);
        Self { memory, start, len }
    }

    fn address(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.start)
    }

    fn contents(&self) -> &[u8] {
        let mut guards = self.memory[..self.start].iter().chain(&self.memory[self.start + self.len..]);
        assert!(guards.all(|&byte| byte == POISON), "a kernel wrote outside its memory");
        &self.memory[self.start..][..self.len]
    }
}

pub fn target(threads: usize, fast: bool, tile_bytes: usize) -> Target {
    Target {
        processor: Processor::Cpu { threads },
        precision: Precision::F32,
        fast,
        tile_bytes,
        spare_bytes: tile_bytes,
    }
}

static POOLS: LazyLock<[ThreadPool; 3]> =
    LazyLock::new(|| [1, 2, 19].map(|threads| ThreadPoolBuilder::new().num_threads(threads).build().unwrap()));

/// Returns the outputs' bytes, in order.
fn run_once(variant: Variant, kernel: &Kernel, target: &Target, arguments: &[Argument]) -> Vec<Vec<u8>> {
    let allocate = |argument: &Argument| match argument {
        Argument::Input(bytes) => Guarded::new(bytes.len(), bytes),
        Argument::Output(len) => Guarded::new(*len, &[]),
        Argument::Absent | Argument::InPlace(_) => Guarded::new(0, &[]),
    };
    let mut buffers: Vec<_> = arguments.iter().map(allocate).collect();
    let mut addresses: Vec<_> = buffers.iter_mut().map(Guarded::address).collect();
    for (index, argument) in arguments.iter().enumerate() {
        match argument {
            Argument::Absent => addresses[index] = std::ptr::null_mut(),
            Argument::InPlace(other) => addresses[index] = addresses[*other],
            _ => {}
        }
    }
    let mut scratch = Guarded::new(kernel.scratch_bytes(target), &[]);
    // SAFETY: the tests give each argument the size that the kernel asks for.
    unsafe { run_with(variant, kernel, target, &addresses, scratch.address()) };
    scratch.contents();
    let result = |(argument, buffer): (&Argument, &Guarded)| match argument {
        Argument::Absent | Argument::Input(_) => None,
        Argument::InPlace(other) => Some(buffers[*other].contents().to_vec()),
        _ => Some(buffer.contents().to_vec()),
    };
    arguments.iter().zip(&buffers).filter_map(result).collect()
}

/// Gives `check` the outputs and a description of the run, under each setting. Runs must repeat bit for bit, also
/// when fewer threads are at work than the target has.
pub fn run(kernel: &Kernel, arguments: &[Argument], check: impl Fn(&[Vec<u8>], &str)) {
    let settings = [
        (0, true, Target::TILE_BYTES, Target::TILE_BYTES),
        (1, false, Target::TILE_BYTES, 0),
        (1, true, Target::TILE_BYTES, 0),
        (2, true, 1 << 20, 1 << 20),
        (0, false, 4096, 0),
        (1, true, 4096, 4096),
    ];
    for (pool, fast, tile_bytes, spare_bytes) in settings {
        let target = Target { spare_bytes, ..target(POOLS[pool].current_num_threads(), fast, tile_bytes) };
        for variant in Variant::available() {
            let run = |pool: usize| POOLS[pool].install(|| run_once(variant, kernel, &target, arguments));
            let (outputs, context) = (run(pool), format!("{kernel:?} with {} on {target:?}", variant.name));
            check(&outputs, &context);
            assert!(pool < 2 || outputs == run(1), "unrepeatable: {context}");
        }
    }
}

/// Each value is within `tolerance` of the right one, or of 1 if that is smaller, as a share.
pub fn assert_close(actual: &[u8], expected: &[f64], tolerance: f64, context: &str) {
    assert_eq!(actual.len(), 4 * expected.len(), "{context}");
    for (index, (actual, &expected)) in floats(actual).into_iter().map(f64::from).zip(expected).enumerate() {
        let close = expected.is_finite() && (actual - expected).abs() <= tolerance * expected.abs().max(1.0);
        let same = actual == expected || actual.is_nan() && expected.is_nan();
        assert!(close || same, "element {index} is {actual}, not {expected}: {context}");
    }
}

/// Runs a kernel whose outputs are all floats.
pub fn expect(kernel: &Kernel, arguments: &[Argument], expected: &[&[f64]], tolerance: f64) {
    run(kernel, arguments, |outputs, context| {
        assert!(!outputs.is_empty());
        outputs.iter().zip(expected).for_each(|(actual, expected)| assert_close(actual, expected, tolerance, context));
    });
}

/// Every index of a row-major array, in order.
pub fn indices<const N: usize>(shape: [usize; N]) -> impl Iterator<Item = [usize; N]> {
    let next = move |place: &[usize; N]| {
        let mut place = *place;
        let axis = (0..N).rfind(|&axis| place[axis] + 1 < shape[axis])?;
        place[axis] += 1;
        place[axis + 1..].fill(0);
        Some(place)
    };
    std::iter::successors(Some([0; N]), next)
}
